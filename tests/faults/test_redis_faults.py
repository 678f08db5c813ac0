"""Promises 5 and 6 under each way in which Redis fails, with default settings."""

import probe
import pytest
from faulting import DEFAULTS, every_runtime
from harness import WAIT, wait_for_state
from support import eventually, fill

from tiered._rig import RedisServer

BOOKKEEPING = [f"tiered::{{tiered}}{part}" for part in ("meta", "log", "tags")]


# Each fault begins, yields, and ends.


def killed(server, proxy):
    server.kill()
    yield
    server.start()


def frozen(server, proxy):
    server.freeze()
    yield
    server.thaw()


def slow(server, proxy):
    proxy.delay(0.2, direction="replies")
    yield
    proxy.heal()


def slower_than_the_timeout(server, proxy):
    proxy.delay(0.6, direction="replies")
    yield
    proxy.heal()


def losing_replies(server, proxy):
    proxy.mute(direction="replies")
    yield
    proxy.heal()


def out_of_memory(server, proxy):
    server.call("CONFIG", "SET", "maxmemory", 1)
    yield
    server.call("CONFIG", "SET", "maxmemory", 0)


def read_only(server, proxy):
    server.call("REPLICAOF", server.host, server.reserve_port())
    yield
    server.call("REPLICAOF", "NO", "ONE")


def short_of_replicas(server, proxy):
    server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    yield
    server.call("CONFIG", "SET", "min-replicas-to-write", 0)


def flushed(server, proxy):
    server.call("FLUSHALL")
    yield


def without_scripts(server, proxy):
    server.call("SCRIPT", "FLUSH")
    yield


def rolled_back(server, proxy):
    snapshot = server.snapshot()
    yield
    server.restart(snapshot)


@pytest.mark.parametrize(
    "fault",
    [
        killed,
        frozen,
        slow,
        slower_than_the_timeout,
        losing_replies,
        out_of_memory,
        read_only,
        short_of_replicas,
        flushed,
        without_scripts,
        rolled_back,
    ],
)
def test_no_call_fails_and_no_invalidation_is_lost(server, proxy, node, fault):
    writer, reader = (node(proxy.url, **DEFAULTS) for _ in range(2))
    ways = ["invalidate", "set", "tag", "clear"]
    cases = [f"{way}-{runtime}" for way in ways for runtime in range(3)]

    def opened(cache, case):
        return cache.namespace(case, tags=lambda key, value: [case])

    for case in cases:
        for cache in (writer, reader):
            fill(opened(cache, case), [1])
    untouched = writer.namespace("untouched")
    fill(untouched, [1])

    def write(caller, case):
        items = writer.namespace(case)
        match case.partition("-")[0]:
            case "invalidate":
                return caller.start(items.invalidate, 1)
            case "set":
                return caller.start(items.set, 1, "new")
            case "tag":
                return caller.start(writer.invalidate_tags, case)
        return caller.start(items.clear)

    def read(caller, namespace, row):
        return caller.start(namespace.get_or_load, 1, lambda key: row)

    course = fault(server, proxy)
    next(course)
    with every_runtime() as callers:
        pairs = list(zip(callers * len(ways), cases, strict=True))
        for call in [write(caller, case) for caller, case in pairs]:
            call.result(WAIT)
        reads = [read(caller, writer.namespace(case), "new") for caller, case in pairs]
        assert {call.result(WAIT) for call in reads} == {"new"}
        assert {read(caller, untouched, "old").result(WAIT) for caller in callers} == {"old"}
    next(course, None)

    eventually(lambda: writer.catch_up() and not writer.health().pending and reader.catch_up())
    newcomer = node(server.url)
    for case in cases:
        assert opened(newcomer, case).get(1) in (None, "new")
        eventually(lambda case=case: reader.namespace(case).get(1) in (None, "new"))


def test_a_flapping_redis_fails_no_call_and_loses_nothing(server, proxy, node):
    cache, other = node(proxy.url, **DEFAULTS), node(server.url).namespace("items")
    items = cache.namespace("items")
    with every_runtime() as callers:
        for version in range(12):
            other.get_or_load(1, lambda key, old=version - 1: old)
            caller = callers[version % 3]
            if version % 2:
                proxy.heal()
                eventually(cache.catch_up)
            else:
                proxy.refuse()
            caller(items.invalidate, 1)
            assert caller(items.get_or_load, 1, lambda key, new=version: new) == version
    eventually(lambda: not cache.health().pending and other.get(1) == 11)


@pytest.mark.parametrize("fault", [killed, frozen])
def test_a_node_starts_without_redis_and_joins_later(server, proxy, node, fault):
    fill(node(server.url).namespace("items"), range(3))
    course = fault(server, proxy)
    next(course)
    cache = node(server.url, connect=False, **DEFAULTS)
    items = cache.namespace("items")
    with every_runtime() as callers:
        reads = [each.start(items.get_or_load, 9, lambda key: "early") for each in callers]
        assert {call.result(WAIT) for call in reads} == {"early"}
        assert [each(items.invalidate, key) for key, each in enumerate(callers)] == [False] * 3
    wait_for_state(cache, "outage")
    next(course, None)
    wait_for_state(cache, "recovering")
    assert cache.health().pending == 0
    assert node(server.url).namespace("items").get_many(range(3)) == {}
    # It cannot know what was invalidated before it joined.
    assert items.get_or_load(9, lambda key: "later") == "later"


