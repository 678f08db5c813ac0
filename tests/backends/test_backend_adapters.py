"""What is one framework's own."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections import defaultdict
from datetime import datetime
from decimal import Decimal
from importlib.metadata import version
from uuid import UUID
from zoneinfo import ZoneInfo

import anyio
import flask
import pytest

import tiered
from tiered import testing
from tiered.contrib._backends.unsigned import UnsignedPickles
from tiered.contrib.django import CacheBackend


def only(kind):
    return pytest.mark.parametrize("kind", [kind])


@only("django")
def test_djangos_async_calls_use_no_thread(backend, monkeypatch):
    cache = backend().native
    monkeypatch.delattr("django.core.cache.backends.base.sync_to_async")

    async def main():
        await cache.aset("n", 1)
        assert await cache.aset_many({"a": None, "b": 2}) == []
        assert await cache.aget_many(["a", "b", "c"]) == {"a": None, "b": 2}
        assert await cache.aget("a", "default") is None and await cache.ahas_key("a")
        assert (await cache.aincr("n", 5), await cache.adecr("n")) == (6, 5)
        assert await cache.aget_or_set("c", lambda: 3) == 3 and not await cache.aadd("c", 4)
        assert await cache.aincr_version("c") == 2 and await cache.aget("c", version=2) == 3
        assert await cache.atouch("a", 0) and not await cache.adelete("a")
        await cache.adelete_many(["b"])
        assert await cache.aget("b", "default") == "default" and await cache.aclear()
        with pytest.raises(ValueError, match="not found"):
            await cache.aincr("n")

    anyio.run(main)


@only("django")
def test_the_settings_of_rediscache_do_and_equal_ones_share_a_node(backend, server):
    backend()
    params = {"OPTIONS": {"db": 5, "socket_timeout": 1, "pool_class": "redis.ConnectionPool"}}
    url = f"redis://{server.address}"
    locations = url, [url, url + "/1"], f"{url},{url}/1"
    [node] = {CacheBackend(location, params).tiered for location in locations}
    with node:
        CacheBackend(url, params).set("k", 1)
        assert "db5" in server.info("INFO", "keyspace")


@only("django")
def test_a_new_session_fails_at_once_in_an_outage(backend):
    a = backend()
    with testing.outage(a.node), pytest.raises(tiered.Unreachable):
        a.add(a.session, {})


def test_djangos_backend_needs_no_sql_parser():
    program = """
import sys, pytest
sys.modules["sqlglot"] = sys.modules["anyascii"] = None
from tiered.contrib.django import CacheBackend
with pytest.raises(ImportError, match=r"tiered\\[django]"):
    from tiered.contrib.django import Invalidator
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Basket:
    pass


def test_an_entry_whose_class_has_moved_is_a_miss_and_stays_for_the_old_release(
    backend, kind, monkeypatch
):
    cache = backend()
    cache.set_many({"basket": Basket(), "plain": [1]})
    with monkeypatch.context() as deploy:
        deploy.delitem(globals(), "Basket")
        assert cache.get("basket") is None
        assert cache.get_many(["basket", "plain"]) == {"plain": [1]}
        if kind == "django":
            assert not cache.native.has_key("basket")
        elif kind == "flask":
            assert not cache.app.extensions["cache"][cache.native].has("basket")
    assert type(cache.get("basket")) is Basket


@only("django")
def test_get_or_set_replaces_an_entry_that_no_longer_loads(backend, monkeypatch):
    cache = backend().native
    cache.set_many({"a": Basket(), "b": Basket()})
    monkeypatch.delitem(globals(), "Basket")
    assert cache.get_or_set("a", "new") == anyio.run(cache.aget_or_set, "b", "new") == "new"
    assert cache.get_many("ab") == {"a": "new", "b": "new"}


@pytest.mark.parametrize("kind", ["flask", "dogpile"])
def test_with_no_secret_plain_data_is_shared_and_the_rest_asks_for_one(backend, tmp_path):
    a, b = backend(secrets=[None]), backend(secrets=[None])
    when = datetime(2020, 1, 1, tzinfo=ZoneInfo("Europe/Oslo"))
    value = {"k": (when, Decimal("1.5"), UUID(int=1), {b"x"}, 1j, defaultdict(list, a=[None]))}
    a.set("k", value)
    with pytest.raises(tiered.EncodeError, match=r"(?i)mkdir.*secret"):
        a.set("k", [MakesAFolder(tmp_path / "made")])
    assert a.get("k") == b.get("k") == value


@pytest.mark.parametrize("kind", ["flask", "dogpile"])
def test_with_no_secret_nothing_in_redis_runs_code(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(UnsignedPickles, "dumps", lambda self, value: pickle.dumps(value))
    forger, reader = backend(secrets=[None]), backend(secrets=[None])
    forger.set_many({"k": MakesAFolder(tmp_path / "made"), "plain": [1]})
    assert reader.get("k") is None and reader.get_many(["k", "plain"]) == {"plain": [1]}
    assert not (tmp_path / "made").exists()


def abort():
    flask.abort(404)


@only("flask")
@pytest.mark.parametrize(
    "view",
    [lambda: flask.jsonify(1), lambda: flask.redirect("/there"), abort],
    ids=["json", "redirect", "error"],
)
def test_with_no_secret_flasks_responses_are_cached(backend, view):
    if view is abort and version("Flask-Caching") < "2.5":
        pytest.skip("it caches no errors yet")
    calls, answers = [], []
    for site in backend(secrets=[None]), backend(secrets=[None]):
        site.app.get("/")(site.native.cached(60)(lambda: calls.append(1) or view()))
        response = site.app.test_client().get("/")
        answers.append((response.status, response.headers, response.data))
    assert answers[0] == answers[1] and calls == [1]


@only("flask")
def test_flasks_decorators_follow_the_fleet(backend):
    numbers = itertools.count()

    def make_site():
        site = backend()

        @site.native.memoize(60)
        def number(key):
            return next(numbers)

        @site.app.get("/")
        @site.native.cached(60)
        def page():
            return f"page {next(numbers)}"

        site.app.add_url_rule("/number", "number", lambda: str(number(1)))
        site.app.add_url_rule("/forget", "forget", lambda: str(site.native.delete_memoized(number)))
        return site.app.test_client()

    a, b = make_site(), make_site()
    assert [client.get("/").text for client in (a, b, b)] == ["page 0"] * 3
    assert [client.get("/number").text for client in (a, b, b)] == ["1"] * 3
    a.get("/forget")
    assert b.get("/number").text == "2"


@only("dogpile")
def test_dogpiles_lock_makes_one_creator_for_the_fleet(backend):
    options = {"distributed_lock": True, "lock_sleep": 0.01}
    a, b = backend(options=options), backend(options=options)
    seen = []
    waiter = threading.Thread(target=lambda: seen.append(b.native.get_or_create("k", lambda: "b")))

    def create():
        assert b.native.backend.get_mutex("k").locked()
        waiter.start()
        waiter.join(0.1)
        return "a"

    assert a.native.get_or_create("k", create) == "a"
    waiter.join()
    assert seen == ["a"]
    with testing.outage(a.node):
        assert a.native.get_or_create("other", lambda: "made") == "made"


@only("dogpile")
def test_a_lock_that_ran_out_is_not_taken_from_its_next_holder(backend):
    a = backend(options={"distributed_lock": True, "lock_timeout": 5})
    first, second, third = (a.native.backend.get_mutex("k") for _ in range(3))
    assert first.acquire(False) and not second.acquire(False)
    testing.advance(a.node, 6)
    assert second.acquire(False)
    first.release()
    assert not third.acquire(False)
