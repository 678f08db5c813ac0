"""Any argument as text, by exact type and value: the keys of `@cache.cached`.

What a namespace takes as a key keeps its usual text, so that a process which never imported the
function can still invalidate it. Everything else is spelled `kind(items)`. No string holds a bare
bracket or comma, and a class's name holds a dot, so no two values share a text.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import typing
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta, tzinfo
from enum import Enum
from operator import attrgetter
from types import FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec

from tiered._base.modules import loaded
from tiered._base.secrets import Secret, concealed
from tiered._keys.alias import is_native
from tiered._keys.code import code_digest
from tiered._keys.equality import compared, representative
from tiered._keys.forms import may_look_alike
from tiered._keys.libraries import Parts, parts_of
from tiered._keys.spelling import (
    DEEPEST,
    SHORT_INT,
    WHOLE,
    Digest,
    SharedParts,
    bytes_text,
    class_text,
    escaped,
    find_unsafe,
    int_text,
    member_text,
    module_name,
    quick,
    secure,
    shortened,
    string_text,
)
from tiered._keys.text import Argument, key_text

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
# The `int` of `Box[int](7)`, and which of its zone's offsets a pytz object stands for.
_DETAILS = ("__orig_class__", "_utcoffset", "_tzname")
_FEW = 8  # Items of a key whose alias is small enough to keep, whatever they are.


def plain_text(key: Any, strict: bool) -> str | None:
    """The text of the commonest keys, which have no other form and nothing to escape. Else None.

    If `strict`, a string that reads like a key of another type is not among them.
    """
    if type(key) is int and -SHORT_INT < key < SHORT_INT:
        return str(key)
    if type(key) is str and not strict and key.isalnum() and key.isascii() and len(key) <= WHOLE:
        return key
    items = []
    for item in key if type(key) is tuple else (key,):
        kind = type(item)
        if kind is str and item.isascii() and 0 < len(item) <= WHOLE:
            if (not item.isalnum() and find_unsafe(item)) or (strict and may_look_alike(item)):
                return None
            items.append(item)
        elif (kind is int and -SHORT_INT < item < SHORT_INT) or kind is UUID:
            items.append(str(item))
        elif item is None or kind is bool:
            items.append(f"<{item}>")
        else:
            return None
    text = f"({','.join(items)})" if type(key) is tuple else items[0]
    return text if len(text) <= WHOLE and len(items) <= _FEW else None


class NoIdentity(TypeError):
    """A call has a key, but state that cannot be spelled may set it apart from others."""


class _Seen(SharedParts):
    # Whether state that `==` ignores is spelled too, and whether some was left out.
    whole = omitted = False


class ExactKeys:
    """Spells the keys of one namespace."""

    def __init__(self, digest: Digest = secure) -> None:
        self._digest = digest
        self.local_classes: dict[str, weakref.ref[type]] = {}

    def text(self, value: Any) -> str:
        """Raises TypeError for a value that cannot be told from others by what it holds."""
        return shortened(self._text(value, 0, _Seen()), self._digest)

    def text_and_omission(self, value: Any) -> tuple[str, bool]:
        """Also whether the text leaves out state, such as what a `cached_property` holds.

        It has to, or using an object would change the key that invalidates it.
        """
        seen = _Seen()
        return shortened(self._text(value, 0, seen), self._digest), seen.omitted

    def whole_text(self, value: Any) -> str:
        """With the state that `text` leaves out, since the function can read it."""
        seen = _Seen()
        seen.whole = True
        try:
            return shortened(self._text(value, 0, seen), self._digest)
        except TypeError as error:
            raise NoIdentity(error) from None

    def state_text(self, instance: Any) -> str:
        """`whole_text`, which takes an instance of any Python class for its attributes."""
        with contextlib.suppress(NoIdentity):
            kind: type = type(instance)
            if not is_native(kind):
                return self.whole_text((kind, self._attributes(instance)))
        return self.whole_text(instance)

    def _text(self, value: Any, depth: int, seen: _Seen) -> str:
        if seen and (known := seen.recall(value, depth)):
            return known
        return seen.remember(value, depth, self._read(value, depth, seen))

    def _read(self, value: Any, depth: int, seen: _Seen) -> str:
        kind: Any = type(value)
        if kind is str:
            text = string_text(value, self._digest)
            return f"str({text})" if _lookalike(value) else text
        if kind is int:
            return int_text(value, self._digest)
        if value is None or kind in (bool, UUID, date):
            return key_text(value)
        if kind is float:
            return f"float({value!r})"
        if kind in (bytes, bytearray):
            return f"{kind.__name__}({bytes_text(value, self._digest)})"
        if isinstance(value, Enum):
            return self._member(value, depth, seen)
        if isinstance(value, type):
            return f"type({self._class(value)})"
        if depth == DEEPEST:
            raise TypeError(f"it nests more than {DEEPEST} deep, or contains itself")
        depth += 1
        if kind is tuple:
            if depth > 1 and len(value) == 2:  # Headers often come as a list of pairs.
                value = value[0], concealed(*value)
            return _spell("", self._each(value, depth, seen))
        if kind is list:
            return _spell("list", self._each(value, depth, seen))
        if kind in (set, frozenset):
            return _spell(kind.__name__, sorted(self._each(value, depth, seen)))
        if kind is dict:
            return _spell("dict", self._items(value, depth, seen))
        if kind is Secret:
            return f"secret(#{secure(self._text(value.value, depth, seen).encode())})"
        if callable(value) and kind is not MethodType and (name := _importable_name(value)):
            return self._function(name, value)
        if (origin := typing.get_origin(value)) is not None:
            return _spell("generic", self._each((origin, *typing.get_args(value)), depth, seen))
        name, parts, properties = _reading(kind)
        items = self._each(parts(value), depth, seen)
        if properties is not None:
            attributes = self._attributes(value)
            seen.omitted |= not properties.isdisjoint(attributes)
            items += sorted(
                f"{key_text(attribute)}({self._text(concealed(attribute, held), depth, seen)})"
                for attribute, held in attributes.items()
                if attribute not in _BOOKKEEPING and (seen.whole or attribute not in properties)
            )
        is_library = properties is None and name not in _SPELLED and kind is not SimpleNamespace
        if kind.__dictoffset__ and (details := _details(vars(value), is_library)):
            seen.omitted = True
            items += [self._text(details, depth, seen)] if seen.whole else []
        return _spell(name, items)

    def _each(self, values: Iterable[Any], depth: int, seen: _Seen) -> list[str]:
        return [
            (type(value) in (int, str) and plain_text(value, True))
            or self._text(value, depth, seen)
            for value in values
        ]

    def _items(self, mapping: dict[Any, Any], depth: int, seen: _Seen) -> list[str]:
        # As pairs, each of which is a level of its own.
        values = self._each(
            map(concealed, mapping, mapping.values()), min(depth + 1, DEEPEST), seen
        )
        names = self._each(mapping, min(depth + 1, DEEPEST), seen)
        return [f"({name},{value})" for name, value in zip(names, values, strict=True)]

    def _attributes(self, value: Any) -> dict[str, Any]:
        """Every attribute, declared as a field or not, since the function may read any of them."""
        state: Any = object.__getstate__(value)
        return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}

    def _function(self, name: str, function: Any) -> str:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return f"function({name},{code_digest(code)})" if code else f"function({name})"

    def _member(self, member: Enum, depth: int, seen: _Seen) -> str:
        text = member_text(member)
        if depth < DEEPEST and member is not Argument.default and not _is_importable(type(member)):
            with contextlib.suppress(TypeError):  # Others may have its name.
                return _spell(text, [self._text(member._value_, depth + 1, seen)])
        return text

    def _class(self, kind: type) -> str:
        name = class_text(kind)
        if (
            not _is_importable(kind)
            and kind.__module__ != "builtins"
            and self.local_classes.setdefault(name, weakref.ref(kind))() is not kind
        ):
            raise TypeError(f"two different classes are named {kind.__qualname__}")
        return name


class EqualKeys(ExactKeys):
    """Gives equal values one text, by which they are invalidated together.

    For most values that is their exact text.
    """

    def __init__(self) -> None:
        super().__init__(quick)

    def _items(self, mapping: dict[Any, Any], depth: int, seen: _Seen) -> list[str]:
        return sorted(super()._items(mapping, depth, seen))

    def _function(self, name: str, function: Any) -> str:
        return f"function({name})"

    def _read(self, value: Any, depth: int, seen: _Seen) -> str:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            value = tuple(map(concealed, value._fields, value))
        return super()._read(representative(value), depth, seen)

    def _attributes(self, value: Any) -> dict[str, Any]:
        return compared(value, super()._attributes(value))


def _details(state: dict[str, Any], is_library: bool) -> dict[str, Any]:
    """What a function can read of an object, beyond its parts and a record's attributes."""
    details = {name: repr(state[name]) for name in _DETAILS if name in state}
    # A library keeps its own state under private names, so a public one was assigned.
    return details | {name: state[name] for name in state if is_library and name[:1] != "_"}


