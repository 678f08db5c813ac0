"""Resets, moves the clock of, cuts off and waits for a cache, with or without a server."""

import contextlib
import time
from collections.abc import Callable, Iterator

from tiered._api.cache import Cache
from tiered._base import forks
from tiered._base.errors import TieredError
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, Signal, drive
from tiered._config.units import Duration, seconds
from tiered._core.lifetime import live_nodes
from tiered._core.node import Node
from tiered._guard.guard import BloomGuard
from tiered._store import open as stores
from tiered._store.events import Kind
from tiered._store.memory.store import MemoryStore, empty_all, memory_store

# Of the servers that tests have started for themselves, which `use_memory()` leaves in use.
THROWAWAY_URLS: set[str] = set()
_CAUSE = "tiered.testing.outage"
_POLL = 0.002
# For a Bloom build under way, which a clear would start over.
_BUILD_PATIENCE = 3.0


def reset(cache: Cache) -> None:
    """Clear every open namespace in both tiers, zero the stats, and end any recovery.

    It is a real `clear`: other nodes on the same Redis and prefix lose those entries too. A Bloom
    filter is rebuilt at its next use, so it has the rows that the test inserted until then.
    """
    _reset(cache._node)


def use_memory(cache: Cache | None = None) -> None:
    """Move a cache to a private `memory://` tier for good, so that its tests need no server.

    With no cache it moves every one in the process, and those that are made later. Caches with the
    same URL and prefix are then still one fleet.
    """
    if cache is None:
        replace_servers(lambda: True)
    else:
        _move(cache._node, MemoryStore(cache.settings.prefix))


def advance(cache: Cache, duration: Duration) -> None:
    """Move the cache's clock forward: entries age in both tiers, and delayed repeats are sent.

    Advance every cache that shares the entries.
    """
    node = cache._node
    forks.check()
    node.clock.advance(seconds(duration, "duration"))
    node.queue.queue_repeats()
    _settle(node)


def wait_idle(cache: Cache, timeout: Duration = 10) -> None:
    """Wait for background reloads, event hooks, and invalidations to and from this node.

    Raises TimeoutError. Reloads that async calls started need `await_idle`.
    """
    drive(_wait_idle(cache._node, BLOCKING, timeout))


async def await_idle(cache: Cache, timeout: Duration = 10) -> None:
    """The async form of `wait_idle`."""
    await _wait_idle(cache._node, ASYNC, timeout)


@contextlib.contextmanager
def outage(cache: Cache) -> Iterator[None]:
    """Inside the block the cache acts as if Redis were unreachable. After it, it is recovering."""
    node = cache._node
    outer = node.health.isolation
    _settle(node)
    node.isolate(_CAUSE)
    try:
        yield
    finally:
        node.isolate(outer)
        _settle(node)


def _reset(node: Node) -> None:
    _rest_filters(node)
    node.queue.queue_repeats(everything=True)
    targets = [(Kind.CLEAR, name, "") for name in list(node.readers)]
    if targets:
        ticket = node.writer.ticket(targets, repeat=False)
        drive(node.writer.deliver(node.remote.budget(BLOCKING), ticket))
        _settle(node)
    with node.spaces.lock:
        node.health.end_recovery()
        for space in node.spaces.all():
            space.begin_process()
            node.readers[space.name].restage()
            space.reported.clear()


def replace_servers(lasts: Callable[[], bool]) -> None:
    """Move every cache to memory, and each that is made for as long as `lasts()`."""
    stores.is_replaced = lambda url: url not in THROWAWAY_URLS and lasts()
    for node in live_nodes():
        if stores.is_replaced(url := node.settings.url):
            with contextlib.suppress(TieredError):  # One that was let go of may close meanwhile.
                _move(node, memory_store(url, node.settings.prefix))


def reset_all() -> None:
    empty_all()  # A new cache would find what an earlier one of its fleet has left.
    for node in live_nodes():
        with contextlib.suppress(TieredError):
            _reset(node)


def _move(node: Node, store: MemoryStore) -> None:
    if not isinstance(old := node.remote.store, MemoryStore):
        node.remote.store = store
        old.close()
        node.listener.reconnect()
        _settle(node)
        _reset(node)


def _rest_filters(node: Node) -> None:
    """Rebuilt at once, a filter would miss the rows that the next test is about to insert."""
    deadline = time.monotonic() + _BUILD_PATIENCE
    for space in node.spaces.all():
        if isinstance(guard := space.guard, BloomGuard):
            guard.rest()
            while guard.upkeep.running and not guard.upkeep.error and time.monotonic() < deadline:
                time.sleep(_POLL)


def _settle(node: Node) -> None:
    """Until the node has caught up and delivered all, or has found Redis out of use again."""
    node.health.check_open()
    node.pulse.start()
    # The step under way may have begun before what the caller has just changed.
    for _ in range(2):
        stepped = node.pulse.stepped
        node.pulse.nudge(even_in_outage=True)
        drive(BLOCKING.wait(stepped, node.settings.redis_timeout * 4))
    deadline = time.monotonic() + node.settings.redis_timeout * 4
    while node.queue.pending and not node.health.down and time.monotonic() < deadline:
        drive(node.pulse.catch_up(node.remote.budget(BLOCKING)))


def _work_left(node: Node) -> str | None:
    now = node.clock.now()
    for name, reader in list(node.readers.items()):
        if any(until > now for until in list(reader.reloads.busy.values())):
            return f"a background reload in namespace {name!r}"
    if node.queue.pending and not node.health.down:
        return "undelivered invalidations"
    return "the on_event hook" if node.alerts.worker.running else None


async def _wait_idle(node: Node, runtime: Runtime, timeout: Duration) -> None:
    deadline = time.monotonic() + seconds(timeout, "timeout")
    await node.pulse.catch_up(node.remote.budget(runtime))
    while work := _work_left(node):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the cache is not idle: still waiting for {work}")
        await runtime.wait(Signal(), _POLL)
