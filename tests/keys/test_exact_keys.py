"""The keys of `@cache.cached`: by exact type and value, or refused."""

import contextlib
import copy
import dataclasses
import enum
import functools
import io
import ipaddress
import math
import operator
import pickle
import re
import threading
import typing
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import MappingProxyType, SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import numpy
import pandas
import polars
import pydantic
import pytest
from google.protobuf import struct_pb2, wrappers_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

from tiered import Cache
from tiered._keys.alias import alias_of
from tiered._keys.exact import Exact, equal_text, whole_text
from tiered._keys.text import key_text

Pair = namedtuple("Pair", "a b")


def text(value):
    return Exact(value).text


class One(enum.IntEnum):
    one = 1


class Name(str):
    pass


@dataclasses.dataclass
class Query:
    term: object
    page: int = dataclasses.field(default=1, compare=False)

    @functools.cached_property
    def lock(self):
        return threading.Lock()


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    term: object


@attrs.frozen(cache_hash=True)
class Attributed:
    term: object


class Struct(msgspec.Struct):
    term: object


class Model(pydantic.BaseModel, extra="allow"):
    term: object = 1
    _hidden: int = 0


def having(record, **attributes):
    for name, value in attributes.items():
        setattr(record, name, value)
    return record


def fields(**given):
    (message := struct_pb2.Struct()).update(given)
    return message


def frames():
    days = pandas.date_range("2024", periods=2)
    columns = [
        *([1, 2], [2, 1], [1.0, 2.0], ["1", "2"], ["1", None], [1, "2"], [[1], [2]], days),
        *(days + pandas.Timedelta(1), days.tz_localize("UTC"), days.tz_localize("Europe/London")),
        *(days.to_period(), days - days[0], pandas.interval_range(0, 2)),
        *(pandas.array([each, None], "Int64") for each in (2**60, 2**60 + 1, 0, None)),
        *(pandas.Categorical([1, 2], each) for each in ([1, 2], [2, 1], [1, 2, 3])),
        *(numpy.array([1, each], object) for each in (None, pandas.NA, pandas.NaT, days[0], True)),
    ]
    table = pandas.DataFrame({"a": [1, 2]})
    yield from (pandas.DataFrame({"a": column}) for column in columns)
    yield from (table.add_prefix("b"), table[::-1][::-1].set_axis([1, 2]), table.rename_axis("a"))
    yield from (table["a"], table["a"].rename("b"), table.index, table.set_index([days, "a"]))
    yield from (having(table.copy(), attrs={"unit": "kg"}), table[[]], table[[]][:1])
    nanoseconds = [polars.Series([each]).cast(polars.Datetime("ns")) for each in (1, 2)]
    categories = [polars.Series([each], dtype=polars.Categorical) for each in "ab"]
    for column in [1], [1.0], [None], ["a"], [[1]], [{"b": 1}], *nanoseconds, *categories:
        yield polars.DataFrame({"a": column})
    yield from (polars.DataFrame({"b": [1]}), polars.Series("a", [1]))
    yield from (polars.DataFrame({"a": each.implode()}) for each in nanoseconds)


