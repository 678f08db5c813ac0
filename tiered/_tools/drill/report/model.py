"""The report, exactly as `--json` prints it. Times are seconds. None: it was not measured."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

VERSION = 1
SLICES = 56
"""The most points in a timeline."""

Verdict = Literal["passed", "failed", "too busy"]
Progress = Callable[[str, float, float], None]
"""Is told the phase, the seconds that have passed, and the whole duration."""


class Evidence(Struct):
    what: str
    seen: bool


class Phase(Struct, kw_only=True):
    name: str
    began: float
    ended: float
    reads: int
    errors: int
    loads_per_second: float
    peak_loads_per_second: float
    stale_reads: int
    """Allowed answers that were marked stale, or for which the database had a newer row."""
    outdated_reads: int | None = None
    """Those for which it had."""
    max_stale_age: float | None = None
    """How long it had had that row, at most."""
    wrong_reads: int | None = None
    p50: float | None = None
    p99: float | None = None
    max_latency: float | None = None


class Point(Struct):
    """One slice of the timeline. `at` is its middle."""

    at: float
    loads_per_second: float
    p99: float | None
    sources: dict[str, int]
    """The reads by how they ended: local, stale, redis, bloom, origin or error."""


class BrokenPromise(Struct):
    promise: int
    name: str
    count: int
    examples: list[str]


class Side(Struct, kw_only=True):
    """What one fleet went through."""

    total: Phase
    phases: list[Phase]
    recovery: float | None
    """From the end of the fault until all was well. None: the drill ended first."""
    errors: dict[str, int] = {}
    broken_promises: list[BrokenPromise] = []
    timeline: list[Point]


class Check(Struct):
    name: str
    passed: bool
    finding: str


class Drill(Struct, kw_only=True):
    scenario: str
    story: str
    passed: bool
    checks: list[Check]
    advice: list[str]
    notes: list[str]
    evidence: list[Evidence]
    setup: str
    plan: dict[str, Any]
    settings: dict[str, Any]
    thresholds: dict[str, Any]
    tiered: Side
    baseline: Side | None = None

    @property
    def sides(self) -> dict[str, Side]:
        """By the names that people see."""
        both = {"tiered": self.tiered, "plain Redis": self.baseline}
        return {name: side for name, side in both.items() if side}

    @property
    def verdict(self) -> Verdict:
        """No load on the machine excuses a broken promise. It may explain any other figure."""
        failed = {check.name for check in self.checks if not check.passed}
        if "machine" in failed and "promises" not in failed:
            return "too busy"
        return "passed" if self.passed else "failed"


class Report(Struct, kw_only=True):
    version: int = VERSION
    passed: bool
    drills: list[Drill]
