"""What all links share: the sends of one loop turn go out as one pipeline.

The first sender yields for a turn, then makes the round trip for all who joined, in its own task.
So nothing outlives the callers. If it is cancelled, the others send again. A task that has had no
company for a while does not yield first, until another send overlaps with its own.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from math import ceil
from typing import Any

from tiered._base.budget import Budget, NoReply
from tiered._store.link.protocol import Command, Words
from tiered._store.link.server import Shared
from tiered._store.link.target import Target
from tiered._store.link.waiting import SLICES, again

# After so many batches of one sender.
_ALONE_AFTER = 16


class Batch:
    __slots__ = ("commands", "error", "left", "replies", "spent", "waiters")

    def __init__(self, budget: Budget, commands: Sequence[Command]) -> None:
        self.commands = list(commands)
        self.left = budget.left
        self.spent = 0.0
        # asyncio's futures, which cost half of an Event's wait, or else anyio's Events.
        self.waiters: list[Any] = []
        self.replies: list[Any] | None = None
        self.error: NoReply | None = None


class GatheringLink(ABC):
    sharded = False

    def __init__(self, target: Target) -> None:
        self.database: int = target.options["db"]
        self.shared = Shared(target)
        self.counters = self.shared.counters
        self.batches: dict[object, Batch] = {}
        self.lone_batches = 0
        self.while_split: Callable[[Words], Words] = lambda words: words

    @abstractmethod
    def deliver(
        self, budget: Budget, commands: Sequence[Command]
    ) -> Coroutine[Any, Any, list[Any]]:
        """`send`, for one caller and at least one command."""

    def send(self, budget: Budget, commands: Sequence[Command]) -> Coroutine[Any, Any, list[Any]]:
        if budget.runtime.blocking and commands:
            return self.deliver(budget, commands)
        return self.gather(budget, commands)

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        return [list(range(len(keys)))] if keys else []

    async def gather(self, budget: Budget, commands: Sequence[Command]) -> list[Any]:
        if not commands:
            return []
        if self.lone_batches >= _ALONE_AFTER:
            self.lone_batches = -1
            replies = await self.deliver(budget, commands)
            if self.lone_batches < 0 and not self.batches:
                self.lone_batches = _ALONE_AFTER
            return replies
        loop = asyncio._get_running_loop()
        while True:
            # A batch has its poorest member's budget, so only like budgets travel together.
            place = (loop or threading.get_ident(), ceil(budget.left / budget.timeout * SLICES))
            batch = self.batches.get(place)
            if batch is None:
                return await self.lead(budget, commands, place, native=loop is not None)
            start = len(batch.commands)
            batch.commands += commands
            if budget.left < batch.left:
                batch.left = budget.left
            if loop:
                woken: asyncio.Future[None] = asyncio.Future(loop=loop)
                batch.waiters.append(woken)
                await woken
            else:
                batch.waiters.append(event := library(native=False).Event())
                await event.wait()
            budget.left -= batch.spent
            if batch.replies is not None:
                return batch.replies[start : start + len(commands)]
            if batch.error:
                raise again(batch.error)
            self.counters.resent += 1

    async def lead(
        self, budget: Budget, commands: Sequence[Command], place: object, *, native: bool
    ) -> list[Any]:
        batch = self.batches[place] = Batch(budget, commands)
        try:
            try:
                await library(native=native).sleep(0)
            finally:
                self.batches.pop(place, None)
            self.lone_batches = 0 if batch.waiters else self.lone_batches + 1
            joint = Budget(budget.runtime, budget.timeout)
            joint.left = batch.left
            try:
                batch.replies = await self.deliver(joint, batch.commands)
            except NoReply as error:
                batch.error = again(error)
                raise
            finally:
                batch.spent = batch.left - joint.left
                budget.left -= batch.spent
            return batch.replies[: len(commands)]
        except GeneratorExit:  # The loop is gone, and nobody can be woken.
            batch.waiters.clear()
            raise
        finally:
            for waiter in batch.waiters:
                if not native:
                    waiter.set()
                elif not waiter.done():
                    waiter.set_result(None)

    def after_fork(self) -> None:
        self.batches = {}
        self.shared.after_fork()


def library(*, native: bool) -> Any:
    """asyncio where it runs, as its primitives cost a fraction of anyio's."""
    if native:
        return asyncio
    import anyio

    return anyio
