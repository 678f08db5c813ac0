"""Arguments that a function can tell apart share no value, and equal ones go together."""

import dataclasses
import enum
import functools
import itertools
import math
import os
import typing
from collections import Counter, OrderedDict, namedtuple
from datetime import UTC, datetime
from decimal import Decimal
from types import MappingProxyType
from typing import Annotated, Any, Generic, Literal, NewType, Optional, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import markupsafe
import numpy
import pandas
import polars
import pydantic
import pytest
import pytz

from tiered import Bloom, EncodeError

NINE = datetime(2027, 3, 1, 9, tzinfo=UTC)
AN_ID = UUID(int=7)


class DriverUUID(UUID):
    pass


class Safe(str):
    pass


class Filter(pydantic.BaseModel):
    limit: int = 20


def describe(value):
    more = [getattr(value, name, "") for name in ("model_fields_set", "strides", "unit")]
    more += [getattr(value, "axes", ""), isinstance(value, float) and math.copysign(1, value)]
    return f"{type(value).__name__} {value!r} {more}"


KEYS = [
    [NINE, NINE.astimezone(ZoneInfo("Europe/Paris")), NINE.astimezone(ZoneInfo("Europe/London"))],
    [7, 7.0, Decimal("7.0"), numpy.int64(7)],
    [9.9, Decimal("9.9"), Decimal("9.90")],
    [b"a", bytearray(b"a")],
    [("a", 1), ("a", 1.0)],
    [NINE, NINE.astimezone(ZoneInfo("UTC"))],
    [math.nan, -math.nan],
    [pandas.Timestamp(NINE).as_unit(unit) for unit in ("s", "us")],
]
EXACT = [
    [{"name": 1, "price": 1}, {"price": 1, "name": 1}],
    [AN_ID, DriverUUID(int=7)],
    [Filter(), Filter(limit=20)],
    ["<b>", Safe("<b>")],
    [["x" * 999, 1], ["x" * 999, 1.0]],
    [{0, 8}, {8, 0}],
    [numpy.eye(2), numpy.eye(2).T],
    [pandas.Series([1, 2]), pandas.Series([1, 2], [0, 1])],
    [list[int], typing.List[int]],  # noqa: UP006
]
MIXED = [[7, "7"], [AN_ID, str(AN_ID), DriverUUID(int=7)], ["<b>", Safe("<b>")], [(7,), ("7",)]]


@pytest.fixture
def check(server, node):
    """Each of the equal arguments has its own value, and any of them invalidates all."""

    def check(decorate, call, equals):
        rows = {"version": 0}
        caches = node(server.url), node(server.url)
        here, there = (decorate(cache, rows) for cache in caches)
        for version, changed in enumerate(equals):
            expected = [f"{version} {describe(each)}" for each in equals]
            for function in (here, there, here, there):
                assert [call(function, each) for each in equals] == expected
            rows["version"] += 1
            call(there.invalidate, changed)
            assert caches[0].catch_up()
        return sum(cache.stats().loads for cache in caches)

    return check


def shown(annotation, exact):
    def decorate(cache, rows):
        def show(value):
            return f"{rows['version']} {describe(value)}"

        show.__annotations__ = {} if annotation is None else {"value": annotation}
        return cache.cached(show, name="n") if exact else cache.namespace("n").cached(show)

    return decorate


@pytest.mark.parametrize(
    ("equals", "annotation", "exact"),
    [
        *((each, None, False) for each in KEYS),
        *((each, None, True) for each in KEYS + EXACT),
        *((each, "int | str | UUID | tuple", False) for each in MIXED),
    ],
)
def test_equal_arguments(check, equals, annotation, exact):
    loads = check(shown(annotation, exact), lambda function, value: function(value), equals)
    assert loads == len(equals) ** 2


