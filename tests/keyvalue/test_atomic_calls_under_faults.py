"""Lost replies, late requests and a full server."""

import asyncio
import time
from contextlib import ExitStack, contextmanager

import probe
import pytest
from support import eventually

import tiered
from tiered import testing
from tiered._store.redis import scripts


@pytest.fixture
def faulty(node, proxy):
    ns = node(proxy.url).namespace("items")
    ns.incr("warm")  # Redis has the scripts now.
    return ns


@pytest.fixture
def direct(node, server):
    return node(server.url).namespace("items")


@pytest.mark.parametrize(("before", "others"), [(0, 0), (1, 3), (2, 0), (2, 40)])
def test_an_increment_whose_reply_is_lost_counts_once(
    faulty, direct, proxy, caller, before, others
):
    for _ in range(before):
        direct.incr("n")
    hold = proxy.hold_reply(to=scripts.WRITE)
    call = caller.start(faulty.incr, "n")
    hold.wait()
    assert [direct.incr("n") for _ in range(others)] == list(range(before + 2, before + 2 + others))
    proxy.cut()
    assert call.result(20) == before + 1
    assert direct.get("n") == before + 1 + others


@pytest.mark.parametrize("call", ["add", "delete", "set"])
def test_a_call_that_is_sent_twice_runs_once(node, direct, proxy, caller, call):
    direct.set("k", "old", ttl=0.001 if call == "add" else 60)
    eventually(lambda: call != "add" or direct.get("k") is None)
    # It joins now, since Redis refuses a slow `set` from a node that has not heard all events.
    faulty = node(proxy.url).namespace("items")
    faulty.incr("warm")
    hold = proxy.hold_reply(to=scripts.WRITE)
    first = caller.start(getattr(faulty, call), "k", *["first"] * (call != "delete"))
    hold.wait()
    assert direct.delete("k") is (call != "delete")
    assert direct.add("k", "second")
    proxy.cut()
    assert first.result(20) is True
    assert direct.get("k") == "second"


@contextmanager
def no_new_connections(proxy):
    """The caller tries one, and the heartbeat may try another."""
    with ExitStack() as holds:
        for _ in range(4):
            holds.enter_context(proxy.hold_request(b"HELLO"))
        yield


def test_an_increment_with_no_answer_says_so(node, direct, proxy):
    ns = node(proxy.url, redis_timeout=0.3).namespace("items")
    ns.incr("n")
    proxy.hold_reply(to=scripts.WRITE)
    with no_new_connections(proxy), pytest.raises(tiered.Unreachable, match="unknown whether"):
        ns.incr("n")
    assert direct.get("n") == 2


def test_a_touch_keeps_the_increments_that_overtake_it(faulty, direct, proxy, caller):
    direct.incr("n"), direct.incr("n"), direct.incr("n")
    with proxy.hold_request(scripts.WRITE) as hold:
        call = caller.start(faulty.touch, "n", 1000)
        hold.wait()
        assert direct.incr("n") == 4
    assert call.result(20)
    assert direct.incr("n") == 5


def test_each_call_is_one_round_trip(faulty, server):
    assert faulty.add("warm", 1) is False
    trips = []
    probe.record_round_trips(faulty, trips)
    assert faulty.add("k", 1) and faulty.incr("k") == 2 and faulty.incr("k") == 3
    assert faulty.touch("k", 60) and faulty.set("k", 5) and faulty.delete("k")
    assert trips == [1] * 6


def test_an_add_that_was_held_up_loses(faulty, direct, proxy, caller):
    with proxy.hold_request(scripts.WRITE) as hold:
        call = caller.start(faulty.add, "k", "late")
        hold.wait()
        assert direct.add("k", "first")
    assert call.result(20) is False
    assert faulty.get("k") == "first"


def test_a_set_does_not_yield_to_a_touch_of_the_old_value(faulty, direct, proxy, caller):
    faulty.set("k", "old")
    with proxy.hold_request(scripts.WRITE) as hold:
        call = caller.start(faulty.set, "k", "new")
        hold.wait()
        for _ in range(20):  # Until the clocks leave no doubt that these are later.
            assert direct.touch("k", 100)
    assert call.result(20)
    eventually(lambda: direct.get("k") == "new")


def test_an_add_that_answered_false_leaves_no_lock(node, direct, proxy):
    cache = node(proxy.url, redis_timeout=0.3)
    ns = cache.namespace("items")
    ns.incr("warm")
    proxy.hold_reply(to=scripts.WRITE)
    with no_new_connections(proxy):
        assert ns.add("lock", "mine") is False
        assert direct.get("lock") == "mine"
    eventually(lambda: cache.catch_up() and cache.health().pending == 0)
    assert direct.add("lock", "theirs")


def test_a_full_redis_keeps_what_is_stored_and_takes_nothing_new(direct, server, node):
    direct.incr("n"), direct.set("k", "old"), direct.get_or_load("row", str)
    server.call("CONFIG", "SET", "maxmemory", 1)
    assert direct.incr("n") == 2 and direct.set("k", "new") and direct.touch("k", 100)
    with pytest.raises(tiered.Unreachable, match="memory"):
        direct.incr("other")
    assert not direct.add("new", 1) and not direct.set("row", "new")
    for each in direct, node(server.url, connect=False).namespace("items"):
        assert each.get_many(["n", "k", "other", "new", "row"]) == {"n": 2, "k": "new"}
    assert direct.delete("k")


def test_locks_and_counts_outlast_a_restart(node, server):
    cache = node(server.url)
    ns = cache.namespace("items")
    ns.add("lock", 1), ns.incr("n"), ns.incr("n")
    epoch = probe.epoch(cache)
    server.restart(server.snapshot())
    eventually(lambda: cache.catch_up() and probe.epoch(cache) != epoch)
    newcomer = node(server.url).namespace("items")
    assert not newcomer.add("lock", 2) and not ns.add("lock", 2)
    assert (ns.incr("n"), newcomer.incr("n")) == (3, 4)


