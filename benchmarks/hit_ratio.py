"""The local tier's hit ratio against an exact LRU's, on the same traces."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from benchmarks.harness.bench import Bench, Contender, Origin, check_values
from benchmarks.harness.figures import Figure, Within
from benchmarks.peers import own_function
from benchmarks.workload import text, zipf

_SIZE = 1000


def traces(length: int) -> dict[str, list[int]]:
    popular, stretch = zipf(20 * _SIZE, length), 5 * _SIZE
    starts = range(0, length * 3 // 4, stretch)
    scanned = (
        [*popular[start : start + stretch], *range(10**6 + start, 10**6 + start + 2 * _SIZE)]
        for start in starts
    )
    return {
        **{f"Zipf {power}": zipf(20 * _SIZE, length, power) for power in (0.7, 1.0, 1.3)},
        "Zipf 1.0 with scans": list(chain.from_iterable(scanned)),
        "Zipf 1.0, moving": [key + at // stretch * 300 for at, key in enumerate(popular)],
        "a loop that just fits": [at % _SIZE for at in range(length)],
    }


def hit_ratio(bench: Bench) -> Iterator[Figure]:
    cache, values = bench.cache(), {}
    for name, trace in traces(15_000 if bench.quick else 60_000).items():
        namespace = cache.namespace(bench.name(), tiers="local", local_size=_SIZE)
        ratios = []
        for decorate in (namespace.cached, lru_cache(_SIZE)):
            origin = Origin(text)
            check_values(name, Contender(decorate(own_function(origin))), origin, trace)
            ratios.append(100 * (1 - origin.loads / len(trace)))
        ours, exact = ratios
        values[f"tiered, {name} (LRU: {exact:.1f}%)"] = round(ours - exact, 2)
    yield Figure(
        "Hit ratio, less an exact LRU's",
        "points",
        values,
        [Within(low=-1)],
        [f"{_SIZE:,} entries, and 20 times as many keys. The exact LRU is `functools.lru_cache`."],
    )