@pytest.mark.parametrize("exact", [False, True])
def test_the_order_of_keywords(check, exact):
    def decorate(cache, rows):
        def show(**sort):
            return f"{rows['version']} {describe(sort)}"

        return cache.cached(show, name="n") if exact else cache.namespace("n").cached(show)

    assert check(decorate, lambda function, sort: function(**sort), EXACT[0]) == 4


@pytest.mark.parametrize("settings", [{}, {"follow_reads": False}, {"vary_by": lambda: "fr"}])
def test_a_writer_without_the_function_invalidates_every_form(server, node, settings):
    rows = {"version": 0}

    def read():
        cache = node(server.url)  # A new node, which has only Redis to go by.
        cache.namespace("n", **settings)
        return shown(Any, False)(cache, rows)("7")[0], cache.stats().loads

    assert [read(), read()] == [("0", 1), ("0", 0)]
    rows["version"] = 1
    node(server.url).namespace("n").invalidate(7)
    assert read() == ("1", 1)


Level = enum.IntEnum("Level", {"high": 7})


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("annotation", "usual", "other"),
    [
        *((each, 7, "7") for each in (int | str, Any, Literal[7, "7"], "Missing | None", int)),
        *((each, "7", 7) for each in (str, Optional[str], Annotated[str, 1], Literal["7"])),  # noqa: UP045
        (NewType("Zip", str), "7", 7),
        (str, str(AN_ID), AN_ID),
        (UUID, AN_ID, DriverUUID(int=7)),
        (Level, Level.high, 7),
        (int, 7, Level.high),
        (tuple[str, int], ("7", 7), (7, "7")),
        (tuple[str, ...], ("7", "7"), ("7", 7)),
    ],
)
def test_the_annotated_type_shares_the_namespaces_entry(cache, annotation, usual, other, first):
    show, ns = shown(annotation, False)(cache, {"version": 0}), cache.namespace("n")
    ns.set((usual, other)[first], "set")
    for _ in range(2):
        assert [ns.get(other), show(other)] == ["set", f"0 {describe(other)}"]
        assert [ns.get(usual), show(usual)] == ["set", "set"]


def test_the_namespaces_own_reads_do_not_mix_them_up(ns):
    @ns.cached
    def show(value: int | str | float):
        return repr(value)

    assert show(7) == ns.get("7") == ns.get(7.0) == "7"
    assert [show("7"), show(7.0), show(7)] == ["'7'", "7.0", "7"]


UNSET = object()


def test_a_sentinel_default(cached, calls):
    @cached
    def search(text, limit=UNSET, *, page=UNSET):
        calls.append(text)
        return [limit is UNSET, page is UNSET]

    for _ in range(2):
        assert search("a") == search("a", UNSET) == [True, True]
        assert search("a", None) == [False, True]
    search.invalidate("a")
    assert (search("a"), len(calls)) == ([True, True], 3)
    with pytest.raises(TypeError, match="'limit' of"):
        search("a", object())


def test_arrays_functions_and_types(cache, calls):
    show = cache.cached(lambda value: calls.append(1) or repr(value), name="show")
    values = [numpy.arange(3), numpy.arange(3.0), os.path.basename, len, list[int], list[str]]
    assert list(map(show, values * 2)) == list(map(repr, values * 2))
    assert len(calls) == len(values)


@pytest.mark.parametrize("count", [3, 24, 25, 26, 200_000])
def test_any_number_of_arguments(cached, count):
    last = cached(lambda *numbers, **named: (numbers[-1], named["a"]))
    for ending in (0, 1, 0, 1):
        assert last(*range(count), ending, a=1) == (ending, 1)


def test_a_filter_turns_no_form_of_a_key_away(cache, cached):
    settings = {"bloom": Bloom(lambda: [7], capacity=1000)}
    exact = cached == cache.cached
    decorate = (
        cache.cached(name="b", **settings) if exact else cache.namespace("b", **settings).cached
    )
    show = decorate(lambda value: repr(value))
    assert cache.namespace("b").bloom.wait_ready(30)
    assert [show(7), show(7.0), show(8)] == ["7", "7.0", None]


