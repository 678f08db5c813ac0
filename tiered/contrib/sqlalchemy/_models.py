"""SQLAlchemy's models and columns, as the shared code knows them."""

from datetime import date
from functools import partial
from typing import Any
from uuid import UUID

from sqlalchemy import MetaData, Table, inspect, types
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.orm import Mapper, QueryableAttribute, RelationshipProperty

from tiered._base.errors import ConfigError
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import Layout, Model

_KINDS: dict[type, type] = {
    types.Integer: int,
    types.String: str,
    types.Uuid: UUID,
    types.Boolean: bool,
    types.Date: date,
}
_HOOKS = {"process_bind_param", "process_result_value", "bind_processor", "result_processor"}
_HOOKS_IN_SQL = {"bind_expression", "column_expression"}


def models_in(given: Any) -> list[Model]:
    """The given model, or all tables of a `MetaData`, a registry or a declarative base."""
    mapped = inspect(given, raiseerr=False) is not None
    metadata = given if mapped or isinstance(given, MetaData) else getattr(given, "metadata", None)
    return list(
        map(model_of, metadata.tables.values() if isinstance(metadata, MetaData) else [given])
    )


def mapper_or_table(given: Any) -> Mapper[Any] | Table:
    found = inspect(given, raiseerr=False)
    if isinstance(found, QueryableAttribute) and isinstance(found.property, RelationshipProperty):
        found.property.parent.registry.configure()  # `secondary` may be a name as yet.
        found = found.property.secondary
    if isinstance(found, Mapper | Table):
        return found
    raise ConfigError(
        "expected a mapped class, a Table or a many-to-many relationship, "
        f"not {given if isinstance(given, QueryableAttribute | type) else type(given)}"
    )


def model_of(given: Any) -> Model:
    found = mapper_or_table(given)
    if isinstance(found, Table):
        return Model(found.name, [_layout_of(found)], {c.key: [_column_of(c)] for c in found.c})
    family = list(found.self_and_descendants)
    tables = dict.fromkeys(
        [found.local_table, *(table for each in family for table in each.tables)]
    )
    # Not `column_attrs`, which would need all related classes to be defined already.
    columns = {
        name: [
            _column_of(each)
            for each in dict.fromkeys(
                c for m in family if m.has_property(name) for c in m.get_property(name).columns
            )
        ]
        for name, column in found.columns.items()
        if isinstance(getattr(column, "table", None), Table)
    }
    layouts = [_layout_of(table) for table in tables if isinstance(table, Table)]
    return Model(found.class_.__name__, layouts, columns)


def _layout_of(table: Table) -> Layout:
    primary = [_column_of(column) for column in table.primary_key]
    return Layout(table.name, table.schema, primary, [_column_of(column) for column in table.c])


def _column_of(column: Any) -> Column:
    typed = column.type
    load: Any = None
    while isinstance(typed, types.TypeDecorator) and not _overrides(typed, _HOOKS | _HOOKS_IN_SQL):
        typed = typed.impl_instance
    kind = next((kind for base, kind in _KINDS.items() if isinstance(typed, base)), None)
    if _overrides(typed, _HOOKS | _HOOKS_IN_SQL):
        kind = None
    elif isinstance(typed, types.Enum):
        # A member and its stored name are not spelled alike.
        kind = None if column.primary_key else str
        load = types.Enum.result_processor(typed, DefaultDialect(), None)  # type: ignore[no-untyped-call]
    elif isinstance(typed, types.Uuid) and not typed.as_uuid:
        load = str
    convert = None if _overrides(typed, _HOOKS_IN_SQL) else partial(_convert, column.type)
    return Column(column.table.name.lower(), column.name.lower(), kind, load, convert)


def _convert(typed: Any, interceptor: Any, value: Any, code: Any) -> Any:
    processor = typed.dialect_impl(interceptor.dialect).result_processor(interceptor.dialect, code)
    return processor(value) if processor else value


def _overrides(typed: Any, hooks: set[str]) -> bool:
    """Whether it is a user's type that changes values on their way."""
    own = [each for each in type(typed).__mro__ if not each.__module__.startswith("sqlalchemy.")]
    return any(hooks & vars(each).keys() for each in own)
