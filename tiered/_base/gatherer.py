"""Lets the tasks of one event loop share a round trip.

A task that comes alone makes its own. Those that come while one is under way, or after one that was
shared, form a batch, which is served at the loop's next turn. A separate task serves it, so that
cancelling a caller harms no other.
"""

import copy
import threading
from asyncio import Future, _get_running_loop
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import Signal, Spawn

T = TypeVar("T")

# A batch has the time of its most hurried member, so callers are grouped by quarters of theirs.
_GROUPS = 4


class _Batch(Budget, Generic[T]):
    __slots__ = ("budgets", "done", "error", "futures", "items")

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget.runtime, budget.timeout)
        self.items: list[T] = []
        self.budgets: list[Budget] = []
        self.error: Exception | None = None
        # asyncio's futures cost a fraction of what any other way to wait does.
        self.futures: list[Future[None]] = []
        self.done = Signal()

    async def wait(self) -> None:
        while not await self.runtime.wait(self.done, self.timeout):
            pass
        if self.error:
            raise _for_one_caller(self.error)


class Gatherer(Generic[T]):
    def __init__(
        self, spawn: Spawn, serve: Callable[[Budget, list[T]], Coroutine[Any, Any, object]]
    ) -> None:
        self._spawn = spawn
        self._serve = serve
        self.after_fork()

    def after_fork(self) -> None:
        self._forming: dict[object, _Batch[T]] = {}
        self._unfinished: dict[_Batch[T], None] = {}
        self._under_way = 0
        self._was_shared = False

    def serve(self, budget: Budget, item: T) -> Awaitable[object]:
        """It ends early, with the item half served, if the loop cancels the task that serves it."""
        if not (self._was_shared or self._under_way or self._forming):
            return self._serve_now(budget, [item])
        loop, timeout = _get_running_loop(), budget.timeout
        place = loop or threading.get_ident(), timeout, -budget.left * _GROUPS // timeout
        if (batch := self._forming.get(place)) is None:
            batch = _Batch(budget)
            self._spawn(
                partial(self._run, place, batch), Context(), partial(self._end, place, batch)
            )
            self._unfinished[batch] = None
            self._forming[place] = batch  # Last, so that no one joins a batch that has no task.
        batch.items.append(item)
        batch.budgets.append(budget)
        if not loop:
            return batch.wait()
        future: Future[None] = Future(loop=loop)
        batch.futures.append(future)
        return future

    async def wait_for_batches(self, budget: Budget) -> None:
        """Those that are forming or under way. They go on serving a cancelled caller's item."""
        for batch in [*self._unfinished]:
            await budget.runtime.wait(batch.done, budget.timeout)

    async def _serve_now(self, budget: Budget, items: list[T]) -> None:
        self._under_way += 1
        try:
            await self._serve(budget, items)
        finally:
            self._under_way -= 1

    async def _run(self, place: object, batch: _Batch[T]) -> None:
        if self._forming.get(place) is batch:
            del self._forming[place]
        self._was_shared = len(batch.items) > 1
        batch.left = given = min([budget.left for budget in batch.budgets], default=0.0)
        try:
            await self._serve_now(batch, batch.items)
        except Exception as error:
            batch.error = error
        spent = max(given - batch.left, 0)
        for budget in batch.budgets:
            budget.left -= spent
        self._end(place, batch)

    def _end(self, place: object, batch: _Batch[T]) -> None:
        if self._forming.get(place) is batch:
            del self._forming[place]
        for future in batch.futures:
            if future.done():
                continue
            if batch.error:
                future.set_exception(_for_one_caller(batch.error))
            else:
                future.set_result(None)
        batch.futures.clear()
        self._unfinished.pop(batch, None)
        batch.done.fire()


def _for_one_caller(error: Exception) -> Exception:
    """A shared instance would pile up all callers' tracebacks."""
    return copy.copy(error) if isinstance(error, NoReply) else error
