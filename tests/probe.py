"""All that the tests know of a running cache's insides, but for the simulation.

Each function is named for what a test wants to know or force, and returns plain data, never a part
of the engine. Use one only where the public interface and `tiered.testing` cannot do the job.
"""

import pkgutil
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from random import Random
from unittest import mock

from support import eventually

from tiered import testing
from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import BLOCKING, drive
from tiered._core import loads
from tiered._core.clock import Clock
from tiered._core.hooks import Observer
from tiered._core.reading import waits
from tiered._core.reading.request import Query
from tiered._fleet import messages
from tiered._fleet.audit import Auditor
from tiered._fleet.reporter import Reporter
from tiered._store import record
from tiered._store.events import Change, Kind
from tiered._store.open import open_store
from tiered._store.writes import Commit

# Constants

_CONSTANTS = {
    "audit_grace": "_fleet.audit:GRACE",
    "bloom_build_lease_seconds": "_guard.build_lease:SECONDS",
    "bloom_build_renew_every": "_guard.build_lease:_RENEW_EVERY",
    "bloom_build_stall": "_guard.build_lease:STALL",
    "bloom_chunk_bytes": "_guard.snapshots:CHUNK_BYTES",
    "bloom_grace": "_guard.upkeep:_GRACE",
    "bloom_poll": "_guard.upkeep:_POLL",
    "bloom_scan_batch": "_guard.source:BATCH",
    "deadlock_patience": "_core.reading.waits:PATIENCE",
    "hook_backlog": "_core.alerts:HOOK_BACKLOG",
    "idle_report_interval": "_fleet.reporter:IDLE_INTERVAL",
    "lease_poll": "_core.leases:_POLL",
    "lease_seconds": "_core.leases:LEASE_SECONDS",
    "max_pending": "_core.coherence.backlog:MAX_TARGETS",
    "overdue_timeouts": "_core.writing.retries:_OVERDUE",
    "reload_backlog": "_core.reading.background:MAX_WAITING",
    "reloads_at_once": "_core.reading.background:MAX_RELOADS",
    "report_interval": "_fleet.reporter:INTERVAL",
    "report_lifetime": "_fleet.reporter:LIFETIME",
    "resend_seconds": "_core.coherence.backlog:RECENT_SECONDS",
    "tag_floors_a_generation": "_core.history:GENERATION",
    "targets_an_event": "_core.writing.sender:TARGETS_AN_EVENT",
    "undelivered_alert_after": "_core.writing.retries:ALERT_AFTER",
    "witness_bytes": "_core.coherence.witness:REMEMBERED_BYTES",
    "unopened_grace": "_api.unopened:GRACE",
}


def constant(name):
    return pkgutil.resolve_name("tiered." + _CONSTANTS[name])


def tune(monkeypatch, **constants):
    """Change constants that no setting reaches."""
    for name, value in constants.items():
        monkeypatch.setattr("tiered." + _CONSTANTS[name].replace(":", "."), value)


# Lifetime


def is_started(cache):
    return cache._node.pulse.started


def watch_cache(cache):
    """Returns a call that tells whether a user, or a decorated function, can still reach it."""
    owner = weakref.ref(cache._owner)
    return lambda: owner() is not None


def watch_engine(cache):
    """Returns a call that tells whether the cache's state is still in memory."""
    node = weakref.ref(cache._node)
    return lambda: node() is not None


def has_crashed(cache):
    """Whether the heartbeat has met an error that it did not expect, or the listener has ended."""
    return bool(cache._node.heartbeat._broken or cache._node.listener.stopped.fired)


def is_telling_events(cache):
    """Whether `on_event` is running or has events to come. Unlike `wait_idle`, it sends nothing."""
    return bool(cache._node.alerts.worker.running)


# Following the log


def epoch(cache):
    return cache._node.log.floors.epoch


def has_vouched(cache):
    """Whether it has nothing more to do as a witness."""
    return cache._node.log._unvouched is None


def append_blindly(url):
    """Log an event as a writer does that has not yet noticed a break."""
    store = open_store(url, "tiered", {})
    drive(store.write(Budget(BLOCKING, 5), Commit(bytes(16), [Change(Kind.NOTICE, "", [])], [])))
    store.close()


def log_cursor(cache):
    """The epoch, position and id of the last event that the node has applied."""
    return tuple(cache._node.log.cursor)


def is_subscribed(cache):
    return cache._node.listener._subscription is not None


def watch_subscription(cache):
    """Returns a call that tells whether a new subscription has replaced the present one."""
    old = cache._node.listener._subscription
    return lambda: cache._node.listener._subscription not in (None, old)


