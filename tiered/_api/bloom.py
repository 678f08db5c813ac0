"""`namespace.bloom`: the controls of a namespace's Bloom filter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._config.units import Duration, seconds
from tiered._engine.guard.guard import BloomGuard
from tiered._engine.guard.upkeep import Order
from tiered._keys.text import each_key

if TYPE_CHECKING:
    from tiered._api.namespace import Namespace

_BATCH = 10_000
_LOOK_AGAIN = 0.25


@dataclass(frozen=True, slots=True)
class BloomInfo:
    """A node's filter at one moment. While it is not `ready`, every key gets through."""

    ready: bool
    # A filter is being built or loaded on this node, beside the one in use if there is one.
    building: bool
    # How many this node has built itself, and why the last attempt failed, if it did.
    builds: int
    error: str | None
    capacity: int
    # What `keys()` yielded at the last build, and how many seconds ago that ended.
    keys: int = 0
    age: float = 0.0
    nbytes: int = 0
    # The share of bits that are set, and of absent keys that get through.
    fill: float = 0.0
    estimated_error_rate: float = 1.0


class BloomControl:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._space = namespace._space

    def wait_ready(self, timeout: Duration | None = None) -> bool:
        """Wait until this node has a filter. False if the time runs out first."""
        return drive(self._wait_ready(BLOCKING, timeout))

    async def await_ready(self, timeout: Duration | None = None) -> bool:
        return await self._wait_ready(ASYNC, timeout)

    def add(self, keys: Iterable[Any]) -> bool:
        """Tell the fleet that these keys now exist. True: delivered. False: queued.

        It invalidates them, which also ends any cached "absent".
        """
        return drive(self._add(BLOCKING, keys))

    async def aadd(self, keys: Iterable[Any]) -> bool:
        return await self._add(ASYNC, keys)

    def rebuild(self) -> bool:
        """Build from `keys()` now, for the whole fleet. Raises what `keys()` raises.

        False: Redis is unreachable, and a `clear(absent_only=True)` is queued instead.
        """
        return drive(self._rebuild(BLOCKING))

    async def arebuild(self) -> bool:
        return await self._rebuild(ASYNC)

    def info(self) -> BloomInfo:
        """Never waits for Redis."""
        guard = self._guard()
        guard.visit()
        replica, upkeep = guard.current, guard.upkeep
        work = (guard.draft is not None, upkeep.builds, upkeep.error)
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
        return await self._until(runtime, lambda: guard.current is not None, limit)

    async def _add(self, runtime: Runtime, keys: Iterable[Any]) -> bool:
        remaining, delivered = each_key(keys), True
        while texts := list(map(self._space.key_text, islice(remaining, _BATCH))):
            delivered &= await self._namespace._invalidate(runtime, texts)
        return delivered

    async def _rebuild(self, runtime: Runtime) -> bool:
        guard, order = self._guard(), Order()
        with guard.node.lock:
            guard.upkeep.orders.append(order)
        guard.tell()
        await self._until(runtime, lambda: order.outcome is not None, math.inf)
        if isinstance(order.outcome, Exception):
            raise order.outcome
        return order.outcome or await self._namespace._clear(runtime, True)

    async def _until(self, runtime: Runtime, done: Callable[[], bool], limit: float) -> bool:
        guard = self._guard()
        node = guard.node
        deadline = node.clock() + limit
        while True:
            news = guard.news
            node.check_open()
            guard.visit(blocks=runtime.blocking)
            if done():
                return True
            if (left := deadline - node.clock()) <= 0:
                return False
            await runtime.wait(news, min(left, _LOOK_AGAIN))
