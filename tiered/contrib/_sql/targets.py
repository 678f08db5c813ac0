"""What to invalidate for the rows of a table, once it is settled which they are."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tiered._store.events import Kind, Target
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import Table, TableRule
from tiered.contrib._sql.tags import MOST_TAGS, Change, row_tag

# A row's values by table and column.
Row = Mapping[tuple[str, str], Any]
# Gives a column's value as the ORM would. Raises if it cannot.
Convert = Callable[[Column, Any], Any]


def as_targets(tags: Iterable[str]) -> list[Target]:
    return [(Kind.TAG, "", tag) for tag in tags]


def of_any_rows(table: Table, cause: str) -> list[Target]:
    targets = as_targets(table.tags.wide)
    return targets + [target for each in table.rules for target in each.rule.widened(cause)]


def of_unknown_values(
    table: Table, bound: TableRule, cause: str, *, scanned: bool = False
) -> list[Target]:
    """For one rule, when the values that the rows had in its columns are not known."""
    return [*as_targets([table.tags.unruled]), *bound.rule.widened(cause, scanned=scanned)]


def of_rule(
    table: Table, bound: TableRule, rows: Sequence[Row], convert: Convert = Column.read
) -> list[Target]:
    if not (columns := bound.columns):
        return of_unknown_values(table, bound, "its tables have different primary keys")
    try:
        stored = [[row[column[:2]] for column in columns] for row in rows]
        values = [list(map(convert, columns, each)) for each in stored]
    except (TypeError, ValueError, LookupError):
        return of_unknown_values(table, bound, "a column of the rule is missing or unreadable")
    made = list(map(bound.rule.targets, values))
    targets = [target for each in made for target in each or ()]
    if None in made:
        targets += of_unknown_values(table, bound, "")
    return targets + as_targets(_spelled(table, columns, stored))


def _spelled(table: Table, columns: Sequence[Column], rows: list[list[Any]]) -> list[str]:
    """For the loads that picked their rows by these columns, however they spelled the values."""
    if not all(column.kind and column.table == table.name.lower() for column in columns):
        return []
    with contextlib.suppress(TypeError, ValueError):
        if len(tags := {row_tag(columns, row): 0 for row in rows if None not in row}) <= MOST_TAGS:
            return list(tags)
    return [table.tags.unruled]


def of_rows(table: Table, rows: Sequence[Row], convert: Convert = Column.read) -> list[Target]:
    """For rows that were reported to have changed, with no word of how."""
    try:
        keys = [[row[column[:2]] for column in table.primary] for row in rows]
    except LookupError:
        keys = None
    targets = as_targets([*table.tags.of_change(Change(keys, inserts=True)), table.tags.any_values])
    for bound in table.rules:
        targets += (
            of_rule(table, bound, rows, convert) if bound.rule.names else bound.rule.widened("")
        )
    return targets
