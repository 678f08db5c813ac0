"""Promises 4 and 9, and the origin's part of 5: how many loads run, when, and where."""

from collections import defaultdict
from itertools import combinations
from math import inf

from tiered._store.events import Kind

from ..history import FALLBACK, REBUILD
from ..origin import DECLARED

JITTER = 0.1
# A rate may be spent this many seconds ahead.
BURST = 0.25
QUEUES = {"max_loads", "load_rate"}
STAND_INS = {"rebuild", "stale_on", "soft_timeout", *QUEUES}


def judge_loads(timeline):
    history = timeline.history
    by_key, by_node = defaultdict(list), defaultdict(list)
    for source in history.sources:
        if source.load and not source.call.in_transaction and not source.call.nested:
            by_key[source.call.space, source.key, source.call.variant].append(source)
    for sources in by_key.values():
        for first, second in combinations(sources, 2):
            if timeline.plan.may_read_a_context(first.call.space):
                continue
            if _needless(timeline, first, second):
                yield "4", f"{second} was loaded although there was {first}"
    for load in history.loads:
        call, settings = load.call, timeline.settings[load.call.space]
        by_node[call.node, call.space].append(load)
        if load.detached and not {"rebuild", "refresh_ahead", "soft_timeout"} & settings.keys():
            yield "9", f"the loader of {call} ran apart from it"
    for (node, space), loads in by_node.items():
        yield from _limits(timeline, node, timeline.settings[space], loads)


def _needless(timeline, first, second):
    settings = timeline.settings[first.call.space]
    earlier, later = first.load, second.load
    start, end = min(first.call.start, second.call.start), later.start
    node, same_node = first.call.node, first.call.node == second.call.node
    # A flight ends at `max_load_time`, which runs while its leader queues for the origin too.
    queues = settings.keys() & QUEUES or timeline.troubled(start, end)
    for load in earlier, later:
        if (
            load.end - (load.call.start if queues else load.start)
            > settings["max_load_time"] - 0.02
        ):
            return False
    if first.call.error or (earlier.end < end and not earlier.succeeded):
        return False
    if any(_at_work(timeline, each, start, end) for each in _invalidations(timeline, first)):
        return False
    if _inputs_changed(timeline, first, start, end):
        return False
    # A reader that declares a tag holds its floor against entries that were stored without it.
    if any(each.call.start < end for each in _on_tags(timeline, {*second.tags} - {*first.tags})):
        return False
    if same_node and end < earlier.end:
        # One flight a node, whatever becomes of Redis, unless the node lost its place in the log.
        return not any(start <= time <= end for time in timeline.history.lives[node].jumps)
    if settings["tiers"] == "local" and (
        not same_node or {"local_size", "local_ttl"} & settings.keys()
    ):
        return False
    life = first.ttl * (1 - JITTER) * settings.get("refresh_ahead", 1)
    if end >= (
        earlier.start if "refresh_ahead" in settings else earlier.end
    ) + life - 0.01 or timeline.troubled(start, end):
        return False
    # Every node jumps once, to join the log.
    return not any(start <= time <= end for time in timeline.history.lives[node].jumps[1:])


def _invalidations(timeline, source):
    """With full queues and short memories, an invalidation may reach further than it names."""
    if timeline.plan.shrunk.keys() & {"MAX_TARGETS", "GENERATION", "MAX_TAG_FLOORS"}:
        return timeline.history.invalidations
    # A reader's own tags count against what it finds, and a lease may yet turn out an absent.
    # A lease that sits beside an old value goes with that value's tags.
    tags = {DECLARED}
    for each in timeline.history.sources[: source.number + 1]:
        if (each.call.space, each.key) == (source.call.space, source.key):
            tags.update(each.tags)
    return timeline.covering(source.call.space, source.key, tags, absent=True, rejection=True)


def _inputs_changed(timeline, source, start, end):
    """Roughly: a value made from others may go with any invalidation, or be a mere stand-in."""
    made = [
        each
        for each in timeline.history.sources[: source.number + 1]
        if each.load and each.load.reads
    ]
    if not any(each.call.space == source.call.space for each in made):
        return False
    reads = [call for call in timeline.history.calls if call.nested and call.start < end]
    return any(
        _at_work(timeline, each, start, end) for each in timeline.history.invalidations
    ) or any(
        answer.stale is not False or answer.value == FALLBACK
        for call in reads
        for answer in call.answers
        if timeline.troubled(0, end) or timeline.plan.spaces[call.space].keys() & STAND_INS
    )


def _on_tags(timeline, tags):
    return timeline.by_target.get((Kind.TAG, "", DECLARED), ()) if DECLARED in tags else ()


def _at_work(timeline, invalidation, start, end):
    if invalidation.call.start > end:
        return False
    if invalidation.target[0] == REBUILD:  # One that cannot reach Redis clears the absents.
        return not invalidation.call.result
    events = timeline.mentions[invalidation]
    times = [time for event in events for time in (event.landed, *event.applied.values())]
    # A node that falls off the log jumps over the event instead.
    times += [
        next((time for time in life.jumps[1:] if time > event.landed), 0.0)
        for event in events
        for node, life in enumerate(timeline.history.lives)
        if node not in event.applied
    ]
    # Until its node has the reply, reads there stay away from Redis and its leases.
    times += [timeline.history.acknowledged.get(event.event_id, 0.0) for event in events]
    return start <= max(invalidation.call.end, max(times, default=inf))


def _limits(timeline, node, settings, loads):
    loads = [load for load in loads if not load.call.nested]
    refreshes = defaultdict(list)
    for load in loads:
        call = load.call
        running = sum(other.start <= load.start < other.end for other in loads)
        outage = timeline.outage_around(node, load.start, load.start)
        # One that queued before the outage may have got its place before it, too.
        strained = outage and (
            outage.start < call.start
            or not (
                settings.keys() & QUEUES
                or timeline.may_be_strained(node, call.start, outage.start - 1e-6)
            )
        )
        most = min(
            settings.get("max_loads", inf), settings["outage_max_loads"] if strained else inf
        )
        if running > most:
            yield "5", f"the load of {call} made {running} at once, past the limit of {most}"
        if outage and outage.start < call.start and stands_in(call, settings):
            # It got its turn at the call, and may have queued for another limit since.
            refreshes[outage].append((call.start, load.start))
    starts = [(load.start, load.start) for load in loads]
    if "load_rate" in settings and _too_fast(starts, settings["load_rate"]):
        yield "5", f"n{node} passed load_rate"
    for outage, times in refreshes.items():
        if _too_fast(times, settings["outage_refresh_rate"], leeway=0.01):
            yield "5", f"n{node} passed outage_refresh_rate in the outage from {outage.start:.4f}"


def stands_in(call, settings):
    """Whether a local value can surely answer the call in an outage."""
    lasts = settings["stale_ttl"] is None or settings["stale_ttl"] >= 3600
    takes_stale = call.kind in ("lookup", "load") and not (call.fresh or call.in_transaction)
    return lasts and call.held and takes_stale


def _too_fast(times, rate, leeway=1e-6):
    """Each time is the earliest and the latest at which a load may have got its turn."""
    if not rate:
        return bool(times)
    pairs = combinations(enumerate(times), 2)
    return any(
        j - i > rate * (b - a + leeway + max(BURST - 1 / rate, 0))
        for (i, (a, _)), (j, (_, b)) in pairs
    )
