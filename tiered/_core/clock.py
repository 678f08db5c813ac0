"""The node's monotonic clock, and how it relates to the log server's."""

import math
from collections.abc import Callable

from tiered._base import forks
from tiered._base.budget import Budget
from tiered._base.locks import new_lock
from tiered._base.runtime import Signal

# How far two clocks may drift apart in a second.
_DRIFT = 2e-4


class Clock:
    """Times in Redis are on the log server's clock, so no two machines ever compare theirs."""

    __slots__ = ("_ceiling", "_floor", "_real", "_related_at", "_skew", "now", "offset")

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = self._real = now
        # Add to the node's time for the log server's.
        self.offset = 0.0
        # The bounds of the true offset, and when they were measured.
        self._floor, self._ceiling, self._related_at = -math.inf, math.inf, 0.0
        self._skew = 0.0

    def log_time(self) -> float:
        return self.now() + self.offset

    def relate(self, log_time: float, sent: float) -> None:
        """Learn the server's time, which it read between `sent` and now.

        The offset moves only as far as it must, which keeps the precision of the quickest reply.
        """
        log_time += self._skew
        now = self.now()
        least, most = log_time - now, log_time - sent
        self.offset = min(max(self.offset, least), most)
        drift = _DRIFT * (now - self._related_at)
        floor, ceiling = max(self._floor - drift, least), min(self._ceiling + drift, most)
        # If the new bounds contradict the old, this is another server or its clock was set.
        self._floor, self._ceiling = (floor, ceiling) if floor <= ceiling else (least, most)
        self._related_at = now

    def bounds(self, moment: float) -> tuple[float, float]:
        """The earliest and the latest time on the log server's clock at that moment."""
        drift = _DRIFT * abs(moment - self._related_at)
        return moment + self._floor - drift, moment + self._ceiling + drift

    def on_server(self, moment: float, *, latest: bool = False) -> float:
        """One of the `bounds`, without the time that a test has skipped."""
        return self.bounds(moment)[latest] - self._skew

    async def spend(self, budget: Budget, signal: Signal, longest: float) -> None:
        """Wait for another caller's round trip, and charge the time to this call's budget."""
        began, longest = self.now(), min(longest, budget.left)
        await budget.runtime.wait(signal, longest)
        budget.left -= min(self.now() - began, longest)

    def advance(self, seconds: float) -> None:
        """For tests: both clocks jump ahead."""
        self._skew += seconds
        self.now = lambda: self._real() + self._skew

    def follow(self, server_time: Callable[[], float]) -> None:
        """For tests that move the clock of a server in this process."""
        if not isinstance(self._real, _Follower):
            self._real = _Follower(self, self._real, server_time)
            self.advance(0)

    def after_fork(self) -> None:
        if isinstance(self._real, _Follower):
            forks.reset(self._real.lock)


class _Follower:
    """A monotonic clock that jumps ahead when the server's does, so that local entries expire.

    When the server's stands still or goes back, this one runs on, and only the offset changes.
    """

    def __init__(self, clock: Clock, real: Callable[[], float], server: Callable[[], float]):
        self._clock, self._real, self._server = clock, real, server
        self.lock = new_lock()
        self._now = self._last_real = real()
        self._last_server = server()

    def __call__(self) -> float:
        with self.lock:
            real, server = self._real(), self._server()
            self._now += max(real - self._last_real, server - self._last_server)
            self._last_real, self._last_server = real, server
            self._clock.offset = server - self._now
            return self._now
