"""Figures and findings in the words that the commands and the console share."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from tiered._base.text import counted
from tiered._config import units
from tiered._tools.operator.key_names import written

NOT_STORED = {
    "uncacheable": "the value would not have come back the same; the node's log names the fix",
    "too_large": "the value does not fit in local_bytes",
    "unless": "unless= refused the value",
    "zero_ttl": "its ttl or absent_ttl was zero",
    "stand_in": "the loader used a stale value",
    "unstorable_input": "the loader read something whose changes cannot be followed",
    "transaction": "the loader may have seen uncommitted rows or an old snapshot",
    "overtaken": "the key, a tag or an input was invalidated during the load",
    "no_lease": "Redis was out of reach or full, or another load held the lease",
    "bypass": "the namespace was bypassed",
    "disabled": "the namespace has enabled = false",
}


RESTART = "a new log began: Redis was started, restarted or failed over, or it lost data"
_KINDS = {"tag": "invalidate", "all_tags": "invalidate", "clear_absent": "clear absents"}
_CAUSES = {
    None: "invalidate or write",
    "audit": "dropped by the audit",
    "operator": "invalidate",
    "overflow": "its queue overflowed",
    "repeat": "invalidate_again_after",
    "save": "set",
}


def number(amount: float | None) -> str:
    if amount is None:
        return "-"
    return f"{amount:.1f}" if 0 < amount < 9.95 and type(amount) is float else f"{amount:,.0f}"


def not_stored(reason: str) -> str:
    return NOT_STORED.get(reason, "a reason that this release does not know")


def span(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 10 else units.duration_text(round(seconds))


def expiry(left: float | None) -> str:
    if left is None:
        return "never"
    return f"in {span(left)}" if left > 0 else f"{span(-left)} ago"


def moment(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).astimezone().isoformat(timespec="milliseconds")


def dated(time: float | None, now: float) -> dict[str, Any]:
    return {"time": time and moment(time), "age": time and max(now - time, 0.0)}


def clock(time: str | None) -> str:
    """A `moment` with its offset from UTC, and without the date if that is today."""
    return time.removeprefix(f"{datetime.now().date()}T") if time else "(no time)"


def event(each: dict[str, Any]) -> str:
    kind, cause = each["kind"], each.get("cause")
    text = _CAUSES.get(cause, cause)
    if kind != "key":
        text = _KINDS.get(kind, kind) + (f": {text}" if cause in ("overflow", "repeat") else "")
    delay = "" if each.get("delay") is None else f", delayed by {span(each['delay'])}"
    return f"{text}{delay}{' (sent again)' if each.get('again') else ''}"


def share(figures: dict[str, Any] | None, count: str) -> str:
    return f"{figures[count] / figures['reads']:.1%}" if figures and figures["reads"] else "-"


def states(status: dict[str, Any]) -> str:
    """How many nodes are in each state."""
    found = Counter(node["state"] for node in status["nodes"] + status["gone"])
    return ", ".join(f"{count:,} {state}" for state, count in found.items())


def orders(figures: dict[str, Any]) -> str:
    """A namespace's bypass and audit."""
    parts = []
    audited = f"audited at {figures['audit_share'] * 100:g}%"
    for what, nodes, left in (
        ("bypassed", figures["bypassed_on"], figures["bypass_left"]),
        (audited, figures["audited_on"], figures["audit_left"]),
    ):
        if nodes or left:
            parts.append(
                f"{what} on {counted(nodes, 'node')}" + (f", {span(left)} left" if left else "")
            )
    return "; ".join(parts)


def value(holder: dict[str, Any], most: int | None) -> str:
    """Empty if there is none."""
    withheld = holder.get("withheld")
    text = f"(not shown: {withheld})" if withheld else holder.get("value", "")
    return f"{text[:most]}... (see --full)" if most and len(text) > most else str(text)


def an_input(each: dict[str, Any]) -> str:
    key = written(each["key"]) if each["key"] else "(any key)"
    return f"{each['namespace']} {key}" if each["namespace"] else "(any tag)"


def a_context(each: dict[str, Any]) -> str:
    whose = f" (vary_by of {each['namespace'] or 'an input'})" if each["learned"] else ""
    return f"{written(each['context'] or 'none')}{whose}"


def audit(figures: dict[str, Any]) -> str:
    found = f"{figures['audit_mismatches']:,} found stale in {counted(figures['audits'], 'audit')}."
    if unsteady := figures["audit_unsteady"]:
        found += f" In {unsteady:,}, the loader never gave the same answer twice."
    if (listed := len(figures["findings"])) < figures["audit_mismatches"]:
        found += f" The nodes remember the last {listed:,}; their logs have all."
    return found


def bloom(state: dict[str, Any]) -> list[str]:
    ready = (
        f"Ready on {state['ready']:,} of {counted(state['nodes'], 'node')}, "
        f"which have turned away {counted(state['rejections'], 'read')}."
    )
    if not (snapshot := state["snapshot"]):
        return [ready, "Redis holds no snapshot of it."]
    return [
        ready,
        f"Built {span(snapshot['age'])} ago from {counted(snapshot['keys'], 'key')}, "
        f"with room for {snapshot['capacity']:,} in {snapshot['bytes']:,} bytes.",
        f"About {snapshot['estimated_error_rate'] * 100:.2g}% of the absent keys get through.",
        *(["That build is outdated, and no node uses it."] if snapshot["outdated"] else ()),
    ]
