"""A view of a fleet from outside, and the orders that can be given to it. Every call blocks."""

import math
import os
import socket
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import msgspec

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.errors import ConfigError, TieredError
from tiered._base.runtime import BLOCKING, drive
from tiered._config.settings import CacheSettings
from tiered._config.units import duration_text
from tiered._core.host import Host
from tiered._core.node import Node
from tiered._fleet import messages, reporter
from tiered._fleet.messages import Answer, Audit, Bypass, Drill, Orders, Profile, Question, Report
from tiered._store.events import Target
from tiered._store.link.connect import connect
from tiered._store.protocol import NOWHERE, Cursor, Page
from tiered._store.redis.store import RedisStore
from tiered._tools.operator import browse

T = TypeVar("T")

_ATTEMPTS = 20
_MOST_PROFILES = 1000
# A node that has lost its subscription hears of a question from its next heartbeat.
ANSWER_PATIENCE = 2.0


class Unconfirmed(TieredError):
    """A write was sent and got no answer, so Redis may or may not have it."""


class Operator:
    """Raises TieredError when Redis gives no answer. It is not listed among the nodes."""

    def __init__(
        self, url: str, prefix: str, redis: Mapping[str, Any] = {}, timeout: float = 5.0
    ) -> None:
        self.settings = CacheSettings(url, prefix, redis_timeout=timeout, redis=redis)
        if self.settings.url.startswith("memory://"):
            raise ConfigError("a memory:// cache lives inside its process, out of others' reach")
        self.store = RedisStore(connect(self.settings.url, redis), prefix)
        self._profiles: dict[str, Profile] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        drive(self.node.close(BLOCKING))

    @cached_property
    def node(self) -> Node:
        """For the names in Redis, and to send notices. It is never started."""
        return Node(self.settings, self.store, Host())

    def run(self, flow: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        """Run `flow(budget, *arguments)`."""
        budget = Budget(BLOCKING, self.settings.redis_timeout)
        try:
            self.store.link.survey(budget)
            return drive(flow(budget, *arguments))
        except NoReply as error:
            refused = isinstance(error, Unavailable) and error.misconfigured
            what = "The settings for Redis are wrong" if refused else "Redis is unreachable"
            raise TieredError(f"{what}: {str(error) or 'it did not answer in time'}") from None

    # Looking

    def page(self, cursor: Cursor = NOWHERE) -> Page | None:
        """The log. None if there is none under the prefix: a mere look must not create one."""
        if not self.run(self.store.has_log):
            return None
        return self.run(self.store.read_log, cursor)

    def now(self) -> float:
        """The log server's clock."""
        return self.run(browse.time, self.store)

    def nodes(self, namespace: str | None = None) -> list[Report]:
        """The live nodes, by name. One that lists only some namespaces is asked to add this one."""
        nodes = self._live()
        silent = [node for node in nodes if node.unlisted and namespace not in node.stats]
        if namespace is None or not silent:
            return nodes
        having = {id for id, each in self.ask(Question(namespace), silent).items() if each.opened}
        for _ in polls(ANSWER_PATIENCE):
            nodes = self._live()
            if all(namespace in node.stats for node in nodes if node.id in having):
                break
        return nodes

    def reports(self) -> list[Report]:
        """By name, the last report of each node, also of those that are lost or have left."""
        posted = self.run(self.store.reports).values()
        reports = filter(None, (messages.unpack(data, Report) for data in posted))
        return sorted(reports, key=lambda report: (report.name, report.id))

    def lost(self, namespace: str | None = None) -> list[Report]:
        """The nodes that fell silent without closing: all, or those that had the namespace."""
        now = self.now()
        silent = (n for n in self.reports() if n.state != messages.LEFT and not is_live(n, now))
        return [node for node in silent if namespace is None or namespace in node.stats]

    def ask(self, question: Question, nodes: Iterable[Report]) -> dict[str, Answer]:
        """By node id, the answers that come in time."""
        asked, waiting = os.urandom(8).hex(), {node.id for node in nodes}
        answers: dict[str, Answer] = {}
        if not waiting:
            return answers
        blob = messages.QUESTION + asked
        self.run(self.store.put_blob, blob, messages.pack(question), messages.QUESTION_LIFETIME)
        self.run(self.node.writer.notify, "", blob)
        for _ in polls(ANSWER_PATIENCE):
            for node in waiting - answers.keys():
                if answer := self._read(messages.answer_blob(asked, node), Answer):
                    answers[node] = answer
            if len(answers) == len(waiting):
                break
        return answers

    def profiles(self, nodes: Iterable[Report]) -> dict[str, Profile]:
        """The nodes' settings, by digest. Redis may have evicted some."""
        if len(self._profiles) > _MOST_PROFILES:
            self._profiles = {}
        known, digests = self._profiles, {node.profile for node in nodes}
        for digest in digests - known.keys():
            if profile := self._read(messages.profile_blob(digest), Profile):
                known[digest] = profile
        return {digest: known[digest] for digest in digests if digest in known}

    def settings_of(self, nodes: Sequence[Report], namespace: str) -> dict[str, dict[str, Any]]:
        """By id, for the nodes that list the namespace: its settings there, or none if unknown."""
        nodes = [node for node in nodes if namespace in node.stats]
        named = {digest: each.namespaces for digest, each in self.profiles(nodes).items()}
        return {
            node.id: named.get(node.profile, {}).get(node.alike.get(namespace, namespace), {})
            for node in nodes
        }

    def orders(self) -> Orders:
        return self._read(messages.ORDERS, Orders) or Orders()

    # Acting

    def invalidate(self, targets: Sequence[Target]) -> None:
        """Now or never. Returns only if Redis has them, in the log that the nodes follow."""
        # A node of its own, so that nothing outlives the call: no queue, and no outage.
        store = RedisStore(connect(self.settings.url, self.settings.redis), self.settings.prefix)
        node = Node(self.settings, store, Host())
        try:
            blob = messages.name_blob(node.remote.node_id.hex())
            name = f"operator@{socket.gethostname()}".encode()
            self.run(self.store.put_blob, blob, name, reporter.NAME_LIFETIME)
            sent = drive(node.writer.send_or_drop(node.remote.budget(BLOCKING), targets))
            if not sent:
                error = Unconfirmed if sent is None else TieredError
                raise error(node.report().cause or "Redis, or one of its shards, did not answer")
        finally:
            drive(node.close(BLOCKING))

    def forget(self, node: Report) -> None:
        """Mark a lost node as having left. If it is alive after all, its next report undoes it."""
        kept = reporter.KEPT_IF_LEFT
        last = msgspec.structs.replace(node, state=messages.LEFT, cause="forgotten", kept=kept)
        self.run(self.store.put_report, node.id, messages.pack(last), kept)

    def bypass(self, namespace: str, seconds: float) -> None:
        """Switch a namespace off for so long. Zero switches it on again."""

        def change(orders: Orders, now: float) -> None:
            orders.bypasses[namespace] = Bypass(os.urandom(8).hex(), now, seconds)

        self._amend(change)

    def audit(self, namespace: str, seconds: float, share: float) -> None:
        """Have that share of a namespace's hits audited for so long. Zero seconds end it."""

        def change(orders: Orders, now: float) -> None:
            orders.audits[namespace] = Audit(os.urandom(8).hex(), now, seconds, share)

        self._amend(change)

    def start_drill(
        self, nodes: Iterable[Report], seconds: float, *, before: float = 0.0, after: float = 0.0
    ) -> Drill:
        """Refused while another drill has nodes cut off, or is about to."""
        ids = tuple(node.id for node in nodes)

        def change(orders: Orders, now: float) -> Drill:
            if left := seconds_left(orders.drill, now):
                raise TieredError(f"another drill has {duration_text(math.ceil(left))} to go")
            orders.drill = Drill(os.urandom(8).hex(), now, ids, before, seconds, after)
            return orders.drill

        return self._amend(change)

    def end_drill(self, drill: Drill | None = None) -> Drill | None:
        """Call off this drill, or whichever is on. Returns it, if it had time to go."""

        def change(orders: Orders, now: float) -> Drill | None:
            # Redis may have lost the order that the nodes still follow.
            ending = orders.drill or drill
            if ending is None or (drill and drill.id != ending.id):
                return None
            orders.drill = msgspec.structs.replace(ending, called_off=True)
            return ending if seconds_left(ending, now) else None

        return self._amend(change)

    def _live(self) -> list[Report]:
        now = self.now()
        return [node for node in self.reports() if is_live(node, now)]

    def _read(self, blob: str, kind: type[T]) -> T | None:
        return messages.unpack(self.run(self.store.get_blob, blob), kind)

    def _amend(self, change: Callable[[Orders, float], T]) -> T:
        sent: list[bytes] = []

        async def attempt(budget: Budget, now: float) -> tuple[bool, T]:
            store, longest = self.store, messages.LONGEST_ORDER
            old = await store.get_blob(budget, messages.ORDERS) or b""
            orders = messages.unpack(old, Orders) or Orders()
            # Until then a node that was cut off may still need to learn that a bypass was lifted.
            for timed in orders.bypasses, orders.audits:
                for name in [name for name, each in timed.items() if now >= each.issued + longest]:
                    del timed[name]
            result = change(orders, now)
            new = messages.pack(orders)
            sent.append(new)
            stored = await store.put_blob(budget, messages.ORDERS, new, longest, expect=old)
            # A command that was sent twice finds its own work.
            if stored := stored or await store.get_blob(budget, messages.ORDERS) == new:
                await self.node.writer.notify(budget, "", messages.ORDERS)
            return stored, result

        for _ in range(_ATTEMPTS):
            try:
                stored, result = self.run(attempt, self.now())
            except TieredError as error:
                raise Unconfirmed(str(error)) if sent else error from None
            if stored:
                return result
        raise TieredError("Redis did not take the order: it may be out of memory")


def is_live(node: Report, now: float) -> bool:
    return node.state != messages.LEFT and (not node.kept or now < node.time + reporter.LIFETIME)


def polls(patience: float) -> Iterator[None]:
    """At once, then less and less often, for that many seconds."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < patience:
        time.sleep(max(0.005, waited / 4))
        yield


def seconds_left(order: Bypass | Drill | None, now: float) -> float:
    if order is None or (isinstance(order, Drill) and order.called_off):
        return 0.0
    length = order.seconds + (order.before if isinstance(order, Drill) else 0)
    return min(max(order.issued + length - now, 0.0), length)
