"""Follows one INSERT, UPDATE or DELETE of the ORM: a `save`, a bulk call or a cascade's, alike."""

import functools
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from django.db.models import Exists, Model, Q, QuerySet
from django.db.models.constants import OnConflict
from django.db.models.lookups import Exact, In
from django.db.models.sql import InsertQuery, Query, UpdateQuery

from tiered._base.batches import batches
from tiered.contrib._sql.rows import LIMITED, MAX_ROWS, ROWS_A_QUERY, UPSERT, RowWrite
from tiered.contrib._sql.rules import BoundRule, Row
from tiered.contrib._sql.unit import Unit


def shares_rows(one: Any, other: Any) -> bool:
    """Under multi-table inheritance, a row of a child is also one of each parent."""
    one, other = one._meta.concrete_model, other._meta.concrete_model
    return issubclass(one, other) or issubclass(other, one)


def reached_by_the_database(model: Any) -> Iterator[Any]:
    """The models whose rows a delete changes through `DB_CASCADE`, `DB_SET_NULL` and the like."""
    doomed = [model._meta.concrete_model]
    for each in doomed:
        for relation in each._meta.get_fields(include_hidden=True):
            if action := getattr(getattr(relation, "on_delete", None), "operation", None):
                yield relation.related_model
                if action == "CASCADE" and relation.related_model not in doomed:
                    doomed.append(relation.related_model)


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
            assigned = {field: _assigned(field, value) for field, _, value in query.values}
            self._rekeyed = {k: v for k, v in self._by_name(assigned).items() if k in self._primary}
            assigned |= {field: None for field in model._meta.concrete_fields if field.generated}
        named = self._named()
        if named is None and _is_limited(query.where):
            self._write.widen(LIMITED)
            return
        lock = partial(self._lock, named, bool(assigned))
        # A statement on a parent's table also changes rows that have no such child.
        whole = issubclass(query.model._meta.concrete_model, model)
        lock_all = None if whole else partial(self._lock, named, bool(assigned), children=False)
        self._write.before(named, lock, self._by_name(assigned), lock_all)

    def after(self, result: Any, returning: Sequence[Any] | None) -> None:
        query = self._query
        if not isinstance(query, InsertQuery):
            count = len(result) if isinstance(result, list) else getattr(result, "rowcount", result)
            self._write.after(count, self._rekeyed)
        elif query.on_conflict == OnConflict.UPDATE:
            self._write.widen(UPSERT)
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

    def _lock(
        self, named: list[Row] | None, updating: bool, *, children: bool = True
    ) -> list[Row] | None:
        features = self._connection.features
        if self._connection.vendor == "sqlite":
            # It has no row locks. Any write takes its one lock.
            table = self._connection.ops.quote_name(self._query.model._meta.db_table)
            with self._connection.cursor() as cursor:
                cursor.execute(f"DELETE FROM {table} WHERE 0")
        no_key = updating and features.has_select_for_no_key_update
        rows = self._rows().select_for_update(no_key=no_key)
        if named is not None:
            return self._find([{name: row[name] for name in self._primary} for row in named], rows)
        query = self._query.chain(Query)
        query.clear_ordering(force=True)
        query.select_for_update = False  # The caller's, which a write ignores.
        primary = [field.attname for field in query.model._meta.pk_fields]
        picked = QuerySet(query.model, query, self._connection.alias).values(*primary)
        grouped = query.distinct or query.group_by is not None or query.where.contains_over_clause
        if features.has_select_for_update_of and not grouped:
            # Only a lock beside the condition has it checked again after a wait for the row.
            if query.count_active_tables() <= 1:
                picked = picked.select_for_update(no_key=no_key)
            elif len(self._primary) == 1:  # Django cannot combine `of` with a composite key.
                picked = picked.select_for_update(of=("self",), no_key=no_key)
        wanted = rows.filter(pk__in=picked).values(*self._columns) if children else picked
        found = list(wanted[: MAX_ROWS + 1])
        return found if len(found) <= MAX_ROWS else None

    def _find(self, keys: Sequence[Row], rows: Any = None) -> list[Row]:
        rows = self._rows() if rows is None else rows
        first, *others = self._primary
        found: list[Row] = []
        for some in batches(keys, ROWS_A_QUERY):
            if others:
                condition = functools.reduce(operator.or_, (Q(**key) for key in some))
            else:
                condition = Q(pk__in=[key[first] for key in some])
            found += rows.filter(condition).values(*self._columns)
        return found


def _is_limited(node: Any) -> bool:
    """Whether the condition holds a sliced subquery."""
    if isinstance(node, Query):
        return bool(node.is_sliced) or _is_limited(node.where)
    if not hasattr(node, "get_source_expressions"):
        return False
    # `Exists` slices its own query, which changes no answer.
    parts = [node.query.where] if isinstance(node, Exists) else node.get_source_expressions()
    return any(map(_is_limited, parts))


def _assigned(field: Any, value: Any) -> Any:
    return value.prepare_database_save(field) if isinstance(value, Model) else _literal(value)


def _literal(value: Any) -> Any:
    """None for what only the database can work out."""
    return None if hasattr(value, "resolve_expression") else value
