"""Counters, and the snapshots that users get."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType

# How a read of one key ended: its place in `Counters.reads`.
LOCAL_HIT, REDIS_HIT, STALE_SERVED, BLOOM_REJECTION, SHARED, MISS = range(6)


class Counters:
    """Written without a lock: under the GIL, `+=` on a slot or a list item is not interrupted."""

    __slots__ = (
        "invalidations",
        "load_errors",
        "load_seconds",
        "loads",
        "overloaded",
        "reads",
        "uncacheable",
        "unreadable",
    )

    def __init__(self) -> None:
        self.reads = [0] * 6
        self.loads = self.load_errors = self.overloaded = 0
        self.uncacheable = self.unreadable = self.invalidations = 0
        self.load_seconds = 0.0


@dataclass(frozen=True, slots=True)
class Stats:
    """Counts since the namespace was opened in this process.

    Each key that a caller reads adds one to exactly one of the first six.
    """

    __module__ = "tiered"

    local_hits: int = 0
    redis_hits: int = 0
    stale_served: int = 0
    bloom_rejections: int = 0
    # Answered by the work of another caller in this process.
    shared: int = 0
    # Left to the caller's own loader, its fallback or its default, or ended by an error.
    misses: int = 0
    # Calls of a loader, in the background too. A batch is one call.
    loads: int = 0
    load_errors: int = 0
    load_seconds: float = 0.0
    # Keys that got the fallback or `Overloaded`.
    overloaded: int = 0
    # Loaded values that would not have come back the same.
    uncacheable: int = 0
    # Entries in Redis that were damaged, or of another shape or format.
    unreadable: int = 0
    # Keys that this node invalidated or set, and its clears.
    invalidations: int = 0
    evictions: int = 0
    # What the local tier holds now.
    local_entries: int = 0
    local_bytes: int = 0

    @property
    def hits(self) -> int:
        return self.reads - self.misses - self.shared

    @property
    def reads(self) -> int:
        cached = self.local_hits + self.redis_hits + self.stale_served + self.bloom_rejections
        return cached + self.shared + self.misses

    @property
    def hit_ratio(self) -> float:
        return self.hits / self.reads if self.reads else 0.0


@dataclass(frozen=True, slots=True)
class CacheStats(Stats):
    """The totals over a cache's namespaces. Index it by name for one of them."""

    __module__ = "tiered"

    namespaces: Mapping[str, Stats] = field(default_factory=dict)

    def __getitem__(self, namespace: str) -> Stats:
        return self.namespaces[namespace]


def total(namespaces: dict[str, Stats]) -> CacheStats:
    sums = {f.name: sum(getattr(s, f.name) for s in namespaces.values()) for f in fields(Stats)}
    return CacheStats(**sums, namespaces=MappingProxyType(namespaces))
