"""A read of one key or many: the local tier, a flight, Redis, and one load for all who want it.

Each round answers what it can. A key whose circumstances changed on the way (an invalidation, a
new epoch, an outage, a leader that was cancelled) is left without an answer, and starts over.
"""

import threading
from collections.abc import Awaitable, Callable
from os import getpid
from typing import Any

from msgspec.structs import replace

from tiered._base import forks
from tiered._base.errors import TieredError
from tiered._core import consistency, context, inputs, loads, stats, transactions
from tiered._core.flights import Ending, Flight, Landing
from tiered._core.health import NodeHealth
from tiered._core.leases import Lease, Leases
from tiered._core.local.entry import STAND_IN, Entry
from tiered._core.pulse import Pulse
from tiered._core.reading.background import Reloads
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.origin_stage import OriginStage
from tiered._core.reading.redis_stage import Misses, RedisStage
from tiered._core.reading.request import PATIENCE, Request
from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.targets import ANY_TAG, input_tag, version_tag
from tiered._store.record import LEASE, TOUCHED, Record
from tiered._values.coder import Raised

_loading, _open = loads.LOADING.get, transactions.OPEN.get


class Reader:
    """One namespace's. A fork replaces its stages, and with them all that they hold."""

    local: LocalStage
    redis: RedisStage
    origin: OriginStage
    reloads: Reloads

    def __init__(
        self, space: Space, spaces: Spaces, health: NodeHealth, pulse: Pulse, leases: Leases
    ) -> None:
        self.space = space
        # While the namespace is audited: told of each read, it may return what to do after it.
        self.audit: Callable[[Request], Callable[[], Awaitable[None]] | None] | None = None
        self._spaces = spaces
        self._health = health
        self._pulse = pulse
        self._leases = leases
        self._lock, self._clock, self._history = spaces.lock, spaces.clock, spaces.history

    async def read(self, request: Request) -> Any:
        """Returns the answer for one key, and leaves those of a batch in the request."""
        if getpid() != forks.pid:
            forks.check()
            request.counts = self.space.counters.reads
        space, health, spaces, values = self.space, self._health, self._spaces, request.values
        began = self._clock.now()
        if space.varies or space.taggers or spaces.variers or _loading():
            self._enter_context(request)
        texts = [*request.keys]
        try:
            if consistency.BLOCK.get() and space.enabled:
                request.trusted = await consistency.before_read(self._spaces, request)
            if began >= health.trusted_until and space.enabled and request.trusted:
                request.trusted = await self._pulse.regain_trust(request)
            if transactions.FINDERS or _open():
                request.transactions = transactions.around(spaces, request.loader)
            audit = self.audit and self.audit(request)
            if not space.in_use:
                health.check_open()
                await self.origin.load(request, texts)
                texts = []
            local = space.local
            while texts:
                puts, wanted = local.puts, texts
                held = local.has_any(texts) if request.batch else local.peek(texts[0])
                if held or space.guard or request.transactions:
                    wanted = self.local.answer(request, texts)
                if request.loader is None or (request.transactions and request.writing()):
                    await self._read_alone(request, wanted)
                    wanted = []
                elif wanted and (self.redis.luck > 0 or health.writes_held):
                    # Most likely hits, which need no flight, and no lease that makes them writes.
                    wanted = self._missing(request, await self.redis.ask(request, wanted))
                elif (
                    self.reloads.busy
                    or self.local.failures.recent
                    or began < health.recovering_until
                ):
                    wanted = await self._look_first(request, wanted)
                if wanted:
                    joined = self._board(request, wanted, puts)
                    if flight := request.flight:
                        try:
                            if space.shared:
                                await self._lead(request, flight)
                            else:
                                await self.origin.load(request, [*flight.texts])
                        finally:
                            if flight.texts:
                                self.local.end_flight(request, [*flight.texts], Ending.RETRY)
                            request.flight = None
                    # Only now, or two batches could each wait for a key that the other leads.
                    if joined:
                        await self._follow(request, joined)
                if request.deferred:
                    await self._settle(request)
                if len(values) == len(request.keys):
                    break
                texts = request.start_over(texts)
            if request.due and request.mode.due:
                self.reloads.start(request, request.due, self.read)
        except BaseException:
            answered = len(values) - len(request.deferred or ())
            request.counts[stats.MISS] += len(request.keys) - answered
            raise
        finally:
            if request.inherited is not None:
                self._note_inputs(request, request.inherited)
            if (stopwatch := spaces.stopwatch) and request.mode.due:
                stopwatch(self._clock.now() - began)
        if audit:
            await audit()
        if request.batch:
            return None
        value = values.popitem()[1]
        if type(value) is not Raised:
            return value
        if request.loader and request.mode.due:
            raise value.error()
        return None

    def _enter_context(self, request: Request) -> None:
        """Take on the caller's variant, and the terms of the loader that it is inside."""
        space, spaces = self.space, self._spaces
        if request.suffix is None and (space.varies or space.taggers or spaces.variers):
            request.enter_context(context.suffix_for(space, spaces, request.loader))
        if outer := _loading() and next(loads.running(), None):
            request.inherited = []
            if outer.fresh and request.mode.stale:
                request.mode = replace(request.mode, stale=False)

    async def _read_alone(self, request: Request, texts: list[str]) -> None:
        """With no loader, or one that may see uncommitted rows: no flight and no lease."""
        if texts and (missing := self._missing(request, await self.redis.ask(request, texts))):
            await self.origin.load(request, missing)

    async def _settle(self, request: Request) -> None:
        for text, error in (await self.reloads.settle(request, self.read)).items():
            self.local.answer_or_raise(request, [text], error)

    def _note_inputs(self, request: Request, inherited: list[str]) -> None:
        space = self.space
        tags = [input_tag(space.name, context.plain(text)) for text in request.keys] + inherited
        if space.version:
            tags.append(version_tag(space.name, space.version))
        # These hold even where the load made no entry.
        if request.loader and (request.tags or space.settings.tags):
            for text, key in request.keys.items():
                tags += request.tags.get(text, ())
                try:
                    tags += space.tags_of(key, request.values.get(text))
                except Exception:  # The load has raised it, if it was to be raised.
                    tags.append(ANY_TAG)
        inputs.note(self._spaces, tags)
        if space.varies:
            inputs.note_context(space)
        # A node that is cut off may not have heard of an invalidation, even of a value just loaded.
        unheard = not request.trusted and request.held_locally
        if request.stale or (unheard and request.mode.stale) or request.source == "fallback":
            inputs.note_stand_in()
        elif unheard:  # It is fresh for the rest of its window, and an entry would begin another.
            inputs.note_unstorable()

    def _missing(self, request: Request, misses: Misses) -> list[str]:
        """The keys that neither a recovery nor a recent failure keeps from the origin."""
        if not (misses.to_load or misses.occupied):
            return misses.to_load
        texts = (*misses.to_load, *misses.occupied)
        local = self.local
        return [
            t for t in texts if not (local.carries(request, t) or local.answers_failure(request, t))
        ]

    async def _look_first(self, request: Request, texts: list[str]) -> list[str]:
        """Most of these get an old value, so ask before taking a lease or joining a reload."""
        busy = self.reloads.busy if request.mode.due else ()
        if failed := self.local.failures.recent:
            self.local.failures.expire()
        carried = {
            t: None for t in texts if t in busy or t in failed or self.local.may_carry(request, t)
        }
        if not carried:
            return texts
        missing = self._missing(request, await self.redis.ask(request, list(carried)))
        return [text for text in texts if text not in carried] + missing

    def _board(self, request: Request, texts: list[str], puts: int) -> dict[str, Landing]:
        """Lead a flight or join one, for each key. Returns those joined."""
        space = self.space
        if request.inherited is not None:
            self._refuse_cycles(texts)
        with self._lock:
            if space.local.puts != puts:  # A flight may have landed since the last look.
                texts = self._unchanged(request, texts)
            flight = Flight(
                self._clock.now(), self._history.tick, threading.get_ident(), request.tags
            )
            joined = space.flights.board(texts, flight, self._is_worth_joining)
            if flight.texts:
                request.flight = flight
            if joined:
                request.tick = min(request.tick, flight.tick)
        return joined

    def _unchanged(self, request: Request, texts: list[str]) -> list[str]:
        peek = self.space.local.peek
        return [text for text in texts if peek(text) in (None, request.seen.get(text))]

    def _is_worth_joining(self, text: str, other: Flight, mine: Flight) -> bool:
        if mine.began >= other.began + self.space.settings.max_load_time:
            return False
        return not self._history.tags_changed(mine.tags.get(text, ()), other.tick)

    async def _lead(self, request: Request, flight: Flight) -> None:
        """Read the flight's keys from Redis. Load those that it lacks, or wait for who does."""
        leases = self._leases
        while flight.texts:
            try:
                try:
                    misses = await self.redis.ask(request, list(flight.texts))
                    if not (flight.texts or (request.lease and request.lease.names)):
                        return
                    held_back, theirs = await self._load_missing(request, flight, misses)
                except Exception:
                    if request.lease:
                        await leases.release(request, request.lease)
                    raise
                if request.lease:
                    await leases.release(request, request.lease)
            except BaseException:
                if request.lease:
                    leases.abandon(request.lease)
                raise
            finally:
                request.lease = None
                if request.queued:
                    self.origin.permits.leave(request)
            # With the lease given up: a node that has room may load the key meanwhile.
            if held_back:
                await self.origin.queue(request, held_back)
            elif theirs:
                await self._await_holders(request, theirs)

    async def _load_missing(
        self, request: Request, flight: Flight, misses: Misses
    ) -> tuple[list[str], dict[str, Record]]:
        """Returns what is left to wait for: keys that need a place, and others' leases."""
        lease, mine, changed = request.lease, misses.to_load, []
        theirs: dict[str, Record] = {}
        if lease and misses.occupied:
            changed = await self._contend(request, lease, misses, theirs)
        if len(mine) < len(flight.texts):
            staying = {*mine, *theirs, *changed}
            leaving = [text for text in flight.texts if text not in staying]
            self.local.end_flight(request, leaving, Ending.RETRY)
        if mine:
            if lease:
                await self._leases.hold(request, lease)
            if not self.origin.permits.try_enter(request, self._clock.now()):
                return mine, {}
            await self.origin.load(request, mine)
        if theirs and (mine or changed):  # Time has passed, so read again first.
            request.left = request.timeout
            return [], {}
        return [], theirs

    async def _await_holders(self, request: Request, theirs: dict[str, Record]) -> None:
        names = {self.space.prefix + text.encode(): held for text, held in theirs.items()}
        await self._leases.await_holders(request, names, request.patience(self._clock.now()))
        # Redis has answered all along: this call is waiting for a loader.
        request.left = request.timeout

    async def _contend(
        self, request: Request, lease: Lease, misses: Misses, theirs: dict[str, Record]
    ) -> list[str]:
        """Sort the occupied entries into those to load and those that others have leased.

        Returns the rest, which changed under it.
        """
        now, lapsed = self._clock.log_time(), {}
        for text, (raw, entry) in misses.occupied.items():
            if entry is None or now >= entry.leased_until:
                lapsed[text] = (
                    raw,
                    bool(entry and entry.kind != LEASE and not entry.marks & TOUCHED),
                )
            elif self.local.may_carry(request, text):
                request.answer_stale(text)
            elif request.patience(self._clock.now()) <= 0:
                misses.to_load.append(text)
            else:
                theirs[text] = entry
        if not lapsed:
            return []
        names = {self.space.prefix + text.encode(): found for text, found in lapsed.items()}
        results = dict(
            zip(lapsed, await self._leases.take_over(request, lease, names), strict=True)
        )
        misses.to_load += [text for text, taken in results.items() if taken is not False]
        return [text for text, taken in results.items() if taken is False]

    async def _follow(self, request: Request, joined: dict[str, Landing]) -> None:
        """Take the outcomes of others' flights."""
        runtime, clock, longest = request.runtime, self._clock, self.space.settings.max_load_time
        alone, held_back = [], []
        for text, landing in joined.items():
            flight = landing.flight
            if not request.mode.due:  # That flight is the reload.
                request.values[text] = None
                continue
            if flight.queued and landing.outcome is None and request.answer_stale(text):
                continue
            # A blocking call cannot wait for a task of the loop that it is blocking.
            stuck = runtime.blocking and flight.thread == threading.get_ident()
            while not (landing.fired or stuck):
                pause = min(flight.began + longest - clock.now(), request.patience(clock.now()))
                if pause <= 0:
                    break
                if not await runtime.wait(
                    landing, min(pause, PATIENCE) if request.transactions else pause
                ):
                    stuck = any(each.starves_a_load() for each in request.transactions)
            outcome = landing.outcome
            if isinstance(outcome, Entry) and flight.overtaken and request.tick > flight.tick:
                continue
            if isinstance(outcome, Entry | Exception):
                request.inherit(flight.read, storable=flight.storable)
            if (
                isinstance(outcome, Entry)
                and outcome.generation is STAND_IN
                and not request.mode.stale
            ):
                alone.append(text)
            elif isinstance(outcome, Entry):
                request.answer_from(text, outcome, landing.source, stats.SHARED)
            elif isinstance(outcome, Exception):
                self.local.answer_or_raise(request, [text], outcome)
            elif outcome is Ending.HELD_BACK:
                if not loads.may_be_awaited():  # A loader starts over, and skips the queue.
                    held_back.append(text)
            elif outcome is Ending.PRIVATE or (
                outcome is None and (stuck or request.patience(clock.now()) <= 0)
            ):
                alone.append(text)
        if held_back:
            await self.origin.answer_held_back(request, held_back)
        if alone:
            await self.origin.load(request, alone)

    def _refuse_cycles(self, texts: list[str]) -> None:
        wanted = set(texts)
        for load in loads.running():
            if load.space is self.space and not wanted.isdisjoint(load.texts):
                text = min(wanted.intersection(load.texts))
                raise TieredError(
                    f"the loader of {text!r} in namespace {self.space.name!r} asked for that "
                    "same key, directly or through other loaders"
                )
