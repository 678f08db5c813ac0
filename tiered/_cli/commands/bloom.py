"""`tiered bloom`: the state of a namespace's filter, and a rebuild of it."""

import argparse
from typing import Any

from tiered._base.errors import TieredError
from tiered._base.text import counted
from tiered._cli import hints
from tiered._cli.commands.invalidate import deliver
from tiered._cli.on_call import Subparsers, add_command
from tiered._cli.output import Output, span
from tiered._config.settings import NamespaceSettings
from tiered._engine.fleet.operator import Operator
from tiered._engine.guard.replica import CLEARS
from tiered._engine.guard.snapshots import Snapshots
from tiered._engine.space import Space
from tiered._shared.events import Kind, group_of


def register(subparsers: Subparsers) -> None:
    summary = "show a namespace's Bloom filter, or have it rebuilt"
    details = "Exits with 1 if the namespace has none."
    parser = add_command(subparsers, "bloom", run, summary, details)
    parser.add_argument("namespace", metavar="NAMESPACE")
    parser.add_argument(
        "--rebuild",
        action="store_true",
        help="drop the filter and the cached absents; one node then builds it for all",
    )


def run(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    namespace = options.namespace
    live = operator.nodes()
    profiles = operator.profiles(live)
    # A node whose settings Redis has lost may have a filter.
    nodes = [
        node
        for node in live
        if namespace in node.stats
        and (
            node.profile not in profiles
            or profiles[node.profile].namespaces.get(namespace, {}).get("bloom", True)
        )
    ]
    snapshot = _snapshot(operator, namespace)
    if not (nodes or snapshot):
        hints.look_around(operator, output, namespace)
        raise TieredError(f"namespace {namespace!r} has no Bloom filter, on a node or in Redis")
    if options.rebuild:
        line = f"The nodes have dropped the filter of {namespace}, and one is to rebuild it."
        target = (Kind.CLEAR_ABSENT, namespace, "")
        return deliver(operator, output, [target], {"namespace": namespace}, [line])

    ready = sum(namespace in node.guarded for node in nodes)
    rejections = sum(node.stats[namespace].get("bloom_rejections", 0) for node in nodes)
    lines = [
        f"Ready on {ready:,} of {counted(len(nodes), 'node')}, "
        f"which have turned away {counted(int(rejections), 'read')}."
    ]
    if snapshot:
        lines += [
            f"Built {span(snapshot['age'])} ago from {counted(snapshot['keys'], 'key')}, "
            f"with room for {snapshot['capacity']:,} in {snapshot['bytes']:,} bytes.",
            f"About {snapshot['estimated_error_rate'] * 100:.2g}% of the absent keys get through.",
        ]
        if snapshot["outdated"]:
            lines.append("That build is outdated, and no node uses it.")
        if snapshot["keys"] > snapshot["capacity"]:
            output.note("the filter holds more keys than its capacity: raise that")
    else:
        lines.append("Redis holds no snapshot of it.")
    document = {"nodes": len(nodes), "ready": ready, "rejections": rejections, "snapshot": snapshot}
    output.result({"namespace": namespace, **document}, lines)
    return 0


def _snapshot(operator: Operator, namespace: str) -> dict[str, Any] | None:
    snapshots = Snapshots(Space(operator.node, namespace, NamespaceSettings()), 0)
    manifest = operator.run(lambda call: snapshots.manifest(call.runtime))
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
