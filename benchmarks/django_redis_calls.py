"""The calls that django-redis adds to Django's cache, among few keys and many. It runs apart."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

import django
from django.conf import settings
from django.core.cache import caches

from benchmarks.backends import BACKENDS, VALUES, race_calls
from benchmarks.harness import report, timing
from benchmarks.harness.bench import Bench, Invalid
from benchmarks.harness.figures import table_of

SIZES = 1000, 100_000
VALUE = VALUES["small dicts"]
# Each has a database of its own, since a scan walks all of it.
DATABASES = {"tiered": 1, "django-redis": 2, "tiered's Namespace": 3}


def _locked(cache: Any, number: int) -> None:
    with cache.lock("lock", timeout=60):
        pass


CALLS: dict[str, Callable[[Any, int], Any]] = {
    "ttl": lambda cache, n: cache.ttl(f"item:{n % 1000}"),
    "expire": lambda cache, n: cache.expire(f"item:{n % 1000}", 3600),
    "expire and persist": lambda cache, n: (cache.expire("own", 60), cache.persist("own")),
    "set with nx": lambda cache, n: cache.set("own", VALUE, nx=True),
    "set with xx": lambda cache, n: cache.set("own", VALUE, xx=True),
    "incr by a float": lambda cache, n: cache.incr("spend", 0.5),
    "lock and release": _locked,
    "get_or_set, a hit": lambda cache, n: cache.get_or_set("own", dict),
    "get_or_set, a miss, and delete": lambda cache, n: (
        cache.get_or_set("made", VALUE.copy),
        cache.delete("made"),
    ),
    "delete_many of 10": lambda cache, n: cache.delete_many([f"gone:{i}" for i in range(10)]),
}


def _fill(cache: Any, numbers: range) -> None:
    for start in range(0, len(numbers), 5000):
        cache.set_many({f"item:{number}": VALUE for number in numbers[start : start + 5000]})


def _scan(cache: Any, call: Callable[[Any], int], found: range, deletes: bool) -> float:
    began = perf_counter()
    count = call(cache)
    seconds = perf_counter() - began
    if count != len(found):
        raise Invalid(f"{count} keys were found, and not {len(found)}")
    if deletes:
        _fill(cache, found)
    return seconds


def _times(bench: Bench, contenders: dict[str, Any], size: int) -> dict[str, dict[str, float]]:
    """By case, then by contender."""
    every, hundredth = range(size), range(77, size, 100)
    scans = {
        "keys, all": (lambda cache: len(cache.keys("item:*")), every, False),
        "keys, 1%": (lambda cache: len(cache.keys("item:*77")), hundredth, False),
        "keys, one prefix": (lambda cache: len(cache.keys(f"item:{size - 1}*")), range(1), False),
        "iter_keys, all": (lambda cache: len(set(cache.iter_keys("item:*"))), every, False),
        "delete_pattern, 1%": (lambda cache: cache.delete_pattern("item:*77"), hundredth, True),
        "delete_pattern, all": (lambda cache: cache.delete_pattern("item:*"), every, True),
    }
    for cache in contenders.values():
        _fill(cache, every)
    rounds, times = max(min(100_000 // size, 7), 1), {}
    for case, scan in scans.items():
        samplers = {name: partial(_scan, cache, *scan) for name, cache in contenders.items()}
        times[case] = timing.medians(rounds, samplers)
    backends = {name: contenders[name] for name in contenders.keys() & BACKENDS.keys()}
    for cache in backends.values():
        cache.set_many({"own": VALUE, "spend": 0.5})
    for case, call in CALLS.items():
        who = contenders if case == "ttl" else backends
        times[case] = race_calls(bench, {name: partial(call, cache) for name, cache in who.items()})
    return times


def main() -> None:
    with ExitStack() as resources:
        bench = Bench(resources, quick=False)
        bench.shorten()
        urls = {name: f"redis://{bench.server.address}/{db}" for name, db in DATABASES.items()}
        blocks = {
            name: {"BACKEND": BACKENDS[name], "LOCATION": urls[name], "TIMEOUT": 3600}
            for name in ("tiered", "django-redis")
        }
        settings.configure(SECRET_KEY="for the benchmark", CACHES=blocks)
        django.setup()
        resources.enter_context(caches["tiered"].tiered)
        contenders = {name: caches[name] for name in blocks}
        own = bench.cache(urls["tiered's Namespace"]).namespace("items", ttl="1h")
        contenders["tiered's Namespace"] = own
        for size in SIZES:
            times = _times(bench, contenders, size)
            columns: dict[str, dict[str, float]] = {name: {} for name in contenders}
            for case, name in itertools.product(times, contenders):
                if name in times[case]:
                    columns[name][case] = times[case][name]
            notes = ["django-redis's keys is one KEYS command, which blocks Redis until it ends."]
            table = table_of(f"Among {size:,} keys", "call", columns, notes)
            print(report.render(table, False), flush=True)
