"""`add`, `incr`, `touch` and `delete`, on each kind of shared tier."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import anyio
import probe
import pytest
from servers import ClusterGroup

import tiered
from tiered import testing


@pytest.fixture(scope="module")
def lasting_cluster():
    with ClusterGroup(node_timeout=60) as cluster:
        yield cluster


@pytest.fixture(params=["memory", "redis", "cluster"])
def join(request, node):
    kind, prefix = request.param, uuid.uuid4().hex
    server = {"redis": "lasting_server", "cluster": "lasting_cluster"}.get(kind)
    url = request.getfixturevalue(server).url if server else "memory://atomic"
    return lambda **settings: node(url, prefix=prefix, **settings)


def at_once(calls):
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def test_add_stores_only_where_no_value_is_live(pair, node):
    a, b = pair()
    assert a.add("k", "first", ttl=60) is True
    assert b.add("k", "second") is False
    assert (a.get("k"), b.get("k")) == ("first", "first")
    node.advance(61)
    assert b.add("k", "after the ttl")
    a.invalidate("k")
    assert b.add("k", "after an invalidation")


def test_add_replaces_a_cached_absent_on_every_node(pair):
    a, b = pair()
    assert b.get_or_load("k", lambda key: None) is None
    assert a.add("k", "value")
    pair.sync()
    assert b.get("k") == "value"


def test_add_has_one_winner_on_a_node_that_has_not_heard_of_a_clear(pair):
    a, b = pair()
    a.set("k", "old")
    probe.deafen_unless_asked(pair.caches[1])
    a.clear()
    assert b.add("k", "b") and b.add("new", "b")
    assert not a.add("k", "a") and not a.add("new", "a")


@pytest.mark.parametrize("tag", ["plain", "input"])
def test_a_delete_knows_of_a_tag_that_its_node_has_not_heard(pair, tag):
    (a, b), prices = pair(), pair("prices")[0]
    if tag == "plain":
        a.set("k", "old", tags=["t"])
    else:
        a.get_or_load("k", lambda key: prices.get_or_load(1, str))
    assert b.get("k")
    pair.sync()
    probe.deafen_unless_asked(pair.caches[1])
    assert pair.caches[0].invalidate_tags("t") and prices.invalidate(1)
    assert not b.delete("k")


def test_one_add_wins_and_one_delete_is_told(pair):
    spaces = pair() * 4
    for key in range(5):
        won = at_once([lambda ns=ns, n=n, k=key: ns.add(k, n) for n, ns in enumerate(spaces)])
        assert won.count(True) == 1
        pair.sync()
        assert {ns.get(key) for ns in spaces} == {won.index(True)}
        assert at_once([lambda ns=ns, k=key: ns.delete(k) for ns in spaces]).count(True) == 1
        pair.sync()
        assert {ns.get(key) for ns in spaces} == {None}


def test_a_lock_of_add_and_delete_has_one_holder(pair):
    inside, overlaps = [], []

    def work(ns):
        taken = 0
        while taken < 5:
            if ns.add("lock", 1):
                inside.append(1)
                ns.incr("turns")
                overlaps.append(len(inside))
                inside.pop()
                assert ns.delete("lock")
                taken += 1

    at_once([lambda ns=ns: work(ns) for ns in pair() * 2])
    assert overlaps == [1] * 20


def test_concurrent_increments_each_get_a_number_and_stay_out_of_the_log(pair):
    a, b = pair()
    heard = probe.record_invalidations(pair.caches[0])
    counts = at_once([lambda ns=ns: [ns.incr("n") for _ in range(25)] for ns in (a, b) * 4])
    assert sorted(n for some in counts for n in some) == list(range(1, 201))
    assert a.get("n") == b.get("n") == 200
    pair.sync()
    assert 1 <= len(heard) <= 1 + len(counts)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_tasks_increment_together(pair, backend):
    spaces = pair()

    async def main():
        async with anyio.create_task_group() as group:
            for n in range(60):
                group.start_soon(spaces[n % 2].aincr, "n", 2)
        ns = spaces[0]
        return (
            await ns.aadd("n", 0),
            await ns.atouch("n"),
            await ns.aget("n"),
            await ns.adelete("n"),
        )

    assert anyio.run(main, backend=backend) == (False, True, 120, True)


def test_cancelled_calls_hold_up_nobody(pair):
    a, b = pair()

    async def main():
        for delay in range(30):
            for call in a.aadd, a.aincr, a.atouch:
                with anyio.move_on_after(delay / 30_000):
                    await call(delay, 1)
            with anyio.move_on_after(delay / 30_000):
                await a.adelete(delay)

    anyio.run(main)
    testing.wait_idle(pair.caches[0])
    assert probe.is_idle(a)
    for key in range(30):
        count = a.incr(key)
        assert count <= 3 and b.incr(key) == count + 1


def test_no_node_keeps_an_old_count(pair):
    a, b = pair()
    a.set("n", 10)
    pair.sync()
    assert b.get("n") == 10
    assert a.incr("n", -3) == 7
    pair.sync()
    for expected in range(7, 10):
        assert b.get("n") == b.get_or_load("n", str) == b.get_many(["n"])["n"] == expected
        a.incr("n")


def test_an_increment_tells_the_fleet_what_the_first_one_could_not(pair, join):
    a, b = pair()
    c = join().namespace("items")
    b.set("n", 1)
    pair.sync()
    probe.withhold_invalidations(pair.caches[0])
    assert (a.incr("n"), c.incr("n")) == (2, 3)
    assert pair.caches[1].catch_up()
    assert b.get("n") == 3


def test_the_ttl_of_incr_counts_when_it_creates_the_key(pair, node):
    a, b = pair()
    assert a.incr("n", initial=100, ttl=60) == 101
    node.advance(40)
    assert b.incr("n", initial=0, ttl=600) == 102
    node.advance(21)
    assert b.get("n") is None
    assert a.incr("n") == 1


def test_a_counter_is_exact_at_any_size_and_keeps_its_ttl(pair, node):
    a, b = pair()
    count = a.incr("n", 0, ttl=600)
    for by in [1, -7, 2**45, 2**45 + 1, 2**53 + 1, 1, -(2**70), -1, *[1 - 2**45] * 300]:
        count += by
        assert a.incr("n", by) == count
    assert b.get("n") == count
    node.advance(500)
    assert b.touch("n", 600) and b.incr("n") == count + 1
    node.advance(500)
    assert a.get("n") == count + 1
    node.advance(101)
    assert a.get("n") is None


def test_a_counter_goes_with_a_clear_and_with_its_tags(pair):
    a, _ = pair(tags=lambda key, value: ["counts"])
    assert (a.incr("n"), a.incr("n")) == (1, 2)
    a.clear()
    assert (a.incr("n"), a.incr("n")) == (1, 2)
    pair.caches[0].invalidate_tags("counts")
    assert a.incr("n") == 1


def test_a_value_made_from_a_counter_is_no_older_than_it(pair):
    a, _ = pair()
    labels, _ = pair("labels")
    loose, _ = pair("loose", follow_reads=False)
    for count in range(1, 5):
        a.incr("n")
        assert labels.get_or_load("n", lambda key: f"{a.get(key)} views") == f"{count} views"
        assert loose.get_or_load("n", lambda key: f"{a.get(key)} views") == "1 views"


def test_incr_refuses_what_it_cannot_count_and_changes_nothing(pair):
    a, b = pair()
    with pytest.raises(KeyError, match="missing"):
        a.incr("missing", initial=None)
    assert b.get_or_load("missing", len) == 7
    for value in "1", 1.5, True:
        a.set("k", value)
        with pytest.raises(TypeError, match="needs an int"):
            a.incr("k")
        assert a.get("k") == value
    with pytest.raises(TypeError, match="by must be an int"):
        a.incr("n", 0.5)
    with pytest.raises(TypeError, match="absent"):
        a.add("n", None)


def test_touch_lengthens_and_shortens_on_every_node(pair, node):
    a, b = pair(ttl=100, version=3)
    a.set("k", {"v": 1})
    pair.sync()
    assert b.get("k") and a.touch("k", 1000) and not a.touch("missing", 1000)
    node.advance(500)
    assert b.get("k") == {"v": 1}
    assert a.touch("k")
    node.advance(99)
    assert b.get("k") == {"v": 1}
    node.advance(2)
    assert b.get("k") is None and not b.touch("k")


@pytest.mark.parametrize("write", ["add", "incr", "delete"])
def test_a_load_that_began_before_does_not_land(pair, write):
    a, b = pair()
    writes = {
        "add": lambda: a.add("k", 1),
        "incr": lambda: a.incr("k"),
        "delete": lambda: a.delete("k"),
    }

    def load(key):
        at_once([writes[write]])
        return "old row"

    b.get_or_load("k", load)
    pair.sync()
    assert a.get("k") == b.get("k") == (None if write == "delete" else 1)
    assert probe.is_idle(a)


def test_in_an_outage_nothing_is_pretended(pair):
    a, b = pair()
    a.set_many({"k": "value", "n": 1})
    with testing.outage(pair.caches[0]):
        assert (a.add("new", 1), a.touch("k", 5)) == (False, False)
        with pytest.raises(tiered.Unreachable, match="outage"):
            a.incr("n")
        assert a.delete("k") is False
        assert a.get("k") is None
    pair.sync()
    assert b.get_many(["k", "n", "new"]) == {"n": 1}


def test_delete_waits_for_the_end_of_a_transaction(pair):
    a, b = pair()
    a.set("k", "value")
    with pair.caches[0].transaction():
        assert a.delete("k") is True
        assert a.delete("k") is False
        assert b.get("k") == "value"
    pair.sync()
    assert b.get("k") is None


@pytest.mark.parametrize("settings", [{"tiers": "local"}, {"vary_by": lambda: "en"}])
def test_a_key_with_no_one_entry_can_only_be_deleted(node, settings):
    ns = node("memory://").namespace("items", **settings)
    for call in ns.add, ns.incr, ns.touch:
        with pytest.raises(tiered.ConfigError, match="one entry for the whole fleet"):
            call("k", 1)
    ns.set("k", 1)
    assert (ns.delete("k"), ns.delete("k")) == (True, False)
