"""The origin's load through an outage, and through the recovery that follows it."""

import itertools
import time

import probe
import pytest
from faulting import DEFAULTS, every_runtime, kinds, wait_for_new_epoch
from harness import WAIT, wait_for_state
from support import eventually, fill

from benchmarks import outage
from tiered import testing

KEYS = range(300)


def allowed(began, rate=20):
    """The reloads that `outage_refresh_rate` allows since then."""
    return rate * (0.25 + time.monotonic() - began)


@pytest.mark.parametrize("fault", outage.FAULTS)
def test_32_threads_read_an_expired_set_with_no_error_and_few_loads(fault):
    run = outage.measure(fault, seconds=0.4, keys=500, think=0.002)
    assert run.errors == 0
    assert 0 < run.loads <= run.allowed_loads < run.reads


@pytest.mark.parametrize("connections", [2, 64])
def test_the_callers_who_discover_the_outage_do_not_stampede(server, node, connections):
    cache = node(server.url, redis={"max_connections": connections}, **DEFAULTS)
    items = cache.namespace("items", ttl=10)
    fill(items, KEYS)
    node.advance(10)
    with every_runtime() as callers:
        server.freeze()
        began = time.monotonic()
        pairs = zip(itertools.cycle(callers), KEYS)
        calls = [caller.start(items.get_or_load, key, lambda key: "new") for caller, key in pairs]
        assert [call.result(WAIT) for call in calls].count("new") <= allowed(began)
    server.kill()


def test_callers_who_run_out_of_time_before_any_verdict_do_not_stampede(server, node):
    cache = node(server.url, redis={"max_connections": 1}, **DEFAULTS)
    items = cache.namespace("items", ttl=10)
    fill(items, KEYS)
    node.advance(10)
    give_back = probe.take_connection(cache)
    with every_runtime() as callers:
        began = time.monotonic()
        pairs = zip(itertools.cycle(callers), KEYS)
        calls = [caller.start(items.get_or_load, key, lambda key: "new") for caller, key in pairs]
        assert 0 < [call.result(WAIT) for call in calls].count("new") <= allowed(began)
    give_back()


def lose_by_flush(server, cache):
    server.call("FLUSHALL")


def lose_by_restart(server, cache):
    server.kill()
    wait_for_state(cache, "outage")
    server.start()


@pytest.mark.parametrize("lose", [lose_by_flush, lose_by_restart])
def test_local_values_carry_a_node_into_a_new_epoch(server, node, caller, origin, lose):
    events = []
    cache = node(server.url, on_event=events.append)
    items = cache.namespace("items")
    fill(items, KEYS)
    before = probe.epoch(cache)
    lose(server, cache)
    wait_for_new_epoch(cache, before)
    assert cache.health().state == "recovering"
    began = time.monotonic()
    results = [caller(items.lookup, key, origin.load) for key in KEYS[:100]]
    assert 0 < len(origin.loads) <= allowed(began)
    assert sum(result.stale for result in results) == 100 - len(origin.loads)
    eventually(lambda: "new_epoch" in kinds(events))


def test_what_expired_during_an_outage_is_reloaded_at_the_same_pace(proxy, node):
    cache = node(proxy.url)
    items = cache.namespace("items", ttl=10)
    fill(items, KEYS)
    proxy.refuse()
    wait_for_state(cache, "outage")
    node.advance(10)
    proxy.heal()
    wait_for_state(cache, "recovering")
    began = time.monotonic()
    assert [items.get_or_load(key, lambda key: "new") for key in KEYS].count("new") > 0
    assert items.stats().loads - 1 <= allowed(began)


@pytest.mark.parametrize("trouble", ["outage", "flush"])
def test_what_had_expired_before_the_trouble_does_not_come_back(server, node, trouble):
    cache = node(server.url)
    items = cache.namespace("items", outage_refresh_rate=0)
    items.set("before", "old", ttl=1)
    items.set("during", "old", ttl=20)
    testing.advance(cache, 10)
    if trouble == "outage":
        with testing.outage(cache):
            node.advance(30)
    else:
        before = probe.epoch(cache)
        server.call("FLUSHALL")
        wait_for_new_epoch(cache, before)
    items.set("after", "old", ttl=1)
    testing.advance(cache, 1)
    found = {
        key: items.get_or_load(key, lambda key: "new") for key in ("before", "during", "after")
    }
    assert found == {"before": "new", "during": "old", "after": "new"}


