"""A namespace's keys as text.

A text is never empty, at most 233 bytes of UTF-8, free of controls and braces, and the same in
every process. Keys that are equal, or read as the same string, are one key: 7 and "7", a UUID
or a date and its text, one instant in any zone. `forms.py` tells them apart for a function.

    7, "7", Decimal("7.0")    7
    "a,{b}:c"                 a%2C%7Bb%7D:c, since % ( ) , < # { } and controls are encoded
    ("eu", 7)                 (eu,7), nested up to 64 deep
    None, True, "", b"a"      <None>, <True>, <>, bytes(61)
    a UUID, date or datetime  its standard text, in UTC if it is aware
    a str or int enum member  the text of its value
    any other enum member     <shop.models.Plan.free>
    a text over 200 bytes     up to 48 bytes of it, # and its xxhash; the key then ends in #
                              and 128 bits of a SHA-256
"""

import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from tiered._keys import spelling
from tiered._keys.ends import remembering
from tiered._keys.equality import representative
from tiered._keys.spelling import DEEPEST, SHORT_INT, WHOLE, SharedParts, find_unsafe, secure

_USUAL = frozenset({str, int, tuple, bool, type(None), UUID, date})
# As a namespace's key, these are usually a mistake: an id from JSON, or a name from redis-py.
_SLIPS = (float, bytes, bytearray, memoryview)
_INNERMOST = re.compile(r"\([^()]*\)")
# Strings that may read like a number, a UUID or a date.
may_look_alike = re.compile(
    r"-?(?:[0-9][-+:.0-9ET]*|[0-9a-f]{8}-[0-9a-f-]{27}|Infinity)|NaN"
).fullmatch


class Argument(Enum):
    """Stands in a key for a parameter's default that has no text, such as a sentinel."""

    __module__ = "tiered"

    default = 1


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
        and 0 < len(key) <= WHOLE
        and (key.isalnum() or not find_unsafe(key))
    ):
        return key  # type: ignore[no-any-return]
    return argument_text(key, _SLIPS)


def plain_text(key: Any, exact: bool) -> str | None:
    """A short cut to the text of the commonest keys, which have nothing to escape. Else None.

    If `exact`, a string that reads like a key of another type is not among them.
    """
    items = []
    for item in key if type(key) is tuple else (key,):
        kind = type(item)
        if kind is str and item.isascii() and 0 < len(item) <= WHOLE:
            if (not item.isalnum() and find_unsafe(item)) or (exact and may_look_alike(item)):
                return None
            items.append(item)
        elif (kind is int and -SHORT_INT < item < SHORT_INT) or kind is UUID:
            items.append(str(item))
        elif item is None or kind is bool:
            items.append(f"<{item}>")
        else:
            return None
    text = f"({','.join(items)})" if type(key) is tuple else items[0]
    return text if len(text) <= WHOLE else None


def argument_text(key: Any, refused: tuple[type, ...] = ()) -> str:
    """`key_text` in the namespace of a cached function, which also takes floats and bytes."""
    if type(key) is ExactKey:
        return str(key)
    text = spelling.shortened(_text(key, 0, remembering, refused), remembering)
    return f"{text}#{secure(_text(key, 0, secure, ()).encode())}" if "#" in text else text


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
    if kinds == {str} and all(batch) and max(map(len, batch)) <= WHOLE:
        joined = "".join(batch)
        if joined.isascii() and not find_unsafe(joined):
            return batch
    return list(map(key_text, batch))


def name_text(name: str) -> str:
    """A namespace's name inside a Redis key: a key's text, without colons."""
    text = spelling.string_text(name, spelling.quick).replace(":", "%3A")
    return spelling.shortened(text, spelling.quick)


def unsealed(text: str) -> str:
    """A key's text without its secure digest: enough where a collision gives no wrong value."""
    return text[: -spelling.SEAL] if "#" in text else text


def length_of(text: str) -> int | None:
    """Of the tuple that has this text. None if the text was too long to keep."""
    if not (whole := unsealed(text)).endswith(")"):
        return None
    items, nested = whole[1:-1], whole.count("(") - 1
    while nested:
        items, nested = _INNERMOST.subn("_", items)
    return items.count(",") + 1 if items else 0


def _text(
    key: Any,
    depth: int,
    digest: spelling.Digest,
    refused: tuple[type, ...],
    seen: SharedParts | None = None,
) -> str:
    part = key
    kind: type | None = type(key)
    if kind not in _USUAL:
        if isinstance(key, Enum) and not isinstance(key, str | int):
            return spelling.member_text(key)
        kind = None if isinstance(key, refused) else type(key := representative(key))
    if kind is str:
        return spelling.string_text(key, digest)
    if kind is int:
        return spelling.int_text(key, digest)
    if kind is tuple:
        if depth == DEEPEST:
            raise TypeError(f"a key may nest tuples {DEEPEST} deep, and this one goes deeper")
        if seen and (known := seen.recall(part, depth)):
            return known
        if seen is None:
            seen = SharedParts()
        items = [
            item
            if type(item) is str and len(item) <= WHOLE and item.isascii() and item.isalnum()
            else _text(item, depth + 1, digest, refused, seen)
            for item in key
        ]
        text = f"({','.join(items)})"
        return seen.remember(part, depth, text)
    if key is None or kind is bool:
        return f"<{key}>"
    if kind is UUID:
        return str(key)
    if kind is date or kind is datetime:
        return key.isoformat()  # type: ignore[no-any-return]
    if kind is float or kind is Decimal:
        return spelling.string_text(str(Decimal(str(key))), digest)
    if kind is bytes:
        return f"bytes({spelling.bytes_text(key, digest)})"
    raise TypeError(
        "a key is a str, int, Decimal, UUID, date, enum, bool, None or a tuple of "
        f"those, not {type(part).__qualname__}"
    )
