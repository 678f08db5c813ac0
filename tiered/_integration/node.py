"""A node, its loads and its transactions, as integrations see them."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._base.runtime import BLOCKING, Runtime, drive
from tiered._core import loads, transactions
from tiered._core.coherence import backlog
from tiered._core.hooks import Observer, ReadHooks
from tiered._core.space import Update, tag_texts
from tiered._core.stats import Stats
from tiered._store import events
from tiered._store.events import Kind, Target


class Node:
    """The node of one `Cache`."""

    def __init__(self, cache: Cache) -> None:
        self._node = cache._node
        self._spaces = cache._node.spaces
        self.prefix = cache.settings.prefix
        self._warned: set[tuple[str, str]] = set()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and other._node is self._node

    def __hash__(self) -> int:
        return id(self._node)

    @property
    def id(self) -> str:
        return self._node.remote.node_id.hex()

    @property
    def started(self) -> bool:
        """Whether its threads have started, which they do at its first use."""
        return self._node.pulse.started

    @property
    def closed(self) -> bool:
        return self._node.health.closed

    def check_open(self) -> None:
        self._node.health.check_open()

    def emit(self, kind: str, level: int, message: str) -> None:
        self._node.alerts.emit(kind, level, message)

    def warn_once(self, kind: str, subject: str, message: str) -> None:
        if (kind, subject) not in self._warned:
            self._warned.add((kind, subject))
            self.emit(kind, logging.WARNING, message)

    def health(self) -> tuple[str, int]:
        """Its state, and how many writes are pending. Unlike `Cache.health`, starts no thread."""
        return self._node.health.state(), len(self._node.queue.pending)

    def stats(self) -> Iterator[tuple[str, Stats, bool]]:
        """For each namespace: its name, its counts, and whether an operator has bypassed it."""
        return ((each.name, each.stats(), each.bypassed) for each in self._spaces.all())

    # Keys and tags

    def owns(self, namespace: Namespace) -> bool:
        return namespace._node is self._node

    def key_target(self, namespace: Namespace, key: Any) -> Target:
        return Kind.KEY, namespace.name, namespace._space.key_text(key)

    def tag_sets(self, tag: str) -> None:
        """From now on, each value that is `set` with tags gets this one too."""
        self._spaces.tags_of_sets = (tag,)

    def tag_targets(self, tags: Iterable[Any]) -> list[Target]:
        return [(Kind.TAG, "", tag) for tag in tag_texts(tags, most=None)]

    def namespaces(self) -> list[str]:
        return list(self._node.readers)

    # Reads

    @property
    def tick(self) -> int:
        """Rises with each invalidation that the node applies."""
        return self._spaces.history.tick

    def tags_changed(self, tags: Iterable[str], since: int) -> bool:
        return self._spaces.history.tags_changed(tags, since)

    def lost_since(self, tick: int) -> bool:
        """Whether the node may have missed invalidations since that tick."""
        return self._spaces.history.key_changed("", "%", tick)

    def loads(self) -> list["Load"]:
        """This node's loads that the caller is inside, innermost first."""
        if loads.LOADING.get() is None:
            return []
        return [Load(self, each) for each in loads.running() if each.spaces is self._spaces]

    @contextlib.contextmanager
    def watching_reads(self, hooks: ReadHooks) -> Iterator[None]:
        spaces = self._spaces
        own = hooks._replace(before_load=lambda load: hooks.before_load(Load(self, load)))
        with spaces.lock:
            spaces.read_hooks += (own,)
        yield
        with spaces.lock:
            spaces.read_hooks = tuple(each for each in spaces.read_hooks if each is not own)

    def begin_varying(self, namespace: str) -> None:
        """From now on, the namespace's local hits ask for the caller's data source too."""
        with self._spaces.lock:
            if (space := self._spaces.get(namespace)) and not space.varies:
                space.begin_varying()

    def open_transactions(self) -> list[Any]:
        """The transactions that the current thread or task is inside."""
        return transactions.open_on(self._spaces)

    @property
    def has_joined(self) -> bool:
        """Whether the node has heard from Redis. No rows that were read before that are stored."""
        return bool(self._node.log.cursor.epoch) or self.closed

    async def join(self, runtime: Runtime) -> None:
        await self._node.pulse.regain_trust(self._node.remote.budget(runtime))

    # Writes

    async def invalidate(self, targets: Sequence[Target], runtime: Runtime) -> None:
        """Send them now, whatever transactions are open."""
        if not self.closed:
            await self._node.writer.send(self._node.remote.budget(runtime), targets)

    def queue(self, targets: Sequence[Target], updates: Sequence[Update] = ()) -> Any:
        """Apply them on this node. Returns a ticket for `deliver` or `hand_over`, or None."""
        return self._node.writer.queue(targets, updates) if targets and not self.closed else None

    async def deliver(self, runtime: Runtime, ticket: Any) -> str:
        """Returns the epoch in which Redis has acknowledged all of the ticket, or ""."""
        node, epoch = self._node, self._node.log.floors.epoch
        if not (ticket and await node.writer.deliver(node.remote.budget(runtime), ticket)):
            return ""
        with self._spaces.lock:
            is_sure = node.log.floors.epoch == epoch and not node.queue.owes(ticket)
        return epoch.hex() if is_sure else ""

    def hand_over(self, ticket: Any, again_after: Iterable[float] = ()) -> None:
        """Leave the ticket to the heartbeat, which repeats it after each of these delays."""
        if ticket:
            for delay in again_after:
                self._node.queue.repeat(ticket.targets, delay)
            self._node.pulse.start()
            self._node.queue.settle(ticket)

    # The outbox's relay

    def wake(self) -> None:
        """Have the observers' `tend` called soon."""
        self._node.pulse.nudge()

    def observe(self, observer: Observer) -> Callable[[], None]:
        """Returns the function that undoes it."""
        self._node.observe(observer)
        return lambda: self._node.unobserve(observer)

    @property
    def is_in_touch(self) -> bool:
        """Whether it has just heard from Redis."""
        return self._node.health.is_trusted()

    def confirmed_epoch(self) -> str:
        """Ask Redis. Empty if it does not answer."""
        node = self._node
        reached = drive(node.pulse.catch_up(node.remote.budget(BLOCKING)))
        return node.log.floors.epoch.hex() if reached else ""

    def redis_time(self) -> float:
        return self._node.clock.log_time()

    def settled_before(self) -> float:
        """A time on Redis's clock. No failover undoes a write that was acknowledged before it."""
        return self.redis_time() - backlog.RECENT_SECONDS


