"""The usual miss of a local namespace, which needs no request, as a hit in Redis needs none.

Nothing limits the load, nobody else is loading the key, and the loader returns a value without
reading anything that is followed. Any other ending is handed to the origin stage.
"""

import threading
from types import CoroutineType
from typing import Any

from tiered._base.interrupts import reraise_interrupt
from tiered._base.runtime import Runtime
from tiered._core import stats, transactions
from tiered._core.flights import Ending, Flight
from tiered._core.loads import Load
from tiered._core.parts import Part, Services
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.origin_stage import OriginStage
from tiered._core.reading.request import Query, Request
from tiered._core.space import OWN_TTL, Space
from tiered._values.format import Converted

_open = transactions.OPEN.get


class LocalMiss(Part):
    def __init__(
        self, node: Services, space: Space, local: LocalStage, origin: OriginStage
    ) -> None:
        super().__init__(node)
        self._space = space
        self._local = local
        self._origin = origin
        self._permits = origin.permits
        self._detaches = space.settings.detaches_loads

    def lead(self, query: Query) -> Flight | None:
        """The flight of the query's key, if its miss is a usual one."""
        space, now = self._space, self._clock.now()
        if (
            query.batch
            or query.paused
            or query.unless
            or query.ttl is not OWN_TTL
            or not (query.loader and self._permits.open and now > self._health.recovering_until)
            or self._local.failures.recent
            or transactions.FINDERS
            or _open()
            or self._detaches
        ):
            return None
        [text] = query.keys
        with self._lock:
            if text in space.flights.open or space.local.peek(text):
                return None
            thread, tick = threading.get_ident(), self._history.tick
            flight = space.flights.open[text] = Flight(
                now, tick, thread, 0, query.tags, {text: None}
            )
        return flight

    async def load(self, runtime: Runtime, query: Query, flight: Flight) -> Any:
        space, running, texts = self._space, self._permits.running, [*flight.texts]
        try:
            running[flight] = flight.thread
            load = self._origin.begin(query, texts, flight, flight.began)
            await (load if runtime.blocking else load.run())
            if self._keeps(query, texts[0], flight, load):
                value = load.result
                load.forget()
                return value
            request = Request(runtime, self._remote.timeout, self._spaces, space, query)
            request.flight, running[request] = flight, running.pop(flight)
            await self._origin.finish(request, texts, load, flight.began)
            return request.result()
        finally:
            space.counters.reads[stats.MISS] += 1
            if flight.texts:
                self._permits.leave(flight)
                with self._lock:
                    space.flights.land(flight, dict.fromkeys(texts, Ending.RETRY))

    def _keeps(self, query: Query, text: str, flight: Flight, load: Load) -> bool:
        """Store a plain result. False, with nothing done, for any other."""
        space, began, now = self._space, flight.began, self._clock.now()
        if load.error is not None or load.contexts or load.has_read() or _open():
            return False
        if type(load.result) is CoroutineType or now - began > space.settings.max_load_time:
            return False
        try:
            parcel = space.wrap(query.keys[text], load.result, query.tags.get(text, ()))
        except Exception as error:  # The general path raises the same error.
            reraise_interrupt(error)
            return False
        if parcel.ttl <= 0:
            return False
        if type(parcel.thaw) is Converted:
            load.result = parcel.thaw(parcel.held)
        self._permits.leave(flight, began, now)
        space.counters.load_seconds += now - began
        entries, puts = {text: space.entry(parcel, began, now)}, space.local.puts
        self._local.keep(query, flight, entries, entries, "origin", flight.tick)
        if space.local.puts == puts:
            space.counters.not_stored["too_large" if entries else "overtaken"] += 1
        return True
