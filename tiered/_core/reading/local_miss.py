"""The usual miss of a local namespace, which needs no request, as a hit in Redis needs none.

Nothing limits the load, nobody else wants the key, and the loader returns a value without reading
anything that is followed. Any other miss takes the general path, before its load or after it.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from threading import get_ident
from types import CoroutineType
from typing import Any

from tiered._base.interrupts import reraise_interrupt
from tiered._base.runtime import Runtime
from tiered._core import loads, stats, transactions
from tiered._core.flights import Ending, Flight
from tiered._core.parts import Part, Services
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.origin_stage import OriginStage
from tiered._core.reading.request import Query, Request
from tiered._core.space import Space
from tiered._values.format import Converted

_loading, _open = loads.LOADING.get, transactions.OPEN.get


class LocalMiss(Part):
    def __init__(
        self,
        node: Services,
        space: Space,
        local: LocalStage,
        origin: OriginStage,
        is_calm: Callable[[Iterable[str]], bool],
        get: Callable[[Runtime, Query], Awaitable[Any]],
    ) -> None:
        super().__init__(node)
        self._space = space
        self._failures = local.failures.recent
        self._origin = origin
        self._permits = origin.permits
        self._is_calm = is_calm
        self._get = get

    async def load(
        self,
        runtime: Runtime,
        text: str,
        alias: Hashable,
        key: Any,
        loader: Callable[[], Any],
        tags: dict[str, tuple[str, ...]],
    ) -> Any:
        space, running, texts = self._space, self._permits.running, [text]
        flight = Flight(self._clock.now(), self._history.tick, get_ident(), 0, tags, {text: None})
        try:
            if not self._leads(text, flight):
                flight.texts.clear()
                return await self._get(runtime, _query(text, alias, key, loader, tags))
            running[flight] = flight.thread
            load = self._origin.begin(loader, False, texts, flight, flight.began)
            await (load if runtime.blocking else load.run())
            space.counters.reads[stats.MISS] += 1
            if self._keeps(text, alias, key, flight, load):
                value = load.result
                load.forget()
                return value
            query = _query(text, alias, key, loader, tags)
            request = Request(runtime, self._remote.timeout, self._spaces, space, query)
            request.flight, running[request] = flight, running.pop(flight)
            await self._origin.finish(request, texts, load, flight.began)
            return request.result()
        finally:
            if flight.texts:
                self._permits.leave(flight)
                with self._lock:
                    space.flights.land(flight, {text: Ending.RETRY})

    def _leads(self, text: str, flight: Flight) -> bool:
        """Register the flight, if this miss is a usual one."""
        space = self._space
        if (
            space.varies
            or (space.taggers and not flight.tags)
            or self._spaces.read_hooks
            or self._failures
            or transactions.FINDERS
            or _loading()
            or _open()
            or not (self._permits.open and flight.began > self._health.recovering_until)
            or not self._is_calm(flight.texts)
        ):
            return False
        with self._lock:
            return not space.local.peek(text) and (
                space.flights.open.setdefault(text, flight) is flight
            )

    def _keeps(
        self, text: str, alias: Hashable, key: Any, flight: Flight, load: loads.Load
    ) -> bool:
        """Store a plain result. False, with nothing done, for any other."""
        space, began, tick, now = self._space, flight.began, flight.tick, self._clock.now()
        if (
            load.error is not None
            or load.contexts
            or load.has_read()
            or _open()
            or type(load.result) is CoroutineType
            or now - began > space.settings.max_load_time
            or self._history.tick != tick
            or flight.landings
        ):
            return False
        try:
            parcel = space.wrap(key, load.result, flight.tags.get(text, ()))
        except Exception as error:  # The general path raises the same error.
            reraise_interrupt(error)
            return False
        if parcel.ttl <= 0:
            return False
        entry, puts = space.entry(parcel, began, now), space.local.puts
        with self._lock:
            is_alone = not flight.landings and space.flights.open.get(text) is flight
            if self._history.tick != tick or space.varies or not is_alone:
                return False
            space.local.put(text, alias, entry)
            del space.flights.open[text]
        self._permits.leave(flight, began, now)
        flight.texts.clear()
        space.counters.load_seconds += now - began
        if space.local.puts == puts:
            space.counters.not_stored["too_large"] += 1
        if type(parcel.thaw) is Converted:
            load.result = parcel.thaw(parcel.held)
        return True


def _query(text: str, alias: Hashable, key: Any, loader: Any, tags: Any) -> Query:
    return Query({text: key}, {text: alias}, loader, tags=tags)
