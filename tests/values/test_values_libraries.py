"""numpy, pandas, time zone libraries and users' own types."""

import gc
import random
import subprocess
import sys
import tracemalloc
from datetime import datetime, time
from decimal import Decimal
from uuid import UUID

import asyncpg.pgproto.pgproto
import markupsafe
import numpy as np
import numpy.typing as npt
import pandas as pd
import pytest
import pytz
from dateutil import parser, tz
from value_samples import PARIS, DataRow, check_round_trip, coder_for, copies, opens, spelled

from tiered import ConfigError, EncodeError, register_type
from tiered._values.coder import Unreadable
from tiered._values.format import Converted
from tiered._values.preview import preview

AMBIGUOUS = datetime(2024, 10, 27, 2, 30)
SCALARS = [
    *(pytz.timezone("Europe/Paris").localize(AMBIGUOUS, is_dst) for is_dst in (True, False)),
    *(AMBIGUOUS.replace(tzinfo=zone) for zone in (pytz.utc, pytz.FixedOffset(90))),
    *(pytz.timezone("Etc/GMT+3"), pytz.timezone("Asia/Tokyo"), time(1, tzinfo=pytz.utc)),
    *(parser.parse(f"2024-01-01T00:00{zone}") for zone in ("Z", "+02:00")),
    *(AMBIGUOUS.replace(tzinfo=zone, fold=1) for zone in (tz.gettz("Europe/Paris"), tz.UTC)),
    *(tz.tzlocal(), markupsafe.Markup("<b>")),
    *(np.float64("nan"), np.float16(1.5), np.longlong(1), np.uint8(255), np.True_, np.str_("")),
    *(np.complex64(1j), np.datetime64("2024-01"), np.timedelta64(1, "h"), np.bytes_(b"a")),
    *(np.dtype("<U3"), pd.NA, pd.NaT, pd.Timedelta(1), pd.Period("2024Q1"), pd.Interval(1, 2)),
    *(pd.Timestamp(1), pd.Timestamp(AMBIGUOUS, tz=PARIS, fold=1)),
]
GRID = np.arange(24.0).reshape(2, 3, 4)
ARRAYS = [
    *(GRID, GRID.T, GRID[:, ::2], GRID.astype(">i2"), np.array(1), np.empty((0, 3))),
    *(np.array(["a", "文字"]), np.array(["a", "文字"], "T"), np.array(["2024-01-01"], "M8[D]")),
    np.ones(2, [("id", "i4"), ("at", "f8", (2,))]),
    np.array([[1, "a"], [None, Decimal(1)]], object),
]
DAYS = pd.date_range("2024-03-30", periods=2, tz="Europe/Paris", name="day")
COLUMNS = {
    "int": [1, 2],
    "text": ["a", None],
    "object": pd.Series(["a", "b"], dtype=object),
    "string": pd.array(["a", None], "string"),
    "nullable": pd.array([1, None], "Int8"),
    "flag": pd.array([True, None]),
    "category": pd.Categorical(["b", None], ["b", "a"], ordered=True),
    "aware": DAYS,
    "naive": DAYS.tz_localize(None),
    "span": DAYS - DAYS[0],
    "month": pd.period_range("2024-01", periods=2, freq="M"),
    "bin": pd.interval_range(0, 2),
}
TABLE = pd.DataFrame(COLUMNS)
FRAMES = [
    *(TABLE, TABLE[:0], TABLE[[]], pd.DataFrame(), TABLE[["int", "int"]], TABLE[["object"]]),
    *(TABLE.set_index(name) for name in COLUMNS),
    *(TABLE.set_index(["int", "aware"]), pd.DataFrame(GRID[0].T[:2], DAYS), TABLE.describe()),
    TABLE.groupby("text").agg({"int": ["min", "max"]}),
    *(TABLE[name] for name in COLUMNS),
    pd.Series([1, 2], name=("a", 1)),
]


@pytest.mark.parametrize("value", SCALARS, ids=lambda value: type(value).__name__)
def test_scalars_are_the_same_and_shared(value):
    check_round_trip(value, type(value))
    check_round_trip({"a": [value, 1]})
    assert coder_for().pack(value)[2] is None


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype))
def test_arrays_are_the_same_and_each_callers_own(array):
    for back in copies(array, npt.NDArray[np.float64]):
        np.testing.assert_array_equal(back, array, strict=True)
        assert back.flags.fnc == array.flags.fnc
        back[...] = np.zeros((), back.dtype)


@pytest.mark.parametrize("table", FRAMES, ids=lambda table: type(table).__name__)
def test_frames_and_series_are_the_same_and_each_callers_own(table):
    table = table.copy()
    table.attrs = {"units": ["kg"]}
    is_frame = type(table) is pd.DataFrame
    check = pd.testing.assert_frame_equal if is_frame else pd.testing.assert_series_equal
    for back in copies(table, type(table)):
        check(back, table, check_exact=True, check_index_type=True)
        assert back.attrs["units"].pop() == "kg"
        back.index.names = ["changed"] * back.index.nlevels
        if back.size:
            back.iloc[0] = back.iloc[-1]


def test_a_large_array_that_appears_twice_comes_back_twice():
    array = np.arange(10_000.0)
    for one, other in copies([[array]] * 2):
        one[0][:] = 0
        assert np.array_equal(other[0], array)


