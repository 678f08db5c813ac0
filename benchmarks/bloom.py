"""The Bloom filter beside its peers, and what a guard costs at 1 to 100 million keys."""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

from xxhash import xxh3_128_intdigest

from benchmarks import peers
from benchmarks.harness import report, timing
from benchmarks.harness.bench import Bench, Invalid
from benchmarks.harness.figures import Beat, Figure, Table, show
from benchmarks.harness.remote import Remote
from tiered import Bloom, BloomFilter, Cache

ERROR_RATE = 0.001
_PATIENCE = 170


def _stable_hash(key: str) -> int:
    """The quickest hash that rbloom accepts and that is the same in every process."""
    return xxh3_128_intdigest(key.encode()) - (1 << 127)


def filters(bench: Bench) -> Iterator[Figure]:
    import abloom
    import rbloom

    count = 100_000 if bench.quick else 1_000_000
    present = [f"product:{number}" for number in range(count)]
    asked = [f"product:{number}" for number in range(count // 2, count + count // 2)]
    makers: dict[str, Callable[[], Any]] = {
        "tiered": partial(BloomFilter, count, ERROR_RATE),
        "rbloom": partial(rbloom.Bloom, count, ERROR_RATE, _stable_hash),
        "abloom": partial(abloom.BloomFilter, count, ERROR_RATE, serializable=True),
    }
    full = {}

    def update(name: str) -> float:
        bloom = full[name] = makers[name]()
        start = perf_counter()
        bloom.update(present)
        return perf_counter() - start

    def add(name: str) -> float:
        bloom = makers[name]()
        start = perf_counter()
        for key in present:
            bloom.add(key)
        return perf_counter() - start

    def contains(name: str) -> float:
        bloom, found = full[name], 0
        start = perf_counter()
        for key in asked:
            if key in bloom:
                found += 1
        seconds = perf_counter() - start
        if not 0 <= found - count // 2 <= count * ERROR_RATE:
            raise Invalid(f"{name} found {found} of {count} keys, half of which it holds")
        return seconds

    def contains_many(name: str) -> float:
        if name != "tiered":
            return contains(name)
        start = perf_counter()
        full[name].contains_many(asked)
        return perf_counter() - start

    size = f"Time a key, with {count:,} text keys and an error rate of {ERROR_RATE}."
    near_abloom = Beat(1, ["abloom"], binding=False)
    for title, job, targets, notes in [
        ("bulk add", update, [Beat(4, ["rbloom"]), near_abloom], [size]),
        ("`in`", contains, [Beat(2, ["rbloom"]), near_abloom], ["Half are there; with the loop."]),
        ("`add`", add, [], []),
        ("bulk test", contains_many, [], ["The peers have no bulk test, and loop over `in`."]),
    ]:
        seconds = timing.medians(
            min(bench.rounds, 7), {name: partial(job, name) for name in makers}
        )
        times = {name: each / count for name, each in seconds.items()}
        yield Figure(f"Bloom filter, {title}", "s", times, targets, notes)


def rejection(bench: Bench) -> Iterator[Figure]:
    count, loads = 100_000, []
    cache, settings = bench.cache(), Bloom(lambda: range(count), count, ERROR_RATE)
    blocking, awaited = (cache.namespace(name, bloom=settings) for name in ("blocking", "awaited"))

    def product(id: int) -> bool | None:
        loads.append(id)
        return id < count or None

    async def aproduct(id: int) -> bool | None:
        return product(id)

    theirs = peers.cashews(bench).bloom(capacity=count, false_positives=100 * ERROR_RATE)(aproduct)
    bench.run(timing.awaiting(theirs.set, range(100)))
    if not (blocking.bloom.wait_ready(_PATIENCE) and awaited.bloom.wait_ready(_PATIENCE)):
        raise Invalid("tiered's filter did not get ready")
    # The few that any filter lets through would time a load.
    absent = [key for key in range(count, count + 10_000) if not _passes(key, blocking, awaited)]

    def sample(driver: timing.Driver, read: timing.Read, keys: Sequence[int]) -> float:
        loads.clear()
        seconds = driver(read, keys)
        if loads:
            raise Invalid(f"{len(loads)} of {len(keys)} absent keys reached the origin")
        return seconds / len(keys)

    samplers = {
        "tiered": partial(sample, timing.blocking, blocking.cached(product), absent),
        "tiered, async": partial(sample, bench.tasks(), awaited.cached(aproduct), absent),
        "cashews": partial(sample, bench.tasks(), theirs, absent[:200]),
    }
    times = timing.medians(bench.rounds, samplers)
    note = "cashews keeps its filter in Redis, and is async."
    yield Figure(
        "Bloom rejection through a decorator", "s", times, [Beat(100, ["cashews"])], [note]
    )


def _passes(key: int, *namespaces: Any) -> bool:
    return any(namespace.lookup(key).source != "bloom" for namespace in namespaces)


class _Node:
    def __init__(self, url: str, prefix: str, count: int) -> None:
        self.cache = Cache(url, prefix=prefix)
        bloom = Bloom(lambda: range(count), count, ERROR_RATE)
        self.products = self.cache.namespace("products", bloom=bloom)

    def get_ready(self) -> tuple[float, int, Any]:
        """The seconds that it took, the growth of the process's memory, and `info()`."""
        import psutil

        self.cache.catch_up()
        usage = psutil.Process().memory_info
        memory, start = usage().rss, perf_counter()
        if not self.products.bloom.wait_ready(_PATIENCE):
            raise Invalid(f"no filter after {_PATIENCE} s: {self.products.bloom.info()}")
        return perf_counter() - start, usage().rss - memory, self.products.bloom.info()


def scale(bench: Bench) -> Iterator[Table]:
    rows = []
    for count in (10**6, 10**7, 10**8)[: 2 if bench.quick else 3]:
        node = partial(Remote, _Node, bench.server.url, bench.name(), count)
        with node() as builder:
            build_time, build_memory, built = builder.call("get_ready")
            with node() as newcomer:
                load_time, load_memory, loaded = newcomer.call("get_ready")
        if (built.builds, loaded.builds, loaded.keys) != (1, 0, count):
            raise Invalid(f"one node was to build and one to load: {built}, {loaded}")
        rows.append(
            {
                "keys": f"{count:,}",
                "filter": show(built.nbytes / 2**20, "MiB"),
                "build and upload": show(build_time, "s"),
                "builder's memory": show(build_memory / 2**20, "MiB"),
                "new node ready": show(load_time, "s"),
                "its memory": show(load_memory / 2**20, "MiB"),
            }
        )
    note = f"`keys()` is a `range`; error rate {ERROR_RATE}. Memory is the growth of the RSS."
    yield Table("Bloom guard, by number of keys", rows, [note])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bloom", description=__doc__)
    parser.add_argument("--scale", action="store_true", help="also 1, 10 and 100 million keys")
    parser.add_argument("--quick", action="store_true", help="fewer keys and rounds")
    options = parser.parse_args()
    sections = [filters, rejection, *([scale] if options.scale else [])]
    with ExitStack() as resources:
        bench = Bench(resources, options.quick)
        for result in itertools.chain.from_iterable(section(bench) for section in sections):
            print(report.render(result, markdown=False), flush=True)


if __name__ == "__main__":
    main()
