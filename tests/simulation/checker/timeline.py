"""What all the rules ask: when an invalidation got where, and what was amiss at a time."""

from collections import defaultdict
from math import inf

from tiered._store.events import Kind

from ..history import REBUILD
from ..server import SERVER_AHEAD

# The longest pause between two probes in an outage, and room for round trips.
PROBE = 0.6
DEFAULTS = {
    "tiers": "both",
    "follow_reads": True,
    "stale_ttl": 3600,
    "max_load_time": 60,
    "outage_max_loads": 16,
    "outage_refresh_rate": 20,
}


class Timeline:
    def __init__(self, history):
        self.history = history
        self.plan = history.plan
        self.settings = {name: DEFAULTS | given for name, given in self.plan.spaces.items()}
        # How long after a fault a node may still be dealing with it.
        self.aftermath = self.plan.window + 2 * self.plan.timeout + PROBE
        self.by_target = defaultdict(list)
        for invalidation in history.invalidations:
            self.by_target[invalidation.target].append(invalidation)
        # For each invalidation: the events that carried it in full, and all that named it.
        self.carriers = defaultdict(list)
        self.mentions = defaultdict(list)
        self._match_events()

    def _match_events(self):
        sent, senders = {}, {}
        for event in self.history.events:
            sent.setdefault(event.event_id, event.sent)
            senders[event.event_id] = event.node
            for change in event.changes:
                for name in change.names:
                    missed = f"sim:{change.namespace}:{name}".encode() in event.missed
                    for each in self._named_by(change, name):
                        writers = event.node, senders.get(change.first_event)
                        call = each.call
                        if call.node in writers and call.start < event.sent:
                            self.mentions[each].append(event)
                            began = call.start
                            if began < sent.get(change.first_event, event.sent) and not missed:
                                self.carriers[each].append(event)

    def _named_by(self, change, name):
        """A full write queue trades invalidations for a wider one."""
        if change.kind is Kind.CLEAR:
            return [
                each
                for each in self.history.invalidations
                if each.target[1] == change.namespace and each.target[0] != REBUILD
            ]
        if change.kind is Kind.ALL_TAGS:
            return [each for each in self.history.invalidations if each.target[0] is Kind.TAG]
        return self.by_target.get((change.kind, change.namespace, name), ())

    def successors(self, invalidation):
        """The events of later calls on the same target, which make its own needless."""
        began = invalidation.call.start + SERVER_AHEAD
        return [
            event
            for event in self.history.events
            for change in event.changes
            if change.ends_entries and change.latest >= began
            if any(invalidation in self._named_by(change, name) for name in change.names)
        ]

    def covering(self, space, key, tags, *, absent, rejection=False):
        targets = [(Kind.KEY, space, str(key)), (Kind.CLEAR, space, "")]
        targets += [(Kind.TAG, "", tag) for tag in tags]
        if absent:
            targets.append((Kind.CLEAR_ABSENT, space, ""))
        if rejection:
            targets.append((REBUILD, space, ""))
        return [each for target in targets for each in self.by_target.get(target, ())]

    def delivered(self, invalidation, reader):
        """When the invalidation reached the Redis that the reader's node can see."""
        if invalidation.target[0] == REBUILD:
            forgetful = {"restart", "failover"} & {*self.plan.faults}
            return invalidation.call.end if invalidation.call.result and not forgetful else inf
        time = inf
        for event in self.carriers[invalidation]:
            if not event.on_demoted and event.forgotten > reader.end:
                time = min(time, event.landed)
        for span in self.history.lives[reader.node].misled:
            if span.start <= time <= span.end:
                return span.end
        return time

    def applied(self, invalidation, reader):
        """When the reader's node took it from the log."""
        misled = self.history.lives[reader.node].misled
        still_misled = any(start <= reader.start and reader.end <= end for start, end in misled)
        return min(
            (
                event.applied.get(reader.node, inf)
                for event in self.carriers[invalidation]
                if still_misled or not event.on_demoted
            ),
            default=inf,
        )

    def troubled(self, start, end):
        return any(span.meets(start - self.aftermath, end) for span in self.history.troubles)

    def in_outage(self, node, start, end):
        """At any time between."""
        return any(span.meets(start, end) for span in self.history.lives[node].outages)

    def may_be_strained(self, node, start, end):
        """Cut off, or in an outage or a recovery, at any time between."""
        since = start - self.plan.recovery
        lost = any(since <= time <= end for time in self.history.lives[node].new_epochs)
        return lost or self.troubled(start, start) or self.in_outage(node, since, end)

    def outage_around(self, node, start, end):
        for span in self.history.lives[node].outages:
            if span.start + 1e-6 < start and end < span.end - 1e-6:
                return span
        return None
