"""`tiered why`, `inspect` and `keys`: what the tiers hold."""

import argparse
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tiered._config import units
from tiered._tools.cli.output import Output, did_you_mean, spell, table
from tiered._tools.cli.parsers import Subparsers, add_fleet_command
from tiered._tools.operator import hints, key_names, search, tables, words
from tiered._tools.operator.entries import SERVED, Examiner
from tiered._tools.operator.operator import Operator
from tiered._tools.operator.why import explain

_SHOWN_CHARACTERS = 2000
_WHY = (
    "It invalidates nothing. Each node has 2 s to compare its copy with Redis's entry; of a "
    "tiers=local value only its type and a salted 24-bit hash leave the process, unless the "
    "namespace has show_values. It shows up to 50 variants, and the last 20 events of the key, its "
    "namespace, and the tags and inputs that its entries have now."
)
_INSPECT = (
    "It is judged as a node would judge it, but for a reader's tags and ttl functions. Values of "
    "SignedPickle or your own codec are never decoded. Exits with 1 if nodes would not serve it "
    "from Redis."
)
_KEYS = (
    "It scans every primary and reads each entry, so keys come in no order, and the cost grows "
    "with the database. With --all, the states are live, absent, expired (served only as a stale "
    "value), loading, gone (invalidated, of another version, or older than a loss of data) and "
    "unreadable."
)
_KEY = (
    "as `tiered keys` prints it: 7, user:42, '(eu,7)' for a tuple, '<None>', or 7%%@de for a "
    "variant by vary_by. Put -- before a key that begins with a dash"
)


def register(subparsers: Subparsers) -> None:
    summary = "show a key in Redis and on each node, and what has invalidated it"
    for parser in (
        add_fleet_command(subparsers, "why", why, summary, _WHY),
        add_fleet_command(subparsers, "inspect", inspect, "show one entry in Redis", _INSPECT),
    ):
        parser.add_argument("key", metavar="KEY", help=_KEY)
        parser.add_argument("--string", action="store_true", help="take the key as a string")
        parser.add_argument(
            "--full",
            dest="most",
            action="store_const",
            const=None,
            default=_SHOWN_CHARACTERS,
            help="do not cut a long value short",
        )

    summary = "list a namespace's keys that have a live value in Redis"
    parser = add_fleet_command(subparsers, "keys", keys, summary, _KEYS)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--absent", action="store_true", help='list the cached "absent"s instead')
    group.add_argument("--all", action="store_true", help="list every entry, with its state")
    parser.add_argument("--limit", metavar="N", help="stop after so many")


def why(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    examiner = _examiner(operator, output, options.namespace)
    [texts] = search.readings(examiner, [options.key], options.string)
    found = explain(examiner, texts, with_values=True, as_json=output.as_json)
    output.note(*did_you_mean(found["alike"]))
    if not found["all_variants"]:
        output.note("there may be more variants than these")
    output.result(found, _why_lines(found, options.most))
    return 0


def inspect(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    namespace = options.namespace
    examiner = _examiner(operator, output, namespace)
    [texts] = search.readings(examiner, [options.key], options.string)
    findings = examiner.examine(texts)
    finding = next((each for each in findings if each.state != "missing"), findings[0])
    name = examiner.prefix.decode() + finding.text
    document = {"namespace": namespace, "redis_key": name, **finding.details()}
    document |= finding.value(output.as_json)
    output.result(document, _entry_lines(name, document, options.most))
    return 0 if finding.state in SERVED else 1


def keys(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    limit = None if options.limit is None else units.count(options.limit, "--limit")
    wanted = "absent" if options.absent else "live"
    found = search.walk(_examiner(operator, output, options.namespace))
    chosen = (each for each in found if options.all or each.state == wanted)
    listed = []
    for finding in islice(chosen, limit):
        if output.as_json:
            listed.append(finding.summary())
        key = key_names.shown(finding.text)
        output.lines([f"{finding.state:<10} {key}" if options.all else key])
    complete = next(chosen, None) is None
    if not complete:
        output.note(f"there are more than these {limit:,}")
    output.result({"namespace": options.namespace, "keys": listed, "complete": complete})
    return 0


def _examiner(operator: Operator, output: Output, namespace: str) -> Examiner:
    nodes = operator.nodes(namespace)
    output.note(*hints.about_entries(operator, nodes, namespace))
    return Examiner(operator, namespace, nodes)


def _entry_lines(name: str, entry: dict[str, Any], most: int | None) -> Iterator[str]:
    rows = {
        "key": name,
        **{title.lower(): spell(cell) for title, cell in tables.entry(entry).items()},
        "tags": " ".join(entry.get("tags", ())),
        "inputs": ", ".join(map(words.an_input, entry.get("inputs", ()))),
        "codec": entry.get("codec"),
        "value": words.value(entry, most),
    }
    yield from (f"{title:<8} {text}" for title, text in rows.items() if text)


def _why_lines(found: dict[str, Any], most: int | None) -> Iterator[str]:
    yield from found["verdict"]
    for entry in (found, *found["variants"]):
        yield from ("", "In Redis:" if entry is found else "A variant in Redis:")
        lines = _entry_lines(f"{found['namespace']} {entry['key']}", entry["redis"], most)
        yield from (f"  {line}" for line in lines)
        if entry["contexts"]:
            yield f"  context  {', '.join(map(words.a_context, entry['contexts']))}"
        yield from table(tables.copies(entry, held_only=entry is not found), "On the nodes:")
        for copy in entry["copies"]:
            if value := words.value(copy, most):
                yield f"  {copy['node']} holds {value}"
    yield from table(tables.events(found["history"]), "In the log, newest first:")
    yield from ("", found["reach"])
