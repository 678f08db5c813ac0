"""Lets the tasks of one event loop share a round trip.

A task that comes alone makes its own. Those that come while one is under way, or after one that was
shared, are served together at the loop's next turn. That is done by a task of their own, so that
cancelling a caller harms no other.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

from tiered._base.budget import Budget
from tiered._base.runtime import Runtime, Signal
from tiered._core.host import Host

T = TypeVar("T")

# A batch has the time of its most hurried member, so callers are grouped by quarters of theirs.
_GROUPS = 4


class _Batch(Budget, Generic[T]):
    __slots__ = ("done", "error", "futures", "items", "most")

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget.runtime, budget.timeout)
        self.items: list[T] = []
        self.most = self.left
        self.error: Exception | None = None
        # asyncio's futures cost a fraction of what any other way to wait does.
        self.futures: list[asyncio.Future[None]] = []
        self.done = Signal()


class Gatherer(Generic[T]):
    def __init__(
        self, host: Host, serve: Callable[[Budget, list[T]], Coroutine[Any, Any, object]]
    ) -> None:
        self._host = host
        self._serve = serve
        self.after_fork()

    def after_fork(self) -> None:
        self._forming: dict[object, _Batch[T]] = {}
        self._under_way = 0
        self._was_shared = False

    async def serve(self, budget: Budget, item: T) -> None:
        """Returns early, with the item half served, if the loop cancels the task that serves it."""
        if not (self._was_shared or self._under_way or self._forming):
            self._under_way += 1
            try:
                await self._serve(budget, [item])
                return
            finally:
                self._under_way -= 1
        loop, timeout = asyncio._get_running_loop(), budget.timeout
        place = loop or threading.get_ident(), timeout, math.ceil(budget.left / timeout * _GROUPS)
        if (batch := self._forming.get(place)) is None:
            batch = self._forming[place] = _Batch(budget)
            self._host.spawn(
                partial(self._run, place, batch), Context(), partial(self._end, place, batch)
            )
        batch.items.append(item)
        if budget.left < batch.most:
            batch.left = batch.most = budget.left
        if loop:
            batch.futures.append(future := loop.create_future())
            await future
        else:
            while not await budget.runtime.wait(batch.done, timeout):
                pass
        budget.left -= max(batch.most - batch.left, 0)
        if batch.error:
            raise batch.error

    async def _run(self, place: object, batch: _Batch[T], runtime: Runtime) -> None:
        del self._forming[place]
        self._under_way += 1
        self._was_shared = len(batch.items) > 1
        try:
            await self._serve(batch, batch.items)
        except Exception as error:
            batch.error = error
        finally:
            self._under_way -= 1
        self._end(place, batch)

    def _end(self, place: object, batch: _Batch[T]) -> None:
        if self._forming.get(place) is batch:
            del self._forming[place]
        futures, batch.futures = batch.futures, []
        for future in futures:
            if not future.done():
                future.set_result(None)
        batch.done.fire()
