"""The tracked tables, by name: a statement counts whichever model it came from, if any."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tiered.contrib._sql.rules import Rule
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tags import TableTags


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
        self.learn(layout)

    @property
    def needs_rows(self) -> bool:
        """Whether a rule names columns, so that a write's rows have to be looked up."""
        return any(each.rule.names for each in self.rules)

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
