"""`tiered status`: the nodes, their namespaces, and the settings on which they differ."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

from tiered._base.errors import ConfigError, TieredError
from tiered._base.text import counted
from tiered._config import units
from tiered._tools.cli.output import Output, table
from tiered._tools.cli.parsers import Subparsers, add_fleet_command
from tiered._tools.operator import actions, tables, traffic, words
from tiered._tools.operator.operator import Operator
from tiered._tools.operator.overview import Overview
from tiered._tools.operator.tables import Cell

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_DETAILS = (
    "It watches the fleet for 1.5 s to measure rates. A node reports each second while its figures "
    "change, and every 3 s otherwise. After 8 s of silence it is lost, and stays listed for up "
    "to 30 minutes. One that closed has left, and stays for up to 5. SEEN is the age of its last "
    "report, and LAG the number of events that it had not applied then. Settings that hold code "
    "are compared by name."
)


def register(subparsers: Subparsers) -> None:
    summary = "list the nodes, their traffic and the settings on which they differ"
    parser = add_fleet_command(subparsers, "status", run, summary, _DETAILS, namespace=False)
    parser.add_argument(
        "--watch", metavar="TIME", nargs="?", const="2s", help="again every 2s or TIME"
    )
    parser.add_argument("--totals", action="store_true", help="counts since each node started")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 if there is no node, one is lost, is not ok or has pending "
        "invalidations, or settings differ",
    )
    parser.add_argument("--forget-lost", action="store_true", help="mark the lost nodes as left")


def run(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    watching = options.watch is not None
    if watching and options.check:
        raise ConfigError("--watch never ends, so --check has no exit code to give")
    pause = units.positive_seconds(options.watch, "--watch") if watching else None
    if options.forget_lost and (forget := actions.forget_lost(operator).perform):
        output.note(forget().text)
    overview = Overview(operator)
    overview.update()
    if overview.live and not (options.totals or output.as_json):
        time.sleep(traffic.report_delay())
        overview.update()
    while pause:
        if not output.as_json:
            print((_CLEAR_SCREEN if sys.stdout.isatty() else "\n") + time.strftime("%X %Z"))
        if overview.failure:
            output.result({"error": overview.failure}, [overview.failure], streaming=True)
        else:
            _show(overview, output, options.totals, streaming=True)
        time.sleep(pause)
        overview.update()
    if overview.failure:
        raise TieredError(overview.failure)
    status = _show(overview, output, options.totals)
    nodes = status["nodes"] + [node for node in status["gone"] if node["state"] == "lost"]
    well = nodes and all(node["state"] == "ok" and not node["pending"] for node in nodes)
    return 1 if options.check and (not well or status["differences"]) else 0


def _show(
    overview: Overview, output: Output, totals: bool, *, streaming: bool = False
) -> dict[str, Any]:
    output.note(*overview.notes())
    output.result(status := overview.status(), _lines(status, totals), streaming=streaming)
    return status


def _lines(status: dict[str, Any], totals: bool) -> Iterator[str]:
    nodes = counted(len(status["nodes"] + status["gone"]), "node")
    yield f"{status['url']}, prefix {status['prefix']}: {nodes} ({words.states(status) or 'none'})"
    yield "Counts are since each node started." if totals else "Rates are recent. See --totals."
    yield from table(tables.nodes(status, totals, ids=True), "")
    yield from table(tables.namespaces(status, totals), "")
    reasons = (
        {
            "Namespace": Cell(name),
            "Loads": Cell(f"{count:,}"),
            "Reason": Cell(f"{reason}: {words.not_stored(reason)}"),
        }
        for name, figures in status["namespaces"].items()
        for reason, count in figures["not_stored"].items()
    )
    yield from table(reasons, "Loads that were not stored, since each node started:")
    for name, figures in status["namespaces"].items():
        if figures["audits"]:
            yield from ("", f"Audit of {name}: {words.audit(figures)}")
            yield from table(tables.findings(name, figures["findings"]))
    if differences := tables.settings(status["differences"]):
        yield from ("", "Settings that differ between nodes:")
        yield from (f"  {name}: {values}" for name, values in differences.items())
