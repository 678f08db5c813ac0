"""The scenarios that `tiered drill` knows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from tiered._tools.drill.fleet import faults
from tiered._tools.drill.fleet.lifetimes import Expiry
from tiered._tools.drill.fleet.maintenance import Maintenance
from tiered._tools.drill.fleet.subjects import SubjectClass, TieredWithOutbox
from tiered._tools.drill.fleet.workload import Surge
from tiered._tools.drill.plan import Plan


@dataclass(frozen=True)
class Scenario:
    name: str
    story: str
    phase: str
    """What to call the time in which the fault lasts."""
    fault: type[faults.Fault]
    surge: Surge | None = None
    expiry: Expiry | None = None
    plan: Mapping[str, Any] = field(default_factory=dict)
    """Where its workload differs from the usual one. Options win over it."""
    remedy: Callable[[Plan], dict[str, Any]] = lambda plan: {}
    """The settings made for this fault. They apply only where the user gives no file."""
    routine: bool = False
    """Redis loses nothing, so its entries must last. Few of them may fit the local tier."""
    subject: SubjectClass | None = None
    """tiered's nodes, if they are not the usual ones."""


def _paced(plan: Plan) -> dict[str, Any]:
    return {"load_rate": plan.safe_rate(plan.origin_capacity)}


_ALL = [
    Scenario(
        "redis-kill",
        "Redis is killed, every entry expires, and Redis comes back empty.",
        "Redis dead",
        faults.Kill,
        expiry=Expiry((0.3,)),
    ),
    Scenario(
        "outbox",
        "Redis is killed, and the nodes learn of each other's writes from the SQL outbox.",
        "Redis dead",
        faults.KillWithOutbox,
        plan={"writes": 0.05},
        # With reloads, a node would come by the new rows without the outbox too.
        remedy=lambda plan: {"outage_refresh_rate": 0},
        subject=TieredWithOutbox,
    ),
    Scenario(
        "redis-freeze",
        "Redis keeps its connections open and answers nothing, then goes on.",
        "Redis frozen",
        faults.Freeze,
    ),
    Scenario(
        "redis-slow", "Every round trip to Redis takes far longer.", "Redis slow", faults.Slow
    ),
    Scenario(
        "partition",
        "One node is cut off from Redis while the others go on writing.",
        "node cut off",
        faults.Partition,
    ),
    Scenario(
        "subscriber-drop",
        "Subscriptions go silent, and then Redis keeps closing them.",
        "no pub/sub",
        faults.SubscriberDrop,
    ),
    Scenario("flush", "Someone runs FLUSHALL.", "flushed", faults.Flush),
    Scenario(
        "rollback",
        "Redis restarts from a snapshot that is older than recent invalidations.",
        "rolled back",
        faults.Rollback,
        plan={"writes": 0.05},
    ),
    Scenario(
        "maintenance",
        "Redis is backed up, restarts with its data, gets a replica, and fails over to it.",
        "maintenance",
        Maintenance,
        plan={"keys": 5000, "skew": 0.6, "rate": 300},
        routine=True,
    ),
    Scenario(
        "mass-expiry",
        "Thousands of entries expire in the same moment.",
        "all expired",
        faults.Expire,
        expiry=Expiry((0.25,)),
        plan={"keys": 2000, "skew": 0.6},
        remedy=_paced,
    ),
    Scenario(
        "hot-key",
        "Most requests want one key, which is slow to load and keeps expiring.",
        "hot key",
        faults.HotKey,
        surge="hot-key",
        expiry=Expiry((0.25, 0.75), keys=1),
        plan={"origin_latency": 0.5, "writes": 0.0},
    ),
    Scenario(
        "penetration",
        "A flood of requests for keys that do not exist, while real rows are inserted.",
        "flood",
        faults.Penetration,
        surge="absent-keys",
        remedy=lambda plan: {"bloom": True},
    ),
    Scenario(
        "write-race",
        "A few rows change again and again while slow loads of them are running.",
        "racing",
        faults.WriteRace,
        surge="writes",
        plan={"keys": 50, "origin_latency": 0.05},
    ),
    Scenario(
        "origin-down",
        "The database fails every query, and every entry expires.",
        "database down",
        faults.OriginDown,
        expiry=Expiry((0.3,)),
        plan={"writes": 0.0},
        remedy=lambda plan: {"stale_on": True, **_paced(plan)},
    ),
    Scenario(
        "sentinel-failover",
        "The primary is killed, and the Sentinels promote its replica.",
        "failover",
        faults.SentinelFailover,
    ),
    Scenario(
        "cluster-shard-loss",
        "One of a Cluster's three shards is killed, and comes back empty.",
        "shard dead",
        faults.ShardLoss,
    ),
    Scenario(
        "cluster-reshard",
        "Every key of a Cluster moves to another shard.",
        "resharding",
        faults.Reshard,
    ),
]

# The outbox needs SQLAlchemy, which is an extra.
SCENARIOS = {each.name: each for each in _ALL if each.name != "outbox" or find_spec("sqlalchemy")}
TOUR = ("redis-kill", "hot-key", "rollback", "maintenance")
TOUR_DURATION = 8.0
