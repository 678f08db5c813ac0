"""The tags that a node has lately seen invalidated.

A table's rows are read ahead of a statement whose own rows cannot be told, to learn the tags that
it may take away. Nothing locks them, so this can happen:

    A: reads the table, where no row is on shelf 9
    B: moves a row to shelf 9, commits, and invalidates that tag. Someone caches the shelf's list
    A: deletes the row, and commits

So A invalidates again all that was invalidated between its snapshot and its commit. If B's
invalidation comes later than that, it ends the list by itself.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import repeat

from tiered._store.events import Kind, Target
from tiered.contrib._sql.core import Node, Worker

_REMEMBERED = 10_000
# No tag has this text, so only what ends every tag ends it.
_UNUSED = "%"


class RecentTags(Worker):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._heard: deque[tuple[int, str]] = deque(maxlen=_REMEMBERED)
        # It has missed nothing from this tick on.
        self.whole_from: float = node.tick

    def heard(self, tags: Sequence[str]) -> None:
        self._heard.extend(zip(repeat(self._node.tick), tags))

    def stop(self) -> None:
        self.whole_from = math.inf

    def since(self, tick: int) -> list[Target] | None:
        """None if they may be any."""
        node, heard = self._node, self._heard.copy()
        forgotten = len(heard) == _REMEMBERED and heard[0][0] >= tick
        lost = tick < self.whole_from or node.lost_since(tick)
        if forgotten or lost or node.tags_changed([_UNUSED], tick):
            return None
        # The node's own come back from the log, which makes them no newer.
        names = {name for at, name in heard if at >= tick}
        return [(Kind.TAG, "", name) for name in names if node.tags_changed([name], tick)]
