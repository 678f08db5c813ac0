"""Two functions never share entries by accident: they are kept apart, or refused."""

import collections
import dataclasses
import enum
import functools
import importlib
import logging
import subprocess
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
def test_closures_over_anything_else_keep_their_own_values(cache, calls, options):
    def make(table):
        return cache.cached(lambda id: calls.append(id) or table[id], **options)

    tables = [{}, {}, {}]
    readers = list(map(make, tables))
    for table, value in zip(tables, "abc", strict=True):
        table[1] = value
    assert [read(1) for read in readers * 2] == list("abcabc")
    assert len(calls) == 3


class Client:
    def __init__(self, cache, account):
        self.account = account
        self.balance = cache.cached(self._balance)

    def _balance(self, currency="eur"):
        return self.account


def test_each_instance_may_cache_its_own_method(cache):
    # Each is freed before the next is made, which then has its address.
    assert [Client(cache, number).balance() for number in range(50)] == list(range(50))
    assert len(cache.stats().namespaces) == 1


def test_what_other_processes_cannot_identify_stays_here_and_is_invalidated(server, node, caplog):
    caches = node(server.url), node(server.url)
    clients = [Client(cache, f"{at}{name}") for at, cache in enumerate(caches) for name in "ab"]
    assert [each.balance() for each in clients] == ["0a", "0b", "1a", "1b"]
    assert server.call("KEYS", "*_balance*") == []
    assert ["name=" in each.message for each in caplog.records] == [True, True]
    for each in clients:
        each.account += "!"
    assert [each.balance() for each in clients] == ["0a", "0b", "1a", "1b"]
    clients[1].balance.invalidate()
    assert caches[1].catch_up()
    assert [each.balance() for each in clients] == ["0a!", "0b!", "1a!", "1b!"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_variable_counts_as_it_is_when_the_function_runs(server, node, order):
    def make(cache, tenant=None):
        scope = "public"

        @cache.cached
        def documents(page):
            return scope

        scope = tenant or scope
        return documents

    tenants = [None, "north", "south"][::order]
    one = node(server.url)
    for caches in ([one] * 3, [node(server.url) for _ in tenants]):
        readers = list(map(make, caches, tenants))
        assert [read(1) for read in readers * 2] == [each or "public" for each in tenants * 2]


def test_a_variable_assigned_after_a_call_does_not_spoil_the_fleets_entries(server, node):
    def make(cache):
        scope = "public"

        def enter(tenant):
            nonlocal scope
            scope = tenant

        return cache.cached(lambda page: scope), enter

    (here, enter), (there, _) = make(node(server.url)), make(node(server.url))
    assert here(1) == "public"
    enter("north")
    assert [here(2), there(2)] == ["north", "public"]


def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * factor

        return wrapper

    return decorate


def test_a_function_in_other_wrappers_is_another_function(server, node):
    caches = [node(server.url) for _ in range(3)]
    results = [c.cached(scaled(n)(active))(1) for c, n in zip(caches, (2, 2, 3), strict=True)]
    assert results == ["active" * 2, "active" * 2, "active" * 3]
    assert [each.stats().redis_hits for each in caches] == [0, 1, 0]
    assert caches[0].cached(scaled(4)(active))(1) == "active" * 4


@dataclasses.dataclass(frozen=True)
class Region:
    name: str

    def host(self, id):
        return self.name


def test_constants_modules_loggers_and_cached_functions_are_identified(server, node, caplog):
    def make(cache, module=sys, log=logging.getLogger("shop"), unset=object()):  # noqa: B008
        host = cache.cached(Region("eu").host)

        @cache.cached
        def walk(depth, limit=unset):
            log.debug(module.platform)
            return walk(depth - 1) if depth else host(1)

        return walk

    one, other = node(server.url), node(server.url)
    assert make(one)(2) == make(other)(2) == "eu"
    assert (other.stats().loads, caplog.records) == (0, [])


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
    twice = "@{0}\ndef _(id): return 1\nfirst = _\n@{0}\ndef _(id): return 2"
    views = load_module(twice.format("cache.cached"))
    assert [each(1) for each in (views.first, views._) * 2] == [1, 2, 1, 2]
    with pytest.raises(ConfigError, match="would share entries with another _"):
        load_module(twice.format("cache.namespace('n').cached"))


FEES = """
import math
FEE = 3

def rounded(x):
    return math.floor(x)

@cache.cached({})
def total(x):
    return rounded(x + FEE) * 1
"""


@pytest.mark.parametrize("options", ["", "name='fees'", "name='fees', key=lambda x: x"])
@pytest.mark.parametrize(
    ("old", "new", "result"),
    [("* 1", "* 2", 6), ("FEE = 3", "FEE = 40", 40), ("floor", "ceil", 4)],
    ids=["body", "constant", "helper"],
)
def test_an_edit_ends_the_old_values(load_module, options, old, new, result):
    before = load_module(FEES.format(options)).total
    assert before(0.5) == 3
    after = load_module(FEES.format(options).replace(old, new)).total
    before(0.5)
    assert after(0.5) == result


def test_other_edits_keep_them(cache, load_module):
    load_module(FEES.format("")).total(1)
    assert load_module("# Fees.\nOTHER = 1\n" + FEES.format("")).total(1) == 4
    assert cache.stats().loads == 1


@pytest.mark.parametrize("name", ["{!r}", "__file__.split('/')[-2]"])
def test_two_scripts_of_one_name_stay_apart(server, tmp_path, name):
    for program in ("billing", "reports"):
        (script := tmp_path / program / "main.py").parent.mkdir()
        script.write_text(
            f"import tiered\nNAME = {name.format(program)}\n"
            f"@tiered.Cache({server.url!r}, redis_timeout=10).cached\n"
            "def load(): return NAME\nprint(load())"
        )
        assert subprocess.check_output([sys.executable, script], text=True) == f"{program}\n"


def test_a_count_of_calls_is_no_part_of_a_closures_name(server, node):
    count = 0

    def build(cache):
        @cache.cached
        def counted(id):
            nonlocal count
            count += 1
            return count

        return counted

    one, late = node(server.url), node(server.url)
    counted = build(one)
    assert counted(7) == counted(7) == 1
    build(late).invalidate(7)
    assert one.catch_up()
    assert counted(7) == 2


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


@pytest.mark.parametrize("name", [None, "fees"])
def test_without_follow_code_only_the_version_ends_old_values(server, node, name):
    def release(fee, version):
        scope = {"__name__": __name__, "cache": node(server.url)}
        options = f"name={name!r}, version={version}, follow_code=False"
        exec(f"@cache.cached({options})\ndef total(x): return x + {fee}", scope)
        return scope["total"](1)

    assert [release(3, 1), release(4, 1), release(4, 2)] == [4, 4, 5]


def test_without_follow_code_functions_of_one_name_still_stay_apart(server, node):
    caches = node(server.url), node(server.url)
    twice, thrice = (scaled(factor)(active) for factor in (2, 3))
    assert caches[0].cached(twice, follow_code=False)(1) == "active" * 2
    assert caches[1].cached(thrice, follow_code=False)(1) == "active" * 3
    assert caches[1].cached(twice, follow_code=False)(1) == "active" * 2
