"""How long an invalidation takes to reach a node in another process."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.harness.bench import Bench, Invalid
from benchmarks.harness.figures import Figure, Within
from benchmarks.harness.remote import Remote
from benchmarks.harness.timing import interleave, percentile
from benchmarks.watching import watch
from benchmarks.workload import TTL, new_keys, text
from tiered import Cache

_METHOD = (
    "From the start of the call to the other process's dropping of its copy. "
    "cashews relies on Redis's client tracking, and has no log to catch up from."
)


class _Listener:
    """Holds keys locally, and notes when each is dropped."""

    read: Callable[[str], Any]

    def __init__(self) -> None:
        self.dropped: dict[str, float] = {}
        self._spinning = threading.Event()
        threading.Thread(target=self._spin, daemon=True).start()

    def hold(self, keys: Sequence[str], busy: bool) -> bool:
        _wait_for(lambda: all(key in self.dropped for key in keys))  # The sets' own invalidations.
        held = all(self.read(key) == text(key) for key in keys)
        self.dropped.clear()
        if busy:
            self._spinning.set()
        return held

    def drops(self, keys: Sequence[str]) -> list[float] | None:
        _wait_for(lambda: all(key in self.dropped for key in keys))
        self._spinning.clear()
        return None if any(map(self.read, keys)) else [self.dropped[key] for key in keys]

    def _spin(self) -> None:
        while self._spinning.wait():
            sum(number * number for number in range(10_000))


class _TieredListener(_Listener):
    def __init__(self, url: str) -> None:
        super().__init__()
        cache = Cache(url, prefix="fleet")
        self.read = cache.namespace("n").get
        watch(cache, lambda keys, now: self.dropped.update(dict.fromkeys(keys, now)))
        cache.catch_up()


class _CashewsListener(_Listener):
    def __init__(self, url: str) -> None:
        from cashews.backends.memory import Memory

        super().__init__()
        dropped = self.dropped

        class Watched(Memory):
            async def delete(self, key):
                dropped[key] = time.monotonic()
                return await super().delete(key)

        loop = asyncio.new_event_loop()
        opening = peers.open_cashews(url, local=True, local_cache=Watched(size=10_000))
        cache = loop.run_until_complete(opening)
        threading.Thread(target=loop.run_forever, daemon=True).start()
        self.read = lambda key: asyncio.run_coroutine_threadsafe(cache.get(key), loop).result()


def propagation(bench: Bench) -> Iterator[Figure]:
    ours, theirs = (
        bench.resources.enter_context(Remote(listener, bench.server.url))
        for listener in (_TieredListener, _CashewsListener)
    )
    for remote in (ours, theirs):
        remote.call("drops", [])
    namespace = bench.cache(prefix="fleet").namespace("n")
    cashews = peers.cashews(bench, local=True)
    slices = new_keys(30 if bench.quick else 70)

    async def write_ours(key):
        namespace.set(key, text(key))

    async def invalidate_ours(key):
        namespace.invalidate(key)

    def write_theirs(key):
        return cashews.set(key, text(key), expire=TTL)

    async def lags(remote, write, invalidate, busy):
        keys, starts = [f"k{key}" for key in next(slices)], []
        for key in keys:
            await write(key)
        held = remote.call("hold", keys, busy)
        for key in keys:
            # Far enough apart that none queues behind the one before.
            await asyncio.sleep(0.025 if busy else 0.002)
            starts.append(time.monotonic())
            await invalidate(key)
        drops = remote.call("drops", keys)
        if not held or drops is None:
            raise Invalid("a node did not hold a value before its invalidation, or held it after")
        return [drop - start for start, drop in zip(starts, drops, strict=True)]

    def sample(*how):
        return bench.run(lags(*how))

    for busy, state in [(False, "idle"), (True, "a thread holding its GIL")]:
        samplers = {
            "tiered": partial(sample, ours, write_ours, invalidate_ours, busy),
            "cashews": partial(sample, theirs, write_theirs, cashews.delete, busy),
        }
        rounds = interleave(bench.rounds // 5 + 1 if busy else bench.rounds, samplers)
        pooled = {name: [lag for each in all_ for lag in each] for name, all_ in rounds.items()}
        for share in (50, 99):
            yield Figure(
                f"Invalidation seen on another node, {state}, p{share}",
                "s",
                {name: percentile(samples, share) for name, samples in pooled.items()},
                [Within(high=0.002)] if share == 99 and not busy else [],
                [_METHOD] if share == 50 and not busy else [],
            )


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            raise Invalid("an invalidation never arrived")
        time.sleep(0.01)
