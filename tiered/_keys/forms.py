"""What a function can tell apart in arguments that are one key of a namespace."""

import re
from datetime import date, datetime
from enum import Enum
from typing import Any
from uuid import UUID

# Strings that may read like a number, a UUID or a date.
may_look_alike = re.compile(
    r"-?(?:[0-9][-+:.0-9ET]*|[0-9a-f]{8}-[0-9a-f-]{27}|Infinity)|NaN"
).fullmatch


def looks_alike(item: object) -> bool:
    return type(item) is str and (
        (item.isdigit() and item.isascii()) or may_look_alike(item) is not None
    )


def has_attributes(key: Any) -> bool:
    """Whether it holds an instance of a subclass, such as of `str`, with state of its own."""
    if isinstance(key, tuple) and any(map(has_attributes, key)):
        return True
    return bool(getattr(key, "__dict__", None)) and not isinstance(key, Enum)


def form_of(key: Any, *, mixed: bool) -> str:
    """How the key differs from the usual one with its text. Empty if it does not.

    Only if `mixed`, as for a parameter that is annotated with several types, does a string differ
    from the number that it spells, or an instance of a subclass from the plain value.
    """
    kind = type(key)
    if kind is str:
        return "str" if mixed and may_look_alike(key) else ""
    if isinstance(key, tuple):
        forms = [form_of(item, mixed=mixed) for item in key]
        name = kind.__qualname__ if mixed and kind is not tuple else ""
        return f"{name}{forms}" if name or any(forms) else ""
    if isinstance(key, datetime):
        usual = kind is datetime and not key.fold and key.tzname() in (None, "UTC")
        return "" if usual and not key.utcoffset() else f"{key.isoformat()} {key!r}"
    if key is None or kind in (int, bool, bytes, UUID, date):
        return ""
    if isinstance(key, str | int | UUID | date):
        # Markup passes for a `str`, but is not escaped as one is.
        differs = mixed or hasattr(kind, "__html__")
        return f"{kind.__module__}.{kind.__qualname__}" if differs else ""
    if isinstance(key, bytearray | memoryview):
        return kind.__name__
    if isinstance(key, Enum) or (kind is float and not key.is_integer()):
        return ""
    return f"{kind.__qualname__} {key}"
