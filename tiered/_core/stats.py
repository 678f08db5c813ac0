"""Counters, and the snapshots that users get."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, fields
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

# How a read of one key ended: its place in `Counters.reads`.
LOCAL_HIT, REDIS_HIT, STALE_SERVED, BLOOM_REJECTION, SHARED, MISS = range(6)

# Why a loader's result for a key was not stored.
NotStored = Literal[
    "uncacheable",
    "too_large",
    "unless",
    "zero_ttl",
    "stand_in",
    "unstorable_input",
    "transaction",
    "overtaken",
    "no_lease",
    "bypass",
    "disabled",
]


class Counters:
    """Written without a lock: under the GIL, `+=` on a slot or a list item is not interrupted."""

    __slots__ = (
        "audit_mismatches",
        "audit_unsteady",
        "audits",
        "invalidations",
        "load_errors",
        "load_seconds",
        "loads",
        "not_stored",
        "overloaded",
        "reads",
        "uncacheable",
        "unreadable",
    )

    def __init__(self) -> None:
        self.reads = [0] * 6
        self.loads = self.load_errors = self.overloaded = 0
        self.uncacheable = self.unreadable = self.invalidations = 0
        self.audits = self.audit_mismatches = self.audit_unsteady = 0
        self.load_seconds = 0.0
        self.not_stored: defaultdict[NotStored, int] = defaultdict(int)


class _Reasons:
    """Apart from the fields, so that `dataclasses.asdict` gives numbers only."""

    __slots__ = ("not_stored",)

    # Loaded values that were not stored, by reason. A reason that never came up is left out.
    not_stored: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Stats(_Reasons):
    """Counts since the namespace was opened in this process.

    Each key that a caller reads adds one to exactly one of the first six.

    Attributes:
        local_hits: Reads that this process's memory answered.
        redis_hits: Reads that Redis answered.
        stale_served: Reads that got a stale value.
        bloom_rejections: Reads that the Bloom filter turned away.
        shared: Reads that waited for another caller in this process, and got its result.
        misses: Reads that ended in their own load, the fallback, the default or an error.
        loads: Calls of a loader, in the background too. A batch is one call.
        load_errors: Loads that raised.
        load_seconds: The time spent in loaders.
        overloaded: Keys that got the fallback or `Overloaded`.
        uncacheable: Values that could not be cached, as when they would not come back the same.
        unreadable: Entries in Redis that were damaged, or of another type or format.
        invalidations: Keys that this node invalidated or set, and its clears.
        evictions: Values that the local tier dropped to make room.
        local_entries: The entries that the local tier holds now.
        local_bytes: The memory that they take.
        audits: Hits that were checked against the loader.
        audit_mismatches: Entries that the audit found stale.
        audit_unsteady: Checks that proved nothing, since the loader's answer kept changing.
        not_stored (Mapping[str, int]): Loaded values that were not stored, by reason. The manual's
            page on monitoring lists the reasons.
    """

    __module__ = "tiered"

    local_hits: int = 0
    redis_hits: int = 0
    stale_served: int = 0
    bloom_rejections: int = 0
    shared: int = 0
    misses: int = 0
    loads: int = 0
    load_errors: int = 0
    load_seconds: float = 0.0
    overloaded: int = 0
    uncacheable: int = 0
    unreadable: int = 0
    invalidations: int = 0
    evictions: int = 0
    local_entries: int = 0
    local_bytes: int = 0
    audits: int = 0
    audit_mismatches: int = 0
    audit_unsteady: int = 0
    not_stored: InitVar[Any] = field(default=None, kw_only=True)

    def __post_init__(self, not_stored: Mapping[str, int] | None) -> None:
        object.__setattr__(self, "not_stored", MappingProxyType(dict(not_stored or {})))

    def __reduce__(self) -> tuple[Any, ...]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return partial(type(self), **values, not_stored=dict(self.not_stored)), ()

    @property
    def hits(self) -> int:
        """The sum of the first four counts."""
        return self.reads - self.misses - self.shared

    @property
    def reads(self) -> int:
        """The sum of the first six counts."""
        cached = self.local_hits + self.redis_hits + self.stale_served + self.bloom_rejections
        return cached + self.shared + self.misses

    @property
    def hit_ratio(self) -> float:
        """`hits` divided by `reads`, or 0 before any read."""
        return self.hits / self.reads if self.reads else 0.0


# That default of the argument would hide the slot.
del Stats.not_stored  # type: ignore[misc]


@dataclass(frozen=True, slots=True)
class CacheStats(Stats):
    """The `Stats` of all a cache's namespaces, added up. Index it by name for one of them."""

    __module__ = "tiered"

    namespaces: Mapping[str, Stats] = field(default_factory=dict)

    def __getitem__(self, namespace: str) -> Stats:
        return self.namespaces[namespace]


def total(namespaces: dict[str, Stats]) -> CacheStats:
    sums = {f.name: sum(getattr(s, f.name) for s in namespaces.values()) for f in fields(Stats)}
    reasons = sum((Counter(each.not_stored) for each in namespaces.values()), Counter[str]())
    return CacheStats(**sums, not_stored=reasons, namespaces=MappingProxyType(namespaces))
