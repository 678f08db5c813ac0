"""Any argument as text, by exact type and value: the keys of `@cache.cached`.

What a namespace takes as a key keeps its usual text, so that a process which never imported the
function can still invalidate it. Everything else is spelled `kind(items)`. No string holds a bare
bracket or comma, and a class's name holds a dot, so no two values share a text.
"""

import dataclasses
import functools
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta, tzinfo
from enum import Enum
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID

from tiered._keys.spelling import (
    DEEPEST,
    bytes_text,
    class_text,
    member_text,
    shortened,
)
from tiered._keys.text import key_text

# Strings that read like the text of an int, a UUID or a date.
_lookalike = re.compile(r"-?[0-9]+|[0-9a-f]{8}-[0-9a-f-]{27}|[0-9]{4}-[0-9]{2}-[0-9]{2}").fullmatch

# Classes whose `str` says all there is to say, by name so that none has to be imported.
_SPELLED = frozenset(
    [
        "builtins.complex",
        "builtins.ellipsis",
        "builtins.range",
        "decimal.Decimal",
        "fractions.Fraction",
        "ipaddress.IPv4Address",
        "ipaddress.IPv6Address",
        "ipaddress.IPv4Network",
        "ipaddress.IPv6Network",
        "ipaddress.IPv4Interface",
        "ipaddress.IPv6Interface",
    ]
)
# What a record holds beside its value.
_BOOKKEEPING = ("__orig_class__", "_attrs_cached_hash")
_NATIVE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: the class is written in C.


class ExactKeys:
    """Spells the keys of one namespace."""

    def __init__(self) -> None:
        self._local_classes: dict[str, type] = {}

    def text(self, value: Any) -> str:
        """Raises TypeError for a value that cannot be told from others by what it holds."""
        return shortened(self._text(value, 0))

    def _text(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is str:
            return f"str({key_text(value)})" if _lookalike(value) else key_text(value)
        if kind in (int, bool, UUID, date) or value is None:
            return key_text(value)
        if kind is float:
            return f"float({value!r})"
        if kind in (bytes, bytearray):
            return f"{kind.__name__}({bytes_text(value)})"
        if isinstance(value, Enum):
            return member_text(value)
        if isinstance(value, type):
            return f"type({self._class(value)})"
        if depth == DEEPEST:
            raise TypeError(f"it nests more than {DEEPEST} deep, or contains itself")
        depth += 1
        if kind in (tuple, list):
            return _spell("" if kind is tuple else "list", self._each(value, depth))
        if kind in (set, frozenset):
            return _spell(kind.__name__, sorted(self._each(value, depth)))
        if kind is dict:
            return _spell("dict", sorted(self._each(value.items(), depth)))
        return _spell(class_text(kind), self._each(_parts(value), depth))

    def _each(self, values: Iterable[Any], depth: int) -> list[str]:
        return [self._text(value, depth) for value in values]

    def _class(self, kind: type) -> str:
        name = class_text(kind)
        found: object = sys.modules.get(kind.__module__)
        for part in kind.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is not kind and self._local_classes.setdefault(name, kind) is not kind:
            raise TypeError(f"two different classes are named {kind.__qualname__}")
        return name


def _spell(kind: str, items: list[str]) -> str:
    return f"{kind}({','.join(items)})"


def _parts(value: Any) -> Iterable[Any]:
    """All that a value of a less common class holds, as simpler values."""
    kind: Any = type(value)
    if kind is OrderedDict:
        return value.items()  # type: ignore[no-any-return]
    if kind is defaultdict:
        return value.default_factory, dict(value)
    if kind in (Counter, MappingProxyType):
        return (dict(value),)
    if kind is deque:
        return value.maxlen, *value
    if kind is SimpleNamespace:
        return (vars(value),)
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is re.Pattern:
        return value.pattern, value.flags
    if kind is timedelta:
        return value.days, value.seconds, value.microseconds
    if f"{kind.__module__}.{kind.__qualname__}" in _SPELLED or _is_path(kind):
        return (str(value),)
    if isinstance(value, tzinfo):
        return _zone(value)
    if isinstance(value, datetime | time):
        return value.isoformat(), value.fold, value.tzinfo, *_state(value)
    for base, plain in _SCALARS.items():
        if isinstance(value, base):
            return plain(value), *_state(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return *value, *_state(value)
    if kind.__eq__ is not object.__eq__:
        if hasattr(kind, "__struct_fields__"):
            fields = {name: getattr(value, name) for name in kind.__struct_fields__}
            return fields, *_state(value)
        if _is_record(kind):
            return _state(value)
    raise TypeError(f"{kind.__qualname__} objects cannot be told apart by their value")


# The plain value inside an instance of a subclass.
_SCALARS: Mapping[type, Any] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.hex,
    UUID: UUID.__str__,
    date: date.isoformat,
}


def _is_path(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "pathlib" and hasattr(kind, "__fspath__")


def _zone(zone: tzinfo) -> tuple[Any, ...]:
    """Zones with one offset today may differ tomorrow, so only a fixed one needs no name."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo, pytz
        return (name,)
    if (offset := zone.utcoffset(None)) is None:
        raise TypeError(f"its time zone, a {type(zone).__qualname__}, has no name")
    return offset, zone.tzname(None)


def _is_record(kind: type) -> bool:
    declared = (
        dataclasses.is_dataclass(kind)
        or hasattr(kind, "__attrs_attrs__")
        or hasattr(kind, "__pydantic_fields__")
    )
    # A base written in C, such as `list`, holds state that no attribute shows.
    return declared and not any(
        base.__flags__ & _NATIVE for base in kind.__mro__[:-1] if base.__module__ != "typing"
    )


def _state(value: Any) -> tuple[dict[str, Any], ...]:
    """Every attribute, declared as a field or not, since the function may read any of them."""
    state: Any = object.__getstate__(value)
    attributes = {
        name: held
        for part in (state if isinstance(state, tuple) else (state,))
        for name, held in (part or {}).items()
        if name not in _BOOKKEEPING
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
    return (attributes,) if attributes else ()