def pack_targets(targets: Iterable[Target]) -> bytes:
    """The payload of an outbox row of version 1."""
    return events.pack_changes(list(backlog.changes_of(targets)))


def unpack_targets(payload: bytes) -> list[Target] | None:
    if (changes := events.unpack_changes(payload)) is None:
        return None
    return [(each.kind, each.namespace, name) for each in changes for name in each.names]


class Load:
    """One call of a loader."""

    __slots__ = ("_load", "_node")

    def __init__(self, node: Node, load: loads.Load) -> None:
        self._node = node
        self._load = load

    @property
    def namespace(self) -> str:
        return self._load.space.name

    @property
    def settings(self) -> Any:
        return self._load.space.settings

    def held(self) -> Iterator[object]:
        """The loader's arguments and closure."""
        return transactions.held_by(self._load.function)

    def varies_by(self, word: str) -> bool:
        """Whether `ReadHooks.context` gave this word of letters and digits when the call began."""
        return word in next(iter(self._load.texts), "").partition("%@")[2]

    def depends_on(self, tags: Iterable[str], group: str | None = None) -> None:
        """`group` is invalidated whenever one of the tags is, and stands for too many of them."""
        self._load.depends_on(tags, group)

    def read_as_of(self, tick: int) -> None:
        """The loader's rows may date from this tick, so a later invalidation of them counts."""
        self._load.read_as_of(tick)

    def reads_latest(self) -> None:
        """The loader reads what is committed now, however old the transactions around it are."""
        self._load.reads_latest = True

    def veto(self, reason: str = "") -> None:
        """Neither store nor share the value. With a `reason`, warn once for the namespace."""
        self._load.veto("transaction")
        if reason:
            message = f"a value of namespace {self.namespace!r} is not cached, since {reason}"
            self._node.warn_once("not_stored", self.namespace, message)

    def veto_if(self, outdated: Callable[[], bool]) -> None:
        """`outdated` is called once the loader has ended and the node has read the log."""
        self._load.veto_if(outdated)

    @property
    def used(self) -> set[object]:
        """The transactions that it has read from, and whatever else an integration notes of it."""
        return self._load.used


class Transaction(transactions.Transaction):
    """A database transaction, as the cache's calls in its thread or task see it.

    Their invalidations go to `touch`, and their sets to `stage`. While it is `writing`, both wait
    for its end, and no load that has used it is stored. Before that, a load is stored unless what
    it read was invalidated after `tick`.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        super().__init__(node._spaces, writing=False)
        self.lock = node._spaces.lock

    def use(self) -> None:
        """The current thread or task reads from it, and so does each loader that it is inside."""
        self.enter()
        if loads.LOADING.get() is not None:
            for load in loads.running():
                load.used.add(self)

    def is_as_old_as(self, other: "Transaction | None") -> None:
        """Date this transaction back to the start of `other`, or with None to an unknown time."""
        tick, began = (other.tick, other.began) if other else (-1, -math.inf)
        self.tick, self.began = min(self.tick, tick), min(self.began, began)
