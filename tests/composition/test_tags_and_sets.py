"""Every way to write a key gives it its tags, and a `set` leaves no gap."""

import time
from contextlib import nullcontext

import probe
import pytest
from harness import Caller
from servers import ClusterGroup
from support import eventually, fill

WAYS = {
    "set": lambda items, key: items.set(key, "old"),
    "warm": lambda items, key: items.warm([key], lambda keys: dict.fromkeys(keys, "old")),
    "get_or_load": lambda items, key: items.get_or_load(key, lambda key: "old"),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_write_a_key_gives_it_the_decorators_tags(join, way):
    cache = join()
    items = cache.namespace("items")

    @items.cached(ignore=["db"], tags=lambda db, user, page: f"user:{user}")
    def orders(db, user, page):
        return "new"

    for user in 1, 2:
        WAYS[way](items, (user, 0))
    cache.invalidate_tags("user:1")
    assert join().namespace("items").get_many([(1, 0), (2, 0)]) == {(2, 0): "old"}
    assert (orders(None, 1, 0), orders(None, 2, 0)) == ("new", "old")


@pytest.mark.parametrize("options", [{"key": lambda user: user.id}, {"ignore": ["user"]}])
def test_where_the_key_does_not_tell_the_tags_an_entry_goes_with_any(join, options):
    cache = join()
    items = cache.namespace("items")
    orders = items.cached(lambda user: "new", tags=lambda user: f"user:{user}", **options)
    key = 1 if "key" in options else orders.key(None)
    items.set(key, "old")
    assert join().namespace("items").get(key) == "old"
    cache.invalidate_tags("whichever")
    assert items.get(key) is join().namespace("items").get(key) is None


def test_an_absent_whose_tags_cannot_be_worked_out_goes_with_any(pair, join):
    here, there = pair(tags=lambda key, value: [value["shelf"]])
    fill(here, [1], None)
    assert there.lookup(1).source == "redis"
    pair.caches[0].invalidate_tags("tea")
    pair.sync()
    assert [each.lookup(1).source for each in (here, there, join().namespace("items"))] == [
        None
    ] * 3


@pytest.mark.parametrize("tag", [("user", 42), "user", 42])
@pytest.mark.parametrize("where", ["decorator", "namespace", "set"])
def test_a_tuple_is_one_tag_and_so_is_each_member(join, where, tag):
    cache = join()
    settings = {"tags": lambda key, value: ("user", key)} if where == "namespace" else {}
    items = cache.namespace("items", **settings)
    if where == "decorator":
        items.cached(lambda user: "old", tags=lambda user: ("user", user))(42)
    else:
        items.set(42, "old", tags=() if settings else ("user", 42))
    cache.invalidate_tags(("user", 43))
    assert items.get(42) == "old"
    cache.invalidate_tags(tag)
    assert items.get(42) is None


def test_an_overwrite_takes_one_round_trip_and_shows_no_miss(server, proxy, node):
    writer = node(proxy.url).namespace("items")
    reader = node(server.url).namespace("items", tiers="redis")
    writer.set(1, "old")
    before = proxy.hold_request(b"new")
    write = Caller().start(writer.set, 1, "new")
    before.wait()
    after = proxy.hold_reply(to=b"new", only="commands")
    eventually(lambda: writer.get(1) == "new")
    assert reader.get(1) == "old"
    before.release()
    while reader.get(1) != "new":
        assert reader.get(1) in ("old", "new")
    after.release()
    assert write.result(20)
    server.call("CONFIG", "RESETSTAT")
    assert writer.set(1, "newer")
    counts = server.info("INFO", "commandstats")
    assert counts["cmdstat_xadd"].startswith("calls=1,") and "cmdstat_getrange" not in counts


@pytest.mark.parametrize("sharded", [False, True])
def test_writers_of_one_key_leave_no_gap_and_end_up_agreeing(server, node, sharded):
    with ClusterGroup(replicas=0) if sharded else nullcontext(server) as redis:
        caches = [node(redis.url) for _ in range(3)]
        reader = caches.pop().namespace("items", tiers="redis")
        reader.set(1, "first")

        def write(items, name):
            return [items.set(1, f"{name} {turn}") for turn in range(40)]

        spaces = [cache.namespace("items") for cache in caches]
        writes = [Caller().start(write, items, n) for n, items in enumerate(spaces * 2)]
        while not all(each.done() for each in writes):
            assert None not in [items.get(1) for items in (reader, *spaces)]
        assert [each.result() for each in writes] == [[True] * 40] * 4
        assert all(cache.catch_up() for cache in caches)
        assert len({items.get(1) for items in (reader, *spaces)}) == 1


@pytest.mark.parametrize("earlier", ["invalidate", "clear", "tag"])
def test_a_set_is_stored_though_its_node_has_not_heard_an_earlier_invalidation(
    server, node, earlier
):
    deaf, other = node(server.url), node(server.url)
    probe.deafen(deaf)
    items = other.namespace("items")
    {"invalidate": lambda: items.invalidate(1), "clear": items.clear}.get(
        earlier, lambda: other.invalidate_tags("tag")
    )()
    assert deaf.namespace("items").set(1, "new", tags=["tag"])
    assert items.get(1) == "new"


@pytest.mark.parametrize("later", ["invalidate", "set", "clear", "tag"])
def test_a_set_whose_caller_has_given_up_cannot_land_after_a_later_write(
    server, proxy, node, later
):
    gone, other = node(proxy.url, redis_timeout=0.2), node(server.url)
    items = other.namespace("items")
    items.set(0, "loads the script")
    late = proxy.hold_request(b"late value")
    write = Caller().start(gone.namespace("items").set, 1, "late value", tags=["tag"])
    request = late.wait()
    proxy.refuse()
    assert write.result(20) is False
    time.sleep(0.1)  # Past its allowance, and not yet past its deadline.
    {
        "invalidate": lambda: items.invalidate(1),
        "set": lambda: items.set(1, 2),
        "clear": items.clear,
    }.get(later, lambda: other.invalidate_tags("tag"))()
    connection = server.client().connection_pool.get_connection()
    connection.send_packed_command([request])
    connection.read_response(disable_decoding=True)
    assert node(server.url).namespace("items").get(1) == (2 if later == "set" else None)


def test_a_set_that_its_thread_applies_late_hides_no_later_write(server, proxy, node, monkeypatch):
    # As if the thread had lost the processor just after it sent the request.
    probe.apply_sets_late(monkeypatch)
    cache, other = node(proxy.url), node(server.url).namespace("items")
    items = cache.namespace("items")
    other.set(0, "loads the script")
    reply = proxy.hold_reply(to=b"items:visits", only="commands")
    write = Caller().start(items.set, "visits", 1)
    reply.wait()
    assert other.incr("visits") == 2
    assert cache.catch_up()
    reply.release()
    assert write.result(20)
    assert items.get("visits") == 2
