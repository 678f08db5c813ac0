"""What each scenario does to Redis or to the database, and the proof that it took effect."""

import time
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tiered._base.text import counted
from tiered._rig import ClusterGroup, Proxy, RedisServer, SentinelGroup
from tiered._tools.drill.fleet.shop import DatabaseError, Shop
from tiered._tools.drill.fleet.stored_calls import COUNTER, LOCK, SESSIONS
from tiered._tools.drill.fleet.subjects import NAMESPACE, PREFIX, RELAY_EVERY, STORED
from tiered._tools.drill.fleet.workload import HOT_KEY
from tiered._tools.drill.history import ABSENT, Cut, History
from tiered._tools.drill.linearizability import Call, Kind
from tiered._tools.drill.plan import Plan
from tiered._tools.drill.report.model import Evidence
from tiered._tools.drill.spans import Span, grouped

_PROBE_TIMEOUT = 0.2
_REPLICA_LAG = 1.0
"""The most, in seconds."""
_OUTBOX_DELAY = 4 * RELAY_EVERY
"""A relay's interval, and time to spare for a node to notice the outage."""


@dataclass
class Stage:
    plan: Plan
    resources: ExitStack
    meanwhile: Callable[[], None]
    start: float = 0.0
    shops: list[Shop] = field(default_factory=list)

    def until(self, moment: float) -> None:
        """Wait until this many seconds after the start."""
        while (left := self.start + moment - time.monotonic()) > 0:
            self.meanwhile()
            time.sleep(min(left, 0.05))

    def through_fault(self, steps: int) -> Iterator[int]:
        """Yield at evenly spaced moments of the fault, and return at its end."""
        plan = self.plan
        for step in range(steps):
            yield step
            self.until(
                plan.fault_begins + (plan.fault_ends - plan.fault_begins) * (step + 1) / steps
            )


class Fault:
    """One Redis for both fleets, so that the same fault strikes both at the same moment."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.plan = stage, stage.plan
        self.cuts: list[Cut] = []
        self.slowdowns: list[tuple[float, float]] = []
        self.setbacks: list[Call] = []
        self.evidence: list[Evidence] = []
        self.urls = [self.build()] * self.plan.nodes

    def build(self) -> str:
        """Start the servers, and return their URL."""
        self.server = self.stage.resources.enter_context(RedisServer())
        return self.server.url

    def prepare(self) -> None:
        """Called some time before the fault."""

    def strike(self) -> None:
        """Called when the fault is due. Returns once all is mended."""
        self.hold()

    def review(self, history: History, window: Span) -> None:
        """Add the evidence that only the history of tiered's fleet can give."""

    def hold(self) -> None:
        self.stage.until(self.plan.fault_ends)

    def prove(self, seen: object, what: str) -> None:
        self.evidence.append(Evidence(what, bool(seen)))

    @contextmanager
    def cutting(
        self,
        *only: int,
        forgets: bool = False,
        keys: frozenset[int] | None = None,
        witnessed: bool = False,
    ) -> Iterator[None]:
        began, nodes = time.monotonic(), only or tuple(range(self.plan.nodes))
        yield
        self.cuts.append(Cut(nodes, began, time.monotonic(), forgets, keys, witnessed))

    @contextmanager
    def causing(self, kind: Kind, *keys: str, since: float | None = None) -> Iterator[None]:
        """Tells the checker of stored values what happens meanwhile, to these keys or to all."""
        began = since or time.monotonic()
        yield
        self.setbacks += [Call(kind, key, began, time.monotonic()) for key in keys or [None]]


class Kill(Fault):
    def strike(self) -> None:
        self.server.call("SET", "marker", 1)
        with self.cutting(forgets=True), self.causing("loss"):
            self.server.kill()
            self.prove(_ping(self.server.url) is None, "Redis was killed and refused connections")
            self.hold()
            self.server.start()
        self.prove(not self.server.call("EXISTS", "marker"), "it came back empty")


