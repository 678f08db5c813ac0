"""Finds out which rows one statement changes, by asking the database.

An object in memory cannot tell: another transaction may have changed a key column since it was
read, and defaults and expressions are worked out by the server. So the old rows are read under
the lock that the write is about to take anyway, and the new ones after it.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from uuid import UUID

from tiered.contrib._sql.rules import BoundRule, Row
from tiered.contrib._sql.unit import Unit

# For a statement that picks its rows by a condition. Past this, clearing is cheaper.
MAX_ROWS = 10_000
ROWS_A_QUERY = 250
UPSERT = "an upsert does not tell which rows it replaces"
LIMITED = "a subquery with a LIMIT may pick other rows each time it runs"


class RowWrite:
    """One statement, as the rules of one model see it."""

    def __init__(
        self,
        unit: Unit,
        rules: Sequence[BoundRule],
        primary: Sequence[Hashable],
        find: Callable[[Sequence[Row]], list[Row]],
    ) -> None:
        """`find` gives the rows that have the given values."""
        self._unit = unit
        self._rules = rules
        self._primary = primary
        self._find = find
        self._needed = {column for rule in rules for column in rule.columns}
        self._old: list[Row] | None = None
        self._expected = math.inf
        self._moves = False
        unit.declare(target for rule in rules if not rule.columns for target in rule.targets({}))

    def before(
        self,
        named: Sequence[Row] | None,
        lock: Callable[[], list[Row] | None],
        assigned: Collection[Hashable] = (),
        lock_all: Callable[[], list[Row] | None] | None = None,
    ) -> None:
        """Ahead of an update or delete.

        `named`: the values that its rows must have, if its condition says no more than that.
        `lock` reads and locks its rows, and gives None if they are too many.
        `lock_all` is for a parent's table: it also gives the rows that are not of this model.
        """
        self._moves = not self._needed.isdisjoint(assigned)
        if not self._needed:
            return
        if named is not None and not self._moves and self._suffice(named):
            self._note(named)
            return
        by_key = named and all(column in named[0] for column in self._primary)
        aimed_at = (named if by_key else lock_all()) if lock_all else ()
        if aimed_at is None or (rows := lock()) is None:
            self.widen(f"one statement changes over {MAX_ROWS:,} rows")
        else:
            self._old, self._expected = rows, len(aimed_at or rows)
            self._note(rows)

    def after(self, count: int | None, rekeyed: Row | None = None) -> None:
        """After it. `rekeyed`: what it assigned to the primary key, with None for unknown."""
        if (old := self._old) is None:
            return
        if count is not None and count > self._expected:
            self.widen("another transaction added a row to those that one statement changes")
        elif self._moves and old:
            if rekeyed and any(value is None for value in rekeyed.values()):
                self.widen("its new primary keys are not known")
            else:
                keys = [{column: row[column] for column in self._primary} for row in old]
                self.inserted([{**key, **(rekeyed or {})} for key in keys])

    def inserted(self, rows: Sequence[Row]) -> None:
        """After an insert, with what is known of each new row."""
        if not self._needed:
            return
        primary = self._primary
        if self._suffice(rows):
            self._note(rows)
        elif primary and all(row.get(column) is not None for row in rows for column in primary):
            found = self._find([{column: row[column] for column in primary} for row in rows])
            self._note(found)
        else:
            for rule in self._rules:
                if all(column in row for row in rows for column in rule.columns):
                    self._unit.declare(target for row in rows for target in rule.targets(row))
                else:
                    self._unit.declare(rule.rule.widened("its new rows are not known"))

    def widen(self, cause: str) -> None:
        self._old = None
        self._unit.declare(target for rule in self._rules for target in rule.rule.widened(cause))

    def _suffice(self, rows: Sequence[Row]) -> bool:
        # The database may spell anything else in its own way: by collation, padding or rounding.
        return all(type(row.get(column)) in (int, UUID) for row in rows for column in self._needed)

    def _note(self, rows: Sequence[Row]) -> None:
        rules = [rule for rule in self._rules if rule.columns]
        self._unit.declare(target for rule in rules for row in rows for target in rule.targets(row))
