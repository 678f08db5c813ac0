"""What protects the origin: how many loads run at once, and how many start each second.

A batch is one load, and a quarter of a second's worth of `load_rate` may start at once. Turns go in
order of arrival, and a queued caller holds no lease. Those who could be waiting for themselves skip
the queue: a loader that reads another key, a blocking call on a loop whose tasks hold or await a
turn, and after 2 s, a caller that holds a database connection which the running loads may need.
"""

import math
import threading
from collections import OrderedDict

from tiered._base.locks import new_lock
from tiered._base.runtime import Signal, close_lost_tasks, loop_scheduler
from tiered._config.settings import NamespaceSettings
from tiered._core import loads
from tiered._core.clock import Clock
from tiered._core.health import NodeHealth
from tiered._core.reading.capacity import Capacity
from tiered._core.reading.request import Request
from tiered._core.reading.waits import PATIENCE

# A burst may use up this many seconds' worth of a rate.
_BURST_SECONDS = 0.25
# Seconds between checks of the queue, as a limit may lift with no load ending.
_RECHECK = 0.25
_SHORTEST_PAUSE = 0.005
# A waiter that does not take its place within this time is on a blocked or stopped loop.
_STALLED = 1.0
# Without an outage, the lower limit ends once Redis serves a caller this long after a failure.
_CUT_OFF_LASTS = 0.25
# The load time is averaged over this many loads for each place, since one stall slows them all.
_PACE_MEMORY = 32
_FEWEST_FOR_A_PACE = 8
# While no limit is in force, load times are sampled at most this often.
_SAMPLE_GAP = 0.001


class Rate:
    """A token bucket, kept as the time at which it will be full again."""

    def __init__(self, per_second: float) -> None:
        self.cost = 1 / per_second if per_second else math.inf
        self._credit = max(_BURST_SECONDS - self.cost, 0)
        self.full_at = -math.inf if per_second else math.inf

    def ready_at(self, now: float, promised: int = 0) -> float:
        """`promised`: turns that have been given out, and will be taken later."""
        if promised:
            return max(self.full_at, now) + promised * self.cost - self._credit
        return self.full_at - self._credit

    def take(self, now: float) -> None:
        self.full_at = max(self.full_at, now) + self.cost


class Pace:
    """Decides which stale reads reload instead, during an outage and its recovery."""

    def __init__(self, per_second: float) -> None:
        self._rate = Rate(per_second)
        self._lock = threading.Lock()
        self._last_was_repeat = False

    def allows(self, now: float, *, repeat: bool) -> bool:
        """Keys reloaded before get every other turn at most, unless turns go unused."""
        rate = self._rate
        if now < rate.ready_at(now) or not self._lock.acquire(blocking=False):
            return False
        try:
            ready = rate.ready_at(now)
            # A slow rate has no burst, so a full bucket alone shows no unused turn.
            unused = now >= max(rate.full_at, ready + rate.cost)
            if now < ready or (repeat and self._last_was_repeat and not unused):
                return False
            self._last_was_repeat = repeat
            rate.take(now)
            return True
        finally:
            self._lock.release()


class _Waiter:
    __slots__ = ("called_at", "deadline", "loop", "request", "signal", "thread", "verdict")

    def __init__(self, request: Request, deadline: float) -> None:
        self.request = request
        self.deadline = deadline
        self.thread = threading.get_ident()
        # Its event loop, whose waiters stall together. None for a blocking caller.
        self.loop: object = None if request.runtime.blocking else loop_scheduler()
        self.signal = Signal()
        self.verdict: bool | None = None
        self.called_at = math.inf


