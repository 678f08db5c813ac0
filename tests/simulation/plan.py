"""The settings and the kinds of fault that a seed picks.

Each seed leaves most kinds out, since a few at a time reach states that all at once would hide.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field

from tiered._core import history
from tiered._core.coherence import backlog
from tiered._core.reading import judge
from tiered._core.writing import sender
from tiered._store import protocol

FAULTS = (
    *("lossy", "twice", "slow", "partition", "refuse", "deaf", "pause", "kill", "close", "join"),
    *("freeze", "full", "flush", "evict", "evict_log", "restart", "failover", "dead_shard"),
    *("hold_writes", "shard_rollback"),
)
# Limits that real traffic takes long to reach.
SHRUNK = (
    (protocol, "LOG_SPAN_BYTES", 400),
    (protocol, "PAGE_EVENTS", 2),
    (protocol, "MAX_TAG_FLOORS", 1),
    (backlog, "MAX_TARGETS", 3),
    (history, "GENERATION", 3),
    (sender, "TARGETS_AN_EVENT", 2),
    (judge, "FIRST_HIT_SCORE", 8),
)
# The namespace whose values have no loader, and what each of its keys may be used as.
STORED = "s"
ROLES = ("session", "lock", "counter", "mixed")

VARIANT = ContextVar("variant", default=0)


@dataclass(frozen=True)
class Variant:
    """A `vary_by` that prints the same in every process."""

    def __call__(self):
        return VARIANT.get()


class OriginError(Exception):
    pass


@dataclass
class Plan:
    nodes: int
    keys: int
    window: float
    timeout: float
    recovery: float
    duration: float
    bursts: int
    sharded: bool
    # The ACL denies INFO, so only the log can show a rollback.
    blind: bool
    faults: list
    shrunk: dict
    spaces: dict
    tagged: list
    filtered: list
    # Of each key in the namespace `STORED`.
    roles: list = field(default_factory=list)
    stored_settings: dict = field(default_factory=dict)
    # Whether they are used as a framework's backend does.
    backend: bool = False
    # A proxy hides the shards, so the nodes read the entries of recent events again.
    hidden: bool = False

    @property
    def tags_stored(self):
        """Whether all values of `STORED` have one tag. A forgotten floor would end them."""
        return bool(self.tagged) and not self.backend and "MAX_TAG_FLOORS" not in self.shrunk

    def may_read_a_context(self, space):
        """Its loads may read variants. A caller in another context then has to load for itself."""
        varying = {name for name, settings in self.spaces.items() if "vary_by" in settings}
        return bool(varying) and space not in varying


def draw(chance):
    def pick(*choices):
        return choices[int(chance.random() * len(choices))]

    window = pick(0.4, 1.0, 1.0, 2.0)
    faults = chance.sample(FAULTS, pick(0, 1, 2, 2, 3, 3, 4, 6))
    sharded = bool({"dead_shard", "shard_rollback"} & {*faults}) or chance.random() < 0.1
    if "shard_rollback" in faults and "restart" in faults:
        faults.remove("restart")
    if sharded and "failover" in faults:
        faults.remove("failover")
    spaces = {name: _space(chance, window) for name in pick("a", "a", "ab", "ab", "abc")}
    return Plan(
        nodes=pick(2, 2, 3),
        keys=pick(2, 3, 5),
        window=window,
        timeout=pick(0.2, 0.5, 0.5),
        recovery=pick(0.0, window, 2 * window, 30.0),
        duration=window * pick(1.5, 2, 4),
        bursts=pick(2, 2, 3, 5),
        sharded=sharded,
        blind=not sharded and chance.random() < 0.3,
        faults=faults,
        shrunk={name: small for _, name, small in SHRUNK if chance.random() < 0.15},
        spaces=spaces,
        tagged=[name for name in spaces if chance.random() < 0.5],
        filtered=[name for name in spaces if chance.random() < 0.25],
        roles=chance.choices(ROLES, k=pick(0, 0, 0, 1, 2, 2)),
        stored_settings={"tiers": pick("both", "both", "redis")},
        backend=chance.random() < 0.35,
        hidden=sharded and "shard_rollback" not in faults and chance.random() < 0.5,
    )


def _space(chance, window):
    rare = {
        "tiers": chance.choice(("local", "redis")),
        "ttl": chance.choice((window / 2, 2 * window)),
        "absent_ttl": chance.choice((0, window)),
        "local_size": 2,
        "local_ttl": window / 2,
        "stale_ttl": chance.choice((0, window, None)),
        "rebuild": "background",
        "refresh_ahead": 0.5,
        "stale_on": OriginError,
        "invalidate_again_after": 0.3,
        "max_load_time": 0.6,
        "max_loads": chance.choice((1, 2)),
        "load_rate": 8,
        "outage_max_loads": 1,
        "outage_refresh_rate": chance.choice((0, 2)),
        "queue_timeout": 0.3,
        "follow_reads": False,
        "vary_by": Variant(),
        "soft_timeout": 0.05,
        "error_ttl": window / 2,
    }
    settings = {name: value for name, value in rare.items() if chance.random() < 0.17}
    if settings.keys() & {"rebuild", "refresh_ahead", "stale_on", "soft_timeout"}:
        settings["ttl"] = rare["ttl"]
        if settings.get("stale_ttl") == 0:
            del settings["stale_ttl"]
    elif chance.random() < 0.1:
        settings["ttl"] = None
    return settings
