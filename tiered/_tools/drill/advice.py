"""Says which settings to change after a failed drill, the likeliest cure first."""

import math
from collections.abc import Collection, Iterator

from tiered._tools.drill.plan import Plan, Thresholds
from tiered._tools.drill.report.model import Side
from tiered._tools.drill.scenarios import Scenario
from tiered._tools.drill.tuning import Tuning, local_bytes_for

_DISABLED = "Set enabled = true: every read goes to the database."
_USUAL_JITTER = 0.1


class Advisor:
    """`outage`: the fault kept Redis from some node, or made it forget."""

    def __init__(
        self, scenario: Scenario, plan: Plan, tuning: Tuning, limits: Thresholds, *, outage: bool
    ) -> None:
        self._scenario, self._plan, self._tuning, self._outage = scenario, plan, tuning, outage
        self._cache, self._own = tuning.effective()
        self._limit = min(limits.max_origin_load or math.inf, plan.origin_capacity)
        self._limits = limits

    def advise(self, failed: Collection[str], side: Side) -> list[str]:
        advice = []
        if "promises" in failed:
            advice.append(
                "No setting should break a promise: this is a fault in tiered. "
                "Please report it, with the output of --json."
            )
        if "machine" in failed:
            return advice or [
                "The figures describe this machine, not the cache. Run the drill when it is "
                "quieter, or lower --nodes, or --rate and --origin-capacity together."
            ]
        if "fault" in failed or ("stored" in failed and not advice):
            advice.append(
                "The drill proved nothing. Give it a longer --duration or a higher --rate."
            )
        if any(name.startswith("plain_") for name in failed):
            advice += list(self._for_parity(loads="plain_loads" in failed)) or [
                "No setting explains why tiered did worse than plain Redis. "
                "Please report it, with the output of --json."
            ]
        if "origin_load" in failed or "errors" in failed:
            advice += list(self._for_the_origin(side, overloaded="origin_load" in failed)) or [
                "Rows that were just written have no stale value, so their loads must reach the "
                "database. Give it more capacity, or allow some errors with --max-errors."
            ]
        if "p99" in failed:
            advice += self._for_latency()
        if "stale" in failed or "stale_age" in failed:
            advice += self._for_staleness()
        if "recovery" in failed and not advice:
            advice.append(
                f"Nodes were slow to find Redis again. Lower redis_timeout (now "
                f"{self._cache.redis_timeout:g} s), or allow more with --max-recovery."
            )
        return list(dict.fromkeys(advice))

    def _for_parity(self, *, loads: bool) -> Iterator[str]:
        """Whatever makes tiered load, or hold a caller back, where plain Redis does not."""
        own = self._own
        if not own.enabled:
            yield _DISABLED
        elif loads:
            if own.refresh_ahead is not None:
                yield f"Raise refresh_ahead (now {own.refresh_ahead:g}): it reloads entries early."
            if own.jitter > _USUAL_JITTER:
                yield f"Lower jitter (now {own.jitter:g}): it ends entries early."
            reloads = own.outage_refresh_rate * self._plan.nodes
            if self._outage and not self._scenario.routine and reloads > self._plan.rate / 10:
                yield (
                    f"Lower outage_refresh_rate (now {own.outage_refresh_rate:g}): at this --rate, "
                    "its reloads are a large share of the reads."
                )
        else:
            if self._outage and isinstance(own.outage_max_loads, int):
                yield (
                    f'Set outage_max_loads = "auto": {own.outage_max_loads} at a time holds back '
                    "loads that the database took from plain Redis."
                )
            for name, limit in (("max_loads", own.max_loads), ("load_rate", own.load_rate)):
                if limit is not None:
                    yield f"Raise {name} (now {limit:g}): callers with no stale value wait for it."
            if own.error_ttl:
                yield f"Lower error_ttl (now {own.error_ttl:g} s): it repeats each error that long."

    def _for_the_origin(self, side: Side, *, overloaded: bool) -> Iterator[str]:
        own, plan, safe = self._own, self._plan, self._plan.safe_rate(self._limit)
        if not own.enabled:
            yield _DISABLED
            return
        if side.phases[0].loads_per_second > self._limit:
            yield (
                "The database is over its limit even before the fault. Raise ttl, or check that "
                "--rate, --writes and --origin-capacity describe your service."
            )
        if self._scenario.surge == "absent-keys" and not self._tuning.switched_on("bloom"):
            yield (
                "Give the namespace a Bloom filter, bloom=tiered.Bloom(keys, capacity), so that "
                "keys which do not exist cost no load. Try it with --set bloom=on."
            )
            return
        yield from self._for_stand_ins()
        if self._scenario.name == "origin-down" and not own.stale_on:
            yield (
                "Set stale_on to your database driver's exceptions, so that stale values answer "
                "when a load fails. Try it with --set stale_on=on."
            )
        at_once = max(int(self._limit * plan.origin_latency / plan.nodes), 1)
        if self._outage and own.outage_max_loads is None:
            yield (
                f'Set outage_max_loads to "auto", or to {at_once} for a firm limit: nothing limits '
                "a node's loads in an outage."
            )
        if self._outage and own.outage_refresh_rate > safe:
            yield (
                f"Lower outage_refresh_rate to {safe}: {plan.nodes} nodes that each reload "
                f"{own.outage_refresh_rate:g} stale values a second leave the database no room."
            )
        if self._outage and own.outage_max_loads == "auto" and overloaded:
            yield (
                f'Set outage_max_loads = {at_once}: "auto" finds what the database can take by '
                "going past it."
            )
        if overloaded and (own.load_rate or math.inf) > safe:
            yield (
                f"Set load_rate = {safe}, so that {plan.nodes} nodes stay under {self._limit:,g} "
                "loads a second. A caller that it holds back gets a stale value, or waits."
            )
        elif "Overloaded" in side.errors:
            yield (
                "Callers with no stale value waited for the origin limits until queue_timeout "
                f"({own.queue_timeout:g} s). Raise that or the limits, or give a fallback."
            )

    def _for_stand_ins(self) -> Iterator[str]:
        """Whatever keeps a node from having a stale value at hand."""
        own, plan = self._own, self._plan
        if own.tiers == "redis":
            yield 'Set tiers = "both": with no local tier, a node has no stale value to stand in.'
            return
        if own.stale_ttl is not None and own.stale_ttl < plan.duration:
            yield (
                f"Raise stale_ttl (now {own.stale_ttl:g} s) above your longest outage: "
                "after it, no stale value may stand in."
            )
        if self._scenario.routine:  # Its local tier is too small on purpose.
            return
        if own.local_size < plan.keys:
            yield f"Raise local_size from {own.local_size} to {plan.keys}, to hold the keys in use."
        if own.local_bytes < plan.keys * plan.value_size * 2:
            mebibytes = math.ceil(local_bytes_for(plan) / 2**20)
            yield f'Raise local_bytes to "{mebibytes}MiB", to hold the keys in use.'

    def _for_latency(self) -> Iterator[str]:
        yield from self._for_stand_ins()
        if self._outage or self._scenario.name == "redis-slow":
            yield (
                f"Lower redis_timeout (now {self._cache.redis_timeout:g} s): a call may wait that "
                "long for Redis before the node gives up on it."
            )
        if self._scenario.expiry and self._own.rebuild == "wait" and not self._outage:
            yield (
                'Set rebuild = "background", so that no caller waits for an expired entry, '
                "or soft_timeout, to limit that wait."
            )
        yield (
            "A miss takes the database's own latency, and waits for the origin limits: "
            "raise ttl and load_rate, or allow more with --max-p99."
        )

    def _for_staleness(self) -> Iterator[str]:
        age = self._limits.max_stale_age
        yield (
            f"Lower stale_ttl{f' to {age:g} s or less' if age else ''}, or raise "
            f"outage_refresh_rate (now {self._own.outage_refresh_rate:g}), so that stale values "
            "are replaced sooner. Both put more load on the database."
        )
        if not self._outage:
            yield (
                f"Lower coherence_window (now {self._cache.coherence_window:g} s): a node that "
                "misses an invalidation trusts its old value that long."
            )
