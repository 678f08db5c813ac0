"""Behind a proxy that routes to two servers, and tells nothing of either."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from harness import wait_for_state
from services import Shards, sharded
from support import eventually

from tiered._rig import RedisServer

KEYS = range(40)
META = "tiered::{tiered}meta"


@pytest.fixture
def shard():
    """The one without the log."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def service(server, shard):
    with Shards(server, shard) as service:
        yield service


def keys_on(service, shard):
    return [key for key in KEYS if service.shard_of(b"tiered:items:%d" % key) is shard]


def test_deletions_that_a_shard_has_lost_are_made_again(service, shard, node):
    reader = node(service.url)
    items = reader.namespace("items")
    lost, replaced, deleted, *_ = keys_on(service, shard)
    assert node(service.url).namespace("items").set_many(dict.fromkeys(KEYS, "old"))
    snapshot = shard.snapshot()
    with node(service.url) as job:
        assert job.namespace("items").invalidate(lost)
        assert job.namespace("items").set(replaced, "new")
        assert job.namespace("items").delete(deleted)
    assert reader.catch_up()
    shard.restart(snapshot)
    items.get(lost)  # It may take a copy of the old value.
    eventually(lambda: {*KEYS} - {*items.get_many(KEYS)} == {lost, replaced, deleted})
    assert node(service.url).namespace("items").get_many(KEYS) == items.get_many(KEYS)


def test_a_recheck_costs_no_newer_value_and_no_load(service, server, shard, node):
    cache, loads = node(service.url), []
    items = cache.namespace("items")
    row, counter, lock, *_ = keys_on(service, shard)
    assert items.set(counter, 1) and items.invalidate(row) and not items.delete(lock)
    assert items.incr(counter) == 2 and node(service.url).namespace("items").add(lock, "held")
    assert items.get_or_load(row, lambda key: loads.append(key) or "row")
    written = int(server.call("TIME")[0])
    eventually(
        lambda: cache.catch_up() and int(server.call("HGET", META, "rechecked1") or 0) > written + 1
    )
    assert cache.catch_up() and cache.catch_up()
    found = node(service.url).namespace("items").get_many([counter, lock, row])
    assert (found, loads) == ({counter: 2, lock: "held", row: "row"}, [row])


def test_a_new_node_takes_no_turn_for_what_it_has_not_heard(service, server, node):
    with node(service.url) as job:
        assert job.namespace("items").invalidate(0)
    assert node(service.url).catch_up()
    eventually(lambda: server.call("HEXISTS", META, "rechecked1"))
    assert not server.call("HEXISTS", META, "rechecked20")


@pytest.mark.parametrize(
    ("error", "cause"),
    [(None, "answers no command"), (b"-ERR upstream failure\r\n", "upstream failure")],
)
def test_a_proxy_that_greets_for_a_dead_server_is_an_outage(service, server, node, error, cause):
    service.error = error
    cache = node(service.url, redis_timeout=0.3)
    server.kill()
    wait_for_state(cache, "outage")
    eventually(lambda: cause in cache.health().cause)
    assert "Lua" not in cache.health().cause


def test_the_check_of_a_release_spares_a_lock_whose_call_began_before_it(service, shard, node):
    holder, waiter = (node(service.url).namespace("items") for _ in range(2))
    key = keys_on(service, shard)[0]
    name, held, released, checks = b"tiered:items:%d" % key, Event(), Event(), []

    def hold_the_add(words):
        if name in words and not held.is_set():
            held.set()
            released.wait(20)
        checks.extend([words] * (words[0] == b"MGET" and name in words))
        return sharded(words)

    assert holder.add(key, "first")
    service.rule = hold_the_add
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(waiter.add, key, "second")
        assert held.wait(20) and holder.delete(key)
        released.set()
        assert taken.result()
    eventually(lambda: len(checks) >= 2)
    assert not holder.add(key, "third")
