"""A view of a fleet from outside, and the orders that can be given to it. Every call blocks."""

import math
import os
import random
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import msgspec

from tiered._base.call import Busy, Call
from tiered._base.errors import ConfigError, TieredError
from tiered._base.runtime import BLOCKING, drive
from tiered._config.settings import CacheSettings
from tiered._config.spelling import nearest
from tiered._config.units import duration_text
from tiered._engine.fleet import messages
from tiered._engine.fleet.messages import Bypass, Drill, Orders, Profile, Report, Timeline
from tiered._engine.flows import write
from tiered._engine.host import Host
from tiered._engine.node import Node
from tiered._shared.events import Target
from tiered._shared.link.connect import connect
from tiered._shared.protocol import NOWHERE, Cursor, Page
from tiered._shared.redis.store import RedisStore

T = TypeVar("T")

_ATTEMPTS = 20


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
        """Writes go the way that any node's do. It starts with the first."""
        return Node(self.settings, self.store, Host())

    def run(self, flow: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        """Run `flow(call, *arguments)`."""
        call = Call(BLOCKING, self.settings.redis_timeout)
        try:
            self.store.link.survey(call)
            return drive(flow(call, *arguments))
        except Busy as error:
            raise TieredError(str(error) or "Redis did not answer in time") from None

    # Looking

    def page(self, cursor: Cursor = NOWHERE) -> Page | None:
        """The log. None if there is none under the prefix: a mere look must not create one."""
        if not self.run(self.store.has_log):
            return None
        return self.run(self.store.read_log, cursor)

    def now(self) -> float:
        """The log server's clock."""
        return self.run(self.store.read_log, NOWHERE).time

    def nodes(self) -> list[Report]:
        """The live nodes, by name."""
        posted = self.run(self.store.reports).values()
        reports = filter(None, (messages.unpack(data, Report) for data in posted))
        return sorted(reports, key=lambda report: (report.name, report.id))

    def profiles(self, nodes: Iterable[Report]) -> dict[str, Profile]:
        """The nodes' settings, by digest. Redis may have evicted some."""
        for digest in {node.profile for node in nodes} - self._profiles.keys():
            if profile := self._read(messages.profile_blob(digest), Profile):
                self._profiles[digest] = profile
        return self._profiles

    def orders(self) -> Orders:
        return self._read(messages.ORDERS, Orders) or Orders()

    def timelines(self, drill: Drill) -> dict[str, Timeline]:
        """By node id, what has come in: each node posts when its cut ends, and when it is done."""
        names = {node: messages.timeline_blob(drill.id, node) for node in drill.nodes}
        return {node: got for node, name in names.items() if (got := self._read(name, Timeline))}

    # Acting

    def invalidate(self, targets: Sequence[Target]) -> None:
        """Returns only if Redis has them, in the log that the nodes follow."""
        node = self.node
        call = node.call(BLOCKING)
        if not (drive(write.send(node, call, targets)) and drive(self._settled())):
            raise TieredError(node.health().cause or "a Redis shard did not answer")

    def bypass(self, namespace: str, seconds: float) -> None:
        """Switch a namespace off for so long. Zero switches it on again."""
        if seconds > messages.LONGEST_ORDER:
            raise ConfigError(
                f"a bypass may last {duration_text(messages.LONGEST_ORDER)}: "
                "for longer, set enabled = false"
            )

        def change(orders: Orders, now: float) -> None:
            orders.bypasses[namespace] = Bypass(os.urandom(8).hex(), now, seconds)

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

    async def _settled(self) -> bool:
        # An event that Redis took in an epoch which was about to end stays pending.
        node = self.node
        for _ in range(_ATTEMPTS):
            if not await node.keeper.catch_up(node.call(BLOCKING)):
                return False
            if not node.outbox.pending:
                return True
        return False

    def _read(self, blob: str, kind: type[T]) -> T | None:
        return messages.unpack(self.run(self.store.get_blob, blob), kind)

    def _amend(self, change: Callable[[Orders, float], T]) -> T:
        async def attempt(call: Call, now: float) -> tuple[bool, T]:
            store, longest = self.store, messages.LONGEST_ORDER
            old = await store.get_blob(call, messages.ORDERS) or b""
            orders = messages.unpack(old, Orders) or Orders()
            # Until then a node that was cut off may still need to learn that a bypass was lifted.
            kept = orders.bypasses.items()
            orders.bypasses = {name: each for name, each in kept if now < each.issued + longest}
            result = change(orders, now)
            new = messages.pack(orders)
            stored = await store.put_blob(call, messages.ORDERS, new, longest, expect=old)
            # A command that was sent twice finds its own work.
            if stored := stored or await store.get_blob(call, messages.ORDERS) == new:
                await write.notify(self.node, call, "", messages.ORDERS)
            return stored, result

        for _ in range(_ATTEMPTS):
            stored, result = self.run(attempt, self.now())
            if stored:
                return result
        raise TieredError("Redis did not take the order: it may be out of memory")


def seconds_left(order: Bypass | Drill | None, now: float) -> float:
    if order is None or (isinstance(order, Drill) and order.called_off):
        return 0.0
    length = order.seconds + (order.before if isinstance(order, Drill) else 0)
    return min(max(order.issued + length - now, 0.0), length)


def choose(nodes: Sequence[Report], names: Sequence[str] = (), share: float = 1.0) -> list[Report]:
    """Who takes part in a drill: those with these ids or names, or else a share of the willing."""
    for name in names:
        named = [node for node in nodes if name in (node.id, node.name)]
        if not named:
            match = nearest(name, [text for node in nodes for text in (node.id, node.name)])
            hint = f"did you mean {match!r}?" if match else "`tiered status` lists them"
            raise ConfigError(f"no live node is called {name!r}; {hint}")
        if not all(node.allow_drills for node in named):
            raise ConfigError(f"node {name!r} does not have allow_drills = true")
    if names:
        return [node for node in nodes if node.id in names or node.name in names]
    willing = [node for node in nodes if node.allow_drills]
    if not willing:
        raise TieredError(f"none of the {len(nodes)} live nodes has allow_drills = true")
    return random.sample(willing, max(round(share * len(willing)), 1))
