"""Each tier's time, by the kind and the size of the value."""

import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.harness import timing
from benchmarks.harness.bench import Bench, Contender, Invalid, Origin
from benchmarks.harness.figures import Beat, Figure, Table, show
from benchmarks.harness.timing import cycle
from benchmarks.peers import own_function
from benchmarks.workload import TTL, Product, new_keys, product, row, text

_NOTE = 'Redis hits are with `tiers="redis"`. Values are built beforehand, so a load costs nothing.'
_ROW_BYTES = 100
_PEER = "redis-py with pickle"


def kinds(bench: Bench) -> Iterator[Table]:
    from benchmarks.pydantic_model import ProductModel

    cases = {
        "text": (text, {}),
        "dict": (row, {}),
        "dict, `copy=False`": (row, {"copy": False}),
        "dict, two tags": (row, {"tags": lambda key, _: [f"own:{key}", f"group:{key % 10}"]}),
        "nested dict": (lambda key: {**row(key), "sizes": [1, 2], "maker": row(key + 1)}, {}),
        "dataclass": (product, {"type": Product}),
        "pydantic model": (lambda key: ProductModel(**row(key)), {"type": ProductModel}),
    }
    rows = [
        _measure(bench, case, make, 1000, **settings) for case, (make, settings) in cases.items()
    ]
    yield Table("By kind of value", rows, [_NOTE])


def sizes(bench: Bench) -> Iterator[Table]:
    rows = []
    for kind, make in {"text": _prose, "dicts": _rows}.items():
        for label, size in {"100 B": 100, "10 kB": 10**4, "100 kB": 10**5, "1 MB": 10**6}.items():
            keys = min(1000, 4 * 10**6 // size)
            rows.append(_measure(bench, f"{label} of {kind}", partial(make, size), keys))
    yield Table("By size of value", rows, [_NOTE, f"A six-field dict counts as {_ROW_BYTES} B."])


def large(bench: Bench) -> Iterator[Figure]:
    import numpy
    import pandas

    numbers = numpy.random.default_rng(0).random(10**7 // 8)
    rows = _rows(10**6, 0)
    cases = {
        "1 MB of dicts": rows,
        "1 MB of nested dicts": [
            {**each, "sizes": [1, each["id"]], "maker": {"name": text(each["id"])}}
            for each in rows[:6000]
        ],
        "a 10 MB array": numbers,
        "a frame of 10 MB of numbers": pandas.DataFrame(numbers.reshape(-1, 10)),
        "a frame of 50,000 mixed rows": pandas.DataFrame(_rows(5 * 10**6, 0)),
        "a 220 kB page": _prose(220_000, 0),
    }
    bench.shorten()
    for case, value in cases.items():
        bench.server.call("FLUSHALL")
        with bench.scope():
            yield from _race_large(bench, case, value)


def _race_large(bench: Bench, case: str, value: Any) -> Iterator[Figure]:
    cache, client, origin = bench.cache(), peers.plain_client(bench), Origin(lambda key: value)
    both, shared = cache.namespace("both"), cache.namespace("redis", tiers="redis")
    keys = range(4 if len(pickle.dumps(value)) > 10**6 else 16)

    def plain(key: int) -> Any:
        if (found := client.get(f"plain:{key}")) is not None:
            return pickle.loads(found)
        client.set(f"plain:{key}", pickle.dumps(loaded := origin.load(key), 5), ex=TTL)
        return loaded

    def sample(read: Callable[[int], Any], forget: Callable[[int], object] | None) -> float:
        if forget:
            for key in keys:
                forget(key)
        loads, seconds = origin.loads, timing.blocking(read, keys)
        if origin.loads - loads != (len(keys) if forget else 0):
            raise Invalid(f"{case} was not answered by the tier that was timed")
        return seconds / len(keys)

    misses = {
        "tiered": partial(sample, both.cached(own_function(origin)), both.invalidate),
        _PEER: partial(sample, plain, lambda key: client.delete(f"plain:{key}")),
    }
    targets = [Beat(0.8, [_PEER])]
    yield Figure(f"Miss on {case}", "s", timing.medians(bench.rounds, misses), targets)
    for key in keys:
        shared.get_or_load(key, origin.load)
    if type(back := shared.get(0)) is not type(value) or repr(back) != repr(value):
        raise Invalid(f"{case} came back changed")
    read = partial(shared.get_or_load, loader=origin.load)
    hits = {"tiered": partial(sample, read, None), _PEER: partial(sample, plain, None)}
    yield Figure(f"Redis hit on {case}", "s", timing.medians(bench.rounds, hits), targets)


def _prose(size: int, seed: int) -> str:
    chance = random.Random(seed)
    words = [chance.randbytes(3).hex() for _ in range(2000)]
    return " ".join(chance.choices(words, k=size // 7))


def _rows(size: int, first: int) -> list[dict[str, Any]]:
    return [row(first + number) for number in range(size // _ROW_BYTES)]


def _measure(
    bench: Bench, case: str, make: Callable[[int], Any], count: int, **settings: Any
) -> dict[str, str]:
    bench.shorten()
    made, keys = [make(number) for number in range(min(count, 16))], range(count)
    origin, step = Origin(lambda key: made[key % len(made)]), max(count // 40, 1)
    with bench.scope():
        cache, client = bench.cache(), peers.plain_client(bench)
        shared = cache.namespace("redis", tiers="redis", **settings)
        shared.warm(keys, origin.load_many)
        peers.store_pickles(client, "plain", keys, origin)
        both = Contender(cache.namespace("both", **settings).cached(own_function(origin)))
        from_redis = {
            "Redis hit": Contender(shared.get),
            "redis-py with pickle": Contender(peers.redis_py(client, "plain")),
        }
        times = bench.race_locally(origin, {"local hit": both}, list(keys))
        times |= bench.race("redis", origin, from_redis, partial(cycle, keys, step))
        times |= bench.race("origin", origin, {"miss": both}, partial(new_keys, step, count))
    return {"value": case} | {column: show(seconds, "s") for column, seconds in times.items()}