def distinct_values():
    moment = datetime(2026, 10, 25, 2, 30)
    zones = [UTC, timezone(timedelta(hours=2)), ZoneInfo("Europe/Paris"), ZoneInfo("Europe/Rome")]
    return [
        *(1, True, 1.0, "1", b"1", bytearray(b"1"), 1 + 0j, Decimal(1), Fraction(1), One.one),
        *(Name("1"), having(Name("1"), language="en"), Decimal("1.0"), "float(1.0)", "str(1)"),
        *(0, False, 0.0, -0.0, float("nan"), float("inf"), "", b"", None, "None", ..., range(0)),
        *((), [], {}, set(), frozenset(), deque(), deque(maxlen=1), OrderedDict(), Counter()),
        *(defaultdict(int), defaultdict(list), MappingProxyType({}), SimpleNamespace(), [[]]),
        *((1, 2), [1, 2], [2, 1], Pair(1, 2), {1: 2}, {2: 1}, [(1, 2)], {(1, 2)}, slice(1, 2)),
        *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), b"x" * 999, b"x" * 1000, 10**300),
        *(str(10**300), UUID(int=1), str(UUID(int=1)), moment.date(), "2026-10-25", moment),
        *(moment.replace(fold=1), *(moment.replace(tzinfo=zone) for zone in zones), *zones),
        *(time(1), time(1, tzinfo=UTC), timedelta(1), timedelta(0, 1), Path("1"), int, Query),
        *(PurePosixPath("1"), ipaddress.ip_address(1), re.compile("1"), re.compile("1", re.I)),
        *(Query(1), Query(True), Query(1, page=2), having(Query(1), tenant="a"), Slotted(1)),
        *(Slotted(1.0), Attributed(1), Attributed("1"), Struct(1), Struct([1]), Model()),
        *(Model(term=1), Model(term=2), Model(other=1), having(Model(), _hidden=1)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"token": "a"}, {"token": "b"}, {"token": 1}),
        *(numpy.int64(1), numpy.int32(1), numpy.float64(1), numpy.bool_(1), numpy.array(1)),
        *(numpy.zeros(4), numpy.zeros((2, 2)), numpy.zeros(4, int), numpy.array([1, "a"], object)),
        *(numpy.arange(9999), numpy.arange(9999)[::-1], numpy.datetime64(1, "s"), numpy.mean),
        *(len, str.lower, str.upper, having, functools.partial(having, 1)),
        *(list[int], list[str], int | None, typing.Literal[1], typing.Literal["1"], type(None)),
        *frames(),
        *(wrappers_pb2.Int32Value(value=1), wrappers_pb2.Int64Value(value=1), fields(a=1)),
        *(wrappers_pb2.Int32Value(value=2), fields(), fields(a="1")),
        *(Model.model_validate, Model(term=1).model_dump, Model(term=2).model_dump),
    ]


@pytest.mark.parametrize(
    "nest", [lambda v: v, lambda v: (v, 0), lambda v: {"a": [Query((v,))]}], ids=["0", "1", "4"]
)
def test_values_differ_by_type_at_any_depth_and_equal_ones_agree(nest):
    values = [nest(value) for value in distinct_values()]
    texts = [text(value) for value in values]
    assert [each for each, count in Counter(texts).items() if count > 1] == []
    assert texts == [text(nest(value)) for value in distinct_values()]
    aliases = [alias for value in values if (alias := alias_of(value)) is not None]
    assert len(set(aliases)) == len(aliases)


def pickled(value):
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # Or it would also show which parts are one object.
    pickler.dump(value)
    return file.getvalue()


# Each may give an equal value that is represented in another way.
REMAKES = [
    copy.deepcopy,
    lambda v: v[::-1][::-1],
    lambda v: type(v)(reversed(list(v))),
    lambda v: v.T.copy().T,
    lambda v: numpy.broadcast_to(v, v.shape) if type(v) is numpy.ndarray else v,
    lambda v: v.repeat(2)[::2],
    lambda v: v.set_axis(v.index.to_numpy()),
    lambda v: v.set_flags(allows_duplicate_labels=False),
    lambda v: v.append(v[-1:].set_levels(v.levels[1] + 5, level=1))[:-1],
    lambda v: v.set_sorted() if v.is_sorted() else v,
    lambda v: polars.concat([v[:1], v[1:]], rechunk=False),
    lambda v: v.as_unit("ms"),
    lambda v: -v,
    lambda v: typing.List[v.__args__],  # noqa: UP006
    lambda v: next(iter(v)),
]
VIEWS = [
    repr,
    lambda v: pickled(v) if isinstance(v, float | complex | set | Query) else None,
    *map(operator.attrgetter, ["strides", "flags", "unit", "axes", "levels", "values.strides"]),
    operator.methodcaller("n_chunks"),
]


