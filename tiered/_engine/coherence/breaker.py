"""Whether the node is in an outage, recovering from one, or well."""

import math
from dataclasses import dataclass
from typing import Literal

from xxhash import xxh3_64_intdigest

State = Literal["ok", "outage", "recovering"]

# Stale values stop standing in between this share of `recovery` and its end.
_EARLIEST_DEADLINE = 0.25


@dataclass(frozen=True, slots=True)
class Health:
    __module__ = "tiered"

    state: State
    # What began the outage or the recovery; None when the state is "ok".
    cause: str | None
    # Invalidations that Redis has not acknowledged.
    pending: int


class Breaker:
    def __init__(self, recovery: float) -> None:
        self._recovery = recovery
        self.down = False
        self.down_since = -math.inf
        self.recovering_until = -math.inf
        self.cause: str | None = None

    def open(self, now: float, cause: str) -> None:
        self.cause = cause
        if not self.down:
            self.down_since = now
            self.down = True

    def begin_recovery(self, now: float, cause: str) -> None:
        self.recovering_until = now + self._recovery
        if not self.down:
            self.cause = cause

    def close(self, now: float) -> None:
        self.recovering_until = now + self._recovery
        self.down = False

    def state(self, now: float) -> State:
        return "outage" if self.down else "recovering" if now < self.recovering_until else "ok"

    def stand_in_until(self, text: str) -> float:
        """Spread by key, so that the end of a recovery is no second avalanche."""
        share = xxh3_64_intdigest(text.encode()) / 2**64
        return self.recovering_until - self._recovery * (1 - _EARLIEST_DEADLINE) * share
