"""This node's part in a live drill: it goes without Redis for a while, and times its reads.

It goes on posting its reports, from which the command works out the drill's figures.
"""

import logging
import math
from collections import deque

from tiered._config.units import duration_text
from tiered._core.node import Node
from tiered._fleet.messages import Drill

_MOST_TIMINGS = 20_000


class LiveDrill:
    """Once the order has arrived, only the node's own clock times it."""

    def __init__(self, node: Node, order: Drill) -> None:
        self._node, self.id, self._after = node, order.id, order.after
        self._cut_at = min(order.issued - node.clock.offset, node.clock.now()) + order.before
        self._heal_at = self._cut_at + order.seconds
        self.isolated = False
        self._timings: deque[float] = deque(maxlen=_MOST_TIMINGS)
        node.spaces.stopwatch = self._timings.append

    @property
    def over(self) -> bool:
        return self._node.clock.now() >= self._heal_at + self._after

    def call_off(self) -> None:
        self._heal_at = min(self._heal_at, self._node.clock.now())

    def advance(self) -> bool:
        """Cut the node off, or let it back, if that is due. Returns whether it was."""
        node, now = self._node, self._node.clock.now()
        if self.isolated == (self._cut_at <= now < self._heal_at):
            return False
        self.isolated = not self.isolated
        if self.isolated:
            length = duration_text(round(self._heal_at - now))
            node.alerts.emit("drill", logging.WARNING, f"a drill begins, to last {length}")
        else:
            node.alerts.emit("drill_ended", logging.INFO, "the drill is over")
        node.isolate("a drill has cut this node off" if self.isolated else None)
        return True

    def abandon(self) -> None:
        self._node.spaces.stopwatch = None
        if self.isolated:
            self._node.isolate(None)

    def take_latency(self) -> tuple[float, float] | None:
        """The p99 and the longest of the reads since the last call, without plain local hits."""
        timings = sorted(self._timings.popleft() for _ in range(len(self._timings)))
        return (timings[math.ceil(0.99 * len(timings)) - 1], timings[-1]) if timings else None
