"""The rows behind objects that a load gets with no SQL: from an identity map or its caller."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import Table
from sqlalchemy.orm import MANYTOONE, InstanceState
from sqlalchemy.orm.attributes import instance_state, opt_manager_of_class
from sqlalchemy.sql.util import find_tables

from tiered.contrib._sql.instances import MOST_RELATED, UNKNOWN, Age, Instance
from tiered.contrib._sql.tracker import Tracker

# A load in a session with more objects follows every table, rather than look at them all.
_MOST_OF_A_SESSION = 1000
# The ages of objects that have left their sessions. A session knows those of its own.
AGES: weakref.WeakKeyDictionary[InstanceState[Any], dict[Tracker, Age]] = (
    weakref.WeakKeyDictionary()
)


def is_mapped(held: object) -> bool:
    # By type, since `isinstance` would wake a lazy object.
    return opt_manager_of_class(type(held)) is not None


def states_in(held: Iterable[Any]) -> list[Any]:
    return [instance_state(each) for each in held if is_mapped(each)]


def instances_of(
    tracker: Tracker, states: Iterable[Any], *, own: bool = True
) -> Iterator[Instance]:
    """The rows that these objects' loaded relationships hold, and with `own` their own."""
    waiting, tables = list(states), tracker.tracked
    first, seen = len(waiting), set(waiting if own else ())
    if not own and first > _MOST_OF_A_SESSION:
        yield from map(Instance, tables.values())
        return
    for at, state in enumerate(waiting):
        many = at - first > MOST_RELATED
        age = _age_of(state, tracker)
        for table in state.mapper.tables if own or at >= first else ():
            if tracked := tables.get(table.name.lower()):
                yield Instance(tracked, None if many else _key_in(table, tracked.key, state), age)
        for name, relationship in state.mapper.relationships.items():
            if name not in state.dict or relationship.lazy in ("dynamic", "write_only"):
                continue
            value = state.dict[name]
            if relationship.direction is not MANYTOONE or value is None:
                sources = (relationship.target, relationship.secondary)
                found = [t for each in sources if each is not None for t in find_tables(each)]
                names = {each.name.lower() for each in found if isinstance(each, Table)}
                if relationship.direction is not MANYTOONE or not relationship._use_get:
                    for each in names & tables.keys():
                        yield Instance(tables[each], age=age)
            others = [value] if not relationship.uselist else value
            for other in states_in(others.values() if isinstance(others, Mapping) else others):
                if other not in seen:
                    seen.add(other)
                    waiting.append(other)


def _age_of(state: Any, tracker: Tracker) -> Age | None:
    if state.modified or not state.key:
        return UNKNOWN
    # An unpickled one may be older than the process.
    return AGES.get(state, {}).get(tracker, None if "from_cache" in vars(state) else UNKNOWN)


def _key_in(table: Table, names: Iterable[str], state: Any) -> list[Any]:
    mapper = state.mapper
    properties = map(mapper.get_property_by_column, mapper.primary_key)
    loaded = dict(zip(properties, state.identity or (), strict=False))
    loaded |= {each: state.dict[each.key] for each in mapper.column_attrs if each.key in state.dict}
    pairs = ((column, value) for each, value in loaded.items() for column in each.columns)
    values = {c.name.lower(): value for c, value in pairs if table.c.contains_column(c)}
    return list(map(values.get, names))
