"""The spelling of keys: stable, safe in Redis, and never the same for two keys."""

import enum
import hashlib
import itertools
import re
from collections import namedtuple
from datetime import date, datetime, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tiered._keys.alias import alias_of
from tiered._keys.exact import Exact
from tiered._keys.text import argument_text, key_text, key_texts, name_text, plain_text, unsealed


class Order(enum.Enum):
    active = 1
    closed = 2


class User(enum.Enum):
    active = 1


class Size(enum.IntEnum):
    one = 1


class Colour(str, enum.Enum):  # noqa: UP042 - this kind prints its name, not its value.
    red = "r"


class Access(enum.Flag):
    read = 1
    write = 2


class Loud(str):
    def __str__(self):
        return self.upper()


def sha256(data):
    return hashlib.sha256(data).hexdigest()[:32]


AN_ID = UUID(int=2**100 + 1)
LONG = b"x" * 48 + b"#" + sha256(b"\1" + b"x" * 1000).encode()


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (7, "7"),
        ("7", "7"),
        (-7, "-7"),
        ("user:42 Ünal/東京*", "user:42 Ünal/東京*"),
        ("", "<>"),
        (None, "<None>"),
        (True, "<True>"),
        ("<None>", "%3CNone>"),
        ("{a}\0%\ud800\x1b", "%7Ba%7D%00%25%ED%A0%80%1B"),
        ((), "()"),
        (("a,b", (7, None)), "(a%2Cb,(7,<None>))"),
        (namedtuple("Pair", "a b")(1, 2), "(1,2)"),
        (AN_ID, "00000010-0000-0000-0000-000000000001"),
        (date(2026, 1, 2), "2026-01-02"),
        (datetime(2026, 1, 2), "2026-01-02T00:00:00"),
        (Order.active, "<test_key_texts.Order.active>"),
        (Access.read | Access.write, "<test_key_texts.Access.3>"),
        (Size.one, "1"),
        (Colour.red, "r"),
        (Loud("a"), "a"),
        ("x" * 200, "x" * 200),
        ("x" * 1000, "x" * 48 + "#94a44be00a9e4a4991720b7c9dd4e0d1#" + sha256(b"\0" + LONG)),
        (datetime(2026, 1, 2, 1, tzinfo=ZoneInfo("Europe/Paris")), "2026-01-02T00:00:00+00:00"),
        (datetime.min.replace(tzinfo=timezone.max), "0001-01-01T00:00:00+23:59"),
        (Decimal("9.90"), "9.9"),
        (Decimal("7.00"), "7"),
        (Decimal("0.10000000000000000000000000000000010"), "0.1000000000000000000000000000000001"),
        (Decimal("1e999999999"), "1E+999999999"),
        (numpy.int64(7), "7"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_spelling_is_fixed(key, text):
    assert key_text(key) == text


@pytest.mark.parametrize("key", [1.0, b"a", [1], {"a": 1}, frozenset(), object(), (1, (2.0,))])
def test_other_types_are_refused(key):
    with pytest.raises(TypeError, match="a key is a str, int"):
        key_text(key)
    with pytest.raises(TypeError, match="a key is a str, int"):
        key_texts([1, key])


def test_a_functions_arguments_may_also_be_floats_and_bytes():
    key = (7.0, 9.9, 1e-30, float("inf"), b"\x01", memoryview(b"\x01"))
    assert argument_text(key) == "(7,9.9,1E-30,Infinity,bytes(01),bytes(01))"


def test_a_huge_int_is_not_written_in_decimal():
    assert unsealed(key_text(10**5000)) == "#c95c0b4b7a2722d953bdbab52c43ecb7"


@pytest.mark.parametrize("spell", [argument_text, lambda key: Exact(key).text])
@pytest.mark.parametrize(
    "make",
    [
        lambda end: "x" * 300 + end,
        lambda end: "%" * 100 + end,
        lambda end: ("x" * 300 + end, 1),
        lambda end: (*["x" * 50] * 5, end),
        lambda end: (("x" * 300 + end,), *["x" * 50] * 5),
        lambda end: b"x" * 300 + end.encode(),
        lambda end: 10**5000 + ord(end),
    ],
)
def test_long_keys_stay_apart_whatever_xxhash_makes_of_them(monkeypatch, spell, make):
    monkeypatch.setattr("tiered._keys.ends.quick", lambda data, seed: "0" * 32)
    assert unsealed(argument_text(make("a"))) == unsealed(argument_text(make("b")))
    assert spell(make("a")) != spell(make("b"))


def test_nesting_has_a_limit():
    key = ()
    for _ in range(63):
        key = (key,)
    assert key_text(key).startswith("((((")
    with pytest.raises(TypeError, match="64 deep"):
        key_text((key,))


@pytest.mark.parametrize("digits", [198, 199, 200, 201, 600])
def test_a_long_int_is_still_its_digits(digits):
    for number in (10**digits - 1, 1 - 10**digits):
        assert key_text(number) == key_text(str(number)) == key_texts([number])[0]


def meaning(key):
    """Keys name one entry if and only if their meanings are equal."""
    if isinstance(key, tuple):
        return tuple(map(meaning, key))
    if key is None or isinstance(key, bool | Order | User | Access):
        return repr(key), ...
    if isinstance(key, enum.Enum):
        return str(key.value)
    return key.isoformat() if isinstance(key, date) else f"{key!s}"


PIECES = ["", "a", ":", ",", "(", ")", "%", "%2C", "<", ">", "#", "{", "\0", "1", "None", "é"]
ATOMS = [
    *map("".join, itertools.product(PIECES, repeat=2)),
    *(0, 1, 11, -1, True, False, None, AN_ID, AN_ID.int, date(2026, 1, 2), datetime(2026, 1, 2)),
    *(Order.active, Order.closed, User.active, Size.one, Colour.red, Access(0), Access(3)),
    *("%@", "x" * 47 + "%@" * 99),
    *("x" * length + end for length in (198, 199, 200, 100_000) for end in "ab%é"),
]


def assert_sound(keys):
    by_text, by_meaning, by_alias = {}, {}, {}
    for key in keys:
        text = key_text(key)
        assert 0 < len(text.encode()) <= 233
        assert not re.search(r"%@|[{}\x00-\x1f\x7f-\x9f]", text)
        assert by_text.setdefault(text, meaning(key)) == meaning(key)
        assert by_meaning.setdefault(meaning(key), text) == text
        if (alias := alias_of(key)) is not None:
            texts = text, Exact(key).text
            assert by_alias.setdefault(alias, texts) == texts


def test_awkward_keys_never_collide():
    some = PIECES + ATOMS[256:274]
    keys = [*ATOMS, *((atom,) for atom in ATOMS), *itertools.product(some, repeat=2)]
    keys += [((a,), b) for a in PIECES for b in PIECES] + [(pair,) for pair in keys[-300:]]
    # A string that is spelled like another key's text is the likeliest to be taken for it.
    assert_sound(keys + [key_text(key) for key in keys])


KEYS = st.recursive(
    st.sampled_from(ATOMS) | st.text(st.characters()) | st.integers() | st.uuids() | st.dates(),
    lambda items: st.lists(items, max_size=4).map(tuple),
    max_leaves=8,
)


@settings(max_examples=100)
@given(st.lists(KEYS, max_size=12))
def test_distinct_keys_never_collide(keys):
    assert_sound(keys + key_texts(keys))


@given(
    st.lists(st.integers())
    | st.lists(st.sampled_from(["a", "b-c", "", "%", "é" * 150, "x" * 201]))
    | st.lists(st.sampled_from([1, True, "1", Size.one]))
)
def test_bulk_texts_are_the_single_ones(keys):
    assert key_texts(iter(keys)) == [key_text(key) for key in keys]


def test_an_alias_keeps_no_large_key_alive():
    for key in ("x" * 2000, ("x" * 200,) * 10, tuple(range(1000)), 10**3000, (10**3000,)):
        assert alias_of(key) is None


def test_names_stay_apart_and_hold_no_separator():
    names = ["a:b", "a%3Ab", "{a}", "a", ":" * 100, ":" * 101, "n" * 500]
    texts = {name_text(name) for name in names}
    assert len(texts) == len(names)
    assert not re.search("[:{}]", "".join(texts))


@given(KEYS)
@example((7, "a b", None, True, AN_ID))
@example(("7", ""))
def test_the_shortcut_spells_as_the_long_way_does(key):
    assert plain_text(key, False) in (None, key_text(key))
    assert plain_text(key, True) in (None, Exact(key).text)