class Permits:
    """Handed out in order of arrival. A lower limit holds while the node does without Redis.

    Whoever frees a place gives it to the head of the queue, so waiters sleep until their verdict.
    What only time changes is seen by a *watcher*: one waiter of each loop, since a loop may stop.
    """

    def __init__(
        self,
        clock: Clock,
        health: NodeHealth,
        timeout: float,
        normal: float,
        strained: float | None,
        rate: Rate | None = None,
    ) -> None:
        """`strained` is the limit while Redis is out of use. With None, `Capacity` finds it."""
        self._clock = clock
        self._health = health
        self._lock = new_lock()
        self._normal = normal
        self._strained = strained
        self._capacity = Capacity()
        self._rate = rate
        self._timeout = timeout
        # Who holds a place, and on which thread. The next two are subsets: those that have not
        # started their load (and since when), and those that have not woken up.
        self.running: dict[object, int] = {}
        self._unstarted: dict[object, float] = {}
        self._called: dict[_Waiter, None] = {}
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._by_loop: dict[object, dict[_Waiter, None]] = {}
        self._watchers: dict[object, _Waiter] = {}
        # When Redis last failed a caller, with or without an outage.
        self._cut_off_at = -math.inf
        self._next_sample = -math.inf
        # How long a load takes, and how long its place is held before that, as it asks Redis again.
        self._pace = self._lead_in = 0.0
        self._paced = 0
        # No limit is in force and no one waits: places are taken and left without the lock.
        self.open = False

    def try_enter(self, request: Request, now: float) -> bool:
        """Start a load, if the request has a place or there is one for it."""
        health = self._health
        cut_off = request.strained or not request.trusted
        if self.open and not (cut_off or health.down or now < health.recovering_until):
            self.running[request] = threading.get_ident()
            return True
        with self._lock:
            if request in self._unstarted:
                lead_in = now - self._unstarted.pop(request)
                self._lead_in += (lead_in - self._lead_in) / max(self._paced, _PACE_MEMORY)
                self._take(request)
            elif request not in self.running:
                if cut_off:
                    self._cut_off_at = now
                elif now > self._cut_off_at + _CUT_OFF_LASTS:
                    self._cut_off_at = -math.inf
                if not self._admit(request, now) and self._waits_for_itself(request):
                    self._take(request)
            limited = self._normal < math.inf or self._rate or self._is_strained(now)
            self.open = not (limited or self._queue or self._unstarted)
            return request in self.running

    async def enter(self, request: Request) -> bool:
        """Queue for a place. It is kept until the request leaves, whether it loads or not."""
        waiter = _Waiter(request, self._clock.now() + self._timeout)
        patient_until = self._clock.now() + PATIENCE
        try:
            while True:
                close_lost_tasks()
                # The loads ahead may be waiting for the connection that this caller holds.
                starving = self._clock.now() >= patient_until and any(
                    each.starves_a_load() for each in request.transactions
                )
                with self._lock:
                    pause = self._look(waiter, starving)
                    if waiter.verdict is not None:
                        self._called.pop(waiter, None)
                        return waiter.verdict
                await request.runtime.wait(
                    waiter.signal, min(pause, PATIENCE) if request.transactions else pause
                )
        except BaseException:
            with self._lock:
                self._withdraw(waiter)
                self._dispatch()
            raise

    def leave(
        self, request: object, began: float | None = None, now: float = 0.0, failed: bool = False
    ) -> None:
        """Give up the request's place, if it has one. With times, its load ran to an end."""
        running = self.running
        # In this order: a waiter clears `open` and then counts places, so one sees the other.
        if running.pop(request, None) is None:
            return
        if self.open:
            if now > self._next_sample and began is not None:
                self._next_sample = now + _SAMPLE_GAP
                self._capacity.note_well(now - began, failed, len(running) + 1)
            return
        with self._lock:
            self._unstarted.pop(request, None)
            if began is not None:
                self._learn(began, now, failed)
            self._dispatch()

    def _is_strained(self, now: float) -> bool:
        health = self._health
        return health.down or now < health.recovering_until or self._cut_off_at > health.back_since

    def _limit(self, now: float) -> float:
        if not self._is_strained(now):
            return self._normal
        return min(self._normal, self._strained or self._capacity.limit(now))

    def _ready_at(self, now: float) -> float:
        """When the rate has a turn to spare, beside those of the loads that are about to start."""
        return self._rate.ready_at(now, len(self._unstarted)) if self._rate else now

    def _has_room(self, now: float) -> bool:
        if len(self.running) >= (limit := self._limit(now)):
            self._capacity.binds |= limit < self._normal
            return False
        return now >= self._ready_at(now)

    def _admit(self, request: Request, now: float) -> bool:
        self._dispatch()
        if self._queue or not self._has_room(now):
            return False
        self._take(request)
        return True

    def _take(self, request: Request) -> None:
        self.running[request] = threading.get_ident()
        if self._rate:
            self._rate.take(self._clock.now())

    def _waits_for_itself(self, request: Request) -> bool:
        """Whether it would wait for a place that cannot be given up while it waits."""
        if loads.may_be_awaited():
            return True
        return request.runtime.stalls_a_loop() and (
            threading.get_ident() in self.running.values() or loop_scheduler() in self._by_loop
        )

    def _learn(self, began: float, now: float, failed: bool) -> None:
        self._paced = min(self._paced + 1, _PACE_MEMORY * (len(self.running) + 1))
        self._pace += (now - began - self._pace) / self._paced
        if self._is_strained(now):
            self._capacity.note_strained(began, now, failed)
        else:
            self._capacity.note_well(now - began, failed, len(self.running) + 1)

    def _look(self, waiter: _Waiter, starving: bool) -> float:
        """Join the queue or look at it again. Returns how long to sleep if there is no verdict."""
        now = self._clock.now()
        if waiter.verdict is None:
            self.open = False
            self._queue.setdefault(waiter)
            self._by_loop.setdefault(waiter.loop, {}).setdefault(waiter)
            self._dispatch()
        if waiter.verdict is None and (starving or now >= waiter.deadline):
            self._decide(waiter, starving, now)
        if waiter.verdict is not None or waiter not in self._queue:
            return 0.0
        waiter.signal = Signal()
        pause = waiter.deadline - now
        if self._watchers.setdefault(waiter.loop, waiter) is not waiter:
            return pause
        if self._rate:
            due_in = self._ready_at(now) - now
            pause = min(pause, max(due_in if due_in > 0 else self._rate.cost, _SHORTEST_PAUSE))
        return min(pause, _RECHECK)

    def _dispatch(self) -> None:
        """Fill all free places from the head, and turn away from the tail who cannot be served."""
        queue = self._queue
        if not (queue or self._called):
            return
        now = self._clock.now()
        if self._called and now > (oldest := next(iter(self._called))).called_at + _STALLED:
            # They join again when their loop runs.
            for waiter in (*self._called, *self._by_loop.get(oldest.loop, ())):
                if waiter.loop == oldest.loop:
                    self._withdraw(waiter)
        while queue and self._has_room(now):
            self._decide(next(iter(queue)), True, now)
        while queue and self._is_hopeless(last := next(reversed(queue)), now):
            self._decide(last, False, now)

    def _is_hopeless(self, last: _Waiter, now: float) -> bool:
        ahead, health = len(self._queue) - 1, self._health
        if self._rate and self._ready_at(now) + ahead * self._rate.cost > last.deadline:
            return True
        lifts = not health.down and now < health.recovering_until < last.deadline
        grows = self._strained is None and not self._capacity.is_found()
        limit = self._normal if lifts or grows else self._limit(now)
        if ahead < limit or self._paced < _FEWEST_FOR_A_PACE:
            return False
        # The running loads have progressed while it waited, though none may have ended.
        held = self._lead_in + self._pace
        since = max(last.deadline - self._timeout, now - held)
        return since + (ahead + 1) / limit * held > last.deadline

    def _decide(self, waiter: _Waiter, verdict: bool, now: float) -> None:
        waiter.verdict = verdict
        if verdict:
            self.running[waiter.request] = waiter.thread
            self._unstarted[waiter.request] = now
            if waiter.loop is not None:
                waiter.called_at, self._called[waiter] = now, None
        self._unqueue(waiter)

    def _withdraw(self, waiter: _Waiter) -> None:
        waiter.verdict = None
        self.running.pop(waiter.request, None)
        self._unstarted.pop(waiter.request, None)
        self._called.pop(waiter, None)
        self._unqueue(waiter)

    def _unqueue(self, waiter: _Waiter) -> None:
        self._queue.pop(waiter, None)
        waiter.signal.fire()
        others = self._by_loop.get(waiter.loop, {})
        others.pop(waiter, None)
        if not others:
            self._by_loop.pop(waiter.loop, None)
        if self._watchers.get(waiter.loop) is waiter:
            del self._watchers[waiter.loop]
            if others:  # The newest will stay longest.
                heir = self._watchers[waiter.loop] = next(reversed(others))
                heir.signal.fire()


def permits_for(settings: NamespaceSettings, clock: Clock, health: NodeHealth) -> Permits:
    outage = settings.outage_max_loads
    strained = None if isinstance(outage, str) else outage or math.inf
    rate = Rate(settings.load_rate) if settings.load_rate else None
    normal = settings.max_loads or math.inf
    return Permits(clock, health, settings.queue_timeout, normal, strained, rate)