def waits_for_heartbeat(cache):
    """Whether any caller does."""
    return bool(cache._node.pulse.stepped.wakers)


def tag_floors_held(cache):
    floors = cache._node.log.floors._named[""]
    return len(floors._young) + len(floors._old)


def record_invalidations(cache):
    """Returns a list that gains `namespace:key` or `tag:name` for each one read from the log."""
    names = []

    class Heard(Observer):
        def changed(self, change, position):
            if position is not None:
                group = "tag" if change.kind in (Kind.TAG, Kind.ALL_TAGS) else change.namespace
                names.extend(f"{group}:{name or '*'}" for name in change.names)

    cache._node.observe(Heard())
    return names


def record_log_checks(cache):
    """Returns a list that gains an item each time that a caller asks for the end of the log."""
    check, checks = cache._node.check, []

    def now(budget, now=check.now):
        checks.append(None)
        return now(budget)

    check.now = now
    return checks


def hits_are_plain(namespace):
    """Whether the calling code's local hits need no flow."""
    return namespace._space.local.loading() is None


def stop_heartbeats(cache):
    """They ask Redis nothing, and find no news. Returns a call that ends this."""
    log = cache._node.log

    async def no_news(call):
        return True

    log.beat = no_news
    return lambda: delattr(log, "beat")


def deafen(cache):
    """It hears nothing, and goes on trusting itself. Returns a call that gives heartbeats back."""
    cache._node.listener.hear = lambda message: None
    resume = stop_heartbeats(cache)
    assert cache.catch_up()  # A real heartbeat may have been under way.
    return resume


def deafen_unless_asked(cache):
    """Like `deafen`, but a heartbeat that a caller waits for is real. A log check leaves its work
    to one whenever a connection has just been opened."""
    log, pulse, waiting = cache._node.log, cache._node.pulse, []
    real_beat = log.beat
    deafen(cache)

    async def beat(call):
        return not waiting or await real_beat(call)

    async def catch_up(*arguments, catch_up=pulse.catch_up):
        waiting.append(None)
        try:
            return await catch_up(*arguments)
        finally:
            waiting.pop()

    log.beat, pulse.catch_up = beat, catch_up


def count_a_new_connection(cache):
    cache._node.remote.store.counters.opened += 1


def record_heartbeat_pauses(cache):
    """Returns a list that gains the seconds that the node means to rest after each heartbeat."""
    heartbeat, pauses = cache._node.heartbeat, []

    async def step(runtime, step=heartbeat._step):
        pauses.append(await step(runtime))
        return pauses[-1]

    heartbeat._step = step
    return pauses


# Health


def cut_off(cache, cause="the heartbeat has not noticed yet"):
    """An outage that lasts until `reconnect`, however well Redis is. It starts no thread."""
    cache._node.isolate(cause)


def prolong_outage(cache):
    """No heartbeat ends the present outage."""
    cache._node.health.isolation = "the heartbeat has not noticed yet"


def reconnect(cache):
    cache._node.isolate(None)


def skip_time(cache, seconds):
    """`testing.advance` with no catch-up, so that the next read is the first to notice."""
    with mock.patch("tiered.testing.controls._settle"):
        testing.advance(cache, seconds)


def lapse_trust(cache):
    """As if the last heartbeat were older than `coherence_window`."""
    cache._node.health.distrust()


def end_recovery(cache):
    """With no other time passing."""
    cache._node.health.end_recovery()


# Invalidations on their way out


def owed_invalidations(cache):
    """Those pending, and the second deletes that are not yet due."""
    return cache._node.queue.outstanding


def hasten_second_deletes(cache):
    cache._node.queue.queue_repeats(everything=True)


def owe_without_connecting(cache, namespace, key):
    """Make an unused cache owe an invalidation, with no thread or connection to send it."""
    cache._node.pulse.started = True
    cache._node.writer.queue([(Kind.KEY, namespace, key)])


def withhold_invalidations(cache):
    """They stay pending while Redis is in use, as when a caller is cancelled before it sends."""

    async def never_delivered(*arguments, **options):
        return False

    sender, attempt = cache._node.sender, cache._node.sender.attempt
    sender.attempt = lambda budget, ticket: (attempt if ticket.condition else never_delivered)(
        budget, ticket
    )
    cache._node.retries.retry = never_delivered


@contextmanager
def unanswered_invalidations(cache):
    """Each attempt gets no reply, and that is no outage. Yields a list of the attempts' times."""
    store, attempts = cache._node.remote.store, []

    async def refuse(call, commit):
        attempts.append(time.monotonic())
        raise NoReply

    store.write = refuse
    try:
        yield attempts
    finally:
        del store.write


# Loads


