"""The rows behind objects that a load gets with no SQL: from an identity map or its caller."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import Table
from sqlalchemy.orm import MANYTOONE, InstanceState
from sqlalchemy.sql.util import find_tables

from tiered.contrib._sql.core import Node
from tiered.contrib._sql.instances import MOST_RELATED, UNKNOWN, Age, Instance
from tiered.contrib._sql.tables import Table as Tracked

# A load in a session with more objects follows every table, rather than look at them all.
_MOST_OF_A_SESSION = 1000
# The ages of objects that have left their sessions. A session knows those of its own.
AGES: weakref.WeakKeyDictionary[InstanceState[Any], dict[Node, Age]] = weakref.WeakKeyDictionary()


def is_mapped(held: object) -> bool:
    # By type, since `isinstance` would wake a lazy object.
    return "_sa_class_manager" in type(held).__dict__


def states_in(held: Iterable[Any]) -> list[Any]:
    return [each._sa_instance_state for each in held if is_mapped(each)]


def instances_of(
    node: Node, tables: Mapping[str, Tracked], states: Iterable[Any], *, own: bool = True
) -> Iterator[Instance]:
    """With all that their loaded relationships hold. `own`: their own rows too."""
    waiting = list(states)
    first, seen = len(waiting), set(waiting if own else ())
    if not own and first > _MOST_OF_A_SESSION:
        yield from map(Instance, tables.values())
        return
    for at, state in enumerate(waiting):
        many = at - first > MOST_RELATED
        age = _age_of(state, node)
        for table in state.mapper.tables if own or at >= first else ():
            if tracked := tables.get(table.name.lower()):
                values = _values(state)
                key = {
                    column.name.lower(): value
                    for column, value in values.items()
                    if table.c.contains_column(column)
                }
                yield Instance(tracked, None if many else [*map(key.get, tracked.key)], age)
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


def _age_of(state: Any, node: Node) -> Age | None:
    if state.modified or not state.key:
        return UNKNOWN
    # An unpickled one may be older than the process.
    return AGES.get(state, {}).get(node, None if "from_cache" in vars(state) else UNKNOWN)


def _values(state: Any) -> dict[Any, Any]:
    mapper = state.mapper
    loaded = dict(zip(mapper._identity_key_props, state.identity or (), strict=False))
    loaded |= {each: state.dict[each.key] for each in mapper.column_attrs if each.key in state.dict}
    return {column: value for each, value in loaded.items() for column in each.columns}
