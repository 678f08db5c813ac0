"""`tiered inspect` and `tiered keys`: what Redis holds. Local tiers are out of their sight."""

import argparse
import math
from itertools import islice
from typing import Any

from tiered._cli import hints, key_names
from tiered._cli.on_call import Subparsers, add_command
from tiered._cli.output import Output, span
from tiered._config import units
from tiered._engine.fleet import entries
from tiered._engine.fleet.entries import Finding
from tiered._engine.fleet.operator import Operator
from tiered._shared import record

_SHOWN_CHARACTERS = 2000
_MEANINGS = {
    "live": "nodes serve it",
    "absent": "nodes serve that the key does not exist",
    "expired": "it can only stand in",
    "loading": "a node holds the lease",
    "unreadable": "it is damaged or of another format, and counts as a miss",
    "missing": "Redis does not hold it",
}


def register(subparsers: Subparsers) -> None:
    details = "Exits with 1 if nodes would not serve it from Redis."
    parser = add_command(subparsers, "inspect", inspect, "show one entry in Redis", details)
    parser.add_argument("namespace", metavar="NAMESPACE")
    parser.add_argument("key", metavar="KEY", help="as `tiered keys` prints it")
    parser.add_argument("--string", action="store_true", help="take the key as a string")
    parser.add_argument("--full", action="store_true", help="do not cut a long value short")

    summary = "list a namespace's keys that have a live value in Redis"
    parser = add_command(subparsers, "keys", keys, summary, "Uses SCAN, so they come in no order.")
    parser.add_argument("namespace", metavar="NAMESPACE")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--absent", action="store_true", help='list the cached "absent"s instead')
    group.add_argument("--all", action="store_true", help="list every entry, with its state")
    parser.add_argument("--limit", metavar="N", help="stop after so many")


def inspect(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    namespace = options.namespace
    texts = key_names.readings(options.key, string=options.string)
    _look_around(operator, output, namespace)
    findings = entries.examine(operator, namespace, texts)
    finding = next((each for each in findings if each.state != "missing"), findings[0])
    name = operator.node.entry_prefix(namespace).decode() + finding.text
    document = {"namespace": namespace, "redis_key": name, **_summary(finding)}
    rows = {"key": name, "state": f"{finding.state}: {finding.cause or _MEANINGS[finding.state]}"}
    entry = finding.record
    if entry and entry.kind != record.LEASE:
        age, left = max(finding.now - entry.born, 0.0), finding.expires_in
        tags = list(map(key_names.shown, entry.tags))
        document |= {"age": age, "tags": tags, "reloading": finding.now < entry.leased_until}
        rows["age"] = span(age) + (", being reloaded" if document["reloading"] else "")
        if left is None:
            rows["expires"] = "never"
        else:
            rows["expires"] = f"in {span(left)}" if left > 0 else f"{span(-left)} ago"
        rows |= {"tags": " ".join(tags), "size": f"{finding.size:,} bytes"}
    if entry and entry.kind == record.VALUE:
        from tiered._values.preview import preview

        codec, readable, value = preview(entry.payload)
        document["codec"] = rows["codec"] = codec
        if not readable:
            rows["value"] = "not shown: only the program's own codec can read it"
        elif output.as_json:
            document["value"] = _as_json(value)
        else:
            text = _text(value)
            cut = len(text) > _SHOWN_CHARACTERS and not options.full
            rows["value"] = f"{text[:_SHOWN_CHARACTERS]}... (see --full)" if cut else text
    output.result(document, [f"{title:<8} {text}" for title, text in rows.items() if text])
    return 0 if finding.state in ("live", "absent") else 1


def keys(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    limit = None if options.limit is None else units.count(options.limit, "--limit")
    _look_around(operator, output, options.namespace)
    wanted = "absent" if options.absent else "live"
    found = entries.walk(operator, options.namespace)
    chosen = (each for each in found if options.all or each.state == wanted)
    listed = []
    for finding in islice(chosen, limit):
        if output.as_json:
            listed.append(_summary(finding))
        key = key_names.shown(finding.text)
        output.lines([f"{finding.state:<10} {key}" if options.all else key])
    complete = next(chosen, None) is None
    if not complete:
        output.note(f"there are more than these {limit:,}")
    output.result({"namespace": options.namespace, "keys": listed, "complete": complete})
    return 0


def _look_around(operator: Operator, output: Output, namespace: str) -> None:
    nodes = hints.look_around(operator, output, namespace)
    settings = [each.namespaces.get(namespace, {}) for each in operator.profiles(nodes).values()]
    if any(each.get("tiers") == "local" for each in settings):
        output.note(f'{namespace!r} has tiers = "local": those values never reach Redis')
    if any(namespace in node.bypassed for node in nodes):
        output.note(f"{namespace!r} is bypassed: nodes do not read it now")


def _summary(finding: Finding) -> dict[str, Any]:
    return {
        "key": key_names.shown(finding.text),
        "state": finding.state,
        "cause": finding.cause,
        "expires_in": finding.expires_in,
        "bytes": finding.size,
    }


def _text(value: object) -> str:
    try:
        return repr(value)
    except ValueError:
        return "<holds an integer too long to print>"


def _as_json(value: Any) -> Any:
    """What JSON lacks becomes the text of its repr."""
    kind = type(value)
    if kind in (list, tuple):
        return list(map(_as_json, value))
    if kind is dict and all(type(key) is str for key in value):
        return {key: _as_json(each) for key, each in value.items()}
    plain = (
        value is None
        or kind in (str, bool)
        or (kind is int and value.bit_length() <= 64)
        or (kind is float and math.isfinite(value))
    )
    return value if plain else _text(value)
