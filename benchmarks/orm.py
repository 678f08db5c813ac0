"""A Django read and a `save()`. Each contender patches Django, so each has a process of its own."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import timing
from benchmarks.harness.bench import Bench, Invalid
from benchmarks.harness.figures import Beat, Figure, Table
from benchmarks.harness.remote import Remote

PEERS = ["django-cacheops", "django-cachalot"]
WRITERS = ["tiered", "tiered, a rule on another column", "tiered, outbox", "tiered, triggers"]
QUERIES = "tiered, cache_queries"
READS = {
    "row": "one instance by its primary key",
    "shelf": "a list of 20 instances",
    "count": "a count over a join",
}


def _site(name: str, url: str, prefix: str) -> object:
    from benchmarks.orm_site import Site

    return Site(name, url, prefix)


def django(bench: Bench) -> Iterator[Figure | Table]:
    sites = {
        name: bench.resources.enter_context(Remote(_site, name, bench.server.url, bench.name()))
        for name in [*WRITERS, "tiered, from Redis", QUERIES, *PEERS, "no cache"]
    }

    def race(names: list[str], method: str, *arguments: object) -> dict[str, float]:
        calls = (method, *arguments, bench.round_seconds)
        return timing.medians(bench.rounds, {n: partial(sites[n].call, *calls) for n in names})

    for name, site in sites.items():
        if not site.call("follows_a_save"):
            raise Invalid(f"{name} gave an old row after a save")
    for read, title in READS.items():
        yield Figure(
            f"Django hit: {title}",
            "s",
            race(["tiered", "tiered, from Redis", *PEERS, "no cache"], "read", read),
            [Beat(5, PEERS, binding=False)],
            ["Each follows the table with no key or tag. The database is SQLite in memory."],
        )
        yield Figure(
            f"Django query with no decorator: {title}",
            "s",
            race([QUERIES, *PEERS, "no cache"], "read", read),
            [Beat(2, PEERS)],
        )
    writers = [*WRITERS, *PEERS, "no cache"]
    yield Figure("Django save() of one instance", "s", race(writers, "save"), [])
    rows = [{"contender": name, "statements": sites[name].call("statements")} for name in writers]
    yield Table("The statements of that save()", rows)
