"""The same paths on another event loop, and on a Redis Cluster."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

from redis import RedisCluster

from benchmarks import peers
from benchmarks.harness.bench import Bench, Contender, Origin
from benchmarks.harness.figures import Table, table_of
from benchmarks.harness.timing import Driver, awaiting, blocking, cycle
from benchmarks.peers import own_function
from benchmarks.workload import HOT_KEYS, new_keys, row
from tiered import Cache
from tiered._rig import ClusterGroup

_NOTE = 'Six-field dicts. Redis hits are with `tiers="redis"`. Times are for one read.'


def on_trio(bench: Bench) -> Iterator[Table]:
    import trio

    async def in_nursery(count, read, keys):
        start = perf_counter()
        async with trio.open_nursery() as nursery:
            for task in range(count):
                nursery.start_soon(awaiting, read, keys[task::count])
        return perf_counter() - start

    def trio_tasks(count):
        return partial(trio.run, in_nursery, count)

    setups = {
        "asyncio": (bench.cache(), bench.tasks(), bench.tasks(64)),
        "trio": (bench.cache(), trio_tasks(1), trio_tasks(64)),
    }
    yield table_of("trio beside asyncio", "path", _paths(bench, setups), [_NOTE])


def on_cluster(bench: Bench) -> Iterator[Table]:
    cluster = bench.resources.enter_context(ClusterGroup(node_timeout=15))
    setups = {
        "one server": (bench.cache(), blocking, bench.tasks(64)),
        "three shards": (bench.cache(cluster.url), blocking, bench.tasks(64)),
    }
    bench.servers += cluster.servers
    columns = _paths(bench, setups)

    origin = Origin(row)
    client = bench.resources.enter_context(RedisCluster.from_url(cluster.servers[0].url))
    peers.store_pickles(client, "plain", HOT_KEYS, origin)
    plain = {"Redis hit": Contender(peers.redis_py(client, "plain"))}
    times = bench.race("redis", origin, plain, partial(cycle, HOT_KEYS, 50))
    columns["redis-py, three shards"] = times
    yield table_of("Redis Cluster beside one server", "path", columns, [_NOTE])


def _paths(
    bench: Bench, setups: dict[str, tuple[Cache, Driver, Driver]]
) -> dict[str, dict[str, float]]:
    """A setup is a cache, a driver for one caller and a driver for 64 tasks."""
    bench.shorten()
    origin, keys = Origin(row), list(HOT_KEYS)
    cached, single, crowd, batch = {}, {}, {}, {}
    for name, (cache, one, many) in setups.items():
        shared, is_async = cache.namespace("redis", tiers="redis"), one is not blocking
        shared.warm(keys, origin.load_many)
        cached[name] = Contender(
            cache.namespace("both").cached(own_function(origin, is_async)), one
        )
        single[name] = Contender(shared.aget if is_async else shared.get, one)
        crowd[name] = Contender(shared.aget, many)
        get_many = shared.aget_many if is_async else shared.get_many
        batch[name] = Contender(get_many, one, lambda keys: {key: row(key) for key in keys})
    groups = [keys[start : start + 100] for start in range(0, len(keys), 100)]
    race = partial(bench.race, "redis", origin)
    rows = {
        "local hit": bench.race_locally(origin, cached, keys),
        "Redis hit": race(single, partial(cycle, keys, 50)),
        "Redis hit, 64 tasks": race(crowd, partial(cycle, keys, 1000)),
        "100 keys from Redis": race(batch, partial(cycle, groups, 5), batch=100),
        "miss": bench.race("origin", origin, cached, partial(new_keys, 25, 10**6)),
    }
    return {name: {path: times[name] for path, times in rows.items()} for name in setups}
