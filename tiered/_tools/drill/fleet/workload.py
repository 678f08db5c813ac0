"""An open-loop workload: requests fall due on a schedule, however slowly they are answered."""

import itertools
import random
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tiered._tools.drill.plan import Plan

Surge = Literal["hot-key", "absent-keys", "writes"]
"""How the traffic changes while the fault lasts."""

HOT_KEY = 0
SURGE_SHARE = 0.8
SURGE_WRITES = 0.1
_NEW_KEYS = 50
"""Keys just past the last product, which are asked for and inserted during a flood."""


class PlannedCall(NamedTuple):
    due: float
    key: int
    write: bool


def schedule(plan: Plan, node: int, surge: Surge | None) -> Iterator[PlannedCall]:
    """Poisson arrivals for Zipf keys. The same plan and node always give the same requests."""
    dice = random.Random(f"{plan.seed}/{node}")
    weights = list(itertools.accumulate(rank**-plan.skew for rank in range(1, plan.keys + 1)))
    due = 0.0
    while (due := due + dice.expovariate(plan.rate / plan.nodes)) < plan.duration:
        [key] = dice.choices(range(plan.keys), cum_weights=weights)
        write = dice.random() < plan.writes
        match surge if plan.into_fault(0) <= due < plan.into_fault(1) else None:
            case "hot-key" if dice.random() < SURGE_SHARE:
                key, write = HOT_KEY, False
            case "absent-keys" if write or dice.random() < 0.05:
                key = plan.keys + dice.randrange(_NEW_KEYS)
            case "absent-keys" if dice.random() < SURGE_SHARE:
                key = plan.keys + _NEW_KEYS + dice.getrandbits(48)
            case "writes":
                write = write or dice.random() < SURGE_WRITES
        yield PlannedCall(due, key, write)
