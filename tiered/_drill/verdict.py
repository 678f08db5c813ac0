"""Holds a fleet's figures against the thresholds."""

from collections.abc import Iterator, Sequence

from tiered._base.text import counted
from tiered._drill.plan import Thresholds
from tiered._drill.report import words
from tiered._drill.report.model import Check, Evidence, Side


def checks(side: Side, evidence: Sequence[Evidence], limits: Thresholds) -> Iterator[Check]:
    total = side.total
    missing = [each.what for each in evidence if not each.seen]
    if not side.phases[1].reads:
        missing.append("a read during the fault")
    finding = f"no proof of: {'; '.join(missing)}" if missing else "the fault took effect"
    yield Check("fault", not missing, finding)

    if total.wrong_reads is not None:
        broken = "; ".join(
            f'"{each.name}" was broken {counted(each.count, "time")}, first {each.examples[0]}'
            for each in side.broken_promises
        )
        kept = f"no promise was broken in {words.count(total.reads)} reads"
        yield Check("promises", not broken, broken or kept)

    yield Check(
        "errors",
        total.errors <= limits.max_errors * total.reads,
        f"{counted(total.errors, 'error')} (limit {words.share(limits.max_errors)})",
    )
    peak = total.peak_loads_per_second
    if (most := limits.max_origin_load) is not None:
        finding = f"a peak of {counted(round(peak), 'database load')} a second (limit {most:,g})"
        yield Check("origin_load", peak <= most, finding)
    took = "no recovery" if side.recovery is None else f"recovery took {words.recovery(side)}"
    yield Check(
        "recovery",
        side.recovery is not None and side.recovery <= limits.max_recovery,
        f"{took} (limit {words.duration(limits.max_recovery)})",
    )
    if (most := limits.max_p99) is not None:
        worst = max(phase.p99 or 0 for phase in side.phases)
        finding = f"the worst phase's p99 is {words.duration(worst)} (limit {words.duration(most)})"
        yield Check("p99", worst <= most, finding)
    if (most := limits.max_stale) is not None:
        stale = words.share(total.stale_reads, total.reads)
        finding = f"{stale} of answers were stale (limit {words.share(most)})"
        yield Check("stale", total.stale_reads <= most * total.reads, finding)
    if (most := limits.max_stale_age) is not None:
        age = total.max_stale_age or 0
        finding = f"answers were up to {words.duration(age)} behind (limit {words.duration(most)})"
        yield Check("stale_age", age <= most, finding)
