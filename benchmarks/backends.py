"""Django's cache through tiered and through its peers. It configures Django, so it runs apart."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import django
from django.conf import settings
from django.core import signals
from django.core.cache import caches

from benchmarks.harness import report, timing
from benchmarks.harness.bench import Bench, Invalid
from benchmarks.harness.figures import Beat, Figure

BACKENDS = {
    "tiered": "tiered.contrib.django.CacheBackend",
    "django-redis": "django_redis.cache.RedisCache",
    "django-vcache": "django_vcache.backend.ValkeyCache",
    "RedisCache": "django.core.cache.backends.redis.RedisCache",
}
FASTEST = ["django-redis", "django-vcache"]
HOT = [f"product:{n}" for n in range(20)]
VALUES = {
    "small dicts": {"id": 7, "name": "green tea", "price": 12.5, "tags": ["tea", "green"]},
    "20 kB of text": "".join(f"<li>item {n}</li>" for n in range(1200)),
}


def race_calls(
    bench: Bench,
    calls: dict[str, Callable[[int], Any]],
    driver: timing.Driver = timing.blocking,
    prepare: Callable[[str, list[int]], None] | None = None,
) -> dict[str, float]:
    """Each call gets a new number. `prepare` is not timed."""
    numbers = itertools.count()

    def sample(name: str) -> float:
        seconds, done = 0.0, 0
        while seconds < bench.round_seconds:
            batch = list(itertools.islice(numbers, 20))
            if prepare:
                prepare(name, batch)
            seconds += driver(calls[name], batch)
            done += 20
        return seconds / done

    return timing.medians(bench.rounds, {name: partial(sample, name) for name in calls})


def _request(name: str, value: Any, _: int) -> None:
    signals.request_started.send(None)
    cache = caches[name]
    found = [cache.get(key) for key in HOT]
    signals.request_finished.send(None)
    if found[-1] != value:
        raise Invalid(f"{name} returned {found[-1]!r:.100}")


async def _async_request(name: str, value: Any, _: int) -> None:
    signals.request_started.send(None)  # `asend` would add the same hop to a thread to each.
    cache = caches[name]
    found = [await cache.aget(key) for key in HOT]
    signals.request_finished.send(None)
    if found[-1] != value:
        raise Invalid(f"{name} returned {found[-1]!r:.100}")


def _figures(bench: Bench) -> Iterator[Figure]:
    backends = {name: caches[name] for name in BACKENDS}
    targets = [Beat(3, FASTEST), Beat(5, FASTEST, binding=False)]
    for case, value in VALUES.items():
        for cache in backends.values():
            cache.set_many(dict.fromkeys(HOT, value))
        blocking = race_calls(bench, {name: partial(_request, name, value) for name in BACKENDS})
        yield Figure(f"A request that reads 20 hot keys of {case}", "s", blocking, targets)
        calls = {name: partial(_async_request, name, value) for name in BACKENDS}
        yield Figure(
            f"The same of {case}, async", "s", race_calls(bench, calls, bench.tasks()), targets
        )

    value = VALUES["small dicts"]
    for cache in backends.values():
        cache.set_many({"hot": value, "count": 0})
    calls = {
        "set": lambda cache, n: cache.set(f"set:{n}", value),
        "add of a new key": lambda cache, n: cache.add(f"add:{n}", 1),
        "incr": lambda cache, n: cache.incr("count"),
        "delete": lambda cache, n: cache.delete(f"delete:{n}"),
        "get outside a request": lambda cache, n: cache.get("hot"),
    }
    for case, call in calls.items():
        contenders = {name: partial(call, cache) for name, cache in backends.items()}
        prepare = partial(_store_for_deletes, backends) if case == "delete" else None
        limit = [] if case.startswith("get") else [Beat(1, ["django-redis"])]
        yield Figure(f"Django's {case}", "s", race_calls(bench, contenders, prepare=prepare), limit)


def _store_for_deletes(backends: dict[str, Any], name: str, numbers: list[int]) -> None:
    backends[name].set_many({f"delete:{number}": 1 for number in numbers})


def main() -> None:
    with ExitStack() as resources:
        bench = Bench(resources, quick=False)
        where = {"LOCATION": bench.server.url}
        configured = {n: {"BACKEND": b, "KEY_PREFIX": n, **where} for n, b in BACKENDS.items()}
        settings.configure(SECRET_KEY="for the benchmark", CACHES=configured)
        django.setup()
        resources.enter_context(caches["tiered"].tiered)
        for figure in _figures(bench):
            print(report.render(figure, False), flush=True)