class KillWithOutbox(Kill):
    def review(self, history: History, window: Span) -> None:
        """Looks at the reads of rows that another node had changed since Redis died."""
        history.has_outbox = True
        writes = grouped(history.writes, lambda write: write.key)
        are_current = [
            read.version >= max(due)
            for read in history.reads
            if read.began < window.ended and not read.failure
            if (
                due := [
                    write.version
                    for write in writes[read.key]
                    if write.node != read.node and write.committed > window.began
                    if write.invalidated + _OUTBOX_DELAY < read.began
                ]
            )
        ]
        self.prove(
            are_current and all(are_current),
            f"with Redis dead, every read saw other nodes' writes after {_OUTBOX_DELAY:g} s "
            f"({sum(are_current):,} of {len(are_current):,})",
        )


class Freeze(Fault):
    def strike(self) -> None:
        with self.cutting():
            self.server.freeze()
            self.prove(_ping(self.server.url) is None, "Redis was stopped and answered no PING")
            self.hold()
            self.server.thaw()


class Proxied(Fault):
    def build(self) -> str:
        super().build()
        self.proxy = self.stage.resources.enter_context(Proxy(self.server))
        return self.proxy.url


class Slow(Proxied):
    def strike(self) -> None:
        delay, slowed = self.plan.redis_delay, time.monotonic()
        with redis.Redis.from_url(self.proxy.url, socket_timeout=None) as probe:
            probe.ping()
            self.proxy.delay(delay / 2)
            began = time.monotonic()
            probe.ping()
            took = time.monotonic() - began
        self.prove(took >= delay * 0.99, f"a PING took {took * 1000:.0f} ms")
        self.hold()
        self.proxy.heal()
        self.slowdowns.append((slowed, time.monotonic() + delay))


class Partition(Proxied):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.urls[1:] = [self.server.url] * (self.plan.nodes - 1)

    def strike(self) -> None:
        with self.cutting(0):
            self.proxy.mute()
            alone = _ping(self.proxy.url) is None and self.server.call("PING")
            self.prove(alone, "a PING was lost on node 0's path and answered on the others'")
            self.hold()
            # Bytes are missing from their streams. TCP would have given these connections up.
            self.proxy.cut()
            self.proxy.heal()


class SubscriberDrop(Proxied):
    def strike(self) -> None:
        """First the subscriptions stay open and hear nothing, then Redis keeps closing them."""
        muted, closed = self.proxy.subscribers, 0
        self.proxy.mute(only="subscribers", direction="replies")
        for step in self.stage.through_fault(10):
            if step >= 5:
                closed += self.server.call("CLIENT", "KILL", "TYPE", "pubsub")
                self.proxy.heal()
        self.prove(muted >= self.plan.nodes, f"{muted} subscriptions were muted")
        self.prove(closed, f"Redis closed a subscription {closed} times")


class Flush(Fault):
    def strike(self) -> None:
        with self.cutting(forgets=True), self.causing("loss"), self.server.client() as client:
            before, _, after = client.pipeline().dbsize().flushall().dbsize().execute()
        self.prove(before and not after, f"FLUSHALL removed {before:,} keys")
        self.hold()


class Rollback(Fault):
    def prepare(self) -> None:
        self.server.call("SET", "marker", "old")
        with self.causing("snapshot"):
            self._snapshot, self._taken = self.server.snapshot(), time.monotonic()
        # However late a busy machine took it, there must be time for writes to forget.
        self.stage.until(self._taken - self.stage.start + self.plan.fault_begins * 0.7)

    def strike(self) -> None:
        self.server.call("SET", "marker", "new")
        with self.cutting(forgets=True, witnessed=True), self.causing("rollback"):
            self.server.restart(self._snapshot)
        age = self.cuts[0].began - self._taken
        undone = self.server.call("GET", "marker") == "old"
        self.prove(undone, f"Redis restarted from a snapshot {age:.1f} s old")
        self.hold()

    def review(self, history: History, window: Span) -> None:
        lost = sum(self._taken < write.committed < window.began for write in history.writes)
        self.prove(lost, f"it forgot {lost} invalidations")


class Expire(Fault):
    """The entries' own lifetimes do the work."""

    def review(self, history: History, window: Span) -> None:
        expired = int(self.server.info()["expired_keys"])
        self.prove(expired, f"Redis expired {counted(expired, 'key')}")


class HotKey(Expire):
    def review(self, history: History, window: Span) -> None:
        super().review(history, window)
        reads = sum(
            read.key == HOT_KEY and window.meets(read.due, read.due) for read in history.reads
        )
        self.prove(reads, f"one key was read {reads:,} times during the surge")


