"""Turns the reports that the drilled nodes posted, one a second, into the drill's figures."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tiered._fleet.messages import Drill, Report
from tiered._tools.drill.report.model import SLICES, Phase, Point, Side
from tiered._tools.operator.traffic import growth, spread

_SOURCES = {
    "local_hits": "local",
    "stale_served": "stale",
    "redis_hits": "redis",
    "bloom_rejections": "bloom",
    "shared": "origin",
    "misses": "origin",
}
_ERRORS = {"load_errors": "a failed load", "overloaded": "Overloaded or the fallback"}


class _Step(NamedTuple):
    """From one report of a node to its next. Times are seconds since the drill was ordered."""

    phase: str
    began: float
    ended: float
    counts: dict[str, float]
    latency: tuple[float, float] | None
    recovered: bool


class Record:
    """What one node has reported during a drill."""

    def __init__(self, order: Drill, first: Report) -> None:
        self._order, self.last, self.was_cut_off = order, first, False
        self.steps: list[_Step] = []

    def add(self, new: Report) -> None:
        if new.time <= self.last.time:
            return
        order, old, self.last = self._order, self.last, new
        phase = "cut off" if old.drill == order.id else "after" if self.was_cut_off else "before"
        self.was_cut_off |= new.drill == order.id
        if old.time >= order.issued or phase != "before":
            well = phase != "before" and new.state != "outage" and not new.pending
            span = max(old.time - order.issued, 0), new.time - order.issued
            self.steps.append(_Step(phase, *span, growth(old, new)[None], new.latency, well))


def side(records: Sequence[Record], order: Drill, healed: float) -> Side:
    """Of the nodes that were cut off. `healed` is when the cut ended."""
    steps = [step for record in records for step in record.steps]
    phases = {
        name: [s for s in steps if s.phase == name] for name in ("before", "cut off", "after")
    }
    began = min((step.began for step in phases["cut off"]), default=order.before)
    ended = max((step.ended for step in phases["cut off"]), default=healed)
    end = max([ended, *(step.ended for step in steps)])
    edges = pairwise([0, began, ended, end])
    recovered = max(next((s.ended for s in r.steps if s.recovered), math.inf) for r in records)
    return Side(
        total=_phase("total", steps, 0, end),
        phases=[_phase(*each, *edge) for each, edge in zip(phases.items(), edges, strict=True)],
        recovery=None if recovered == math.inf else max(recovered - healed, 0),
        errors={text: n for name, text in _ERRORS.items() if (n := _sum(steps, name))},
        timeline=list(_timeline(steps, end)),
    )


def _phase(name: str, steps: Sequence[_Step], began: float, ended: float) -> Phase:
    # By tenths of a second. Whole seconds would halve a burst that lies across two of them.
    loads: dict[int, float] = defaultdict(float)
    for step in steps:
        for tenth, part in spread(step.began * 10, step.ended * 10):
            loads[tenth] += step.counts.get("loads", 0) * part
    seconds = (sum(loads.get(first + n, 0) for n in range(10)) for first in loads)
    latencies = [step.latency for step in steps if step.latency]
    return Phase(
        name=name,
        began=began,
        ended=ended,
        reads=_sum(steps, *_SOURCES),
        errors=_sum(steps, *_ERRORS),
        loads_per_second=_sum(steps, "loads") / (ended - began) if ended > began else 0,
        peak_loads_per_second=round(max(seconds, default=0)),
        stale_reads=_sum(steps, "stale_served"),
        p99=max((p99 for p99, _ in latencies), default=None),
        max_latency=max((longest for _, longest in latencies), default=None),
    )


def _timeline(steps: Sequence[_Step], end: float) -> Iterator[Point]:
    slices = min(max(int(end), 1), SLICES)
    width = end / slices
    counts: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    p99s: dict[int, float] = {}
    for step in steps:
        for index, part in spread(step.began / width, step.ended / width):
            for name, number in step.counts.items():
                source = "error" if name in _ERRORS else _SOURCES.get(name, name)
                counts[index][source] += number * part
            if step.latency:
                p99s[index] = max(p99s.get(index, 0), step.latency[0])
    for index in range(slices):
        loads = counts[index].pop("loads", 0)
        sources = Counter({source: round(count) for source, count in counts[index].items()})
        sources["origin"] -= sources["error"]  # A read that fails counts as a miss too.
        yield Point((index + 0.5) * width, loads / width, p99s.get(index), dict(+sources))


def _sum(steps: Sequence[_Step], *names: str) -> int:
    return int(sum(step.counts.get(name, 0) for step in steps for name in names))
