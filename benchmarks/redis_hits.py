"""Hits in Redis: one caller, many tasks, and batches."""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.harness.bench import Bench, Contender, Origin
from benchmarks.harness.figures import Beat, Figure
from benchmarks.harness.timing import Read, cycle, rates
from benchmarks.workload import COLD_KEYS, TTL, row
from tiered import Namespace

_NOTES = [
    "Direct reads of six-field dicts. On default settings tiered also misses, fills and evicts in "
    'its local tier on each read; with `tiers="redis"` it does the same job as the peers.',
    peers.REDIS_NOTE,
]
_BATCH = 100


def cold_namespaces(bench: Bench, origin: Origin, url: str | None = None) -> dict[str, Namespace]:
    """Namespaces that find `COLD_KEYS`, read in order, in Redis alone."""
    cache = bench.cache(url)
    namespaces = {
        "tiered": cache.namespace("both"),
        'tiered, tiers="redis"': cache.namespace("redis", tiers="redis"),
    }
    for namespace in namespaces.values():
        namespace.warm(COLD_KEYS, origin.load_many)
    return namespaces


def _cold_decorator(bench: Bench, origin: Origin, asynchronous: bool) -> Read:
    """Unlike `get`, it must be ready to take the lease if the key is missing."""
    namespace = bench.cache().namespace("decorated")
    namespace.warm(COLD_KEYS, origin.load_many)
    return namespace.cached(peers.own_function(origin, asynchronous))


def one_caller(bench: Bench) -> Iterator[Figure]:
    origin, client = Origin(row), peers.plain_client(bench)
    peers.store_pickles(client, "plain", COLD_KEYS, origin)
    region = _filled_dogpile(bench)
    reads = {name: namespace.get for name, namespace in cold_namespaces(bench, origin).items()}
    reads["tiered, decorator"] = _cold_decorator(bench, origin, False)
    reads["redis-py"] = peers.redis_py(client, "plain")
    reads["dogpile.cache"] = lambda key: region.get(f"d:{key}")
    reads["bare socket"] = peers.bare_socket(bench, "plain")
    contenders = {name: Contender(read) for name, read in reads.items()}
    yield Figure(
        "Redis hit, one blocking caller",
        "s",
        bench.race("redis", origin, contenders, partial(cycle, COLD_KEYS, 100)),
        [Beat(1, ["redis-py"]), Beat(1 / 1.15, ["bare socket"], binding=False)],
        _NOTES,
    )


def many_tasks(bench: Bench) -> Iterator[Figure]:
    origin = Origin(row)
    cashews, aiocache = _filled_async_peers(bench, origin)
    reads = {name: namespace.aget for name, namespace in cold_namespaces(bench, origin).items()}
    reads["tiered, decorator"] = _cold_decorator(bench, origin, True)
    reads["cashews"] = lambda key: cashews.get(f"c:{key}")
    reads["aiocache"] = lambda key: aiocache.get(f"plain:{key}")
    reads["redis.asyncio"] = peers.redis_py_async(bench, "plain")
    contenders = {name: Contender(read, bench.tasks(64)) for name, read in reads.items()}
    caches = ["cashews", "aiocache"]
    yield Figure(
        "Redis hits, 64 tasks",
        "/s",
        rates(bench.race("redis", origin, contenders, partial(cycle, COLD_KEYS, 1500))),
        [Beat(4, caches), Beat(10, caches, binding=False)],
        _NOTES,
    )


def batches(bench: Bench) -> Iterator[Figure]:
    origin, client = Origin(row), peers.plain_client(bench)
    cashews, aiocache = _filled_async_peers(bench, origin)
    region = _filled_dogpile(bench)

    def as_dict(keys):
        return {key: row(key) for key in keys}

    def as_list(keys):
        return list(map(row, keys))

    contenders = {
        name: Contender(namespace.get_many, expect=as_dict)
        for name, namespace in cold_namespaces(bench, origin).items()
    }
    contenders |= {
        "dogpile.cache": Contender(
            lambda keys: region.get_multi(_names("d", keys)), expect=as_list
        ),
        "cashews": Contender(
            lambda keys: cashews.get_many(*_names("c", keys)),
            bench.tasks(),
            lambda keys: tuple(as_list(keys)),
        ),
        "aiocache": Contender(
            lambda keys: aiocache.multi_get(_names("plain", keys)), bench.tasks(), as_list
        ),
        "redis-py": Contender(
            lambda keys: list(map(pickle.loads, client.mget(_names("plain", keys)))), expect=as_list
        ),
    }
    groups = [COLD_KEYS[start : start + _BATCH] for start in range(0, len(COLD_KEYS), _BATCH)]
    caches = ["dogpile.cache", "cashews", "aiocache"]
    yield Figure(
        f"`get_many` of {_BATCH} from Redis",
        "s",
        bench.race("redis", origin, contenders, partial(cycle, groups, 5), batch=_BATCH),
        [Beat(1, caches), Beat(2, caches, binding=False)],
        _NOTES,
    )


def _names(prefix: str, keys: Sequence[int]) -> list[str]:
    return [f"{prefix}:{key}" for key in keys]


def _filled_dogpile(bench: Bench) -> Any:
    region = peers.dogpile(bench.server.url)
    region.set_multi({f"d:{key}": row(key) for key in COLD_KEYS})
    return region


def _filled_async_peers(bench: Bench, origin: Origin) -> tuple[Any, Any]:
    peers.store_pickles(bench.server.client(), "plain", COLD_KEYS, origin)
    cashews = peers.cashews(bench)
    for start in range(0, len(COLD_KEYS), 1000):
        rows = {f"c:{key}": row(key) for key in COLD_KEYS[start : start + 1000]}
        bench.run(cashews.set_many(rows, expire=TTL))
    return cashews, peers.aiocache(bench)
