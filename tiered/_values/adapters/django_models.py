"""Django's instances with all that was fetched for them, querysets, and named rows.

No `__init__` or signal runs. The clear password that `set_password` leaves is not stored. If a
`Prefetch` filtered a relation, a further query on a copy's relation searches only the prefetched
rows, and lacks that `Prefetch`'s annotations.
"""

import weakref
from functools import partial
from typing import Any

from django.db import models
from django.db.models import Case, Model, QuerySet, When
from django.db.models.base import ModelState
from django.db.models.fields.files import FieldFile
from django.db.models.query import RawQuerySet
from django.db.models.utils import create_namedtuple_class

from tiered._values import registry
from tiered._values.exact.models import dict_setter
from tiered._values.kind import Kind
from tiered._values.pickling import PROTOCOL
from tiered._values.refusal import Refusal

_PREFETCHED = "_prefetched_objects_cache"
_new = object.__new__
# From Django 6.1 on.
_FETCH_MODES = {name: getattr(models, name, None) for name in ("FETCH_PEERS", "FETCH_RAISE")}
_FETCH_ONE = getattr(models, "FETCH_ONE", None)


class _Here:
    """`_state.tiered_read` is this marker, and the invalidator's digest of the fields as read.

    Another library's pickle replaces the marker, so its digest, which may be old, is not trusted.
    """

    def __reduce__(self) -> Any:
        return int, ()


HERE = _Here()  # Do not rename it: stored pickles refer to it by name.


class _Prefetched(dict[str, Any]):
    """Rows by relation. Django wants querysets here, and each is made on first use."""

    instance: Any
    narrowed: tuple[str, ...]  # those that a Prefetch filtered or ordered

    def __getitem__(self, name: str) -> Any:
        rows = super().__getitem__(name)
        if type(rows) is not list:
            return rows
        queryset = _whole_relation(self.instance, name)
        if name in self.narrowed:  # a further filter() must not bring in what was left out
            places = [When(pk=row.pk, then=place) for place, row in enumerate(rows)]
            queryset = queryset.filter(pk__in=[row.pk for row in rows]).order_by(Case(*places))
        queryset._result_cache, queryset._prefetch_done = rows, True
        self[name] = queryset
        return queryset


def _whole_relation(instance: Any, name: str) -> Any:
    """The queryset that Django would give for this entry, had nothing been prefetched."""
    accessor = name
    for relation in instance._meta.related_objects:
        if relation.many_to_many and relation.name == name:
            accessor = relation.get_accessor_name()
    twin = _new(type(instance))
    vars(twin).update(vars(instance), **{_PREFETCHED: {}})
    return getattr(twin, accessor).get_queryset()


def _is_narrowed(instance: Any, name: str, rows: Any) -> bool:
    if type(rows) is list:
        return name in getattr(vars(instance)[_PREFETCHED], "narrowed", ())
    own, whole = rows.query, _whole_relation(instance, name).query
    return bool(own.where != whole.where or own.order_by != whole.order_by or own.is_sliced)


def _split(instance: Any) -> dict[str, Any]:
    parts: dict[str, Any] = vars(instance).copy()
    state = parts.pop("_state")
    parts["(db)"], parts["(adding)"] = state.db, state.adding
    where, digest = getattr(state, "tiered_read", (None, None))
    parts["(as read)"] = digest if where is HERE else None
    if "_password" in parts:  # What `set_password` was given, in the clear until it is saved.
        parts["_password"] = None
    if (mode := vars(state).get("fetch_mode", _FETCH_ONE)) is not _FETCH_ONE:
        if not (names := [name for name, each in _FETCH_MODES.items() if each is mode]):
            raise Refusal("has a fetch mode of your own")
        # The instances of one query have one list of peers, and so will their copies.
        parts["(fetch)"] = names[0], id(state.peers) if state.peers else 0
    if related := vars(state).get("fields_cache"):
        parts["(related)"] = related
    if prefetched := dict(parts.pop(_PREFETCHED, {}).items()):
        parts["(prefetched)"] = {name: list(rows) for name, rows in prefetched.items()}
        parts["(narrowed)"] = tuple(
            n for n in prefetched if _is_narrowed(instance, n, prefetched[n])
        )
    for name, item in parts.items():
        if isinstance(item, FieldFile) and item._committed:
            parts[name] = item.name  # as it was loaded: the field wraps it when it is read
    return parts


def _model(cls: Any) -> Kind | None:
    if not hasattr(cls, "_meta"):
        return None
    set_dict = dict_setter(cls)

    def fill(instance: Any, parts: dict[str, Any], peers: dict[Any, Any]) -> None:
        state = parts["_state"] = _new(ModelState)
        state.db, state.adding = parts.pop("(db)"), parts.pop("(adding)")
        state.tiered_read = HERE, parts.pop("(as read)")
        if "(fetch)" in parts:
            name, query = parts.pop("(fetch)")
            state.fetch_mode = _FETCH_MODES[name]
            if query:
                state.peers = peers.setdefault(query, [])
                state.peers.append(weakref.ref(instance))
        if "(related)" in parts:
            state.fields_cache = parts.pop("(related)")
        if "(prefetched)" in parts:
            prefetched = parts[_PREFETCHED] = _Prefetched(dict.items(parts.pop("(prefetched)")))
            prefetched.instance, prefetched.narrowed = instance, parts.pop("(narrowed)")
        set_dict(instance, parts)

    shape = sorted(f"{field.attname}:{type(field).__name__}" for field in cls._meta.concrete_fields)
    blank = partial(_new, cls)
    return Kind(cls, _split, fields=(), shape=str(shape), reduce=_reduce, blank=blank, fill=fill)


def _reduce(instance: Any) -> Any:
    """The model's own pickle, less the clear password."""
    make, given, parts, *rest = instance.__reduce_ex__(PROTOCOL)
    if type(parts) is dict and "_password" in parts:
        parts = parts | {"_password": None}
    return make, given, parts, *rest


def _rows(queryset: Any) -> list[Any]:
    if queryset._result_cache is None:
        raise Refusal("is a queryset that has not been run", "Return list(queryset)")
    return list(queryset)


def _reduce_queryset(queryset: Any) -> Any:
    """Refuses a queryset that has not run, since pickling would run it."""
    _rows(queryset)
    return NotImplemented


class _NamedRow:
    """Stands for the classes of `values_list(named=True)`, which are all called Row."""


def _split_row(row: Any) -> list[Any]:
    return [" ".join(row._fields), *row]


def _build_row(parts: list[Any]) -> Any:
    return create_namedtuple_class(*str.split(list.pop(parts, 0)))._make(parts)


_ROW = Kind(
    _NamedRow,
    _split_row,
    _build_row,
    frozen=True,
    copier=lambda copy_parts: lambda row: _build_row(copy_parts(_split_row(row))),
)
_QUERYSET = Kind(QuerySet, convert=_rows, reduce=_reduce_queryset)
registry.add(_ROW, Kind(_Here, reduce=lambda _: "HERE"))
registry.add(Kind(RawQuerySet, convert=_rows, reduce=_reduce_queryset))
registry.add_family(tuple, lambda cls: _ROW if cls.__module__ == "django.db.models.utils" else None)
registry.add_family(QuerySet, lambda _: _QUERYSET)
registry.add_family(Model, _model)
