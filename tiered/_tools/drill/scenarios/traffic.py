"""Scenarios in which Redis is well, and the traffic or the database is the trouble."""

from bisect import bisect
from typing import Any

from tiered._base.text import counted
from tiered._tools.drill.conductor import Conductor, scenario
from tiered._tools.drill.fleet.lifetimes import Expiry
from tiered._tools.drill.fleet.workload import HOT_KEY
from tiered._tools.drill.history import ABSENT
from tiered._tools.drill.plan import Plan


def _paced(plan: Plan) -> dict[str, Any]:
    return {"load_rate": plan.safe_rate(plan.origin_capacity)}


@scenario(
    "all expired",
    "Thousands of entries expire in the same moment.",
    expiry=Expiry((0.25,)),
    plan={"keys": 2000, "skew": 0.6},
    remedy=_paced,
)
def mass_expiry(drill: Conductor) -> None:
    server = drill.begin()
    drill.finish()
    expired = int(server.info()["expired_keys"])
    drill.prove(expired, f"Redis expired {counted(expired, 'key')}")


@scenario(
    "hot key",
    "Most requests want one key, which is slow to load and keeps expiring.",
    surge="hot-key",
    expiry=Expiry((0.25, 0.75), keys=1),
    plan={"origin_latency": 0.5, "writes": 0.0},
)
def hot_key(drill: Conductor) -> None:
    mass_expiry.script(drill)
    reads = sum(r.key == HOT_KEY and drill.window.meets(r.due, r.due) for r in drill.history.reads)
    drill.prove(reads, f"one key was read {reads:,} times during the surge")


@scenario(
    "flood",
    "A flood of requests for keys that do not exist, while real rows are inserted.",
    surge="absent-keys",
    remedy=lambda plan: {"bloom": True},
)
def penetration(drill: Conductor) -> None:
    drill.begin()
    history = drill.finish()
    rows = {row.key for row in history.versions}
    absent = {read.key for read in history.reads if read.version == ABSENT} - rows
    drill.prove(absent, f"{len(absent):,} different keys that do not exist were asked for")


@scenario(
    "racing",
    "A few rows change again and again while slow loads of them are running.",
    surge="writes",
    plan={"keys": 50, "origin_latency": 0.05},
)
def write_race(drill: Conductor) -> None:
    drill.begin()
    commits = sorted((write.key, write.committed) for write in drill.finish().writes)
    races = sum(
        bisect(commits, (load.key, load.began)) < bisect(commits, (load.key, load.ended))
        for load in drill.history.loads
    )
    drill.prove(races, f"a row changed under a running load {races:,} times")


@scenario(
    "database down",
    "The database fails every query, and every entry expires.",
    expiry=Expiry((0.3,)),
    plan={"writes": 0.0},
    remedy=lambda plan: {"stale_on": True, **_paced(plan)},
)
def origin_down(drill: Conductor) -> None:
    drill.begin()
    for shop in drill.shops:
        shop.down.touch()
    drill.hold()
    for shop in drill.shops:
        shop.down.unlink()
    failed = sum(load.version is None for load in drill.finish().loads)
    drill.prove(failed, f"{failed:,} loads failed")
