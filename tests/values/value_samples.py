"""Values and models that the tests of this folder share, and a strict way to compare them."""

import dataclasses
import enum
import ipaddress
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import numpy as np
import pandas as pd
import pydantic
from sqlalchemy import orm

from tiered._values.coder import Coder, Unreadable


class Colour(enum.Enum):
    RED = 1
    GREEN = (2, "green")


class Size(enum.StrEnum):
    SMALL = "s"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Any


@dataclasses.dataclass
class Line:
    sku: str
    tags: list[str]
    note: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Money:
    amount: Decimal
    currency: Any = "EUR"


@dataclasses.dataclass(slots=True)
class Slotted:
    item: Any


class Event(msgspec.Struct, kw_only=True, rename="camel"):
    event_id: int
    detail: Any = None


@attrs.define
class Address:
    street: str
    _floor: Any = 0


class Order(pydantic.BaseModel):
    id: int
    lines: list[Line] = []
    colour: Colour = Colour.RED
    extra: Any = None


class Route:
    """Only pickle takes this and the next."""

    def __init__(self, stops):
        self.stops = stops


class Text(str):
    pass


class Base(orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "row"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


class DataRow(orm.MappedAsDataclass, Base):
    __tablename__ = "data_row"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


Anything = Colour | Size | Access | Point | Line | Money | Slotted | Event | Address | Order | Any

PARIS = ZoneInfo("Europe/Paris")

STANDARD = [
    *(0, False, True, "", b"", [], (), {}, set(), frozenset(), 0.0, -0.0),
    *(float("nan"), float("inf"), 2**63, 2**64, -(2**63) - 1, 10**400, 1 + 2j),
    *("naïve 文字 🙂", "lone \ud800", "\ud83d\ude00", "nul\0", b"\xff\0", bytearray(b"ab")),
    *((1, (2, [3])), {1, "1", (1,)}, frozenset({frozenset({1})}), [None, True, 1, 1.0]),
    {"b": 1, "a": 2},
    {1: "a", 2.5: "b", None: "c", b"k": "d", False: "e"},
    {(1, 2): [1], date(2020, 1, 1): {}, "\ud800": 1, 2**70: 2, "é": [3]},
    *(Decimal("1.10"), Decimal("-0"), Decimal("sNaN"), Decimal("1E+999999"), Fraction(1, 3)),
    *(UUID(int=7), date.min, timedelta.max, timedelta(microseconds=-1), range(1, 10**30, 7)),
    *(time(1, 2, 3, 4), time(1, tzinfo=UTC), time(1, fold=1, tzinfo=PARIS)),
    *(datetime.min, datetime(2024, 1, 1, fold=1), datetime.max.replace(tzinfo=UTC)),
    datetime(2024, 10, 27, 2, 30, tzinfo=PARIS),
    datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    datetime(2024, 1, 1, tzinfo=UTC, fold=1),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-3, seconds=1))),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(microseconds=1))),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(0), "GMT")),
    pydantic.TypeAdapter(datetime).validate_python("2024-01-01T00:00:00+02:00"),
    *(PARIS, UTC, OrderedDict(b=[1], a=2), OrderedDict(a=1), Counter("abb"), Counter({(1,): 0})),
    *(defaultdict(list, a=[1]), defaultdict(None), deque([1, [2]], maxlen=3), deque()),
    *(SimpleNamespace(a=[1], b=2), array("d", [1.5]), array("B")),
    *(Path("/tmp/é"), PurePosixPath("a/\udcff"), PureWindowsPath("C:/Users")),
    *map(ipaddress.ip_address, ["10.0.0.1", "fe80::1%eth0"]),
    *map(ipaddress.ip_network, ["10.0.0.0/8", "2001:db8::/32"]),
    *map(ipaddress.ip_interface, ["10.0.0.1/8", "2001:db8::1/32"]),
]

MODELS = [
    *(Colour.GREEN, Size.SMALL, Access.READ | Access.WRITE, Access(0), Access(9)),
    *(Point(1, 2), Point(1, [2]), Line("a", ["x"], Decimal("1.0")), Money(Decimal(1))),
    *(Money(Decimal(1), ["EUR"]), Slotted(1), Slotted({"a": []}), Address("High St", [1])),
    *(Event(event_id=1), Event(event_id=1, detail=[msgspec.UNSET])),
    *(Order(id=1), Order(id=1, lines=[Line("a", [])], colour=Colour.GREEN, extra=(1, {2}))),
    {Colour.RED: [Order(id=1), None], Money(Decimal(2)): Point(0, 0), Size.SMALL: 1},
]


