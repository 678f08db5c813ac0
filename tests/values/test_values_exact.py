"""The default codec gives back the same value, isolated, or refuses it."""

import enum
import gc
import subprocess
import sys
import tracemalloc
from collections import OrderedDict, defaultdict, deque, namedtuple
from copy import deepcopy
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from value_samples import (
    MODELS,
    PARIS,
    STANDARD,
    Address,
    Anything,
    Colour,
    Event,
    Line,
    Money,
    Order,
    Point,
    Size,
    Slotted,
    Text,
    check_round_trip,
    coder_for,
    hit,
    spelled,
    vandalise,
)

from tiered._base.errors import EncodeError

ZONES = st.sampled_from([None, UTC, PARIS])
HASHABLE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("a é\ud800🙂", max_size=4)
    | st.binary(max_size=4)
    | st.decimals(allow_nan=False)
    | st.uuids()
    | st.datetimes(timezones=ZONES)
    | st.times(timezones=ZONES)
    | st.timedeltas()
    | st.sampled_from([Colour.RED, Size.SMALL]),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
VALUES = st.recursive(
    HASHABLE | st.sets(HASHABLE, max_size=2) | st.builds(bytearray) | st.builds(list),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=3).map(deque),
        inner.map(lambda item: [deepcopy(item) for _ in range(3)]),
        st.dictionaries(st.sampled_from("abc"), inner),
        st.dictionaries(HASHABLE, inner, max_size=3),
        st.dictionaries(HASHABLE, inner, max_size=2).map(OrderedDict),
        st.builds(Line, st.just("a"), st.builds(list), inner),
        st.builds(Money, st.just(Decimal(1)), inner),
        st.builds(Point, st.just(1), inner),
        st.builds(Slotted, inner),
        st.builds(Address, st.just("a"), inner),
        inner.map(lambda item: Event(event_id=1, detail=item)),
        inner.map(lambda item: Order(id=1, extra=item)),
    ),
    max_leaves=8,
)


def row(number):
    return {"id": 1000 + number, "name": f"item {number}", "price": number / 3, "note": None}


@pytest.mark.parametrize("value", STANDARD, ids=lambda value: type(value).__name__)
def test_standard_types_need_no_declaration(value):
    check_round_trip(deepcopy(value))
    check_round_trip({"inside": [deepcopy(value)]})


@pytest.mark.parametrize("value", MODELS, ids=lambda value: type(value).__name__)
def test_declared_models(value):
    check_round_trip(deepcopy(value), Anything)
    check_round_trip([deepcopy(value), deepcopy(value)], list[Anything])


@settings(max_examples=200)
@given(VALUES)
def test_any_supported_value(value):
    check_round_trip([value], Anything)


@pytest.mark.parametrize(
    "odd",
    [None, True, 1.5, 2**64, -(2**63) - 1, "é", "\ud800", b"x", (1,), [1], {"a": 1}, Size.SMALL],
    ids=ascii,
)
def test_one_odd_member_in_a_long_list(odd):
    for usual in 1000, "text", 1.5, None:
        check_round_trip([*[usual] * 40, deepcopy(odd)], Anything)
    for field in row(0):
        check_round_trip([*map(row, range(40)), row(1) | {field: deepcopy(odd)}], Anything)
    check_round_trip([*map(row, range(40)), deepcopy(odd)], Anything)


def test_a_key_that_only_equals_a_str_keeps_its_type():
    check_round_trip([*({"s": 1} for _ in range(40)), {Size.SMALL: 1}], Anything)


def test_values_too_irregular_for_a_copy_plan():
    check_round_trip([[[number]] if number % 3 else {"a": [number]} for number in range(100)])
    check_round_trip({f"a rather long key, number {n}": [n] for n in range(20)} | {"flat": 1})


@pytest.mark.parametrize(
    "value", ["text", (1, (b"x", Decimal(1))), frozenset({UUID(int=1)}), Money(Decimal(1))]
)
def test_deeply_immutable_values_are_shared(value):
    coder = coder_for(Anything)
    payload, held, thaw, _ = coder.pack(value)
    assert (held is value, thaw) == (True, None)
    assert coder.unpack(payload)[2] is None


def test_a_flat_dict_costs_one_shallow_copy():
    coder = coder_for()
    payload, _, thaw, _ = coder.pack(row(1) | {"at": datetime.now(PARIS)})
    assert thaw is dict.copy
    assert coder.unpack(payload)[2] is dict.copy


def test_copy_false_shares_one_object():
    value = {"a": [1]}
    coder = coder_for(copy=False)
    payload, held, thaw, _ = coder.pack(value)
    assert (held is value, thaw) == (True, None)
    first, held, thaw, _ = coder.unpack(payload)
    assert (first, held is first, thaw) == (value, True, None)
    first, held, thaw, _ = coder_for().unpack(payload)
    vandalise(first)
    assert thaw(held) == value


@pytest.mark.parametrize("value", STANDARD + MODELS, ids=lambda value: type(value).__name__)
def test_a_local_namespace_isolates_values_too(value):
    for wrap in (lambda item: item), (lambda item: {"a": item}):
        mine = wrap(deepcopy(value))
        expected = spelled(mine)
        _, held, thaw, _ = coder_for(Anything, shared=False).pack(mine)
        vandalise(mine)
        vandalise(hit(held, thaw))
        assert spelled(hit(held, thaw)) == expected


