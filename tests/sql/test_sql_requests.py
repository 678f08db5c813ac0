"""A request or a task sees every write that was committed before it began."""

import celery
import flask
import pytest
from django.test import Client
from django_shop import views
from sql_fleet import Fleet
from stores import on


def in_django(function, monkeypatch):
    monkeypatch.setattr(views, "action", function)
    return lambda: Client().get("/blocking").json()


def in_flask(function, monkeypatch):
    app = flask.Flask(__name__)
    app.get("/")(lambda: function())
    return lambda: app.test_client().get("/").json


def in_celery(function, monkeypatch):
    @celery.Celery(set_as_current=False).task
    def task():
        return function()

    return lambda: task.apply().get()


@on("sqlalchemy-sqlite")
@pytest.mark.parametrize("framework", [in_django, in_flask, in_celery])
def test_though_its_node_has_not_heard_of_it(store, node, server, proxy, monkeypatch, framework):
    fleet = Fleet(node, server.url, proxy.url, coherence_window=60)
    store.watch(fleet.here).cache_queries(store.everything)
    request = framework(store.prices, monkeypatch)
    assert request() == request() == [10, 10]
    proxy.mute(only="subscribers")
    store.outside("UPDATE item SET price = 11")
    fleet.there.invalidate_tags("sql:item", "sql:item/*")
    assert request() == [11, 11]
