"""32 threads read a warm set while Redis is dead and every entry has expired.

Run with `python -m benchmarks.outage`. All settings but the ttl have their defaults. The threads
start before the node knows of the fault, so the calls that discover it are in the figures.
"""

import argparse
import random
import sys
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tiered import Cache
from tiered._rig import RedisServer

FAULTS = ("kill", "freeze")
THREADS = 32
TTL = 0.2
ORIGIN_LATENCY = 0.005
# `outage_refresh_rate` may be spent this many seconds ahead.
BURST = 0.25


@dataclass(frozen=True)
class Run:
    reads: int
    errors: int
    loads: int
    allowed_loads: int
    # Seconds.
    p50: float
    p99: float
    longest: float


def measure(fault: str, *, seconds: float, keys: int, think: float = 0.0) -> Run:
    """Read until the outage has been known for `seconds`. A thread rests `think` between reads."""
    with RedisServer() as server, Cache(server.url) as cache:
        items = cache.namespace("items", ttl=TTL)
        while not cache.catch_up():
            time.sleep(0.05)
        items.warm(range(keys), lambda missing: {key: f"row {key}" for key in missing})
        warming_loads = items.stats().loads
        time.sleep(TTL)
        go, stop = threading.Event(), threading.Event()

        def load(key: int) -> str:
            time.sleep(ORIGIN_LATENCY)
            return f"row {key}"

        def read(seed: int) -> tuple["array[float]", int]:
            choose = random.Random(seed).randrange
            latencies, errors = array("d"), 0
            go.wait()
            while not stop.is_set():
                key = choose(keys)
                began = time.perf_counter()
                try:
                    value = items.get_or_load(key, load)
                except Exception:
                    value = None
                latencies.append(time.perf_counter() - began)
                errors += value != f"row {key}"
                if think:
                    time.sleep(think)
            return latencies, errors

        with ThreadPoolExecutor(THREADS) as pool:
            try:
                readers = [pool.submit(read, seed) for seed in range(THREADS)]
                getattr(server, fault)()
                began = time.monotonic()
                go.set()
                while cache.health().state != "outage":
                    time.sleep(0.01)
                time.sleep(seconds)
            finally:
                go.set()
                stop.set()
        elapsed = time.monotonic() - began
        server.kill()
        results = [reader.result() for reader in readers]
        latencies = sorted(each for some, _ in results for each in some)
        return Run(
            reads=len(latencies),
            errors=sum(errors for _, errors in results),
            loads=items.stats().loads - warming_loads,
            allowed_loads=int(items.settings.outage_refresh_rate * (elapsed + BURST)),
            p50=latencies[len(latencies) // 2],
            p99=latencies[len(latencies) * 99 // 100],
            longest=latencies[-1],
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="the length of each outage")
    parser.add_argument("--keys", type=int, default=5000, help="the size of the warm set")
    options = parser.parse_args(arguments or [])
    print("| Redis | Threads | Reads | Errors | p50 | p99 | Longest | Loads | Loads allowed |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for fault, state in zip(FAULTS, ("killed", "frozen"), strict=True):
        # Threads that never rest queue for the GIL, which is all that their longest read shows.
        for think, manner in ((0.0, "flat out"), (0.001, "1 ms between reads")):
            run = measure(fault, seconds=options.seconds, keys=options.keys, think=think)
            print(
                f"| {state} | {THREADS}, {manner} | {run.reads:,} | {run.errors} "
                f"| {run.p50 * 1e6:.1f} µs | {run.p99 * 1e6:.0f} µs | {run.longest * 1e3:.0f} ms "
                f"| {run.loads} | {run.allowed_loads} |"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
