"""Two functions never share entries by accident: they are kept apart, or refused."""

import collections
import enum
import functools
import importlib
import sys
import types

import pytest

from tiered import Cache, ConfigError


def active(id):
    return "active"


def closed(id):
    return "closed"


def test_the_default_name_is_the_functions(server):
    with Cache(server.url, prefix="shop") as cache:
        cache.cached(active)(7)
    assert server.call("EXISTS", "shop:test_cached_names.active:7") == 1


def test_two_functions_on_one_namespace_are_refused(cache, ns):
    first = ns.cached(active)
    with pytest.raises(ConfigError, match=r"closed would share entries with active.*key="):
        ns.cached(closed)
    assert first(1) == "active"
    cache.cached(active, name="named")
    with pytest.raises(ConfigError, match="closed would share entries with active"):
        cache.cached(closed, name="named")


def test_key_lets_functions_share_a_namespace(ns):
    first = ns.cached(active)
    second = ns.cached(closed, key=lambda id: ("closed", id))
    assert [first(1), second(1), ns.get(("closed", 1))] == ["active", "closed", "closed"]


def test_the_two_decorators_do_not_share_a_namespace(cache, ns):
    ns.cached(active)
    with pytest.raises(ConfigError, match="spell keys differently"):
        cache.cached(closed, name="things", key=lambda id: ("closed", id))


def test_one_function_may_be_decorated_again_but_not_keyed_anew(cached, calls):
    def pair(a, b):
        calls.append(a)

    cached(pair, ignore=["a"])(1, 2)
    cached(pair, ignore=["a"])(1, 2)
    assert calls == [1]
    with pytest.raises(ConfigError, match="would share entries"):
        cached(pair, ignore=["b"])


def test_lambdas(cache, ns):
    up, down = cache.cached(lambda n: n + 1), cache.cached(lambda n: n - 1)
    outer = cache.cached(lambda n: (lambda: n * 2)())
    other = cache.cached(lambda n: (lambda: n * 2)() + 1)
    assert [up(5), down(5), outer(5), other(5)] == [6, 4, 10, 11]
    ns.cached(lambda n: n + 1)
    with pytest.raises(ConfigError, match="would share entries"):
        ns.cached(lambda n: n - 1)


def test_closures_over_constants_get_a_namespace_each(cache, calls):
    def make(factor):
        @cache.cached
        def scaled(number):
            calls.append(factor)
            return factor * number

        return scaled

    assert [make(2)(5), make(3)(5), make(2)(5), make(2.0)(5)] == [10, 15, 10, 10.0]
    assert len(calls) == 3


def test_closures_over_functions_get_a_namespace_each(cache):
    def logged(function):
        return lambda id: function(id)

    assert [cache.cached(logged(each))(1) for each in (active, closed)] == ["active", "closed"]


@pytest.mark.parametrize("options", [{}, {"key": lambda id: id}])
def test_closures_over_anything_else_are_refused(cache, options):
    def make(table):
        return cache.cached(lambda id: table[id], **options)

    assert make({1: "a"})(1) == "a"
    with pytest.raises(ConfigError, match=r"would share entries.*name="):
        make({1: "b"})


def test_bound_methods_of_two_objects_are_refused(cache):
    class Repository:
        def find(self, id):
            return id

    one = Repository()
    assert cache.cached(one.find)(1) == cache.cached(one.find)(1) == 1
    with pytest.raises(ConfigError, match="would share entries"):
        cache.cached(Repository().find)


def test_a_callable_without_a_name_needs_one(cache):
    with pytest.raises(ConfigError, match="name="):
        cache.cached(functools.partial(active))


def test_two_programs_at_a_prompt_stay_apart(server, monkeypatch):
    results = []
    for answer in ("one", "two"):
        main = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        with Cache(server.url) as main.cache:
            exec(f"@cache.cached\ndef f(): return {answer!r}", vars(main))
            results.append(main.f())
    assert results == ["one", "two"]


@pytest.fixture
def load_module(cache, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "app_cache", types.SimpleNamespace(cache=cache))

    def load(source):
        (tmp_path / "app_views.py").write_text(f"from app_cache import cache\n{source}")
        if module := sys.modules.get("app_views"):
            return importlib.reload(module)
        return importlib.import_module("app_views")

    yield load
    sys.modules.pop("app_views", None)


