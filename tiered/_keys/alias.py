"""An alias is a hashable form of a key, by which a local hit finds its entry with no text.

Equal aliases mean equal texts, for a namespace's keys and for the exact keys of `@cache.cached`
alike, because aliases go by exact type. An `int`, a `str` and a tuple of those stand for
themselves, which the decorators' wrappers rely on. None means that a key has no alias.
"""

import functools
import weakref
from collections.abc import Hashable
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from itertools import chain
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from tiered._keys.spelling import SHORT_INT

# An alias keeps its key alive, outside the local tier's count of bytes, so it stays near 1 kB.
_ROOM = 256  # Characters.
_ITEM = 10  # What an item of a tuple or list counts as, beside its own characters.
_BITS = 128  # Of an int among those items.
_NO_KEYWORDS = ()
_NATIVE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: the class is written in C.

# None means no alias, and True == 1, so these need aliases of their own.
NONE, TRUE, FALSE, DEFAULT = object(), object(), object(), object()
_CALLED = object()


def alias_of(key: Any) -> Hashable | None:
    kind: Any = type(key)
    if kind is int:
        return key if -SHORT_INT < key < SHORT_INT else None
    if kind is str:
        return key if len(key) <= _ROOM else None
    if kind is tuple:
        # Most tuples stand for themselves, and need no copy.
        room = _ROOM
        for item in key:
            room -= _ITEM
            if type(item) is str:
                room -= len(item)
            elif not (item.bit_length() <= _BITS if type(item) is int else item is _NO_KEYWORDS):
                return _sequence_alias(key, _ROOM)[0]
        return key if room >= 0 else None
    if kind is list or kind is dict:
        return _sequence_alias(key, _ROOM)[0]
    if key is None:
        return NONE
    if kind is bool:
        return TRUE if key else FALSE
    # No alias is a class, so a tuple that starts with one is no tuple's alias.
    if kind is UUID:
        return (UUID, key.int)
    if kind is float:
        # 0.0 == -0.0, and no two NaNs are equal.
        return (float, key or repr(key)) if key == key else None
    if kind is date:
        return key  # type: ignore[no-any-return]
    if kind is datetime:
        plain = key.tzinfo is None or key.tzinfo is UTC or type(key.tzinfo) is ZoneInfo
        return (datetime, key.tzinfo, key.fold, key) if plain else None
    if kind is Decimal:
        return (Decimal, text) if len(text := str(key)) <= _BITS else None
    if kind is bytes:
        return (bytes, key) if len(key) <= _BITS else None
    if isinstance(key, Enum):
        return None if key._name_ is None else (kind, key._name_)
    if isinstance(key, type):
        return (type, weakref.ref(key)) if kind.__eq__ is object.__eq__ else None
    return None


def argument_alias(argument: Any) -> Hashable | None:
    """An argument's alias in a decorated call. It may be large: the call's key says if it is kept.

    Where a function can tell apart what is one key to its namespace, as with 1 and 1.0, this
    differs from the alias under which the namespace's own calls link that key's entry.
    """
    kind = type(argument)
    if kind is tuple:
        for item in argument:
            if type(item) is not int and type(item) is not str:
                break
        else:
            return argument  # type: ignore[no-any-return]
    elif kind is UUID:
        return (UUID, argument.int)
    elif argument is None:
        return NONE
    elif kind is bool:
        return TRUE if argument else FALSE
    alias = alias_of(argument)
    # An argument with no alias gets one that equals no other.
    return object() if alias is None else (_CALLED, alias)


def state_alias(instance: Any) -> Hashable | None:
    """Of an instance of any Python class, by its class and its attributes."""
    kind: type = type(instance)
    return None if is_native(kind) else alias_of((kind, object.__getstate__(instance)))


@functools.lru_cache(maxsize=512)
def is_native(kind: type) -> bool:
    """A base written in C, such as `list`, holds state that no attribute shows."""
    bases = (base for base in kind.__mro__[:-1] if base.__module__ != "typing")
    return any(base.__flags__ & _NATIVE for base in bases)


def aliases_of(keys: list[Any]) -> list[Hashable | None]:
    """`alias_of` each key, with no Python call per key where all are ints or strings."""
    kinds = set(map(type, keys))
    if kinds == {int} and min(keys) > -SHORT_INT and max(keys) < SHORT_INT:
        return keys
    if kinds == {str} and max(map(len, keys)) <= _ROOM:
        return keys
    return list(map(alias_of, keys))


def _sequence_alias(key: Any, room: int) -> tuple[Hashable | None, int]:
    """The alias, and the room that it leaves."""
    room -= _ITEM * len(key)
    aliases: list[Any] = [] if type(key) is tuple else [type(key)]
    for item in chain.from_iterable(key.items()) if type(key) is dict else key:
        kind = type(item)
        if room < 0:
            break
        if kind is str:
            room -= len(item)
        elif kind is tuple or kind is list or kind is dict:
            item, room = _sequence_alias(item, room)
        elif kind is not int or item.bit_length() > _BITS:
            item = None if kind is int else alias_of(item)
        if item is None:
            return None, room
        aliases.append(item)
    return tuple(aliases) if room >= 0 else None, room
