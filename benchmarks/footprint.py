"""What a cache costs while nobody reads from it."""

import asyncio
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import peers
from benchmarks.harness.bench import Bench, Origin
from benchmarks.harness.figures import Figure
from benchmarks.harness.remote import Remote, call_all
from benchmarks.harness.timing import medians
from benchmarks.workload import LOCAL_SIZE, row
from tiered import Cache

_IMPORTS = {
    "tiered": "from tiered import Cache",
    "tiered, with a first read": (
        "from tiered import Cache; Cache(sys.argv[1]).namespace('n').get(1)"
    ),
    "redis-py": "import redis",
    "cashews": "import cashews",
    "dogpile.cache with redis-py": "import dogpile.cache.backends.redis, redis",
    "aiocache": "import aiocache",
}


def import_time(bench: Bench) -> Iterator[Figure]:
    def sample(statement: str) -> float:
        timed = f"start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        command = [sys.executable, "-c", f"import sys, time; {timed}", bench.server.url]
        return float(subprocess.check_output(command))

    bench.shorten()
    samplers = {name: partial(sample, statement) for name, statement in _IMPORTS.items()}
    yield Figure("Import, in a new interpreter", "s", medians(bench.rounds, samplers))


class _IdleNode:
    def __init__(self, library: str, url: str) -> None:
        if library == "tiered":
            self.namespace = Cache(url).namespace("n")
            self.namespace.warm(range(LOCAL_SIZE), Origin(row).load_many)
        else:
            loop = asyncio.new_event_loop()
            self.cache = loop.run_until_complete(peers.open_cashews(url, local=True))
            threading.Thread(target=loop.run_forever, daemon=True).start()

    def cpu_percent(self, seconds: float) -> float:
        before = time.process_time()
        time.sleep(seconds)
        return 100 * (time.process_time() - before) / seconds


def idle(bench: Bench) -> Iterator[Figure]:
    names = ["tiered", "cashews"]
    nodes = [bench.resources.enter_context(Remote(_IdleNode, n, bench.server.url)) for n in names]
    call_all(nodes, "cpu_percent", 0.5)
    yield Figure(
        "An idle node's CPU",
        "% of a core",
        dict(zip(names, call_all(nodes, "cpu_percent", 1 if bench.quick else 6), strict=True)),
        notes=[f"tiered holds {LOCAL_SIZE:,} entries and sends heartbeats; cashews only listens."],
    )