@dataclasses.dataclass
class Login:
    password: str


SECRET = "made-up-123"


@pytest.mark.parametrize(
    ("function", "options", "call"),
    [
        (lambda token: 1, {}, lambda f, s: f(s)),
        (lambda user, apiKey: 1, {}, lambda f, s: f("bob", s + "x" * 999)),
        (lambda *access_tokens: 1, {}, lambda f, s: f("a", s)),
        (lambda **named: 1, {}, lambda f, s: f(page=1, client_secret=s)),
        (lambda headers: 1, {}, lambda f, s: f({"X-Api-Key": s, "Accept": 1.0})),
        (lambda login: 1, {}, lambda f, s: f([Login(s)])),
        (lambda login: 1, {}, lambda f, s: f(namedtuple("Login", "passwd")(s))),
        (lambda db, token: 1, {"key": lambda token: f"user:{token}"}, lambda f, s: f(None, s)),
    ],
)
def test_a_secret_does_not_reach_redis(server, node, function, options, call):
    cache = node(server.url)
    whoami = cache.cached(function, name="whoami", **options)
    for secret in (SECRET, SECRET, SECRET + "4"):
        call(whoami, secret)
    call(whoami.invalidate, SECRET)
    call(whoami, SECRET)
    assert cache.stats().loads == 3
    server.call("CONFIG", "SET", "rdbcompression", "no")
    client = server.client(decode_responses=False)
    stored = b"".join(name + client.dump(name) for name in client.scan_iter())
    assert b"whoami" in stored
    assert SECRET.encode() not in stored


def test_the_namespace_names_a_secret_as_its_function_does(cache):
    whoami = cache.cached(lambda token, max_tokens: "bob", name="whoami")
    assert whoami(SECRET, 100) == cache.namespace("whoami").get((SECRET, 100))
    assert whoami.key(SECRET, 100).endswith(",100)")


@dataclasses.dataclass
class Basket:
    net: int

    @functools.cached_property
    def discount(self):
        return 0


def test_a_cached_property_tells_calls_apart_but_not_their_invalidations(cache, calls, caplog):
    total = cache.cached(lambda basket: calls.append(1) or repr(basket.discount), name="total")
    plain, special, odd = Basket(100), Basket(100), Basket(100)
    special.discount, odd.discount = 30, object()
    assert [total(special), total(plain), total(Basket(100)), len(calls)] == ["30", "0", "0", 2]
    assert total(odd) == repr(odd.discount)
    assert "was not cached" in caplog.text
    cache.namespace("total").invalidate(odd)
    assert [total(special), total(Basket(100)), len(calls)] == ["30", "0", 5]


class Point(namedtuple("Point", "x")):
    pass


def in_units(make):
    first, second = make(), make()
    first.unit, second.unit = "m", "ft"
    return first, second


@pytest.mark.parametrize("make", [lambda: Safe("7"), lambda: Point(7)])
def test_an_attribute_of_a_key_tells_calls_apart_but_not_their_invalidations(make, ns, calls):
    unit = ns.cached(lambda length: calls.append(1) or length.unit)
    assert [unit(each) for each in in_units(make) * 2] == ["m", "ft"] * 2
    assert len(calls) == 2
    unit.invalidate(make())
    assert [unit(each) for each in in_units(make)] == ["m", "ft"]
    assert len(calls) == 4


@pytest.mark.parametrize(
    "make", [OrderedDict, Counter, lambda: functools.partial(len), pandas.DataFrame, polars.Series]
)
def test_an_attribute_assigned_to_a_librarys_object_tells_calls_apart(make, cache, calls):
    unit = cache.cached(lambda table: calls.append(1) or table.unit, name="unit")
    assert [unit(each) for each in in_units(make) * 2] == ["m", "ft"] * 2
    assert len(calls) == 2


