"""A namespace's keys as text, and the aliases under which a local hit needs no text.

A text is never empty, at most 200 bytes of UTF-8, free of controls and braces, and the same in
every process. Whatever reads as the same string is one key: 7 and "7", a UUID or a date and its
text, a member of a `str` or `int` enum and the value that it equals.
"""

from collections.abc import Hashable, Iterable
from datetime import date, datetime
from enum import Enum
from typing import Any
from uuid import UUID

from tiered._keys.spelling import (
    DEEPEST,
    LONGEST,
    SHORT_INT,
    find_unsafe,
    int_text,
    member_text,
    shortened,
    string_text,
)

# An alias keeps its key alive, outside the local tier's count of bytes.
LONGEST_ALIAS = 256  # Characters, so 1 kB at most.
WIDEST_ALIAS = 16  # Items of a tuple.

# None means "no alias", and True == 1.
NONE_ALIAS, TRUE_ALIAS, FALSE_ALIAS = object(), object(), object()


def key_text(key: Any) -> str:
    """The end of the entry's Redis key. Raises TypeError for what is not a key."""
    kind = type(key)
    if kind is int:
        if -SHORT_INT < key < SHORT_INT:
            return str(key)
    elif (
        kind is str
        and key.isascii()
        and 0 < len(key) <= LONGEST
        and (key.isalnum() or not find_unsafe(key))
    ):
        return key  # type: ignore[no-any-return]
    return shortened(_text(key, 0))


def key_texts(keys: Iterable[Any]) -> list[str]:
    """`key_text` of each key, with no Python call per key where all are ints or plain strings."""
    batch = list(keys)
    kinds = set(map(type, batch))
    if kinds == {int} and min(batch) > -SHORT_INT and max(batch) < SHORT_INT:
        return list(map(repr, batch))
    if kinds == {str} and all(batch) and max(map(len, batch)) <= LONGEST:
        joined = "".join(batch)
        if joined.isascii() and not find_unsafe(joined):
            return batch
    return list(map(key_text, batch))


def name_text(name: str) -> str:
    """A namespace's name inside a Redis key: a key's text, without colons."""
    return shortened(string_text(name).replace(":", "%3A"))


def _text(key: Any, depth: int) -> str:
    # The base classes' methods, because a subclass may print itself any way it likes.
    if isinstance(key, str):
        return string_text(str.__str__(key))
    if key is None or key is True or key is False:
        return f"<{key}>"
    if isinstance(key, int):
        return int_text(int.__int__(key))
    if isinstance(key, Enum):
        return member_text(key)
    if isinstance(key, tuple):
        if depth == DEEPEST:
            raise TypeError(f"a key may nest tuples {DEEPEST} deep, and this one goes deeper")
        items = [
            key_text(item) if type(item) in (int, str) else _text(item, depth + 1) for item in key
        ]
        return f"({','.join(items)})"
    if isinstance(key, UUID):
        return UUID.__str__(key)
    if isinstance(key, datetime):
        return datetime.isoformat(key)
    if isinstance(key, date):
        return date.isoformat(key)
    raise TypeError(
        "a key is a str, int, UUID, date, enum, bool, None or a tuple of those, "
        f"not {type(key).__qualname__}"
    )


def alias_of(key: Any) -> Hashable | None:
    """A cheap stand-in for the key, or None. Equal aliases mean equal texts.

    That holds for the exact texts of `@cache.cached` too, as aliases go by exact type. An `int`,
    a `str` and a tuple of those stand for themselves, which the decorators' wrappers rely on.
    """
    kind = type(key)
    if kind is int:
        return key if -SHORT_INT < key < SHORT_INT else None
    if kind is str:
        return key if len(key) <= LONGEST_ALIAS else None
    if kind is tuple:
        return _tuple_alias(key)
    return item_alias(key)


def _tuple_alias(key: tuple[Any, ...]) -> Hashable | None:
    if len(key) > WIDEST_ALIAS:
        return None
    room = LONGEST_ALIAS
    aliases = []
    for item in key:
        if type(item) is str:
            room -= len(item)
            alias: Hashable | None = item
        else:
            alias = None if type(item) is tuple else alias_of(item)
        if alias is None or room < 0:
            return None
        aliases.append(alias)
    return tuple(aliases)


def item_alias(key: Any) -> Hashable | None:
    """The alias of a single value other than an exact `int` or `str`."""
    if key is None:
        return NONE_ALIAS
    kind = type(key)
    if kind is bool:
        return TRUE_ALIAS if key else FALSE_ALIAS
    # No item's alias is a class, so a pair that starts with one is no tuple's alias.
    if kind is UUID:
        return (UUID, key.int)
    if kind is date:
        return key  # type: ignore[no-any-return]
    if isinstance(key, Enum) and key._name_ is not None:
        return (kind, key._name_)
    return None
