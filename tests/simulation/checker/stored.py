"""Promise 12: stored values. This tells the drills' checker which answers count, and when."""

from dataclasses import replace
from math import inf

from tiered import TieredError, Unreachable
from tiered._store.events import Cause
from tiered._store.protocol import WITNESS_SECONDS
from tiered._tools.drill.linearizability import Call, violations

from ..plan import STORED
from ..scheduler import Cancelled
from ..stored_workload import TAG
from .answers import PROMPTLY

# A node knows Redis's clock to within a round trip or two. In a slow network its events say more.
CLOCK_ERROR = 0.005
REMOVALS = ("set", "delete", "invalidate")
# These answer False only if they did not get through.
SURE = ("set", "save", "invalidate", "clear")


def judge_stored(timeline):
    history, plan = timeline.history, timeline.plan
    calls = [_as_known(timeline, each) for each in history.attempts]
    calls += [*history.setbacks, *_unwitnessed(timeline), *_overflows(timeline)]
    # A session's write that has waited out a stall in vain is made once more.
    retried = [each for each in calls if each.value and each.ended - each.began > 9 * plan.timeout]
    retried *= plan.backend
    # So is a shard's, if it turns out to have been stored in an epoch that no witness vouches for,
    # or below the floor of an overflow's clear.
    losses = _losses(history) + [event.landed for event in _overflow_events(history)]
    for time in history.breaks + losses if plan.sharded else ():
        puts = (each for each in calls if each.value and each.known)
        retried += [each for each in puts if each.began - timeline.aftermath < time < each.ended]
    calls += [replace(each, known=False) for each in retried]
    calls += _first_attempts(timeline, calls) if plan.sharded else []
    changes = [(event, each) for event in history.events for each in event.changes]
    replays = sorted({e.landed for e, each in changes if each.late and each.namespace == STORED})
    calls += [
        Call("replay", None, time - plan.timeout, time) for time in {*replays[:4], *replays[-4:]}
    ]
    doubt = max((each.latest - each.earliest for _, each in changes), default=0)
    for call, what in violations(calls, CLOCK_ERROR + min(2 * doubt, plan.timeout)):
        yield "12", f"n{call.node} on {STORED}[{call.key}], by {call.ended:.4f}: {what}"
    for attempt in history.attempts:
        yield from _conduct(timeline, attempt)
        if attempt.call.kind == "get" and "MAX_TARGETS" not in plan.shrunk:
            yield from _own_writes(history, attempt)


def _first_attempts(timeline, calls):
    """On shards, a call is made again if its node had not heard of a clear or a flush. Nodes that
    have not heard either may see its first attempt, which the clear or the flush then ends."""
    attempts, window = [], timeline.plan.window
    clears = [each for each in calls if each.kind == "invalidate" and each.key is None]
    for call in (each for each in calls if each.value or each.kind == "incr"):
        began = [
            clear.began
            for clear in clears
            if clear.began < call.ended and (clear.ended + window > call.began or not clear.known)
        ]
        if began:
            attempts.append(replace(call, began=min(call.began, max(began)), known=False))
        if any(0 < call.began - time < window for time in _losses(timeline.history)):
            attempts += [Call("loss", call.key, call.began, call.ended)] * (not call.known)
    return attempts


