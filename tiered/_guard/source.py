"""Streams the user's `keys()`, sync or async, into a draft."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from concurrent.futures import Future
from contextvars import Context
from itertools import islice
from typing import Any

from tiered._base.runtime import Runtime, Signal, spawn_task
from tiered._config.settings import KeySource
from tiered._core.clock import Clock
from tiered._core.space import Space
from tiered._guard.build_lease import STALL
from tiered._guard.replica import Replica
from tiered._keys.spelling import SHORT_INT
from tiered._keys.text import each_key, key_texts, unsealed

BATCH = 4096  # Also the most that an async source adds before its loop runs other tasks.
# A loop that does not take the job within this time has stopped.
_HANDOVER = 5.0


class Source:
    def __init__(self, space: Space, keys: KeySource, clock: Clock) -> None:
        self._clock = clock
        self._space = space
        self._keys = keys
        # Schedules a callback on the event loop of a recent caller.
        self.loop: Callable[[Callable[[], object]], object] | None = None
        # When `keys()` last yielded a key, and the iterator that it last returned.
        self.progressed = -math.inf
        self._last: object = None

    async def scan(self, runtime: Runtime, draft: Replica) -> int:
        """Returns the number of keys. Stops early if the draft turns void."""
        self.progressed = self._clock.now()
        given: Any = self._keys()
        if runtime.blocking and (inspect.isawaitable(given) or isinstance(given, AsyncIterable)):
            return await self._on_a_loop(runtime, given, draft)
        return await self._read(given, draft, pause=False)

    async def _on_a_loop(self, runtime: Runtime, given: Any, draft: Replica) -> int:
        """Run an async `keys()` on the application's loop, where its connections work.

        If there is no such loop, or it has stopped, `keys()` gets a loop of its own.
        """
        outcome: Future[int] = Future()
        ended = Signal()

        async def read() -> None:
            if not outcome.set_running_or_notify_cancel():
                return
            try:
                outcome.set_result(await self._read(given, draft, pause=True))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                if not outcome.done():  # The loop is closing, which is no fault of the source.
                    draft.void = True
                    outcome.set_result(0)
                ended.fire()

        loop, clock = self.loop, self._clock.now
        try:
            if loop:
                loop(lambda: spawn_task(read, Context()))
        except RuntimeError:  # It has closed.
            loop = None
        while loop and not await runtime.wait(ended, 0.05):
            silent = clock() - self.progressed
            if (self.loop is None or silent > _HANDOVER) and outcome.cancel():
                loop = None
            elif draft.void and outcome.running():
                return 0
            elif silent > STALL:
                raise TimeoutError(f"no key came for {STALL:g} s")
        return outcome.result() if loop else asyncio.run(self._read(given, draft, pause=False))

    async def _read(self, given: Any, draft: Replica, *, pause: bool) -> int:
        if inspect.isawaitable(given):
            given = await given
        count = 0
        async with contextlib.aclosing(_batches(given)) as batches:
            async for batch in batches:
                if draft.void:
                    return count
                assert draft.filter is not None
                draft.filter.update(self._spelled(batch))
                count += len(batch)
                self.progressed = self._clock.now()
                if pause:
                    import anyio.lowlevel

                    await anyio.lowlevel.checkpoint()
        # A filter built from a spent iterator would turn every key away.
        if not count and given is self._last:
            raise TypeError("it returned the same, spent iterator: make a new one in each call")
        one_shot = hasattr(given, "__next__") or hasattr(given, "__anext__")
        self._last = given if count and one_shot else None
        return count

    def _spelled(self, batch: list[Any]) -> list[Any]:
        spell = self._space.key_text
        if _is_row(batch[0]):
            # Probably rows of one column. If `(7,)` is a valid key too, it is added beside `7`.
            bare = [row[0] if _is_row(row) else row for row in batch]
            try:
                spell(batch[0])
                batch = batch + bare
            except TypeError:
                batch = bare
        spell(batch[0])  # A decorated function's namespace refuses keys of another shape.
        try:
            usual = spell(1) == spell("1")  # `@cache.cached` has a spelling of its own.
        except TypeError:
            usual = False
        if not usual:
            return list(map(unsealed, map(spell, batch)))
        if set(map(type, batch)) == {int} and max(map(abs, batch)) < SHORT_INT:
            return batch  # The filter writes the digits itself, much faster.
        return list(map(unsealed, key_texts(batch)))


def _is_row(key: object) -> bool:
    return isinstance(key, tuple) and len(key) == 1


async def _batches(keys: Any) -> AsyncGenerator[list[Any], None]:
    """Closes a generator that is left early, so that it lets go of its connection."""
    if isinstance(keys, AsyncIterable):
        batch = []
        async with contextlib.AsyncExitStack() as stack:
            if inspect.isasyncgen(keys):
                stack.push_async_callback(keys.aclose)
            async for key in keys:
                batch.append(key)
                if len(batch) == BATCH:
                    yield batch
                    batch = []
        if batch:
            yield batch
        return
    iterator = each_key(keys)
    try:
        while batch := list(islice(iterator, BATCH)):
            yield batch
    finally:
        if inspect.isgenerator(iterator):
            iterator.close()
