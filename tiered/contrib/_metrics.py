"""The metrics of the Prometheus and OpenTelemetry extras.

They are read from the counters that a cache keeps anyway, so a hit does nothing more for them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tiered._integration import Node


class Metric(NamedTuple):
    name: str
    description: str
    # As OpenTelemetry writes them: "s", "By", or in braces what is counted.
    unit: str
    labels: tuple[str, ...] = ("namespace",)
    # True for a gauge, and False for a counter.
    level: bool = False


READS = Metric("reads", "Keys read, by what answered", "{key}", ("namespace", "result"))
_RESULTS = {
    "local_hits": "local_hit",
    "redis_hits": "redis_hit",
    "stale_served": "stale",
    "bloom_rejections": "bloom_rejection",
    "shared": "shared",
    "misses": "miss",
}
_BY_FIELD = {
    "loads": Metric("loads", "Calls of a loader", "{load}"),
    "load_errors": Metric("load_errors", "Calls of a loader that raised", "{load}"),
    "load_seconds": Metric("load_time", "Time spent in loaders", "s"),
    "overloaded": Metric("overloaded", "Keys that got the fallback or Overloaded", "{key}"),
    "uncacheable": Metric("uncacheable", "Loaded values that could not be cached", "{value}"),
    "unreadable": Metric("unreadable", "Entries in Redis that could not be read", "{entry}"),
    "invalidations": Metric(
        "invalidations", "Keys invalidated or set, and clears", "{invalidation}"
    ),
    "evictions": Metric("evictions", "Entries pushed out of the local tier", "{entry}"),
    "audits": Metric("audits", "Hits checked against the loader", "{audit}"),
    "audit_mismatches": Metric("audit_mismatches", "Entries that an audit found stale", "{entry}"),
    "audit_unsteady": Metric(
        "audit_unsteady", "Audits whose loader never repeated its answer", "{audit}"
    ),
    "local_entries": Metric("local_entries", "Entries in the local tier", "{entry}", level=True),
    "local_bytes": Metric("local_memory", "Memory of the local tier", "By", level=True),
}
NOT_STORED = Metric(
    "not_stored", "Loaded values not stored, by reason", "{value}", ("namespace", "reason")
)
BYPASSED = Metric("bypassed", "Nodes on which the namespace is bypassed", "{node}", level=True)
NODES = Metric("nodes", "Nodes in each state", "{node}", ("state",), level=True)
PENDING = Metric(
    "pending_invalidations", "Invalidations not yet delivered", "{invalidation}", (), level=True
)
METRICS = (READS, *_BY_FIELD.values(), NOT_STORED, BYPASSED, NODES, PENDING)


def measure(node: Node) -> Iterator[tuple[Metric, tuple[str, ...], float]]:
    """Each series: its metric, the values of its labels, and its value. Starts no thread."""
    for metric, labels, value in _measure(node):
        idle = node.closed or not node.started
        yield metric, labels, 0 if metric.level and idle else value


def _measure(node: Node) -> Iterator[tuple[Metric, tuple[str, ...], float]]:
    for name, stats, is_bypassed in node.stats():
        for field, result in _RESULTS.items():
            yield READS, (name, result), getattr(stats, field)
        for field, metric in _BY_FIELD.items():
            yield metric, (name,), getattr(stats, field)
        for reason, count in stats.not_stored.items():
            yield NOT_STORED, (name, reason), count
        yield BYPASSED, (name,), int(is_bypassed)
    current, pending = node.health()
    for state in ("ok", "outage", "recovering"):
        yield NODES, (state,), int(state == current)
    yield PENDING, (), pending