def test_locks_and_counts_need_no_witness(node, server):
    with node(server.url) as cache:
        ns = cache.namespace("items")
        ns.incr("n", 5), ns.add("lock", 1), ns.set("row", "copy")
    server.restart(server.snapshot())
    ns = node(server.url).namespace("items")
    assert ns.get_many(["n", "lock", "row"]) == {"n": 5, "lock": 1}
    assert (ns.incr("n"), ns.incr("n"), ns.add("lock", 2)) == (6, 7, False)


def test_no_count_begins_anew_while_a_witness_may_come(node, server):
    with node(server.url) as cache:
        cache.namespace("items").set("n", 5)
    server.restart(server.snapshot())
    cache = node(server.url, redis_timeout=0.3)
    ns = cache.namespace("items")
    with pytest.raises(tiered.Unreachable):
        ns.incr("n")
    testing.advance(cache, 11)
    assert ns.incr("n") == 1


def test_the_acl_of_the_first_release_is_enough(node, server):
    rights = """on >pw ~shop:* resetchannels &shop::* +eval +evalsha +publish +subscribe +time
        +info +mget +set +getrange +setrange +unlink +pexpire +pttl +hset +hmget +hgetall +hdel
        +xadd +xlen +xrange +xtrim +zadd +zcard +zrange +zrem +zremrangebyrank +zscore"""
    server.call("ACL", "SETUSER", "shop", *rights.split())
    cache = node(f"redis://shop:pw@{server.address}", prefix="shop")
    ns = cache.namespace("items")
    with cache.consistent():
        assert ns.set_many({"a": 1}) and ns.get("a") and ns.add("b", 1) and ns.incr("b") == 2
        assert [ns.incr("b"), ns.incr("b"), ns.touch("b")] == [3, 4, True]
        assert ns.touch("a", 5) and ns.delete("a")
    assert server.call("ACL", "LOG") == []


def test_calls_on_one_key_stay_in_line_on_a_busy_loop(server, node):
    items = node(server.url, redis_timeout=0.4).namespace("items")
    assert items.set(1, "value")

    async def hog():
        time.sleep(0.4)

    async def main():
        return await asyncio.gather(*(items.atouch(1) for _ in range(50)), hog())

    server.call("CONFIG", "RESETSTAT")
    assert asyncio.run(main()) == [True] * 50 + [None]
    attempts = server.info("INFO", "commandstats")["cmdstat_getrange"]  # One for each stamp.
    assert int(attempts.partition(",")[0].removeprefix("calls=")) < 75


def test_a_cancelled_set_is_no_delete(node, proxy, direct):
    cache = node(proxy.url)
    items = cache.namespace("items")
    assert items.set_many({"other": 0, "session": "old"})

    async def main():
        with proxy.hold_request(b"renewed") as hold:
            # The first goes alone, so the second is sent by a batch's task.
            first = asyncio.ensure_future(items.aset("other", 1))
            second = asyncio.ensure_future(items.aset("session", "renewed"))
            await asyncio.to_thread(hold.wait)
            second.cancel()
            await asyncio.wait([first, second])
            assert await cache.acatch_up() and await cache.acatch_up()
            assert direct.get("session") == "old"
        await asyncio.to_thread(eventually, lambda: not cache.health().pending)

    asyncio.run(main())
    eventually(lambda: direct.get("session") == "renewed")


def test_a_new_nodes_cancelled_set_overwrites_no_later_one(node, proxy, direct):
    cache = node(proxy.url, connect=False)

    async def main():
        with proxy.hold_request(scripts.FOLLOW) as hold:
            call = asyncio.ensure_future(cache.namespace("items").aset("key", "old"))
            await asyncio.to_thread(hold.wait)
            call.cancel()
            await asyncio.wait([call])
            assert direct.set("key", "new")
        await asyncio.to_thread(eventually, lambda: not cache.health().pending)

    asyncio.run(main())
    # It knows Redis's clock only to within the round trip that was held, so it may drop the value.
    assert cache.namespace("items").get("key") in ("new", None)


def test_a_set_that_waits_for_a_stalled_loop_is_no_delete(node, server, direct, monkeypatch):
    cache = node(server.url)
    items = cache.namespace("items")
    probe.tune(monkeypatch, overdue_timeouts=0)

    async def stall():
        assert cache.catch_up() and cache.catch_up()  # The heartbeat has seen them waiting.

    async def main():
        return await asyncio.gather(*(items.aset(key, "new") for key in range(5)), stall())

    assert asyncio.run(main()) == [True] * 5 + [None]
    assert direct.get_many(range(5)) == dict.fromkeys(range(5), "new")


def test_two_adds_that_answered_false_leave_no_lock(node, direct, proxy, caller):
    cache = node(proxy.url, redis_timeout=0.5)
    ns = cache.namespace("items")
    ns.incr("warm")
    with proxy.hold_reply(to=scripts.WRITE) as hold:  # So that the node opens a second connection.
        call = caller.start(ns.incr, "warm")
        hold.wait()
        ns.incr("other")
    call.result(20)
    with no_new_connections(proxy):
        calls = []
        for value in "first", "second":
            hold = proxy.hold_reply(to=value.encode())
            calls.append(caller.start(ns.add, "lock", value))
            hold.wait()
        assert [call.result(20) for call in calls] == [False, False]
        assert direct.get("lock") == "first"
    eventually(lambda: cache.catch_up() and cache.health().pending == 0)
    assert direct.add("lock", "theirs")
