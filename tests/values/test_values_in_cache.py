"""Values through the public Cache on a real Redis: loads, shared loads, and hits in both tiers."""

import asyncio
import dataclasses
import random
import threading
from contextlib import ExitStack
from copy import deepcopy
from ipaddress import IPv6Address

import msgspec
import pytest
from support import eventually
from value_samples import (
    MODELS,
    STANDARD,
    Anything,
    Line,
    Order,
    spelled,
    vandalise,
)

from tiered import Cache, EncodeError, SignedPickle, testing
from tiered._store import record


@pytest.fixture
def node(server):
    """Makes a node. The timeouts are long, so that a busy machine is not taken for an outage."""
    with ExitStack() as stack:

        def make():
            cache = Cache(server.url, prefix="shop", redis_timeout=10, coherence_window=10)
            assert stack.enter_context(cache).catch_up()
            return cache

        yield make


def never(key):
    raise AssertionError("the loader ran")


def rewrite(server, name, **changes):
    """Changes an entry in Redis and keeps its checksum right."""
    with server.client(decode_responses=False) as client:
        entry = record.unpack(client.get(name))
        changed = {field: change(getattr(entry, field)) for field, change in changes.items()}
        client.set(name, record.pack(msgspec.structs.replace(entry, **changed)), keepttl=True)


def copy_of(value):
    # In early releases of Python 3.11, deepcopy drops an address's scope.
    return IPv6Address(str(value)) if type(value) is IPv6Address else deepcopy(value)


async def load_together(namespace, key, make, callers=3):
    async def loader(key):
        await asyncio.sleep(0)
        return make()

    async def caller():
        value = await namespace.aget_or_load(key, loader)
        seen = spelled(value)
        vandalise(value)
        return seen

    return await asyncio.gather(*(caller() for _ in range(callers)))


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (STANDARD, {}),
        (MODELS, {"type": Anything}),
        (MODELS, {"type": Anything, "codec": SignedPickle("secret")}),
        ([{"a": [1]}, [], 0, [Line("a", ["b"])]], {"type": list[Line], "codec": "json"}),
    ],
    ids=["standard", "models", "pickle", "json"],
)
def test_every_tier_gives_the_same_value_whatever_callers_do_to_theirs(node, values, settings):
    here, there = (node().namespace("things", **settings) for _ in range(2))

    async def main():
        for key, value in enumerate(values):
            loaded = await load_together(here, key, lambda value=value: copy_of(value))
            assert loaded == [spelled(value)] * 3

    asyncio.run(main())
    assert (here.stats().loads, here.stats().shared) == (len(values), 2 * len(values))
    for key, value in enumerate(values):
        for namespace, source in (here, "local"), (there, "redis"), (there, "local"):
            result = namespace.lookup(key, never)
            assert (result.source, spelled(result.value)) == (source, spelled(value))
            vandalise(result.value)
            vandalise(namespace.get(key))
        assert spelled(here.get_many([key])[key]) == spelled(there.get(key)) == spelled(value)


@pytest.mark.parametrize("tiers", ["both", "local", "redis"])
def test_an_edit_after_set_reaches_nobody(node, tiers):
    orders = node().namespace("orders", type=Order, tiers=tiers)
    order = Order(id=1, lines=[Line("a", ["new"])])
    expected = spelled(order)
    orders.set(1, order)
    vandalise(order)
    vandalise(orders.get(1))
    assert spelled(orders.get(1)) == expected


def test_immutable_values_and_copy_false_share_one_object(node):
    cache = node()
    for namespace, value in [
        (cache.namespace("frozen"), (1, ("a", frozenset({2})))),
        (cache.namespace("uncopied", copy=False), {"a": [1]}),
        (cache.namespace("objects", tiers="local", copy=False), object()),
    ]:
        assert namespace.get_or_load(1, lambda key, value=value: value) is value
        assert namespace.get(1) is value


@pytest.mark.parametrize("value", [0, False, "", [], None])
def test_false_values_are_hits(node, value):
    here, there = (node().namespace("things") for _ in range(2))
    here.get_or_load(1, lambda key: value)
    for namespace in here, there:
        assert spelled(namespace.get_or_load(1, never)) == spelled(value)
        assert spelled(namespace.get(1, "default")) == spelled(value)


def test_two_releases_miss_each_others_entries_and_share_invalidations(node):
    old = dataclasses.make_dataclass("Item", [("id", int)])
    new = dataclasses.make_dataclass("Item", [("id", int), ("stock", int, 0)])
    before, after = node().namespace("items", type=old), node().namespace("items", type=new)
    assert before.get_or_load(1, old) == old(1)
    assert after.get_or_load(1, lambda key: new(key, 5)) == new(1, 5)
    assert (after.stats().unreadable, after.stats().loads) == (1, 1)
    assert node().namespace("items", type=new).get(1) == new(1, 5)
    assert before.get(1) == old(1)

    for writer, reader, model in (after, before, old), (before, after, new):
        reader.get_or_load(2, model)
        writer.invalidate(2)
        eventually(lambda reader=reader: reader.get(2) is None)