def coder_for(type=None, codec=None, copy=True, shared=True, **more):
    return Coder(type, codec, copy=copy, shared=shared, **more)


def members(value):
    """What a container or model holds, by place. None for anything else."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, pydantic.BaseModel):
        state = value.__getstate__()
        return [*state.pop("__dict__").items(), *state.items()]
    if dataclasses.is_dataclass(value) or attrs.has(type(value)) or isinstance(value, _RECORDS):
        names = [
            *getattr(value, "__dict__", ()),
            *(name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())),
        ]
        names = [name for name in names if not name.startswith("__") and "cached_hash" not in name]
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return None


_RECORDS = (msgspec.Struct, SimpleNamespace, Route)
_PANDAS = (pd.DataFrame, pd.Series, pd.Index)


def spelled(value):
    """Equal for two values only if their types, order and every detail agree."""
    if isinstance(value, np.ndarray):
        cells = repr(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return np.ndarray, str(value.dtype), value.shape, cells
    if isinstance(value, _PANDAS):
        return type(value), repr(value), [*map(spelled, arrays_in(value))]
    inside = members(value)
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(spelled, value)))
    if inside is None:
        return type(value), repr(value)
    settings = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    return type(value), settings, [(spelled(place), spelled(item)) for place, item in inside]


def arrays_in(table):
    """The very arrays that hold its cells, labels and categories."""
    if isinstance(table, pd.DataFrame):
        parts = [table.columns, *(column for _, column in table.items())]
    elif isinstance(table, pd.MultiIndex):
        parts = table.levels
    elif isinstance(table, pd.Series):
        parts = [table.index, table.array]
    elif isinstance(table.dtype, pd.CategoricalDtype):
        table = getattr(table, "array", table)
        return [table.codes, *arrays_in(table.categories)]
    else:
        return [np.asarray(table)]
    return [cells for part in parts for cells in arrays_in(part)]


def vandalise(value):
    """Edits every mutable part of a value."""
    if isinstance(value, _PANDAS):
        for cells in arrays_in(value):
            with suppress(ValueError):  # pandas 3 hands out read-only views.
                cells.flags.writeable = True
                vandalise(cells)
    elif isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            vandalise(value.flat[0])
        value.flat[0] = value.flat[1]
        vandalise(value.dtype)
    elif isinstance(value, np.dtype) and value.names:
        vandalise(value[-1])
        value.names = [f"{name}!" for name in value.names]
    for _, item in members(value) or ():
        if not (isinstance(item, set) and getattr(value, "model_config", {}).get("frozen")):
            vandalise(item)
    if isinstance(value, dict):
        value["vandal"] = 1
    elif isinstance(value, list | deque | bytearray | array):
        value.append(1)
    elif isinstance(value, set):
        value.add("vandal")
    elif members(value) and not isinstance(value, tuple):
        try:
            setattr(value, members(value)[0][0], "vandal")
        except (AttributeError, TypeError, pydantic.ValidationError):
            return


def hit(held, thaw):
    return held if thaw is None else thaw(held)


def copies(value, type=None, codec=None):
    """What each way of reading gives: local and Redis hits, twice, and with copy=False."""
    payload, held, thaw, _ = coder_for(type, codec).pack(value)
    first, their_held, their_thaw, _ = coder_for(type, codec).unpack(payload)
    yield first
    for _ in range(2):
        yield hit(held, thaw)
        yield hit(their_held, their_thaw)
    yield coder_for(type, codec, copy=False).unpack(payload)[0]


def check_round_trip(value, type=None, codec=None):
    """The value is the same from each tier, whatever earlier callers did to theirs."""
    expected = spelled(value)
    payload, held, thaw, _ = coder_for(type, codec).pack(value)
    first, their_held, their_thaw, _ = coder_for(type, codec).unpack(payload)
    assert spelled(first) == expected
    vandalise(value)
    vandalise(first)
    for _ in range(2):
        for copy in hit(held, thaw), hit(their_held, their_thaw):
            assert spelled(copy) == expected
            vandalise(copy)


def opens(coder, payload):
    try:
        value, held, thaw, _ = coder.unpack(payload)
    except Unreadable:
        return False
    assert type(hit(held, thaw)) is type(value)
    return True
