"""The cache does not change the call, whatever lies between it and the function."""

import asyncio
import dataclasses
import functools
import inspect
import threading

import httpx
import probe
import pytest
from fastapi import BackgroundTasks, FastAPI, Response
from support import eventually


def passing(change=lambda args, kwargs: (args, kwargs)):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            args, kwargs = change(args, kwargs)
            return function(*args, **kwargs)

        return wrapper

    return decorate


with_session = passing(lambda args, kwargs: (("session", *args), kwargs))


class Passing:
    def __init__(self, function):
        self.function = function
        self.__signature__ = inspect.signature(function)

    def __call__(self, *args, **kwargs):
        return repr((args, kwargs))


@pytest.mark.parametrize("kind", ["function", "object", "partial"])
@pytest.mark.parametrize("exact", [False, True])
def test_a_wrapper_gets_the_arguments_as_they_were_given(cache, ns, kind, exact):
    def product(id, language="en", *, draft=False): ...

    spy = Passing(product)
    function = functools.wraps(product)(lambda *args, **kwargs: spy(*args, **kwargs))
    function = {"function": function, "object": spy, "partial": functools.partial(function)}[kind]
    cached = cache.cached(function, name="spy") if exact else ns.cached(function)
    ways = [
        *(((7,), {}), ((), {"id": 7}), ((7, "en"), {}), ((7,), {"language": "en"})),
        *(((7,), {"draft": False}), ((), {"id": 7, "draft": True}), ((), {"draft": True, "id": 7})),
    ]
    assert [cached(*args, **kwargs) for args, kwargs in ways * 2] == list(map(repr, ways * 2))
    assert cached.refresh(id=7) == repr(ways[1])


def test_a_wrapper_sees_whether_an_ignored_argument_was_given(cached):
    count = cached(functools.wraps(lambda id, db=None: 0)(lambda *args: len(args)), ignore="db")
    assert [count(7), count(7, object())] == [1, 2]


def test_the_ways_to_write_a_wrapped_call_are_invalidated_together(cached, calls):
    @cached
    @passing()
    def product(id, language="en"):
        calls.append(id)
        return len(calls)

    def read():
        return [product(7), product(id=7), product(7, "en")]

    for helper in (product.invalidate, product.refresh):
        before = read()
        helper(language="en", id=7)
        assert not set(before) & set(read())


@pytest.mark.parametrize("options", [{}, {"ignore": ["session"]}, {"key": lambda id: id}])
def test_a_decorator_may_supply_an_argument(cached, calls, options):
    @cached(**options)
    @with_session
    def user(session, id):
        calls.append(session)
        return id

    assert [user(7), user(8), user(7), user(8)] == [7, 8, 7, 8]
    assert calls == ["session"] * 2
    user.invalidate(id=7)
    assert (user(7), user(8), len(calls)) == (7, 8, 3)


def test_a_decorator_may_take_a_keyword_of_its_own(cached):
    rows = {7: "tea"}

    def product(id):
        return rows[id]

    @cached
    @functools.wraps(product)
    def repeated(*args, times=1, **kwargs):
        return product(*args, **kwargs) * times

    assert [repeated(7, times=2), repeated(7, times=0), repeated(7)] == ["teatea", "", "tea"]
    rows[7] = "pot"
    repeated.invalidate(7)
    assert repeated(7, times=2) == "potpot"


@pytest.mark.parametrize("function", [lambda id: 0, lambda session, id, more: 0])
def test_arguments_are_not_taken_for_their_tuple(cached, function):
    echo = cached(functools.wraps(function)(lambda *args: repr(args)))
    assert [echo(1, 2), echo((1, 2))] == ["(1, 2)", "((1, 2),)"]


@pytest.mark.parametrize("options", [{"ignore": ["session"]}, {"key": lambda id: id}])
def test_a_call_that_can_be_read_in_two_ways_is_keyed_by_both(cache, cached, calls, options):
    @cached(**options, tags=lambda id: f"user:{id}")
    @with_session
    def user(session, id, language="en"):
        calls.append(id)
        return id

    assert [user(7, "de"), user(8, "de"), user(7, "de")] == [7, 8, 7]
    user.invalidate(id=7, language="de")
    cache.invalidate_tags("user:8")
    assert [user(7, "de"), user(8, "de"), calls] == [7, 8, [7, 8, 7, 8]]


def test_a_method_below_a_wrapper_is_not_keyed_by_its_ignored_self(cache, calls):
    @dataclasses.dataclass
    class Shop:
        number: int

        @cache.cached(ignore=["self"])
        @passing()
        def price(self, id, language="en"):
            calls.append(id)
            return id

    assert [Shop(1).price(7), Shop(2).price(7), calls] == [7, 7, [7]]


