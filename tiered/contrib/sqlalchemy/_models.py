"""Ties the rules of a model to the tables whose statements concern it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, ForeignKeyConstraint, FromClause, Table, inspect
from sqlalchemy.exc import NoReferenceError
from sqlalchemy.orm import Mapper, QueryableAttribute, RelationshipProperty

from tiered._base.errors import ConfigError
from tiered.contrib._sql.rules import BoundRule, Rule


class Model:
    """What `track` was given: a mapped class, a table, or a many-to-many relationship."""

    def __init__(self, given: Any) -> None:
        found = inspect(given, raiseerr=False)
        if isinstance(found, QueryableAttribute):
            relationship = found.property
            if isinstance(relationship, RelationshipProperty):
                relationship.parent.registry.configure()  # `secondary` may be a name as yet.
                found = relationship.secondary
        self.identity: Mapper[Any] | Table = found
        # For each name, the columns that hold its value: several, under joined inheritance.
        self.columns: dict[str, list[Any]] = {}
        if isinstance(found, Table):
            self.label = found.name
            self.columns = {column.key: [column] for column in found.columns}
        elif isinstance(found, Mapper):
            self.label = found.class_.__name__
            # Not `column_attrs`, which would need all related classes to be defined already.
            for name, column in found.columns.items():
                if isinstance(getattr(column, "table", None), Table):
                    self.columns[name] = list(found.get_property(name).columns)
        else:
            raise ConfigError(
                "expected a mapped class, a Table or a many-to-many relationship, "
                f"not {given if isinstance(given, QueryableAttribute | type) else type(given)}"
            )

    def bind(self, rule: Rule) -> Iterator[tuple[Table, FromClause, BoundRule]]:
        """Each table of the model, where its rows are read from, and the rule for those."""
        model = self.identity
        owners = [model] if isinstance(model, Table) else model.self_and_descendants
        for table, whole in {
            table: owner if isinstance(owner, Table) else owner.persist_selectable
            for owner in reversed(owners)
            for table in ([owner] if isinstance(owner, Table) else owner.tables)
        }.items():
            assert isinstance(table, Table)
            columns = [_nearest(self.columns[name], table) for name in rule.names]
            alone = all(column.table is table for column in columns)
            yield table, table if alone else whole, BoundRule(rule, columns)


def _nearest(columns: Sequence[Any], table: Table) -> Any:
    return next((column for column in columns if column.table is table), columns[0])


class Schema:
    """The rules by table, and the foreign keys through which the database reaches those tables."""

    def __init__(self) -> None:
        self.rules: dict[Table, dict[FromClause, list[BoundRule]]] = {}
        self._referrers: dict[Table, list[ForeignKeyConstraint]] | None = None

    def add(self, table: Table, source: FromClause, rule: BoundRule) -> None:
        self.rules.setdefault(table, {}).setdefault(source, []).append(rule)
        self._referrers = None

    def referrers(self, table: Table) -> list[ForeignKeyConstraint]:
        """The keys with ON DELETE or ON UPDATE actions that lead from it to a tracked table."""
        if self._referrers is None:
            found: dict[Table, list[ForeignKeyConstraint]] = {}
            reached = list(self.rules)
            for child in reached:
                for key in child.foreign_key_constraints:
                    if acts(key.ondelete) or acts(key.onupdate):
                        # This program may have no model for the table that it refers to.
                        with contextlib.suppress(NoReferenceError):
                            found.setdefault(key.referred_table, []).append(key)
                            if key.referred_table not in reached:
                                reached.append(key.referred_table)
            self._referrers = found
        return self._referrers.get(table, [])


def acts(action: str | None) -> bool:
    return action is not None and action.upper() not in ("RESTRICT", "NO ACTION")


def referred(key: ForeignKeyConstraint) -> dict[ColumnElement[Any], ColumnElement[Any]]:
    """Each column of the key, with the column that it refers to."""
    return {element.parent: element.column for element in key.elements}
