"""Promise 7. Each test also asks for ABSENT, to show that a filter was at work."""

import os
import threading

import probe
import pytest
from bloom_fleet import WAIT, rejected
from harness import Caller, wait_for_state
from support import eventually

from tiered._store import protocol

ABSENT = -1
OLD = [ABSENT, *range(100)]


def ready(namespace):
    assert namespace.bloom.wait_ready(WAIT)
    return namespace


def insert(table, namespace, *keys):
    table.insert(*keys)
    return namespace.invalidate_many(keys)


def settled(server):
    """Until no node is building, uploading or announcing."""
    eventually(lambda: not server.call("KEYS", "*blob:bloom:*:lease"))


def wrap_the_log(cache):
    other = cache.namespace("other")
    other.invalidate_many(f"{key:0200}" for key in range(protocol.LOG_SPAN_BYTES // 90))


def test_a_late_node_loads_the_snapshot_and_the_log_behind_it(server, node, table, remote):
    with node(server.url) as cache:
        items = ready(table.guarded(cache))
        table.insert(*range(100, 700))
        for key in range(100, 700):  # More than a page of the log.
            items.invalidate(key)
    assert remote(server.url).rejected([ABSENT, *range(700)]) == [ABSENT]
    assert table.scans == 1


def test_a_writer_needs_no_filter(server, node, table, remote):
    reader, writer = remote(server.url), node(server.url).namespace("items")
    assert reader.rejected([*OLD, 100, 101, 102]) == [ABSENT, 100, 101, 102]
    insert(table, writer, 100)
    writer.set(101, "set")
    assert writer.bloom.add([102])
    assert reader.rejected([*OLD, 100, 101, 102]) == [ABSENT]
    assert table.scans == 1


def test_inserts_during_a_rebuild(server, node, table, remote):
    cache, writer = node(server.url), node(server.url).namespace("items")
    items, reader = ready(table.guarded(cache)), remote(server.url)
    assert reader.rejected(OLD) == [ABSENT]
    table.delete(0)
    table.paused = True
    rebuild = Caller().start(items.bloom.rebuild)
    assert table.reached.wait(WAIT)
    insert(table, writer, 100)
    insert(table, items, 101)
    assert cache.catch_up()
    assert rejected(items, [*OLD, 100, 101]) == [ABSENT]  # The old filter still works.
    table.released.set()
    assert rebuild.result(WAIT)
    assert rejected(items, [*OLD, 100, 101]) == reader.rejected([*OLD, 100, 101]) == [ABSENT, 0]
    assert table.scans == 2


def test_rebuilds_under_a_stream_of_writes(server, node, table):
    caches = [node(server.url) for _ in range(2)]
    both = [ready(table.guarded(cache)) for cache in caches]
    done = threading.Event()

    def write():
        for key in range(100, 5000):
            insert(table, both[key % 2], key)
            assert caches[1 - key % 2].catch_up()
            assert rejected(both[0], [key, key - 1]) == rejected(both[1], [key, key - 1]) == []
            if done.is_set():
                break
        return key

    writing = Caller().start(write)
    for turn in range(12):
        assert both[turn % 2].bloom.rebuild()
    done.set()
    last = writing.result(WAIT)
    for cache, items in zip(caches, both, strict=True):
        assert cache.catch_up()
        assert rejected(ready(items), range(ABSENT, last + 1)) == [ABSENT]


def test_inserts_while_a_snapshot_loads(server, proxy, node, table):
    builder = ready(table.guarded(node(server.url)))
    settled(server)
    cache = node(proxy.url)
    items = table.guarded(cache)
    chunk = proxy.hold_reply(b"TIERBLOM")
    assert not items.bloom.wait_ready(0)
    chunk.wait()
    insert(table, builder, 100)
    insert(table, items, 101)
    assert cache.catch_up()
    chunk.release()
    assert rejected(ready(items), [*OLD, 100, 101]) == [ABSENT]
    assert table.scans == 1


def test_a_key_that_this_node_has_yet_to_deliver(server, proxy, node, table):
    ready(table.guarded(node(server.url)))
    items = table.guarded(node(proxy.url))
    append = proxy.hold_request(b"on-its-way")
    invalidation = Caller().start(items.invalidate, "on-its-way")
    append.wait()
    assert rejected(ready(items), [ABSENT]) == [ABSENT]
    # A read would go on to wait for the delivery.
    assert not probe.filter_rejects(items, "on-its-way")
    append.release()
    assert invalidation.result(WAIT)


def test_a_rebuild_reaches_nodes_before_they_have_loaded_it(server, proxy, node, table):
    builder = ready(table.guarded(node(server.url)))
    cache = node(proxy.url)
    items = ready(table.guarded(cache))
    table.insert(100)  # As a bulk import does: with no invalidation.
    chunk = proxy.hold_reply(b"TIERBLOM")
    assert builder.bloom.rebuild()
    assert cache.catch_up()
    assert rejected(items, [100]) == []
    chunk.release()
    assert rejected(ready(items), [*OLD, 100]) == [ABSENT]
    assert table.scans == 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_node_that_was_cut_off(server, proxy, node, table, remote, wrapped):
    other, writer = remote(server.url), node(server.url)
    assert other.rejected(OLD) == [ABSENT]
    cache = node(proxy.url)
    items = ready(table.guarded(cache))
    proxy.refuse()
    wait_for_state(cache, "outage")
    insert(table, writer.namespace("items"), 100)
    if wrapped:
        wrap_the_log(writer)
    assert items.lookup(ABSENT).stale
    assert items.lookup(100, table.load, fresh=True).value == "item 100"
    insert(table, writer.namespace("items"), 101)
    proxy.heal()
    eventually(cache.catch_up)
    assert rejected(items, [100, 101]) == []
    assert rejected(ready(items), [*OLD, 100, 101]) == [ABSENT]
    assert other.rejected([*OLD, 100, 101]) == [ABSENT]


@pytest.mark.parametrize("loss", ["flush", "rollback"])
def test_redis_forgets(server, proxy, node, table, remote, loss):
    cache = node(proxy.url)
    items = ready(table.guarded(cache))
    settled(server)
    before = server.snapshot()
    proxy.refuse()
    wait_for_state(cache, "outage")
    with node(server.url) as writer:  # Gone before it could send this again.
        insert(table, writer.namespace("items"), 100)
    server.call("FLUSHALL") if loss == "flush" else server.restart(before)
    proxy.heal()
    eventually(cache.catch_up)
    assert rejected(items, [100]) == []
    assert rejected(ready(items), [*OLD, 100]) == [ABSENT]
    assert remote(server.url).rejected([*OLD, 100]) == [ABSENT]
    assert table.scans == 2


@pytest.mark.parametrize("peer_lives", [True, False])
@pytest.mark.parametrize("harm", ["evicted", "chunk evicted", "chunk damaged", "junk", "wrapped"])
def test_an_unusable_snapshot(server, node, table, remote, monkeypatch, request, harm, peer_lives):
    probe.tune(monkeypatch, bloom_chunk_bytes=10_000)
    cache = node(server.url)
    items = ready(table.guarded(cache))
    settled(server)
    insert(table, items, 100)
    [manifest], [chunk] = (server.call("KEYS", f"*bloom:*:{end}") for end in ("manifest", 2))
    {
        "evicted": lambda: server.call("DEL", *server.call("KEYS", "*blob:bloom:*")),
        "chunk evicted": lambda: server.call("DEL", chunk),
        "chunk damaged": lambda: server.call("SETRANGE", chunk, 5, "damage"),
        "junk": lambda: server.call("SET", manifest, "junk"),
        "wrapped": lambda: wrap_the_log(cache),
    }[harm]()
    if peer_lives and harm == "evicted":
        assert remote(server.url).rejected([*OLD, 100]) == [ABSENT]
    else:
        if not peer_lives:
            cache.close()
            request.getfixturevalue("no_grace")
        assert rejected(ready(table.guarded(node(server.url))), [*OLD, 100]) == [ABSENT]
    assert table.scans == (1 if peer_lives else 2)


def test_an_overflowed_write_queue(server, proxy, node, table, remote, monkeypatch):
    probe.tune(monkeypatch, max_pending=50)
    reader, writer = remote(server.url), node(proxy.url)
    assert reader.rejected(OLD) == [ABSENT]
    proxy.refuse()
    assert not insert(table, writer.namespace("items"), *range(100, 300))
    assert writer.health().pending == 1
    proxy.heal()
    eventually(lambda: writer.health().pending == 0)
    assert reader.rejected(range(ABSENT, 300)) == [ABSENT]


@pytest.mark.parametrize("absent_only", [False, True])
def test_a_clear_voids_the_filter_and_the_build_under_way(server, node, table, absent_only):
    cache, writer = node(server.url), node(server.url).namespace("items")
    items = ready(table.guarded(cache))
    table.paused = True
    table.insert(100)
    items.clear(absent_only=absent_only)
    assert table.reached.wait(WAIT)
    assert rejected(items, [ABSENT, 100]) == []
    table.insert(101)
    writer.clear(absent_only=absent_only)
    assert cache.catch_up()
    table.released.set()
    assert rejected(ready(items), [*OLD, 100, 101]) == [ABSENT]


def test_a_snapshot_from_before_a_clear(server, node, table):
    with node(server.url) as cache:
        ready(table.guarded(cache))
    table.insert(100)
    node(server.url).namespace("items").clear()
    assert rejected(ready(table.guarded(node(server.url))), [*OLD, 100]) == [ABSENT]


def test_a_rebuild_in_an_outage_is_made_up_for(server, proxy, node, table, remote):
    reader, cache = remote(server.url), node(proxy.url)
    items = ready(table.guarded(cache))
    assert reader.rejected([100]) == [100]
    proxy.refuse()
    wait_for_state(cache, "outage")
    table.insert(100)
    assert not items.bloom.rebuild()
    assert rejected(items, [100]) == []
    proxy.heal()
    eventually(lambda: cache.health().pending == 0)
    assert reader.rejected([*OLD, 100]) == [ABSENT]


def test_a_transaction_sees_its_own_insert(server, node, table):
    cache = node(server.url)
    items = ready(table.guarded(cache))
    with cache.transaction():
        insert(table, items, 100)
        assert items.get_or_load(100, table.load) == "item 100"
    assert rejected(items, [ABSENT, 100]) == [ABSENT]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mid_build", [False, True])
def test_a_forked_child_follows_on(server, node, table, mid_build):
    cache = node(server.url)
    items = table.guarded(cache)
    table.paused = mid_build
    assert items.bloom.wait_ready(0 if mid_build else WAIT) != mid_build
    assert not mid_build or table.reached.wait(WAIT)
    hear, speak = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(hear, 1)
            fine = cache.catch_up() and rejected(ready(items), [*OLD, 100]) == [ABSENT]
            os._exit(0 if fine else 1)
        finally:
            os._exit(2)
    insert(table, items, 100)
    table.released.set()
    os.write(speak, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert table.scans == 1
    os.close(hear)
    os.close(speak)