def test_stale_values_end_at_staggered_times_and_all_by_the_end(server, node):
    events = []
    cache = node(server.url, recovery=1000, on_event=events.append)
    items = cache.namespace("items", ttl=None, outage_refresh_rate=0)
    fill(items, KEYS)
    before = probe.epoch(cache)
    server.call("FLUSHALL")
    wait_for_new_epoch(cache, before)
    loads = []
    for _ in range(10):
        testing.advance(cache, 100)
        loads.append(0)

        def load(keys):
            loads[-1] += len(keys)
            return dict.fromkeys(keys, "new")

        values = items.get_many(KEYS, load)
    assert set(values.values()) == {"new"}
    assert loads[:2] == [0, 0]
    assert max(loads) < len(KEYS) / 4
    assert cache.health().state == "ok"
    eventually(lambda: kinds(events)[-1] == "recovered")


def test_one_nodes_reload_serves_the_others_in_a_recovery(server, node):
    caches = [node(server.url) for _ in range(2)]
    first, second = (cache.namespace("items", outage_refresh_rate=0) for cache in caches)
    for items in (first, second):
        fill(items, [1])
    before = probe.epoch(caches[0])
    server.call("FLUSHALL")
    for cache in caches:
        wait_for_new_epoch(cache, before)
    assert second.lookup(1, str).stale
    assert first.lookup(1, lambda key: "new", fresh=True).source == "origin"
    result = second.lookup(1, str)
    assert (result.value, result.source, result.stale) == ("new", "redis", False)


def test_an_invalidation_during_a_recovery_ends_the_stand_in(server, node):
    caches = [node(server.url) for _ in range(2)]
    items = caches[0].namespace("items", outage_refresh_rate=0)
    fill(items, [1, 2])
    before = probe.epoch(caches[0])
    server.call("FLUSHALL")
    wait_for_new_epoch(caches[1], before)
    assert caches[1].namespace("items").invalidate(1)
    wait_for_new_epoch(caches[0], before)
    assert items.get_many([1, 2], lambda keys: dict.fromkeys(keys, "new")) == {1: "new", 2: "old"}


def test_a_node_that_fell_off_the_log_refills_from_redis_not_the_origin(server, proxy, node):
    server.call("CONFIG", "SET", "maxmemory", "10mb")  # So the log keeps under half a megabyte.
    events = []
    cache, other = node(proxy.url, on_event=events.append), node(server.url).namespace("items")
    items = cache.namespace("items")
    fill(items, KEYS)
    proxy.refuse()
    wait_for_state(cache, "outage")
    for key in KEYS[:50]:
        other.set(key, "new")
    other.invalidate_many(f"{key:0150}" for key in range(5000))
    proxy.heal()
    eventually(cache.catch_up)
    results = [items.lookup(key, str) for key in KEYS]
    assert [result.value for result in results] == ["new"] * 50 + ["old"] * 250
    assert {(result.source, result.stale) for result in results} == {("redis", False)}
    eventually(lambda: "log_gap" in kinds(events))


def test_reconnects_back_off_and_nodes_do_not_probe_in_step(server, node):
    caches = [node(server.url) for _ in range(5)]
    server.kill()
    pauses = [probe.record_heartbeat_pauses(cache) for cache in caches]
    eventually(lambda: all(pauses))
    assert max(map(max, pauses)) <= 0.25
    for cache in caches:
        wait_for_state(cache, "outage")
        probe.skip_time(cache, 5)
    eventually(lambda: all(noted and noted[-1] > 0.25 for noted in pauses))
    assert len({noted[-1] for noted in pauses}) == len(caches)
    assert max(map(max, pauses)) <= 0.5
    assert min(map(min, pauses)) >= 0.025


def test_callers_open_no_connections_during_an_outage(server, node):
    cache = node(server.url, **DEFAULTS)
    items = cache.namespace("items")
    server.call("REPLICAOF", server.host, server.reserve_port())
    wait_for_state(cache, "outage")
    before, began = int(server.info()["total_connections_received"]), time.monotonic()
    for key in KEYS:
        items.get_or_load(key, str)
        items.invalidate(key)
    opened = int(server.info()["total_connections_received"]) - before
    assert opened <= 5 + 10 * (time.monotonic() - began)


def test_an_outage_is_told_once_from_start_to_end(proxy, node, caplog):
    events = []
    cache = node(proxy.url, recovery=0.1, on_event=events.append)
    proxy.refuse()
    for key in range(20):
        cache.namespace("items").get_or_load(key, str)
    proxy.heal()
    eventually(lambda: "recovered" in kinds(events))
    assert kinds(events) == ["outage", "recovering", "recovered"]
    assert [entry.levelname for entry in caplog.records] == ["WARNING"]