def _is_importable(kind: type) -> bool:
    return loaded(kind.__module__, kind.__qualname__) is kind


def _importable_name(function: Any) -> str | None:
    """The name under which every process finds a function, if it has one."""
    if not isinstance(qualname := getattr(function, "__qualname__", None), str):
        return None
    # A method written in C knows its module only through its class.
    module = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
    found = loaded(module, qualname)
    if function is (found.__func__ if isinstance(found, staticmethod | classmethod) else found):
        return escaped(f"{module_name(module)}.{qualname}")
    return None


def _named(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(name, concealed(name, value)) for name, value in pairs]


def _spell(kind: str, items: list[str]) -> str:
    return f"{kind}({','.join(items)})"


_CONTAINERS: Mapping[type, Parts] = {
    OrderedDict: lambda value: _named(value.items()),
    defaultdict: lambda value: (value.default_factory, dict(value)),
    Counter: lambda value: (dict(value),),
    MappingProxyType: lambda value: (dict(value),),
    deque: lambda value: (value.maxlen, *value),
    SimpleNamespace: lambda value: (vars(value),),
    slice: attrgetter("start", "stop", "step"),
    re.Pattern: attrgetter("pattern", "flags"),
    timedelta: attrgetter("days", "seconds", "microseconds"),
    functools.partial: attrgetter("func", "args", "keywords"),
    MethodType: attrgetter("__self__", "__func__"),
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
def _reading(kind: Any) -> tuple[str, Parts, frozenset[str] | None]:
    """How to spell a less common class: its name, its simpler parts, and its cached
    properties, or None if no attribute counts."""
    name = class_text(kind)
    if kind in _CONTAINERS:
        return name, _CONTAINERS[kind], None
    if name in _SPELLED:
        return name, lambda value: (str(value),), None
    if _is_path(kind):  # Its module differs between Pythons.
        return f"pathlib.{kind.__name__}", lambda value: (str(value),), None
    if issubclass(kind, tzinfo):
        return name, _zone, None
    # A numpy scalar that is a float or a str is spelled as one.
    if not issubclass(kind, tuple(_SCALARS)) and (parts := parts_of(kind)):
        return name, parts, None
    properties = {
        attribute
        for base in kind.__mro__
        for attribute, member in vars(base).items()
        if isinstance(member, functools.cached_property)
    }
    return name, _own_parts(kind), frozenset(properties)


def _own_parts(kind: Any) -> Parts:
    """What an instance holds other than in attributes."""
    if issubclass(kind, datetime | time):
        return lambda value: (value.isoformat(), value.fold, value.tzinfo)
    for base, plain in _SCALARS.items():
        if issubclass(kind, base):
            return lambda value: (plain(value),)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        # With the fields, since drivers name every row Row.
        return lambda value: _named(zip(kind._fields, value, strict=True))
    if kind is FunctionType:
        raise TypeError("a lambda or a local function has no name that other processes know")
    if kind.__eq__ is not object.__eq__:
        if hasattr(kind, "__struct_fields__"):
            return lambda value: _named(msgspec.structs.asdict(value).items())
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
    return declared and not is_native(kind)
