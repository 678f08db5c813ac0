"""Pauses of writes that concern one shard, or do not end."""

from harness import wait_for_state
from servers import ClusterGroup
from support import eventually, fill

from tiered import testing


def test_a_shard_that_holds_its_writes_holds_up_no_event(node):
    with ClusterGroup(node_timeout=60) as cluster:
        reader, writer = node(cluster.url), node(cluster.url, redis_timeout=0.6)
        held = next(s for s in cluster.shards if s is not cluster.shard_of("{tiered}"))
        there = {cluster.shard_of(f"tiered:items:{key}") is held: key for key in range(20)}
        items = reader.namespace("items")
        fill(items, there.values())
        held.primary.call("CLIENT", "PAUSE", 60_000, "WRITE")
        assert not writer.namespace("items").invalidate_many(there.values())
        eventually(lambda: items.get(there[False]) is None)
        assert writer.health().state == "ok"
        held.primary.call("CLIENT", "UNPAUSE")
        eventually(lambda: items.get(there[True]) is None)


def test_a_pause_that_outlasts_any_failover_is_an_outage(server, node):
    cache = node(server.url, redis_timeout=0.2)
    server.call("CLIENT", "PAUSE", 60_000, "WRITE")
    assert not cache.namespace("items").invalidate(1)
    testing.advance(cache, 10)
    wait_for_state(cache, "outage")
    assert "has held writes" in cache.health().cause
    server.call("CLIENT", "UNPAUSE")
    eventually(lambda: not cache.health().pending)
