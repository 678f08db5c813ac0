"""Promise 10: a value is no fresher than what it was made from."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import probe
import pytest
from harness import Caller, wait_for_waiters
from servers import ClusterGroup
from support import fill

from tiered import Bloom, testing

INPUTS = "tiered::{tiered}inputs"


class Shop:
    """Pages are made from labels, and labels from prices."""

    def __init__(self, cache, table, **settings):
        self.cache, self.table = cache, table
        self.prices = cache.namespace(
            "prices", tags=lambda key, value: [f"product:{key}"], outage_refresh_rate=0
        )
        self.labels = cache.namespace("labels", **settings)
        self.pages = cache.namespace("pages", **settings)

    def price(self, id):
        return self.prices.get_or_load(id, self.table.get)

    def label(self, id):
        return self.labels.get_or_load(id, lambda id: f"{self.price(id)} EUR")

    def page(self, id):
        return self.pages.get_or_load(id, lambda id: f"<{self.label(id)}>")


WRITES = {
    "key": lambda cache: cache.namespace("prices").invalidate(7),
    "set": lambda cache: cache.namespace("prices").set(7, 9),
    "tag": lambda cache: cache.invalidate_tags("product:7"),
    "clear": lambda cache: cache.namespace("prices").clear(),
}


@pytest.mark.parametrize("write", ["key", "tag", "clear"])
@pytest.mark.parametrize("argument", [7, object()], ids=["with a key", "with none"])
def test_a_call_that_its_condition_keeps_out_of_the_cache_is_an_input_too(join, write, argument):
    cache, table = join(), {7: 10}
    prices, labels = cache.namespace("prices", version=2), cache.namespace("labels")

    @prices.cached(condition=lambda id: False, tags=lambda id: f"product:{id}")
    def price(id):
        return table[7]

    def label():
        return labels.get_or_load(7, lambda id: f"{price(argument)} EUR")

    assert label() == "10 EUR"
    probe.drop_locally(labels, 7)
    assert label() == "10 EUR" and labels.stats().loads == 1
    table[7] = 9
    assert WRITES[write](cache)
    assert label() == "9 EUR"


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("inner_from", ["origin", "local", "redis"])
def test_an_invalidation_ends_all_that_was_built_on_it(join, write, inner_from):
    table = {7: 10, 8: 20}
    builder, reader = Shop(join(), table), Shop(join(), table)
    if inner_from != "origin":
        (builder if inner_from == "local" else reader).label(7)
    assert builder.page(7) == reader.page(7) == "<10 EUR>"
    builder.page(8)
    assert reader.pages.stats().loads == 0
    table[7] = 9
    assert WRITES[write](join())
    late = Shop(join(), table)
    for shop in late, builder, reader:
        assert shop.cache.catch_up()
        assert (shop.pages.get(7), shop.labels.get(7)) == (None, None)
        assert write == "clear" or shop.pages.get(8) == "<20 EUR>"
    assert late.page(7) == "<9 EUR>"


def test_in_a_cluster(node):
    with ClusterGroup(replicas=0) as cluster:
        table = {7: 10}
        assert Shop(node(cluster.url), table).page(7) == "<10 EUR>"
        assert Shop(node(cluster.url), table).pages.get(7) == "<10 EUR>"
        assert node(cluster.url).namespace("prices").set(7, 9)
        assert Shop(node(cluster.url), table).page(7) == "<9 EUR>"


@pytest.mark.parametrize("how", ["task", "to_thread", "pool", "batch", "get", "decorator"])
def test_every_way_to_read_inside_a_loader_counts(join, how):
    cache = join()
    inner, outer = cache.namespace("inner"), cache.namespace("outer")
    decorated = inner.cached(lambda key: "old")
    decorated(1)

    async def load(key):
        if how == "task":
            return await asyncio.create_task(inner.aget(1))
        if how == "to_thread":
            return await anyio.to_thread.run_sync(inner.get, 1)
        if how == "pool":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(contextvars.copy_context().run, inner.get, 1).result()
        return {"batch": lambda: inner.get_many([1])[1], "get": lambda: inner.lookup(1).value}.get(
            how, lambda: decorated(1)
        )()

    assert asyncio.run(outer.aget_or_load(1, load)) == outer.get(1) == "old"
    inner.invalidate(1)
    assert outer.get(1) is None


def test_a_miss_a_rejection_and_a_caught_error_are_inputs_too(join):
    cache = join()
    plain, outer = cache.namespace("plain"), cache.namespace("outer")
    guarded = cache.namespace("guarded", bloom=Bloom(list, 100))
    assert guarded.bloom.wait_ready(20)

    def failing(key):
        with pytest.raises(ZeroDivisionError):
            plain.get_or_load(key, lambda key: 1 / 0)

    for key, read, namespace in (
        (1, plain.get, plain),
        (2, guarded.get, guarded),
        (3, failing, plain),
    ):
        outer.get_or_load(key, lambda key, read=read: f"got {read(key)}")
        assert outer.get(key) == "got None"
        namespace.invalidate(key)
        assert outer.get(key) is None


def test_many_inputs_widen_to_their_namespace(join):
    cache = join()
    inner, outer = cache.namespace("inner"), cache.namespace("outer")
    for count in 256, 257:
        outer.get_or_load(count, lambda count: len(inner.get_many(range(count))))
    cache.namespace("another").invalidate(1)
    assert len(join().namespace("outer").get_many([256, 257])) == 2
    inner.invalidate("never read")
    assert outer.get_many([256, 257]) == join().namespace("outer").get_many([256, 257]) == {256: 0}


@pytest.mark.parametrize("follow_reads", [True, False])
def test_a_node_that_is_behind_stores_nothing_old_for_the_fleet(server, node, follow_reads):
    table = {7: 10}
    behind, writer = (Shop(node(server.url), table, follow_reads=follow_reads) for _ in "ab")
    behind.label(8), behind.price(7)
    hear_again = probe.deafen(behind.cache)
    table[7] = 9
    assert writer.prices.invalidate(7) and writer.labels.invalidate(7)

    def load(id):
        price = behind.price(id)
        hear_again()
        return f"{price} EUR"

    assert behind.labels.get_or_load(7, load) == "10 EUR"
    assert writer.label(7) == Shop(node(server.url), table).label(7) == "9 EUR"


def test_without_follow_reads_a_value_outlives_its_inputs(join):
    shop = Shop(join(), {7: 10}, follow_reads=False)
    shop.label(7)
    shop.prices.invalidate(7)
    assert shop.labels.get(7) == join().namespace("labels").get(7) == "10 EUR"


def test_an_input_that_is_invalidated_during_the_load(join):
    shop = Shop(join(), {7: 10})

    def load(id):
        price = shop.price(id)
        shop.prices.invalidate(id)
        return price

    assert shop.labels.get_or_load(7, load) == 10
    assert shop.labels.get(7) is join().namespace("labels").get(7) is None


def test_what_is_made_from_a_stand_in_is_only_a_stand_in(join):
    cache = join()
    inner = cache.namespace("inner", stale_on=OSError)
    outer = cache.namespace("outer")
    fill(inner, [1])
    testing.advance(cache, "6m")

    def down(key):
        raise OSError

    found = outer.lookup(1, lambda key: inner.get_or_load(1, down))
    assert (found.value, found.stale) == ("old", True)
    assert outer.get(1) is join().namespace("outer").get(1) is None
    with testing.outage(cache):
        assert outer.lookup(1).stale


def test_what_is_made_in_an_outage_is_gone_after_it(server, node):
    table = {7: 10}
    shop = Shop(node(server.url), table)
    shop.price(7)
    with testing.outage(shop.cache):
        table[7] = 9
        node(server.url).namespace("prices").invalidate(7)
        assert shop.label(7) == "10 EUR"
        assert shop.labels.lookup(7).stale
    assert shop.label(7) == "9 EUR"


def test_in_an_outage_a_fresh_input_does_not_begin_another_window(server, node):
    shop = Shop(node(server.url, coherence_window=100), {7: 10})

    def label(id):
        return f"{shop.price(id)} EUR"

    with testing.outage(shop.cache):
        shop.price(7)
        testing.advance(shop.cache, 60)
        assert shop.labels.lookup(7, label, fresh=True).value == "10 EUR"
        shop.table[7] = 9
        testing.advance(shop.cache, 60)
        assert shop.labels.lookup(7, label, fresh=True).value == "9 EUR"


def test_a_fresh_read_refuses_stale_inputs(join):
    cache = join()
    inner, outer = cache.namespace("inner", rebuild="background"), cache.namespace("outer")
    fill(inner, [1])
    testing.advance(cache, "6m")
    found = outer.lookup(1, lambda key: inner.get_or_load(1, lambda key: "new"), fresh=True)
    assert (found.value, found.stale) == ("new", False)


def test_a_transaction_does_not_get_what_was_built_on_its_writes(join):
    shop = Shop(join(), {7: 10})
    shop.page(7)
    with shop.cache.transaction():
        shop.table[7] = 9
        shop.prices.invalidate(7)
        assert shop.page(7) == "<9 EUR>"
        assert Caller()(shop.pages.get, 7) == "<10 EUR>"


def test_a_pending_invalidation_keeps_what_was_built_on_it_from_redis(server, node):
    Shop(node(server.url), {7: 10}).label(7)
    shop = Shop(node(server.url), {7: 9})
    probe.withhold_invalidations(shop.cache)
    assert not shop.prices.invalidate(7)
    assert shop.label(7) == "9 EUR"


def test_a_namespace_that_nothing_depends_on_leaves_no_floors(server, node):
    shop = Shop(node(server.url), {7: 10})
    shop.label(7)
    shop.labels.invalidate_many(range(100))
    assert server.call("ZCARD", INPUTS) == 1
    shop.prices.invalidate(7)
    assert server.call("ZCARD", INPUTS) == 3


def test_those_who_waited_before_an_input_changed_get_the_result(join):
    shop, began, go = Shop(join(), {7: 10}), threading.Event(), threading.Event()

    def label(id):
        price = shop.price(id)
        began.set()
        go.wait()
        return price

    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(shop.labels.get_or_load, 7, label)]
        began.wait()
        calls.append(pool.submit(shop.labels.get_or_load, 7, label))
        wait_for_waiters(shop.labels, 7)
        shop.table[7] = 9
        shop.prices.invalidate(7)
        calls.append(pool.submit(shop.labels.get_or_load, 7, label))
        wait_for_waiters(shop.labels, 7, 2)
        go.set()
    assert [call.result() for call in calls] == [10, 10, 9]


def test_a_flood_of_invalidated_inputs_ends_no_entry_that_is_only_tagged(server, node):
    shop = Shop(node(server.url, redis_timeout=10), {7: 10})
    assert shop.label(7) and shop.cache.namespace("sessions").set(1, "signed in", tags=["a"])
    assert shop.prices.invalidate(7)
    for start in 8, 70_000:
        assert shop.prices.invalidate_many(range(start, start + 66_000))
    assert server.call("ZSCORE", INPUTS, "{prices}7") is None
    newcomer = node(server.url)
    assert newcomer.namespace("sessions").get(1) == "signed in"
    assert newcomer.namespace("labels").get(7) is None


def test_evicted_floors_of_inputs_bring_nothing_back(server, node):
    shop = Shop(node(server.url), {7: 10})
    assert shop.label(7) and shop.prices.invalidate(7)
    server.call("DEL", INPUTS)
    assert node(server.url).namespace("labels").get(7) is None
    assert shop.prices.invalidate(8)
    assert node(server.url).namespace("labels").get(7) is None


def test_one_event_ends_the_inputs_of_two_namespaces(node, server):
    cache = node(server.url)
    inner = [cache.namespace(name) for name in ("prices", "stocks")]
    labels = cache.namespace("labels")
    for each in inner:
        labels.get_or_load(each.name, lambda _, each=each: each.get_or_load(1, str))
    with cache.transaction():
        for each in inner:
            each.invalidate(1)
    assert node(server.url).namespace("labels").get_many(["prices", "stocks"]) == {}
