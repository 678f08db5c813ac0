"""Promises 1, 2, 3, 6, 7 and 10, and the limits on a value's age: may each answer be given?

A value names the load or `set` that made it. "Absent" names nothing, so it is right if any load,
`set` or filter could rightly have given it.
"""

from collections import defaultdict
from math import inf

from tiered._store.events import Kind

from ..history import FALLBACK, REBUILD

# "Within milliseconds", on a network whose hops take two.
PROMPTLY = 0.025
ALLOWANCE = 0.005


def _predates(source, invalidation):
    # A `set` may land after what another node does while it is under way.
    own = source.load or invalidation.call.node == source.call.node
    # A cancelled one's request goes on, and Redis asks no questions within its allowance.
    end = source.call.end + (ALLOWANCE if source.call.error else 0)
    return (source.as_of if own else end) < invalidation.call.start


def _are_both_under_way(source, invalidation, reader):
    """A node's `set` and its later write. The log does not tell whose event has been applied."""
    first, second = source.call, invalidation.call
    overlap = first.node == second.node and second.start < first.end
    return overlap and not source.load and reader.start < second.end


def _are_lost(events):
    return all(event.on_demoted or event.forgotten < inf for event in events)


class Answers:
    def __init__(self, timeline):
        self._timeline = timeline
        self._history = history = timeline.history
        self._plan = history.plan
        self._absents = defaultdict(list)
        for source in history.sources:
            if source.absent:
                self._absents[source.call.space, source.key].append(source)
        self._catch_ups = [
            call for call in history.calls if call.kind == "catch_up" and call.result
        ]

    def judge(self):
        timeline = self._timeline
        for call in self._history.calls:
            for answer in call.answers:
                if answer.value != FALLBACK and (objection := self._objection(call, answer)):
                    yield objection[0], f"{call} got {objection[1]}"
        for each in self._history.invalidations:
            if each.target[0] == REBUILD or self._history.lives[each.call.node].ended < inf:
                continue
            if _are_lost(timeline.carriers[each]) and _are_lost(timeline.successors(each)):
                yield "6", f"{each} never reached Redis for good: {each.target}"

    def _objection(self, call, answer):
        if answer.stale and call.fresh:
            return "fresh", "a stale answer"
        if answer.value is not None:
            return self._to_source(call, answer, self._history.sources[answer.value])
        objections = []
        if answer.tier != "bloom":
            for source in reversed(self._absents[call.space, answer.key]):
                if source.call.start < call.end:
                    objections.append(self._to_source(call, answer, source))
                    if objections[-1] is None:
                        return None
        if answer.tier in (None, "bloom") and call.space in self._plan.filtered:
            objections.append(self._to_rejection(call, answer))
        return None if None in objections else [*objections, ("7", "an absent from nowhere")][0]

    def _to_source(self, call, answer, source):
        if (source.call.space, source.key, source.call.variant) != (
            call.space,
            answer.key,
            call.variant,
        ):
            return "8", f"another key's {source}"
        if source.call.context != call.context and self._read_a_variant(source):
            return "8", f"{source}, which was made from a variant of another context"
        load = source.load
        if source.call is call and not load.detached:
            return None
        if source.uncommitted:
            return "transaction", f"the uncommitted {source}"
        if answer.key in call.touched:
            return "transaction", f"the cached {source} for a key that its transaction wrote"
        for each in self._timeline.covering(
            call.space, answer.key, source.tags, absent=source.absent
        ):
            if _are_both_under_way(source, each, call):
                continue
            if _predates(source, each) and (why := self._known(call, answer, each)):
                return why[0], f"{source}, though {each} {why[1]}"
        return self._too_old(call, answer, source) or self._to_inputs(call, answer, source)

    def _read_a_variant(self, source):
        return any(
            read.variant is not None
            or any(
                self._read_a_variant(self._history.sources[given.value])
                for given in read.answers
                if given.value not in (None, FALLBACK)
            )
            for read in (source.load.reads if source.load else ())
        )

    def _to_inputs(self, call, answer, source):
        """Promise 10: a value is no fresher than those that it was made from, at any depth."""
        follows = self._timeline.settings[source.call.space]["follow_reads"]
        for read in source.load.reads if source.load else ():
            for given in read.answers:
                if (given.stale or given.value == FALLBACK) and answer.stale is False:
                    return "10", f"{source} unmarked, though {read} gave it a stand-in"
                if given.value in (None, FALLBACK):
                    continue
                inner = self._history.sources[given.value]
                for each in self._timeline.covering(
                    read.space, given.key, inner.tags, absent=False
                ):
                    if _predates(inner, each) and (
                        why := self._ends(call, answer, source, each, follows)
                    ):
                        return "10", f"{source}, made from {inner}, though {each} {why[1]}"
                if follows and (objection := self._to_inputs(call, answer, inner)):
                    return objection[0], f"{source}, made from {objection[1]}"
        return None

    def _ends(self, call, answer, source, invalidation, follows):
        if follows:
            return self._known(call, answer, invalidation)
        # The writer has to invalidate the outer value too, once the inner one is delivered.
        delivered = self._timeline.delivered(invalidation, call)
        target = (Kind.KEY, call.space, str(answer.key))
        for each in (
            self._timeline.by_target.get(target, ()) if source.call.space == call.space else ()
        ):
            known = delivered < each.call.start and not self._timeline.troubled(
                delivered, source.call.end
            )
            if known and (why := self._known(call, answer, each)):
                return why
        return None

    def _to_rejection(self, call, answer):
        spans = self._history.absences[call.space, answer.key]
        as_of = max((end for start, end in spans if start < call.end), default=None)
        if as_of is None:
            return "7", "a rejection of a key that has always existed"
        for each in self._timeline.covering(
            call.space, answer.key, (), absent=True, rejection=True
        ):
            if as_of < each.call.start and (why := self._known(call, answer, each)):
                return "7", f"a rejection of a key inserted at {as_of:.4f}, though {each} {why[1]}"
        return None

    def _known(self, call, answer, invalidation):
        """Why the call had to respect the invalidation, if it had to."""
        timeline, writer = self._timeline, invalidation.call
        if writer.start > call.start:
            return None
        returned = writer.end < call.start and (invalidation.target[0] != REBUILD or writer.result)
        if writer.node == call.node and (returned or writer is call):
            return "1", "had returned"
        if (applied := timeline.applied(invalidation, call)) < call.start:
            return "3", f"was applied there at {applied:.4f}"
        delivered = timeline.delivered(invalidation, call)
        if delivered > call.start or self._excused(call, answer):
            return None
        if call.start > delivered + self._plan.window:
            return "2", f"was delivered at {delivered:.4f}, more than the window before"
        for each in self._catch_ups:
            if each.node == call.node and delivered < each.start and each.end < call.start:
                return "2", f"was delivered at {delivered:.4f}, before {each}"
        deaf = any(
            span.meets(delivered - self._plan.window, call.start) for span in self._history.deafness
        )
        if call.start > delivered + PROMPTLY and not (
            deaf or timeline.troubled(delivered, call.start)
        ):
            return "2", f"was delivered at {delivered:.4f}, with nothing amiss"
        return None

    def _excused(self, call, answer):
        """Promise 2 is for nodes that can reach Redis, and gives way when the log was lost."""
        if self._vouched_for(answer):
            return False
        if self._timeline.in_outage(call.node, call.start, call.end):
            return True
        if call.waited >= self._plan.timeout - 1e-3 and any(
            span.meets(call.start - self._plan.timeout, call.end)
            and span not in self._history.pauses
            for span in self._history.troubles
        ):
            return True  # Its catch-up failed, which is an outage that has no verdict yet.
        return (answer.stale is not False and not call.fresh) and any(
            time < call.end and call.start < time + self._plan.recovery
            for time in self._history.lives[call.node].new_epochs
        )

    def _vouched_for(self, answer):
        """An unmarked local answer is held to the window even in an outage."""
        if answer.stale is not False or answer.tier not in ("local", "bloom"):
            return False
        # The node counts from the start of the load, and a snapshot is older than that.
        if answer.value is None:
            return answer.tier == "bloom"
        return not self._history.sources[answer.value].call.in_transaction

    def _too_old(self, call, answer, source):
        load = source.load
        outlives = load and (load.detached or source.call.error)
        stored = load.end + self._plan.timeout if outlives else source.call.end
        # The nodes know the server's clock only to within a round trip.
        slack = 2 * self._plan.timeout if self._timeline.troubled(0, call.end) else 0.01
        slack += sum(end - start for start, end in self._history.pauses if start < call.end)
        expired = call.start - stored - source.ttl - slack
        if expired > 0 and (answer.stale is False or call.fresh or call.unexpired):
            return "ttl", f"{source}, unmarked {expired:.3f} s after it expired"
        stale_ttl = self._timeline.settings[call.space]["stale_ttl"]
        if stale_ttl is not None and expired > stale_ttl:
            return "5", f"{source}, {expired:.3f} s after it expired"
        return None
