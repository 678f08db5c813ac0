"""Did a value come back the same? For the codecs that cannot promise it."""

from collections import deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any
from uuid import UUID

from tiered._base.interrupts import reraise_interrupt
from tiered._values import classes, registry
from tiered._values.refusal import Refusal, key_step, name_of

_EQUAL = {str, int, bool, bytes, NoneType, date, timedelta, UUID}
_SPELLED = {float, complex, Decimal}  # nan is unequal to itself; -0.0 and 1.0 equal 0.0 and 1.00
_IMMUTABLE = _EQUAL | _SPELLED | {datetime, time}
_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_FLAT = _EQUAL | {float}
_CONVERTED = (0, 0)  # put in `seen` when a part comes back as its plain equivalent


def is_immutable(value: Any, seen: set[int]) -> bool:
    cls = type(value)
    if cls is tuple or cls is frozenset:
        if id(value) in seen:
            return True
        seen.add(id(value))
        return all(is_immutable(item, seen) for item in value)
    return cls in _IMMUTABLE or isinstance(value, Enum)


def check_same(value: Any, back: Any) -> bool:
    """Raises Refusal unless the two are equal and of the same types at every depth.

    Returns whether a part came back as its plain equivalent.
    """
    seen: dict[tuple[int, int], object] = {}
    _check(value, back, seen)
    return _CONVERTED in seen


def _check(value: Any, back: Any, seen: dict[tuple[int, int], object]) -> None:
    cls = type(value)
    if type(back) is not cls:
        kind = registry.kind_for(cls)
        if kind and kind is registry.kind_for(type(back)):
            return  # such as two lazy strings, each of a class of its own
        if kind and kind.convert and (plain := kind.convert(value)) is not value:
            seen[_CONVERTED] = True
            _check(plain, back, seen)
            return
        raise Refusal(f"is of type {name_of(cls)} but would come back as {name_of(type(back))}")
    if cls in _EQUAL:
        same = value == back
    elif cls in _SPELLED:
        same = repr(value) == repr(back)
    elif value is back or (id(value), id(back)) in seen:
        return
    else:
        seen[id(value), id(back)] = value, back  # kept alive, so that the ids stay theirs
        same = _is_same_flat(value, back) or _check_object(value, back, seen)
    if not same:
        raise Refusal("would come back changed")


def _is_same_flat(value: Any, back: Any) -> bool:
    """A quick yes for a dict or list of scalars."""
    if type(value) is dict:
        value, back = [*value, *value.values()], [*back, *back.values()]
    elif type(value) is not list:
        return False
    types = [*map(type, value)]
    return _FLAT.issuperset(types) and types == [*map(type, back)] and bool(value == back)


def _check_object(value: Any, back: Any, seen: dict[tuple[int, int], object]) -> bool:
    cls = type(value)
    if isinstance(value, (datetime, time)):
        return (
            value.isoformat() == back.isoformat()
            and (value.fold, value.tzname()) == (back.fold, back.tzname())
            and type(value.tzinfo) is type(back.tzinfo)
        )
    if _is_opaque(cls):
        return True
    sized = isinstance(value, _CONTAINERS)
    if sized and len(value) != len(back):
        return False
    if not sized and classes.field_names(cls) is None:
        if _equal(value, back):
            return True
        # Unequal, but perhaps only for a nan, or for a member that compares by identity.
        if not getattr(value, "__dict__", None):
            return False
    for step, mine, theirs in _members(value, back):
        try:
            _check(mine, theirs, seen)
        except Refusal as refusal:
            raise refusal.inside(step if type(step) is str else key_step(*step)) from None
    return True


@classes.by_class
def _is_opaque(cls: type) -> bool:
    """Whether only the type is compared. Reading an ORM instance's fields could send queries."""
    return classes.is_orm(cls) or not (classes.compares_by_value(cls) or classes.field_names(cls))


def _equal(value: Any, back: Any) -> bool:
    """An object whose `==` gives no bool, such as an array, counts as equal."""
    try:
        return (value == back) is not False
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        return True


def _members(value: Any, back: Any) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(value, dict):
        for (key, item), (other_key, other) in zip(value.items(), back.items(), strict=True):
            if type(key) is not str or type(other_key) is not str or key != other_key:
                yield "[a key]", key, other_key
            yield (key,), item, other
    elif isinstance(value, (list, tuple, deque)):
        for index, (item, other) in enumerate(zip(value, back, strict=True)):
            yield f"[{index}]", item, other
    elif isinstance(value, set | frozenset):
        twins = {item: item for item in back}
        for item in value:
            if classes.compares_by_value(type(item)) or isinstance(item, Enum):
                yield "[...]", item, twins.get(item)
    else:
        names = classes.field_names(type(value))
        if classes.is_pydantic(type(value)):
            names = (*(names or ()), *_PYDANTIC_STATE)
        for name in vars(value) if names is None else names:
            yield f".{name}", getattr(value, name, None), getattr(back, name, None)
