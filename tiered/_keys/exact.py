"""Any argument as text, by exact type and value: the keys of `@cache.cached`.

What a namespace takes as a key keeps its usual text, so that a process which never imported the
function can still invalidate it. Everything else is spelled `kind(items)`. No string holds a bare
bracket or comma, and a class's name holds a dot, so no two values share a text.
"""

import contextlib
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
from tiered._keys import spelling
from tiered._keys.alias import is_native
from tiered._keys.code import code_digest
from tiered._keys.details import class_mark, details_of
from tiered._keys.equality import compared, representative
from tiered._keys.libraries import Parts, parts_of
from tiered._keys.spelling import DEEPEST, Digest, class_text, quick, secure
from tiered._keys.text import Argument, key_text, plain_text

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
_NOTES = frozenset({"__orig_class__", "_utcoffset", "_tzname"})

# By name, the classes that keys have named and that cannot be imported.
LocalClasses = dict[str, weakref.ref[type]]


class NoIdentity(TypeError):
    """A call has a key, but state that cannot be spelled may set it apart from others."""


class _Unordered(set[str]):
    """A model's note of which fields were given. Its order would keep all processes apart."""


class Exact(spelling.SharedParts):
    """Spells one value. Raises TypeError if that cannot be told from others by what it holds.

    The `text` leaves out the value's details, such as what a `cached_property` holds. It has to, or
    using an object would change the key that invalidates it.
    """

    has_details = False

    def __init__(self, value: Any, classes: LocalClasses | None = None, digest: Digest = secure):
        self._classes, self._digest = {} if classes is None else classes, digest
        self.text = spelling.shortened(self._text(value, 0), digest)

    def _text(self, value: Any, depth: int) -> str:
        return (self and self.recall(value, depth)) or self.remember(
            value, depth, self._read(value, depth)
        )

    def _read(self, value: Any, depth: int) -> str:
        kind: Any = type(value)
        if kind is str:
            text = spelling.string_text(value, self._digest)
            return f"str({text})" if _lookalike(value) else text
        if kind is int:
            return spelling.int_text(value, self._digest)
        if value is None or kind in (bool, UUID, date):
            return key_text(value)
        if kind is float and value == value:
            return f"float({value!r})"
        if kind in (bytes, bytearray):
            return f"{kind.__name__}({spelling.bytes_text(value, self._digest)})"
        if isinstance(value, Enum):
            return self._member(value, depth)
        if isinstance(value, type):
            return f"type({self._class(value)})"
        if depth >= DEEPEST:
            raise TypeError(f"it nests more than {DEEPEST} deep, or contains itself")
        depth += 1
        if kind is tuple:
            if depth > 1 and len(value) == 2:  # Headers often come as a list of pairs.
                value = value[0], concealed(*value)
            return _spell("", self._each(value, depth))
        if kind is list:
            return _spell("list", self._each(value, depth))
        if kind is dict:
            return _spell("dict", self._items(value, depth))
        return self._uncommon(value, depth) + self._details(depth, details_of, value)

    def _uncommon(self, value: Any, depth: int) -> str:
        kind: Any = type(value)
        if kind is float:
            return "float(nan)"
        if kind in (set, frozenset, _Unordered):
            members = sorted(self._each(value, depth))
            return _spell("frozenset" if kind is frozenset else "set", members)
        if kind is Secret:
            return f"secret(#{secure(self._text(value.value, depth).encode())})"
        if callable(value) and kind is not MethodType and (name := _importable_name(value)):
            return self._function(name, value)
        if (origin := typing.get_origin(value)) is not None:
            return _spell("generic", self._each((origin, *typing.get_args(value)), depth))
        name, parts, properties = _reading(kind)
        items = self._each(parts(value), depth)
        if properties is not None:
            items += sorted(
                f"{key_text(attribute)}({self._text(concealed(attribute, held), depth)})"
                for attribute, held in self._attributes(value).items()
                if attribute not in properties
            )
        text = _spell(name, items)
        if properties is not None and not issubclass(kind, tuple):  # Its parts name its fields.
            text += self._details(depth, class_mark, kind)
        if not kind.__dictoffset__ or kind is SimpleNamespace or name in _SPELLED:
            return text
        return text + self._details(depth, _other_attributes, value, properties)

    def _details(self, depth: int, find: Callable[..., Any], *arguments: Any) -> str:
        self.has_details = self.has_details or bool(find(*arguments))
        return ""

    def _each(self, values: Iterable[Any], depth: int) -> list[str]:
        return [
            (type(value) in (int, str) and plain_text(value, True)) or self._text(value, depth)
            for value in values
        ]

    def _items(self, mapping: dict[Any, Any], depth: int) -> list[str]:
        # As pairs, each of which is a level of its own.
        values = self._each(map(concealed, mapping, mapping.values()), depth + 1)
        names = self._each(mapping, depth + 1)
        return [f"({name},{value})" for name, value in zip(names, values, strict=True)]

    @staticmethod
    def _attributes(value: Any) -> dict[str, Any]:
        """Every attribute, declared as a field or not, since the function may read any of them."""
        state: Any = object.__getstate__(value)
        found = {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}
        if given := found.get("__pydantic_fields_set__"):
            found["__pydantic_fields_set__"] = _Unordered(given)
        return found

    def _function(self, name: str, function: Any) -> str:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return f"function({name},{code_digest(code)})" if code else f"function({name})"

    def _member(self, member: Enum, depth: int) -> str:
        text = spelling.member_text(member)
        if depth < DEEPEST and member is not Argument.default and not _is_importable(type(member)):
            with contextlib.suppress(TypeError):  # Others may have its name.
                return _spell(text, [self._text(member._value_, depth + 1)])
        return text

    def _class(self, kind: type) -> str:
        name = class_text(kind)
        if (
            not _is_importable(kind)
            and kind.__module__ != "builtins"
            and self._classes.setdefault(name, weakref.ref(kind))() is not kind
        ):
            raise TypeError(f"two different classes are named {kind.__qualname__}")
        return name