VIEWS = """
import dataclasses

@cache.namespace("rows").cached
def row(id) -> "Row":
    return Row({0})

@dataclasses.dataclass
class Row:
    version: int

@cache.cached(ttl="1h")
def version(id):
    return {0}
"""


def test_a_module_can_be_reloaded(load_module):
    views = load_module(VIEWS.format(1))
    assert (views.row(1), views.version(1)) == (views.Row(1), 1)
    views = load_module("\n\n" + VIEWS.format(2))
    assert (views.row(2), views.row(2), views.version(2)) == (views.Row(2), views.Row(2), 2)
    assert views.row(1) == views.Row(1)


def test_the_latest_annotation_wins_after_a_reload(cache, load_module):
    load_module(VIEWS.format(1).replace('"Row"', "int"))
    views = load_module(VIEWS.format(2))
    views.row(1)
    cache.namespace("rows").set(2, views.Row(3))
    assert views.row(2) == views.Row(3)


def test_a_name_used_twice_in_one_module_is_no_reload(load_module):
    with pytest.raises(ConfigError, match="would share entries with another _"):
        load_module("@cache.cached\ndef _(id): return 1\n@cache.cached\ndef _(id): return 2")


def test_a_count_of_calls_is_no_part_of_a_closures_name(server):
    count = 0

    def build(cache):
        @cache.cached
        def counted(id):
            nonlocal count
            count += 1
            return count

        return counted

    with Cache(server.url, redis_timeout=10) as one, Cache(server.url, redis_timeout=10) as late:
        assert build(one)(7) == build(late)(7) == count == 1


def test_an_equal_partial_may_be_decorated_again(ns):
    ns.cached(functools.partial(active, 1))
    assert ns.cached(functools.partial(active, 1))() == "active"
    with pytest.raises(ConfigError, match="would share entries"):
        ns.cached(functools.partial(active, 2))


def test_a_module_with_functions_for_settings_can_be_reloaded(load_module):
    source = """
from tiered import Bloom
rows = cache.namespace("rows", ttl=lambda row: {}, bloom=Bloom(lambda: [1], 10))
"""
    rows = load_module(source.format(5)).rows
    assert load_module("\n" + source.format(5)).rows is rows
    with pytest.raises(ConfigError, match="another ttl"):
        load_module(source.format(6))


def test_a_setting_that_captures_something_else_is_another_setting(cache):
    def open_with(seconds):
        return cache.namespace("rows", ttl=lambda row: seconds)

    assert open_with(5.5) is open_with(float("5.5"))
    with pytest.raises(ConfigError, match="another ttl"):
        open_with(6)


def test_keywords_end_a_key_as_pairs(ns):
    search = ns.cached(lambda *words, **options: len(words))
    assert search(1, 2) == ns.get((1, 2, ())) == 2
    assert ns.get(search.key(1, page=2)) is None
    for wrong in [(1, 2), (1, ("page", 2)), ()]:
        with pytest.raises(TypeError, match="options as a tuple of pairs"):
            ns.invalidate(wrong)


def test_an_optional_scalar_is_no_tuple(ns):
    @ns.cached
    def page(number: int | None):
        return number

    with pytest.raises(TypeError, match="number itself"):
        ns.invalidate((1, 2))


def test_lambdas_made_in_a_loop_get_a_namespace_each(cache):
    scaled = [cache.cached(lambda number, factor=factor: number * factor) for factor in (2, 3)]
    assert [each(5) for each in scaled] == [10, 15]


@pytest.mark.parametrize("argument", ["7", (1, 2), [1.5], None])
def test_a_memoized_key_works_where_the_function_was_never_decorated(cache, calls, argument):
    memoized = cache.cached(lambda given: calls.append(given), name="memo")
    memoized(argument)
    with Cache(cache.settings.url) as writer:
        writer.namespace("memo").invalidate(memoized.key(argument))
    cache.catch_up()
    memoized(argument)
    assert len(calls) == 2


def test_classes_made_on_the_fly_under_one_name_stay_apart(cache):
    spelled = cache.cached(lambda given: repr(given))
    rows = [collections.namedtuple("Row", field)(1) for field in ("id", "age")]
    members = [enum.Enum("Level", {"top": value}).top for value in (1, 2)]
    assert list(map(spelled, rows + members)) == list(map(repr, rows + members))