def _as_known(timeline, attempt):
    call, plan = attempt.call, timeline.plan
    life = timeline.history.lives[call.node]
    if call.kind == "get":
        return _as_read(timeline, attempt)
    if call.kind == "clear":
        call = replace(call, kind="invalidate", key=None)
    # False is also the answer of a call that could not reach Redis.
    known = not attempt.error and (
        call.answer is not False or not (call.kind in SURE or _is_hindered(timeline, call))
    )
    known &= not any(span.meets(call.began, call.ended) for span in life.misled)
    # A shard's `delete` is judged after its second round trip, by which a clear may have come.
    known &= not (
        plan.sharded
        and (call.kind, call.answer) == ("delete", False)
        and any(
            other.kind == "clear" and other.began < call.ended and other.ended > call.began
            for other in (each.call for each in timeline.history.attempts)
        )
    )
    ended = call.ended
    if timeline.outage_around(call.node, call.began, ended):  # Nothing was sent.
        call = replace(call, kind="invalidate" if call.kind in REMOVALS else "get")
    elif not known:
        ended = max(
            ended, call.began + _timeout(plan, call)
        )  # Its request may still be on its way.
    # The clear that stands for an overflowing queue ends no lock, count or session.
    may_be_dropped = life.ended < inf or "MAX_TARGETS" in plan.shrunk
    settled = inf if may_be_dropped else timeline.history.calm
    return replace(call, known=known, ended=ended, settled=settled)


def _is_hindered(timeline, call):
    """By a fault, or by the wait for a witness that never comes."""
    # A shard may store an entry in the old epoch just after a flush.
    breaks = timeline.history.breaks + (_losses(timeline.history) if timeline.plan.sharded else [])
    return timeline.troubled(call.began, call.ended) or (
        call.ended - call.began > timeline.plan.timeout / 2
        and any(0 < call.began - time < WITNESS_SECONDS + 5 for time in breaks)
    )


def _timeout(plan, call):
    """A session waits out a stall, first to reach Redis and then for its answer."""
    return plan.timeout * (21 if plan.backend and "session" in plan.roles else 1)


def _as_read(timeline, attempt):
    """A local copy may be as old as promise 2 allows, so the read counts as begun that early."""
    call, plan, history = attempt.call, timeline.plan, timeline.history
    began, troubled = call.began, timeline.troubled(call.began, call.ended)
    # A clear leaves the entries in Redis, and so has to reach the node as well.
    may_lag = plan.stored_settings["tiers"] != "redis" or any(
        each.call.kind == "clear" for each in history.attempts
    )
    if may_lag and (troubled or not attempt.consistent):
        deaf = any(span.meets(began - plan.window, began) for span in history.deafness)
        began -= plan.window if troubled or deaf else PROMPTLY
    life = history.lives[call.node]
    cut_off = troubled and (
        (call.answer is None and _may_hide_values(timeline, call))
        or call.ended - call.began >= plan.timeout - 1e-3
        or timeline.in_outage(call.node, call.began, call.ended)
        or any(span.meets(began, call.ended) for span in life.misled)
    )
    has_copy = call.answer is not None and plan.stored_settings["tiers"] != "redis"
    recovering = has_copy and any(
        time < call.ended < time + plan.recovery for time in life.new_epochs
    )
    # A copy outlasts the eviction of its entry, and the overflow of its own node's queue.
    recovering |= has_copy and ("evict" in plan.faults or "MAX_TARGETS" in plan.shrunk)
    recovering |= has_copy and bool(history.breaks) and _is_the_last_value(history, call)
    # A `set` takes effect on its own node at once, whatever becomes of it.
    early = any(
        own.node == call.node
        and (own.kind == "clear" or (own.key == call.key and own.kind in REMOVALS))
        and own.value == call.answer
        and own.began < call.ended
        and (call.began < own.ended or (own.value and (not own.answer or history.breaks)))
        for own in (each.call for each in history.attempts)
    )
    known = not (attempt.error or cut_off or recovering or early)
    return replace(call, began=began, known=known)


def _is_the_last_value(history, read):
    """Whether no write came after that of the value. Its copy then rightly outlasts a rollback."""
    calls = (each.call for each in history.attempts if each.call.began < read.ended)
    writes = [
        each
        for each in calls
        if each.kind == "clear" or (each.key == read.key and each.kind not in ("get", "touch"))
        if not (each.kind in ("add", "replace", "release") and each.answer is False)
    ]
    source = next((each for each in writes if each.value == read.answer and each.answer), None)
    return bool(source) and all(each.began <= source.began for each in writes)


