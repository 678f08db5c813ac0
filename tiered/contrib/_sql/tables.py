"""The tracked tables, by name: a statement counts whichever model it came from, if any."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tiered._integration import Target
from tiered.contrib._sql.rules import Rule
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tags import MOST_TAGS, Change, TableTags, as_targets, row_tag

# A row's values by table and column.
Row = Mapping[tuple[str, str], Any]
# Gives a column's value as the ORM would. Raises if it cannot.
Convert = Callable[[Column, Any], Any]


class Layout(NamedTuple):
    """One table, as a model declares it."""

    name: str
    schema: str | None
    primary: Sequence[Column]
    columns: Sequence[Column]


class Model(NamedTuple):
    """A model of either ORM. Under inheritance its rows lie in several tables."""

    label: str
    # Its own comes first.
    layouts: Sequence[Layout]
    # By the names that users give them: the columns that hold each value.
    columns: Mapping[str, Sequence[Column]]

    def name_of(self, column: Column) -> list[str]:
        return [name for name, some in self.columns.items() if column[:2] in [c[:2] for c in some]]


class TableRule(NamedTuple):
    """A rule, and the columns that give its values for a row of one table."""

    rule: Rule
    # Some may be in a parent's or a child's table, under the same primary key. None: under another.
    columns: Sequence[Column] | None


class Table:
    def __init__(self, layout: Layout) -> None:
        # As the first of its models spells it.
        self.name = layout.name
        self.schemas: list[str | None] = []
        self.primary = layout.primary
        self.key = [column.name for column in layout.primary]
        self.columns: dict[str, Column] = {}
        self.tags = TableTags(layout.name.lower(), self.primary, self.columns)
        self.rules: list[TableRule] = []
        # It was tracked by itself, and not only for a rule.
        self.is_followed = False
        # A rule names columns, so a write's rows have to be looked up.
        self.needs_rows = False
        # The targets of the rules that name none.
        self.of_any_write: list[Target] = []

    def learn(self, layout: Layout) -> None:
        self.schemas += [] if layout.schema in self.schemas else [layout.schema]
        for column in layout.columns:
            self.columns.setdefault(column.name, column)

    def add_rule(self, rule: Rule, model: Model) -> None:
        name, keys = self.name.lower(), {each.name.lower(): each.primary for each in model.layouts}
        columns = [
            next(
                (each for each in model.columns[given] if each.table == name),
                model.columns[given][0],
            )
            for given in rule.names
        ]
        own = [*map(model.name_of, keys[name])]
        joins = all([*map(model.name_of, keys.get(each.table, ()))] == own for each in columns)
        if all(each.rule is not rule for each in self.rules):
            self.rules = [*self.rules, TableRule(rule, columns if joins else None)]
            self.needs_rows |= bool(rule.names)
            self.of_any_write = self.of_any_write + ([] if rule.names else rule.widened(""))

    def of_any_rows(self, cause: str = "") -> list[Target]:
        targets = as_targets(self.tags.wide)
        return targets + [target for each in self.rules for target in each.rule.widened(cause)]

    def of_rows(self, rows: Sequence[Row], convert: Convert = Column.read) -> list[Target]:
        """The targets for rows that a trigger or `announce` reports, with no word of how."""
        try:
            keys = [[row[column[:2]] for column in self.primary] for row in rows]
        except LookupError:
            keys = None
        tags = [*Change(self.tags, inserts=True).tags(keys, {}), self.tags.any_values]
        ruled = [self.of_rule(each, rows, convert) for each in self.rules if each.rule.names]
        return as_targets(tags) + self.of_any_write + [each for some in ruled for each in some]

    def of_unknown_values(
        self, bound: TableRule, cause: str, *, scanned: bool = False
    ) -> list[Target]:
        """One rule's targets, when the rows' values in its columns are not known."""
        return as_targets([self.tags.unruled]) + bound.rule.widened(cause, scanned=scanned)

    def of_rule(self, bound: TableRule, rows: Sequence[Row], convert: Convert) -> list[Target]:
        if not (columns := bound.columns):
            return self.of_unknown_values(bound, "its tables have different primary keys")
        try:
            stored = [[row[column[:2]] for column in columns] for row in rows]
            values = [list(map(convert, columns, each)) for each in stored]
        except (TypeError, ValueError, LookupError):
            return self.of_unknown_values(bound, "a column of the rule is missing or unreadable")
        made = list(map(bound.rule.targets, values))
        targets = [target for each in made for target in each or ()]
        targets += self.of_unknown_values(bound, "") if None in made else []
        return targets + as_targets(self._spelled(columns, stored))

    def _spelled(self, columns: Sequence[Column], rows: list[list[Any]]) -> list[str]:
        """The tags of the loads that picked their rows by these columns, in any spelling."""
        if not all(column.kind and column.table == self.name.lower() for column in columns):
            return []
        with contextlib.suppress(TypeError, ValueError):
            tags = list({row_tag(columns, row): None for row in rows if None not in row})
            if len(tags) <= MOST_TAGS:
                return tags
        return [self.tags.unruled]
