"""A namespace's keys as text.

A text is never empty, at most 200 bytes of UTF-8, free of controls and braces, and the same in
every process. Whatever reads as the same string is one key: 7 and "7", a UUID or a date and its
text, a member of a `str` or `int` enum and the value that it equals.
"""

from collections.abc import Iterable, Iterator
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


class ExactKey(str):
    """What `.key(...)` gives under `@cache.cached`: finished text, since 1 and True are equal."""

    __slots__ = ()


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
    return str(key) if kind is ExactKey else shortened(_text(key, 0))


def each_key(keys: Iterable[Any]) -> Iterator[Any]:
    """Refuses a lone text, whose letters would pass for keys."""
    if isinstance(keys, str | bytes | bytearray | memoryview):
        raise TypeError(f"expected several keys, not one {type(keys).__name__}: put it in a list")
    return iter(keys)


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
