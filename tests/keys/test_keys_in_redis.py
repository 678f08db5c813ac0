"""Keys through the public API, on two nodes and a real Redis."""

import enum
import os
import subprocess
import sys
from decimal import Decimal

import pytest

from tiered import Bloom, BloomFilter, Cache


@pytest.fixture
def nodes(server):
    with Cache(server.url, prefix="shop") as one, Cache(server.url, prefix="shop") as other:
        yield one, other


def test_a_number_and_its_text_are_one_readable_entry(server, nodes):
    here, there = (node.namespace("products") for node in nodes)
    here.set(7, "old")
    assert server.call("EXISTS", "shop:products:7") == 1
    assert [here.get("7"), here.get(7), there.get("7"), there.get(7)] == ["old"] * 4
    here.invalidate("7")
    assert nodes[1].catch_up()
    assert [here.get(7), here.get("7"), there.get(7), there.get("7")] == [None] * 4


class A(enum.Enum):
    active = 1


class B(enum.Enum):
    active = 1


def test_awkward_keys_work_and_reach_nothing_else(server, nodes):
    here, there = (node.namespace("n") for node in nodes)
    neighbours = [nodes[0].namespace(name) for name in ("n:a", "n*", "{n}")]
    for namespace in neighbours:
        namespace.set("b", "neighbour")
    here.set("b", "kept")
    in_use = [name.decode() for name in server.client(decode_responses=False).scan_iter()]
    keys = [
        *("a:b", "{a}", "*", "?", "[a-z]", " ", "a b", "\0", "a\0b", "\r\n", "", "\ud800", "%00"),
        *("Bob", "bob", "東京", "é", "e\u0301", "x" * 100_000, "x" * 100_000 + "y", None, "None"),
        *(True, 1, ("a:b", "c"), ("a", "b:c"), ("a",), "a", A.active, B.active),
        *{part for name in in_use for part in (name, name.partition(":")[2])},
    ]
    for number, key in enumerate(keys):
        here.set(key, number)
    for namespace in (here, there, here, there):
        assert [namespace.get(key) for key in keys] == list(range(len(keys)))
    here.invalidate_many(keys)
    assert nodes[1].catch_up()
    assert [there.get(key) for key in keys] == [None] * len(keys)
    assert there.get("b") == "kept"
    assert [nodes[1].namespace(name).get("b") for name in ("n:a", "n*", "{n}")] == ["neighbour"] * 3


@pytest.mark.parametrize("key", [1.0, b"1", [1], (1, 1.0)])
def test_what_is_no_key_is_refused_even_beside_an_equal_one(key):
    with Cache("memory://") as cache:
        numbers = cache.namespace("numbers")
        numbers.set(1, "one")
        numbers.set((1, 1), "ones")
        for call in (numbers.get, numbers.invalidate, lambda key: numbers.set(key, "x")):
            with pytest.raises(TypeError, match="a key is a str"):
                call(key)


def test_exact_arguments_are_distinct_in_both_tiers(nodes):
    loads = []

    def show(value, other=0):
        loads.append(value)
        return repr((value, other))

    here, there = (node.cached(show, name="two") for node in nodes)
    lone_here, lone_there = (node.cached(lambda value: show(value), name="one") for node in nodes)
    nests = (lambda v: v, lambda v: (v,), lambda v: {"a": [(0, v)]})
    values = [nest(value) for nest in nests for value in (1, True, 1.0, "1")]
    for function in (here, here, there, there, lone_here, lone_here, lone_there, lone_there):
        assert [function(value) for value in values] == [repr((value, 0)) for value in values]
    assert len(loads) == 2 * len(values)


PROGRAM = """
import sys, pydantic
from tiered import Cache

cache = Cache(sys.argv[1])
Filter = pydantic.create_model("Filter", size=int, colour=int, shop=int, __module__="shop")

def make(factor, words=frozenset("abcdef")):
    @cache.cached
    def scaled(number):
        return f"{sys.argv[2]} {factor * number * len(words)}"
    return scaled

@cache.cached(key=lambda words, filters: (sorted(words), filters))
def search(words, filters):
    return sys.argv[2]

@cache.cached
def member(word):
    return word in {"a", "b", "c", "d"} and sys.argv[2]

short = cache.cached(lambda number: sys.argv[2])
words = set("abcdefgh")
print(search(words, Filter(size=1, colour=2, shop=3)), member("a"), short(1))
print(make(2)(1), make(int(sys.argv[3]))(1))
"""


@pytest.mark.parametrize("how", ["command", "file"])
def test_keys_and_default_names_are_the_same_in_every_process(server, tmp_path, how):
    (tmp_path / "program.py").write_text(PROGRAM)
    starts = {"command": [["-c", PROGRAM]] * 2, "file": [["program.py"], ["-c", "import program"]]}

    def run(start, seed, *arguments):
        return subprocess.check_output(
            [sys.executable, *start, server.url, *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONHASHSEED": seed},
            text=True,
        )

    assert run(starts[how][0], "1", "first", "3") == "first first first\nfirst 12 first 18\n"
    assert run(starts[how][1], "2", "second", "4") == "first first first\nfirst 12 second 24\n"


SETS = """
import sys
from tiered import Cache

listed = Cache(sys.argv[1]).cached(lambda words: (sys.argv[2], list(words)), name="listed")
words = set("abcdefgh")
if sys.argv[2] == "writer":
    listed.invalidate(words)
else:
    assert listed(words)[1] == list(words)
    print(listed(words)[0], end="")
"""


def test_a_set_is_shared_where_it_has_the_same_order_and_invalidated_everywhere(server):
    def run(name, seed):
        command = [sys.executable, "-c", SETS, server.url, name]
        return subprocess.check_output(
            command, env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        )

    nodes = {"first": "1", "twin": "1", "other": "2", "writer": "3", "late": "1"}
    assert list(map(run, nodes, nodes.values())) == ["first", "first", "other", "", "late"]


def test_filters_and_tags_go_by_a_long_keys_first_spelling(server, nodes):
    long, spelled = "x" * 1000, "x" * 48 + "#94a44be00a9e4a4991720b7c9dd4e0d1"
    pages = nodes[0].namespace("pages", bloom=Bloom(lambda: [long], 1000))
    assert pages.bloom.wait_ready(30)
    pages.invalidate(long + "y")
    found = [pages.get_or_load(long + end, len) for end in ("", "y", "z")]
    assert found == [1000, 1001, None]
    nodes[0].invalidate_tags(long)
    assert server.call("ZSCORE", "shop::{shop}tags", spelled)
    alone = BloomFilter(1000, 0.001)
    alone.update([(long,), Decimal(7)])
    assert 7 in alone
    assert f"\xff({spelled})".encode("latin-1") in alone
