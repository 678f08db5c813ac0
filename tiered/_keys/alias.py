"""Cheap stand-ins for keys, under which a local hit needs no text.

Equal aliases mean equal texts, for a namespace's keys and for the exact keys of `@cache.cached`
alike, because aliases go by exact type. An `int`, a `str` and a tuple of those stand for
themselves, which the decorators' wrappers rely on. None means that a key has no alias.
"""

from collections.abc import Hashable
from datetime import date
from enum import Enum
from typing import Any
from uuid import UUID

from tiered._keys.spelling import SHORT_INT

# An alias keeps its key alive, outside the local tier's count of bytes.
LONGEST_ALIAS = 256  # Characters, so 1 kB at most.
WIDEST_ALIAS = 16  # Items of a tuple.

# None is taken, and True == 1.
_NONE, _TRUE, _FALSE = object(), object(), object()


def alias_of(key: Any) -> Hashable | None:
    kind = type(key)
    if kind is int:
        return key if -SHORT_INT < key < SHORT_INT else None
    if kind is str:
        return key if len(key) <= LONGEST_ALIAS else None
    return _tuple_alias(key) if kind is tuple else item_alias(key)


def _tuple_alias(key: tuple[Any, ...]) -> Hashable | None:
    if len(key) > WIDEST_ALIAS:
        return None
    room = LONGEST_ALIAS
    aliases = []
    for item in key:
        kind = type(item)
        if kind is str:
            room -= len(item)
            if room < 0:
                return None
        elif kind is int:
            if not -SHORT_INT < item < SHORT_INT:
                return None
        elif (item := item_alias(item)) is None:
            return None
        aliases.append(item)
    return tuple(aliases)


def item_alias(key: Any) -> Any:
    """The alias of a single value other than an exact `int` or `str`."""
    if key is None:
        return _NONE
    kind: Any = type(key)
    if kind is bool:
        return _TRUE if key else _FALSE
    # No item's alias is a class, so a pair that starts with one is no tuple's alias.
    if kind is UUID:
        return (UUID, key.int)
    if kind is date:
        return key
    if kind is float:
        # 0.0 == -0.0, and a NaN equals nothing.
        return (float, key if key and key == key else repr(key))
    if isinstance(key, Enum):
        return None if key._name_ is None else (kind, key._name_)
    if isinstance(key, type):
        return (type, key) if kind.__eq__ is object.__eq__ else None
    return None
