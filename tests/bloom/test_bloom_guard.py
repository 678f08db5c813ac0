import asyncio
import random
import threading
import time
from uuid import UUID

import anyio
import anyio.lowlevel
import probe
import pytest
from bloom_fleet import WAIT, rejected
from servers import ClusterGroup
from support import eventually

from tiered import Bloom, ConfigError, TieredError


def guarded(cache, keys, capacity=10_000, error_rate=1e-6, **options):
    return cache.namespace("items", bloom=Bloom(keys, capacity, error_rate, **options))


def commands(server, *names):
    stats = server.info("INFO", "commandstats")
    return [stats.get(f"cmdstat_{name}", "").partition(",")[0] for name in names]


def test_a_million_absent_keys_stay_away_from_redis_and_the_origin(server, node):
    items = guarded(node(server.url), lambda: range(100_000), 100_000, 0.001)
    assert items.bloom.wait_ready(WAIT)
    loads = []

    @items.cached
    def item(id: int):
        loads.append(id)

    chance = random.Random(7)
    for _ in range(1_000_000):
        item(100_000 + chance.getrandbits(60))
    assert 300 < len(loads) <= 1000
    assert items.stats().bloom_rejections == 1_000_000 - len(loads)
    assert len(server.call("KEYS", "tiered:items:*")) <= len(loads)


def test_a_rejection_costs_no_command_no_load_and_no_entry(server, node, table, caller):
    items = table.guarded(node(server.url))
    assert caller(items.bloom.wait_ready, WAIT)
    eventually(lambda: not probe.is_tending_filter(items))
    before = commands(server, "set", "get", "mget")
    assert caller(items.get, -1, "default") == "default"
    assert caller(items.get_or_load, -2, table.load) is None
    assert caller(items.get_many, [-3, -4], table.load) == caller(items.get_many, [-5]) == {}
    result = caller(items.lookup, -6, table.load)
    assert (result.value, result.source, result.stale) == (None, "bloom", False)
    assert commands(server, "set", "get", "mget") == before
    assert (items.stats().bloom_rejections, items.stats().local_entries) == (6, 0)
    assert table.loads == []
    assert caller(items.get_many, [-1, 5], lambda keys: dict.fromkeys(keys, "x")) == {5: "x"}


def test_add_and_rebuild(server, node, table, caller):
    items = table.guarded(node(server.url))
    assert caller(items.bloom.rebuild)
    assert caller(items.bloom.add, iter([100, "a,b"]))
    table.insert(101)
    assert rejected(items, [100, "a,b", 101]) == [101]
    assert caller(items.bloom.rebuild)
    assert rejected(items, [100, 101]) == [100]
    with pytest.raises(TypeError, match="not one str"):
        caller(items.bloom.add, "abc")


def test_info(server, node, table):
    table.paused = True
    items = table.guarded(node(server.url), 100, 0.01)
    assert not items.bloom.wait_ready("1ms")
    assert table.reached.wait(WAIT)
    info = items.bloom.info()
    assert (info.ready, info.building, info.estimated_error_rate) == (False, True, 1)
    assert items.get_or_load(-1, table.load) is None
    assert table.loads == [-1]
    table.released.set()
    assert items.bloom.wait_ready()
    info = items.bloom.info()
    assert (info.ready, info.building, info.builds, info.error) == (True, False, 1, None)
    assert (info.capacity, info.keys, info.nbytes) == (100, 100, 192)
    assert 0.3 < info.fill < 0.5 and 0 < info.estimated_error_rate < 0.01 and info.age < WAIT


def test_only_a_read_starts_a_build(server, node, table, no_grace):
    cache = node(server.url)
    items = table.guarded(cache)
    items.invalidate(1)
    assert cache.catch_up() and cache.catch_up()
    assert table.scans == 0
    eventually(lambda: rejected(items, [-1]))


def test_one_node_builds_for_all(server, node, table, monkeypatch):
    probe.tune(monkeypatch, bloom_build_lease_seconds=1.5, bloom_build_renew_every=0.1)
    table.paused = True
    fleet = [table.guarded(node(server.url)) for _ in range(4)]
    assert not any(items.bloom.wait_ready(0) for items in fleet)
    assert not fleet[0].bloom.wait_ready(2)  # Longer than the lease.
    table.released.set()
    assert all(items.bloom.wait_ready(WAIT) for items in fleet)
    assert table.scans == 1


