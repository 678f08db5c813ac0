"""Makes entries expire when a scenario needs it, as if they had been loaded one ttl before."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from tiered._tools.drill.plan import Plan

_TOO_NEAR = 0.2
"""A share of the fault. An entry loaded this near a moment has just expired early, by jitter."""


class Expiry(NamedTuple):
    moments: tuple[float, ...]
    """As shares of the fault's length."""
    keys: float = math.inf
    """How many keys expire, hottest first."""


@dataclass
class Lifetimes:
    plan: Plan
    expiry: Expiry | None
    usual: float
    start: float = 0.0
    """While warming up, when the drill is expected to start."""
    warming: bool = True

    def of(self, key: int) -> float:
        """The ttl for an entry that is stored now."""
        if self.expiry and key < self.expiry.keys:
            elapsed = min(time.monotonic() - self.start, 0 if self.warming else math.inf)
            for share in self.expiry.moments:
                if elapsed < self.plan.into_fault(share - _TOO_NEAR):
                    return min(self.plan.into_fault(share) - elapsed, self.usual)
        return self.usual

    def at_most(self, key: int) -> float:
        """No less than `of` gives for a load that ends now, however late its result is stored."""
        return self.of(key) if self.warming else self.usual
