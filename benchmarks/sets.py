"""Storing a value in Redis, and what a write costs its caller and the other nodes."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks import clients
from benchmarks.clients import Client
from benchmarks.harness import timing
from benchmarks.harness.bench import Bench, Contender, Invalid, Origin, check_values
from benchmarks.harness.figures import Beat, Figure, Within
from benchmarks.harness.remote import Remote
from benchmarks.harness.timing import Driver, rates
from benchmarks.workload import LOCAL_SIZE, TTL, new_keys, row
from tiered import Cache

_NOTES = [
    "Six-field dicts under new keys, each with a ttl. The peers send one SET. tiered also logs and "
    "publishes an invalidation, and fills its full local tier.",
    clients.NOTE,
]


def sets(bench: Bench) -> Iterator[Figure]:
    prefix = bench.name()
    ours = bench.cache(prefix=prefix).namespace("n")
    ours.warm(range(-LOCAL_SIZE, 0), Origin(row).load_many)
    # It reads back from Redis, not from what the writer has kept.
    reader = bench.cache(prefix=prefix).namespace("n", tiers="redis")
    blocking = {"tiered": Client(reader.get, reader.get_many, ours.set)} | clients.blocking(bench)
    awaited = {"tiered": Client(reader.aget, reader.aget_many, ours.aset)} | clients.awaited(bench)
    slices = new_keys(256 if bench.quick else 2000)

    def sample(name: str, client: Client, driver: Driver) -> float:
        values = {key: row(key) for key in next(slices)}
        seconds = driver(lambda key: client.set(key, values[key]), list(values))
        check_values(name, Contender(client.get, driver), Origin(row), list(values))
        return seconds / len(values)

    def race(contenders: dict[str, Client], driver: Driver) -> dict[str, float]:
        samplers = {name: partial(sample, name, c, driver) for name, c in contenders.items()}
        timing.interleave(1, samplers)  # Connections and scripts.
        return timing.medians(bench.rounds, samplers)

    goal = [Beat(1, [clients.REDIS_PY])]
    yield Figure("`set`, one blocking caller", "s", race(blocking, timing.blocking), goal, _NOTES)
    yield Figure("`aset`, one task", "s", race(awaited, bench.tasks()))
    goal = [Beat(1, [clients.GLIDE])]
    yield Figure("`aset`, 64 tasks", "/s", rates(race(awaited, bench.tasks(64))), goal)


def costs(bench: Bench) -> Iterator[Figure]:
    yield _round_trips(bench)
    yield _bystander(bench)


def _round_trips(bench: Bench) -> Figure:
    ours, keys = bench.cache().namespace("n"), range(500)
    calls = {
        "add": lambda key: ours.add(key, 1),
        "incr": ours.incr,
        "touch": lambda key: ours.touch(key, TTL),
        "set": lambda key: ours.set(key, 1),
        "delete": ours.delete,
        "invalidate": ours.invalidate,
    }
    trips = {}
    for name, call in calls.items():
        before = bench.redis_stat("total_reads_processed")
        if not all(map(call, keys)):
            raise Invalid(f"`{name}` did not take effect")
        reads = bench.redis_stat("total_reads_processed") - before
        trips[f"tiered {name}"] = round(reads / len(keys), 1)
    return Figure("Round trips for a write", "trips", trips, [Within(high=1)])


class _Bystander:
    """A node that holds one key, and otherwise only listens."""

    def __init__(self, url: str, prefix: str) -> None:
        self._items = Cache(url, prefix=prefix).namespace("n")

    def begin(self) -> None:
        self._items.get_or_load("last", str)
        self._began = time.process_time()

    def cpu_seconds(self) -> float | None:
        """Until the last key's invalidation has arrived."""
        for _ in range(500):
            time.sleep(0.01)
            if self._items.get("last") is None:
                return time.process_time() - self._began
        return None


def _bystander(bench: Bench) -> Figure:
    prefix, writes = bench.name(), 1000 if bench.quick else 10_000
    ours, slices = bench.cache(prefix=prefix).namespace("n"), new_keys(writes)
    other = bench.resources.enter_context(Remote(_Bystander, bench.server.url, prefix))

    def sample() -> float:
        other.call("begin")
        timing.blocking(lambda key: ours.set(key, row(key)), next(slices))
        ours.invalidate("last")
        if (seconds := other.call("cpu_seconds")) is None:
            raise Invalid("the other node did not hear the writes")
        return seconds / writes

    note = "The writes come from one thread of another process, as fast as it can make them."
    cost = timing.medians(3, {"tiered": sample})
    return Figure("Another node's CPU for each write", "s", cost, [Within(high=10e-6)], [note])