def test_mutable_cells_are_isolated_too():
    frame = pd.DataFrame({"tags": [["a"], []], "n": [1, 2]})
    for value in frame, frame["tags"], frame["tags"].to_numpy():
        for back in copies(value):
            assert np.asarray(back).flat[0].pop() == "a"


@pytest.mark.parametrize(
    "value",
    [
        np.ma.masked_array([1]),
        np.zeros(1, [("a", object)]),
        np.array([ValueError]),
        pd.bdate_range("2024-01-01", periods=2, freq="C", holidays=["2024-01-02"]),
        AMBIGUOUS.replace(tzinfo=tz.tzstr("EST5EDT")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_lose_something_is_left_to_pickle(value):
    with pytest.raises(EncodeError, match="needs pickle"):
        coder_for().pack(value)


@pytest.mark.parametrize(
    "value",
    [
        np.zeros(10_000),
        np.array([f"text {number}" for number in range(1000)], object),
        pd.DataFrame(
            {"n": range(5000), "x": 1.5, "name": pd.Series(map(hex, range(5000)), dtype=object)}
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_size_is_near_the_memory_really_held(value):
    coder = coder_for()
    payload, _, _, size = coder.pack(value)
    tracemalloc.start()
    try:
        kept = [coder.unpack(bytes(bytearray(payload)))[1:3] for _ in range(5)]
        for held, thaw in kept:
            thaw(held)
        gc.collect()
        assert size == pytest.approx(tracemalloc.get_traced_memory()[0] / len(kept), rel=0.2)
    finally:
        tracemalloc.stop()


def test_asyncpgs_uuid_is_a_plain_one_for_everyone():
    for options in {}, {"copy": False}, {"shared": False}:
        value = {"id": asyncpg.pgproto.pgproto.UUID(bytes(16))}
        _, held, thaw, _ = coder_for(**options).pack(value)
        assert (type(thaw), spelled(thaw(held))) == (Converted, spelled({"id": UUID(int=0)}))


def test_bytes_are_never_taken_for_pointers():
    payload = coder_for().pack(np.ones(1, "<u8"))[0]
    with pytest.raises(Unreadable):
        coder_for().unpack(payload.replace(b"<u8", b"|O8"))


def test_mutated_payloads_raise_only_unreadable(recwarn):
    chance, coder = random.Random(1), coder_for()
    payloads = [coder.pack(value)[0] for value in [*SCALARS, *ARRAYS, TABLE, [DataRow(1)]]]
    unreadable = 0
    for _ in range(3000):
        payload = bytearray(chance.choice(payloads))
        payload[-chance.randint(1, len(payload) // 3)] = chance.randrange(256)
        unreadable += not opens(coder, bytes(payload))
    assert unreadable > 1000


def test_a_payload_imports_no_library_and_opens_once_the_program_has():
    script = """
import sys
from tiered._values.coder import Coder, Unreadable
coder, payload = Coder(None, None, copy=True, shared=True), bytes.fromhex(sys.argv[1])
try:
    coder.unpack(payload)
except Unreadable:
    print([name for name in sys.modules if "pytz" in name])
import pytz
print(coder.unpack(payload)[0], [name for name in sys.modules if "adapters." in name])
"""
    payload = coder_for().pack(pytz.timezone("Asia/Tokyo"))[0]
    output = subprocess.check_output([sys.executable, "-c", script, payload.hex()], text=True)
    assert output.splitlines() == ["[]", "Asia/Tokyo ['tiered._values.adapters.pytz']"]


def test_the_command_can_show_such_a_value():
    assert "'id': 7" in repr(preview(coder_for().pack([DataRow(7)])[0]).value)


class Route:
    def __init__(self, stops):
        self.stops = stops

    def __repr__(self):
        return f"Route({self.stops!r})"


def test_a_type_of_the_users():
    register_type(Route, lambda route: route.stops, Route)
    for back in copies({"way": Route(["a", Route([Decimal(1)])])}, dict[str, Route]):
        assert repr(back) == "{'way': Route(['a', Route([Decimal('1')])])}"
        back["way"].stops[1].stops.clear()
    assert coder_for().pack(Route("a"))[2] is not None
    with pytest.raises(EncodeError, match="Detour"):
        coder_for().pack(type("Detour", (Route,), {})([]))


def test_an_immutable_type_is_shared_only_with_immutable_contents():
    register_type(Route, lambda route: route.stops, Route, immutable=True)
    assert coder_for().pack(Route(("a",)))[2] is None
    assert coder_for().pack(Route(["a"]))[2] is not None


def test_another_version_is_a_miss():
    register_type(Route, lambda route: route.stops, Route)
    payload = coder_for().pack(Route([]))[0]
    register_type(Route, lambda route: route.stops, Route, version=2)
    with pytest.raises(Unreadable):
        coder_for().unpack(payload)


def test_a_type_with_no_build_is_converted():
    register_type(Route, lambda route: route.stops)
    _, held, thaw, _ = coder_for().pack([Route(["a"])])
    assert (type(thaw), thaw(held)) == (Converted, [["a"]])


def test_a_wrong_registration_is_named():
    with pytest.raises(ConfigError, match="built into"):
        register_type(Decimal, str, Decimal)
    with pytest.raises(ConfigError, match="takes a class"):
        register_type(Route([]), str, Route)
    register_type(Route, lambda route: route.stops, list)
    with pytest.raises(EncodeError, match="whose build gives a list"):
        coder_for().pack(Route([]))
