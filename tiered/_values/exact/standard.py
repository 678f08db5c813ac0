"""The built-in and standard-library types, which need no declaration."""

import ipaddress
import re
import sys
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import NoneType, SimpleNamespace
from typing import Any
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import msgspec

from tiered._values import registry
from tiered._values.exact import undeclared
from tiered._values.kind import Copy, Kind, atom, faithful_text
from tiered._values.refusal import Refusal, name_of

_FACTORIES = [None, list, dict, set, int, float, str, bool, tuple, Decimal, Counter, deque]
ZONE_KEY = re.compile(r"[\w+-]{1,32}(/[\w+-]{1,32}){0,3}", re.ASCII)
_MOST_BITS = 1 << 16  # division takes quadratic time
_MOST_COLLISIONS = 256


def stand_in(cls: type) -> Any:
    """The class whose kind stores the instances of this one, if any."""
    if cls is getattr(sys.modules.get("pydantic_core"), "TzInfo", None):
        return ForeignZone
    if undeclared.is_storable(cls):
        return undeclared.Record if issubclass(cls, tuple) else Enum
    return None


class ForeignZone:
    """Stands for pydantic's TzInfo, which every datetime that pydantic parsed has."""


def _text(cls: type) -> Kind:
    return atom(cls, str, lambda text: cls(str.__str__(text)))


def _if_flat(clone: Copy) -> Callable[[Copy], Copy | None]:
    return lambda copy_parts: clone if copy_parts in (list.copy, dict.copy) else None


def _spread(keys: Any) -> Any:
    """The keys, unless so many share a hash that a table of them would take quadratic time."""
    if type(keys) is not list:
        raise TypeError
    if len(keys) > _MOST_COLLISIONS and max(Counter(map(hash, keys)).values()) > _MOST_COLLISIONS:
        raise Refusal(f"has more than {_MOST_COLLISIONS} keys with one hash")
    return keys


def _members(value: set[Any]) -> Any:
    return _spread(list(value))


def _modest(*numbers: int) -> list[int]:
    if any(int.bit_length(number) > _MOST_BITS for number in numbers):
        raise Refusal(f"is made of integers of over {_MOST_BITS} bits")
    return list(numbers)


def _split_clock(value: Any) -> Any:
    zone = value.tzinfo
    plain_zone = zone is None or (
        type(zone) is timezone
        and len(zone.__getinitargs__()) == 1  # type: ignore[attr-defined]
        and not zone.utcoffset(None).microseconds
    )
    if plain_zone and not value.fold:
        return value.isoformat()
    cls: type = type(zone)
    if not (zone is None or cls in LISTED or stand_in(cls) or registry.kind_for(cls)):
        raise Refusal(f"is of type {name_of(cls)}", place=".tzinfo")
    return [value.replace(tzinfo=None).isoformat(), value.fold, zone]


def _clock(cls: Any) -> Kind:
    parse = cls.fromisoformat

    def build(parts: Any) -> Any:
        if type(parts) is str:
            return parse(parts)
        text, fold, zone = parts
        return parse(text).replace(fold=fold, tzinfo=zone)

    return atom(cls, _split_clock, build)


def _build_zone(key: str) -> ZoneInfo:
    if not ZONE_KEY.fullmatch(key):
        raise ValueError
    return ZoneInfo(key)


def _split_zone(zone: ZoneInfo) -> str:
    if zone.key is None or not ZONE_KEY.fullmatch(zone.key) or ZoneInfo(zone.key) is not zone:
        raise Refusal("has a time zone that ZoneInfo(key) does not give")
    return zone.key


def _build_uuid(data: bytes) -> UUID:
    if type(data) is not bytes or len(data) != 16:
        raise ValueError
    value = object.__new__(UUID)  # a third of the constructor's time
    object.__setattr__(value, "int", int.from_bytes(data))
    object.__setattr__(value, "is_safe", SafeUUID.unknown)
    return value


def _split_defaultdict(value: defaultdict[Any, Any]) -> list[Any]:
    if value.default_factory not in _FACTORIES:
        raise Refusal("is a defaultdict with a factory of your own", "Convert it with dict()")
    return [_FACTORIES.index(value.default_factory), dict(value)]


