"""One load for all who want a key.

In a node, the first caller leads a *flight*, and later callers wait for its result. Across nodes,
the leader that gets the *lease* loads, and the other leaders wait for that to end.
"""

import contextvars
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile

from tiered._base.errors import TieredError
from tiered._base.runtime import Signal, current_task
from tiered._core import loads, stats
from tiered._core.flights import Ending, Flight, Landing
from tiered._core.leases import Lease
from tiered._core.local.entry import STAND_IN, Entry
from tiered._core.parts import Part, Services
from tiered._core.reading import waits
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.origin_stage import OriginStage
from tiered._core.reading.redis_stage import Misses, RedisStage
from tiered._core.reading.request import Answer, Request
from tiered._core.reading.storing import Storer
from tiered._core.space import Space
from tiered._store.record import LEASE, TOUCHED, Record


class Sharing(Part):
    def __init__(
        self,
        node: Services,
        space: Space,
        local: LocalStage,
        redis: RedisStage,
        origin: OriginStage,
        storer: Storer,
    ) -> None:
        super().__init__(node)
        self._space = space
        self._local, self._redis, self._origin, self._storer = local, redis, origin, storer

    async def load_once(self, request: Request, texts: list[str], puts: int) -> None:
        """`puts`: the local tier's count of them when the request last looked there."""
        space, query = self._space, request.query
        if request.is_input:
            self._refuse_own_key(texts)
        task = current_task() if query.paused and not request.runtime.blocking else 0
        with self._lock:
            if space.local.puts != puts:  # A flight may have landed since.
                texts = [t for t in texts if space.local.peek(t) in (None, request.seen.get(t))]
            now, tick = self._clock.now(), self._history.tick
            flight = Flight(now, tick, threading.get_ident(), task, query.tags)
            joined = space.flights.board(texts, flight, self._is_worth_joining)
        if joined:
            request.joined_at = min(request.joined_at, tick)
        if flight.texts:
            request.flight = flight
            if space.detaches_loads and self._may_outlive_caller(request):
                await self._detach(request, partial(self._lead, request, flight))
            else:
                await self._lead(request, flight)
        # Only now, or two batches could each wait for a key that the other leads.
        if joined:
            await self._follow(request, joined)

    def _refuse_own_key(self, texts: list[str]) -> None:
        """Refuse a loader that reads its own key. A pool's job may, as no loader need await it."""
        wanted = set(texts)
        for load in takewhile(lambda scope: isinstance(scope, loads.Load), loads.scopes()):
            assert isinstance(load, loads.Load)
            if load.space is self._space and (own := wanted.intersection(load.texts)):
                raise TieredError(
                    f"the loader of {min(own)!r} in namespace {self._space.name!r} asked for that "
                    "same key, directly or through other loaders"
                )

    def _is_worth_joining(self, text: str, other: Flight, mine: Flight) -> bool:
        if mine.began >= other.began + self._space.settings.max_load_time:
            return False
        if other.queued and not other.loading and loads.may_be_awaited():
            return False  # It may be waiting for the very place that this caller's loader holds.
        return not self._history.tags_changed(mine.tags.get(text, ()), other.tick)

    def _may_outlive_caller(self, request: Request) -> bool:
        """Only a task can be cancelled. A reload has left its caller already."""
        query = request.query
        tied = request.runtime.blocking or request.transactions or query.paused
        return query.mode.fallback and not (tied or self._local.is_left_to_callers(query.keys))

    async def _detach(self, request: Request, lead: Callable[[], Awaitable[None]]) -> None:
        """Lead in a task of its own, which goes on if the caller is cancelled."""
        done, errors = Signal(), list[BaseException]()

        async def run() -> None:
            try:
                await lead()
            except BaseException as error:
                errors.append(error)
                if not isinstance(error, Exception | SystemExit):
                    raise
            finally:
                done.fire()

        def ended() -> None:  # It may have been cancelled before it began.
            self._end_lead(request)
            done.fire()

        self._host.spawn(run, contextvars.copy_context(), lambda: None if done.fired else ended())
        while not await request.runtime.wait(done, self._space.settings.max_load_time):
            pass
        if errors:
            raise errors.pop()

    async def _lead(self, request: Request, flight: Flight) -> None:
        """Read the flight's keys from Redis. Load the missing ones, or wait for their loaders."""
        try:
            if not self._space.shared:
                await self._origin.load(request, [*flight.texts])
            patient, since = True, flight.began
            while flight.texts and self._space.shared:
                held_back, theirs = await self._claim_and_load(request, flight, patient)
                # With the lease given up: a node that has room may load the key meanwhile.
                if held_back:
                    await self._origin.queue(request, held_back)
                elif theirs:
                    patient = await self._await_holders(request, theirs, since)
        finally:
            self._end_lead(request)

    def _end_lead(self, request: Request) -> None:
        if request.flight and request.flight.texts:
            self._local.end_flight(request, [*request.flight.texts], Ending.RETRY)
        request.flight = None

    async def _claim_and_load(
        self, request: Request, flight: Flight, patient: bool
    ) -> tuple[list[str], dict[str, Record]]:
        """Returns what is left to wait for: keys that need a place, and others' leases."""
        leases = self._leases
        try:
            try:
                misses = await self._redis.ask(request, list(flight.texts))
                left = await self._load_missing(request, flight, misses, patient)
            except Exception:
                if request.lease:
                    await leases.release(request, request.lease)
                raise
            if request.lease:
                await leases.release(request, request.lease)
            return left
        except BaseException:
            if request.lease:
                leases.abandon(request.lease)
            raise
        finally:
            request.lease = None
            if flight.queued:  # It may hold a place that it has not used.
                self._origin.permits.leave(request)

    async def _load_missing(
        self, request: Request, flight: Flight, misses: Misses, patient: bool
    ) -> tuple[list[str], dict[str, Record]]:
        lease, mine, changed = request.lease, misses.to_load, []
        theirs: dict[str, Record] = {}
        if lease and misses.occupied:
            changed = await self._contend(request, lease, misses, theirs, patient)
        if len(mine) < len(flight.texts):
            staying = {*mine, *theirs, *changed}
            leaving = [text for text in flight.texts if text not in staying]
            self._local.end_flight(request, leaving, Ending.RETRY)
        if mine:
            if lease:
                await self._leases.hold(request, lease)
                flight.stamp = lease.stamp
            if not self._origin.permits.try_enter(request, self._clock.now()):
                return mine, {}
            await self._origin.load(request, mine)
        if theirs and (mine or changed):  # Time has passed, so read again first.
            request.left = request.timeout
            return [], {}
        return [], theirs

    async def _contend(
        self,
        request: Request,
        lease: Lease,
        misses: Misses,
        theirs: dict[str, Record],
        patient: bool,
    ) -> list[str]:
        """Sort the occupied entries into those to load and those that others have leased.

        Returns the rest, which changed under it.
        """
        now, lapsed = self._clock.log_time(), {}
        for text, (raw, entry) in misses.occupied.items():
            if entry is None or now >= entry.leased_until:
                keeps_value = bool(entry and entry.kind != LEASE and not entry.marks & TOUCHED)
                lapsed[text] = raw, keeps_value
            elif self._local.may_carry(request, text):
                request.answer_stale(text)
            elif patient and not self._storer.keeps_private:
                theirs[text] = entry
            else:
                misses.to_load.append(text)
        if not lapsed:
            return []
        names = {self._space.prefix + text.encode(): found for text, found in lapsed.items()}
        taken = dict(zip(lapsed, await self._leases.take_over(request, lease, names), strict=True))
        misses.to_load += [text for text in taken if taken[text] is not False]
        return [text for text in taken if taken[text] is False]

    async def _await_holders(
        self, request: Request, theirs: dict[str, Record], since: float
    ) -> bool:
        """Wait a while for other nodes' loads. Returns whether it can afford to wait again."""
        names = {self._space.prefix + text.encode(): held for text, held in theirs.items()}
        stamps = {held.stamp for held in theirs.values()}
        with waits.waiting(request, stamps):
            await self._leases.await_holders(request, names, waits.PATIENCE)
            request.left = request.timeout  # Redis has answered all along.
            if self._clock.now() < since + waits.PATIENCE:
                return True
            return not await waits.is_deadlocked(request, stamps, self._remote.store, self._health)

    async def _follow(self, request: Request, joined: dict[str, Landing]) -> None:
        """Take the outcomes of others' flights."""
        alone, held_back, patient = [], [], True
        for text, landing in joined.items():
            if not request.query.mode.due:  # That flight is the reload.
                request.answers[text] = Answer(None)
                continue
            if landing.flight.queued and landing.outcome is None and request.answer_stale(text):
                continue
            patient = patient and (landing.fired or await self._await_landing(request, landing))
            outcome = landing.outcome
            if isinstance(outcome, Entry):
                if not self._take_result(request, text, landing, outcome):
                    alone.append(text)
            elif isinstance(outcome, Exception):
                request.inherit(landing.flight.read, storable=landing.flight.storable)
                self._local.answer_or_raise(request, [text], outcome)
            elif outcome is Ending.HELD_BACK:
                if not loads.may_be_awaited():  # A loader starts over, and skips the queue.
                    held_back.append(text)
            elif outcome is Ending.PRIVATE or (outcome is None and not patient):
                alone.append(text)
        if held_back:
            await self._origin.answer_held_back(request, held_back)
        if alone:
            await self._origin.load(request, alone)

    async def _await_landing(self, request: Request, landing: Landing) -> bool:
        """Until it lands or has run for `max_load_time`. False if it cannot land meanwhile."""
        runtime, flight = request.runtime, landing.flight
        # A blocking call cannot wait for its own thread, nor a task for a load that it has paused.
        if flight.thread == threading.get_ident() and (
            runtime.blocking or (flight.task and flight.task == current_task())
        ):
            return False
        with waits.waiting(request, [flight]):
            longest = self._space.settings.max_load_time
            while (left := flight.began + longest - self._clock.now()) > 0:
                if await runtime.wait(landing, min(left, waits.PATIENCE)):
                    break
                if any(
                    each.starves_a_load() for each in request.transactions
                ) or await waits.is_deadlocked(request, [flight], self._remote.store, self._health):
                    return False
        return True

    def _take_result(self, request: Request, text: str, landing: Landing, entry: Entry) -> bool:
        """Answer with it, or leave the key to start over. False if the caller must load alone."""
        flight = landing.flight
        if flight.overtaken and request.joined_at > flight.tick:
            return True
        if entry.context and (variant := request.variant_for(text, entry)) != text:
            return variant is not None
        request.inherit(flight.read, storable=flight.storable)
        if entry.generation is STAND_IN and not request.query.mode.stale:
            return False
        request.answer_from(text, entry, landing.source, stats.SHARED, entry.copy())
        return True
