"""Each tier's time, by the kind and the size of the value."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.harness.bench import Bench, Contender, Origin
from benchmarks.harness.figures import Table, show
from benchmarks.harness.timing import cycle
from benchmarks.peers import own_function
from benchmarks.workload import Product, new_keys, product, row, text

_NOTE = 'Redis hits are with `tiers="redis"`. Values are built beforehand, so a load costs nothing.'
_ROW_BYTES = 100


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
