"""`tiered invalidate`, `clear`, `bypass`, `audit` and `bloom`: the commands that change a fleet."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from tiered._base.errors import ConfigError, TieredError
from tiered._config import units
from tiered._tools.cli.output import Output, did_you_mean
from tiered._tools.cli.parsers import Subparsers, add_fleet_command
from tiered._tools.operator import actions, filters, hints, words
from tiered._tools.operator.actions import Action
from tiered._tools.operator.operator import Operator

_DELIVERY = (
    "Exits with 1 unless Redis has acknowledged it. Nothing is sent later, so repeat it then."
)
_KEYS = (
    "Write a key as `tiered why --help` shows. It says what held each key, and offers similar keys "
    "for one that nothing held. It refuses a key that the namespace's function cannot have. "
    "An argument with two readings, such as a%2Cb, which is a string and also the text of the key "
    "a,b, is invalidated in each reading that something holds."
)
_ORDERS = (
    "A node that starts later obeys for the time that is left. Each node ends the order by its "
    "own clock, in an outage too, and a new order replaces the last. If Redis loses it, running "
    "nodes keep to it and new ones do not learn of it. Exits with 1 if a live node does not "
    "confirm."
)


def register(subparsers: Subparsers) -> None:
    add = partial(add_fleet_command, subparsers)
    summary = "invalidate keys or tags on every node"
    parser = add("invalidate", invalidate, summary, f"{_KEYS} {_DELIVERY}", namespace="?")
    parser.add_argument("keys", metavar="KEY", nargs="*", help="as `tiered keys` prints it")
    parser.add_argument(
        "--tag", nargs="+", action="extend", default=[], help="tags, in all namespaces"
    )
    parser.add_argument("--string", action="store_true", help="take keys and tags as strings")

    parser = add("clear", clear, "invalidate a whole namespace", _DELIVERY)
    parser.add_argument("--absent-only", action="store_true", help='only the cached "absent"s')

    bypassing = add(
        "bypass",
        bypass,
        "switch a namespace off on all nodes, for a time",
        "Every read then goes to the loader, within max_loads and load_rate. Invalidations still "
        f"travel. To be rid of bad values, clear it too. {_ORDERS}",
    )
    bypassing.add_argument("--force", action="store_true", help="even if it logs users out")
    auditing = add(
        "audit",
        audit,
        "check a share of a namespace's hits against its loader, for a time",
        f"`tiered status` shows what was found. It never lowers the audit setting. {_ORDERS}",
    )
    auditing.add_argument("--share", help="of the hits; default: 1%%")
    for parser in bypassing, auditing:
        group = parser.add_mutually_exclusive_group(required=True)
        group.add_argument("--for", dest="length", metavar="TIME", help="such as 10m; at most 7d")
        group.add_argument("--lift", action="store_true", help="end it now")

    summary = "show a namespace's Bloom filter, or have it rebuilt"
    add("bloom", bloom, summary, "Exits with 1 if the namespace has none.").add_argument(
        "--rebuild",
        action="store_true",
        help="drop the filter and the cached absents; one node then builds it for all",
    )


def invalidate(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    namespace, keys, tags, string = options.namespace, options.keys, options.tag, options.string
    if namespace is None and not tags:
        raise ConfigError("say what to invalidate: NAMESPACE KEY..., or --tag TAG...")
    if namespace is not None and not keys:
        hint = "--tag takes no namespace" if tags else "`tiered clear` drops them all"
        raise ConfigError(f"say which keys of {namespace!r} to invalidate; {hint}")
    plans: list[Callable[[], Action]] = []
    if keys:
        plans.append(partial(actions.invalidate_keys, operator, namespace, keys, string=string))
    if tags:
        plans.append(partial(actions.invalidate_tags, operator, tags, string=string))
    return _carry_out(operator, output, {"namespace": namespace, "keys": [], "tags": []}, *plans)


def clear(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    given = {"namespace": options.namespace, "absent_only": options.absent_only}
    return _carry_out(operator, output, given, partial(actions.clear, operator, **given))


def bypass(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    seconds = 0.0 if options.lift else actions.length(options.length, "--for", "bypass")
    action = actions.bypass(operator, options.namespace, seconds)
    if actions.LOGS_OUT in action.warnings and not options.force:
        raise ConfigError(f"{actions.LOGS_OUT}. Give --force to bypass it all the same")
    given = {"namespace": options.namespace, "seconds": seconds}
    return _carry_out(operator, output, given, lambda: action)


def audit(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    if options.lift and options.share is not None:
        raise ConfigError("--lift takes no --share")
    seconds = 0.0 if options.lift else actions.length(options.length, "--for", "audit")
    share = units.share(options.share or "1%", "--share", whole=True) if seconds else 0.0
    given = {"namespace": options.namespace, "seconds": seconds, "share": share}
    return _carry_out(operator, output, given, partial(actions.audit, operator, **given))


def bloom(options: argparse.Namespace, operator: Operator, output: Output) -> int:
    nodes, given = operator.nodes(namespace := options.namespace), {"namespace": namespace}
    if (state := filters.state(operator, namespace, nodes)) is None:
        output.note(*hints.about_namespace(operator, nodes, namespace))
        raise TieredError(f"namespace {namespace!r} has no Bloom filter, on a node or in Redis")
    if options.rebuild:
        return _carry_out(operator, output, given, partial(actions.rebuild, operator, namespace))
    if (snapshot := state["snapshot"]) and snapshot["keys"] > snapshot["capacity"]:
        output.note("the filter holds more keys than its capacity: raise that")
    output.result(given | state, words.bloom(state))
    return 0


def _carry_out(
    operator: Operator, output: Output, document: dict[str, Any], *plans: Callable[[], Action]
) -> int:
    try:
        for action in [plan() for plan in plans]:
            hints.check_prefix(operator)
            notes = [*action.warnings, *did_you_mean(action.alike)]
            if not action.perform:
                raise ConfigError("; ".join(notes))
            output.note(*notes)
            outcome = action.perform()
            output.lines(outcome.text.splitlines())
            document = {**document, **outcome.details, "result": outcome.result}
    except ConfigError:
        raise
    except TieredError as error:
        text, result, _ = actions.failure(error)
        output.result({**document, "delivered": False, "result": result, "error": str(error)})
        output.aside(text)
        return 1
    output.result({**document, "delivered": True})
    return int(document["result"] == "failed")
