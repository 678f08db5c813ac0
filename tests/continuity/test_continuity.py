"""What loses no data in Redis costs no load, and what does brings no old value back."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import probe
import pytest
from harness import Caller
from servers import ClusterGroup, SentinelGroup
from support import eventually, fill, stop_replicating

from tiered import testing
from tiered._rig import RedisServer, find_server
from tiered._store.redis import scripts

KEYS = range(200)
META, LOG, TAGS = (f"tiered::{{tiered}}{name}" for name in ("meta", "log", "tags"))
NO_INFO = {"user": "default on nopass ~* &* +@all -info"}


def items_of(cache):
    return cache.namespace("items", local_size=10, tags=lambda key, value: [f"tag:{key}"])


def stock(cache):
    """Far more than the local tier holds, with some of it gone in each way."""
    items = items_of(cache)
    fill(items, KEYS)
    fill(cache.namespace("cleared"), [1])
    assert (
        items.invalidate(0)
        and cache.invalidate_tags("tag:1")
        and cache.namespace("cleared").clear()
    )
    assert cache.namespace("sessions").set("alice", "signed in", ttl="1h")
    assert cache.catch_up()


def missing(cache):
    """The items that it lacks. The session is there, and what was cleared is not."""
    eventually(cache.catch_up)
    assert cache.namespace("sessions").get("alice") == "signed in"
    assert cache.namespace("cleared").get(1) is None
    return sorted({*KEYS} - items_of(cache).get_many(KEYS).keys())


def deny_info(server):
    server.configure(NO_INFO)
    server.restart()


@contextmanager
def crossing(*witnesses):
    """The block breaks Redis. After it, the witnesses have gone on, and one has vouched."""
    epochs = [probe.epoch(cache) for cache in witnesses]
    yield
    for cache, epoch in zip(witnesses, epochs, strict=True):
        eventually(
            lambda cache=cache, epoch=epoch: cache.catch_up() and probe.epoch(cache) != epoch
        )
    eventually(lambda: all(map(probe.has_vouched, witnesses)))


@pytest.mark.parametrize("event", ["backup", "replica"])
def test_a_new_replication_id_is_no_loss_even_with_no_witness(server, node, tmp_path, event):
    with node(server.url) as first:
        stock(first)
    before = server.info("INFO", "replication")["master_replid"]
    server.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    with RedisServer() as replica:
        if event == "replica":
            replica.call("REPLICAOF", *server.address.split(":"))
        else:
            binary = Path(find_server())
            client = binary.with_name(binary.name.replace("server", "cli"))
            options = ["-p", server.address.split(":")[1], "--rdb", tmp_path / "backup.rdb"]
            subprocess.run([client, *options], check=True, capture_output=True)
        eventually(lambda: server.info("INFO", "replication")["master_replid"] != before)
        assert missing(node(server.url)) == [0, 1]


def test_a_restart_that_lost_nothing(server, node):
    events = []
    caches = [node(server.url, on_event=events.append) for _ in range(2)]
    stock(caches[0])
    assert caches[1].catch_up()
    for _ in range(2):
        with crossing(*caches):
            server.restart(server.snapshot())
        assert [missing(cache) for cache in (*caches, node(server.url))] == [[0, 1]] * 3
        eventually(lambda: all(probe.is_subscribed(each) and each.catch_up() for each in caches))
    assert "new_epoch" not in {event.kind for event in events}


def test_a_witness_keeps_its_local_values_fresh(server, node):
    cache = node(server.url)
    items = cache.namespace("items", tiers="local")
    items.set(1, "only here")
    assert cache.catch_up()
    with crossing(cache):
        server.restart(server.snapshot())
    assert items.lookup(1, fresh=True).value == "only here"


LOST = {
    "key": lambda cache: items_of(cache).invalidate(5),
    "set": lambda cache: items_of(cache).set(5, "new"),
    "tag": lambda cache: cache.invalidate_tags("tag:5"),
}


@pytest.mark.parametrize("write", LOST)
@pytest.mark.parametrize("first", ["witness", "newcomer", "writer"])
def test_a_witness_sends_again_what_a_writer_that_has_ended_cannot(
    server, proxy, node, write, first
):
    witness = node(proxy.url)
    stock(witness)
    snapshot = server.snapshot()
    with node(server.url) as job:
        assert LOST[write](job)
    assert witness.catch_up()
    with crossing(witness):
        proxy.refuse()
        server.restart(snapshot)
        early = node(server.url) if first == "newcomer" else None
        if early:
            assert items_of(early).get_many(KEYS) == {}
        elif first == "writer":
            probe.append_blindly(server.url)
        proxy.heal()
    for cache in filter(None, [witness, early, node(server.url)]):
        assert missing(cache) == [0, 1, 5]


def test_an_invalidation_after_the_break_ends_an_entry_from_before_it(server, node):
    cache = node(server.url)
    stock(cache)
    with crossing(cache):
        server.restart(server.snapshot())
    assert node(server.url).invalidate_tags("tag:5")
    assert missing(cache) == missing(node(server.url)) == [0, 1, 5]


def test_with_no_witness_earlier_entries_are_misses(server, node):
    with node(server.url) as first:
        stock(first)
        snapshot = server.snapshot()
        assert items_of(first).invalidate(5)
    server.restart(snapshot)
    assert items_of(node(server.url)).get_many(KEYS) == {}


@pytest.mark.parametrize("why", ["unsubscribed", "behind", "forgetful", "left out"])
def test_a_node_that_may_have_missed_something_is_no_witness(server, proxy, node, monkeypatch, why):
    cache = node(proxy.url)
    stock(cache)
    snapshot = server.snapshot()
    if why == "unsubscribed":
        proxy.refuse(only="subscribers")
        eventually(lambda: not probe.is_subscribed(cache) and cache.catch_up())
        assert cache.catch_up()
    elif why == "forgetful":
        probe.tune(monkeypatch, witness_bytes=0)
        assert items_of(cache).invalidate(6) and cache.catch_up()
    proxy.refuse()
    with node(server.url) as job:
        if why == "behind":
            assert items_of(job).invalidate(6)
            snapshot = server.snapshot()
        assert items_of(job).invalidate(5)
    epoch = probe.epoch(cache)
    server.restart(snapshot)
    if why == "left out":  # The snapshot shows other nodes at work long after.
        server.call("HINCRBY", META, "alive", 10)
    proxy.heal()
    eventually(lambda: cache.catch_up() and probe.epoch(cache) != epoch)
    assert items_of(cache).lookup(5, fresh=True).source is None
    assert items_of(node(server.url)).get_many(KEYS) == {}


def test_a_witness_of_one_break_is_none_of_the_next_until_it_has_caught_up(server, proxy, node):
    cache = node(proxy.url, coherence_window=10)
    stock(cache)
    eventually(lambda: probe.is_subscribed(cache) and cache.catch_up())
    assert cache.catch_up()
    proxy.refuse()
    server.restart(server.snapshot())
    with node(server.url) as job:
        assert job.catch_up()
        epoch, snapshot = probe.epoch(job), server.snapshot()
        assert items_of(job).invalidate(5)
    # It crosses into the job's epoch, but does not get to read that epoch's event.
    hold = proxy.hold_request(epoch)
    proxy.heal()
    hold.wait()
    proxy.refuse()
    hold.drop()
    server.restart(snapshot)
    proxy.heal()
    eventually(lambda: cache.catch_up() and probe.epoch(cache) != epoch)
    assert items_of(cache).lookup(5, fresh=True).source is None


def test_floors_are_not_taken_from_a_server_that_came_after_the_read(server, proxy, node):
    with node(server.url) as job:
        stock(job)
        snapshot = server.snapshot()
        assert job.invalidate_tags("tag:5")
    cache = node(proxy.url)
    eventually(lambda: probe.is_subscribed(cache) and cache.catch_up())
    probe.deafen_unless_asked(cache)
    hold = proxy.hold_request(scripts.TAG_FLOORS)
    read = Caller().start(items_of(cache).get, 5)
    hold.wait()
    with RedisServer() as successor:  # It takes over the address, with no moment of refusal.
        successor.restart(snapshot)
        server.call("CONFIG", "SET", "port", server.reserve_port())
        successor.call("CONFIG", "SET", "port", server.port)
        proxy.cut()
        assert read.result(20) is None


@pytest.mark.parametrize("evicted", [[META], [TAGS], [META, TAGS], [LOG, TAGS]])
def test_a_witness_puts_back_evicted_bookkeeping(server, node, evicted):
    cache = node(server.url)
    stock(cache)
    for _ in range(2):
        with crossing(cache):
            server.call("DEL", *evicted)
        assert missing(cache) == missing(node(server.url)) == [0, 1]
    assert cache.health().state == "ok"


def test_a_flush_still_makes_local_values_stale(server, node):
    cache = node(server.url)
    cache.namespace("items").set(1, "old")
    with crossing(cache):
        server.call("FLUSHALL")
    assert cache.namespace("items").lookup(1).stale


def test_a_rollback_to_an_epoch_that_the_node_never_saw_is_noticed_without_info(server, node):
    deny_info(server)
    with node(server.url) as first:
        stock(first)
    snapshot = server.snapshot()
    server.call("FLUSHALL")
    cache = node(server.url)
    with node(server.url) as job:
        assert items_of(job).invalidate(5)
    server.restart(snapshot)
    eventually(cache.catch_up)
    assert items_of(cache).get(5) is None


def test_a_sentinel_failover(node):
    with SentinelGroup() as group:
        cache = node(group.url)
        stock(cache)
        group.sync()
        with crossing(cache):
            group.fail_over()
        assert missing(cache) == missing(node(group.url)) == [0, 1]


@pytest.fixture
def cluster():
    with ClusterGroup(replicas=1, node_timeout=60) as cluster:
        yield cluster


def wait_for_bookmarks(cluster, cache):
    def marks():
        return [shard.primary.call("KEYS", "tiered::*bookmark") for shard in cluster.shards]

    eventually(lambda: cache.catch_up() and all(marks()))


def test_failovers_in_a_cluster(cluster, node):
    cache = node(cluster.url, redis_timeout=1)
    wait_for_bookmarks(cluster, cache)
    stock(cache)
    for shard in cluster.shards:
        # After the bookmark and behind another's event, a `set` has to be told from an old value.
        with node(cluster.url) as deaf:
            probe.deafen(deaf)
            cache.invalidate_tags("unrelated")
            assert deaf.namespace("sessions").set("alice", "signed in", ttl="1h")
        locks = cache.namespace(f"locks{cluster.shards.index(shard)}")
        assert all(locks.add(key, "held") for key in range(20))
        assert cache.catch_up()
        cluster.sync()
        with crossing(cache):
            cluster.fail_over(shard)
        assert len(locks.get_many(range(20))) == 20
        with node(cluster.url) as newcomer:
            assert missing(newcomer) == [0, 1]
        eventually(lambda: probe.is_subscribed(cache) and cache.catch_up())
    assert missing(cache) == [0, 1]


@pytest.mark.parametrize("holds_the_log", [False, True])
def test_a_shard_that_is_set_back_loses_its_deletions_only_until_a_witness_comes(
    cluster, node, holds_the_log
):
    witness = node(cluster.url, redis_timeout=1)
    wait_for_bookmarks(cluster, witness)
    stock(witness)
    shard = next(s for s in cluster.shards if (s is cluster.shard_of(META)) == holds_the_log)
    key = next(key for key in KEYS[2:] if cluster.shard_of(f"tiered:items:{key}") is shard)
    cluster.sync()
    stop_replicating(shard.replicas[0], shard.primary)
    with node(cluster.url) as job:
        assert items_of(job).invalidate(key)
    assert witness.catch_up()
    with crossing(witness):
        shard.primary.kill()
        cluster.fail_over(shard)
    assert missing(witness) == missing(node(cluster.url)) == [0, 1, key]


def test_without_info_a_shard_that_returns_from_its_snapshot_is_mended_too(node):
    with ClusterGroup(node_timeout=60, config=NO_INFO) as cluster:
        witness = node(cluster.url, redis_timeout=1)
        stock(witness)
        shard = next(s for s in cluster.shards if s is not cluster.shard_of(META))
        key = next(key for key in KEYS[2:] if cluster.shard_of(f"tiered:items:{key}") is shard)
        snapshot = shard.primary.snapshot()
        with node(cluster.url) as job:
            assert items_of(job).invalidate(key)
        shard.primary.restart(snapshot)
        eventually(lambda: missing(witness) == [0, 1, key])
        assert missing(node(cluster.url)) == [0, 1, key]


def test_a_shard_that_returns_from_its_snapshot_brings_no_old_value_back(node):
    with ClusterGroup(node_timeout=60) as cluster:
        witness = node(cluster.url, redis_timeout=1)
        stock(witness)
        wait_for_bookmarks(cluster, witness)
        shard = next(s for s in cluster.shards if s is not cluster.shard_of(META))
        key = next(key for key in KEYS[2:] if cluster.shard_of(f"tiered:items:{key}") is shard)
        snapshot = shard.primary.snapshot()
        assert items_of(witness).invalidate(key)
        with crossing(witness):
            shard.primary.restart(snapshot)
        assert missing(witness) == missing(node(cluster.url)) == [0, 1, key]


def test_a_node_that_slept_through_an_eviction_sends_nothing_again(server, node):
    witness, sleeper = node(server.url), node(server.url)
    stock(sleeper)
    assert witness.catch_up()
    epoch = probe.epoch(sleeper)
    with testing.outage(sleeper), crossing(witness):
        server.call("DEL", META)
    eventually(lambda: sleeper.catch_up() and probe.epoch(sleeper) != epoch)
    eventually(lambda: not probe.owed_invalidations(sleeper))
    assert missing(witness) == [0, 1]


@pytest.mark.parametrize("evicted", [[META], [LOG], [META, LOG]])
def test_a_deaf_node_does_not_take_evicted_bookkeeping_for_all_heard(server, node, evicted):
    writer, deaf = node(server.url), node(server.url)
    assert items_of(deaf).set(1, "old") and writer.catch_up()
    eventually(lambda: probe.is_subscribed(deaf) and deaf.catch_up())
    resume = probe.deafen(deaf)
    assert items_of(writer).invalidate(1)
    server.call("DEL", *evicted)
    resume()
    eventually(deaf.catch_up)
    assert items_of(deaf).lookup(1, lambda key: "new", fresh=True).value == "new"


def test_a_new_subscription_does_not_stand_for_the_one_that_missed_an_event(server, proxy, node):
    writer, cache = node(server.url), node(proxy.url, coherence_window=10)
    assert items_of(cache).set(1, "old") and writer.catch_up()
    eventually(lambda: probe.is_subscribed(cache) and cache.catch_up())
    assert cache.catch_up()
    resume, is_replaced = probe.stop_heartbeats(cache), probe.watch_subscription(cache)
    assert cache.catch_up()
    proxy.refuse(only="subscribers")
    assert items_of(writer).invalidate(1)
    proxy.heal()
    eventually(is_replaced)
    server.call("DEL", META)
    resume()
    eventually(cache.catch_up)
    assert items_of(cache).get(1) is None


def test_hits_go_on_while_a_failover_pauses_writes(server, node):
    rows = node(server.url).namespace("rows", tiers="redis")
    for _ in range(40):
        rows.get_or_load(1, lambda key: "cached")
    server.call("CLIENT", "PAUSE", 60_000, "WRITE")
    try:
        assert rows.get_or_load(1, lambda key: "loaded") == "cached"
    finally:
        server.call("CLIENT", "UNPAUSE")


@pytest.mark.parametrize("how", ["heard", "unheard", "trimmed"])
def test_without_info_a_writer_repeats_what_a_fork_of_the_log_may_lack(server, proxy, node, how):
    deny_info(server)
    writer = node(proxy.url)
    stock(writer)
    snapshot = server.snapshot()
    resume = probe.deafen(writer) if how == "unheard" else lambda: None
    assert items_of(writer).invalidate(5) and writer.catch_up()
    proxy.refuse()
    resume()
    server.restart(snapshot)
    with node(server.url) as job:  # The positions that the writer knows go to other events.
        assert all(job.invalidate_tags(f"unrelated:{n}") for n in range(3))
    if how == "trimmed":
        server.call("XTRIM", LOG, "MAXLEN", 1)
    proxy.heal()
    eventually(lambda: writer.catch_up() and not probe.owed_invalidations(writer))
    assert items_of(writer).get(5) is items_of(node(server.url)).get(5) is None
