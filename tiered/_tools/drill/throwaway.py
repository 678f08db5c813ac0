"""A drill on a throwaway fleet, from its plan to its verdict."""

from collections.abc import Callable

from msgspec import structs

from tiered._base.text import counted
from tiered._tools.drill.advice import Advisor
from tiered._tools.drill.conductor import Conductor
from tiered._tools.drill.judge.figures import Figures, excused_loads
from tiered._tools.drill.judge.machine import overload
from tiered._tools.drill.judge.nodes import nodes_of
from tiered._tools.drill.plan import Plan, Thresholds
from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import Drill, Progress
from tiered._tools.drill.scenarios import Scenario
from tiered._tools.drill.tuning import Tuning
from tiered._tools.drill.verdict import against_plain, checks, machine, stored_values

_LEAST_PATIENCE = 10.0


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
    own, plain = (
        Figures(run.histories[subject], tuning.bounds(plan), promised=subject == "tiered")
        for subject in ("tiered", "baseline")
    )
    tiered, baseline = (
        each.side(plan.duration, scenario.phase, run.window, run.mended) for each in (own, plain)
    )
    history, notes = run.histories["tiered"], list(tuning.notes)
    nodes = nodes_of(history).values()
    if noticed := sum(bool(node.surely_out) for node in nodes):
        notes.append(f"{noticed} of {plan.nodes} nodes reported an outage.")
    found = [*checks(tiered, run.evidence, limits), stored_values(own.stored, plain.stored)]
    if not tuning.bounds(plan).shares_loads:
        notes.append('With tiers = "local" nodes share no values, so plain Redis is no yardstick.')
    else:
        expiry = scenario.expiry.times(plan)[0] if scenario.expiry else 0
        excused = excused_loads(history, tuning.bounds(plan), expiry)
        found += against_plain(tiered, baseline, excused, plan.origin_latency)
    signs = overload(history, run.histories["baseline"], plan.duration, run.window.began)
    found.append(machine(list(signs)))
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
