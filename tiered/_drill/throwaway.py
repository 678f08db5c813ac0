"""A drill on a throwaway fleet, from its plan to its verdict."""

from collections.abc import Callable

from msgspec import structs

from tiered._base.text import counted
from tiered._drill.advice import Advisor
from tiered._drill.fleet.conductor import Conductor
from tiered._drill.judge.figures import Figures
from tiered._drill.judge.nodes import nodes_of
from tiered._drill.plan import Plan, Thresholds
from tiered._drill.report import words
from tiered._drill.report.model import Drill, Progress
from tiered._drill.scenarios import Scenario
from tiered._drill.tuning import Tuning
from tiered._drill.verdict import checks

_LEAST_PATIENCE = 10.0
_STARVED = 0.05


def drill(
    scenario: Scenario,
    plan: Plan,
    tuning: Tuning,
    limits: Thresholds,
    show: Callable[[Progress], None],
) -> Drill:
    if limits.max_origin_load is None:
        limits = structs.replace(limits, max_origin_load=plan.origin_capacity)
    run = Conductor(scenario, plan, show).run(tuning, max(limits.max_recovery, _LEAST_PATIENCE))
    tiered, baseline = (
        Figures(run.histories[subject], tuning.bounds(plan), promised=subject == "tiered").side(
            plan.duration, scenario.phase, run.window, run.mended
        )
        for subject in ("tiered", "baseline")
    )
    history, notes = run.histories["tiered"], list(tuning.notes)
    nodes = nodes_of(history).values()
    if noticed := sum(bool(node.surely_out) for node in nodes):
        notes.append(f"{noticed} of {plan.nodes} nodes reported an outage.")
    stalled = max(node.stalled(history.start, history.start + plan.duration) for node in nodes)
    if stalled > _STARVED * plan.duration:
        notes.append(
            f"This machine was too busy to run a node for {words.duration(stalled)}, "
            "which inflates latencies and peaks."
        )
    found = list(checks(tiered, run.evidence, limits))
    failed = [check.name for check in found if not check.passed]
    advisor = Advisor(scenario, plan, tuning, limits, outage=bool(history.cuts or noticed))
    return Drill(
        scenario=scenario.name,
        story=scenario.story,
        passed=not failed,
        checks=found,
        advice=advisor.advise(failed, tiered),
        notes=notes,
        evidence=run.evidence,
        setup=(
            f"{counted(plan.nodes, 'node')}, {plan.rate:,g} requests/s, "
            f"{counted(plan.keys, 'key')}, {words.share(plan.writes)} writes. The database "
            f"takes {plan.origin_capacity:,g} loads/s, at {words.duration(plan.origin_latency)}."
        ),
        plan=structs.asdict(plan),
        settings=dict(tuning.settings),
        thresholds=structs.asdict(limits),
        tiered=tiered,
        baseline=baseline,
    )
