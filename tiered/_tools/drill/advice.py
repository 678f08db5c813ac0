"""Says which settings to change after a failed drill, the likeliest cure first."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tiered._tools.drill.plan import Plan, Thresholds
from tiered._tools.drill.report.model import Side
from tiered._tools.drill.tuning import Tuning, local_bytes_for

if TYPE_CHECKING:  # It needs a Unix, and a live drill does not.
    from tiered._tools.drill.conductor import Scenario

_REPORT = "Please report it, with the output of --json."
_FRESHER = "Lower stale_ttl, or raise outage_refresh_rate. Both put more load on the database."
# The settings that, if they are given, may make tiered load more than plain Redis, or wait longer.
_MORE_LOADS = {
    "refresh_ahead": "Raise refresh_ahead (now {}): it reloads entries early.",
    "jitter": "Lower jitter (now {}): it ends entries early.",
    "outage_refresh_rate": "Lower outage_refresh_rate (now {}): it reloads entries in an outage.",
}
_MORE_WAITS = {
    "outage_max_loads": 'Try outage_max_loads = "auto" (now {}): it holds back loads in an outage.',
    "max_loads": "Raise max_loads (now {}): callers with no stale value wait for it.",
    "load_rate": "Raise load_rate (now {}): callers with no stale value wait for it.",
    "error_ttl": "Lower error_ttl (now {} s): it repeats each error that long.",
}


class Advisor:
    """For a throwaway fleet. `outage`: the fault kept Redis from some node, or made it forget."""

    def __init__(
        self, scenario: "Scenario", plan: Plan, tuning: Tuning, limits: Thresholds, *, outage: bool
    ) -> None:
        self._scenario, self._plan, self._tuning, self._outage = scenario, plan, tuning, outage
        self._cache, self._own = tuning.effective()
        self._limit = min(limits.max_origin_load or math.inf, plan.origin_capacity)

    def advise(self, failed: Collection[str], side: Side) -> list[str]:
        return list(dict.fromkeys(self._advise(set(failed), side)))

    def _advise(self, failed: set[str], side: Side) -> Iterator[str]:
        if "promises" in failed:
            yield f"No setting should break a promise: this is a fault in tiered. {_REPORT}"
        elif "machine" in failed:
            yield (
                "The figures describe this machine, not the cache. Run the drill when it is "
                "quieter, or lower --nodes, or --rate and --origin-capacity together."
            )
        elif failed & {"fault", "stored"}:
            yield "The drill proved nothing. Give it a longer --duration or a higher --rate."
        elif failed and not self._own.enabled:
            yield "Set enabled = true: every read goes to the database."
        if "machine" in failed or not self._own.enabled:
            return
        if failed & {"plain_loads", "plain_errors", "plain_latency"}:
            given = self._tuning.settings
            causes = _MORE_LOADS if "plain_loads" in failed else _MORE_WAITS
            found = [text.format(given[name]) for name, text in causes.items() if given.get(name)]
            yield from found or [f"No setting explains why plain Redis did better. {_REPORT}"]
        if failed & {"origin_load", "errors"}:
            yield from list(self._for_the_origin(side, "origin_load" in failed)) or [
                "Rows that were just written have no stale value, so their loads must reach the "
                "database. Give it more capacity, or allow some errors with --max-errors."
            ]
        if "p99" in failed:
            yield from self._for_latency()
        if failed & {"stale", "stale_age"}:
            yield _FRESHER
            if not self._outage:
                yield "Lower coherence_window, so that a missed invalidation is noticed sooner."
        if failed == {"recovery"}:
            yield "Nodes were slow to find Redis: lower redis_timeout or raise --max-recovery."

    def _for_the_origin(self, side: Side, overloaded: bool) -> Iterator[str]:
        own, plan, safe = self._own, self._plan, self._plan.safe_rate(self._limit)
        if side.phases[0].loads_per_second > self._limit:
            yield (
                "The database is over its limit even before the fault. Raise ttl, or check that "
                "--rate, --writes and --origin-capacity describe your service."
            )
        if self._scenario.surge == "absent-keys" and not self._tuning.switched_on("bloom"):
            yield "Give the namespace a Bloom filter of its keys. Try it with --set bloom=on."
            return
        yield from self._for_stale_values()
        if self._scenario.name == "origin-down" and not own.stale_on:
            yield "Set stale_on to your database driver's errors. Try it with --set stale_on=on."
        if self._outage and own.outage_refresh_rate > safe:
            yield f"Lower outage_refresh_rate to {safe}: the reloads leave the database no room."
        if self._outage and own.outage_max_loads == "auto" and overloaded:
            at_once = max(int(self._limit * plan.origin_latency / plan.nodes), 1)
            yield f'Set outage_max_loads = {at_once}: "auto" finds the limit by going past it.'
        if overloaded and (own.load_rate or math.inf) > safe:
            yield f"Set load_rate = {safe}, to stay under {self._limit:,g} loads a second."
        elif "Overloaded" in side.errors:
            yield "Callers gave up waiting. Raise queue_timeout or the limits, or give a fallback."

    def _for_stale_values(self) -> Iterator[str]:
        """Whatever keeps a node from having a stale value at hand."""
        own, plan = self._own, self._plan
        yield from _for_an_outage(self._tuning.settings, plan.duration, self._outage)
        if own.tiers == "redis" or self._scenario.routine:  # Its local tier is small on purpose.
            return
        if own.local_size < plan.keys:
            yield f"Raise local_size from {own.local_size} to {plan.keys}, to hold the keys in use."
        if own.local_bytes < plan.keys * plan.value_size * 2:
            mebibytes = math.ceil(local_bytes_for(plan) / 2**20)
            yield f'Raise local_bytes to "{mebibytes}MiB", to hold the keys in use.'

    def _for_latency(self) -> Iterator[str]:
        yield from self._for_stale_values()
        if self._outage or self._scenario.name == "redis-slow":
            yield f"Lower redis_timeout (now {self._cache.redis_timeout:g} s) to wait less."
        elif self._scenario.expiry and self._own.rebuild == "wait":
            yield 'Set rebuild = "background" or soft_timeout: callers wait for expired entries.'
        yield "A miss waits for the database and its limits: raise ttl, load_rate or --max-p99."


def advise_live(
    failed: set[str], namespaces: Mapping[str, Mapping[str, Any]], seconds: float
) -> Iterator[str]:
    if "fault" in failed:
        yield "Drill nodes that take traffic and stay up; `tiered status` lists them."
    if failed & {"origin_load", "errors", "p99"}:
        for name, settings in namespaces.items():
            yield from (f"{name}: {advice}" for advice in _for_an_outage(settings, seconds))
        yield "Raise local_size for more stale values. Lower outage_refresh_rate, or set load_rate."
    if "stale" in failed:
        yield _FRESHER
    if "recovery" in failed:
        yield "Watch the nodes for longer with --after, and see their state with `tiered status`."


def _for_an_outage(given: Mapping[str, Any], seconds: float, outage: bool = True) -> Iterator[str]:
    if given.get("tiers") == "redis":
        yield 'Set tiers = "both": with no local tier, a node has no stale value to serve.'
    elif (stale_ttl := given.get("stale_ttl")) is not None and stale_ttl < seconds:
        yield f"Raise stale_ttl (now {stale_ttl:g} s) above your longest outage."
    if outage and given.get("outage_max_loads", "auto") is None:
        yield 'Set outage_max_loads to "auto" or a number: nothing limits the loads in an outage.'
