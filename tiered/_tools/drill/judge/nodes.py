"""When each node was cut off, stalled, or had delivered its invalidations."""

import math
from bisect import bisect_left
from itertools import groupby, pairwise

from tiered._tools.drill.history import Cut, History, RecordedWrite, Sample
from tiered._tools.drill.spans import Span, grouped, merged

_STALL = 0.1
"""Nodes sample their health far more often than this, unless the machine keeps them from it."""


class NodeConditions:
    """One node's circumstances. Where samples leave doubt, the doubt counts for the cache."""

    def __init__(self, samples: list[Sample], cuts: list[Cut]) -> None:
        self.samples = sorted(samples, key=lambda sample: sample.began)
        self.surely_out: list[Span] = []
        """From the first to the last sample of each outage."""
        maybe_out = []
        runs = [list(run) for _, run in groupby(self.samples, lambda each: each.state == "outage")]
        for index, run in enumerate(runs):
            if run[0].state == "outage":
                self.surely_out.append(Span(run[0].ended, run[-1].began))
                began = runs[index - 1][-1].began if index else -math.inf
                ended = runs[index + 1][0].ended if index + 1 < len(runs) else math.inf
                maybe_out.append(Span(began, ended))
        # A node's own word counts too: a starved Redis is as unreachable as one that we stopped.
        whole = [Span(cut.began, cut.ended) for cut in cuts if cut.keys is None]
        self.cut_off = merged([*maybe_out, *whole])
        self._shard_cuts = [cut for cut in cuts if cut.keys]
        self._drained = [sample for sample in self.samples if not sample.pending]
        self.stalls = [
            Span(one.began, other.began)
            for one, other in pairwise(self.samples)
            if other.began - one.began > _STALL
        ]
        self.losses: list[Span] = []
        self.unwitnessed: list[Span] = []
        """The losses of which the node cannot have known the extent."""
        for cut in cuts:
            if cut.forgets:
                loss = next(span for span in self.cut_off if span.meets(cut.began, cut.ended))
                self.losses.append(loss)
                if not cut.witnessed or loss.began < cut.began - _STALL or self.stalled(*loss):
                    self.unwitnessed.append(loss)

    def without_lease(self, key: int) -> list[Span]:
        """When Redis could not be asked for this key."""
        shards = (cut for cut in self._shard_cuts if key in (cut.keys or ()))
        return [*self.cut_off, *(Span(cut.began, cut.ended) for cut in shards)]

    def delivery(self, write: RecordedWrite) -> float:
        """By when Redis had this node's invalidation."""
        return write.invalidated if write.delivered else self.drained(write.invalidated)

    def drained(self, since: float) -> float:
        """By when it had delivered all that it had queued."""
        index = bisect_left(self._drained, since, key=lambda sample: sample.began)
        return self._drained[index].ended if index < len(self._drained) else math.inf

    def deadline(self, delivery: float, window: float) -> float:
        """The end of the first whole `window` after `delivery` in which the node reached Redis."""
        for span in self.cut_off:
            if span.meets(delivery, delivery + window):
                delivery = span.ended
        return delivery + window

    def stalled(self, began: float, ended: float) -> float:
        """For how much of this time the machine did not run the node."""
        return sum(stall.overlap(began, ended) for stall in self.stalls)


def nodes_of(history: History) -> dict[int, NodeConditions]:
    return {
        number: NodeConditions(samples, [cut for cut in history.cuts if number in cut.nodes])
        for number, samples in grouped(history.samples, lambda sample: sample.node).items()
    }
