"""A section's surroundings, and races that prove which tier answered."""

import asyncio
import gc
import inspect
import itertools
import statistics
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, TypeVar

from benchmarks.harness import timing
from benchmarks.harness.timing import Driver, Read
from tiered import Cache
from tiered._rig import RedisServer

T = TypeVar("T")
Tier = Literal["local", "redis", "origin"]
# Heartbeats look up a few keys of their own.
_BACKGROUND_LOOKUPS_A_SECOND = 400
# A full local tier takes a few first sights for second ones, and then answers for those keys.
_LEAST_SHARE_FROM_REDIS = 0.995


class Invalid(Exception):
    """A contender did not do the work that was being timed, so there is no figure."""


class Origin:
    """The database behind the caches. It counts its loads."""

    def __init__(self, value_of: Callable[[Any], Any]) -> None:
        self.value_of = value_of
        self.loads = 0

    def load(self, key: Any) -> Any:
        self.loads += 1
        return self.value_of(key)

    async def aload(self, key: Any) -> Any:
        return self.load(key)

    def load_many(self, keys: Sequence[Any]) -> dict[Any, Any]:
        return {key: self.load(key) for key in keys}


@dataclass
class Contender:
    read: Read
    driver: Driver = timing.blocking
    # What `read` must return, if not the origin's value.
    expect: Callable[[Any], Any] | None = None


class Bench:
    """Owns a Redis and an event loop for the length of one section."""

    def __init__(self, resources: ExitStack, quick: bool) -> None:
        self.quick = quick
        self.rounds = 3 if quick else 15
        self.round_seconds = 0.01 if quick else 0.04
        self.resources = resources
        self.server = resources.enter_context(RedisServer())
        # Those whose counts show which tier answered.
        self.servers = [self.server]
        self.loop = resources.enter_context(asyncio.Runner()).get_loop()
        self._client = lru_cache(RedisServer.client)
        self._numbers = itertools.count()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Close what was opened inside, so that it does not weigh on the next figure."""
        outer = self.resources
        with ExitStack() as self.resources:
            try:
                yield
            finally:
                self.resources = outer

    def shorten(self) -> None:
        """For a table of many cases, where the shape matters more than the last digit."""
        self.rounds = min(self.rounds, 7)
        self.round_seconds = min(self.round_seconds, 0.02)

    def name(self) -> str:
        """A prefix that no other contender has."""
        return f"b{next(self._numbers)}"

    def cache(self, url: str | None = None, prefix: str | None = None) -> Cache:
        cache = Cache(url or self.server.url, prefix=prefix or self.name())
        self.resources.enter_context(cache)
        if not cache.catch_up():
            raise Invalid(f"tiered cannot reach Redis: {cache.health().cause}")
        return cache

    def run(self, awaitable: Awaitable[T]) -> T:
        return self.loop.run_until_complete(awaitable)

    def tasks(self, count: int = 1) -> Driver:
        if count == 1:
            return lambda read, keys: self.run(timing.awaiting(read, keys))
        return lambda read, keys: self.run(timing.in_tasks(count, read, keys))

    def threads(self, count: int) -> Driver:
        pool = self.resources.enter_context(ThreadPoolExecutor(count))
        return partial(timing.in_threads, pool, count)

    def redis_stat(self, name: str) -> int:
        return sum(self._client(server).info("stats")[name] for server in self.servers)

    def race(
        self,
        tier: Tier,
        origin: Origin,
        contenders: Mapping[str, Contender],
        slices: Callable[[], Iterator[Sequence[Any]]],
        *,
        batch: int = 1,
        summary: Callable[[list[float]], float] = statistics.median,
    ) -> dict[str, float]:
        """Seconds a read. Each contender goes through its own `slices()` of keys.

        A read covers `batch` entries. Every round must be answered by `tier`, going by the
        origin's and Redis's own counts, and values are checked before and after the rounds.
        """

        def sample(name: str, contender: Contender) -> float:
            loads, hits = origin.loads, self.redis_stat("keyspace_hits")
            seconds, reads = 0.0, 0
            while seconds < self.round_seconds:
                keys = next(feeds[name])
                seconds += contender.driver(contender.read, keys)
                reads += len(keys)
            loads, hits = origin.loads - loads, self.redis_stat("keyspace_hits") - hits
            if not answered_by(tier, reads * batch, loads, hits, seconds):
                raise Invalid(
                    f"{name} was to be answered by the {tier} tier, but {reads * batch} reads "
                    f"made {loads} loads and {hits} hits in Redis"
                )
            return seconds / reads

        def check_all() -> None:
            for name, contender in contenders.items():
                check_values(name, contender, origin, next(feeds[name]))

        feeds = {name: slices() for name in contenders}
        check_all()
        gc.collect()
        samplers = {name: partial(sample, name, c) for name, c in contenders.items()}
        rounds = timing.interleave(self.rounds, samplers)
        check_all()
        return {name: summary(seconds) for name, seconds in rounds.items()}

    def race_locally(
        self, origin: Origin, contenders: Mapping[str, Contender], keys: Sequence[Any]
    ) -> dict[str, float]:
        """Fill each contender by reading the keys, then race their local hits."""
        for contender in contenders.values():
            # Twice: some fill their local tier only on a read from Redis.
            contender.driver(contender.read, [*keys, *keys])
        return self.race("local", origin, contenders, lambda: itertools.repeat(keys))


def answered_by(tier: Tier, reads: int, loads: int, redis_hits: int, seconds: float) -> bool:
    if tier == "origin":
        return loads == reads
    if tier == "redis":
        return not loads and redis_hits >= _LEAST_SHARE_FROM_REDIS * reads
    return not loads and redis_hits <= _BACKGROUND_LOOKUPS_A_SECOND * (seconds + 0.1)


def check_values(name: str, contender: Contender, origin: Origin, keys: Sequence[Any]) -> None:
    """Read as the race does, with the same driver, and compare with the origin."""
    expect = contender.expect or origin.value_of

    def compare(key: Any, value: Any) -> None:
        wanted = expect(key)
        if value != wanted or type(value) is not type(wanted):
            raise Invalid(f"{name} returned {value!r:.200} for {key!r:.50}, not {wanted!r:.200}")

    async def compare_later(key: Any, pending: Awaitable[Any]) -> None:
        compare(key, await pending)

    def read(key: Any) -> Any:
        value = contender.read(key)
        return compare_later(key, value) if inspect.isawaitable(value) else compare(key, value)

    contender.driver(read, keys)
