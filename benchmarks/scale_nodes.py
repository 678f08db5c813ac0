"""The processes that send and receive invalidations in the scale benchmarks.

Each key is new: the time of its invalidation in nanoseconds, with a count for the last digits.
"""

import asyncio
import itertools
import time
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from benchmarks.harness.bench import Invalid, Origin
from benchmarks.watching import watch
from benchmarks.workload import HOT_KEYS, text
from tiered import Cache

PREFIX = "fleet"


class Heard(NamedTuple):
    # For each node, the keys in the order of their arrival.
    keys: list[array]
    # For each event, the age of its oldest key.
    lags: list[float]
    healthy: bool


class Process:
    def usage(self) -> tuple[float, int]:
        """CPU seconds and resident bytes."""
        import psutil

        return time.process_time(), psutil.Process().memory_info().rss


class Listeners(Process):
    """Nodes that share a process and nothing else."""

    def __init__(self, url: str) -> None:
        self._url, self._caches = url, []
        self._keys: list[array] = []
        self._lags: list[float] = []

    def grow(self, count: int) -> None:
        while len(self._caches) < count:
            cache = Cache(self._url, prefix=PREFIX)
            cache.namespace("n").get_many(HOT_KEYS[:100], Origin(text).load_many)
            self._keys.append(array("q"))
            watch(cache, partial(self._note, len(self._caches)))
            self._caches.append(cache)

    def heard(self) -> Heard:
        """What arrived since the last call."""
        caught_up = [cache.catch_up() and cache.health().state == "ok" for cache in self._caches]
        heard = Heard(self._keys, self._lags, all(caught_up))
        self._keys, self._lags = [array("q") for _ in self._caches], []
        return heard

    def _note(self, node: int, keys: Sequence[str], now: float) -> None:
        self._keys[node].extend(map(int, keys))
        self._lags.append(now - int(keys[0]) / 1e9)


class Sender(Process):
    def __init__(self, url: str) -> None:
        self._namespace = Cache(url, prefix=PREFIX).namespace("n")
        self._numbers = itertools.count()

    def send(self, how: str, width: int, rate: float, seconds: float) -> tuple[int, float]:
        """Invalidate `rate` keys a second, or as near as it can. Returns the count and the time.

        `width` is the number of keys in a batch, of tasks or of threads.
        """
        start, namespace = time.monotonic(), self._namespace

        def pauses(worker: int) -> Iterator[float]:
            for due in itertools.count(start + worker / rate, width / rate):
                if max(due, now := time.monotonic()) >= start + seconds:
                    return
                yield due - now

        def thread(worker: int, size: int = 1) -> int:
            sent = 0
            for pause in pauses(worker):
                if pause > 0:
                    time.sleep(pause)
                if size == 1:
                    sent += _delivered(namespace.invalidate(self._key()))
                else:
                    keys = [self._key() for _ in range(size)]
                    sent += size * _delivered(namespace.invalidate_many(keys))
            return sent

        async def task(worker: int) -> int:
            sent = 0
            for pause in pauses(worker):
                if pause > 0:
                    await asyncio.sleep(pause)
                sent += _delivered(await namespace.ainvalidate(self._key()))
            return sent

        async def tasks() -> int:
            return sum(await asyncio.gather(*map(task, range(width))))

        if how == "tasks":
            sent = asyncio.run(tasks())
        elif how == "threads":
            with ThreadPoolExecutor(width) as pool:
                sent = sum(pool.map(thread, range(width)))
        else:
            sent = thread(0, width)
        return sent, max(time.monotonic() - start, seconds)

    def _key(self) -> int:
        return time.monotonic_ns() // 1000 * 1000 + next(self._numbers) % 1000


def _delivered(answer: bool) -> int:
    if not answer:
        raise Invalid("an invalidation was queued: the sender found Redis too slow")
    return 1
