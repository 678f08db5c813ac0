"""Holds a fleet's figures against the thresholds, and against those of plain Redis.

Beside the baseline, loads may be 1.2 times as many plus 2 in 100 reads, and errors 1.2 times plus 1
in 1,000. In each phase p50 may be twice as long plus 50 ms, and p99 twice plus 0.5 s, each plus the
origin's latency. Left out are loads in the 0.5 s after Redis is back or before a scenario's expiry,
one load a write under `invalidate_again_after`, the latency of a phase in which the baseline had
more errors, and a namespace with `tiers="local"`.
"""

from collections.abc import Iterator, Sequence

from tiered._base.text import counted
from tiered._tools.drill.judge.stored import StoredValues
from tiered._tools.drill.plan import Thresholds
from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import Check, Evidence, Side

# Clearly worse than plain Redis is over its figure times the first number, plus the second.
_LOADS, _ERRORS = (1.2, 0.02), (1.2, 0.001)
"""The second is a share of reads."""
_LATENCY = {"p50": (2, 0.05), "p99": (2, 0.5)}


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
        p99 = f"the worst phase's p99 is {words.duration(worst)}" if worst else "no read was timed"
        # A read that loads is always timed, except on a live node of 0.2.0.
        passed = worst <= most if worst else not total.loads_per_second
        yield Check("p99", passed, f"{p99} (limit {words.duration(most)})")
    if (most := limits.max_stale) is not None:
        stale = words.share(total.stale_reads, total.reads)
        finding = f"{stale} of answers were stale (limit {words.share(most)})"
        yield Check("stale", total.stale_reads <= most * total.reads, finding)
    if (most := limits.max_stale_age) is not None:
        age = total.max_stale_age or 0
        finding = f"answers were up to {words.duration(age)} behind (limit {words.duration(most)})"
        yield Check("stale_age", age <= most, finding)


def against_plain(
    tiered: Side, plain: Side, excused_loads: int = 0, load_time: float = 0
) -> Iterator[Check]:
    """`excused_loads`: so many are not held against tiered.

    Nor is one `load_time`: by a single miss, a percentile falls on a load or on a hit.
    """
    reads = tiered.total.reads
    for what, own, other, (times, share), excused in (
        ("load", _loads(tiered), _loads(plain), _LOADS, excused_loads),
        ("error", tiered.total.errors, plain.total.errors, _ERRORS, 0),
    ):
        most = int(other * times + reads * share + excused)
        finding = f"{counted(own, what)} beside plain Redis's {other:,} (limit {most:,})"
        yield Check(f"plain_{what}s", own <= most, finding)

    slower = [
        f"{name} {words.duration(own)} beside plain Redis's {words.duration(other)} ({ours.name})"
        for ours, theirs in zip(tiered.phases, plain.phases, strict=True)
        if theirs.errors <= ours.errors  # To fail is quicker than to answer.
        for name, (times, more) in _LATENCY.items()
        if (own := getattr(ours, name) or 0)
        > (other := getattr(theirs, name) or 0) * times + more + load_time
    ]
    finding = "; ".join(slower) or "no phase was clearly slower than with plain Redis"
    yield Check("plain_latency", not slower, finding)


def stored_values(tiered: StoredValues, plain: StoredValues) -> Check:
    own, other = (
        f"{counted(len(each.breaches), 'key')} wrong in {counted(each.answered, 'call')}"
        for each in (tiered, plain)
    )
    finding = f"sessions, a lock and a counter: {own}, beside plain Redis's {other}"
    return Check("stored", tiered.answered > 0 and not tiered.breaches, finding)


def machine(overload: Sequence[str]) -> Check:
    if overload:
        return Check("machine", False, f"this machine was too busy: {'; '.join(overload)}")
    return Check("machine", True, "this machine kept up")


def _loads(side: Side) -> int:
    return round(side.total.loads_per_second * (side.total.ended - side.total.began))
