"""`outage_max_loads="auto"`: how many loads at a time the origin can take. No I/O and no lock.

While Redis is well, this learns how long a load takes, how often one fails, and how many run at
once. Under strain it starts from there and judges each *round*: as many loads as the limit, all
begun under it. The limit doubles while they are as quick as ever, and is cut when they slow down or
fail. After a cut it grows by a small step, which doubles with each good round.
"""

import math

START = 16
FLOOR = 4
# How many loads make an average, and the fewest that make a round.
_MEMORY = 64
_SHORTEST_ROUND = 8
# Multiples of the usual latency: up to the first it is steady, and past the second it has risen.
_HOLDS, _RISEN = 1.5, 2.0
# A busy process adds about this much to any load, whatever the origin does.
_NOISE = 0.005
_FIRST_STEP = 1 / 64
# After this many seconds without strain, the search starts again.
_FORGET = 30.0


class Capacity:
    _limit: float
    _step: float
    # The baseline that the rounds of this outage are compared with.
    _latency: float
    _failure_share: float
    # Whether all its rounds were slow: the loads may just be of a slower kind than the usual ones.
    _unproven: bool
    # Of this round.
    _round_began: float
    _loads: int
    _failures: int
    _seconds: float
    _squares: float
    # Whether the limit held a caller back in this round. Only then may it grow.
    binds: bool

    def __init__(self) -> None:
        self._seen = 0
        self._usual_latency = self._usual_running = self._usual_failures = 0.0
        self._strained_at = -math.inf
        self._restart(-math.inf)

    def limit(self, now: float) -> int:
        """For a node that is under strain now."""
        if now > self._strained_at + _FORGET:
            self._restart(now)
        self._strained_at = now
        return int(self._limit)

    def is_found(self) -> bool:
        """Whether the limit is near what the origin can take, and not still on its way up."""
        return self._step < self._limit / 4 and not self._unproven

    def note_well(self, took: float, failed: bool, running: int) -> None:
        if self._seen < _MEMORY:
            self._seen += 1
        seen = self._seen
        self._usual_latency += (took - self._usual_latency) / seen
        self._usual_running += (running - self._usual_running) / seen
        self._usual_failures += (failed - self._usual_failures) / seen

    def note_strained(self, began: float, now: float, failed: bool) -> None:
        if began < self._round_began:
            return
        self._loads += 1
        self._failures += failed
        self._seconds += now - began
        self._squares += (now - began) ** 2
        size = max(int(self._limit), _SHORTEST_ROUND)
        # Failures end a round early: a quick one frees its place for the next to fail.
        if self._failures > 2 + size * (1.5 * self._failure_share + 0.02):
            # At so low a limit the origin is not overloaded, unless nearly all loads fail.
            if self._limit == FLOOR:
                self._failure_share = min(self._failure_share + 0.05, 0.4)
            self._cut(0.75)
            self._unproven = False
        elif self._loads >= size:
            self._judge()
        else:
            return
        self._begin_round(now)

    def _judge(self) -> None:
        mean = self._seconds / self._loads
        # Two standard errors: where loads differ widely, one slow round proves little.
        doubt = 2 * math.sqrt(max(self._squares / self._loads - mean**2, 0) / self._loads)
        slowdown = (mean - doubt) / (self._latency + _NOISE)
        # Lowering the limit did not help, so the loads themselves have become slower.
        if not self._latency or (self._limit == FLOOR and slowdown > _HOLDS):
            self._latency, self._step, slowdown = mean + doubt, self._limit, 1
        self._unproven &= slowdown > _RISEN
        if slowdown > _RISEN:
            self._cut(max(_HOLDS / slowdown, 0.5))
        elif self.binds:
            if slowdown > _HOLDS:
                self._step = self._limit * _FIRST_STEP
            self._limit += self._step
            self._step = min(self._step * 2, self._limit)

    def _cut(self, factor: float) -> None:
        self._limit = max(self._limit * factor, FLOOR)
        self._step = self._limit * _FIRST_STEP

    def _restart(self, now: float) -> None:
        self._limit = max(START, math.ceil(self._usual_running * 1.25))
        self._step, self._unproven = self._limit, True
        self._latency = self._usual_latency if self._seen >= _SHORTEST_ROUND else 0.0
        self._failure_share = min(self._usual_failures, 0.4)
        self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._round_began = now
        self._loads = self._failures = 0
        self._seconds = self._squares = 0.0
        self.binds = False
