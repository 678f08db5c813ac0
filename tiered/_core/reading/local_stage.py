"""What a node can answer by itself, and what it keeps of the other stages' answers."""

import math
from collections.abc import Container, Hashable, Iterable

from tiered._base.batches import batches
from tiered._base.runtime import fit_to_raise
from tiered._core import context, stats
from tiered._core.flights import Flight
from tiered._core.local.entry import Entry
from tiered._core.parts import Part, Services
from tiered._core.reading import freshness
from tiered._core.reading.background import Reloads
from tiered._core.reading.failures import Failures
from tiered._core.reading.freshness import Verdict
from tiered._core.reading.limits import Pace
from tiered._core.reading.request import Answer, Query, Request, Source
from tiered._core.space import Space
from tiered._store.events import Kind

# Bounds the time for which a large batch holds the lock.
_KEPT_AT_ONCE = 2000


class LocalStage(Part):
    def __init__(self, node: Services, space: Space, reloads: Reloads) -> None:
        super().__init__(node)
        self._space = space
        self._reloads = reloads
        self.failures = Failures(node, space)
        self.pace = Pace(space.settings.outage_refresh_rate)

    def answer(self, request: Request, texts: list[str]) -> list[str]:
        """Answer the keys that need no Redis, note the stand-ins, and return the other keys."""
        space, now, left, texts = self._space, self._clock.now(), [], list(texts)
        for text in texts:
            if entry := space.local.peek(text):
                request.seen[text] = entry
                entry = None if entry.gone() else entry
            if request.transactions and request.touched(text, self._tags(request, text, entry)):
                answered = self._from_transaction(request, text, now)
            elif entry is None:
                answered = self._from_filter(request, text, now)
            elif entry.context and (variant := request.variant_for(text, entry)) != text:
                entry.used, answered = True, variant is not None
                texts += filter(None, [variant])
            else:
                answered = self._from_entry(request, text, entry, now)
            if not answered:
                left.append(text)
        return left

    def keep(
        self,
        query: Query,
        flight: Flight | None,
        entries: dict[str, Entry],
        worthy: Container[str],
        source: Source,
        tick: int,
    ) -> None:
        """Give the entries to waiting callers, and put the `worthy` into the local tier.

        Entries that were invalidated since the tick are removed from `entries` instead.
        """
        space = self._space
        if len(entries) > _KEPT_AT_ONCE:
            for texts in batches(list(entries), _KEPT_AT_ONCE):
                some = {text: entries[text] for text in texts}
                self.keep(query, flight, some, worthy, source, tick)
                for text in set(texts).difference(some):
                    del entries[text]
            return
        with self._lock:
            if self._history.tick != tick:
                self._drop_overtaken(flight, entries, source, tick)
            if flight is not None:
                for text in space.flights.land(flight, entries, source):
                    del entries[text]
            for text, entry in entries.items():
                if text in worthy:
                    space.local.put(text, self._alias(query, text, entry), entry)
            if self._reloads.cut_short:
                self._reloads.loaded(entries)

    def end_flight(self, request: Request, texts: Iterable[str], outcome: object) -> None:
        """End the request's flight for these keys, unless it has ended for them already."""
        if flight := request.flight:
            with self._lock:
                ended = dict.fromkeys(filter(flight.texts.__contains__, texts), outcome)
                self._space.flights.land(flight, ended)

    def split_excused(self, request: Request, texts: list[str]) -> tuple[list[str], list[str]]:
        """Split off the keys that a reload, a recent failure or a recovery may spare a load."""
        busy = self._reloads.busy if request.query.mode.due else ()
        if failed := self.failures.recent:
            self.failures.expire()
        excused = {t: None for t in texts if t in busy or t in failed or self.may_carry(request, t)}
        return list(excused), [text for text in texts if text not in excused]

    def is_left_to_callers(self, texts: Iterable[str]) -> bool:
        """Whether the reloads of all these keys could not run to their end."""
        return all(text in self._reloads.cut_short for text in texts)

    def may_carry(self, request: Request, text: str) -> bool:
        """Whether a recovery still lets the key's stale value answer."""
        health = self._health
        if text not in request.stand_ins or health.down or text in request.cut_off:
            return False
        return freshness.is_carried(text, request.stand_ins[text][0], health, self._clock.now())

    def carries(self, request: Request, text: str) -> bool:
        """In a recovery, after Redis had nothing: the stale value answers, unless it is due."""
        return self.may_carry(request, text) and self._stands_in(request, text, self._clock.now())

    def serves_while_reloading(self, request: Request, text: str) -> bool:
        """Logical expiry: answer with the expired value, and have it reloaded in the background."""
        settings = self._space.settings
        detaches = request.query.loader is not None and request.query.mode.expired
        if not detaches or text not in request.stand_ins or text in self._reloads.cut_short:
            return False
        if settings.soft_timeout is None:
            if settings.rebuild != "background":
                return False
            request.due.append(text)
        elif request.writing() or self.failures.pausing(request, text):
            return False
        elif request.deferred is not None:
            request.deferred.append(text)
            request.answers[text] = Answer(None)  # The other stages take the key as answered.
            return True
        return request.answer_stale(text)

    def answers_failure(self, request: Request, text: str) -> bool:
        """Whether the key's last load failed too recently for another. May raise its error."""
        if (
            request.query.loader is None
            or request.writing()
            or (error := self.failures.pausing(request, text)) is None
        ):
            return False
        self.answer_or_raise(request, [text], error)
        return True

    def answer_or_raise(self, request: Request, texts: list[str], error: Exception) -> None:
        """After the loader failed: stale values answer where the settings or an outage allow."""
        excused = isinstance(error, self._space.settings.stale_on) or self._health.state() != "ok"
        excused = excused or self.is_left_to_callers(texts)
        if not all(t in request.stand_ins and (excused or t in request.cut_off) for t in texts):
            raise fit_to_raise(error, request.runtime)
        for text in texts:
            request.answer_stale(text)

    def _alias(self, query: Query, text: str, entry: Entry) -> Hashable:
        """The alias under which a local hit may find the entry."""
        if self._space.varies != query.varies:
            return None
        alias = query.aliases[text]
        return context.alias_in(entry.context, alias) if entry.context else alias

    def _tags(self, request: Request, text: str, entry: Entry | None) -> tuple[str, ...]:
        known = request.query.tags.get(text, ())
        return known + entry.tags.names if entry and entry.tags else known

    def _drop_overtaken(
        self, flight: Flight | None, entries: dict[str, Entry], source: Source, tick: int
    ) -> None:
        history, void = self._history, {}
        for text, entry in list(entries.items()):
            # A tag is known only now, and a caller may have joined after its invalidation.
            if (entry.tags and history.tags_changed(entry.tags.names, tick)) or (
                flight is None and history.key_changed(self._space.name, text, tick)
            ):
                void[text] = entries.pop(text)
        if flight is not None and void:
            flight.overtaken = True
            self._space.flights.land(flight, void, source)

    def _from_transaction(self, request: Request, text: str, now: float) -> bool:
        for transaction in reversed(request.transactions):
            update = transaction.staged.get((Kind.KEY, self._space.name, context.plain(text)))
            if update and update.text + update.suffix == text:
                entry = self._space.entry(update.parcel, now, now)
                request.answer_from(text, entry, "local", stats.LOCAL_HIT, entry.copy())
                return True
        return False

    def _from_entry(self, request: Request, text: str, entry: Entry, now: float) -> bool:
        space, health = self._space, self._health
        entry.used = True
        verdict = freshness.judge(
            text, entry, health, request.trusted, request.query.mode, space.stale_ttl, now
        )
        if verdict is Verdict.MISS:
            return not health.down and self._from_filter(request, text, now)
        if verdict is Verdict.STALE:
            request.stand_ins[text] = entry, "local"
            if health.down or text in request.cut_off:
                return self._stands_in(request, text, now)
            expired = entry.generation is space.local.generation and not self.may_carry(
                request, text
            )
            return expired and self.serves_while_reloading(request, text)
        request.answer_from(text, entry, "local", stats.LOCAL_HIT, entry.copy())
        alias = self._alias(request.query, text, entry)
        if verdict is Verdict.REFRESH and request.query.loader and request.query.mode.due:
            if not health.down or self._goes_to_origin(request, text, entry, now):
                request.due.append(text)
        elif alias is not None and space.local.index.get(alias) is not entry:
            with self._lock:
                if space.varies == request.query.varies:
                    space.local.link(text, alias, entry)
        return True

    def _stands_in(self, request: Request, text: str, now: float) -> bool:
        if self._goes_to_origin(request, text, request.stand_ins[text][0], now):
            return self.serves_while_reloading(request, text)
        return request.answer_stale(text)

    def _goes_to_origin(self, request: Request, text: str, entry: Entry | None, now: float) -> bool:
        """Whether this caller reloads in spite of a stale answer, as a paced few do."""
        if request.query.loader is None or text in self._space.flights.open or request.writing():
            return False
        repeat = entry is None or entry.born >= self._health.down_since > -math.inf
        return self.pace.allows(now, repeat=repeat)

    def _from_filter(self, request: Request, text: str, now: float) -> bool:
        space, health = self._space, self._health
        if space.guard is None or not space.guard.excludes(context.plain(text)):
            return False
        if not request.trusted:
            # The key may have been added since the node last heard from Redis.
            usable = health.down and now < health.trusted_until + space.stale_ttl
            if not (request.query.mode.stale and usable) or self._goes_to_origin(
                request, text, None, now
            ):
                return False
        born, stale = min(now, health.trusted_until), not request.trusted
        absent = request.query.default
        request.answers[text] = Answer(absent, stats.BLOOM_REJECTION, "bloom", born, stale)
        return True
