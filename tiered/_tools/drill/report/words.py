"""Figures as people read them, the same in the terminal and on the page."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tiered._base.text import counted
from tiered._tools.drill.report.model import Check, Drill, Phase, Side, Verdict

UNKNOWN = "-"
STALE_AND_WRONG = (
    "A stale answer is an old value that the settings allow, as in an outage. "
    "A wrong read is an answer that breaks a promise."
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds >= 0.9995:
        return f"{seconds:,.1f}".removesuffix(".0") + " s"
    return f"{seconds * 1000:.{1 if 0 < seconds < 0.00995 else 0}f} ms"


def count(number: float | None) -> str:
    return UNKNOWN if number is None else f"{number:,.0f}"


def share(part: float, whole: float = 1) -> str:
    percent = 100 * part / whole if whole else 0
    if 0 < percent < 0.1:
        return "<0.1%"
    return f"{percent:.{1 if percent < 10 else 0}f}".removesuffix(".0") + "%"


def recovery(side: Side) -> str:
    return "not yet" if side.recovery is None else duration(side.recovery)


def setting(name: str, value: Any) -> str:
    """As in a TOML file."""
    if isinstance(value, bool):
        return f"{name} = {str(value).lower()}"
    if isinstance(value, int | float):
        return f"{name} = {value:.12g}"
    return f'{name} = "{"none" if value is None else value}"'


def settings(drill: Drill) -> str:
    return ", ".join(setting(*item) for item in drill.settings.items()) or "the defaults"


def tally(drills: list[Drill]) -> str:
    text = f"{sum(drill.passed for drill in drills)} of {len(drills)} drills passed"
    busy = sum(drill.verdict == "too busy" for drill in drills)
    return f"{text}, and the machine was too busy to judge {busy}" if busy else text


def mark(check: Check, drill: Drill) -> tuple[str, Verdict]:
    """The label of a check, and what it amounts to."""
    if drill.verdict == "too busy" and not (check.passed and check.name in ("fault", "promises")):
        return "BUSY" if check.name == "machine" else "?", "too busy"
    return ("ok", "passed") if check.passed else ("FAIL", "failed")


def evidence(drill: Drill) -> str:
    return "; ".join(each.what + ("" if each.seen else " (NOT SEEN)") for each in drill.evidence)


class Cell(NamedTuple):
    text: str
    alarming: bool = False


def _loads(rate: float, drill: Drill) -> Cell:
    limit = drill.thresholds["max_origin_load"]
    return Cell(count(rate), limit is not None and rate > limit)


def headlines(side: Side, drill: Drill) -> dict[str, Cell]:
    """The main figures by title. One that is over its limit is alarming."""
    total, limits, p99 = side.total, drill.thresholds, side.phases[1].p99
    return {
        "Errors": Cell(count(total.errors), total.errors > limits["max_errors"] * total.reads),
        "Wrong reads": COLUMNS["wrong reads"](total, drill),
        "Peak database loads a second": COLUMNS["peak"](total, drill),
        "p99 during the fault": Cell(duration(p99), (p99 or 0) > (limits["max_p99"] or math.inf)),
        "Time to recover": Cell(
            recovery(side), side.recovery is None or side.recovery > limits["max_recovery"]
        ),
    }


COLUMNS: dict[str, Callable[[Phase, Drill], Cell]] = {
    "reads": lambda phase, _: Cell(count(phase.reads)),
    "errors": lambda phase, _: Cell(count(phase.errors), phase.errors > 0),
    "p50": lambda phase, _: Cell(duration(phase.p50)),
    "p99": lambda phase, _: Cell(duration(phase.p99)),
    "db loads/s": lambda phase, drill: _loads(phase.loads_per_second, drill),
    "peak": lambda phase, drill: _loads(phase.peak_loads_per_second, drill),
    "stale": lambda phase, _: Cell(share(phase.stale_reads, phase.reads)),
    "wrong reads": lambda phase, _: Cell(count(phase.wrong_reads), bool(phase.wrong_reads)),
}


def rows(drill: Drill) -> Iterator[tuple[str, str, list[Cell]]]:
    """The table's rows: the phase (named once), the cache, and a cell for each of COLUMNS."""
    for index in range(len(drill.tiered.phases)):
        for name, side in drill.sides.items():
            phase = side.phases[index]
            cells = [cell(phase, drill) for cell in COLUMNS.values()]
            yield phase.name if name == "tiered" else "", name, cells


def aftermath(side: Side) -> str:
    """What the table leaves out."""
    total = side.total
    took = f"recovered in {recovery(side)}" if side.recovery else "recovered at once"
    parts = ["had not recovered by the end" if side.recovery is None else took]
    if total.outdated_reads:
        parts.append(
            f"{share(total.outdated_reads, total.reads)} of answers were behind the database "
            f"within the bounds, by {duration(total.max_stale_age)} at most"
        )
    parts += [f"{count(times)} x {name}" for name, times in side.errors.items()]
    parts += [f'broke "{each.name}" {counted(each.count, "time")}' for each in side.broken_promises]
    return "; ".join(parts)
