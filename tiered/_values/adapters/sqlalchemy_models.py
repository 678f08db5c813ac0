"""SQLAlchemy's and SQLModel's instances, as copies that belong to no session."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import inspect
from sqlalchemy.ext.mutable import Mutable, MutableDict, MutableList, MutableSet
from sqlalchemy.orm import InstanceState, attributes, collections
from sqlalchemy.orm.exc import DetachedInstanceError

from tiered._values import registry
from tiered._values.exact.models import refuse_excluded, slots_of
from tiered._values.kind import Kind
from tiered._values.refusal import Refusal

_HOUSEKEEPING = ("_sa_", "_AssociationProxy_")
_COPY = "from_cache"  # Marks a copy's state, for the invalidator too. A pickle leaves it out.


def _model(cls: Any) -> Kind | None:
    if "_sa_class_manager" not in vars(cls):
        return None
    mapper = inspect(cls)
    columns = {column.key: type(column.expression.type).__name__ for column in mapper.column_attrs}
    composites = set(mapper.composites.keys())  # made again from their columns, on first use
    slots = slots_of(cls)  # SQLModel's, for pydantic
    dynamic = [each.key for each in mapper.relationships if each.lazy == "dynamic"]
    for name in dynamic:
        _guard(getattr(cls, name).impl)

    def split(instance: Any) -> dict[str, Any]:
        state = attributes.instance_state(instance)
        _refuse_unsettled(state)
        refuse_excluded(instance)
        if not state.key and not state.dict.keys().isdisjoint(dynamic):
            raise Refusal("has unsaved members in a dynamic relationship")
        parts = {
            name: item
            for name, item in state.dict.items()
            if not name.startswith(_HOUSEKEEPING) and name not in composites
        }
        if lists := [name for name in parts if hasattr(type(parts[name]), "_sa_instrumented")]:
            parts["(lists)"] = {n: [*collections.collection_adapter(parts.pop(n))] for n in lists}
        if unloaded := columns.keys() & {*state.expired_attributes, *state.callables} - {*parts}:
            parts["(unloaded)"] = tuple(sorted(unloaded))
        if state.key:
            parts["(key)"] = state.key[1:]
        return parts | {name: getattr(instance, name, None) for name in slots}

    def fill(instance: Any, parts: dict[str, Any], _: object) -> Callable[[], None] | None:
        state = attributes.instance_state(instance)
        vars(state)[_COPY] = True
        for name in dynamic:  # Such an entry holds no rows, only a change marker.
            parts.pop(name, None)
        for name, slot in slots.items():
            slot.__set__(instance, parts.pop(name))
        if key := parts.pop("(key)", None):
            identity, state.identity_token = key
            state.key = mapper.identity_key_from_primary_key(tuple.__iter__(identity), key[1])
        # Reading one of these then raises, where it would otherwise give None.
        state.expired_attributes.update(tuple.__iter__(parts.pop("(unloaded)", ())))
        lists = parts.pop("(lists)", {})
        instance.__dict__.update(parts)
        for name, item in parts.items():
            if isinstance(item, Mutable):
                item._parents[state] = name
        return partial(_finish, instance, lists) if lists or not key else None

    shape = str((getattr(mapper.local_table, "fullname", ""), sorted(columns.items())))
    blank = mapper.class_manager.new_instance
    return Kind(cls, split, fields=(), shape=shape, inexact=True, blank=blank, fill=fill)


def _refuse_unsettled(state: Any) -> None:
    if state.expired:
        raise Refusal("has expired", "Load it after the commit, or set expire_on_commit=False")
    if state.key and state.modified and any(a.history.has_changes() for a in state.attrs):
        raise Refusal("has changes that the database lacks", "Flush them first")


def _reduce_state(state: Any) -> Any:
    _refuse_unsettled(state)
    return object.__new__, (InstanceState,), state.__getstate__(), None, None, _restore_state


def _restore_state(state: Any, parts: dict[str, Any]) -> None:
    """Do not rename it: stored pickles refer to it by name."""
    state.__setstate__(parts)
    vars(state)[_COPY] = True
    registry.kind_for(state.class_)  # which guards its dynamic relationships


def _guard(relationship: Any) -> None:
    """Without a session, a dynamic relationship reads as empty. On a copy, it raises instead."""
    query = relationship.query_class
    if "guards_copies" in vars(query):
        return

    def session(self: Any) -> Any:
        state = attributes.instance_state(self.instance)
        if state.detached and _COPY in vars(state):
            raise DetachedInstanceError(
                f"{state.class_.__name__}.{relationship.key} needs a session, and this instance is"
                " a copy from the cache. Use session.merge(copy, load=False)."
            )
        return query.session.fget(self)

    guarded = {"session": property(session, query.session.fset), "guards_copies": True}
    relationship.query_class = type(query.__name__, (query,), guarded)


def _finish(instance: Any, lists: dict[str, list[Any]]) -> None:
    """A keyed or ordered collection reads its members, which must be filled by then."""
    state = attributes.instance_state(instance)
    for name, members in lists.items():
        attributes.set_committed_value(instance, name, list.copy(members))
    if not state.key:  # never saved, so a flush has yet to write its relations
        for name in state.mapper.relationships.keys() & state.dict.keys():
            attributes.flag_modified(instance, name)


registry.add_family(object, _model)
registry.add(
    Kind(InstanceState, reduce=_reduce_state),
    Kind(collections.InstrumentedList, convert=list),
    Kind(collections.InstrumentedSet, convert=set),
    Kind(MutableDict, dict, lambda parts: MutableDict(dict.items(parts))),
    Kind(MutableList, list, lambda parts: MutableList(list.copy(parts))),
    Kind(MutableSet, lambda items: [set(items)], lambda parts: MutableSet(set.copy(parts[0]))),
)
