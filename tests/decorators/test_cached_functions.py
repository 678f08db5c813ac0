"""Arguments, options and the helpers on a cached function."""

import asyncio
import functools
import gc
import inspect
import itertools
import sqlite3
import sys
import threading
import traceback
from contextlib import closing
from typing import TypedDict
from uuid import UUID

import anyio
import probe
import pytest
from support import eventually

from tiered import Bloom, Cache, ConfigError


def test_every_way_to_write_a_call_is_one_entry(cached, calls):
    @cached
    def product(id, language="en", *, draft=False):
        calls.append(id)
        return len(calls)

    ways = [((1,), {}), ((), {"id": 1}), ((1, "en"), {}), ((1,), {"draft": False})]
    for round, (args, kwargs) in enumerate(ways, 1):
        assert [product(*a, **k) for a, k in ways] == [round] * 4
        assert product.invalidate(*args, **kwargs) is True
    assert len({product(1), product(1, "de"), product(1, draft=True), product(1, draft=0)}) == 4


def test_variadic_arguments_all_take_part_unchanged(cached, calls):
    @cached
    def echo(first=0, /, *args, last=0, **kwargs):
        calls.append(first)
        return repr((first, args, last, sorted(kwargs.items())))

    ways = [
        *(((*args,), {}) for args in ([], ["Bob"], ["bob"], [0, 1, 2], [0, (1, 2)], [0, 0])),
        *(((), kwargs) for kwargs in ({"a": 1}, {"A": 1}, {"a": 1, "b": 2}, {"first": 0})),
        *(((0, ("a", 1)), {}), ((0, (("a", 1),)), {}), ((0, 1), {}), ((), {"last": 1})),
    ]
    expected = [echo.__wrapped__(*args, **kwargs) for args, kwargs in ways]
    calls.clear()
    for _ in range(2):
        assert [echo(*args, **kwargs) for args, kwargs in ways] == expected
    assert len(calls) == len(ways)


def test_a_local_hit_never_takes_one_argument_for_an_equal_one(cached):
    @cached(key=lambda value: value)
    def keyed(value):
        return repr(value)

    values = [1, True, (1, 0), (True, False), None, UUID(int=1), (UUID(int=1), 0), "x" * 5000]
    for _ in range(2):
        assert [keyed(value) for value in values] == list(map(repr, values))


def test_the_arguments_are_the_namespaces_key(cache):
    one, two, none = (cache.namespace(name) for name in ("one", "two", "none"))
    single = one.cached(lambda db, id: "loaded", ignore="db")
    pair = two.cached(lambda shop, id=3: "loaded")
    constant = none.cached(lambda: "loaded")
    assert (single.key(object(), 7), pair.key("a"), constant.key()) == (7, ("a", 3), ())
    one.set(7, "set")
    two.set(("a", 3), "set")
    assert (single(None, 7), pair("a"), constant(), none.get(())) == ("set", "set", *["loaded"] * 2)
    one.invalidate("7")
    two.invalidate(("a", 3))
    assert (single(None, 7), pair("a")) == ("loaded", "loaded")


def test_an_exact_key_works_in_the_namespaces_own_calls(cache):
    total = cache.cached(lambda numbers: sum(numbers), name="totals")
    totals = cache.namespace("totals")
    assert total.key([1]) != total.key([True])
    assert total([1, 2]) == totals.get(total.key([1, 2])) == totals.get([1, 2]) == 3
    totals.invalidate(total.key([1, 2]))
    assert totals.get([1, 2]) is None


def test_a_node_without_the_function_can_invalidate_it(server, calls):
    with Cache(server.url) as app, Cache(server.url) as script:
        greet = app.cached(lambda name, times: calls.append(name) or "hi", name="greetings")
        greet("bob", 2)
        script.namespace("greetings").invalidate(("bob", 2))
        assert app.catch_up()
        greet("bob", 2)
    assert calls == ["bob", "bob"]


@pytest.mark.parametrize("key", [7, (7,), ("a", 7, "en")])
def test_a_key_of_the_wrong_shape_is_an_error(ns, key):
    @ns.cached
    def price(shop, id):
        return 1

    for call in (
        ns.get,
        ns.invalidate,
        lambda key: ns.set(key, 2),
        lambda key: ns.invalidate_many([key]),
        lambda key: ns.get_many([key]),
        lambda key: ns.get_or_load(key, str),
        lambda key: asyncio.run(ns.ainvalidate(key)),
    ):
        with pytest.raises(TypeError, match=r"price: the tuple \(shop, id\), not"):
            call(key)


