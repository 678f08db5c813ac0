"""`tiered bypass`: switch a namespace off on all nodes, for a time."""

import argparse
import time

from tiered._base.text import counted, some
from tiered._cli import hints
from tiered._cli.on_call import Subparsers, add_command
from tiered._cli.output import Output
from tiered._config import units
from tiered._engine.fleet import reporter
from tiered._engine.fleet.operator import Operator

# By then a node has either confirmed or dropped off the list.
_PATIENCE = reporter.LIFETIME + reporter.INTERVAL
_POLL = 0.05


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "bypass",
        run,
        "switch a namespace off on all nodes, for a time",
        "Every read then goes to the loader, within max_loads and load_rate. Invalidations still "
        "travel. Exits with 1 if a live node does not confirm.",
    )
    parser.add_argument("namespace", metavar="NAMESPACE")
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--for", dest="length", metavar="TIME", help="such as 10m; at most 7d")
    group.add_argument("--lift", action="store_true", help="end a bypass now")


def run(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    namespace, lifting = options.namespace, options.lift
    seconds = 0.0 if lifting else units.positive_seconds(options.length, "--for")
    hints.look_before_writing(operator, output, namespace)
    operator.bypass(namespace, seconds)
    began = time.monotonic()
    confirmed: dict[str, str] = {}
    while True:
        nodes = [node for node in operator.nodes() if namespace in node.stats]
        confirmed |= {n.id: n.name for n in nodes if (namespace in n.bypassed) != lifting}
        waiting = [node.name for node in nodes if node.id not in confirmed]
        waited = time.monotonic() - began
        if not waiting or waited > min(seconds or _PATIENCE, _PATIENCE):
            break
        time.sleep(max(_POLL, waited / 4))
    what = "no longer bypassed" if lifting else f"bypassed for {units.duration_text(seconds)}"
    if waiting:
        output.note(f"no confirmation from {some(waiting)}")
    output.result(
        {
            "namespace": namespace,
            "seconds": seconds,
            "confirmed": list(confirmed.values()),
            "unconfirmed": waiting,
        },
        [f"{namespace} is {what}: {counted(len(confirmed), 'node')} confirmed."],
    )
    return 1 if waiting else 0
