"""Groups of arguments that a cache might confuse, and that a function can tell apart."""

import functools
import math
import typing
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pandas

Point = namedtuple("Point", "x y")
Size = namedtuple("Size", "x y")
Level = IntEnum("Level", {"low": 1, "high": 7}, module=__name__)
Colour = StrEnum("Colour", "red", module=__name__)
Plan = Enum("Plan", "free paid", module=__name__)
Seat = Enum("Seat", "free paid", module=__name__)


class Name(str):
    def __repr__(self):
        return f"Name({str(self)!r})"


@dataclass(repr=False)
class Basket:
    net: object
    note: str = field(default="", compare=False)

    @functools.cached_property
    def discount(self):
        return 0

    def __repr__(self):
        return f"Basket({vars(self)})"


def basket_with(**attributes):
    basket = Basket(1)
    vars(basket).update(attributes)
    return basket


HUGE, LONG, ID = 10**47, "x" * 300, UUID(int=7)
NOON, PARIS = datetime(2026, 10, 25, 12, tzinfo=UTC), ZoneInfo("Europe/Paris")
TWICE = datetime(2026, 10, 25, 2, 30, tzinfo=PARIS)

# Different keys in any namespace.
DIFFERENT_KEYS = [
    [-1, -2],  # Their hashes are equal.
    [HUGE + 1, HUGE + 2],
    [2**64, 2**64 + 2**61 - 1, 0],
    [10**700, 10**700 + 1],
    [True, 1],
    [False, None, 0, ""],
    [None, "None", "<None>"],
    ["a", "A", "a ", "a\0"],
    ["a,b", "a%2Cb", ("a", "b"), "(a,b)"],
    ["\u00e9", "e\u0301"],
    [LONG + "a", LONG + "b", "a" + LONG],
    [(1, 2), (2, 1), ((1, 2),), (1, (2,))],
    [(), ((),), "()"],
    [(HUGE + 1, None), (HUGE + 2, None)],
    [(LONG + "a", True), (LONG + "b", True)],
    [(1, True), (1, 1), (True, 1)],
    [Plan.free, Plan.paid, Seat.free],
    [ID, UUID(int=8), 7],
    [date(2026, 1, 1), datetime(2026, 1, 1)],
]
# One key of a namespace, with an entry for each.
EQUAL_KEYS = [
    [7, "7", 7.0, Decimal(7), Level.high],
    [0, 0.0, -0.0],
    [float("inf"), "Infinity"],
    [Decimal("1.0"), Decimal("1.00"), 1],
    [0.5, Decimal("0.5"), "0.5"],
    ["red", Colour.red, Name("red")],
    [ID, str(ID)],
    [date(2026, 1, 1), "2026-01-01"],
    [NOON, NOON.astimezone(PARIS), NOON.astimezone(timezone(timedelta(hours=1)))],
    [TWICE, TWICE.replace(fold=1)],
    [NOON, NOON.astimezone(ZoneInfo("UTC")), *map(pandas.Timestamp(NOON).as_unit, ["s", "us"])],
    [math.nan, -math.nan, "NaN"],
    [b"a", bytearray(b"a")],
    [(1, 2), Point(1, 2), Size(1, 2), (1.0, 2), ("1", 2)],
]
# Only `@cache.cached` takes these.
OTHERS = [
    [[1, 2], (1, 2), deque([1, 2]), [1.0, 2], [True, 2]],
    [[], {}, set(), frozenset(), ()],
    [[HUGE + 1, None], [HUGE + 2, None]],
    [{"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), defaultdict(int, a=1, b=2)],
    [{1: "a"}, {True: "a"}, {"1": "a"}, [1, "a"], [(1, "a")]],
    [{"token": "a"}, {"token": "b"}],
    [{1}, {1.0}, frozenset({1})],
    [float("nan"), float("inf"), "nan", Decimal("NaN")],
    [0.5, Fraction(1, 2), 0.5 + 0j],
    [Basket(1), Basket(1.0), Basket(1, "gift"), basket_with(coupon=5)],
    [Basket(1), basket_with(discount=30), basket_with(discount=0.0)],
    [PurePosixPath("a"), "a", b"a"],
    [timedelta(days=1), timedelta(days=1, microseconds=1)],
    [time(12), time(12, tzinfo=UTC), time(12, fold=1)],
    [range(0), range(1, 1)],
    [int, "int", bool, list[int], list[str], typing.List[int]],  # noqa: UP006
    [{0, 8}, {8, 0}, [{0, 8}, {8, 0}], [{8, 0}, {0, 8}]],
    [basket_with(a=1, b=2), basket_with(b=2, a=1)],
    [numpy.eye(2), numpy.eye(2).T, numpy.eye(2, dtype="f4")],
    [pandas.RangeIndex(2), pandas.Index([0, 1])],
]


def describe(value):
    """All that a function can see of it."""
    if isinstance(value, Basket):
        discount = value.discount
        return f"Basket({discount!r}, {vars(value)})"
    more = getattr(value, "strides", getattr(value, "unit", ""))
    sign = math.copysign(1, value) if isinstance(value, float) else ""
    return f"{type(value).__name__} {value!r} {more}{sign}"