class _Whole(Exact):
    def _details(self, depth: int, find: Callable[..., Any], *arguments: Any) -> str:
        return f"+{self._text(details, depth)}" if (details := find(*arguments)) else ""


class _Equal(Exact):
    has_details = True  # So that none are looked for.

    def _items(self, mapping: dict[Any, Any], depth: int) -> list[str]:
        return sorted(super()._items(mapping, depth))

    def _function(self, name: str, function: Any) -> str:
        return f"function({name})"

    def _read(self, value: Any, depth: int) -> str:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            value = tuple(map(concealed, value._fields, value))
        return super()._read(representative(value), depth)

    @staticmethod
    def _attributes(value: Any) -> dict[str, Any]:
        return compared(value, Exact._attributes(value))


def equal_text(value: Any) -> str:
    """One text for all equal values, which invalidates them together. Mostly the exact text."""
    return _Equal(value, digest=quick).text


def whole_text(value: Any, classes: LocalClasses | None = None) -> str:
    """The exact text with the details, which is all that a function can see."""
    try:
        return _Whole(value, classes).text
    except TypeError as error:
        raise NoIdentity(error) from None


def state_text(instance: Any, classes: LocalClasses) -> str:
    """`whole_text`, which takes an instance of any Python class for its attributes."""
    with contextlib.suppress(NoIdentity):
        if not is_native(type(instance)):  # type: ignore[arg-type]
            return whole_text((type(instance), Exact._attributes(instance)), classes)
    return whole_text(instance, classes)


def _other_attributes(value: Any, properties: frozenset[str] | None) -> dict[str, Any]:
    """The details in an object's `vars`. With no `properties`, the object is a library's."""
    kind: Any = type(value)
    state, declared = vars(value), _fields(kind) or ()
    if tuple(state) == declared:
        return {}
    details: dict[str, Any] = {name: repr(state[name]) for name in state if name in _NOTES}
    if properties is None:  # A library keeps its own state under private names.
        return details | {name: state[name] for name in state if name[:1] != "_"}
    details |= {name: state[name] for name in state if name in properties - _BOOKKEEPING}
    names = [name for name in state if name not in properties]
    fields = [name for name in declared if name in state]
    if names != fields and names != fields + sorted({*names} - {*fields}):
        details[""] = names
    return details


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
        return spelling.escaped(f"{spelling.module_name(module)}.{qualname}")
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
    """How to spell a less common class: its name, its simpler parts, and the attributes that its
    text leaves out, or None for all of them."""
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
    return name, _own_parts(kind), _BOOKKEEPING | properties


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
        if _fields(kind) is not None and not is_native(kind):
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


@functools.lru_cache(maxsize=512)
def _fields(kind: Any) -> tuple[str, ...] | None:
    """Of a dataclass, an attrs class or a pydantic model."""
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    names = getattr(kind, "__dataclass_fields__", getattr(kind, "__pydantic_fields__", None))
    return None if names is None else tuple(names)
