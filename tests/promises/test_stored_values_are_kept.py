"""Promise 12: a session, a lock or a count may be the only copy."""

import asyncio
import time
import uuid

import probe
import pytest
from harness import wait_for_state
from support import eventually

from tiered import testing
from tiered._rig import RedisServer
from tiered._store.redis import scripts


def items_of(cache):
    return cache.namespace("items", ttl="1h")


@pytest.fixture
def other(node, server):
    return items_of(node(server.url))


def test_sets_that_wait_out_a_stall_are_stored(node, server, other, caller):
    items = items_of(node(server.url, redis_timeout=10, coherence_window=20))
    assert items.set_many(dict.fromkeys(range(8), "old"))
    server.freeze()
    calls = [caller.start(items.set, key, "new") for key in range(8)]
    time.sleep(0.2)  # Many round trips, so that Redis finds each request overdue.
    server.thaw()
    assert [call.result(20) for call in calls] == [True] * 8
    assert other.get_many(range(8)) == dict.fromkeys(range(8), "new")


def test_a_burst_of_tasks_stores_every_value_and_every_count(node, server, other):
    items = items_of(node(server.url))

    async def burst():
        stored = await asyncio.gather(*(items.aset(key, key) for key in range(3000)))
        return stored, await asyncio.gather(*(items.aincr("n") for _ in range(3000)))

    stored, counts = asyncio.run(burst())
    assert all(stored) and sorted(counts) == list(range(1, 3001))
    assert other.get_many(range(3000)) == {key: key for key in range(3000)}


@pytest.mark.parametrize(("call", "answer"), [("set", True), ("incr", 601)])
def test_a_distant_node_is_not_starved_by_busy_ones(node, proxy, other, caller, call, answer):
    far = items_of(node(proxy.url))
    far.incr("warm")
    with proxy.hold_request(scripts.WRITE) as hold:
        slow = caller.start(getattr(far, call), call, 301)
        hold.wait()
        for key in range(300):
            other.invalidate(key), other.incr("incr")
    assert slow.result(20) == answer
    assert other.get(call) == (301 if call == "set" else 601)


def test_a_new_nodes_first_call_has_as_long_as_later_ones(node, proxy, other):
    other.incr("warm")
    proxy.delay(0.25, direction="requests")
    first = items_of(node(proxy.url, connect=False, redis_timeout=1))
    assert first.add("nightly", "running")


def test_a_cron_jobs_one_call_opens_no_connection_of_its_own(node, proxy, other):
    other.set("warm", 1)
    proxy.delay(0.1, direction="requests")
    first = items_of(node(proxy.url, connect=False, redis_timeout=4, coherence_window=4))
    assert first.set("nightly", "done")
    assert proxy.connections == 2  # One for commands, and one for the channel.


def test_a_queued_delete_spares_the_next_holders_lock(node, server, other):
    cache = node(server.url)
    items = items_of(cache)
    assert items.add("lock", "first") and items.add("other lock", "first")
    with testing.outage(cache):
        assert not items.delete("lock") and not items.delete("other lock")
        time.sleep(0.05)  # Longer than the nodes' doubt about Redis's clock.
        assert other.delete("lock") and other.add("lock", "second")
    assert cache.health().pending == 0
    assert not other.add("lock", "third") and other.add("other lock", "third")


def tagged_of(cache, **settings):
    return cache.namespace("tagged", ttl="1h", tags=lambda key, value: ["shop"], **settings)