def test_a_lone_argument_wrapped_in_a_tuple_is_an_error(ns):
    @ns.cached
    def price(id: int):
        return 1

    with pytest.raises(TypeError, match="id itself, not a tuple of 1"):
        ns.invalidate((7,))


def test_a_handle_as_an_argument_is_an_error_that_names_it(cached, calls):
    @cached
    def product(id, db, *more, **options):
        calls.append(id)

    with closing(sqlite3.connect(":memory:")) as db:
        for call in (product, product.invalidate, product.refresh, product.key):
            with pytest.raises(TypeError, match=r"'db' of .*product .*Connection.*key=.*ignore=\["):
                call(1, db)
        with pytest.raises(TypeError, match="argument 'more' of"):
            product(1, 2, 3, db, a=1)
        with pytest.raises(TypeError, match="argument 'session' of") as caught:
            product(1, 2, session=db)
    assert "0x" not in str(caught.value)
    assert calls == []


@pytest.mark.parametrize(
    "key",
    [
        lambda id: id,
        lambda handle, number, language: number,
        lambda language, id: id,
        lambda *, id: id,
        lambda id, **rest: id,
        lambda *args, **kwargs: args[1],
    ],
)
def test_key_gets_the_arguments_that_it_names_or_else_all(ns, key):
    @ns.cached(key=key)
    def product(db, id, *, language="en"):
        return id

    assert product(object(), 7) == ns.get(7) == product.key(None, id=7) == 7


@pytest.mark.parametrize(
    "key",
    [
        lambda shop: shop.country,
        lambda id, shop: ("$our {0}'", shop.country, id, -1, id),
        lambda shop, id: ((shop.country, id), None),
        lambda id, shop: (id.real, shop.country.upper()),
    ],
)
def test_a_key_that_only_reads_its_arguments_is_the_same_when_inlined(ns, calls, key):
    class Shop:
        @property
        def country(self):
            calls.append("read")
            return "fr"

    product = ns.cached(lambda shop, id: repr(id), key=key)
    assert (product(Shop(), 1), product(Shop(), 1), calls) == ("1", "1", ["read"] * 2)
    assert ns.get(product.key(Shop(), 1)) == "1"


def test_key_runs_once_a_call_and_is_blamed_for_what_it_returns(ns, calls):
    product = ns.cached(lambda id: "found", key=lambda id: calls.append(id) or id)
    assert (product(1), product(1), calls) == ("found", "found", [1, 1])
    with pytest.raises(TypeError, match=r"key= of .* not list"):
        product([1])


@pytest.mark.parametrize(
    "tags", [lambda id: [f"user:{id}", id], lambda id: f"user:{id}", ["user:7"], "user:7"]
)
def test_tags(cache, cached, calls, tags):
    @cached(tags=tags)
    def orders(id):
        calls.append(id)
        return len(calls)

    assert orders(7) == 1
    cache.invalidate_tags("user:8", "u")
    assert orders(7) == orders(7) == 1
    cache.invalidate_tags("user:7")
    assert (orders(7), orders.refresh(7)) == (2, 3)
    cache.invalidate_tags("user:7")
    assert orders(7) == 4


def test_condition_goes_around_the_cache(cached, calls):
    @cached(ignore=["live"], condition=lambda live: not live)
    def rate(currency, live=False):
        calls.append(currency)
        return len(calls)

    assert [rate("eur"), rate("eur", live=True), rate("eur")] == [1, 2, 1]
    assert [rate.refresh("eur", live=True), rate("eur")] == [3, 4]


def test_unless_keeps_a_result_out(cached, calls):
    @cached(unless=lambda result: result < 0)
    def echo(number):
        calls.append(number)
        return number

    assert [echo(1), echo(1), echo(-1), echo.refresh(-1), echo(-1)] == [1, 1, -1, -1, -1]
    assert calls == [1, -1, -1, -1]


