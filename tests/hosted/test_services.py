"""Servers that shard, hide, limit or lack something."""

import os
import threading

import probe
import pytest
from harness import WAIT, Caller
from services import Service, refusal, scripts_without, sharded
from support import eventually, fill

from tiered import Cache
from tiered._store.redis import scripts

KEYS = range(20)
FIRST_CALLS = {
    "invalidate": (lambda items: items.invalidate(1), None),
    "set": (lambda items: items.set(1, "new"), "new"),
    "set_many": (lambda items: items.set_many({1: "new", 30: "more"}), "new"),
}


@pytest.mark.parametrize("call", FIRST_CALLS)
def test_a_sharded_proxy_is_found_out_by_the_first_call(server, node, call):
    write, expected = FIRST_CALLS[call]
    with Service(server, sharded) as service:
        reader, writer, newcomer = (node(service.url) for _ in range(3))
        fill(reader.namespace("items"), KEYS)
        assert write(writer.namespace("items"))
        for cache in reader, newcomer:
            assert cache.catch_up()
            found = cache.namespace("items").get_many(KEYS)
            assert (found.pop(1, None), len(found)) == (expected, len(KEYS) - 1)
        assert {cache.health().state for cache in (reader, writer, newcomer)} == {"ok"}


@pytest.mark.parametrize("key", ["ROOM-1", "maxmemory"])
def test_a_key_that_a_proxy_quotes_is_not_taken_for_its_error(server, node, key):
    with Service(server, sharded) as service:
        fill(node(service.url).namespace("items"), [key])
        assert node(service.url).namespace("items").invalidate(key)
        assert node(service.url).namespace("items").get(key) is None


def test_a_set_that_reaches_its_shard_late_yields_to_its_nodes_invalidation(server, node):
    held, go_on = threading.Event(), threading.Event()

    def rule(words):
        if words[3:4] == [b"tiered:items:1"] and not held.is_set():
            held.set()
            go_on.wait(WAIT)
        return sharded(words)

    with Service(server, rule) as service:
        items = node(service.url).namespace("items")
        assert items.set(0, "finds the shards")
        earlier = Caller().start(items.set, 1, "old")
        assert held.wait(WAIT) and items.invalidate(1)
        go_on.set()
        earlier.result(WAIT)
        assert items.get(1) is node(service.url).namespace("items").get(1) is None


def test_a_database_may_gain_shards_while_nodes_run(server, node):
    with Service(server, lambda words: words) as service:
        items = node(service.url).namespace("items")
        assert items.set_many(dict.fromkeys(KEYS, "old"))
        service.rule = sharded
        assert items.set_many(dict.fromkeys(KEYS, "new"))
        assert node(service.url).namespace("items").get_many(KEYS) == dict.fromkeys(KEYS, "new")


@pytest.mark.parametrize("hidden", [["INFO"], ["TIME"], ["INFO", "TIME"]])
@pytest.mark.parametrize("witnessed", [False, True])
def test_a_rollback_is_noticed_where_scripts_are_restricted(server, node, hidden, witnessed):
    with Service(server, scripts_without(*hidden)) as service:
        first = node(service.url)
        fill(first.namespace("items"), KEYS)
        eventually(lambda: probe.is_subscribed(first) and first.catch_up())
        snapshot, epoch = server.snapshot(), probe.epoch(first)
        with node(service.url) as job:
            assert job.namespace("items").invalidate(1)
        assert first.catch_up() and probe.epoch(first) == epoch
        if not witnessed:
            first.close()
        server.restart(snapshot)
        if witnessed:
            eventually(lambda: first.catch_up() and probe.epoch(first) != epoch)
            eventually(lambda: probe.has_vouched(first))
        kept = node(service.url).namespace("items").get_many(KEYS)
        assert {*kept} == ({*KEYS} - {1} if witnessed else set())


def test_a_service_may_have_no_info_at_all(server, node):
    def rule(words, inside=scripts_without("INFO")):  # noqa: B008
        return refusal(b"ERR unknown command") if words[0] == b"INFO" else inside(words)

    with Service(server, rule) as service:
        assert node(service.url).namespace("items").set(1, "stored")
        assert node(service.url).namespace("items").get(1) == "stored"


def no_scripts(words):
    return [b"NONE"] if words[0].startswith(b"EVAL") else words


def no_streams(words):
    if words[0] == b"EVAL":
        lacking = b"""local real = redis
            local function only(call) return function(name, ...)
              return call(string.sub(name, 1, 1) == 'X' and 'NONE' or name, ...) end end
            local redis = {call = only(real.call), pcall = only(real.pcall)}
        """
        return [words[0], lacking + words[1], *words[2:]]
    return words


@pytest.mark.parametrize(
    ("rule", "named"), [(no_scripts, "needs Lua scripts"), (no_streams, "needs streams (XADD")]
)
def test_a_server_that_cannot_work_says_what_it_lacks(server, rule, named):
    with Service(server, rule) as service, Cache(service.url) as cache:
        assert cache.namespace("items").get_or_load(1, str) == "1"
        eventually(lambda: named in (cache.health().cause or ""))


def test_claims_do_without_the_set_options_of_redis_7(server, node):
    def rule(words):
        return refusal(b"ERR syntax error") if words[0] == b"SET" and b"GET" in words else words

    with Service(server, rule) as service:
        assert node(service.url).namespace("items").get_or_load(1, str) == "1"
        assert node(service.url).namespace("items").get(1) == "1"


@pytest.mark.parametrize("size", [2_000_000, 12_000_000])
@pytest.mark.parametrize("call", ["load", "set"])
@pytest.mark.parametrize("rule", [None, sharded])
def test_a_value_over_the_limit_is_counted_and_leaves_nothing_behind(
    server, node, call, size, rule
):
    server.call("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    values, events = {1: os.urandom(size), 2: os.urandom(700_000), 3: b"small"}, []
    with Service(server, rule) as service:
        cache = node(service.url if rule else server.url, on_event=events.append, redis_timeout=2)
        blobs = cache.namespace("blobs")
        if call == "set":
            assert blobs.set(1, b"old") and not blobs.set_many(values)
        else:
            assert blobs.get_many(values, lambda keys: values) == values
        assert (blobs.stats().uncacheable, cache.health().state) == (1, "ok")
        kept = ["tiered:blobs:2", "tiered:blobs:3"]
        eventually(lambda: sorted(server.call("KEYS", "tiered:blobs:*")) == kept)
        eventually(lambda: [event.kind for event in events] == ["uncacheable"])


@pytest.mark.parametrize("with_a_key", [False, True])
def test_a_second_copy_of_a_clear_on_shards_frees_no_later_lock(server, node, with_a_key):
    writes = []

    def recording(words):
        if words[1:2] == [scripts.WRITE]:
            writes.append(words)
        return sharded(words)

    with Service(server, recording) as service:
        cache = node(service.url)
        items = cache.namespace("items")
        items.set("warm", 1)
        with cache.transaction():
            items.clear()
            if with_a_key:
                cache.namespace("other").invalidate(1)
        clear = writes[-1]
        assert items.add("lock", "holder")
        server.client().execute_command(*clear)
        assert not items.add("lock", "second holder")


def test_a_delete_on_shards_does_not_fetch_the_value(server, node):
    with Service(server, sharded) as service:
        items = node(service.url).namespace("items", version="2")
        items.set("page", os.urandom(1 << 20), tags=["t"])
        sent = int(server.info()["total_net_output_bytes"])
        assert items.delete("page")
        assert int(server.info()["total_net_output_bytes"]) - sent < 1 << 16
