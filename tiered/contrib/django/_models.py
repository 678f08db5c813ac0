"""Django's models and fields, as tables and columns."""

from collections.abc import Iterator
from datetime import date
from functools import partial
from typing import Any
from uuid import UUID

from django.apps import AppConfig, apps
from django.db import models
from django.db.backends.utils import split_identifier

from tiered._base.errors import ConfigError
from tiered.contrib._sql.outbox import TABLE
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import Layout, Model

_KINDS = {
    models.DateTimeField: None,
    models.DateField: date,
    models.IntegerField: int,
    models.CharField: str,
    models.TextField: str,
    models.UUIDField: UUID,
    models.BooleanField: bool,
}


def concrete(given: Any) -> Any:
    model: Any = getattr(given, "through", given)
    if not isinstance(model, models.base.ModelBase) or model._meta.abstract:
        shown = given if isinstance(given, type) else type(given)
        raise ConfigError(f"expected a model with a table or a many-to-many field, not {shown}")
    return model._meta.concrete_model


def models_in(given: Any) -> list[Any]:
    """The given model, or an app's or all apps' models, with their many-to-many tables."""
    if isinstance(given, str):
        try:
            given = apps.get_model(given) if "." in given else apps.get_app_config(given)
        except (LookupError, ValueError) as error:
            raise ConfigError(f"cannot track {given!r}: {error}") from None
    whole = isinstance(given, AppConfig) or given is apps
    found = [concrete(each) for each in (given.get_models() if whole else [given])]
    links = [field.remote_field.through for each in found for field in each._meta.many_to_many]
    found += [link for link in links if not isinstance(link, str) and link._meta.auto_created]
    return [each for each in dict.fromkeys(found) if each._meta.db_table != TABLE]


def family_of(model: Any) -> Iterator[Any]:
    """The models whose tables hold parts of its rows."""
    children = [model]
    for each in children:
        children += each.__subclasses__()
    for each in dict.fromkeys([*children, *model._meta.all_parents]):
        if not (each._meta.proxy or each._meta.abstract):
            yield each


def table_name(model: Any) -> str:
    return str(split_identifier(model._meta.db_table)[1])


def model_of(model: Any) -> Model:
    family = list(family_of(model))
    # By the names that they have on an instance.
    fields = {field.attname: field for field in model._meta.concrete_fields}
    fields |= {"pk": model._meta.pk} if model._meta.pk.attname in fields else {}
    columns = {name: [column_of(field)] for name, field in fields.items()}
    # A child's link to its parent holds the parent's primary key.
    key = [
        column_of(each._meta.pk)
        for each in family
        if _root_key(each) is _root_key(model) and each._meta.pk.column
    ]
    for name, field in fields.items():
        if field.primary_key and _root_key(field.model) is _root_key(model):
            columns[name] += key
    return Model(model.__name__, list(map(_layout_of, family)), columns)


def _root_key(model: Any) -> Any:
    field = model._meta.pk
    while field.remote_field and field.remote_field.parent_link:
        field = field.target_field
    return field


def _layout_of(model: Any) -> Layout:
    meta = model._meta
    schema = split_identifier(meta.db_table)[0] or None
    primary, columns = map(column_of, meta.pk_fields), map(column_of, meta.local_concrete_fields)
    return Layout(table_name(model), schema, list(primary), list(columns))


def column_of(field: Any) -> Column:
    typed = field.output_field if field.generated else field
    while typed.is_relation:
        typed = typed.target_field
    kind = next((kind for base, kind in _KINDS.items() if isinstance(typed, base)), None)
    converters = (typed.get_prep_value, typed.get_db_prep_value, getattr(typed, "from_db_value", 0))
    if any(each and not each.__module__.startswith("django.") for each in converters):
        kind = None
    # A field may also be converted in SQL, as it is selected.
    convert = (
        partial(_convert, field)
        if typed.select_format.__module__.startswith("django.db.")
        else None
    )
    return Column(table_name(field.model).lower(), field.column.lower(), kind, None, convert)


def _convert(field: Any, interceptor: Any, value: Any, code: Any) -> Any:
    connection, column = interceptor.connection, field.get_col(field.model._meta.db_table)
    for converter in connection.ops.get_db_converters(column) + column.get_db_converters(
        connection
    ):
        value = converter(value, column, connection)
    return value
