"""Tells the linearizability check which of a fleet's answers count, and when a delete must hold."""

import math
from dataclasses import replace

from tiered._tools.drill.history import History
from tiered._tools.drill.judge.nodes import NodeConditions
from tiered._tools.drill.judge.promises import Bounds, Breach
from tiered._tools.drill.linearizability import Call, violations
from tiered._tools.drill.spans import Span


class StoredValues:
    """`queues`: the cache sends a delete again if it got no answer."""

    def __init__(
        self, history: History, nodes: dict[int, NodeConditions], bounds: Bounds, *, queues: bool
    ) -> None:
        self._nodes, self._bounds, self._queues = nodes, bounds, queues
        self._faults = [Span(cut.began, cut.ended) for cut in history.cuts]
        self._faults += [Span(*each) for each in history.slowdowns]
        calls = [self._judged(call) for call in history.stored]
        self.answered = sum(call.known for call in calls)
        calls += [*history.setbacks, *self._unwitnessed(history)]
        self.breaches = [
            Breach(12, call.began, call.node, call.key, what)
            for call, what in violations(calls, slack=bounds.redis_timeout)
        ]

    def _judged(self, call: Call) -> Call:
        node, window = self._nodes[call.node], self._bounds.coherence_window
        faults = [*self._faults, *node.cut_off]
        # False and None are also the answers of a call that could not reach Redis.
        doubtful = not call.answer and (
            call.ended - call.began >= self._bounds.redis_timeout
            or any(span.meets(call.began - window, call.ended) for span in faults)
        )
        known = call.known and not doubtful
        mended = max([call.ended, *(span.ended for span in faults)])
        settled = node.drained(mended) + window if known or self._queues else math.inf
        return replace(call, known=known, settled=settled)

    def _unwitnessed(self, history: History) -> list[Call]:
        """What `set` stored may go in a rollback of which no node knows the extent."""
        if not all(node.unwitnessed for node in self._nodes.values()):
            return []
        keys = {call.key for call in history.stored if call.kind == "set"}
        return [
            Call("loss", key, cut.began, cut.ended + self._bounds.recovery)
            for cut in history.cuts
            if cut.witnessed
            for key in keys
        ]
