"""The origin's part in a request: a place under its limits, the loader, and the answers."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import CoroutineType
from typing import Any

from tiered._base.errors import Overloaded
from tiered._base.runtime import refuse_coroutine
from tiered._core import ambient, context, inputs, loads, stats, transactions
from tiered._core.flights import Ending, Flight
from tiered._core.loads import Load
from tiered._core.parts import Part, Services
from tiered._core.reading.limits import permits_for
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.request import Answer, Request
from tiered._core.reading.storing import Results, Storer
from tiered._core.space import Space
from tiered._core.stats import NotStored

_open = transactions.OPEN.get


class OriginStage(Part):
    def __init__(self, node: Services, space: Space, local: LocalStage, storer: Storer) -> None:
        super().__init__(node)
        self._space = space
        self._local = local
        self._storer = storer
        self.permits = permits_for(space.settings, node.clock, node.health)

    async def load(self, request: Request, texts: list[str]) -> None:
        """Answer the keys from the loader. Its results are stored only if it has a flight."""
        query = request.query
        if query.loader is None:
            sure = request.trusted and not (request.strained or self._health.down)
            miss = Answer(query.default if sure else query.if_unsure)
            request.answers.update(dict.fromkeys(texts, miss))
            return
        while not self.permits.try_enter(request, began := self._clock.now()):
            if not (texts := await self.queue(request, texts)):
                return
        try:
            loader, fresh = query.loader, not (query.mode.stale or query.mode.stale_inputs)
            if query.batch:
                loader = partial(loader, [query.keys[text] for text in texts])
            load = self.begin(loader, fresh, texts, request.flight, began)
            await (load if request.runtime.blocking or query.paused else load.run())
        except BaseException:
            self.permits.leave(request)
            raise
        await self.finish(request, texts, load, began)

    def begin(
        self,
        loader: Callable[[], Any],
        fresh: bool,
        texts: list[str],
        flight: Flight | None,
        began: float,
    ) -> Load:
        if flight:
            flight.began, flight.loading = began, True
        self._space.counters.loads += 1
        load = Load(loader, self._spaces, self._space, texts, flight, fresh)
        if "django.conf" in sys.modules:
            ambient.watch_django()
        for hooks in self._spaces.read_hooks:
            hooks.before_load(load)
        return load

    async def finish(self, request: Request, texts: list[str], load: Load, began: float) -> None:
        """Once the loader has ended."""
        absence = load.error
        try:
            results = self._answer(request, texts, load, began)
        except Exception as error:
            self._fail(request, texts, load, error)
            return
        finally:
            load.forget()
        if results is None:
            self._count_unshared(request, texts)
        else:
            # Most loads of a local namespace have nothing to be checked against.
            if request.lease or load.has_read() or request.transactions or _open():
                await self._storer.vet_and_fill(request, results)
            self._storer.keep(request, results, texts)
            if self._local.failures.recent:
                self._local.failures.forget(texts)
        if absence is not None and request.query.mode.due:
            raise absence

    async def queue(self, request: Request, texts: list[str]) -> list[str]:
        """For a request with no lease. Returns the keys left to load, if it got a place."""
        stale = [text for text in texts if request.answer_stale(text)]
        self._local.end_flight(request, stale, Ending.RETRY)
        texts = [text for text in texts if text not in request.answers]
        if not texts:
            return texts
        if request.flight:
            with self._spaces.lock:
                self._space.flights.queue(request.flight)
        if await self.permits.enter(request):
            return texts
        self._local.end_flight(request, texts, Ending.HELD_BACK)
        await self.answer_held_back(request, texts)
        return []

    async def answer_held_back(self, request: Request, texts: list[str]) -> None:
        space, settings = self._space, self._space.settings
        texts = [text for text in texts if not request.answer_stale(text)]
        if not texts:
            return
        space.counters.overloaded += len(texts)
        message = (
            f"a load could get no turn within {settings.queue_timeout:g} s under the origin limits "
            "(max_loads, load_rate, outage_max_loads)"
        )
        space.report_once("overloaded", message)
        if settings.fallback is None or not request.query.mode.fallback:
            raise Overloaded(f"namespace {space.name!r}: {message}")
        for text in texts:
            value = await request.runtime.run(settings.fallback, request.query.keys[text])
            request.answers[text] = Answer(value, stats.MISS, "fallback", self._clock.now())

    def _answer(
        self, request: Request, texts: list[str], load: Load, began: float
    ) -> Results | None:
        """End the load, and give the caller its values or raise the loader's error."""
        space, flight, now = self._space, request.flight, self._clock.now()
        if plain := load.error is None and type(load.result) is not CoroutineType:
            self.permits.leave(request, began, now, False)
        else:
            self._leave_after_error(request, load, began, now)
        space.counters.load_seconds += (took := now - began)
        if took > space.settings.max_load_time:
            message = f"a load took {took:.1f} s, so others took over: raise max_load_time"
            space.report_once("slow_load", message)
        read = self._pass_on_inputs(request, load) if load.inputs or load.vetoes else ()
        found = None if plain and not request.query.batch else self._unpack(request, load)
        results = Results(load, flight, read, now) if flight else None
        for text in texts:
            value = load.result if found is None else found.get(context.plain(text))
            answer = Answer(value, stats.MISS, "origin", now, "stand_in" in load.vetoes)
            if load.contexts:
                answer.context = context.of_result(load, text)
            if results:
                self._storer.pack(request, results, text, answer)
            request.answers[text] = answer
        return results

    def _leave_after_error(self, request: Request, load: Load, began: float, now: float) -> None:
        """An error that means "absent" becomes the result, and counts as no failure."""
        error = load.error
        if not isinstance(error, Exception):
            self.permits.leave(request)
            return
        try:
            if not request.query.batch and (raised := self._space.coder.absence(error)):
                load.result, load.error = raised, None
        finally:
            self.permits.leave(request, began, now, load.error is not None)

    def _pass_on_inputs(self, request: Request, load: Load) -> tuple[str, ...]:
        """Pass the load's inputs to the loaders around it. Returns the tags for its entries."""
        read = inputs.tags_of(load.inputs, len(load.texts))
        request.inherit(read)
        if flight := request.flight:
            flight.read += read
            # A value records that it was made from a stale one. An error cannot.
            unfit = "unstorable_input" in load.vetoes or ("stand_in" in load.vetoes and load.error)
            flight.storable &= not unfit
        return read if self._space.settings.follow_reads else ()

    def _unpack(self, request: Request, load: Load) -> dict[str, Any] | None:
        """Raise the loader's error, or return a batch's values by text."""
        try:
            if load.error is not None:
                raise load.error
            if type(found := load.result) is CoroutineType:
                raise refuse_coroutine(found)
            if not request.query.batch:
                return None
            if not isinstance(found, Mapping):
                kind = type(found).__name__
                raise TypeError(f"a loader of many keys must return a dict by key, not {kind}")
            return {self._space.key_text(key): value for key, value in found.items()}
        except Exception:
            self._space.counters.load_errors += 1
            raise

    def _fail(self, request: Request, texts: list[str], load: Load, error: Exception) -> None:
        if load.contexts and any(context.of_result(load, text) for text in texts):
            self._local.end_flight(request, texts, Ending.PRIVATE)  # It may be this caller's alone.
        if error is load.error and request.flight and texts[0] in request.flight.texts:
            self._local.failures.note(request, texts, error)
        self._local.end_flight(request, texts, error)
        self._local.answer_or_raise(request, texts, error)

    def _count_unshared(self, request: Request, texts: list[str]) -> None:
        space = self._space
        reason: NotStored = "transaction" if request.writing() else "no_lease"
        if not space.in_use or loads.is_bypassed(self._spaces):
            reason = "bypass" if space.enabled else "disabled"
        space.counters.not_stored[reason] += len(texts)
