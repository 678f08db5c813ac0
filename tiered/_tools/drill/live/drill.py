"""A live drill, from the choice of its nodes to its verdict."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from tiered._base.errors import ConfigError, TieredError
from tiered._base.text import counted, some
from tiered._config.settings import NamespaceSettings
from tiered._config.spelling import nearest
from tiered._fleet import messages
from tiered._fleet.messages import Report
from tiered._tools.drill.advice import advise_live
from tiered._tools.drill.live import figures
from tiered._tools.drill.plan import LivePlan, Thresholds
from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import Drill, Evidence, Progress
from tiered._tools.drill.verdict import checks
from tiered._tools.operator import hints
from tiered._tools.operator.operator import Operator

_POLL = 0.4
"""Seconds. A node's report stays in Redis for a second at least."""
_OUTAGE_SETTINGS = ("tiers", "stale_ttl", "outage_max_loads", "outage_refresh_rate")


def drill(
    operator: Operator, names: Sequence[str], plan: LivePlan, limits: Thresholds, show: Progress
) -> Drill:
    if not (fleet := operator.nodes()):
        raise TieredError("\n".join(hints.about_fleet(operator, fleet)))
    chosen = choose(fleet, names, plan.share)
    profiles = operator.profiles(chosen).values()
    namespaces = {name: own for profile in profiles for name, own in profile.namespaces.items()}
    order = operator.start_drill(chosen, plan.seconds, before=plan.before, after=plan.after)
    records = {node.id: figures.Record(order, node) for node in chosen}
    healed = _follow(operator, order, records, show)
    if not (cut_off := [record for record in records.values() if record.was_cut_off]):
        raise TieredError(
            "no node has reported that it was cut off: the drill was called off before it began, "
            "or the nodes have stopped. Any that still runs ends the drill by its own clock"
        )
    evidence = [Evidence(f"{len(cut_off)} of {len(chosen)} nodes were in an outage", True)]
    if silent := [r.last.name for r in records.values() if r.last.drill or not r.was_cut_off]:
        evidence.append(Evidence(f"a whole record from {some(silent, 8)}", False))
    side = figures.side(cut_off, order, healed)
    notes = [
        "Figures are the drilled nodes' own counts, over all namespaces. No read is compared with "
        "the database. p99 is that of the worst second on any node, without plain local hits."
    ]
    if len(cut_off) < len(fleet):
        whole = side.phases[1].peak_loads_per_second * len(fleet) / len(cut_off)
        notes.append(
            f"If all {len(fleet)} nodes are alike, a real outage would peak at about "
            f"{words.count(whole)} database loads a second."
        )
    if healed < plan.before + plan.seconds - 1:
        notes.append(f"The drill was ended early, after {words.duration(healed - plan.before)}.")
    found = list(checks(side, evidence, limits))
    failed = {check.name for check in found if not check.passed}
    names, defaults = [node.name for node in chosen], NamespaceSettings()
    return Drill(
        scenario="live",
        story=f"Running nodes act for {words.duration(plan.seconds)} as if Redis were unreachable.",
        passed=not failed,
        checks=found,
        advice=list(advise_live(failed, namespaces, plan.seconds)),
        notes=notes,
        evidence=evidence,
        setup=f"{len(chosen)} of {counted(len(fleet), 'live node')}: {some(names, 8)}.",
        plan=asdict(plan) | {"names": names},
        settings={
            f"{name}.{setting}": own.get(setting)
            for name, own in sorted(namespaces.items())
            for setting in _OUTAGE_SETTINGS
            if own.get(setting) != getattr(defaults, setting)
        },
        thresholds=asdict(limits),
        tiered=side,
    )


def choose(nodes: Sequence[Report], names: Sequence[str] = (), share: float = 1.0) -> list[Report]:
    """The nodes with these ids or names, or else a share of those that allow drills."""
    for name in names:
        if not (named := [node for node in nodes if name in (node.id, node.name)]):
            match = nearest(name, [text for node in nodes for text in (node.id, node.name)])
            hint = f"did you mean {match!r}?" if match else "`tiered status` lists them"
            raise ConfigError(f"no live node is called {name!r}; {hint}")
        if not all(node.allow_drills for node in named):
            raise ConfigError(f"node {name!r} does not have allow_drills = true")
    if names:
        return [node for node in nodes if node.id in names or node.name in names]
    if not (willing := [node for node in nodes if node.allow_drills]):
        raise TieredError(f"none of the {len(nodes)} live nodes has allow_drills = true")
    return random.sample(willing, max(round(share * len(willing)), 1))


def _follow(
    operator: Operator, order: messages.Drill, records: dict[str, figures.Record], show: Progress
) -> float:
    """Adds each new report to its node's record. Returns the second at which the cut ended.

    Ctrl-C ends the cut, and the nodes are still watched as they recover. A second one stops that.
    """
    start, healed, interrupted = time.monotonic(), order.before + order.seconds, False
    while (elapsed := time.monotonic() - start) < healed + order.after:
        try:
            phase = "after" if elapsed >= healed else "cut off"
            show("before" if elapsed < order.before else phase, elapsed, healed + order.after)
            time.sleep(_POLL)
            with suppress(TieredError):  # The counts only grow, so a missed report loses none.
                for report in operator.reports():
                    if report.id in records:
                        records[report.id].add(report)
                if (standing := operator.orders().drill) and standing.called_off:
                    healed = min(healed, elapsed)  # Perhaps from another shell.
        except KeyboardInterrupt:
            operator.end_drill(order)
            if interrupted or elapsed < order.before:
                raise
            healed, interrupted = min(healed, time.monotonic() - start), True
    return healed
