"""`namespace.bloom`: the controls of a namespace's Bloom filter."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._config.units import Duration, seconds
from tiered._core.space import Space
from tiered._guard.guard import BloomGuard
from tiered._guard.upkeep import RebuildCall
from tiered._keys.text import each_key

_BATCH = 10_000
_LOOK_AGAIN = 0.25


@dataclass(frozen=True, slots=True)
class BloomInfo:
    """A node's filter at one moment.

    Attributes:
        ready: Whether the node has a filter. Until then, every key gets through.
        building: Whether it is building or loading one, beside any that is in use.
        builds: How many filters this node has built itself.
        error: Why its last build failed, if it did.
        capacity: How many keys the filter is sized for.
        keys: How many keys `Bloom`'s `keys` function yielded at the last build.
        age: The seconds since that build ended.
        nbytes: The memory that the filter takes.
        fill: The share of its bits that are set.
        estimated_error_rate: The share of nonexistent keys that get through.
    """

    ready: bool
    building: bool
    builds: int
    error: str | None
    capacity: int
    keys: int = 0
    age: float = 0.0
    nbytes: int = 0
    fill: float = 0.0
    estimated_error_rate: float = 1.0


class BloomControl:
    """The controls of a namespace's Bloom filter.

    A node gets its filter at its first read, `wait_ready` or `info`. Reads never wait for it. One
    node builds it and stores a snapshot in Redis, which the others load. If Redis refuses the
    snapshot, each node builds its own.

    The filter is rebuilt after `rebuild_every`, by `rebuild()`, and when its estimated error rate
    passes `error_rate`. The old one stays in use meanwhile. Every key gets through while a node
    loads a snapshot. After a `clear`, a loss of Redis's data, or invalidations that the node has
    missed, every key gets through until the next build.

    In an outage, a node does not hear of the keys that others add, so a rejection counts as a stale
    answer. The filter goes on rejecting keys for up to `stale_ttl`. Meanwhile the loader is asked
    as often as `outage_refresh_rate` allows, and always with `fresh=True`.
    """

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace
        self._space: Space = namespace._space

    def wait_ready(self, timeout: Duration | None = None) -> bool:
        """Wait until this node has a filter. False if the time runs out first."""
        return drive(self._wait_ready(BLOCKING, timeout))

    async def await_ready(self, timeout: Duration | None = None) -> bool:
        """The async form of `wait_ready`."""
        return await self._wait_ready(ASYNC, timeout)

    def add(self, keys: Iterable[Any]) -> bool:
        """Tell the fleet that these keys now exist. Returns False if that is queued.

        It invalidates them, which also drops any cached None.
        """
        return drive(self._add(BLOCKING, keys))

    async def aadd(self, keys: Iterable[Any]) -> bool:
        """The async form of `add`."""
        return await self._add(ASYNC, keys)

    def rebuild(self) -> bool:
        """Build from `keys()` now, for the whole fleet. Raises what `keys()` raises.

        If Redis is unreachable, it queues a `clear(absent_only=True)` instead and returns False.
        """
        return drive(self._rebuild(BLOCKING))

    async def arebuild(self) -> bool:
        """The async form of `rebuild`."""
        return await self._rebuild(ASYNC)

    def info(self) -> BloomInfo:
        """The state of this node's filter. It never waits for Redis."""
        guard = self._guard()
        guard.visit()
        replica, upkeep = guard.replicas.current, guard.upkeep
        work = (guard.replicas.draft is not None, upkeep.builds, upkeep.error)
        if replica is None or (bloom := replica.filter) is None:
            return BloomInfo(False, *work, guard.settings.capacity)
        return BloomInfo(
            True,
            *work,
            capacity=bloom.capacity,
            keys=replica.build.keys,
            age=upkeep.age(replica.build),
            nbytes=bloom.nbytes,
            fill=bloom.fill,
            estimated_error_rate=bloom.estimated_error_rate,
        )

    def _guard(self) -> BloomGuard:
        if not isinstance(self._space.guard, BloomGuard):
            raise ConfigError(
                f"namespace {self._space.name!r} has no Bloom filter: "
                "open it with bloom=tiered.Bloom(keys, capacity)"
            )
        return self._space.guard

    async def _wait_ready(self, runtime: Runtime, timeout: Duration | None) -> bool:
        guard = self._guard()
        limit = math.inf if timeout is None else seconds(timeout, "timeout")
        return await self._until(runtime, lambda: guard.replicas.current is not None, limit)

    async def _add(self, runtime: Runtime, keys: Iterable[Any]) -> bool:
        remaining, delivered = each_key(keys), True
        while texts := list(map(self._space.key_text, islice(remaining, _BATCH))):
            delivered &= await self._namespace._invalidate(runtime, texts)
        return delivered

    async def _rebuild(self, runtime: Runtime) -> bool:
        guard, order = self._guard(), RebuildCall()
        guard.upkeep.order(order)
        await self._until(runtime, lambda: order.outcome is not None, math.inf)
        if isinstance(order.outcome, Exception):
            raise order.outcome
        return order.outcome or bool(await self._namespace._clear(runtime, absent_only=True))

    async def _until(self, runtime: Runtime, done: Callable[[], bool], limit: float) -> bool:
        guard, node = self._guard(), self._namespace._node
        deadline = node.clock.now() + limit
        while True:
            news = guard.replicas.news
            node.health.check_open()
            guard.visit(blocks=runtime.blocking)
            await guard.upkeep.step_here(runtime)
            if done():
                return True
            if (left := deadline - node.clock.now()) <= 0:
                return False
            await runtime.wait(news, min(left, _LOOK_AGAIN))