@pytest.mark.parametrize("fate", ["cut off", "hung"])
def test_another_node_takes_over_from_a_builder(server, proxy, node, table, monkeypatch, fate):
    probe.tune(monkeypatch, bloom_build_lease_seconds=0.3, bloom_build_renew_every=0)
    table.paused = True
    assert not table.guarded(node(proxy.url)).bloom.wait_ready(0)
    assert table.reached.wait(WAIT)
    proxy.refuse() if fate == "cut off" else probe.tune(monkeypatch, bloom_build_stall=0)
    assert table.guarded(node(server.url)).bloom.wait_ready(WAIT / 2)


def test_a_source_that_fails_half_way_installs_nothing(server, node, caplog):
    broken = True

    def keys():
        yield from range(5 * probe.constant("bloom_scan_batch"))
        if broken:
            raise OSError("the database went away")
        yield "last"

    items = guarded(node(server.url), keys)
    eventually(lambda: items.bloom.info().error == "OSError: the database went away")
    eventually(lambda: "the database went away" in caplog.text)
    assert rejected(items, ["last", -1]) == server.call("KEYS", "*manifest") == []
    broken = False
    assert items.bloom.wait_ready(WAIT)
    broken = True
    with pytest.raises(OSError, match="went away"):
        items.bloom.rebuild()
    assert rejected(items, ["last", -1]) == [-1]


def test_a_failing_source_is_asked_less_and_less(node):
    calls = []
    items = guarded(node("memory://"), lambda: calls.append(time.monotonic()) or 1 / 0)
    eventually(lambda: not items.bloom.info().ready and len(calls) >= 4)
    assert calls[3] - calls[2] >= 0.2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (None, "not iterable"),
        ("abc", "not one str"),
        ([1, 2.5], "not float"),
        ([b"a"], "not bytes"),
    ],
)
def test_a_source_of_something_else_is_an_error(node, keys, message):
    with pytest.raises(TypeError, match=message):
        guarded(node("memory://"), lambda: keys).bloom.rebuild()


def test_a_spent_iterator_does_not_empty_the_filter(node):
    once = iter(range(10))
    items = guarded(node("memory://"), lambda: once)
    assert items.bloom.wait_ready(WAIT)
    with pytest.raises(TypeError, match="spent iterator"):
        items.bloom.rebuild()
    assert rejected(items, [-1, 5]) == [-1]


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        *(
            (keys, keys)
            for keys in ([], ["a,b", "é", "", "x" * 999], [UUID(int=1), None, (1, "a")])
        ),
        ([-7, 2**70, 10**300], ["-7", 2**70, 10**300]),
        ([-7, 2**70], ["-7", 2**70]),
        ([7, "8"], ["7", 8]),
        ([(7,), (8,)], [7, 8, (7,)]),
    ],
)
def test_the_source_spells_keys_as_reads_do(node, given, asked):
    items = guarded(node("memory://"), lambda: given)
    assert items.bloom.wait_ready(WAIT)
    assert rejected(items, [*asked, -1]) == [-1]


def test_rows_of_one_column_are_the_keys_of_a_function_of_one_argument(node):
    items = guarded(node("memory://"), lambda: [(7,), (8,), 9])

    @items.cached
    def item(id: int):
        return id

    assert items.bloom.rebuild()
    assert [item(id) for id in (6, 7, 8, 9)] == [None, 7, 8, 9]


def test_a_function_with_a_namespace_of_its_own(node):
    @node("memory://").cached(bloom=Bloom(lambda: [1, "a", 2.5], 100, 1e-6))
    def echo(key):
        return key

    absent = iter(range(2, 10**9))
    eventually(lambda: echo(next(absent)) is None)
    assert [echo(key) for key in (1, "a", 2.5, "1")] == [1, "a", 2.5, None]


@pytest.mark.parametrize("kind", ["generator", "coroutine"])
def test_an_async_source_runs_on_its_callers_loop(server, node, caller, kind):
    threads = set()

    async def generator():
        for key in range(3 * probe.constant("bloom_scan_batch") + 1):
            threads.add(threading.current_thread())
            yield key

    async def coroutine():
        await anyio.lowlevel.checkpoint()
        return [key async for key in generator()]

    items = guarded(node(server.url), locals()[kind])
    assert caller(items.bloom.wait_ready, WAIT)
    assert caller(items.bloom.rebuild)
    assert rejected(items, [-1, 0, 3 * probe.constant("bloom_scan_batch")]) == [-1]
    if caller.portal:
        assert threads == {caller.portal.call(threading.current_thread)}
    else:
        assert {thread.name for thread in threads} == {"tiered-bloom"}


