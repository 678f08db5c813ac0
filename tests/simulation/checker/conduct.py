"""Promise 5: which calls may fail, how long they may wait for Redis, and when an outage is one."""

from math import inf

from tiered import Overloaded, TieredError
from tiered._store.events import Kind

from ..plan import OriginError
from ..scheduler import Cancelled
from ..workload import READS
from .loads import stands_in

LIMITS = {"max_loads", "load_rate", "outage_max_loads"}


def judge_conduct(timeline):
    history, plan = timeline.history, timeline.plan
    for call in history.calls:
        outage = timeline.outage_around(call.node, call.start, call.end)
        if call.error and not _may_fail(timeline, call, outage):
            yield "5", f"{call} raised {call.error!r}"
        if isinstance(call.error, OriginError) and not _has_failed_load(timeline, call):
            yield "5", f"{call} raised the error of a load that was too old, or invalidated since"
        if call.kind == "rebuild":  # It waits for the origin.
            continue
        # A wait that a pause outlasts is not held against the call.
        pauses = [span for span in history.pauses if span.meets(call.start, call.end)]
        paused = sum(end - start + plan.timeout for start, end in pauses)
        # A node's first calls are not charged for its joining the log.
        joins = call.start < min(history.lives[call.node].jumps, default=inf)
        # Tasks may share a batch so large that each of its parts has a deadline of its own.
        renewed = "TARGETS_AN_EVENT" in plan.shrunk and call.kind not in READS
        if call.waited > (call.budgets + joins + renewed) * plan.timeout + paused + 0.01:
            yield "5", f"{call} waited {call.waited:.3f} s for Redis"
        if outage and call.waited:
            yield "5", f"{call} waited {call.waited:.3f} s for Redis in a known outage"
    for node, life in enumerate(history.lives):
        for start, end in life.outages:
            ends = end if life.ended == inf else start
            if start + 1e-6 < life.ended and not (
                timeline.troubled(start, start) and timeline.troubled(ends, ends)
            ):
                yield (
                    "5",
                    f"n{node} had an outage from {start:.4f} to {end:.4f} with Redis in reach",
                )


def _has_failed_load(timeline, call):
    """Whether a load of one of its keys, on its node, may have given the call its error."""
    settings = timeline.settings[call.space]
    # A detached load's error is told once its lease is given up.
    if call.kind == "rebuild" or "soft_timeout" in settings:
        return True
    return any(
        (source.call.node, source.call.space) == (call.node, call.space)
        and source.key in call.keys
        and not source.load.succeeded
        and call.start < source.load.end + settings.get("error_ttl", 0) + 1e-3
        and not any(
            each.call.node == call.node
            and source.load.start < each.call.start
            and each.call.end < call.start
            for each in timeline.by_target.get((Kind.KEY, call.space, str(source.key)), ())
        )
        for source in timeline.history.sources
        if source.load
    )


def _may_fail(timeline, call, outage):
    error, settings = call.error, timeline.plan.spaces[call.space]
    if isinstance(error, Cancelled):
        return True
    if timeline.history.lives[call.node].ended < call.end and "closed" in str(error):
        return isinstance(error, TieredError)
    if outage and stands_in(call, timeline.settings[call.space]):
        return False
    return isinstance(error, OriginError) or (
        isinstance(error, Overloaded) and LIMITS & settings.keys()
    )
