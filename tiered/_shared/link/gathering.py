"""What all links share: the sends of one loop turn go out as one pipeline.

The first sender yields for a turn, then makes the round trip for all who joined, in its own task.
So nothing outlives the callers. If it is cancelled, the others send again. A task that has had no
company for a while does not yield first, until another send overlaps with its own.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from math import ceil
from threading import get_ident
from typing import Any

from tiered._base.call import Busy, Call
from tiered._shared.link.protocol import Command
from tiered._shared.link.server import Shared
from tiered._shared.link.target import Target
from tiered._shared.link.waiting import SLICES, again, wake

# After so many batches of one sender.
_ALONE_AFTER = 16


class Batch:
    __slots__ = ("commands", "error", "left", "replies", "spent", "wakers")

    def __init__(self, call: Call, commands: Sequence[Command]) -> None:
        self.commands = list(commands)
        self.left = call.left
        self.spent = 0.0
        self.wakers: list[Callable[[], object]] = []
        self.replies: list[Any] | None = None
        self.error: Busy | None = None


class GatheringLink(ABC):
    sharded = False

    def __init__(self, target: Target) -> None:
        self.database: int = target.options["db"]
        self.shared = Shared(target)
        self.batches: dict[object, Batch] = {}
        self.lone_batches = 0

    @property
    def opened(self) -> int:
        return self.shared.opened

    @property
    def resent(self) -> int:
        return self.shared.resent

    @abstractmethod
    def deliver(self, call: Call, commands: Sequence[Command]) -> Coroutine[Any, Any, list[Any]]:
        """`send`, for one caller and at least one command."""

    def send(self, call: Call, commands: Sequence[Command]) -> Coroutine[Any, Any, list[Any]]:
        if call.runtime.blocking and commands:
            return self.deliver(call, commands)
        return self.gather(call, commands)

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        return [list(range(len(keys)))] if keys else []

    async def gather(self, call: Call, commands: Sequence[Command]) -> list[Any]:
        if not commands:
            return []
        if self.lone_batches >= _ALONE_AFTER:
            self.lone_batches = -1
            replies = await self.deliver(call, commands)
            if self.lone_batches < 0 and not self.batches:
                self.lone_batches = _ALONE_AFTER
            return replies
        loop = asyncio._get_running_loop()
        while True:
            # A batch has its poorest member's budget, so only like budgets travel together.
            place = (loop or get_ident(), ceil(call.left / call.timeout * SLICES))
            batch = self.batches.get(place)
            if batch is None:
                return await self.lead(call, commands, place, native=loop is not None)
            start = len(batch.commands)
            batch.commands += commands
            if call.left < batch.left:
                batch.left = call.left
            if loop:  # A bare future costs half of an Event's wait.
                woken = loop.create_future()
                batch.wakers.append(partial(wake, woken))
                await woken
            else:
                event = library(native=False).Event()
                batch.wakers.append(event.set)
                await event.wait()
            call.left -= batch.spent
            if batch.replies is not None:
                return batch.replies[start : start + len(commands)]
            if batch.error:
                raise again(batch.error)
            self.shared.resent += 1

    async def lead(
        self, call: Call, commands: Sequence[Command], place: object, *, native: bool
    ) -> list[Any]:
        batch = self.batches[place] = Batch(call, commands)
        try:
            try:
                await library(native=native).sleep(0)
            finally:
                self.batches.pop(place, None)
            self.lone_batches = 0 if batch.wakers else self.lone_batches + 1
            joint = Call(call.runtime, call.timeout)
            joint.left = batch.left
            try:
                batch.replies = await self.deliver(joint, batch.commands)
            except Busy as error:
                batch.error = again(error)
                raise
            finally:
                batch.spent = batch.left - joint.left
                call.left -= batch.spent
            return batch.replies[: len(commands)]
        except GeneratorExit:  # The loop is gone, and nobody can be woken.
            batch.wakers.clear()
            raise
        finally:
            for waker in batch.wakers:
                waker()

    def after_fork(self) -> None:
        self.batches = {}


def library(*, native: bool) -> Any:
    """asyncio where it runs, as its primitives cost a fraction of anyio's."""
    if native:
        return asyncio
    import anyio

    return anyio
