"""Any argument as text, by exact type and value: the keys of `@cache.cached`.

What a namespace takes as a key keeps its usual text, so that a process which never imported the
function can still invalidate it. Everything else is spelled `kind(items)`. No string holds a bare
bracket or comma, and a class's name holds a dot, so no two values share a text.
"""

import contextlib
import dataclasses
import functools
import re
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta, tzinfo
from enum import Enum
from operator import attrgetter
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID

from tiered._base.modules import loaded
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
_BOOKKEEPING = frozenset({"__orig_class__", "_attrs_cached_hash"})
_NATIVE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: the class is written in C.


class ExactKeys:
    """Spells the keys of one namespace."""

    def __init__(self) -> None:
        self._local_classes: dict[str, weakref.ref[type]] = {}

    def text(self, value: Any) -> str:
        """Raises TypeError for a value that cannot be told from others by what it holds."""
        return shortened(self._text(value, 0))

    def _text(self, value: Any, depth: int) -> str:
        kind: Any = type(value)
        if kind is str:
            return f"str({key_text(value)})" if _lookalike(value) else key_text(value)
        if kind is int or value is None or kind in (bool, UUID, date):
            return key_text(value)
        if kind is float:
            return f"float({value!r})"
        if kind in (bytes, bytearray):
            return f"{kind.__name__}({bytes_text(value)})"
        if isinstance(value, Enum):
            return self._member(value, depth)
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
        name, parts, skipped = _reading(kind)
        items = self._each(parts(value), depth)
        if skipped is not None:
            items += sorted(
                f"{key_text(attribute)}({self._text(held, depth)})"
                for attribute, held in _attributes(value).items()
                if attribute not in skipped
            )
        return _spell(name, items)

    def _each(self, values: Iterable[Any], depth: int) -> list[str]:
        return [self._text(value, depth) for value in values]

    def _member(self, member: Enum, depth: int) -> str:
        text = member_text(member)
        if depth < DEEPEST and not _is_importable(type(member)):  # Others may have its name.
            with contextlib.suppress(TypeError):
                return _spell(text, [self._text(member._value_, depth + 1)])
        return text

    def _class(self, kind: type) -> str:
        name = class_text(kind)
        if (
            not _is_importable(kind)
            and self._local_classes.setdefault(name, weakref.ref(kind))() is not kind
        ):
            raise TypeError(f"two different classes are named {kind.__qualname__}")
        return name


def _is_importable(kind: type) -> bool:
    return loaded(kind.__module__, kind.__qualname__) is kind


def _spell(kind: str, items: list[str]) -> str:
    return f"{kind}({','.join(items)})"


_Parts = Callable[[Any], Iterable[Any]]

_CONTAINERS: Mapping[type, _Parts] = {
    OrderedDict: OrderedDict.items,
    defaultdict: lambda value: (value.default_factory, dict(value)),
    Counter: lambda value: (dict(value),),
    MappingProxyType: lambda value: (dict(value),),
    deque: lambda value: (value.maxlen, *value),
    SimpleNamespace: lambda value: (vars(value),),
    slice: attrgetter("start", "stop", "step"),
    re.Pattern: attrgetter("pattern", "flags"),
    timedelta: attrgetter("days", "seconds", "microseconds"),
}
# The plain value inside an instance of a subclass.
_SCALARS: Mapping[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.hex,
    UUID: UUID.__str__,
    date: date.isoformat,
}


@functools.lru_cache(maxsize=512)
def _reading(kind: Any) -> tuple[str, _Parts, frozenset[str] | None]:
    """How to spell a less common class: its name, its simpler parts, and the attributes that
    do not count, or None if none do."""
    name = class_text(kind)
    if kind in _CONTAINERS:
        return name, _CONTAINERS[kind], None
    if name in _SPELLED:
        return name, lambda value: (str(value),), None
    if _is_path(kind):  # Its module differs between Pythons.
        return f"pathlib.{kind.__name__}", lambda value: (str(value),), None
    if issubclass(kind, tzinfo):
        return name, _zone, None
    derived = {
        attribute
        for base in kind.__mro__
        for attribute, member in vars(base).items()
        if isinstance(member, functools.cached_property)
    }
    return name, _own_parts(kind), _BOOKKEEPING | derived


def _own_parts(kind: Any) -> _Parts:
    """What an instance holds other than in attributes."""
    if issubclass(kind, datetime | time):
        return lambda value: (value.isoformat(), value.fold, value.tzinfo)
    for base, plain in _SCALARS.items():
        if issubclass(kind, base):
            return lambda value: (plain(value),)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return lambda value: zip(kind._fields, value, strict=True)  # Drivers name every row Row.
    if kind.__eq__ is not object.__eq__:
        if hasattr(kind, "__struct_fields__"):
            return lambda value: [(name, getattr(value, name)) for name in kind.__struct_fields__]
        if _is_record(kind):
            return lambda _: ()
    raise TypeError(f"{kind.__qualname__} objects cannot be told apart by their value")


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


def _attributes(value: Any) -> dict[str, Any]:
    """Every attribute, declared as a field or not, since the function may read any of them."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}
