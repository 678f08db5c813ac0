"""A request or a task sees every write that was committed before it began, with no code."""

import asyncio
import subprocess
import sys

import celery.signals
import flask
import httpx
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.test import Client
from django_shop import views
from sql_fleet import Fleet
from stores import on


def in_django(function, monkeypatch):
    monkeypatch.setattr(views, "action", function)
    return lambda: Client().get("/blocking").json()


def in_django_on_asgi(function, monkeypatch):
    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(ASGIHandler())) as client:
            return (await client.get("http://testserver/blocking")).json()

    monkeypatch.setattr(views, "action", function)
    return lambda: asyncio.run(get())


def in_flask(function, monkeypatch):
    app = flask.Flask(__name__)
    app.get("/")(lambda: function())
    return lambda: app.test_client().get("/").json


def in_celery(function, monkeypatch):
    @celery.Celery(set_as_current=False).task
    def task():
        return function()

    return lambda: task.apply().get()


def after_an_eager_task(function, monkeypatch):
    task = in_celery(list, monkeypatch)
    return in_celery(lambda: task() + function(), monkeypatch)


@pytest.mark.parametrize(
    "framework", [in_django, in_django_on_asgi, in_flask, in_celery, after_an_eager_task]
)
def test_each_node_that_is_read_asks_once(databases, node, server, proxy, monkeypatch, framework):
    caches = [node(proxy.url, coherence_window=60) for _ in range(2)]
    writer, row = node(server.url).namespace("prices"), [10]
    prices = [cache.namespace("prices").cached(lambda id: row[0]) for cache in caches]
    both = framework(lambda: [price(1) for price in prices], monkeypatch)
    assert both() == both() == [10, 10]
    proxy.mute(only="subscribers")
    row[0] = 11
    writer.invalidate(1)
    assert both() == [11, 11]

    def round_trips():
        before = proxy.round_trips
        return [prices[0](1) for _ in range(5)] + [proxy.round_trips - before]

    one = framework(round_trips, monkeypatch)
    assert min(one() for _ in range(5)) == [11] * 5 + [1]  # A heartbeat may come in between.


@on("sqlalchemy-sqlite")
def test_a_cached_query(store, node, server, proxy, monkeypatch):
    fleet = Fleet(node, server.url, proxy.url, coherence_window=60)
    store.watch(fleet.here).cache_queries(store.everything)
    request = in_flask(store.prices, monkeypatch)
    assert request() == request() == [10, 10]
    proxy.mute(only="subscribers")
    store.outside("UPDATE item SET price = 11")
    fleet.there.invalidate_tags("sql:item", "sql:item/*")
    assert request() == [11, 11]


def test_a_framework_that_is_imported_after_the_first_read():
    program = """if True:
        from tiered import Cache, testing
        cache = Cache("memory://")
        cache.catch_up()
        import flask
        testing.advance(cache, 0)
        assert flask.request_started.receivers
    """
    subprocess.run([sys.executable, "-c", program], check=True)