def waiting_callers(namespace, key):
    """How many wait for this node's load of the key."""
    flight = namespace._space.flights.open.get(str(key))
    landing = flight and flight.landings.get(str(key))
    return len(landing.wakers) if landing else 0


def waits_for_another_node(namespace):
    """Whether a caller waits for a key whose lease is held elsewhere."""
    return bool(namespace._node.leases._watchers)


def queued_loads(namespace):
    """How many wait for a place under `max_loads` or `outage_max_loads`."""
    return len(namespace._reader.origin.permits._queue)


def is_reloading(namespace):
    """Whether a background reload is under way or backing off."""
    return bool(namespace._reader.reloads.busy)


def awaiting_reload(namespace, key):
    """How many callers wait for the key's reload under `soft_timeout`."""
    reload = namespace._reader.reloads._awaited.get(str(key))
    return len(reload.wakers) if reload else 0


def is_idle(namespace):
    """Whether no flight, permit or lease is left over."""
    leases, permits = namespace._node.leases, namespace._reader.origin.permits
    flights = namespace._space.flights.open
    return not (flights or permits.running or permits._queue or leases.held or leases._watchers)


def loader_depth():
    """How many loaders the calling code is inside."""
    return len(list(loads.running()))


def take_load_place(namespace):
    """Use up one of `max_loads`. Returns a call that gives it back, from any thread."""
    limits = namespace._reader.origin.permits
    request = namespace._reader.request(BLOCKING, Query({}, {}, None))
    assert limits.try_enter(request, namespace._node.clock.now())
    return lambda: limits.leave(request)


def starve_loads_when(monkeypatch, condition):
    """Every transaction then holds a connection that a load needs, and the queue asks soon."""
    monkeypatch.setattr("tiered._core.reading.limits.PATIENCE", 0.05)
    starves = "tiered._core.transactions.Transaction.starves_a_load"
    monkeypatch.setattr(starves, lambda transaction: condition())


def count_deadlock_checks(monkeypatch):
    """By waiting caller, how often it has found that it is not part of a deadlock."""
    checks, real = Counter(), waits.is_deadlocked

    async def counted(request, *others):
        deadlocked = await real(request, *others)
        checks[request] += not deadlocked
        return deadlocked

    monkeypatch.setattr(waits, "is_deadlocked", counted)
    return checks


def apply_sets_late(monkeypatch):
    """A `set` then reaches its own node with Redis's reply, and not while Redis works."""
    monkeypatch.setattr("tiered._core.writing.sender.BusyBudget", lambda budget, work: budget)


def pace_reloads_by(namespace, clock):
    """`outage_refresh_rate` goes by this clock, and all else by the cache's own."""
    pace = namespace._reader.local.pace
    allows = pace.allows
    pace.allows = lambda now, repeat: allows(clock(), repeat=repeat)


def foreign_lease(cache, until):
    """The bytes of a lease that another node took just now, and holds until that Unix time."""
    floors = cache._node.log.floors
    return record.pack_lease(record.new_stamp(Random(0)), until, floors.epoch, floors.top)


# The local tier


def holds_locally(namespace, key):
    """Fresh or not. Unlike a read, it makes no catch-up."""
    return namespace._space.local.peek(str(key)) is not None


def drop_locally(namespace, key):
    namespace._space.local.drop(str(key))


def local_lifetimes(namespace):
    """For each local entry, the seconds to its expiry from its load's start, and from now."""
    local, now = namespace._space.local, namespace._node.clock.now()
    entries = [*local._values.entries.values(), *local._absents.entries.values()]
    return [(entry.expires - entry.born, entry.expires - now) for entry in entries]


def indexed_keys(namespace):
    """How many keys the index that serves hits holds."""
    return len(namespace._space.local.index)


def lines_run_to_doubt_all(cache):
    """Have the node doubt its entries, as in a new epoch, and count the work under its lock."""
    spaces, lines = cache._node.spaces, []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    with spaces.lock:
        sys.settrace(trace)
        spaces.doubt(carry=False)
        sys.settrace(None)
    return len(lines)


def tags_tracked(cache):
    """How many tags the node keeps state for, on behalf of its local entries."""
    return len(cache._node.spaces._tags._cells)


def hits_are_fast(namespace):
    """Whether no transaction or bypass keeps local hits off their fast path."""
    return not (namespace._space.local.held or namespace._space.local.tags.held)


def allow_only_fast_hits(monkeypatch, namespace):
    """A read raises unless the local tier or the Bloom filter answers it on the fast path."""
    namespace._node.health.window = float("inf")
    assert drive(namespace._node.pulse.catch_up(namespace._node.remote.budget(BLOCKING)))
    monkeypatch.setattr("tiered._api.namespace.Request", None)


