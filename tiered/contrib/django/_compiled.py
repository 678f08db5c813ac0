"""Remembers the SQL of a queryset, since Django takes longer to compile one than a hit takes.

A queryset's *shape* is all of its `Query` but the values that its filters compare with. SQL is
remembered only if Django's own classes made all of it, and only those that consult nothing but the
query. A custom lookup or field may look at the current tenant, and a transform at the time zone.
"""

import functools
from collections.abc import Iterable
from types import NoneType
from typing import Any, NamedTuple

from django.core.signals import setting_changed
from django.db import models
from django.db.models import expressions, lookups
from django.db.models.base import ModelBase
from django.db.models.fields import related_lookups
from django.db.models.sql import Query
from django.db.models.sql.datastructures import BaseTable, Join
from django.db.models.sql.where import WhereNode

from tiered.contrib._sql.results import spelled

# Roughly, in bytes: all that is remembered, one shape, and one set of values beside their text.
_ROOM, _A_SHAPE, _A_STATEMENT = 16 << 20, 10_000, 500
_SCALARS = frozenset({str, int, bool, NoneType})
_LOOKUPS = frozenset(
    each
    for module in (lookups, related_lookups)
    for each in vars(module).values()
    if isinstance(each, type) and issubclass(each, lookups.Lookup)
)
_EXPRESSIONS = frozenset(
    {expressions.Star, expressions.F, expressions.OrderBy}
    | {models.Count, models.Sum, models.Avg, models.Min, models.Max}
)
_OTHER_NODES = (WhereNode, BaseTable, expressions.Ref, expressions.Value)
# An expression's attributes that follow from its others.
_DERIVED = {"_constructor_args", "identity", "convert_value", "_output_field_or_none"}
# The methods by which a field has a say in the SQL or its parameters.
_FIELD_HOOKS = ("get_col", "select_format", "get_db_prep_value", "get_extra_restriction")
# What compiling leaves on the compiler, for reading the rows.
_OUTPUTS = ("select", "klass_info", "annotation_col_map", "col_count", "has_extra_select")


class Statement(NamedTuple):
    sql: str
    parameters: tuple[Any, ...]
    # See `spelled`.
    spelling: str | None


class _Shape(NamedTuple):
    outputs: dict[str, Any]
    # The query after compiling, which adds joins to it.
    query: Any
    # By the spelling of the filters' values.
    statements: dict[str, Statement]


class _Memory:
    def __init__(self) -> None:
        self.clear()

    def clear(self, **_: object) -> None:
        self.shapes: dict[Any, _Shape] = {}
        self.size = 0


_MEMORY = _Memory()
setting_changed.connect(_MEMORY.clear)


def compiled(compiler: Any) -> Statement:
    """Does what `compiler.as_sql()` does."""
    query, values = compiler.query, list[Any]()
    try:
        # All of its attributes, so that one which a later Django adds counts too.
        key = type(compiler), compiler.using, compiler.elide_empty, _shape(vars(query), values)
        shape, spelling = _MEMORY.shapes.get(key), spelled(values)
    except TypeError:
        return _compile(compiler)
    # Compiling a locking read checks that there is a transaction.
    if spelling is None or type(query) is not Query or query.select_for_update:
        return _compile(compiler)
    if shape and (statement := shape.statements.get(spelling)):
        vars(compiler).update(shape.outputs)
        if len(query.alias_map) != len(shape.query.alias_map):
            _copy_joins(shape.query, query)
        return statement

    nodes, compile_node = [], compiler.compile
    compiler.compile = lambda node: nodes.append(node) or compile_node(node)  # type: ignore[func-returns-value]
    try:
        statement = _compile(compiler)
    finally:
        del compiler.compile
    if _is_djangos(type(compiler).as_sql) and all(map(_is_steady, nodes)):
        if _MEMORY.size > _ROOM:
            _MEMORY.clear()
        if shape is None:
            outputs = {name: getattr(compiler, name) for name in _OUTPUTS}
            shape = _MEMORY.shapes[key] = _Shape(outputs, query.clone(), {})
            _MEMORY.size += _A_SHAPE
        shape.statements[spelling] = statement
        _MEMORY.size += _A_STATEMENT + len(statement.sql) + 3 * len(spelling)
    return statement


def _compile(compiler: Any) -> Statement:
    sql, parameters = compiler.as_sql()
    return Statement(sql, parameters, spelled(parameters))


def _copy_joins(source: Any, query: Any) -> None:
    query.alias_map, query.alias_refcount = source.alias_map.copy(), source.alias_refcount.copy()
    query.table_map = {table: aliases.copy() for table, aliases in source.table_map.items()}


def _shapes(parts: Iterable[Any], values: list[Any]) -> list[Any]:
    return [p if type(p) in _SCALARS else _shape(p, values) if p else type(p) for p in parts]


def _shape(part: Any, values: list[Any]) -> Any:
    """Adds the filters' values to `values`. Raises TypeError for a part that it does not know."""
    kind = type(part)
    if kind is dict:
        return kind, *part, *_shapes(part.values(), values)
    if kind is tuple or kind is list:
        return kind, *_shapes(part, values)
    if kind is BaseTable:
        return part.table_name, part.table_alias
    if kind is WhereNode:
        return kind, part.connector, part.negated, *_shapes(part.children, values)
    if kind in _LOOKUPS:
        values.append(list(part.rhs) if type(part.rhs) in (tuple, set) else part.rhs)
        return kind, _shape(part.lhs, values)
    if kind is expressions.Col:
        return part.alias, id(part.target), _shape(part.output_field, values)
    if isinstance(part, ModelBase):
        return part, part._meta.db_table, *_shapes(part._meta.ordering or (), values)
    if isinstance(part, models.Field) and hasattr(part, "model"):
        return id(part)
    if kind is Join and not part.filtered_relation:
        return part.table_alias, part.parent_alias, part.join_type, id(part.join_field)
    if kind is set or kind is frozenset:
        return frozenset(part)
    if kind is expressions.Value and type(part.output_field) is models.IntegerField:
        return kind, type(part.value), part.value  # As in `exists()`.
    if kind in _EXPRESSIONS:
        return kind, _shape({k: v for k, v in vars(part).items() if k not in _DERIVED}, values)
    raise TypeError


def _is_steady(node: Any) -> bool:
    """Whether it compiles to the same SQL each time."""
    kind = type(node)
    if kind is expressions.Col:
        return _is_plain(node.target) and _is_plain(node.output_field)
    if kind is Join:
        return _is_plain(getattr(node.join_field, "field", node.join_field))
    known = kind in _LOOKUPS or kind in _EXPRESSIONS or isinstance(node, _OTHER_NODES)
    return known and _is_djangos(kind.as_sql)


def _is_plain(field: Any) -> bool:
    target = field.target_field if isinstance(field, models.ForeignKey) else None
    return _has_no_hooks(type(field)) and (target is None or _is_plain(target))  # type: ignore[arg-type]


@functools.cache
def _has_no_hooks(kind: type) -> bool:
    return all(_is_djangos(getattr(kind, name)) for name in _FIELD_HOOKS if hasattr(kind, name))


def _is_djangos(method: Any) -> bool:
    return str(method.__module__).startswith("django.db.")
