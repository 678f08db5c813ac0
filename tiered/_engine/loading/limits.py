"""What protects the origin: how many loads run at once, and how many start each second."""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import TYPE_CHECKING

from tiered._base.runtime import Runtime, Signal, close_lost_tasks
from tiered._config.settings import NamespaceSettings

if TYPE_CHECKING:
    from tiered._engine.node import Node

# A rate may be spent this many seconds ahead.
_BURST_SECONDS = 0.25
# The queue's head looks again so often, as a limit may lift with no load ending.
_RECHECK = 0.25
# A waiter that has not looked for so long is on a loop that is blocked or stopped.
_STALLED = 1.0
# For a namespace: background reloads at a time.
MAX_RELOADS = 8


class Rate:
    """A token bucket, kept as the time at which it will be full again."""

    def __init__(self, per_second: float) -> None:
        self.cost = 1 / per_second if per_second else math.inf
        self._credit = max(_BURST_SECONDS - self.cost, 0)
        self.full_at = -math.inf if per_second else math.inf

    def ready_at(self) -> float:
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
        if now < rate.ready_at() or not self._lock.acquire(blocking=False):
            return False
        try:
            ready = rate.ready_at()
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
    __slots__ = ("looked", "signal", "thread")

    def __init__(self, thread: int, now: float) -> None:
        self.thread = thread
        self.looked = now
        self.signal = Signal()

    def is_stalled(self, now: float) -> bool:
        return now - self.looked > _STALLED


class Permits:
    """Handed out in order of arrival. The limit is `strained` in an outage and its recovery."""

    def __init__(
        self, node: Node, timeout: float, normal: float, strained: float, rate: Rate | None = None
    ) -> None:
        self._node = node
        self._normal = normal
        self._strained = strained
        self._rate = rate
        self._timeout = timeout
        self._queue: deque[_Waiter] = deque()
        self.running = 0
        self._threads: dict[int, int] = {}

    def try_enter(self, runtime: Runtime, *, cut_off: bool, nested: bool) -> bool:
        thread = threading.get_ident()
        with self._node.lock:
            if not self._queue and self._admit(thread, cut_off):
                return True
            # Either would wait for a permit that cannot be returned while it waits.
            if nested or (runtime.stalls_a_loop() and self._involves(thread)):
                self._take(thread)
                return True
            return False

    async def enter(self, runtime: Runtime, *, cut_off: bool) -> bool:
        """Queue until the timeout."""
        node = self._node
        waiter = _Waiter(threading.get_ident(), node.clock())
        deadline = node.clock() + self._timeout
        try:
            with node.lock:
                self._queue.append(waiter)
            while True:
                close_lost_tasks()
                with node.lock:
                    now = waiter.looked = node.clock()
                    pause = min(deadline - now, _STALLED / 2)
                    if self._queue[0].is_stalled(now):
                        self._pass_over_the_stalled(now)
                    if self._queue[0] is waiter:
                        if self._admit(waiter.thread, cut_off):
                            return True
                        ready = self._rate.ready_at() if self._rate else now
                        pause = min(pause, _RECHECK, ready - now if ready > now else math.inf)
                    waiter.signal = Signal()
                if now >= deadline:
                    return False
                await runtime.wait(waiter.signal, pause)
        finally:
            with node.lock:
                self._queue.remove(waiter)
                self._wake_head()

    def leave(self, thread: int) -> None:
        with self._node.lock:
            self.running -= 1
            if self._threads[thread] > 1:
                self._threads[thread] -= 1
            else:
                del self._threads[thread]
            self._wake_head()

    def _admit(self, thread: int, cut_off: bool) -> bool:
        node = self._node
        now = node.clock()
        strained = cut_off or node.breaker.down or now < node.breaker.recovering_until
        if self.running >= (self._strained if strained else self._normal):
            return False
        if self._rate and now < self._rate.ready_at():
            return False
        self._take(thread)
        return True

    def _take(self, thread: int) -> None:
        self.running += 1
        self._threads[thread] = self._threads.get(thread, 0) + 1
        if self._rate:
            self._rate.take(self._node.clock())

    def _involves(self, thread: int) -> bool:
        return thread in self._threads or any(waiter.thread == thread for waiter in self._queue)

    def _pass_over_the_stalled(self, now: float) -> None:
        self._queue = deque(sorted(self._queue, key=lambda waiter: waiter.is_stalled(now)))
        self._wake_head()

    def _wake_head(self) -> None:
        if self._queue:
            self._queue[0].signal.fire()


class Limits(Permits):
    """A namespace's permits for loads."""

    def __init__(self, node: Node, settings: NamespaceSettings) -> None:
        normal = settings.max_loads or math.inf
        strained = min(normal, settings.outage_max_loads or math.inf)
        rate = Rate(settings.load_rate) if settings.load_rate else None
        super().__init__(node, settings.queue_timeout, normal, strained, rate)
        # A background reload takes one of these first: no pool of threads bounds the async ones.
        self.reloads = Permits(node, settings.max_load_time, MAX_RELOADS, MAX_RELOADS)