def test_a_script_with_no_type_and_an_annotated_function_read_each_other(node):
    script = node().namespace("counts")

    @node().namespace("counts").cached
    def counts(id: int) -> dict[str, int]:
        return {"loaded": id}

    counts(1)
    script.set(2, {"set": 2})
    assert (script.get(1), counts(2)) == ({"loaded": 1}, {"set": 2})


def test_what_would_not_come_back_the_same_is_only_its_callers(node, server, caplog):
    things, value = node().namespace("things"), {"lock": threading.Lock()}
    assert len(asyncio.run(load_together(things, 1, value.copy))) == 3
    assert things.get_or_load(1, lambda key: value) is value
    assert (things.stats().loads, things.stats().shared) == (4, 0)
    assert things.stats().uncacheable >= 2
    with pytest.raises(EncodeError, match="register_type"):
        things.set(1, value)
    assert things.get(1) is None
    assert not server.call("EXISTS", "shop:things:1")
    [message] = caplog.messages
    assert "value['lock']" in message


def test_a_generator_or_coroutine_as_the_result_is_a_clear_error(node):
    async def find(key):
        return key

    things = node().namespace("things")
    with pytest.raises(TypeError, match="generator"):
        things.get_or_load(1, lambda key: (n for n in range(key)))
    coroutine = find(1)
    with pytest.raises(TypeError, match=r"(?i)await|async"):
        things.get_or_load(1, lambda key: coroutine)
    coroutine.close()
    assert things.get_or_load(1, str) == "1"


def test_a_redis_hit_late_in_its_ttl_lives_locally_for_the_rest_only(node, server):
    node().namespace("things", ttl=1000, jitter=0).set(1, "value")
    rewrite(server, "shop:things:1", born=lambda at: at - 900, expires=lambda at: at - 900)
    cache = node()
    things = cache.namespace("things", ttl=1000, jitter=0)
    result = things.lookup(1)
    assert (result.source, result.age) == ("redis", pytest.approx(900, abs=30))
    testing.advance(cache, 60)
    assert things.lookup(1).source == "local"
    server.call("DEL", "shop:things:1")  # as Redis would by then: its clock does not skip
    testing.advance(cache, 41)
    assert things.get(1) is None


def test_bytes_planted_in_an_entry_are_a_counted_miss(node, server):
    chance = random.Random(0)
    orders = node().namespace("orders", type=Order, tiers="redis")
    order = Order(id=1, lines=[Line("a", ["b"])])

    def noise(data):
        return data[: chance.randrange(len(data) - 8)] + b"\xc1" + chance.randbytes(4)

    orders.set(1, order)
    with server.client(decode_responses=False) as client:
        for turn in range(1, 121):
            if turn % 3 == 0:
                client.set("shop:orders:1", chance.randbytes(turn - 3))
            elif turn % 3 == 1:
                client.set("shop:orders:1", noise(client.get("shop:orders:1")))
            else:
                rewrite(server, "shop:orders:1", payload=noise)
            assert orders.get_or_load(1, lambda key: order) == order
            assert (orders.stats().unreadable, orders.stats().loads) == (turn, turn)
    assert orders.get(1) == order


def test_a_large_value_is_compressed_in_redis_and_weighed_in_full_locally(node, server):
    page = "<p>Hello</p>" * 100_000
    node().namespace("pages", compress=True).set(1, page)
    there = node().namespace("pages")
    assert server.call("STRLEN", "shop:pages:1") < len(page) / 10
    assert there.get(1) == page
    assert there.stats().local_bytes == pytest.approx(len(page), rel=0.05)


@pytest.mark.parametrize("rule", ["+rename", "-rename"])
def test_a_large_fill_lands_unless_it_was_overtaken_and_leaves_nothing_behind(node, server, rule):
    server.call("ACL", "SETUSER", "default", rule)
    here, there = (node().namespace("pages", ttl=1000, jitter=0) for _ in range(2))
    page = "<p>Hello</p>" * 10_000
    here.get_or_load(1, lambda key: page)
    here.get_or_load(2, lambda key: there.invalidate(key) and page)
    assert there.get_many([1, 2]) == {1: page}
    assert server.call("TTL", "shop:pages:1") == pytest.approx(1000, abs=30)
    assert server.call("KEYS", "*pages*") == ["shop:pages:1"]
    renames = server.info("INFO", "commandstats").get("cmdstat_rename", "")
    assert renames.startswith("calls=1,") == (rule == "+rename")