def test_refresh_and_invalidate_reach_other_nodes(server):
    rows, loads = {7: "old"}, []

    def product(id):
        loads.append(id)
        return rows[id]

    with Cache(server.url) as one, Cache(server.url) as other:
        here, there = (node.namespace("products").cached(product) for node in (one, other))
        assert (here(7), there(7), len(loads)) == ("old", "old", 1)
        rows[7] = "new"
        assert here.refresh(7) == "new"
        assert other.catch_up()
        assert (here(7), there(7), len(loads)) == ("new", "new", 2)
        rows[7] = "newer"
        there.invalidate(7)
        assert one.catch_up()
        assert here(7) == "newer"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_functions(cache, cached, calls, backend):
    @cached(tags=["all"], condition=lambda id: id > 0)
    async def product(id):
        calls.append(id)
        await anyio.sleep(0)
        return len(calls)

    async def main():
        assert [await product(1), await product(id=1), await product(0)] == [1, 1, 2]
        assert await product.invalidate(1) is True
        assert [await product(1), await product.refresh(1), await product(1)] == [3, 4, 4]
        await cache.ainvalidate_tags("all")
        assert await product(1) == 5

    anyio.run(main, backend=backend)
    assert all(map(inspect.iscoroutinefunction, (product, product.invalidate, product.refresh)))
    assert not inspect.iscoroutinefunction(product.key)


@pytest.mark.parametrize("argument", [1, "a", None, 1.5, UUID(int=1), (1, "a"), [1], "x" * 5000])
def test_local_hits_are_counted_and_isolated_and_start_no_flow(cache, monkeypatch, argument):
    rows = cache.cached(lambda value, page=1: [{"id": 1}], name="rows", tags=["rows"])
    rows(argument)[0]["id"] = 2
    namespace = cache.namespace("rows")
    probe.allow_only_fast_hits(monkeypatch, namespace)
    rows(argument)[0]["id"] = 3
    assert rows(argument) == [{"id": 1}]
    assert namespace.stats().local_hits == 2


def test_inlined_aliases_are_the_namespaces_own(cache, monkeypatch):
    @cache.cached(name="inlined")
    def show(id: UUID, name: str, parent=None, draft=False):
        return repr((id, name, parent, draft))

    values = [UUID(int=1), 1, "1", None, True, False, 0]
    ways = [*itertools.product(values, repeat=3)]
    expected = [show.__wrapped__(a, "n", b, c) for a, b, c in ways]
    assert [show(a, "n", b, c) for a, b, c in ways] == expected
    probe.forbid_building_keys(monkeypatch)
    assert [show(a, "n", b, c) for a, b, c in ways] == expected


def test_a_bloom_rejection_starts_no_flow(cache, monkeypatch):
    products = cache.namespace("products", bloom=Bloom(lambda: [1], capacity=1000))
    product = products.cached(lambda id: "found")
    assert products.bloom.wait_ready(30)
    assert product(1) == "found"
    product.invalidate(3)
    assert product(3) == "found"
    probe.allow_only_fast_hits(monkeypatch, products)
    assert product(2) is None
    assert products.stats().bloom_rejections == 1


def test_a_local_hit_expires(cache, calls):
    tick = cache.cached(lambda: calls.append(1) or len(calls), ttl="30ms")
    assert tick() == 1
    eventually(lambda: tick() == 2)


def test_a_local_hit_gives_way_inside_a_transaction(cache, cached):
    rows = {1: "old"}
    row = cached(lambda id: rows[id])
    assert row(1) == "old"
    with cache.transaction():
        rows[1] = "new"
        row.invalidate(1)
        assert row(1) == "new"


@pytest.mark.parametrize("value", [0, False, "", [], None])
def test_empty_results_are_hits(cached, calls, value):
    empty = cached(lambda: calls.append(1) or value)
    assert (empty(), empty(), calls) == (value, value, [1])


def test_the_function_runs_in_its_callers_thread_and_its_errors_pass(cached, calls):
    @cached
    def broken(id):
        calls.append(threading.get_ident())
        raise TypeError("mine")

    for _ in range(2):
        with pytest.raises(TypeError, match=r"^mine$") as caught:
            broken(1)
    assert calls == [threading.get_ident()] * 2
    assert traceback.extract_tb(caught.tb)[1].name == "broken"


def test_functions_keep_their_cache_open_and_no_longer():
    def build():
        cache = Cache("memory://dropped")

        class Shop:
            @classmethod
            @cache.cached
            def count(cls) -> int:
                return len(repr(cache))

        @cache.namespace("unused").cached
        def unused(id) -> "Missing":  # noqa: F821
            return cache

        Shop.count()
        return Shop, probe.watch_cache(cache)

    Shop, is_reachable = build()
    gc.collect()
    assert is_reachable()
    del Shop
    gc.collect()
    assert not is_reachable()


def test_recursion(cached):
    @cached
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(40) == 102_334_155


