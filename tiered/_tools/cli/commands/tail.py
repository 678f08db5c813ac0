"""`tiered tail`: invalidations as they happen. It reads the log, so it misses none unnoticed."""

import argparse
import math
import time
from itertools import chain

from tiered._config import units
from tiered._store.protocol import NOWHERE
from tiered._tools.cli.output import Output, spell
from tiered._tools.cli.parsers import Subparsers, add_fleet_command
from tiered._tools.operator import hints, invalidations, tables, words
from tiered._tools.operator.operator import Operator

_DETAILS = (
    "With a namespace, it shows that namespace's events and those of tags. The past "
    "reaches as far as the log, which keeps 4 to 8 MiB. Times are Redis's. A writer is named for "
    "6 hours after it last wrote, and then goes by its id. It waits out an outage, and says if "
    "the log was lost."
)


def register(subparsers: Subparsers) -> None:
    summary = "show or search the log of invalidations"
    parser = add_fleet_command(subparsers, "tail", run, summary, _DETAILS, namespace="?")
    for name in "key", "tag", "node":
        parser.add_argument(f"--{name}", default="", help=f"only events whose {name} has this text")
    parser.add_argument("--last", metavar="N", help="begin with so many from the past")
    parser.add_argument("--since", metavar="TIME", help="begin so long ago, such as 10m")
    parser.add_argument("--no-follow", action="store_true", help="show only the past")
    parser.add_argument("--limit", metavar="N", help="stop after so many")
    parser.add_argument("--for", dest="length", metavar="TIME", help="stop after so long")


def run(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    limit = None if options.limit is None else units.count(options.limit, "--limit")
    last = None if options.last is None else units.count(options.last, "--last")
    since = math.inf if options.since is None else units.positive_seconds(options.since, "--since")
    length = math.inf if options.length is None else units.positive_seconds(options.length, "--for")
    for note in hints.about_namespace(
        operator, operator.nodes(options.namespace), options.namespace
    ):
        output.aside(note)
    page, names = operator.page(), invalidations.Names(operator)
    sought = invalidations.Search(options.namespace or "", options.key, options.tag, options.node)
    wanted, earlier = sought.matcher(names), []
    if page and (last or options.since or options.no_follow):
        for each in filter(
            wanted, invalidations.past(operator, page.head.position, page.time - since)
        ):
            earlier.append(each)
            if each.target and last and not (last := last - 1):
                break
        else:
            output.aside(invalidations.reach(operator))
    if not options.no_follow:
        output.aside(f"following the prefix {operator.settings.prefix!r}")
    until = -math.inf if options.no_follow else time.monotonic() + length
    followed = invalidations.follow(operator, page.head if page else NOWHERE, until, output.aside)
    for each in chain(reversed(earlier), filter(wanted, followed)):
        line = names.describe(each, time.time())
        if not each.target:
            output.aside(f"{words.clock(line['time'])}  {words.RESTART}")
            continue
        [row] = tables.events([line])
        text = "  ".join(spell(row[title]) for title in ("At", "By", "Event", "What"))
        output.result(line, [text], streaming=True)
        if limit and not (limit := limit - 1):
            break
    return 0
