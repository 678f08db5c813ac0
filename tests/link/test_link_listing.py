"""Listing keys, and Django's plain client, beyond a single server."""

from servers import RedisServer, SentinelGroup

from tiered.contrib.django._redis_client import client_of


def test_keys_are_found_on_every_shard(cluster, node):
    cache = node(cluster.url)
    items = cache.namespace("items")
    items.set_many({f"{kind}{number}": 1 for kind in "ab" for number in range(50)}, ttl=100)
    assert (items.delete_pattern("a*"), items.get("a7")) == (50, None)
    assert sorted(items.keys()) == sorted(f"b{number}" for number in range(50))
    assert 90 < items.ttl("b7") <= 100.1
    with client_of(cache) as client:
        assert [client.incr(f"own{number}") for number in range(9)] == [1] * 9


def test_the_plain_client_reaches_a_sentinels_primary(node):
    with SentinelGroup(password="secret") as group, client_of(node(group.url)) as client:
        assert client.incr("own") == 1


def test_the_plain_client_uses_the_tls_options(node, tls):
    with RedisServer(tls=tls) as server, client_of(node(server.url)) as client:
        assert client.incr("own") == 1