@contextmanager
def locks_held_elsewhere(cache):
    """Another thread holds all of the engine's locks, so whatever takes one waits."""
    node, taken, done = cache._node, threading.Event(), threading.Event()
    parts = [*vars(node).values()]
    for reader in node.readers.values():
        parts += reader.reloads, reader.origin.permits, reader.local.pace, reader.space
    kinds = (type(threading.RLock()), type(threading.Lock()))
    held = [getattr(part, name) for part in parts for name in getattr(part, "__dict__", ())]

    def hold():
        with ExitStack() as stack:
            for lock in {each for each in held if isinstance(each, kinds)}:
                stack.enter_context(lock)
            taken.set()
            done.wait()

    threading.Thread(target=hold, daemon=True).start()
    taken.wait()
    try:
        yield
    finally:
        done.set()


def forbid_building_keys(monkeypatch):
    """A decorated call raises if it has to spell its key out, as a hit should not."""
    for name in "load", "load_word":
        monkeypatch.setattr(f"tiered._api.decorators.cached.CachedFunction.{name}", None)


# Connections


def drop_idle_connections(cache):
    cache._node.remote.store.link.server.drop_idle()


def open_connections(cache, count):
    """Have that many in the pool, so that as many calls at once need no new one."""
    node = cache._node
    pool = node.remote.store.link.server.pool
    for wire in [drive(pool.acquire(node.remote.budget(BLOCKING))) for _ in range(count)]:
        pool.release(wire)


def take_connection(cache):
    """Keep one from the pool, as a caller that waits does. Returns a call that gives it back."""
    pool = cache._node.remote.store.link.server.pool
    wire = eventually(pool.take)
    return lambda: pool.release(wire)


def connections_are_idle(cache):
    """Whether all are back in the pool, and nobody waits for one."""
    pool = cache._node.remote.store.link.server.pool
    return len(pool.idle) == len(pool.wires) and not pool.waiters


def shard_ports(cache):
    """Those of the Cluster's primaries, as far as the node knows."""
    return [shard.address[1] for shard in cache._node.remote.store.link.slots.live()]


def record_round_trips(namespace, trips):
    """Append to `trips` the number of commands in each round trip about the namespace's keys."""
    space = namespace._space
    link = namespace._node.remote.store.link

    def deliver(call, commands, deliver=link.deliver):
        if any(isinstance(w, bytes) and w.startswith(space.prefix) for _, c in commands for w in c):
            trips.append(len(commands))
        return deliver(call, commands)

    link.deliver = deliver


@contextmanager
def redis_forbidden(cache):
    """A call raises if it reads from Redis, writes to it or waits for it."""
    node = cache._node

    def touch_redis(*arguments):
        raise AssertionError("a caller went to Redis")

    node.remote.store.read = node.remote.store.write = touch_redis
    spend, Clock.spend = Clock.spend, touch_redis
    try:
        yield
    finally:
        del node.remote.store.read, node.remote.store.write
        Clock.spend = spend


# Bloom filters


def is_tending_filter(namespace):
    """Whether a build, or a transfer of a snapshot, is under way."""
    return bool(namespace._space.guard.upkeep.running)


def filter_rejects(namespace, key):
    """Whether the filter would answer a read at once. Unlike a read, it never waits."""
    return namespace._space.rejects(str(key))


# Operators


def is_bypassed(namespace):
    return namespace._space.bypassed


def ignore_bypasses(monkeypatch):
    monkeypatch.setattr("tiered._fleet.orders.TimedOrders.obey", lambda self, orders: None)


def send_orders(operator, data):
    """Store any bytes as the fleet's orders, and tell the nodes."""
    operator.run(operator.store.put_blob, messages.ORDERS, data, 60)
    operator.run(lambda budget: operator.node.writer.notify(budget, "", messages.ORDERS))


def sizes_posted(monkeypatch, cache, *, heartbeats, seconds_apart):
    """The bytes of each post that an unused cache would make to operators over those heartbeats."""
    node, sizes = cache._node, []
    now = node.clock.now()

    async def put(budget, name, data, seconds):
        sizes.append(len(data))

    with monkeypatch.context() as patch:
        patch.setattr(node.clock, "now", lambda: now)
        patch.setattr(node.pulse, "started", True)
        patch.setattr(node.remote.store, "put_report", put)
        patch.setattr(node.remote.store, "put_blob", put)
        reporter = Reporter(node, Auditor(node))
        for _ in range(heartbeats):
            drive(reporter.post(node.remote.budget(BLOCKING), None))
            now += seconds_apart
    return sizes
