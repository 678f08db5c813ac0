"""Finds the deletions that a shard has lost, where nothing tells that it was set back.

A proxy hides its shards, and without INFO a shard's restart does not show. There, one node of the
fleet reads the entries of recent events again, at a few ages. If an old entry is back, it deletes
that and ends the copies that nodes may have taken.

A shard that dies loses its last moments, so the first look mostly finds it dead, and is repeated
until its successor answers.
"""

from collections import deque
from itertools import islice

from tiered._base.budget import Budget
from tiered._core.coherence.witness import Ending, endings_of
from tiered._core.hooks import Observer
from tiered._core.parts import Part, Services
from tiered._core.writing.writer import Writer
from tiered._store.events import Cause

AGES = (1, 3, 8, 20, 60)
_A_HEARTBEAT = 5000


class Recheck(Part, Observer):
    def __init__(self, node: Services, writer: Writer) -> None:
        super().__init__(node)
        self._writer = writer
        # For each recent second on the log server's clock: the node's position at that time.
        self._positions: deque[tuple[int, int]] = deque(maxlen=2 * AGES[-1])
        self._due: dict[bytes, Ending] = {}

    async def tend(self, budget: Budget) -> None:
        now, positions, log = int(self._clock.log_time()), self._positions, self._log
        if not self._remote.store.hides_shards:
            return
        while positions and positions[-1][0] > now:  # The clock was set back.
            positions.pop()
        if log.cursor.epoch and not (positions and positions[-1][0] == now):
            positions.append((now, log.cursor.position))
        # A node that has just started must not take a turn at rechecking events that it never
        # heard.
        second, turns = log.take_turns(
            [age for age in AGES if positions and positions[0][0] < now - age]
        )
        if turns and positions:
            spans = [(self._at(last - age), self._at(second - age)) for age, last in turns.items()]
            with self._lock:
                heard = log.witness.since(min(spans)[0])
            due = [h for h in heard if any(start < h[0].position <= end for start, end in spans)]
            self._due.update(endings_of(self._remote, due))
        if self._due and not self._health.down:
            await self._look(budget)

    def _at(self, second: int) -> int:
        earlier = (position for at, position in reversed(self._positions) if at <= second)
        return next(earlier, 0)

    async def _look(self, budget: Budget) -> None:
        due = dict(islice(self._due.items(), _A_HEARTBEAT))
        unreached = await self._log.witness.mend(budget, due, self._end_copies)
        for name in due:
            ending = self._due.pop(name)
            if name in unreached:  # At the end, so that a dead shard holds up no other.
                self._due[name] = ending

    def _end_copies(self, ending: Ending) -> None:
        self._writer.owe([ending.target], Cause.TOUCH)