def test_a_full_redis_is_no_outage_and_still_carries_invalidations(server, node, caller, origin):
    events = []
    first = node(server.url, on_event=events.append).namespace("items")
    fill(first, [1, 2])
    server.call("CONFIG", "SET", "maxmemory", 1)
    second = node(server.url, on_event=events.append).namespace("items")
    assert caller(second.lookup, 1, origin.load).source == "redis"
    assert caller(second.lookup, 3, origin.load).source == "origin"
    assert caller(second.lookup, 3, origin.load).source == "local"
    assert caller(second.get_many, [2, 4], lambda keys: {4: "new"}) == {2: "old", 4: "new"}
    assert (caller(second.set, 1, "new"), caller(second.invalidate, 2)) == (False, True)
    eventually(lambda: first.get_many([1, 2]) == {})
    assert events == []


def test_a_read_only_redis_is_an_outage_that_names_its_cause(server, proxy, node):
    cache = node(server.url)
    course = read_only(server, proxy)
    next(course)
    assert cache.namespace("items").invalidate(1) is False
    assert (cache.health().state, cache.health().pending) == ("outage", 1)
    assert "READONLY" in cache.health().cause


def test_flushed_scripts_go_unnoticed(server, node, caller, origin):
    events = []
    items = node(server.url, on_event=events.append).namespace("items")
    server.call("SCRIPT", "FLUSH")
    caller(items.get_or_load, 1, origin.load)
    assert node(server.url).namespace("items").get(1) == "old"
    server.call("SCRIPT", "FLUSH")
    assert caller(items.invalidate, 1) is True
    assert events == []


WAYS = {
    "invalidate": lambda cache: cache.namespace("items").invalidate(1),
    "tag": lambda cache: cache.invalidate_tags("red"),
    "clear": lambda cache: cache.namespace("items").clear(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_node_started_after_a_rollback_does_not_read_the_old_value(server, node, way):
    """No node that knew of the invalidation is left to send it again."""
    with node(server.url) as cache:
        cache.namespace("items").set(1, "old", tags=["red"])
        snapshot = server.snapshot()
        assert WAYS[way](cache)
    server.restart(snapshot)
    assert server.call("EXISTS", "tiered:items:1")
    assert node(server.url, connect=False).namespace("items").get(1) is None


def test_a_reply_from_a_rolled_back_server_is_not_believed_before_a_heartbeat(server, node):
    cache = node(server.url, coherence_window=60)
    items = cache.namespace("items", tiers="redis")
    items.set(1, "old")
    snapshot = server.snapshot()
    items.invalidate(1)
    server.restart(snapshot)
    assert items.get_or_load(1, lambda key: "new") == "new"


@pytest.mark.parametrize("lost", BOOKKEEPING, ids=["meta", "log", "tags"])
@pytest.mark.parametrize("way", ["tag", "clear"])
def test_evicted_bookkeeping_brings_no_old_value_back(server, node, way, lost):
    with node(server.url) as cache:
        cache.namespace("items").set(1, "old", tags=["red"])
        assert WAYS[way](cache)
    witness = node(server.url)
    assert server.call("DEL", lost) == server.call("EXISTS", "tiered:items:1") == 1
    assert witness.namespace("items").get(1) is None
    assert node(server.url).namespace("items").get(1) is None


def test_a_redis_that_evicts_at_random(node):
    with RedisServer({"maxmemory": "3mb", "maxmemory-policy": "allkeys-random"}) as server:
        epochs = set()
        cache = node(server.url, **DEFAULTS)
        items = cache.namespace("items", tags=lambda key, value: ["red"])
        client, version = server.client(), 0

        def churn():
            nonlocal version
            version += 1
            client.mset({f"ballast:{version}:{n}": bytes(20_000) for n in range(10)})
            cache.invalidate_tags("red")
            assert items.get_or_load(version % 5, lambda key: version) == version
            epochs.add(probe.epoch(cache))
            return len(epochs) > 3

        eventually(churn, WAIT)


def test_a_subscriber_that_redis_drops_misses_nothing(server, proxy, node):
    server.call("CONFIG", "SET", "client-output-buffer-limit", "pubsub 4kb 0 0")
    events = []
    cache = node(proxy.url, on_event=events.append)
    items, other = cache.namespace("items"), node(server.url).namespace("items")
    fill(items, [1, 2])
    is_resubscribed = probe.watch_subscription(cache)
    other.invalidate_many([1, *(f"{n:0200}" for n in range(400))])
    eventually(is_resubscribed)
    eventually(lambda: items.get(1) is None)
    assert items.lookup(2).source == "local"
    assert events == []


def test_clear_spares_all_that_is_not_its_own(server, node):
    other_database = server.url.removesuffix("0") + "1"
    cleared = node(server.url).namespace("items")
    caches = [node(server.url), node(server.url, prefix="tiered2"), node(other_database)]
    spared = [caches[0].namespace("items2"), *(each.namespace("items") for each in caches[1:])]
    for items in (cleared, *spared):
        fill(items, [1])
    server.call("SET", "foreign", "kept")
    assert cleared.clear() and cleared.invalidate(1)
    for cache, items in zip(caches, spared, strict=True):
        assert cache.catch_up()
        assert items.lookup(1).source == "local"
        elsewhere = node(cache.settings.url, prefix=cache.settings.prefix)
        assert elsewhere.namespace(items.name).lookup(1).source == "redis"
    assert server.call("GET", "foreign") == "kept"
    assert not {"cmdstat_keys", "cmdstat_flushdb"} & set(server.info("INFO", "commandstats"))
