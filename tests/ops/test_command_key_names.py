from enum import Enum

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tiered import ConfigError
from tiered._keys.exact import Exact
from tiered._keys.text import key_text
from tiered._tools.operator.key_names import readings, shown, written


class Plan(Enum):
    free = 1


awkward = st.text(
    st.sampled_from("a7 ,()<>#%2C{}'\"\\.\n\x1b\xa0\u200b\u202e\ud800é😀"), max_size=9
)
strings = awkward | st.text() | awkward.map(lambda text: text * 40)
atoms = strings | st.integers() | st.uuids() | st.dates() | st.sampled_from([None, True, Plan.free])
keys = st.recursive(atoms, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=6)
arguments = st.recursive(
    atoms | st.floats() | st.binary() | st.decimals(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=300)
@given(
    keys.map(key_text)
    | st.tuples(arguments).map(lambda key: Exact(key).text)
    | arguments.map(lambda key: Exact(key).text)
)
@example(key_text(('"' + "\u2028" * 40,)))
@example(key_text(("0" * 16 + '"' + "\u2028" * 40,)))
def test_what_is_shown_is_safe_and_reads_back(text):
    assert shown(text).isprintable() and written(text)
    assert readings(shown(text))[0] == text


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (7, "7"),
        ("a,b (c) 100%", "a,b (c) 100%"),
        ("東京\u3000駅", "東京\u3000駅"),
        ("tail ", "'tail '"),
        ("", "''"),
        (("acme", 4242, None, ("it's, so",)), """('acme', 4242, None, ("it's, so"))"""),
        ("é" * 300, "é" * 24 + "…"),
        (("eu", "x" * 300), f"('eu', '{'x' * 48}…')"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_key_is_written_as_people_write_it(key, text):
    assert written(key_text(key)) == text
    assert written(key_text(key) + "%@EUR") == f"{text} for EUR"


@settings(max_examples=200)
@given(strings.filter(lambda text: not text.startswith(("(", "<"))))
def test_a_string_can_be_typed_as_it_is(string):
    assert key_text(string) in readings(string)


@pytest.mark.parametrize(
    ("argument", "keys"),
    [
        ("7", [7]),
        ("user:42", ["user:42"]),
        ("a,b", ["a,b"]),
        ("100%", ["100%"]),
        ("/a%20b", ["/a%20b"]),
        ("a%2Cb", ["a,b", "a%2Cb"]),
        ("", [""]),
        ("<>", [""]),
        ("<b>", ["<b>"]),
        ("<None>", [None]),
        ("None", ["None"]),
        ("(eu,7)", [("eu", 7)]),
        ("('eu', 7)", [("eu", 7)]),
        ("(eu, 7)", [("eu", 7)]),
        ('("eu",7)', [("eu", 7)]),
        ("(1, None, (True,))", [(1, None, (True,))]),
        ("()", [()]),
        ("(7,)", [(7,)]),
        ("(7)", [(7,)]),
        ("(7,None)", [(7, "None"), (7, None)]),
        ("x" * 100_000, ["x" * 100_000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_name_keys(argument, keys):
    assert readings(argument) == list(map(key_text, keys))


@pytest.mark.parametrize("argument", ["('eu', x)", "(print('x'), 1)", "(" * 999 + ")"])
def test_what_only_looks_like_a_tuple_is_refused_unless_it_is_a_string(argument):
    with pytest.raises(ConfigError, match="--string"):
        readings(argument)
    assert readings(argument, string=True) == [key_text(argument)]