def test_parameters_may_have_any_name(cached):
    @cached
    def odd(type, int, str, self, func, _key, _t_entry, *, größe, function=0):
        return [type, int, str, self, func, _key, _t_entry, größe]

    assert odd(*range(7), größe=7) == odd(*range(7), größe=7) == list(range(8))


def test_it_looks_like_the_function(cached):
    def product(id: int, /, language: str = "en", *, draft: bool = False) -> str:
        """Find one."""

    product.marker = 1
    wrapper = cached(product)
    assert inspect.isfunction(wrapper)
    assert inspect.signature(wrapper) == inspect.signature(product)
    assert (wrapper.__name__, wrapper.__doc__, wrapper.marker) == ("product", "Find one.", 1)
    with pytest.raises(TypeError, match=r"product\(\) missing 1 required .* 'id'"):
        wrapper()
    with pytest.raises(TypeError, match=r"product.invalidate\(\) got an unexpected .* 'lang'"):
        wrapper.invalidate(1, lang="de")


def test_other_callables(cache):
    class Doubler:
        async def __call__(self, number):
            return 2 * number

    power = cache.cached(functools.partial(pow, 2), name="power")
    double = cache.cached(Doubler(), name="double")
    assert (power(3), asyncio.run(double(3)), cache.cached(divmod)(7, 2)) == (8, 6, (3, 1))


def test_a_decorator_underneath_that_changes_the_signature(cached, calls):
    def with_db(function):
        @functools.wraps(function)
        def wrapper(id):
            return function("db", id)

        return wrapper

    @cached
    @with_db
    def product(db, id):
        calls.append((db, id))

    product(1)
    product(id=1)
    assert calls == [("db", 1)]


def generator(id):
    yield id


async def coroutine(id):
    return id


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("products", {}, "takes a function, not a str"),
        (dict, {}, "takes a function, not a type"),
        (property(coroutine), {}, "below @property"),
        (coroutine, {"ignore": ["idd"]}, "no parameter 'idd': did you mean 'id'"),
        (coroutine, {"ignore": [0]}, "names of parameters"),
        (coroutine, {"key": "{id}"}, "key= takes a function"),
        (coroutine, {"key": lambda a, b: a}, r"key= cannot take the arguments of coroutine\(id\)"),
        (coroutine, {"condition": coroutine}, "condition= is never awaited"),
        (coroutine, {"unles": bool}, "unles"),
    ],
)
def test_what_cannot_work_is_refused_when_decorated(cached, function, options, message):
    with pytest.raises(ConfigError, match=message):
        cached(function, **options)


@pytest.mark.parametrize("setting", [{"rebuild": "background"}, {"refresh_ahead": 0.5}])
def test_detached_loads_refuse_ignored_arguments(cache, setting):
    with pytest.raises(ConfigError, match="'db' may be closed"):
        cache.namespace("detached", **setting).cached(lambda db, id: id, ignore=["db"])
    with pytest.raises(ConfigError, match="'db' may be closed"):
        cache.cached(lambda db, id: id, ignore=["db"], **setting)


def test_a_result_that_is_still_to_be_produced_is_an_error(cache):
    with pytest.raises(TypeError, match="coroutine"):
        cache.cached(lambda id: coroutine(id))(1)
    with pytest.raises(TypeError, match="generator"):
        cache.cached(lambda id: generator(id))(1)


def test_variadic_arguments_keep_their_types_on_a_local_hit(cache, calls):
    @cache.cached
    def spell(first, *rest, sorted=0, **named):
        calls.append(first)
        return repr((first, rest, sorted, named))

    for _ in range(2):
        for one in (1, True, 1.0, "1", (1,), (True,)):
            assert spell(one) == repr((one, (), 0, {}))
            assert spell(0, one) == repr((0, (one,), 0, {}))
            assert spell(2, sorted=one) == repr((2, (), one, {}))
            assert spell(0, x=one) == repr((0, (), 0, {"x": one}))
    assert len(calls) == 24


LAZY = """
class Row(TypedDict):
    price: Missing | None

def currency() -> Missing:
    return "EUR"

@cache.cached
def row(id: Missing) -> Row:
    return {"price": None}

@cache.namespace("rows", vary_by=currency).cached_many
def rows(ids: Missing[int]) -> dict[int, Row]:
    return {id: row(id) for id in ids}
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14 on")
def test_annotations_may_name_what_only_type_checkers_import(cache):
    exec(LAZY, scope := {"__name__": __name__, "cache": cache, "TypedDict": TypedDict})
    assert scope["rows"]([1]) == {1: {"price": None}}
