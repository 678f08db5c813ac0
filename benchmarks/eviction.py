"""Whether the local tier slows down as it grows."""

import gc
import random
from collections.abc import Iterator
from functools import partial
from statistics import mean

from benchmarks import peers
from benchmarks.harness.bench import Bench, Contender, Invalid, Origin
from benchmarks.harness.figures import Table, show
from benchmarks.harness.timing import blocking, cycle
from benchmarks.peers import own_function
from benchmarks.workload import new_keys, text


def eviction(bench: Bench) -> Iterator[Table]:
    bench.shorten()
    rows = []
    for size in [10**3, 10**4, 10**5, *([] if bench.quick else [10**6])]:
        with bench.scope():
            times = _measure(bench, size)
        rows.append({"entries": f"{size:,}"} | {name: show(t, "s") for name, t in times.items()})
    notes = [
        '`tiers="local"`, so that Redis does not hide the cost. Hits are in random order.',
        "Eviction has most to do just after every entry was read: the mean and the slowest are of "
        "the next 500 misses. "
        "The collection is one `gc.collect()` with only tiered filled.",
    ]
    yield Table("A full local tier, by its size", rows, notes)


def _measure(bench: Bench, size: int) -> dict[str, float]:
    origin, keys = Origin(text), range(size)
    namespace = bench.cache().namespace("n", tiers="local", local_size=size, local_bytes="4GiB")
    namespace.warm(keys, origin.load_many)
    ours = namespace.cached(own_function(origin))
    gc.collect()
    collection = blocking(gc.collect, [2])
    theirs = peers.cachetools(own_function(origin), size)
    blocking(theirs, keys)

    shuffled = random.Random(0).sample(keys, min(size, 100_000))
    hits = {"hit": Contender(ours), "cachetools hit": Contender(theirs)}
    times = bench.race("local", origin, hits, partial(cycle, shuffled, 1000))
    misses = {"miss and eviction": Contender(ours), "cachetools miss": Contender(theirs)}
    times |= bench.race("origin", origin, misses, partial(new_keys, 200, size))
    if namespace.stats().local_entries != size:
        raise Invalid(f"the tier holds {namespace.stats().local_entries} entries, not {size}")
    blocking(namespace.get, range(size + namespace.stats().evictions))
    hard = [blocking(ours, [key]) for key in range(-500, 0)]
    return times | {"miss, all read": mean(hard), "slowest": max(hard), "collection": collection}
