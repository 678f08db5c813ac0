"""Follows one INSERT, UPDATE or DELETE of the ORM: a `save`, a bulk call or a cascade's, alike."""

import functools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db.models import Q, QuerySet
from django.db.models.constants import OnConflict
from django.db.models.lookups import Exact, In
from django.db.models.sql import InsertQuery, Query, UpdateQuery

from tiered.contrib._sql.rows import MAX_ROWS, RowWrite, batches
from tiered.contrib._sql.rules import BoundRule, Row
from tiered.contrib._sql.unit import Unit


def shares_rows(one: Any, other: Any) -> bool:
    """Under multi-table inheritance, a row of a child is also one of each parent."""
    one, other = one._meta.concrete_model, other._meta.concrete_model
    return issubclass(one, other) or issubclass(other, one)


class Write:
    """Made just before the statement runs, for one tracked model."""

    def __init__(self, unit: Unit, model: Any, rules: Sequence[BoundRule], compiler: Any) -> None:
        self._query = query = compiler.query
        self._connection = compiler.connection
        self._model = model
        self._primary = [field.attname for field in model._meta.pk_fields]
        self._columns = [*{*self._primary, *(name for rule in rules for name in rule.columns)}]
        self._write = RowWrite(unit, rules, self._primary, self._find)
        self._rekeyed: Row = {}
        if isinstance(query, InsertQuery):
            return
        assigned = {}
        if isinstance(query, UpdateQuery):
            assigned = {field: _literal(value) for field, _, value in query.values}
            self._rekeyed = self._by_name({f: v for f, v in assigned.items() if f.primary_key})
            assigned |= {field: None for field in model._meta.concrete_fields if field.generated}
        named = self._named()
        self._write.before(
            named, partial(self._lock, named, bool(assigned)), self._by_name(assigned)
        )

    def after(self, result: Any, returning: Sequence[Any] | None) -> None:
        query = self._query
        if not isinstance(query, InsertQuery):
            count = result if isinstance(result, int) else getattr(result, "rowcount", None)
            # A statement on a parent's table also changes rows that have no such child.
            whole = issubclass(query.model._meta.concrete_model, self._model)
            self._write.after(count if whole else None, self._rekeyed)
        elif query.on_conflict == OnConflict.UPDATE:
            self._write.widen("an upsert does not tell which rows it replaces")
        else:
            rows = [
                {field: getattr(each, field.attname) for field in query.fields if field}
                for each in query.objs
            ]
            rows = [
                {field: value for field, value in row.items() if _literal(value) is value}
                for row in rows
            ]
            if returning and len(result) == len(rows):
                for row, values in zip(rows, result, strict=True):
                    row.update(zip(returning, values or (), strict=False))
            self._write.inserted([self._by_name(row) for row in rows])

    def _by_name(self, values: Row) -> dict[str, Any]:
        """A parent's primary key is its child's too."""
        named = {field.attname: value for field, value in values.items()}
        for field, value in values.items():
            if field.primary_key:
                meta = self._model._meta
                for each in (meta, *(parent._meta for parent in meta.all_parents)):
                    named[each.pk.attname] = value
        return named

    def _named(self) -> list[Row] | None:
        """The primary keys, if the condition is nothing but those."""
        where, pk = self._query.where, self._query.model._meta.pk
        if where.negated or len(where.children) != 1 or len(self._primary) != 1:
            return None
        lookup = where.children[0]
        if not (isinstance(lookup, Exact | In) and getattr(lookup.lhs, "target", None) is pk):
            return None
        if lookup.lhs.alias != self._query.base_table or not lookup.rhs_is_direct_value():
            return None
        values = list(lookup.rhs) if isinstance(lookup, In) else [lookup.rhs]
        if any(_literal(value) is None for value in values):
            return None
        return [self._by_name({pk: value}) for value in values]

    def _rows(self) -> Any:
        # Not a manager's, which may hide rows.
        return QuerySet(self._model, using=self._connection.alias).order_by()

    def _lock(self, named: list[Row] | None, updating: bool) -> list[Row] | None:
        features = self._connection.features
        if self._connection.vendor == "sqlite":
            # It has no row locks. Any write takes its one lock.
            table = self._connection.ops.quote_name(self._query.model._meta.db_table)
            with self._connection.cursor() as cursor:
                cursor.execute(f"DELETE FROM {table} WHERE 0")
        rows = self._rows().select_for_update(
            no_key=updating and features.has_select_for_no_key_update
        )
        if named is not None:
            return self._find([{name: row[name] for name in self._primary} for row in named], rows)
        query = self._query.chain(Query)
        query.clear_ordering(force=True)
        picked = QuerySet(query.model, query, self._connection.alias).values("pk")
        found = list(rows.filter(pk__in=picked).values(*self._columns)[: MAX_ROWS + 1])
        return found if len(found) <= MAX_ROWS else None

    def _find(self, keys: Sequence[Row], rows: Any = None) -> list[Row]:
        rows = self._rows() if rows is None else rows
        first, *others = self._primary
        found: list[Row] = []
        for some in batches(keys):
            if others:
                condition = functools.reduce(operator.or_, (Q(**key) for key in some))
            else:
                condition = Q(pk__in=[key[first] for key in some])
            found += rows.filter(condition).values(*self._columns)
        return found


def _literal(value: Any) -> Any:
    """None for what only the database can work out."""
    return None if hasattr(value, "resolve_expression") else value