def test_an_async_source_outlives_loops_and_does_not_need_a_blocked_one(node):
    started = threading.Event()

    async def keys():
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        yield 1

    items = guarded(node("memory://"), keys)

    async def leave_mid_build():
        while not started.is_set():
            assert not await items.bloom.await_ready(0.01)

    async def block():
        await items.aget(1)
        return items.bloom.rebuild()

    asyncio.run(leave_mid_build())
    assert items.bloom.wait_ready(WAIT)
    assert asyncio.run(block())
    assert rejected(items, [1, 2]) == [2]
    assert items.bloom.info().error is None


def test_rebuilds_on_schedule_forget_deleted_keys(server, node, table):
    fleet = [table.guarded(node(server.url), rebuild_every=0.3) for _ in range(2)]
    assert all(items.bloom.wait_ready(WAIT) for items in fleet)
    table.delete(5)
    eventually(lambda: all(rejected(items, [4, 5]) == [5] for items in fleet))
    eventually(lambda: table.scans >= 4)
    eventually(
        lambda: len(server.call("KEYS", "*blob:bloom:*")) == 2
    )  # The manifest and its chunk.


def test_a_source_larger_than_the_capacity_gets_a_larger_filter(node):
    items = guarded(node("memory://"), lambda: range(20_000), 100, 0.01)
    assert items.bloom.wait_ready(WAIT)
    info = items.bloom.info()
    assert info.capacity >= 20_000 and info.estimated_error_rate <= 0.01


def test_a_saturated_filter_grows(server, node, table):
    fleet = [table.guarded(node(server.url), 100, 0.01) for _ in range(2)]
    assert all(items.bloom.wait_ready(WAIT) for items in fleet)
    table.insert(*range(100, 1000))
    fleet[0].bloom.add(range(100, 1000))
    for items in fleet:
        eventually(lambda items=items: items.bloom.info().capacity >= 1000)
        assert items.bloom.info().estimated_error_rate <= 0.01
        assert rejected(items, range(1000)) == []


def test_keys_that_come_and_go_do_not_grow_it_for_ever(node, table):
    items = table.guarded(node("memory://"), 100, 0.01)
    for builds in range(1, 5):
        eventually(lambda builds=builds: items.bloom.info().builds >= builds)
        assert items.bloom.info().capacity <= 400
        items.bloom.add(range(1000, 2000))


def test_each_node_builds_once_when_redis_has_no_room(server, node, table):
    caches = [node(server.url) for _ in range(2)]
    server.call("CONFIG", "SET", "maxmemory", "1")
    fleet = [table.guarded(cache) for cache in caches]
    assert all(items.bloom.wait_ready(WAIT) for items in fleet)
    assert all(cache.catch_up() for cache in caches)
    assert [rejected(items, [-1, 1]) for items in fleet] == [[-1], [-1]]
    assert table.scans == 2


def test_on_a_cluster(node, table):
    with ClusterGroup() as cluster:
        first, second = node(cluster.url), node(cluster.url)
        assert table.guarded(first).bloom.wait_ready(WAIT)
        first.namespace("items").invalidate(100)
        assert table.guarded(second).bloom.wait_ready(WAIT)
        assert rejected(second.namespace("items"), [-1, 1, 100]) == [-1]
        assert table.scans == 1
        first.close()
        second.close()


def test_closing_ends_the_build_and_frees_its_lease(server, node):
    started, closed = threading.Event(), threading.Event()

    def endless():
        try:
            while True:
                started.set()
                yield 1
        finally:
            closed.set()

    cache = node(server.url)
    items = guarded(cache, endless)
    assert not items.bloom.wait_ready(0)
    assert started.wait(WAIT)
    cache.close()
    assert closed.wait(WAIT)
    assert server.call("KEYS", "*blob:bloom:*") == []
    with pytest.raises(TieredError, match="closed"):
        items.bloom.wait_ready()


def test_a_namespace_without_a_filter_says_so(node):
    bloom = node("memory://").namespace("plain").bloom
    for call in bloom.wait_ready, bloom.rebuild, bloom.info:
        with pytest.raises(ConfigError, match="'plain' has no Bloom filter"):
            call()