def test_a_local_namespace_makes_no_payload_and_without_copies_holds_anything():
    payload, held, thaw, _ = coder_for(shared=False).pack({"a": [1]})
    assert (payload, thaw(held)) == (b"", {"a": [1]})

    class Client:
        def __init__(self):
            self.buffer = bytes(100_000)
            self.itself = self

    client = Client()
    payload, held, thaw, size = coder_for(Client, copy=False, shared=False).pack(client)
    assert (payload, held, thaw) == (b"", client, None)
    assert size == pytest.approx(100_000, rel=0.05)
    with pytest.raises(EncodeError):
        coder_for(shared=False).pack(client)


class Rows(list):
    pass


class Zone(tzinfo):
    def utcoffset(self, _):
        return timedelta(0)

    def tzname(self, _):
        return "zone"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"user": [1, Text("hunter2")]}, r"value\['user'\]\[1\] is of type .*Text"),
        ([{"user": Text("hunter2")} for _ in range(30)], r"value\['user'\]\[\.\.\.\] .*Text"),
        (Rows(["hunter2"]), "value is of type .*Rows"),
        ({Text("hunter2"): 1}, r"value\[a key\] .*Text"),
        ({"hunter2@example.org": Rows()}, r"value\[\.\.\.\] .*Rows"),
        ((Line("hunter2", []),), r"value\[0\] .*Name Line in the return annotation or in type="),
        ([enum.Enum("Adhoc", "RED").RED], "Name Adhoc"),
        (namedtuple("Adhoc", "x")(1), "Name Adhoc"),
        ([datetime(2020, 1, 1, tzinfo=Zone())], r"value\[0\]\.tzinfo .*Zone"),
        (ZoneInfo.no_cache("Europe/Paris"), r"ZoneInfo\(key\)"),
        (defaultdict(lambda: "hunter2"), r"dict\(\)"),
        ({"rows": iter([])}, r"value\['rows'\] .*list_iterator"),
        (memoryview(b"hunter2"), "memoryview"),
    ],
)
def test_what_needs_pickle_is_named_by_its_place_but_not_its_content(value, message):
    with pytest.raises(EncodeError, match=message) as caught:
        coder_for().pack(value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("options", [{}, {"codec": "json"}, {"copy": False, "shared": False}])
def test_what_one_caller_uses_up_is_a_type_error(options):
    async def load():
        return 1

    async def stream():
        yield 1

    coroutine = load()
    for value in (n for n in [1]), map(str, [1]), stream():
        with pytest.raises(TypeError, match="into a list"):
            coder_for(**options).pack(value)
    with pytest.raises(TypeError, match="Await it"):
        coder_for(**options).pack(coroutine)
    coroutine.close()


@pytest.mark.parametrize(
    "value",
    [
        row(1),
        row(1) | {"at": datetime(2020, 1, 1), "cost": Decimal(1), "uuid": UUID(int=2**127)},
        list(map(row, range(200))),
        [tuple(row(number).values()) for number in range(100)],
        # Python shares the ints up to 256, and from 3.15 those up to 1024.
        {f"word {number}": number for number in range(2000, 3000)},
        dict.fromkeys(range(2000, 3000), 1.5),
        set(range(2000, 3000)),
        "a" * 10_000 + "🙂",
        ("文字" * 5000, b"x" * 5000),
        [Line(f"sku {number}", ["new"]) for number in range(50)],
        [Order(id=number, lines=[], colour=Colour.RED, extra=1) for number in range(50)],
        [Event(event_id=number, detail=Slotted("text")) for number in range(50)],
        [[number] if number % 2 else {"a": [number]} for number in range(1000)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_size_is_near_the_memory_really_held(value):
    coder = coder_for(Anything)
    payload, _, _, own_size = coder.pack(value)
    size = coder.unpack(payload)[3]
    assert size <= own_size <= size + len(payload)

    def measure():
        copies = [None] * max(3, 100_000 // size)
        gc.collect()  # empties the free lists, which tracemalloc cannot see into
        tracemalloc.start()
        try:
            for index in range(len(copies)):
                _, copies[index], thaw, _ = coder.unpack(bytes(bytearray(payload)))
                hit(copies[index], thaw)
            return tracemalloc.get_traced_memory()[0] / len(copies)
        finally:
            tracemalloc.stop()

    held = min(measure() for _ in range(3))  # What other threads allocate is traced too.
    assert size == pytest.approx(max(held, len(payload)), rel=0.25)


def test_no_model_library_is_imported():
    script = """
import sys
from tiered._values.coder import Coder
coder = Coder(dict[str, int], None, copy=True, shared=True)
coder.unpack(coder.pack({"a": (1,)})[0])
print(*{"pydantic", "pydantic_core", "attr", "attrs", "sqlalchemy", "django"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize("odd", ["é", "\ud800"])
def test_a_long_column_of_text_in_any_script(odd):
    names = [f"имя {number}" for number in range(40)] + [odd]
    check_round_trip([tuple(names), [{"name": name} for name in names]])
