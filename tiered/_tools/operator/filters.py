"""The state of a namespace's Bloom filter."""

from collections.abc import Sequence
from typing import Any

from tiered._fleet.messages import Report
from tiered._guard.replica import CLEARS
from tiered._guard.snapshots import Snapshots
from tiered._store.floors import group_of
from tiered._tools.operator.operator import Operator


def state(operator: Operator, namespace: str, live: Sequence[Report]) -> dict[str, Any] | None:
    """None if it has no filter, on a node or in Redis."""
    settings = operator.settings_of(live, namespace)
    # A node whose settings Redis has lost may have a filter.
    nodes = [node for node in live if node.id in settings and settings[node.id].get("bloom", True)]
    snapshot = _snapshot(operator, namespace)
    if not (nodes or snapshot):
        return None
    return {
        "nodes": len(nodes),
        "ready": sum(namespace in node.guarded for node in nodes),
        "rejections": sum(node.stats[namespace].get("bloom_rejections", 0) for node in nodes),
        "snapshot": snapshot,
    }


def _snapshot(operator: Operator, namespace: str) -> dict[str, Any] | None:
    snapshots = Snapshots(operator.node, namespace)
    manifest = operator.run(lambda budget: snapshots.manifest(budget.runtime))
    page = operator.page()
    if manifest is None or page is None:
        return None
    cleared = max(page.floors.get(group_of(kind, namespace), 0) for kind in CLEARS)
    return {
        "keys": manifest.build.keys,
        "capacity": manifest.capacity,
        "bytes": manifest.nbytes,
        "estimated_error_rate": manifest.estimated_error_rate,
        "age": max(page.time - manifest.build.ended, 0.0),
        "outdated": manifest.cursor.epoch != page.head.epoch or manifest.build.began < cleared,
    }
