"""Counts a second as stacked bars. The page stretches a box of `seconds` by `top` to fit."""

import math
from collections.abc import Mapping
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
    start = max(min([*history, end - _SHORTEST]), end - HISTORY)
    heights, areas = {at: 0.0 for at in history if at >= start}, []
    for tone, (label, names) in layers.items():
        for at in heights:
            heights[at] += sum(history[at].get(name, 0) for name in names)
        path = "".join(f"M{at - start} 0v{height:.2f}h1V0z" for at, height in heights.items())
        areas.append((tone, label, path))
    highest = max([2, *heights.values()])
    unit = 10.0 ** math.floor(math.log10(highest))
    top = next(unit * each for each in (1, 2, 3, 4, 6, 8, 10) if unit * each >= highest)
    gaps = "".join(f"M{at - start} 0v{top}h1V0z" for at in range(start, end) if at not in history)
    return Chart(top, end - start, [*areas, ("unknown", "no data", gaps)] if gaps else areas)