def _build_namespace(parts: dict[str, Any]) -> SimpleNamespace:
    vars(value := SimpleNamespace()).update(dict.items(parts))
    return value


def _build_array(parts: list[Any]) -> Any:
    code, data = parts
    value = array(code, bytes.__bytes__(data))
    if sys.byteorder == "big":
        value.byteswap()
    return value


def _split_array(value: Any) -> list[Any]:
    return [value.typecode, _build_array([value.typecode, value.tobytes()]).tobytes()]


# A kind's place in this list is its code on the wire: add at the end, or raise the format version.
KINDS = [
    Kind(
        dict,  # with keys that MessagePack lacks
        lambda value: [_spread(list(value)), list(value.values())],
        lambda parts: dict(zip(_spread(parts[0]), list.copy(parts[1]), strict=True)),
    ),
    Kind(tuple, list, lambda parts: tuple(list.copy(parts)), frozen=True),
    Kind(set, _members, lambda parts: set(_spread(parts)), copier=_if_flat(set.copy)),
    Kind(frozenset, _members, lambda parts: frozenset(_spread(parts)), frozen=True),
    atom(
        int,  # beyond 64 bits
        lambda value: value.to_bytes(value.bit_length() // 8 + 1, signed=True),
        lambda data: int.from_bytes(bytes.__bytes__(data), signed=True),
    ),
    atom(
        str,  # with lone surrogates
        lambda value: value.encode(errors="surrogatepass"),
        lambda data: data.decode(errors="surrogatepass"),
    ),
    Kind(
        bytearray,
        bytes,
        lambda data: bytearray(bytes.__bytes__(data)),
        atom=True,
        copier=lambda _: bytearray.copy,
    ),
    _text(Decimal),
    atom(UUID, lambda value: value.bytes, _build_uuid),
    atom(date, date.toordinal, date.fromordinal),
    _clock(datetime),
    _clock(time),
    atom(
        timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: timedelta(*list.copy(parts)),
    ),
    atom(
        timezone,
        lambda zone: list(zone.__getinitargs__()),
        lambda parts: timezone(*list.copy(parts)),
    ),
    atom(ZoneInfo, _split_zone, _build_zone),
    atom(
        ForeignZone,
        lambda zone: int(zone.utcoffset(None).total_seconds()),
        lambda seconds: sys.modules["pydantic_core"].TzInfo(seconds),
    ),
    atom(complex, lambda value: [value.real, value.imag], lambda p: complex(*list.copy(p))),
    atom(
        Fraction,
        lambda value: _modest(value.numerator, value.denominator),
        lambda parts: Fraction(*_modest(*list.copy(parts))),
    ),
    atom(
        range,
        lambda value: _modest(value.start, value.stop, value.step),
        lambda parts: range(*_modest(*list.copy(parts))),
    ),
    Kind(
        OrderedDict,
        lambda value: dict(value.items()),
        lambda parts: OrderedDict(dict.items(parts)),
        copier=_if_flat(OrderedDict.copy),
    ),
    Kind(Counter, dict, lambda parts: Counter(dict.copy(parts)), copier=_if_flat(Counter.copy)),
    Kind(
        defaultdict,
        _split_defaultdict,
        lambda parts: defaultdict(_FACTORIES[parts[0]], dict.copy(parts[1])),
    ),
    Kind(
        deque,
        lambda value: [value.maxlen, list(value)],
        lambda parts: deque(list.copy(parts[1]), parts[0]),
    ),
    Kind(SimpleNamespace, vars, _build_namespace, fields=()),
    Kind(array, _split_array, _build_array, atom=True, copier=lambda _: array.__copy__),
    *(atom(cls, faithful_text, cls) for cls in (PurePosixPath, PureWindowsPath, type(Path()))),
    *map(_text, (ipaddress.IPv4Address, ipaddress.IPv6Address)),
    *map(_text, (ipaddress.IPv4Network, ipaddress.IPv6Network)),
    *map(_text, (ipaddress.IPv4Interface, ipaddress.IPv6Interface)),
    atom(msgspec.UnsetType, lambda _: None, lambda _: msgspec.UNSET),
    undeclared.MEMBER,
    undeclared.RECORD,
]
LISTED: set[type] = {list, float, bytes, bool, NoneType, *(kind.cls for kind in KINDS)}