def test_a_wrapped_functions_hit_spells_no_key(cached, calls, monkeypatch):
    @cached(ignore=["db"])
    @passing()
    def product(db, id, language="en"):
        calls.append(id)
        return id, language

    def read():
        return [product(object(), 7), product(id=8, db=object()), product(object(), 7, "de")]

    assert read() == [(7, "en"), (8, "en"), (7, "de")]
    probe.forbid_building_keys(monkeypatch)
    assert read() == [(7, "en"), (8, "en"), (7, "de")]


def test_the_helpers_of_a_partial_take_only_what_it_does(ns):
    power = ns.cached(functools.partial(lambda base, exponent: base**exponent, 2))
    assert (power.key(3), power.refresh(3), ns.get(3)) == (3, 8, 8)


def test_an_async_def_below_a_plain_wrapper(cached, calls):
    @cached
    @passing(lambda *given: calls.append("wrapper") or given)
    async def price(id):
        calls.append("price")
        return len(calls)

    async def main():
        assert [await price(1), await price(1)] == [2, 2]
        assert await price.invalidate(1) is True
        assert [await price(1), await price.refresh(1), await price(1)] == [4, 6, 6]

    assert asyncio.run(price(1)) == 2
    asyncio.run(main())


@pytest.mark.parametrize("how", ["plain", "run", "awaited", "unawaited"])
def test_it_can_be_invalidated_by_a_node_that_never_called_it(server, node, how):
    rows = {1: "old"}

    @passing()
    async def row(id):
        return rows[id]

    caches = node(server.url), node(server.url)
    reader, writer = (cache.namespace("rows").cached(row) for cache in caches)

    async def invalidate():
        return await writer.invalidate(1) if how == "awaited" else bool(writer.invalidate(1))

    assert asyncio.run(reader(1)) == "old"
    rows[1] = "new"
    done = invalidate() if "awaited" in how else writer.invalidate(1)
    assert done if how == "plain" else asyncio.run(done) is True
    assert caches[0].catch_up()
    assert asyncio.run(reader(1)) == "new"


def finish(coroutine):
    return asyncio.run(coroutine)


@pytest.mark.parametrize(
    "blocking", [lambda f: lambda id: asyncio.run(f(id)), lambda f: lambda id: finish(f(id))]
)
def test_a_wrapper_that_runs_the_coroutine_stays_blocking(cached, calls, blocking):
    async def price(id):
        calls.append(id)
        return 12

    cached_price = cached(functools.wraps(price)(blocking(price)))
    assert [cached_price(1), cached_price(1)] == [12, 12]
    calls.clear()
    assert (cached_price(1), calls, cached_price.invalidate(1)) == (12, [], True)


@pytest.mark.parametrize("options", [{"ignore": ["response", "tasks"]}, {"key": lambda id: id}])
def test_a_route_that_changes_its_response_runs_each_time(cache, calls, options):
    app, sent = FastAPI(), []
    changes = {
        "status": lambda response, tasks: setattr(response, "status_code", 403),
        "header": lambda response, tasks: response.headers.update({"etag": "1"}),
        "cookie": lambda response, tasks: response.set_cookie("seen"),
        "task": lambda response, tasks: tasks.add_task(sent.append, "mail"),
        "nothing": lambda response, tasks: response.headers.get("etag"),
    }

    @app.get("/{id}")
    @cache.cached(name="route", **options)
    async def route(id: str, response: Response, tasks: BackgroundTasks) -> str:
        calls.append(id)
        changes[id](response, tasks)
        return id

    async def browse():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            replies = [await client.get(f"/{id}") for id in changes]
            return [(each.status_code, each.headers, each.json()) for each in replies]

    assert asyncio.run(browse()) == asyncio.run(browse())
    assert (sent, calls.count("nothing")) == (["mail"] * 2, 1)


def test_nor_do_those_who_waited_for_it_go_without_the_change(ns):
    release, responses = threading.Event(), [Response(), Response()]

    @ns.cached(ignore=["response"])
    def report(id, response):
        assert release.wait(20)
        response.status_code = 403
        return "no"

    threads = [threading.Thread(target=report, args=(1, each)) for each in responses]
    for thread in threads:
        thread.start()
    eventually(lambda: probe.waiting_callers(ns, 1))
    release.set()
    for thread in threads:
        thread.join()
    assert [each.status_code for each in responses] == [403, 403]


@pytest.mark.parametrize("other", [False, None])
def test_keys_with_no_alias_do_not_share_a_local_entry(cache, other):
    @cache.namespace("balances").cached(key=lambda address, pending: (address, pending))
    def balance(address, pending):
        return address % 1000

    ann, bob = 10**47 + 111, 10**47 + 222
    assert [balance(each, other) for each in (ann, bob, ann, bob)] == [111, 222, 111, 222]
    assert cache.stats().loads == 2
