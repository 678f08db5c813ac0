"""A read of one key whose caller runs the load itself, in as many steps as it likes.

A page's render and a generator cannot be handed over as a loader: they go on between the steps of
their caller. So the read stops where it would call the loader, and holds its flight and its lease
until the caller has the result.
"""

import types
from collections.abc import Generator
from typing import Any

from tiered._base.runtime import Runtime
from tiered._core.loads import LOADING, Load
from tiered._core.local.tier import MISS
from tiered._core.reading.read import Reader
from tiered._core.reading.request import Query
from tiered._core.space import OWN_TTL


class PausedRead:
    """`begin`; on a miss run each step of the load inside `with read:`, then `finish` or `fail`.

    Always `close` it. Under `BLOCKING`, `drive` the coroutines. The query's loader is called only
    for a reload in the background and for an audit.
    """

    def __init__(self, reader: Reader, runtime: Runtime, query: Query) -> None:
        query.paused = True
        self._query = query
        self._flow = reader.get(runtime, query)
        self._load: Load | None = None

    async def begin(self) -> Any:
        """The value, or MISS if the caller has to load it."""
        return await self._go_on()

    def __enter__(self) -> None:
        """What is read from here on is an input of the load."""
        self._outside = LOADING.get()
        LOADING.set(self._load)

    def __exit__(self, *exception: object) -> None:
        LOADING.set(self._outside)

    async def finish(self, value: Any, ttl: float | None = OWN_TTL) -> None:
        """Store the value, and give it to those who wait."""
        self._query.ttl = ttl
        await self._end(value, None)

    async def fail(self, error: Exception) -> Any:
        """Those who wait get the error. Raises it, unless it returns a stale value instead."""
        return await self._end(None, error)

    def close(self) -> None:
        """If the load has not ended, one of those who wait takes over."""
        if self._load:
            self._load.over = True
        self._flow.close()

    async def _end(self, value: Any, error: Exception | None) -> Any:
        load, self._load = self._load, None
        assert load is not None
        load.result, load.error, load.over = value, error, True
        return await self._go_on()

    @types.coroutine
    def _go_on(self) -> Generator[Any, Any, Any]:
        """As `await self._flow`, but it stops at the load."""
        flow = self._flow
        try:
            asked = flow.send(None)
            while type(asked) is not Load:
                try:
                    sent = yield asked
                except BaseException as error:
                    asked = flow.throw(error)
                else:
                    asked = flow.send(sent)
        except StopIteration as stop:
            return stop.value
        self._load = asked
        return MISS