class Label(str):
    __slots__ = ("unit",)


def of_table(base, name):
    @dataclasses.dataclass(init=False)
    class Query(base):
        table = name

    return Query()


Pair = namedtuple("Pair", "x y")
NAMESAKES = {
    "rows": [namedtuple("Row", fields)(1, 2) for fields in ("a b", "b a")],
    "modules": [Pair(1, 2), namedtuple("Pair", "y x", module="shop")(1, 2)],
    "int enums": [enum.IntEnum("Status", name)(1) for name in ("open", "shut")],
    "local strings": [of_table(str, name) for name in "ab"],
    "slots": in_units(lambda: Label("7")),
}


def tells_apart(cached, arguments, annotation=Any):
    loads = []

    def place(value: annotation):
        loads.append(value)
        return [each is value for each in arguments].index(True)

    function = cached(place)
    assert [function(each) for each in arguments * 2] == [0, 1, 0, 1]
    assert len(loads) == 2
    function.invalidate(arguments[0])
    assert (function(arguments[0]), len(loads)) == (0, 3)


@pytest.mark.parametrize("case", NAMESAKES)
def test_classes_of_one_name_and_slots_tell_calls_apart(case, cache, ns):
    tells_apart(ns.cached, NAMESAKES[case])
    tells_apart(cache.cached, NAMESAKES[case])


def test_an_annotated_named_tuple_is_not_a_plain_one(ns):
    tells_apart(ns.cached, [Pair("1", 2), ("1", 2)], Pair)


def test_a_local_class_and_what_a_proxy_hides_tell_calls_apart(cache):
    tells_apart(cache.cached(name="a"), [of_table(object, name) for name in "ab"])
    tells_apart(cache.cached(name="b"), [MappingProxyType(kind(a=1)) for kind in (dict, Counter)])


def test_markup_does_not_answer_for_a_plain_string(ns):
    @ns.cached
    def rendered(text: str) -> str:
        return str(markupsafe.escape(text))

    assert [rendered(markupsafe.Markup("<b>")), rendered("<b>")] == ["<b>", "&lt;b&gt;"]


T = TypeVar("T")


@dataclasses.dataclass
class Page(Generic[T]):
    number: int


def test_type_arguments_and_the_offset_of_a_pytz_zone_tell_calls_apart(cache):
    item = cache.cached(lambda page: repr(page.__orig_class__), name="item")
    assert item(Page[int](1)) != item(Page[str](1))
    name = cache.cached(lambda zone: NINE.replace(tzinfo=zone).tzname(), name="zone")
    days = [pytz.timezone("Europe/Paris").localize(datetime(2027, month, 1)) for month in (1, 7)]
    assert [name(day.tzinfo) for day in days] == ["CET", "CEST"]


def test_an_argument_that_shares_its_parts_exponentially_is_refused(cached):
    nested = functools.reduce(lambda part, _: (part, part), range(60), 1)
    with pytest.raises(TypeError, match="repeats shared parts"):
        cached(lambda value: 1)(nested)


def test_endless_tags_are_refused(cache, ns):
    for call in (
        lambda: ns.set(1, 1, tags=itertools.count()),
        lambda: ns.get_or_load(1, str, tags=itertools.count()),
        lambda: cache.namespace("own", tags=lambda key, value: itertools.count()).set(1, 1),
        cache.cached(lambda: 1, tags=itertools.count()),
        cache.cached(lambda: 2, tags=lambda: itertools.count()),
    ):
        with pytest.raises(EncodeError, match="may have 10000 tags"):
            call()


def test_a_value_made_from_an_uncached_call_does_not_outlive_its_invalidation(cache, ns):
    rows, table = {"price": 1}, OrderedDict()
    table.session = object()
    price = cache.cached(lambda table: rows["price"], name="price")
    page = ns.cached(lambda: price(table))
    assert page() == 1
    rows["price"] = 2
    price.invalidate(table)
    assert page() == 2
