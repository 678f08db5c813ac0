"""The promises, across Sentinel's failovers and a Cluster's."""

import probe
import pytest
from harness import wait_for_state
from linking import documented_acl, work_through
from servers import ClusterGroup, SentinelGroup
from support import eventually, stop_replicating

KEYS = range(60)
SAFE = "app on >pw ~* &* +@all -@dangerous"


def new(key):
    return "new"


def fill(items, keys=KEYS):
    return items.get_many(keys, lambda missing: dict.fromkeys(missing, "old"))


def listeners(server):
    return server.call("PUBSUB", "NUMSUB", "tiered::0")[1]


def keys_on(cluster, shard):
    return [key for key in KEYS if cluster.shard_of(f"tiered:items:{key}") is shard]


def log_and_other(cluster):
    log = cluster.shard_of("{tiered}")
    return log, next(shard for shard in cluster.shards if shard is not log)


@pytest.mark.parametrize("login", [{}, {"username": "app", "password": "pw"}], ids=["all", "safe"])
@pytest.mark.parametrize("fate", ["dies", "lives on"])
def test_no_invalidation_is_lost_in_a_sentinel_failover(node, fate, login):
    with SentinelGroup({"user": SAFE}) as group:
        nodes = writer, reader = node(group.url, redis=login), node(group.url, redis=login)
        written, read = writer.namespace("items"), reader.namespace("items")
        fill(written), fill(read)
        group.sync()
        former, [heir] = group.primary, group.replicas
        stop_replicating(heir, former)
        assert written.invalidate(1)
        assert heir.call("EXISTS", "tiered:items:1")

        if fate == "dies":
            group.kill_primary()
            written.invalidate(2)
            group.wait_for_failover(former)
        else:
            group.fail_over()
            written.invalidate(2)

        eventually(lambda: listeners(heir) == 2)
        eventually(lambda: writer.catch_up() and not writer.health().pending and reader.catch_up())
        if former.running:
            assert listeners(former) == 0
        for cache in (*nodes, node(group.url, redis=login)):
            assert [cache.namespace("items").get_or_load(key, new) for key in (1, 2)] == ["new"] * 2
        written.set(3, "newer")
        eventually(lambda: read.get(3) == "newer")
        assert b"newer" in heir.client().get("tiered:items:3")


def test_the_documented_acls_are_enough_for_sentinel(node):
    with SentinelGroup({"user": f"shop on >pw {' '.join(documented_acl())}"}) as group:
        rules = set(documented_acl("A user on the Sentinels")) - set(documented_acl())
        for sentinel in group.sentinels:
            sentinel.call("ACL", "SETUSER", "watcher", "on", ">watch", *rules)
        url = f"{group.url}?sentinel_username=watcher&sentinel_password=watch"
        login = {"username": "shop", "password": "pw"}
        work_through(*(node(url, prefix="shop", redis=login) for _ in range(2)))
        assert "user=watcher" in group.sentinels[0].call("CLIENT", "LIST")


@pytest.mark.parametrize("pattern", ["{}", "{{user}}:{}", "}}{{same}}{}"])
def test_a_namespace_spreads_over_all_shards_whatever_its_braces(cluster, node, pattern):
    keys = [pattern.format(key) for key in KEYS]
    filled = fill(node(cluster.url).namespace("items"), keys)
    assert all(len(server.call("KEYS", "tiered:items:*")) > 5 for server in cluster.servers)
    assert node(cluster.url).namespace("items").get_many(keys) == filled


def test_resharding_keeps_entries_and_invalidations_under_the_documented_acl(cluster, node):
    for server in cluster.servers:
        server.call("ACL", "SETUSER", "shop", "on", ">pw", *documented_acl("Cluster"))
    settings = {"prefix": "shop", "redis": {"username": "shop", "password": "pw"}}
    url = cluster.url.replace(cluster.servers[0].userinfo, "")
    writer, reader = node(url, **settings), node(url, **settings)
    work_through(writer, reader)
    written, read = writer.namespace("items"), reader.namespace("items")
    written.set("bystander", "kept")
    written.set(1, 0)

    for moving in ("shop:items:1", "{shop}"):
        move = cluster.begin_move(moving)
        for step in (lambda: None, move.move_keys, move.finish):
            step()
            written.set(1, value := f"{moving} {id(step)}")
            assert reader.catch_up()
            assert read.get(1) == value
            assert written.invalidate(1)
            assert reader.catch_up()
            assert read.get(1) is None
    assert node(url, **settings).namespace("items").get("bystander") == "kept"
    assert writer.health().state == reader.health().state == "ok"
    assert not any(server.call("ACL", "LOG") for server in cluster.servers)


def test_a_lost_shard_is_an_outage_only_for_its_keys(cluster, node, caplog):
    writer, reader = (node(cluster.url, redis_timeout=1) for _ in range(2))
    written, read = writer.namespace("items"), reader.namespace("items")
    log, lost = log_and_other(cluster)
    [gone, unread, *_], [kept, *_] = keys_on(cluster, lost), keys_on(cluster, log)
    fill(written), fill(read, [gone])
    lost.primary.freeze()

    assert read.lookup(unread, new).source == "origin"
    assert read.lookup(kept, new).source == "redis"
    written.invalidate(gone)
    eventually(lambda: read.get(gone) is None)
    assert written.invalidate(kept)
    assert writer.health().state == reader.health().state == "ok"

    lost.primary.thaw()
    eventually(lambda: not writer.health().pending)
    for cache in (writer, reader, node(cluster.url)):
        assert cache.namespace("items").get_or_load(gone, new) == "new"
    assert "keys on one shard do without Redis" in caplog.text


def test_losing_the_logs_shard_is_an_outage(cluster, node):
    cache, (log, _) = node(cluster.url, redis_timeout=0.5), log_and_other(cluster)
    items = cache.namespace("items")
    fill(items)
    log.primary.freeze()
    wait_for_state(cache, "outage")
    assert log.primary.address in cache.health().cause
    assert items.get(1) == "old"
    assert not items.invalidate(1)
    log.primary.thaw()
    eventually(lambda: cache.catch_up() and not cache.health().pending)
    assert node(cluster.url).namespace("items").get(1) is None


@pytest.mark.parametrize("login", [{}, {"username": "app", "password": "pw"}], ids=["all", "safe"])
def test_a_shards_failover_does_not_bring_an_old_value_back(node, login):
    with ClusterGroup({"user": SAFE}, replicas=1, node_timeout=60) as cluster:
        writer = node(cluster.url, redis=login)
        for shard in reversed(log_and_other(cluster)):
            key, heir = keys_on(cluster, shard)[0], shard.replicas[0]
            items = writer.namespace("items")
            items.set(key, "old")
            cluster.sync()
            stop_replicating(heir, shard.primary)
            assert items.invalidate(key)
            shard.primary.kill()
            assert heir.call("KEYS", f"tiered:items:{key}")
            cluster.fail_over(shard)

            def settled(cache, heir=heir):
                return heir.port in probe.shard_ports(cache) and cache.catch_up()

            eventually(lambda: settled(writer))
            newcomer = node(cluster.url, redis=login)
            eventually(lambda newcomer=newcomer: settled(newcomer))
            assert newcomer.namespace("items").get_or_load(key, new) == "new"
            assert items.get_or_load(key, new) == "new"
            eventually(lambda: not writer.health().pending)