def attempts(functions, value):
    for function in functions:
        with contextlib.suppress(Exception):
            yield function(value)


def test_what_a_function_can_tell_apart_has_two_whole_texts():
    square, days = numpy.arange(4).reshape(2, 2), pandas.date_range("2024", periods=2)
    values = [math.nan, complex(math.nan, 1), {0, 8}, frozenset({0.0, 8}), list[int], tuple[int]]
    values += [square, square[0], days[0], days[1] - days[0], pandas.RangeIndex(0, 3, 2)]
    values += [pandas.RangeIndex(0, 4, 2), pandas.Series([1, 2]), pandas.DataFrame(square)]
    values += [pandas.MultiIndex.from_arrays(square), polars.Series([1, 2])]
    values += [having(Query(1), a=1, b=2), having(Query(1), b=2, a=1)]
    seen, texts = {}, set()
    values += [each for value in values for each in attempts(REMAKES, value)]
    for value in values:
        with contextlib.suppress(TypeError):
            view = re.sub(r"OWNDATA : \w+", "", repr(list(attempts(VIEWS, value))))
            assert seen.setdefault(whole_text([value]), view) == view
            texts.add(text(value))
    assert len(seen) > len(texts) + 20


def test_ordinary_values_have_no_details():
    tables = pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]}), polars.DataFrame({"a": [2, 1]})
    values = {1, 2}, math.nan, numpy.eye(2), Query(1), Model(term=1, a=1, b=2), list[int], *tables
    assert not Exact(values).has_details


def test_how_a_frame_or_a_message_was_put_together_does_not_count():
    table = pandas.DataFrame({"a": [1, 2], "b": [3, 4], "c": pandas.array([1, None])})
    other = pandas.DataFrame({"a": [1, 2]}).assign(b=[3, 4], c=pandas.array([1, 7]))
    other.loc[1, "c"] = None
    assert text(table) == text(other)
    table = polars.DataFrame({"a": ["x", None, "z"]})
    assert text(table) == text(polars.concat([table[:1], table[1:]], rechunk=False))
    names = dict.fromkeys("abcdefghij", 1)
    assert text(fields(**names)) == text(fields(**dict(reversed(names.items()))))
    assert b"hunter2".hex() not in text([fields(a="hunter2"), polars.Series(["hunter2"])])


def test_a_cached_function_takes_frames_and_is_invalidated_by_equal_ones():
    with Cache("memory://") as cache:

        @cache.cached
        def total(table: pandas.DataFrame | polars.DataFrame) -> int:
            return int(table["tea"].sum())

        for library in pandas, polars:
            totals = [total(library.DataFrame({"tea": [1, each]})) for each in (2, 2, 3)]
            total.invalidate(library.DataFrame({"tea": [1, 2]}))
            assert [*totals, total(library.DataFrame({"tea": [1, 2]}))] == [3, 3, 4, 3]
        assert cache.stats().loads == 6


class DriverUUID(UUID):
    pass


EQUALS = [
    [1, 1.0, Decimal("1.00"), Fraction(1), One.one, numpy.int8(1), numpy.float32(1)],
    [True, numpy.bool_(True)],
    [0, -0.0],
    [9.9, Decimal("9.9"), Decimal("9.90"), numpy.float64(9.9)],
    ["1", Name("1"), numpy.str_("1")],
    [b"1", bytearray(b"1")],
    [UUID(int=1), DriverUUID(int=1)],
    [datetime(2027, 1, 1, 9, tzinfo=UTC), datetime(2027, 1, 1, 10, tzinfo=ZoneInfo("Europe/Rome"))],
    [datetime(2027, 1, 1, 9), datetime(2027, 1, 1, 9, fold=1)],
    [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}, OrderedDict(b=2, a=1), Counter("bab")],
    [(1, 2), Pair(1, 2)],
    [{1}, frozenset([1.0])],
    [Model(), Model(term=1)],
    [Query(1), Query(1, page=2), having(Query(1.0), tenant="a")],
]


