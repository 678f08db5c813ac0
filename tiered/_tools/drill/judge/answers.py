"""Compares every read with the database's history: was it current, stale but allowed, or wrong?

It shares no code with the cache. A read is wrong if it gives an old value after the same node's
`invalidate` returned, or over `coherence_window` after Redis had the invalidation; a value older
than its ttl, or if marked stale, than that and `stale_ttl`; "absent" for a row that exists, within
the same bounds; or a value that the database never held. A node that was cut off gets the window
again, and after a loss that it did not witness, `recovery` too, if it marks the value as stale.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from tiered._tools.drill.history import ABSENT, History, RecordedRead, RecordedWrite
from tiered._tools.drill.judge.nodes import NodeConditions
from tiered._tools.drill.judge.promises import SLACK, Bounds, Breach
from tiered._tools.drill.spans import grouped


class Answer(NamedTuple):
    read: RecordedRead
    outdated_for: float | None
    """How long before the read a newer row had been committed. None: it was current."""
    breach: Breach | None


class Answers:
    def __init__(self, history: History, nodes: dict[int, NodeConditions], bounds: Bounds) -> None:
        self._history, self._nodes, self._bounds = history, nodes, bounds
        self._rows = {(row.key, row.version): row for row in history.versions}
        by_version = sorted(history.writes, key=lambda write: write.version)
        self._writes = grouped(by_version, lambda write: write.key)
        self._inserted = {write.key for write in history.writes if write.version == 1}
        self._loads = grouped(history.loads, lambda load: (load.key, load.version))

    def __iter__(self) -> Iterator[Answer]:
        return (self._judge(read) for read in self._history.reads if not read.failure)

    def _judge(self, read: RecordedRead) -> Answer:
        missed = list(self._missed(read))
        found = self._never_true(read) or self._superseded(read, missed) or self._too_old(read)
        return Answer(
            read,
            read.began - missed[0].committed if missed else None,
            Breach(found[0], read.began, read.node, read.key, found[1]) if found else None,
        )

    def _missed(self, read: RecordedRead) -> Iterator[RecordedWrite]:
        """The newer rows that were committed before the read began."""
        writes = self._writes[read.key]
        first = bisect_right(writes, read.version, key=lambda write: write.version)
        for index in range(first, len(writes)):
            write = writes[index]
            if self._rows[write.key, write.version].began > read.began:
                return
            if write.committed <= read.began:
                yield write

    def _never_true(self, read: RecordedRead) -> tuple[int, str] | None:
        if read.version == ABSENT:
            if (read.key, 1) in self._rows and read.key not in self._inserted:
                return 7, f'"absent" from {read.source}, for a row that always existed'
            return None
        row = self._rows.get((read.key, read.version))
        if not row or row.digest != read.digest or row.began > read.ended:
            return 8, f"a value from {read.source} that the database never held"
        return None

    def _superseded(
        self, read: RecordedRead, missed: list[RecordedWrite]
    ) -> tuple[int, str] | None:
        got = f"version {read.version}" if read.version else '"absent"'
        got += f" from {read.source}{', marked stale,' if read.stale else ', as fresh,'}"
        node, window = self._nodes[read.node], self._bounds.coherence_window
        for write in missed:
            if write.node == read.node and write.invalidated <= read.began:
                promise, since, event = 1, write.invalidated, "its own invalidation"
            else:
                delivery = self._nodes[write.node].delivery(write)
                if read.began <= delivery + window or self._stands_in(read, write):
                    continue
                if read.began <= node.deadline(delivery, window) and self._is_candid(read):
                    continue
                promise, since, event = 2, delivery, "the delivery of the invalidation"
            late = f"{read.began - since:.3f} s after {event} of version {write.version}"
            return self._blame(read, write, promise), f"{got} {late}"
        return None

    def _is_candid(self, read: RecordedRead) -> bool:
        """A cut-off node must mark an old value as stale, unless it has only just loaded it."""
        node, window = self._nodes[read.node], self._bounds.coherence_window
        return read.stale or any(
            read.began - load.ended - node.stalled(load.ended, read.began) <= window + SLACK
            for load in reversed(self._loads[read.key, read.version])
            if load.node == read.node and load.began <= read.ended
        )

    def _stands_in(self, read: RecordedRead, write: RecordedWrite) -> bool:
        """The one exception: a stale value, in the recovery from a loss that had no witness."""
        window, recovery = self._bounds.coherence_window, self._bounds.recovery
        return read.stale and any(
            write.committed <= loss.ended + window
            and loss.began <= read.ended
            and read.began <= loss.ended + window + recovery
            and self._nodes[write.node].delivery(write) + window >= loss.began
            for loss in self._nodes[read.node].unwitnessed
        )

    def _blame(self, read: RecordedRead, write: RecordedWrite, otherwise: int) -> int:
        """The promise that best describes how an old value outlived its invalidation."""
        if read.source == "bloom":
            return 7
        loads = self._loads[read.key, read.version]
        if any(load.began < write.invalidated < load.ended for load in loads):
            return 3
        forgotten = any(
            write.committed < loss.ended and loss.began < read.began
            for loss in self._nodes[read.node].losses
        )
        return 6 if forgotten or (not write.delivered and otherwise == 2) else otherwise

    def _too_old(self, read: RecordedRead) -> tuple[int, str] | None:
        """A value lives for its ttl, and for `stale_ttl` more if it is marked stale."""
        if read.source in ("origin", "bloom"):
            return None
        grace = self._bounds.stale_ttl if read.stale else 0
        # Between a load and its fill may lie a wait for Redis, and any stall of the loader's node.
        overdue = math.inf
        for load in reversed(self._loads[read.key, read.version]):
            if load.began <= read.ended:
                late = read.began - load.ended - load.ttl - grace - self._bounds.redis_timeout
                if late <= SLACK:
                    return None
                overdue = min(
                    overdue, late - self._nodes[load.node].stalled(load.ended, read.began)
                )
                if overdue <= SLACK:
                    return None
        if overdue == math.inf:
            return 8, f"a value from {read.source} that no loader had returned"
        return 2, f"a value from {read.source} {overdue:.3f} s past its {'stale_' * read.stale}ttl"
