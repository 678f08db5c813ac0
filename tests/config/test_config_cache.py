"""Settings at work, through `Cache.from_config`."""

import asyncio
import contextlib
import logging

import probe
import pytest
from support import eventually

from tiered import Cache, ConfigError
from tiered._rig import RedisServer

TIERS = """
[namespaces.both]
[namespaces.local]
tiers = "Local"
[namespaces.redis]
tiers = "redis"
"""


@pytest.fixture
def node(write, server):
    """Opens one more node on the test's Redis, with this file."""
    with contextlib.ExitStack() as stack:

        def node(content="", **settings):
            path = write(f"url = '{server.url}'\nprefix = 'shop'\n{content}")
            return stack.enter_context(Cache.from_config(path, **settings))

        yield node


def read(namespace, origin="origin"):
    result = namespace.lookup(1, lambda key: origin)
    return result.value, result.source


def test_precedence_decides_the_expiry_in_redis(node, server, monkeypatch):
    monkeypatch.setenv("TIERED_NAMESPACES__ENVIRONMENT__TTL", "4h")
    cache = node("""
        [defaults]
        ttl = "1h"
        jitter = 0
        stale_ttl = 0
        [namespaces.section]
        ttl = "3h"
        [namespaces.environment]
        ttl = "3h"
    """)
    for hours, name in enumerate(["defaults", "code", "section", "environment"], 1):
        namespace = cache.namespace(name, **({} if name == "defaults" else {"ttl": "2h"}))
        read(namespace)
        assert namespace.settings.ttl == hours * 3600
        assert server.call("TTL", f"shop:{name}:1") == pytest.approx(hours * 3600, abs=120)


def test_three_kinds_of_tiers_side_by_side(node, server):
    one, other = node(TIERS), node(TIERS)
    for name, sources in {
        "both": ["origin", "local", "redis", "local"],
        "local": ["origin", "local", "origin", "local"],
        "redis": ["origin", "redis", "redis", "redis"],
    }.items():
        found = [read(cache.namespace(name), "old") for cache in (one, one, other, other)]
        assert found == [("old", source) for source in sources], name
        assert server.call("EXISTS", f"shop:{name}:1") == (name != "local")
        assert one.namespace(name).stats().local_entries == (name != "redis")
    for name in ("both", "local", "redis"):
        assert one.namespace(name).invalidate(1)
        assert other.catch_up()
        assert read(other.namespace(name), "new") == ("new", "origin")


def test_local_values_never_reach_redis(node, server):
    namespace = node(TIERS).namespace("local")
    with server.client(socket_timeout=10) as client, client.monitor() as monitor:
        read(namespace, "private")
        namespace.set(2, "private")
        server.call("ECHO", "the end")
        for command in monitor.listen():
            assert "private" not in command["command"]
            if "the end" in command["command"]:
                break
    assert namespace.get(2) == "private"


@pytest.mark.parametrize(
    "content", ["enabled = false\n[defaults]\nenabled = true", "[namespaces.a]\nenabled = false"]
)
def test_a_disabled_namespace_neither_reads_nor_fills_the_tiers(node, content):
    off, on = node(content).namespace("a"), node().namespace("a")
    assert read(off, "first") == ("first", "origin")
    assert read(on, "cached") == ("cached", "origin")
    assert read(off, "second") == ("second", "origin")
    assert off.get(1, "nothing") == "nothing"
    assert off.get_many([1], lambda keys: {1: "third"}) == {1: "third"}
    assert asyncio.run(off.aget_or_load(1, lambda key: "fourth")) == "fourth"
    assert read(on) == ("cached", "local")


def test_disabling_one_namespace_leaves_the_others_on(node, monkeypatch):
    monkeypatch.setenv("TIERED_NAMESPACES__A__ENABLED", "no")
    cache = node()
    assert [read(cache.namespace(name))[1] for name in "aabb"] == [*["origin"] * 3, "local"]


@pytest.mark.parametrize("setting", ["enabled = false", "tiers = 'local'", "tiers = 'redis'"])
def test_a_rolling_change_of_settings_loses_no_invalidation(node, setting):
    changed, unchanged = node(f"[defaults]\n{setting}"), node()
    writer, reader = changed.namespace("a"), unchanged.namespace("a", tags=lambda key, value: "t")
    for version, announce in enumerate(
        [
            lambda: writer.invalidate(1),
            lambda: writer.set(1, "new"),
            lambda: changed.invalidate_tags("t"),
            writer.clear,
        ]
    ):
        reader.set(1, version)
        assert read(reader) == (version, "local")
        assert changed.catch_up()
        announce()
        assert unchanged.catch_up()
        assert read(reader, "new")[0] == "new"


def warnings(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and "has not opened" in record.getMessage()
    ]


def test_an_unopened_section_is_reported_at_close(write, caplog):
    path = write("url = 'memory://'\n[namespaces.prodcts]\n[namespaces.users]")
    with Cache.from_config(path) as cache:
        cache.namespace("products"), cache.namespace("users")
        assert warnings(caplog) == []
    assert warnings(caplog) == [
        f"{path}: [namespaces.prodcts] configures a namespace that this program has not opened; "
        "did you mean 'products'?"
    ]


def test_an_unopened_section_is_reported_once_while_running(write, caplog, monkeypatch):
    probe.tune(monkeypatch, unopened_grace=0)
    events = []
    path = write("url = 'memory://'\ncoherence_window = 0.1\n[namespaces.prodcts]")
    with Cache.from_config(path, on_event=events.append) as cache:
        read(cache.namespace("products"))
        eventually(lambda: any(event.kind == "unopened_section" for event in events))
    assert len(warnings(caplog)) == 1


def test_a_memoized_function_is_configured_by_its_name(write):
    name = f"{__name__}.test_a_memoized_function_is_configured_by_its_name.top_ten"
    calls = []
    path = write(f"url = 'memory://'\n[namespaces.'{name}']\nenabled = false")
    with Cache.from_config(path) as cache:

        @cache.cached(enabled=True)
        def top_ten():
            calls.append(1)
            return []

        top_ten(), top_ten()
    assert len(calls) == 2


def test_asking_again_for_a_namespace(write):
    with Cache.from_config(write("url = 'memory://'\n[defaults]\njitter = 0")) as cache:
        first = cache.namespace("a", ttl="1m")
        assert cache.namespace("a") is cache.namespace("a", ttl=60, jitter="0%") is first
        with pytest.raises(ConfigError, match="ttl"):
            cache.namespace("a", ttl=61)


def test_a_password_from_the_environment_reaches_redis_and_no_log(write, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TIERED_REDIS__PASSWORD", "0123456789")
    with (
        RedisServer(password="0123456789") as server,
        Cache.from_config(write(f"url = 'redis://{server.address}'")) as cache,
    ):
        assert cache.namespace("a").invalidate(1)
        assert "0123456789" not in f"{cache!r} {cache.settings} {cache.health()} {caplog.text}"


def test_an_error_of_the_connection_layer_names_the_file(write):
    with pytest.raises(ConfigError, match=r"tiered\.toml: .*did you mean 'max_connections'"):
        Cache.from_config(write("url = 'redis://127.0.0.1'\nredis.max_conections = 5"))