@pytest.mark.parametrize("nest", [lambda v: v, lambda v: {"a": [Query((v,))], "long": "x" * 999}])
def test_equal_values_have_one_name_to_be_invalidated_by(nest):
    names = [{equal_text(nest(value)) for value in group} for group in EQUALS]
    assert [len(each) for each in names] == [1] * len(EQUALS)
    assert len(set.union(*names)) == len(EQUALS)
    assert len({text(nest(value)) for group in EQUALS for value in group}) == sum(map(len, EQUALS))


def test_what_a_record_has_worked_out_does_not_count():
    query, attributed = Query(1), Attributed(1)
    before = text((query, attributed))
    assert query.lock
    hash(attributed)
    assert text((query, attributed)) == before


@pytest.mark.parametrize("key", [7, "bob", None, (7, "a b", False), UUID(int=5), date(2026, 1, 2)])
def test_ordinary_keys_keep_their_text(key):
    assert text(key) == key_text(key)


@dataclasses.dataclass(eq=False)
class ByIdentity:
    term: int = 1


@dataclasses.dataclass
class Rows(list):
    term: int = 1


class Equal:
    def __eq__(self, other):
        return True


class Shifting(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        Equal(),
        ByIdentity(),
        Rows(),
        Query(threading.Lock()),
        having(Query(1), connection=object()),
        pydantic.SecretStr("hunter2"),
        datetime(2026, 1, 2, tzinfo=Shifting()),
        iter([1]),
        numpy.ma.array([1]),
        polars.LazyFrame(),
        pandas.Series([object()]),
        numpy.array([object()]),
        [].append,
        defaultdict(lambda: 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_has_more_to_it_than_its_value_is_refused(value):
    with pytest.raises(TypeError) as caught:
        text([value])
    assert not re.search("0x|hunter2", str(caught.value))


def test_cycles_are_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(TypeError, match="64 deep, or contains itself"):
        text(loop)


@pytest.mark.parametrize(
    "double", [lambda x: [x, x], lambda x: (x, x), lambda x: {"a": x, "b": x}, lambda x: Pair(x, x)]
)
def test_parts_that_are_shared_exponentially_are_refused(double):
    few, many = (functools.reduce(lambda x, _: double(x), range(n), 1) for n in (8, 28))
    with Cache("memory://") as cache:
        function = cache.cached(name="doubled")(lambda x: 1)
        assert function(few) == 1
        for call in function, function.invalidate:
            with pytest.raises(TypeError, match="repeats shared parts"):
                call(many)
    assert text(few) == text(eval(repr(few)))


def test_two_classes_of_one_name_are_not_confused():
    def make():
        class Table:
            pass

        return Table

    classes, first = {}, make()
    assert Exact(first, classes).text == Exact(first, classes).text
    with pytest.raises(TypeError, match="two different classes"):
        Exact(make(), classes)


def identity(value):
    if isinstance(value, dict):
        return dict, tuple(map(identity, value.items()))
    if isinstance(value, frozenset):
        return frozenset, frozenset(map(identity, value))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(identity, value))
    return type(value), repr(value)


ATOMS = st.sampled_from([0, 1, True, 1.0, "1", b"1", None, "", ",", "(", ")", "list", "list()"])
VALUES = st.recursive(
    ATOMS | st.text("(),1%", max_size=3),
    lambda items: (
        st.lists(items, max_size=2)
        | st.lists(items, max_size=2).map(tuple)
        | st.frozensets(ATOMS, max_size=2)
        | st.dictionaries(ATOMS, items, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=10, max_size=20))
def test_distinct_arguments_never_collide(values):
    values += [text(value) for value in values]
    pairs = {(text(value), identity(value)) for value in values}
    assert len(pairs) == len(dict(pairs)) == len(set(map(identity, values)))
