"""`tiered tail`: invalidations as they happen. It reads the log, so it misses none unnoticed."""

import argparse
import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from tiered._base.errors import TieredError
from tiered._cli import hints, key_names
from tiered._cli.on_call import Subparsers, add_command
from tiered._cli.output import Output
from tiered._config import units
from tiered._engine.fleet import reporter
from tiered._engine.fleet.operator import Operator
from tiered._shared import events
from tiered._shared.events import Change, Kind
from tiered._shared.protocol import NOWHERE, Cursor

_POLL = 0.05
_RETRY = 0.5


def register(subparsers: Subparsers) -> None:
    details = "A `set` shows as the invalidation that it begins with. It waits out an outage."
    parser = add_command(subparsers, "tail", run, "show invalidations as they happen", details)
    parser.add_argument(
        "namespace", metavar="NAMESPACE", nargs="?", help="only its own, and those of tags"
    )
    parser.add_argument("--limit", metavar="N", help="stop after so many")
    parser.add_argument("--for", dest="length", metavar="TIME", help="stop after so long")


def run(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    limit = None if options.limit is None else units.count(options.limit, "--limit")
    length = math.inf if options.length is None else units.positive_seconds(options.length, "--for")
    hints.look_around(operator, Output(as_json=False), options.namespace)
    page = operator.page()
    output.aside(f"following the prefix {operator.settings.prefix!r}")
    followed = _follow(operator, output, page.head if page else NOWHERE, time.monotonic() + length)
    for line in islice(_lines(followed, _Names(operator), options.namespace), limit):
        words = (line["time"][11:23], line["node"], line["kind"], line["namespace"], line["name"])
        text = "  ".join(filter(None, words)) + ("  (sent again)" if line["again"] else "")
        output.result(line, [text], streaming=True)
    return 0


class _Names:
    """The nodes' names by id. A writer that is not listed goes by its id."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._names: dict[str, str] = {}
        self._read_at = -math.inf

    def of(self, node: str) -> str:
        if node not in self._names and time.monotonic() > self._read_at + reporter.INTERVAL:
            self._read_at = time.monotonic()
            try:
                self._names = {each.id: each.name for each in self._operator.nodes()}
            except TieredError:
                return node
        return self._names.get(node, node)


def _lines(
    followed: Iterator[tuple[events.Event, Change]], names: _Names, namespace: str | None
) -> Iterator[dict[str, Any]]:
    for event, change in followed:
        if change.kind is Kind.NOTICE or (namespace and change.namespace not in (namespace, "")):
            continue
        for name in change.names:
            yield {
                "time": datetime.now(UTC).astimezone().isoformat(timespec="milliseconds"),
                "position": event.position,
                "node": names.of(event.mark[:8].hex()),
                "kind": change.kind.name.lower(),
                "namespace": change.namespace or None,
                "name": key_names.shown(name) or None,
                "again": bool(change.again),
            }


def _follow(
    operator: Operator, output: Output, cursor: Cursor, until: float
) -> Iterator[tuple[events.Event, Change]]:
    down = False
    while time.monotonic() < until:
        try:
            page = operator.page(cursor)
        except TieredError as error:
            if not down:
                output.aside(f"waiting for Redis: {error}")
            down = True
            time.sleep(_RETRY)
            continue
        if down:
            output.aside("Redis is back")
        down = False
        if page and page.head.epoch != cursor.epoch:
            if cursor.epoch:
                output.aside("a new log begins: Redis lost data, was rolled back or failed over")
            cursor = Cursor(page.head.epoch, 0, b"")
        elif page and page.messages:
            read = [event for event in map(events.unpack_event, page.messages) if event]
            for event in read:
                if missed := event.position - cursor.position - 1:
                    output.aside(f"{missed:,} events left the log before they could be shown")
                changes = events.unpack_changes(event.payload)
                if changes is None:
                    output.aside("an event is of a format that this release cannot read")
                yield from ((event, change) for change in changes or ())
                cursor = Cursor(event.epoch, event.position, event.mark)
            if not read:
                cursor = page.head
        else:
            cursor = page.head if page else cursor
            time.sleep(_POLL)
    if down:
        raise TieredError("Redis did not come back")
