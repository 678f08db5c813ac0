"""Follows a DELETE through the database's ON DELETE actions, row by row, for the rules."""

from collections.abc import Callable, Sequence

from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.schema.reach import CASCADE
from tiered.contrib._sql.text.statement import COMPUTED, Verb, Write
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib._sql.writes.row_reader import MAX_ROWS, Found, RowReader
from tiered.contrib._sql.writes.rule_rows import RuleRows, Values
from tiered.contrib._sql.writes.table import rule_rows

# Locks some rows, and gives these columns of them.
Select = Callable[[Sequence[str], str], Found | None]


def follow_cascades(
    db: RawConnection, tracker: Tracker, plan: Plan, write: Write, select: Select
) -> tuple[int, dict[str, list[RuleRows]]] | None:
    """How many rows it is aimed at, and the rows that it will reach, if they can be told."""
    reached: dict[str, list[RuleRows]] = {}
    for name, cause in plan.writing.tables.items():
        if cause == CASCADE and name in tracker.tracked and tracker.tracked[name].rules:
            reached[name] = []
    schema, aimed_at = write.sql.rpartition(".")[0], -1
    doomed: list[tuple[str, Select]] = [(write.table, select)]
    seen: set[tuple[object, ...]] = set()
    for parent, select_parents in doomed:
        keys = [key for key in plan.facts(db, parent).referrers if key.on_delete]
        names = sorted({name for key in keys for name in key.referred})
        rows = select_parents(names, "UPDATE") if keys else []
        if rows is None or len(seen) > MAX_ROWS or not all(key.near for key in keys):
            return None
        aimed_at = len(rows) if aimed_at < 0 else aimed_at
        for key in keys:
            child, sql = key.child.lower(), f"{schema}.{db.quote(key.child)}".lstrip(".")
            found = {(child, *key.columns, *(row[parent, n] for n in key.referred)) for row in rows}
            values = [each[-len(key.columns) :] for each in found - seen]
            seen |= found
            wanted: list[Values] = [dict(zip(key.columns, each, strict=True)) for each in values]
            if not wanted:
                continue
            select_children = _selecting(RowReader(db, child, plan.facts(db, child), sql), wanted)
            if key.on_delete == "CASCADE":
                doomed.append((child, select_children))
            if child in reached:
                ruled = rule_rows(db, tracker, plan, Write(child, Verb.ANY, sql))
                nulled = (
                    None if key.on_delete == "CASCADE" else dict.fromkeys(key.columns, COMPUTED)
                )
                ruled.picking(None, select_children, nulled)
                reached[child].append(ruled)
    return aimed_at, reached


def _selecting(reader: RowReader, wanted: list[Values]) -> Select:
    return lambda names, lock: reader.find(names, wanted, lock)
