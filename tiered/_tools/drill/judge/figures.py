"""Turns a history into the figures of the report."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from tiered._tools.drill.history import History, RecordedRead
from tiered._tools.drill.judge.answers import Answer, Answers
from tiered._tools.drill.judge.conduct import Conduct
from tiered._tools.drill.judge.nodes import nodes_of
from tiered._tools.drill.judge.promises import PROMISES, Bounds, Breach
from tiered._tools.drill.judge.stored import StoredValues
from tiered._tools.drill.report.model import SLICES, BrokenPromise, Phase, Point, Side
from tiered._tools.drill.spans import Span, grouped, merged

_EXAMPLES = 3
_CALM = 0.5
"""A fleet has recovered once nothing has been amiss for this long."""
_PROBE = 0.5
"""The longest pause between a node's tries to reach Redis."""


class Figures:
    """`promised`: the cache claims all the promises. If not, only its answers are judged."""

    def __init__(self, history: History, bounds: Bounds, *, promised: bool) -> None:
        self._history, self._start = history, history.start
        self._nodes = nodes_of(history)
        self._answers = list(Answers(history, self._nodes, bounds))
        self._breaches = [answer.breach for answer in self._answers if answer.breach]
        self.stored = StoredValues(history, self._nodes, bounds, queues=promised)
        self._breaches += self.stored.breaches
        if promised:
            self._breaches += Conduct(history, self._nodes, bounds)
        self._loads = sorted(load.began for load in history.loads if load.began >= self._start)
        self._failures = [(read.due, read.failure) for read in history.reads if read.failure]
        self._failures += [
            (each.committed, each.failure) for each in history.writes if each.failure
        ]

    def side(self, duration: float, fault: str, window: Span, mended: float) -> Side:
        end = self._start + duration
        edges = [self._start, min(window.began, end), min(window.ended, end), end]
        return Side(
            total=self._phase("total", self._start, end, last=True),
            phases=[
                self._phase(name, edges[index], edges[index + 1], last=index == 2)
                for index, name in enumerate(["before", fault, "after"])
            ],
            recovery=self._recovery(mended),
            errors=dict(Counter(failure.name for _, failure in self._failures)),
            broken_promises=self._broken(),
            timeline=self._timeline(duration),
        )

    def _phase(self, name: str, began: float, ended: float, *, last: bool) -> Phase:
        until = math.inf if last else ended  # The last phase answers for what is left running.
        reads = [read for read in self._history.reads if began <= read.due < until]
        answers = [answer for answer in self._answers if began <= answer.read.due < until]
        allowed = [answer for answer in answers if not answer.breach]
        ages = [answer.outdated_for for answer in allowed if answer.outdated_for is not None]
        loads = self._loads[bisect_left(self._loads, began) : bisect_left(self._loads, until)]
        latencies = _latencies(reads)
        return Phase(
            name=name,
            began=began - self._start,
            ended=ended - self._start,
            reads=len(reads),
            errors=sum(began <= at < until for at, _ in self._failures),
            loads_per_second=bisect_left(loads, ended) / (ended - began) if ended > began else 0,
            peak_loads_per_second=max(
                (bisect_left(loads, at + 1) - index for index, at in enumerate(loads)), default=0
            ),
            stale_reads=sum(map(_is_stale, allowed)),
            outdated_reads=len(ages),
            max_stale_age=max(ages, default=0),
            wrong_reads=len(answers) - len(allowed),
            p50=_percentile(latencies, 0.5),
            p99=_percentile(latencies, 0.99),
            max_latency=_percentile(latencies, 1),
        )

    def _timeline(self, duration: float) -> list[Point]:
        slices = min(SLICES, math.ceil(duration * 4))
        width = duration / slices
        reads = grouped(self._history.reads, lambda read: int((read.due - self._start) / width))
        loads = Counter(int((began - self._start) / width) for began in self._loads)
        return [
            Point(
                at=(index + 0.5) * width,
                loads_per_second=loads[index] / width,
                p99=_percentile(_latencies(reads[index]), 0.99),
                sources=dict(Counter(map(_source, reads[index]))),
            )
            for index in range(slices)
        ]

    def _recovery(self, mended: float) -> float | None:
        """Seconds from `mended` until errors, wrong reads, outages and queued writes have ended."""
        troubles = [Span(read.due, read.ended) for read in self._history.reads if read.failure]
        troubles += [
            Span(each.read.began, each.read.ended) for each in self._answers if each.breach
        ]
        troubles += [span for node in self._nodes.values() for span in node.cut_off]
        troubles += [
            Span(write.committed, self._nodes[write.node].delivery(write))
            for write in self._history.writes
            if not write.delivered
        ]
        calm_from = mended
        for span in merged(troubles):
            if span.began < calm_from + _CALM:
                calm_from = max(calm_from, span.ended)
        last_seen = max(node.samples[-1].ended for node in self._nodes.values())
        went_on = any(
            each.breach and each.read.ended == calm_from > last_seen - _CALM
            for each in self._answers
        )
        return None if calm_from == math.inf or went_on else calm_from - mended

    def _broken(self) -> list[BrokenPromise]:
        in_order = sorted(self._breaches, key=lambda breach: breach.at)
        return [
            BrokenPromise(number, PROMISES[number], len(all_), [*map(self._tell, all_[:_EXAMPLES])])
            for number, all_ in sorted(grouped(in_order, lambda breach: breach.promise).items())
        ]

    def _tell(self, breach: Breach) -> str:
        key = "" if breach.key is None else f", key {breach.key}"
        return f"at {breach.at - self._start:.3f} s, node {breach.node}{key}: {breach.what}"


def excused_loads(history: History, bounds: Bounds, expiry: float = 0) -> int:
    """Those before a node's next try finds Redis back, and those that second deletes ask for.

    So are those before `expiry`, the second at which the drill has entries end. Their ttl spans
    the warm-up, so jitter and a slower baseline both make tiered's end sooner.
    """
    excused = sum(
        0 <= load.began - history.start < expiry
        or any(
            load.node in cut.nodes and cut.ended <= load.began <= cut.ended + _PROBE
            for cut in history.cuts
        )
        for load in history.loads
    )
    return excused + (len(history.writes) if bounds.invalidate_again_after else 0)


def _is_stale(answer: Answer) -> bool:
    return answer.read.stale or answer.outdated_for is not None


def _source(read: RecordedRead) -> str:
    return "error" if read.failure else "stale" if read.stale else read.source


def _latencies(reads: Sequence[RecordedRead]) -> list[float]:
    return sorted(read.ended - read.due for read in reads)


def _percentile(ordered: Sequence[float], share: float) -> float | None:
    return ordered[math.ceil(len(ordered) * share) - 1] if ordered else None
