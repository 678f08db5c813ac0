"""This node's part in a live drill: it goes without Redis for a while, and records what it sees."""

import logging
import math
from collections import Counter, deque

from tiered._base.budget import Budget
from tiered._config.units import duration_text
from tiered._core.node import Node
from tiered._fleet import messages
from tiered._fleet.listing import nonzero
from tiered._fleet.messages import Drill, Sample, Timeline

CAUSE = "a drill has cut this node off"
# How long a timeline waits in Redis for the command, and in the node for Redis.
KEPT = 600.0
_LEVELS = ("local_entries", "local_bytes")
_TIMINGS_A_SAMPLE = 20_000


class LiveDrill:
    """After the order has arrived, only the node's own clock times it."""

    def __init__(self, node: Node, order: Drill, name: str) -> None:
        self._node = node
        self.id = order.id
        self._after = order.after
        now = node.clock.now()
        self._issued = min(order.issued - node.clock.offset, now)
        self._cut_at = self._issued + order.before
        self._heal_at = self._cut_at + order.seconds
        self.isolated = False
        self.unposted = False
        self._timeline = Timeline(node.remote.node_id.hex(), name, [])
        self._sampled_at, self._counts = now, self._count()
        self._timings: deque[float] = deque(maxlen=_TIMINGS_A_SAMPLE)
        self._timed = 0
        node.spaces.stopwatch = self._time

    @property
    def over(self) -> bool:
        if not self._timeline.complete:
            return False
        return not self.unposted or self._node.clock.now() > self._sampled_at + KEPT

    def call_off(self) -> None:
        self._heal_at = min(self._heal_at, self._node.clock.now())

    def advance(self, *, last: bool = False) -> None:
        node, timeline = self._node, self._timeline
        if timeline.complete:
            return
        now = node.clock.now()
        last |= now >= self._heal_at + self._after
        cut = self._cut_at <= now < self._heal_at and not last
        turning = cut != self.isolated
        if last or turning or int(now - self._issued) > int(self._sampled_at - self._issued):
            self._sample(now)
        if turning:
            self.isolated = cut
            if cut:
                timeline.cut_at = now - self._issued
                length = duration_text(round(self._heal_at - now))
                node.alerts.emit("drill", logging.WARNING, f"a drill begins, to last {length}")
            else:
                timeline.healed_at, self.unposted = now - self._issued, True
                node.alerts.emit("drill_ended", logging.INFO, "the drill is over")
            node.isolate(CAUSE if cut else None)
        if last:
            timeline.complete = self.unposted = True
            node.spaces.stopwatch = None

    async def post(self, budget: Budget) -> None:
        name = messages.timeline_blob(self.id, self._timeline.node)
        await self._node.remote.store.put_blob(budget, name, messages.pack(self._timeline), KEPT)
        self.unposted = False

    def abandon(self) -> None:
        """In a forked child, which is another node and was not asked to take part."""
        self._node.spaces.stopwatch = None
        if self.isolated:
            self._node.isolate(None)

    def _time(self, seconds: float) -> None:
        self._timed += 1
        self._timings.append(seconds)

    def _count(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for space in self._node.spaces.all():
            counts.update(nonzero(space.stats()))
        for name in _LEVELS:
            del counts[name]
        return counts

    def _sample(self, now: float) -> None:
        timings = sorted(self._timings.popleft() for _ in range(len(self._timings)))
        timed, self._timed = self._timed, 0
        latency = None
        if timings:
            p50, p99 = (timings[math.ceil(share * len(timings)) - 1] for share in (0.5, 0.99))
            latency = (p50, p99, timings[-1])
        health, counts = self._node.report(), self._count()
        self._timeline.samples.append(
            Sample(
                at=now - self._issued,
                seconds=now - self._sampled_at,
                isolated=self.isolated,
                state=health.state,
                pending=health.pending,
                counts=dict(counts - self._counts),
                slow_reads=timed,
                latency=latency,
            )
        )
        self._sampled_at, self._counts = now, counts