class Penetration(Fault):
    def review(self, history: History, window: Span) -> None:
        rows = {row.key for row in history.versions}
        absent = {read.key for read in history.reads if read.version == ABSENT} - rows
        self.prove(absent, f"{len(absent):,} different keys that do not exist were asked for")


class WriteRace(Fault):
    def review(self, history: History, window: Span) -> None:
        commits = sorted((write.key, write.committed) for write in history.writes)
        races = sum(
            bisect(commits, (load.key, load.began)) < bisect(commits, (load.key, load.ended))
            for load in history.loads
        )
        self.prove(races, f"a row changed under a running load {races:,} times")


class OriginDown(Fault):
    def strike(self) -> None:
        for shop in self.stage.shops:
            shop.set_down(True)
        try:
            self.stage.shops[0].find(HOT_KEY)
        except DatabaseError:
            self.prove(True, "the database refused queries")
        self.hold()
        for shop in self.stage.shops:
            shop.set_down(False)

    def review(self, history: History, window: Span) -> None:
        failed = sum(load.version is None for load in history.loads)
        self.prove(failed, f"{failed:,} loads failed")


class SentinelFailover(Fault):
    def build(self) -> str:
        self.group = self.stage.resources.enter_context(SentinelGroup(down_after=1.0))
        return self.group.url

    def strike(self) -> None:
        with self.cutting(forgets=True, witnessed=True), self.causing("rollback"):
            with self.causing("snapshot", since=time.monotonic() - _REPLICA_LAG):
                old = self.group.kill_primary()
            new = self.group.wait_for_failover(old)
        took = self.cuts[0].ended - self.cuts[0].began
        promoted = _ping(old.url) is None and new.call("ROLE")[0] == "master"
        self.prove(promoted, f"the primary was killed, and a replica promoted {took:.1f} s later")
        self.hold()


class Clustered(Fault):
    def build(self) -> str:
        # A long node timeout, so that a starved machine causes no failure of its own.
        self.cluster = self.stage.resources.enter_context(ClusterGroup(node_timeout=15))
        return self.cluster.url


class ShardLoss(Clustered):
    """The log lives on another shard, so the other keys have no excuse until this one returns."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._shard = self.cluster.shard_of(f"{PREFIX}:{NAMESPACE}:{HOT_KEY}")
        self._keys = frozenset(key for key in range(self.plan.keys) if self._holds(NAMESPACE, key))

    def _holds(self, namespace: str, key: object) -> bool:
        return key_slot(f"{PREFIX}:{namespace}:{key}".encode()) in self._shard.slots

    def strike(self) -> None:
        server = self._shard.primary
        held = server.call("DBSIZE")
        lost = [key for key in (*SESSIONS, LOCK, COUNTER) if self._holds(STORED, key)]
        with self.cutting(keys=self._keys), self.causing("loss", *lost):
            self._shard.kill()
            self.prove(held and _ping(server.url) is None, f"a shard with {held:,} keys was killed")
            self.hold()
        with self.cutting(forgets=True, witnessed=True):  # Every key waits for a witness.
            self.cluster.restart(self._shard)


class Reshard(Clustered):
    def strike(self) -> None:
        """Every slot that holds a key moves on by one shard: the log's too."""
        shards = self.cluster.shards
        batches = []
        for shard in shards:
            with shard.primary.client() as client:
                slots = sorted({key_slot(key) for key in client.scan_iter(count=1000)})
            batches += [batch for batch in (slots[::2], slots[1::2]) if batch]
        move = None
        for step in self.stage.through_fault(len(batches)):
            if move:
                move.finish()
            move = self.cluster.begin_move(batches[step])
            move.move_keys()
        if move:
            move.finish()
        moved = sum(map(len, batches))
        errors = [shard.primary.info("INFO", "errorstats") for shard in shards]
        redirects = sum(
            int(each.get(f"errorstat_{kind}", "count=0").partition("=")[2])
            for each in errors
            for kind in ("MOVED", "ASK")
        )
        self.prove(redirects, f"{moved:,} slots moved, and Redis redirected {redirects:,} commands")


def _ping(url: str) -> object:
    """None if there is no answer."""
    options = {"socket_timeout": _PROBE_TIMEOUT, "socket_connect_timeout": _PROBE_TIMEOUT}
    try:
        with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options) as client:
            return client.ping()
    except redis.RedisError:
        return None