def test_a_queued_tag_spares_the_values_stored_since(node, server):
    cache, other = node(server.url), tagged_of(node(server.url))
    assert other.add("old lock", "held") and other.set("old", 1) and other.incr("old count") == 1
    with testing.outage(cache):
        assert not cache.invalidate_tags("shop")
        time.sleep(0.05)  # Longer than the nodes' doubt about Redis's clock.
        assert other.add("lock", "held") and other.set("cart", 1) and other.incr("count") == 1
        assert other.get_or_load("loaded", str) == "loaded"
    keys = ["old lock", "old", "old count", "lock", "cart", "count", "loaded"]
    for count, items in enumerate([tagged_of(cache), other, tagged_of(node(server.url))], 1):
        assert items.get_many(keys) == {"lock": "held", "cart": 1, "count": count}
        assert not items.add("lock", "taken") and items.incr("count") == count + 1
    assert not node(server.url).namespace("tagged").add("lock", "by one who knows no tags")
    assert cache.invalidate_tags("shop") and tagged_of(cache).get_many(keys) == {}


def test_a_queued_tag_brings_back_nothing_that_a_prompt_one_has_ended(node, server):
    cache, other = node(server.url), node(server.url)
    with testing.outage(cache):
        cache.invalidate_tags("shop")
        time.sleep(0.05)
        assert tagged_of(other).add("lock", "held") and other.invalidate_tags("shop")
    assert tagged_of(node(server.url)).add("lock", "taken")


def test_a_spared_counter_is_soon_back_to_one_round_trip(node, server):
    cache, other = node(server.url), node(server.url)
    with testing.outage(cache):
        cache.invalidate_tags("shop")
        time.sleep(0.05)
        assert tagged_of(other).incr("count") == 1
    assert other.catch_up() and tagged_of(other).incr("count") == 2
    probe.record_round_trips(tagged_of(other), trips := [])
    assert tagged_of(other).incr("count") == 3 and trips == [1]


def test_a_tags_repeat_frees_no_lock(node, server):
    cache = node(server.url)
    cache.namespace("lagging", invalidate_again_after=60)
    items = tagged_of(cache)
    assert cache.invalidate_tags("shop")
    assert items.add("lock", "held") and items.set("copy of a row", 1)
    probe.hasten_second_deletes(cache)
    eventually(lambda: not probe.owed_invalidations(cache))
    assert tagged_of(node(server.url)).get_many(["lock", "copy of a row"]) == {"lock": "held"}


def test_a_queued_invalidation_spares_a_variant_that_was_set_since(node, server):
    cache, other = node(server.url), node(server.url)
    variants = [each.namespace("varied", vary_by=lambda: "ann") for each in (cache, other)]
    assert variants[1].set_many({"old": 1, "new": 1})
    with testing.outage(cache):
        variants[0].invalidate_many(["old", "new"])
        time.sleep(0.05)
        assert variants[1].set("new", 2)
    assert variants[0].get_many(["old", "new"]) == {"new": 2}


def test_a_repeat_is_made_although_its_invalidation_is_still_queued(node, server):
    cache, other = node(server.url), items_of(node(server.url))
    items = cache.namespace("items", invalidate_again_after=60)
    with testing.outage(cache):
        cache.invalidate_tags("shop"), items.invalidate_many(["copy", "lock"])
        time.sleep(0.05)
        assert other.set("tagged", 1, tags="shop") and other.set("copy", 1) and other.add("lock", 1)
        time.sleep(0.05)
        probe.hasten_second_deletes(cache)
    assert items_of(node(server.url)).get_many(["tagged", "copy", "lock"]) == {"lock": 1}


def test_a_pattern_or_a_clear_of_absents_leaves_other_variants_alone(node, server):
    here, there = (node(server.url).namespace("varied", vary_by=lambda: "ann") for _ in range(2))
    assert here.set_many({"cart": 1, "draft": 2, "absent": None})
    here.delete_pattern("d*")
    assert here.clear(absent_only=True)
    assert there.get_many(["cart", "draft"]) == {"cart": 1}
    assert there.get_or_load("absent", str) == "absent"


