"""What a loader or a block covers: a pool's jobs, other threads, and the tasks started in it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import WAIT


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def test_reads_that_a_loader_hands_to_a_pool_are_its_inputs(join, pool):
    cache, rows = join(), {1: 10, 2: 20, 3: 30}
    price = cache.namespace("prices").cached(lambda id: rows[id])
    total = cache.namespace("totals").cached(lambda ids: sum(pool.map(price, ids)))

    @cache.namespace("awaited").cached
    async def awaited(id):
        return await asyncio.get_running_loop().run_in_executor(pool, price, id)

    assert (total((1, 2)), asyncio.run(awaited(1))) == (30, 10)
    assert pool.submit(price, 3).result() == 30
    price.invalidate(3)
    assert cache.namespace("totals").get((1, 2)) == 30
    rows[1] = 1
    price.invalidate(1)
    assert (total((1, 2)), asyncio.run(awaited(1))) == (21, 1)


def test_a_job_that_its_loader_does_not_wait_for_may_read_that_loaders_key(join, pool):
    items, jobs, asking = join().namespace("items"), [], threading.Event()

    def prefetch():
        asking.set()
        return items.get_or_load(1, lambda key: "second")

    def load(key):
        jobs.append(pool.submit(prefetch))
        asking.wait(WAIT)
        return "first"

    assert items.get_or_load(1, load) == jobs[0].result(WAIT) == "first"


def test_threads_may_share_a_transaction_object(join, pool):
    cache, inside = join(), threading.Event()
    items, block = cache.namespace("items"), cache.transaction()
    items.set_many({1: "old", 2: "old"})
    leave = threading.Event()

    def write():
        with block:
            items.invalidate(2)
            inside.set()
            leave.wait(WAIT)

    with block:
        items.invalidate(1)
        later = pool.submit(write)
        inside.wait(WAIT)
    assert items.get_many([1, 2]) == {2: "old"}
    leave.set()
    later.result(WAIT)
    assert items.get_many([1, 2]) == {}


def test_reads_in_a_bypassed_block_go_to_their_loaders_and_store_nothing(join, pool):
    cache, other, rows = join(), join().namespace("others"), {1: "cached", 2: "new"}
    items = cache.namespace("items")
    item = items.cached(lambda id: rows[id])
    item(1), other.set(1, "kept")
    rows[1] = "origin"
    with cache.bypassed():
        assert (item(1), item(2), pool.submit(item, 1).result()) == ("origin", "new", "origin")
        assert items.get_many([1], lambda keys: {1: "batch"}) == {1: "batch"}
        assert cache.namespace("outer").get_or_load(1, item) == "origin"
        assert (items.get(1), other.get(1)) == (None, "kept")
    assert items.get_many([1, 2]) == {1: "cached"}
    assert items.stats().not_stored == {"bypass": 5}
    with cache.bypassed():
        assert item.invalidate(1)
    assert item(1) == "origin"


def test_a_bypassed_block_covers_its_own_tasks_and_no_other(join):
    cache = join()
    items = cache.namespace("items")
    items.set(1, "cached")

    async def read(after):
        await after.wait()
        return await items.aget_or_load(1, lambda key: "origin")

    async def main():
        entered, left = asyncio.Event(), asyncio.Event()
        outside = asyncio.create_task(read(entered))
        async with cache.bypassed():
            inside, late = (asyncio.create_task(read(each)) for each in (entered, left))
            entered.set()
            found = [await outside, await inside]
        left.set()
        return [*found, await late]

    assert asyncio.run(main()) == ["cached", "origin", "cached"]
