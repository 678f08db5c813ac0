"""End to end: two processes serve a Zipf workload with a few writes."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks import service_nodes as nodes
from benchmarks.harness.bench import Bench, Invalid
from benchmarks.harness.figures import Figure, Table, show
from benchmarks.harness.remote import Remote, call_all
from benchmarks.harness.timing import interleave, percentile

_LIBRARIES = {
    "tiered, threads": nodes.Tiered,
    "tiered, asyncio": nodes.TieredAsync,
    "cashews": nodes.Cashews,
    "dogpile.cache": nodes.Dogpile,
}


def service(bench: Bench) -> Iterator[Figure | Table]:
    bench.shorten()
    fleets, databases = {}, {name: nodes.Database() for name in _LIBRARIES}
    for name, node in _LIBRARIES.items():
        fleets[name], prefix = [], bench.name()
        for seed in (1, 2):
            remote = Remote(node, bench.server.url, prefix, databases[name], seed)
            fleets[name].append(bench.resources.enter_context(remote))
            remote.call("warm", seed == 1)  # The first fills Redis before the second listens.
        call_all(fleets[name], "serve", 0.2)
    seconds = 0.2 if bench.quick else 0.5
    samplers = {name: partial(call_all, fleet, "serve", seconds) for name, fleet in fleets.items()}
    rounds = interleave(bench.rounds, samplers)

    yield Figure(
        "A two-node service: requests a second",
        "/s",
        {
            name: statistics.median(sum(t.requests / t.seconds for t in pair) for pair in pairs)
            for name, pairs in rounds.items()
        },
        notes=[
            f"Zipf 1.0 over {nodes.KEYS:,} six-field dicts, all in Redis at the start; "
            f"{nodes.WRITES:.0%} writes; a load takes {show(nodes.LOAD_SECONDS, 's')}; "
            f"{nodes.WORKERS} workers a node, each sending its next request at once.",
            "cashews has its local tier and no lock. dogpile.cache has its lock and no local tier.",
        ],
    )
    rows = []
    for name, pairs in rounds.items():
        tallies = [tally for pair in pairs for tally in pair]
        times = [took for tally in tallies for took in tally.read_times]
        stuck = set().union(*call_all(fleets[name], "old_keys"))
        if stuck and name.startswith("tiered"):
            raise Invalid(f"{name} still serves old versions of {sorted(stuck)}")
        rows.append(
            {
                "": name,
                "read, p50": show(percentile(times, 50), "s"),
                "read, p99": show(percentile(times, 99), "s"),
                "reads that loaded": f"{sum(t.loads for t in tallies) / len(times):.2%}",
                "old reads": f"{sum(t.old_reads for t in tallies) / len(times):.2%}",
                "keys left old": str(len(stuck)),
            }
        )
    notes = [
        "An old read began after an invalidation had returned, on either node, and got the "
        "version before it. Keys left old still did so after the writes had stopped."
    ]
    yield Table("A two-node service: latency and freshness", rows, notes)
