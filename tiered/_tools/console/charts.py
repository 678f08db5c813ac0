"""Counts a second as stacked areas, in a box of 100 by 100 that the page stretches."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from tiered._fleet import reporter
from tiered._tools.operator.traffic import HISTORY, report_delay

_SHORTEST = 20

# By the class that colours it: a label, and the counts that it adds up.
Layers = dict[str, tuple[str, tuple[str, ...]]]

READS: Layers = {
    "local": ("local tier", ("local_hits",)),
    "redis": ("Redis", ("redis_hits",)),
    "stale": ("stale", ("stale_served",)),
    "bloom": ("Bloom filter", ("bloom_rejections",)),
    "origin": ("missed", ("misses", "shared")),
}
LOADS: Layers = {"origin": ("loads", ("loads",))}
STALE: Layers = {"stale": READS["stale"]}


class Chart(NamedTuple):
    top: float
    seconds: int
    # Each area's class, label and path. The times with no data are an area too.
    areas: list[tuple[str, str, str]]


def draw(history: Mapping[int, Mapping[str, float]], layers: Layers, now: float) -> Chart:
    # The last few seconds are no gap: their reports are still to come.
    end = max(max(history, default=0) + 1, int(now - reporter.IDLE_INTERVAL - report_delay()))
    seconds = min(max(end - min(history, default=end), _SHORTEST), HISTORY)
    counted = [name for _, names in layers.values() for name in names]

    def height(at: int, names: list[str]) -> float:
        return sum(history[at].get(name, 0) for name in names)

    def x(at: int) -> str:
        return f"{100 - (end - at) / seconds * 100:.2f}"

    top = _round_up(max((height(at, counted) for at in history), default=0))
    runs = [list(run) for _, run in groupby(range(end - seconds, end), history.__contains__)]
    areas = []
    for tone, (label, names) in layers.items():
        below = counted[: counted.index(names[-1]) + 1]
        path = "".join(
            f"M{x(run[0])} 100"
            + "".join(f"V{100 - height(at, below) / top * 100:.1f}H{x(at + 1)}" for at in run)
            + "V100Z"
            for run in runs
            if run[0] in history
        )
        areas.append((tone, label, path))
    gaps = "".join(
        f"M{x(r[0])} 0H{x(r[-1] + 1)}V100H{x(r[0])}Z" for r in runs if r[0] not in history
    )
    return Chart(top, seconds, [*areas, ("unknown", "no data", gaps)] if gaps else areas)


def _round_up(highest: float) -> float:
    unit = 10.0 ** math.floor(math.log10(max(highest, 2)))
    return next(unit * each for each in (1, 2, 3, 4, 6, 8, 10) if unit * each >= max(highest, 2))