def test_a_node_that_returns_late_replays_nothing_over_newer_values(node, server, proxy):
    cache = node(proxy.url)
    late = items_of(cache)
    assert late.add("lock", "first") and late.delete("lock")
    assert late.incr("count") == 1 and late.set("cart", "old")
    proxy.refuse()
    wait_for_state(cache, "outage")
    server.restart()
    items = items_of(node(server.url))
    assert items.add("lock", "second") and items.set("cart", "new") and items.incr("count", 5) == 5
    proxy.heal()
    eventually(lambda: cache.catch_up() and not cache.health().pending)
    seen = items_of(node(server.url)).get_many(["lock", "count", "cart"])
    assert seen == {"lock": "second", "count": 5, "cart": "new"}


def test_a_delete_that_redis_forgets_is_made_again(node, server):
    cache = node(server.url)
    items = items_of(cache)
    assert items.add("session", "ann") and items.add("kept", "bob")
    snapshot = server.snapshot()
    assert items.delete("session")
    server.restart(snapshot)
    eventually(lambda: cache.catch_up() and not cache.health().pending)
    assert items_of(node(server.url)).get_many(["session", "kept"]) == {"kept": "bob"}


def test_an_overflowing_queue_frees_no_lock_and_resets_no_count(node, server, other, monkeypatch):
    probe.tune(monkeypatch, max_pending=100)
    cache = node(server.url)
    items = items_of(cache)
    assert other.add("lock", "held") and other.add("released", "held") and other.incr("n") == 1
    assert other.get_or_load(0, lambda key: "old") == "old"
    with testing.outage(cache):
        items.delete("released")
        items.invalidate_many(range(500))
        assert cache.health().pending <= 100
    seen = items_of(node(server.url)).get_many(["lock", "released", "n", 0])
    assert seen == {"lock": "held", "n": 1}


def test_an_overflow_does_not_make_a_queued_clear_any_later(node, server, other, monkeypatch):
    probe.tune(monkeypatch, max_pending=100)
    cache = node(server.url)
    items = items_of(cache)
    assert other.add("old lock", "held")
    with testing.outage(cache):
        items.clear()
        time.sleep(0.05)  # Longer than the nodes' doubt about Redis's clock.
        assert other.add("new lock", "held") and other.set(0, "a copy of a row")
        time.sleep(0.05)
        items.invalidate_many(range(500))
    seen = items_of(node(server.url)).get_many(["old lock", "new lock", 0])
    assert seen == {"new lock": "held"}


def test_touch_leaves_the_age_of_a_value(node, other):
    other.get_or_load(7, str)
    node.advance(100)
    assert other.touch(7, "1h") and other.lookup(7).age >= 100


@pytest.fixture
def small():
    with RedisServer({"maxmemory": "8mb", "maxmemory-policy": "volatile-lru"}) as server:
        yield server


def test_the_caches_own_keys_take_a_small_share_of_a_small_redis(node, small):
    cache = node(small.url)
    users, pages = cache.namespace("users"), cache.namespace("pages")
    pages.get_or_load(0, lambda key: users.get_or_load(key, str))
    with testing.outage(cache):  # Late invalidations take the most room.
        names = [str(uuid.UUID(int=each)) for each in range(20_000)]
        users.invalidate_many(names)
        cache.invalidate_tags(*(f"user:{name}" for name in names))
    assert not cache.health().pending
    own = [f"tiered::{{tiered}}{name}" for name in ("meta", "log", "tags", "inputs", "late")]
    assert sum(small.call("MEMORY", "USAGE", key, "SAMPLES", 0) for key in own) < (8 << 20) / 6
    assert pages.add("lock", "held") and pages.incr("n") == 1


def test_a_flood_of_one_groups_tags_ends_no_other_groups_entries(node, small):
    cache = node(small.url)
    items = items_of(cache)
    assert cache.invalidate_tags("product:1", "order:0")
    for tag in "product:1", "product:2", "order:0":
        assert items.set(tag, "kept", tags=[tag])
    for first in range(1, 5000, 500):
        assert cache.invalidate_tags(*(f"order:{id}" for id in range(first, first + 500)))
    seen = items_of(node(small.url)).get_many(["product:1", "product:2", "order:0"])
    assert seen == {"product:1": "kept", "product:2": "kept"}
