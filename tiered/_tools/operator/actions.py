"""What an operator can do to a fleet. Each action says beforehand what it will reach, and
afterwards what came of it. The commands and the console share them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tiered._base.errors import ConfigError, TieredError
from tiered._base.text import counted, some
from tiered._config import units
from tiered._core.context import plain
from tiered._fleet import reporter
from tiered._fleet.messages import LONGEST_ORDER, Report
from tiered._store.events import Kind, Target
from tiered._tools.operator import hints, key_names, search, values
from tiered._tools.operator.entries import Examiner
from tiered._tools.operator.holders import Holders
from tiered._tools.operator.operator import Operator, Unconfirmed, polls

# By then a node has either confirmed an order or counts as lost.
_PATIENCE = reporter.LIFETIME + reporter.INTERVAL
_LASTING = {"bypass": "enabled = false", "audit": "the namespace's audit"}
LOGS_OUT = "this is a framework's cache: users whose sessions are only in it are logged out"


class Outcome(NamedTuple):
    text: str
    # "done", "nothing" if it found nothing to act on, "failed", or "unknown".
    result: str = "done"
    details: Mapping[str, Any] = {}


class Action(NamedTuple):
    title: str
    effect: list[str]
    # None if the action would do more than its title says. The warnings tell why.
    perform: Callable[[], Outcome] | None
    warnings: Sequence[str] = ()
    # Keys that the operator may have meant.
    alike: Sequence[str] = ()


def invalidate_keys(
    operator: Operator, namespace: str, arguments: Sequence[str], *, string: bool = False
) -> Action:
    """A variant stands for its key. An ambiguous argument names each key that something holds."""
    examiner = Examiner(operator, namespace, nodes := operator.nodes(namespace))
    keys = [list(map(plain, texts)) for texts in search.readings(examiner, arguments, string)]
    holders = Holders(examiner, keys)
    mismatched = {text for answer in holders.answers.values() for text in answer.mismatched}
    places: dict[str, str] = {}
    for readings in keys:
        held = {t: at for t in readings if t not in mismatched and (at := _places(holders, t))}
        places |= held or {readings[0]: ""}
    name = {text: key_names.written(text) for text in places}
    dropped, unheld = [t for t in places if places[t]], [t for t in places if not places[t]]
    title = f"Invalidate {some(list(name.values()), 10)} in {namespace}"
    alike = list(dict.fromkeys(key_names.shown(e) for t in unheld for e in holders.alike(t)))
    if refused := [name[text] for text in places if text in mismatched]:
        warning = (
            f"the key {some(refused)} does not fit the arguments of the function that {namespace} "
            "caches, so it names no call. To drop every entry, clear the namespace"
        )
        return Action(title, [], None, [warning], alike)

    warnings = _warnings(operator, nodes, namespace)
    if old := [node.name for node in holders.nodes if not node.kept]:
        warnings.append(
            f"release 0.2.0 runs on {some(old)}. If the namespace caches a function there, and the "
            "key does not fit its arguments, the whole namespace is cleared"
        )
    effect = [f"{name[text]} is held {places[text]}." for text in dropped]
    told = [
        f"Invalidated {name[text]} in {namespace}: it was held {places[text]}." for text in dropped
    ]
    if unheld:
        nothing = "Nothing" if holders.complete else "Nothing that could be searched in time"
        listed = some([name[text] for text in unheld], 10)
        effect.append(f"{nothing} holds {listed}. Values made from it would still be dropped.")
        told.append(f"{nothing} held {listed} in {namespace}. The invalidation was sent anyway.")
    else:
        effect.append("It is dropped everywhere, with its variants and the values made from it.")
    shown = key_names.shown
    details = {"keys": list(map(shown, places)), "held": list(map(shown, dropped))}
    outcome = Outcome("\n".join(told), "done" if dropped else "nothing", details)
    targets: list[Target] = [(Kind.KEY, namespace, text) for text in places]
    return Action(title, effect, _sender(operator, targets, outcome), warnings, alike)


def invalidate_tags(
    operator: Operator, arguments: Sequence[str], *, string: bool = False
) -> Action:
    tags = key_names.tags(arguments, string=string)
    listed = some(list(map(key_names.written, tags)), 10)
    effect = "Every entry with the tag is dropped, in all namespaces. There may be none."
    text = f"Invalidated the tag {listed}. Redis does not count the entries that have a tag."
    outcome = Outcome(text, details={"tags": list(map(key_names.shown, tags))})
    send = _sender(operator, [(Kind.TAG, "", tag) for tag in tags], outcome)
    warnings = _warnings(operator, operator.nodes(), None)
    return Action(f"Invalidate the tag {listed}", [effect], send, warnings)


def clear(operator: Operator, namespace: str, *, absent_only: bool = False) -> Action:
    nodes = operator.nodes(namespace)
    warnings = _warnings(operator, nodes, namespace, ends_sessions=not absent_only)
    if absent_only:
        kind, what = Kind.CLEAR_ABSENT, f"the absents of {namespace}"
        effect = "Keys cached as not existing are loaded again, and a Bloom filter is rebuilt."
    else:
        kind, what = Kind.CLEAR, namespace
        effect = (
            "All its entries are dropped at once. The database gets a load for each key in use."
        )
    outcome = Outcome(f"Cleared {what}.")
    if not any(namespace in node.stats for node in nodes):
        stored, complete = search.names(Examiner(operator, namespace, nodes), lambda t: t[:1])
        if complete and not stored:
            outcome = Outcome(f"Nothing held {what}. The clear was sent anyway.", "nothing")
    send = _sender(operator, [(kind, namespace, "")], outcome)
    return Action(f"Clear {what}", [effect], send, warnings)


def rebuild(operator: Operator, namespace: str) -> Action:
    effect = "Until one node has scanned the keys, none is turned away. Cached absents go too."
    outcome = Outcome(f"The nodes have dropped the filter of {namespace}. One will rebuild it.")
    send = _sender(operator, [(Kind.CLEAR_ABSENT, namespace, "")], outcome)
    return Action(f"Rebuild the Bloom filter of {namespace}", [effect], send)


def bypass(operator: Operator, namespace: str, seconds: float) -> Action:
    """Zero seconds end it."""
    warnings = _warnings(operator, operator.nodes(namespace), namespace, ends_sessions=seconds > 0)
    title, effect = f"End the bypass of {namespace}", "Reads use the cache again."
    state = "no longer bypassed"
    if seconds:
        terms = f"for {units.duration_text(seconds)}"
        title, state = f"Bypass {namespace} {terms}", f"bypassed {terms}"
        effect = "Every read misses, so the database gets the namespace's whole traffic."

    def obeys(node: Report) -> bool:
        return (namespace in node.bypassed) == (seconds > 0)

    def perform() -> Outcome:
        operator.bypass(namespace, seconds)
        return _confirm(operator, namespace, seconds, state, obeys)

    return Action(title, [effect], perform, warnings)


def audit(operator: Operator, namespace: str, seconds: float, share: float) -> Action:
    """Zero seconds, with a share of zero, end it."""
    nodes = operator.nodes(namespace)
    own = {id: each.get("audit", 0) for id, each in operator.settings_of(nodes, namespace).items()}
    title, effect = f"End the audit of {namespace}", "Nodes go back to their own audit setting."
    state = "no longer audited by order"
    if seconds:
        terms = f"at {share * 100:g}% for {units.duration_text(seconds)}"
        title, state = f"Audit {namespace} {terms}", f"audited {terms}"
        effect = "That share of the hits also runs the loader. A stale entry is dropped."

    def obeys(node: Report) -> bool:
        return node.auditing.get(namespace, 0) == max(own.get(node.id, 0), share)

    def perform() -> Outcome:
        operator.audit(namespace, seconds, share)
        return _confirm(operator, namespace, seconds, state, obeys)

    return Action(title, [effect], perform, _warnings(operator, nodes, namespace))


def forget_lost(operator: Operator) -> Action:
    lost = operator.lost()
    listed = counted(len(lost), "lost node")

    def perform() -> Outcome:
        for node in lost:
            operator.forget(node)
        return Outcome(f"Forgot {listed}.", "done" if lost else "nothing")

    effect = "They count as having left. One that is only cut off comes back with its next report."
    return Action(f"Forget {listed}", [some([node.name for node in lost], 10), effect], perform)


def failure(error: TieredError) -> Outcome:
    if isinstance(error, Unconfirmed):
        return Outcome(f"not confirmed, so it may or may not have been done: {error}", "unknown")
    return Outcome(f"not delivered, and it will not be sent later: {error}", "failed")


def length(given: str, name: str, order: str) -> float:
    seconds = units.positive_seconds(given, name)
    if seconds > LONGEST_ORDER:
        longest = units.duration_text(LONGEST_ORDER)
        raise ConfigError(f"{name} may be {longest} at most: for longer, set {_LASTING[order]}")
    return seconds


def _places(holders: Holders, text: str) -> str:
    """Where a key is held, in words. Empty if it is not."""
    stored, copies = holders.stored(text), holders.copies(text)
    forms = "" if stored == [text] else f" as {some(list(map(key_names.written, stored)))}"
    places = [stored and f"in Redis{forms}", copies and f"on {some(copies)}"]
    return " and ".join(place for place in places if place)


def _warnings(
    operator: Operator,
    nodes: Sequence[Report],
    namespace: str | None,
    *,
    ends_sessions: bool = False,
) -> list[str]:
    warnings = hints.about_namespace(operator, nodes, namespace)
    settings = operator.settings_of(nodes, namespace or "").values() if ends_sessions else ()
    if any(map(values.is_backend, settings)):
        warnings.append(LOGS_OUT)
    if lost := [node.name for node in operator.lost(namespace)]:
        warnings.append(f"lost nodes will not hear of it until they are back: {some(lost)}")
    return warnings


def _sender(operator: Operator, targets: list[Target], outcome: Outcome) -> Callable[[], Outcome]:
    def send() -> Outcome:
        operator.invalidate(targets)
        return outcome

    return send


def _confirm(
    operator: Operator,
    namespace: str,
    seconds: float,
    state: str,
    obeys: Callable[[Report], bool],
) -> Outcome:
    """Waits for the nodes to obey an order."""
    confirmed: dict[str, str] = {}
    for _ in polls(min(seconds or _PATIENCE, _PATIENCE)):
        nodes = [node for node in operator.nodes() if namespace in node.stats]
        confirmed |= {node.id: node.name for node in nodes if obeys(node)}
        if not (unconfirmed := [node.name for node in nodes if node.id not in confirmed]):
            break
    text = f"{namespace} is {state}: {counted(len(confirmed), 'node')} confirmed."
    if unconfirmed:
        text += f" There is no confirmation from {some(unconfirmed)}."
    result = "failed" if unconfirmed else "done" if confirmed else "nothing"
    return Outcome(
        text, result, {"confirmed": list(confirmed.values()), "unconfirmed": unconfirmed}
    )