def _may_hide_values(timeline, call):
    """Whether its shard may be away, or its value may be waiting for a witness."""
    return {"dead_shard", "shard_rollback"} & {*timeline.plan.faults} or any(
        loss.key == call.key and loss.began < call.ended for loss in _unwitnessed(timeline)
    )


def _unwitnessed(timeline):
    """What may go if no node can vouch for it: what a plain `set` stored, which may be a copy of a
    row, and any value once the record of clears is lost."""
    plan = timeline.plan
    return [
        Call("loss", key, time, timeline.history.calm)
        for time in timeline.history.breaks
        for key, role in enumerate(plan.roles)
        if (role in ("session", "mixed") and not plan.backend) or "evict_log" in plan.faults
    ]


def _overflows(timeline):
    """The clear that stands for one may end what a plain `set` stored. So may a tag's repeat."""
    plan = timeline.plan
    return [
        Call("loss", key, event.sent - plan.window, event.landed + plan.window)
        for event in _overflow_events(timeline.history)
        for key, role in enumerate(plan.roles)
        if role == "mixed" or (role == "session" and not plan.backend)
    ]


def _losses(history):
    return [each.began for each in history.setbacks if each.kind == "loss"]


def _overflow_events(history):
    def counts(change):
        return change.cause == Cause.OVERFLOW or (change.spares_durable and TAG in change.names)

    return [event for event in history.events if any(map(counts, event.changes))]


def _conduct(timeline, attempt):
    call, error, history = attempt.call, attempt.error, timeline.history
    if isinstance(error, TieredError) and history.lives[call.node].ended < call.ended:
        return
    unreachable = isinstance(error, Unreachable) and _is_hindered(timeline, call)
    if error and not (isinstance(error, Cancelled) or (unreachable and call.kind == "incr")):
        yield "5", f"{attempt} raised {error!r}"
    refused = call.kind in SURE and call.answer is False
    deletes = ("delete", "invalidate") if timeline.plan.backend else ("delete",)
    # A `set` that gives way to a `delete` says so, since that may have reported no value.
    # So does one that gave way to a call which was then cancelled.
    refused &= not any(
        other.key == call.key and other.began < call.ended and other.ended > call.began
        for other in (
            each.call for each in history.attempts if each.error or each.call.kind in deletes
        )
    )
    # So does one that a shard stored below a clear's floor, if another write then replaced it.
    overlapping = (each.call for each in history.attempts if each.call is not call)
    refused &= not (
        timeline.plan.sharded
        and any(each.call.kind == "clear" for each in history.attempts)
        and any(
            other.key == call.key and other.began < call.ended and other.ended > call.began
            for other in overlapping
        )
    )
    if refused and not timeline.troubled(call.began, call.ended):
        yield "12", f"{attempt} was not delivered, with nothing amiss"
    took = call.ended - call.began
    paused = any(span.meets(call.began, call.ended) for span in history.pauses)
    # Tasks may share a batch so large that each of its parts has a deadline of its own.
    renewed = "TARGETS_AN_EVENT" in timeline.plan.shrunk
    # A node's first calls are not charged for its joining the log.
    joins = call.began < min(history.lives[call.node].jumps, default=inf)
    if took > (1 + joins) * _timeout(timeline.plan, call) + 2 * PROMPTLY and not (
        paused or renewed
    ):
        yield "5", f"{attempt} took {took:.3f} s"


def _own_writes(history, read):
    """Promise 1, which a read that counts as begun earlier could otherwise miss."""
    calls = [each.call for each in history.attempts if each.call.key == read.call.key]
    source = next((each for each in calls if each.value and each.value == read.call.answer), None)
    for write in calls if source and source.answer else ():
        removes = write.kind in REMOVALS and write.node == read.call.node
        if removes and source.ended < write.began and write.ended < read.call.began:
            yield "1", f"{read} got {source.value}, though its {write.kind} had returned"
            return
