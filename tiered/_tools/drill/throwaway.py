"""A drill on a throwaway fleet, from its plan to its verdict."""

from dataclasses import asdict, replace

from tiered._base.text import counted
from tiered._tools.drill.advice import Advisor
from tiered._tools.drill.conductor import Conductor, Scenario
from tiered._tools.drill.judge.figures import Figures, excused_loads
from tiered._tools.drill.judge.machine import overload
from tiered._tools.drill.plan import Plan, Thresholds
from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import Drill, Progress
from tiered._tools.drill.tuning import Tuning
from tiered._tools.drill.verdict import against_plain, checks, machine, stored_values

_LEAST_PATIENCE = 10.0


def drill(
    scenario: Scenario, plan: Plan, tuning: Tuning, limits: Thresholds, show: Progress
) -> Drill:
    limits = replace(limits, max_origin_load=limits.max_origin_load or plan.origin_capacity)
    run = Conductor(scenario, plan, tuning, max(limits.max_recovery, _LEAST_PATIENCE), show)
    run.run()
    history, bounds, notes = run.history, tuning.bounds(plan), list(tuning.notes)
    mended = max((cut.ended for cut in history.cuts), default=run.window.ended)
    own = Figures(history, bounds, promised=True)
    plain = Figures(run.baseline, bounds, promised=False)
    tiered = own.side(plan.duration, scenario.phase, run.window, mended)
    baseline = plain.side(plan.duration, scenario.phase, run.window, mended)
    if noticed := len({each.node for each in history.samples if each.state == "outage"}):
        notes.append(f"{noticed} of {plan.nodes} nodes reported an outage.")
    found = [*checks(tiered, run.evidence, limits), stored_values(own.stored, plain.stored)]
    if bounds.shares_loads:
        expiry = plan.into_fault(scenario.expiry.moments[0]) if scenario.expiry else 0
        excused = excused_loads(history, bounds, expiry)
        found += against_plain(tiered, baseline, excused, plan.origin_latency)
    else:
        notes.append('With tiers = "local" nodes share no values, so plain Redis is no yardstick.')
    found.append(machine(list(overload(history, run.baseline, plan.duration, run.window.began))))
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
        plan=asdict(plan),
        settings=dict(tuning.settings),
        thresholds=asdict(limits),
        tiered=tiered,
        baseline=baseline,
    )
