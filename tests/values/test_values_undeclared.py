"""Enums and named tuples come back with no declaration, if every process can find their class."""

import enum
import importlib.util
import sys
import types
from collections import namedtuple
from http import HTTPStatus

import pytest
from value_samples import Access, Colour, Point, Size, check_round_trip, coder_for, hit

from tiered._values.coder import Unreadable


@pytest.mark.parametrize(
    "value",
    [
        Colour.RED,
        [HTTPStatus.OK, Size.SMALL, Access(3)],
        {Colour.RED: Point(1, 2), Point(3, 4): {Colour.RED}},
        Point([1], {"colour": Colour.RED}),
        [Point([], [])] * 30,
    ],
)
@pytest.mark.parametrize("type", [None, object])
def test_they_come_back_the_same(value, type):
    check_round_trip(value, type)


@pytest.fixture
def release(monkeypatch):
    """Makes the module `states` anew, with this class in it."""

    def load(cls):
        cls.__module__ = "states"
        module = types.ModuleType("states")
        module.State = cls
        monkeypatch.setitem(sys.modules, "states", module)
        return cls

    return load


def from_another_process(value):
    """The payload, with a fingerprint that this process has never seen under that name."""
    payload = coder_for().pack(value)[0]
    start = payload.index(b"states:State:") + len(b"states:State:")
    return payload[:start] + b"0" * 16 + payload[start + 16 :]


def test_a_class_of_another_shape_is_a_miss(release):
    old = release(namedtuple("State", "x y"))
    payload = coder_for().pack(old(1, 2))[0]
    new = release(namedtuple("State", "y x"))
    assert coder_for().pack(new(1, 2))[0] != payload
    with pytest.raises(Unreadable):
        coder_for().unpack(from_another_process(new(1, 2)))


def test_a_local_copy_outlives_a_reload(release):
    old = release(enum.Enum("State", "NEW"))
    irregular = [[old.NEW] if number % 2 else {} for number in range(60)]
    _, held, thaw, _ = coder_for().pack(irregular)
    release(enum.Enum("State", "PAID"))
    assert hit(held, thaw) == irregular


def test_a_label_imports_nothing(release, tmp_path, monkeypatch):
    payload = from_another_process(release(enum.Enum("State", "NEW")).NEW)
    (tmp_path / "states.py").write_text("raise SystemExit")
    spec = importlib.util.spec_from_file_location("states", tmp_path / "states.py")
    lazy = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    sys.modules["states"] = lazy
    with pytest.raises(Unreadable):
        coder_for().unpack(payload)
    del sys.modules["states"]
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unreadable):
        coder_for().unpack(payload)
