"""Django's instances know neither when they were read nor what they held then, so that is noted."""

import functools
import pickle
import weakref
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.utils import split_identifier
from django.db.models import Model, QuerySet
from django.db.models.expressions import RawSQL
from django.db.models.fields.files import FieldFile
from django.db.models.sql import Query
from django.db.models.sql.where import ExtraWhere
from msgspec.msgpack import Encoder
from xxhash import xxh3_64_intdigest

from tiered._values.adapters.django_models import HERE
from tiered.contrib._sql.instances import MOST_RELATED, UNKNOWN, Age, Instance
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib.django._interceptor import every_tracker, known_interceptor
from tiered.contrib.django._models import table_name

_ANY_TABLE = "*"
_DEFERRED = repeat(b"\0deferred")


class _Reading(NamedTuple):
    ages: dict[Tracker, Age]
    # Those that its annotations may come from.
    tables: frozenset[str] = frozenset()


_UNREAD = _Reading({})
# By `_state`, which unlike its instance is equal to nothing else. Not on it: it gets pickled.
_READINGS: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()


def dating(iterate: Any) -> Any:
    """Wraps the loop in which a queryset makes its instances, to note when they were read."""

    def wrapped(iterable: Any) -> Any:
        query, model = iterable.queryset.query, iterable.queryset.model
        annotated = query.annotation_select or query.extra_select
        if annotated or getattr(query, "select_related", False) or _is_noted(model):
            return _dated(iterate(iterable), frozenset(_tables_in(query) if annotated else ()))
        return iterate(iterable)

    return wrapped


def _dated(instances: Iterator[Any], tables: frozenset[str]) -> Iterator[Any]:
    ages = {each: Age(each.node.tick) for each in every_tracker()}
    # Asking the router which one it will use could change its answer.
    for interceptor in filter(None, map(known_interceptor, connections.all(initialized_only=True))):
        for tracker, transaction in interceptor.transactions.items():
            if tracker in ages and (transaction.writing or ages[tracker].transaction is None):
                # A transaction's snapshot may be as old as the transaction.
                ages[tracker] = Age(min(transaction.tick, ages[tracker].tick), transaction)
    reading = _Reading(ages, tables)
    for instance in instances:
        _READINGS[instance._state] = reading
        yield instance


def note_reads_of(model: Any) -> None:
    """Have its instances remember what they held when they were read, `select_related` or not."""
    if _is_noted(model):
        return
    from_db = model.from_db.__func__

    @functools.wraps(from_db)
    def noted(cls: Any, *arguments: Any, **options: Any) -> Any:
        instance = from_db(cls, *arguments, **options)
        instance._state.tiered_read = HERE, _digest(instance)
        return instance

    model.from_db, model.tiered_notes_reads = classmethod(noted), True


def _is_noted(model: Any) -> bool:
    return hasattr(model, "tiered_notes_reads")


def _other(value: Any) -> Any:
    # A file's field wraps its name when it is first used.
    return value.name if isinstance(value, FieldFile) and value._committed else pickle.dumps(value)


_encode = Encoder(enc_hook=_other).encode


@functools.lru_cache(maxsize=4096)
def _attributes_of(options: Any) -> list[str]:
    return [field.attname for field in options.concrete_fields]


def _digest(instance: Any) -> int | None:
    """A hash of the fields. Unlike a copy, it also shows a change inside a JSON document."""
    try:
        values = map(vars(instance).get, _attributes_of(instance._meta), _DEFERRED)
        return xxh3_64_intdigest(_encode([*values]))
    except Exception:  # Whatever a field's own class raises: the query has to go through.
        return None


def _is_as_read(instance: Any) -> bool:
    where, digest = getattr(instance._state, "tiered_read", (None, None))
    return where is HERE and digest is not None and digest == _digest(instance)


def holds_rows(held: object) -> bool:
    # By type, since `isinstance` would wake a lazy object.
    return issubclass(type(held), (Model, QuerySet))


def instances_in(tracker: Tracker, held: Iterable[Any]) -> Iterator[Instance]:
    """The rows of these instances and querysets, and of the related instances loaded with them."""
    tracked = tracker.tracked
    waiting: list[tuple[Any, Age | None]] = [(each, UNKNOWN) for each in held]
    seen: set[int] = set()
    whole: set[tuple[str, Age | None]] = set()
    for each, age in waiting:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if issubclass(type(each), Model):
            reading = _READINGS.get(each._state, _UNREAD)
            age = reading.ages.get(tracker, None if age is UNKNOWN else age)
            age = age if not _is_noted(type(each)) or _is_as_read(each) else UNKNOWN
            if len(seen) <= MOST_RELATED:
                yield from _rows_of(tracker, each, age)
            else:
                whole.update((table_name(model).lower(), age) for model in _models_of(each))
            whole.update((name, age) for name in (*reading.tables, *_tables_beside(each)))
            waiting += [(other, age) for other in _attached(each)]
        elif (rows := each._result_cache) is not None:
            instances = rows if rows and issubclass(type(rows[0]), Model) else []
            if instances:
                age = _READINGS.get(instances[0]._state, _UNREAD).ages.get(tracker, age)
            whole.update((name, age) for name in _tables_in(each.query))
            waiting += [(row, age) for row in instances]
    for name, age in whole:
        for table in tracked.values() if name == _ANY_TABLE else filter(None, [tracked.get(name)]):
            yield Instance(table, age=age)


def _models_of(instance: Any) -> tuple[Any, ...]:
    return instance._meta.concrete_model, *instance._meta.all_parents


def _rows_of(tracker: Tracker, instance: Any, age: Age | None) -> Iterator[Instance]:
    for model in _models_of(instance):
        if table := tracker.tracked.get(table_name(model).lower()):
            primary = [vars(instance).get(field.attname) for field in model._meta.pk_fields]
            yield Instance(table, primary if len(primary) == len(table.key) else None, age)


def _lists_on(instance: Any) -> list[list[Any]]:
    """The lists of instances that a `Prefetch` with `to_attr` has put on this one."""
    lists = (each for each in vars(instance).values() if type(each) is list and each)
    return [each for each in lists if issubclass(type(each[0]), Model)]


def _attached(instance: Any) -> Iterable[Any]:
    prefetched = vars(instance).get("_prefetched_objects_cache", {})
    found = [prefetched[name] for name in prefetched]  # A cached copy makes its querysets here.
    found += [*instance._state.fields_cache.values(), *vars(instance).values()]
    return filter(holds_rows, found + [row for rows in _lists_on(instance) for row in rows])


def _tables_beside(instance: Any) -> Iterator[str]:
    """The tables in which an insert would add to the instance's loaded relations."""
    models = [type(rows[0]) for rows in _lists_on(instance)]
    if empty := [name for name, other in instance._state.fields_cache.items() if other is None]:
        relations = instance._meta.related_objects
        models += [each.related_model for each in relations if each.accessor_name in empty]
    return (table_name(model).lower() for model in models)


def _tables_in(node: Any) -> Iterator[str]:
    """The tables that a query or an expression reads."""
    parts = node.get_source_expressions() if hasattr(node, "get_source_expressions") else ()
    if isinstance(node, Query):
        names = [join.table_name for join in node.alias_map.values()]
        names += [node.model._meta.db_table] if node.model else []
        yield from (split_identifier(name)[1].lower() for name in names)
        parts = [node.where, *node.annotations.values(), *node.combined_queries]
    if isinstance(node, RawSQL | ExtraWhere) or (isinstance(node, Query) and node.extra):
        yield _ANY_TABLE
    for part in parts:
        yield from _tables_in(part)
