"""Turns tickets into the request that the store gets."""

import math
from collections.abc import Sequence

from tiered._base.budget import Budget
from tiered._core.coherence.log import Log
from tiered._core.coherence.outbox import Outbox
from tiered._core.coherence.ticket import Item, Ticket
from tiered._core.remote import Remote
from tiered._core.spaces import Spaces
from tiered._core.targets import covering_tags, tag_of
from tiered._store import record
from tiered._store.events import SPARING, Cause, Change, Kind, group_of
from tiered._store.writes import Commit, Edit, Terms, Verb

# A request is *prompt* for this long, plus so many times the node's doubt about the server's clock,
# which is about a round trip.
_LEAST_ALLOWANCE, _ROUND_TRIPS = 0.002, 4
# Bytes a second. A large request gets the time that it would take at this speed on top.
_SLOWEST_FLOW = 4 << 20


class Composer:
    def __init__(self, remote: Remote, spaces: Spaces, log: Log, outbox: Outbox) -> None:
        self._remote = remote
        self._spaces = spaces
        self._log = log
        self._outbox = outbox
        self._clock = spaces.clock

    def prompt(self, budget: Budget, items: Sequence[Item]) -> tuple[Commit, list[Item]]:
        """For callers who are waiting. Also returns the item of each edit."""
        clock, floors, store = self._clock, self._log.floors, self._remote.store
        id, now = self._remote.new_event_id(), clock.now()
        commit = Commit(id, [], [], floors.epoch, floors.top, (), (), now + clock.offset)
        first = last = items[0][1].began
        allowance = size = 0.0
        for _, ticket in items:
            if ticket.began < first:
                first = ticket.began
            elif ticket.began > last:
                last = ticket.began
            if ticket.allowance > allowance:
                allowance = ticket.allowance
        earliest, latest = clock.bounds(first)
        doubt, latest = latest - earliest, latest + (last - first)
        changes, edits, edited, groups = commit.changes, commit.edits, [], dict[object, int]()
        tags: tuple[str, ...] = ()
        for item in items:
            target, ticket = item
            kind, namespace, name = target
            update, condition = ticket.owed.get(target), ticket.condition
            cause = Cause.SET if update and not condition else ticket.cause
            # An edit that may change nothing has a change of its own.
            index = groups.setdefault(
                ticket if condition else (kind, namespace, cause), len(changes)
            )
            if index == len(changes):
                hidden = cause >= Cause.SET or (store.sharded and store.hides_shards)
                again = SPARING + id if hidden and kind is Kind.KEY else b""
                changes.append(Change(kind, namespace, [name], again, cause, earliest, latest))
            else:
                changes[index].names.append(name)
            if kind is not Kind.KEY:
                continue
            if condition:
                edit, tags = condition.edit, tags + condition.tags
                commit.known = min(
                    commit.known, condition.known if condition.epoch == commit.epoch else -1
                )
                edit.change = index
                commit.touches |= edit.verb is Verb.TOUCH
                if cause == Cause.DELETE:
                    ticket.attempt = id + index.to_bytes(2)
            elif update:
                space, parcel, tags = update.space, update.parcel, tags + update.parcel.tags
                put = space.stored(parcel, floors.epoch, floors.top, commit.now, id, earliest)
                edit = Edit(space.prefix + name.encode(), Verb.PUT, index, *put)
                ticket.earliest, ticket.latest = earliest, latest
            else:
                edit = Edit(self._name_of(namespace, name), Verb.DROP, index)
            if edit.verb is Verb.DROP:
                edit.number = latest
                if store.sharded:
                    self._fence(budget, commit, edit)
            size += len(edit.data)
            edits.append(edit)
            edited.append(item)
        if tags:
            targets = covering_tags(dict.fromkeys(tags))
            commit.groups = [group_of(kind, space) for kind, space, _ in targets if kind > Kind.TAG]
            commit.tags = [tag_of(target) for target in targets if target[0] <= Kind.TAG]
        commit.groups = [
            *commit.groups,
            *{
                group_of(Kind.CLEAR, changes[edit.change].namespace)
                for edit in edits
                if edit.verb or edit.terms
            },
        ]
        allowance = max(allowance, _LEAST_ALLOWANCE + _ROUND_TRIPS * doubt) + size / _SLOWEST_FLOW
        for _, ticket in items:
            ticket.allowance = allowance
        commit.late, commit.sent = False, clock.on_server(now)
        commit.deadline = commit.sent + budget.left + size / _SLOWEST_FLOW
        commit.prompt = commit.sent + allowance
        return commit, edited

    def late(self, budget: Budget, items: Sequence[Item]) -> tuple[Commit, list[Item]]:
        """As `prompt`, for writes that were queued or are sent again. None stores a value."""
        floors, store = self._log.floors, self._remote.store
        id, now = self._remote.new_event_id(), self._clock.log_time()
        commit = Commit(id, [], [], floors.epoch, floors.top, (), (), now)
        changes, edited, groups = commit.changes, [], dict[object, int]()
        for item in items:
            (kind, namespace, name), ticket = item
            index = groups.setdefault((ticket, kind, namespace), len(changes))
            if index == len(changes):
                changes.append(self._late_change(kind, namespace, ticket, id))
            change = changes[index]
            change.names.append(name)
            if kind is not Kind.KEY:
                continue
            edit = Edit(self._name_of(namespace, name), Verb.DROP, index, number=change.latest)
            if ticket.cause == Cause.ADD and ticket.attempt:  # Its caller was told False.
                edit.verb, edit.number = Verb.REWRITE, 0
                edit.terms = Terms(0, b"", b"", seen=ticket.attempt, seen_live=True)
            elif not ticket.ends_entries or self._has_run(ticket):
                continue
            else:
                edit.spares_durable = change.spares_durable
                edit.own, edit.attempt = (
                    change.earliest * (ticket.cause == Cause.SET),
                    ticket.attempt,
                )
                if store.sharded:
                    self._fence(budget, commit, edit)
            commit.edits.append(edit)
            edited.append(item)
        return commit, edited

    def _late_change(self, kind: Kind, namespace: str, ticket: Ticket, id: bytes) -> Change:
        # A node that has never reached Redis does not know its clock, and so spares nothing.
        latest = min(self._outbox.latest(ticket), 2.0**35)
        again = ticket.again
        if kind is Kind.KEY and (ticket.cause >= Cause.SET or self._remote.store.hides_shards):
            again = again if len(again) > len(id) else SPARING + (again or id)
        return Change(kind, namespace, [], again, ticket.cause, ticket.earliest, latest, True)

    def _has_run(self, ticket: Ticket) -> bool:
        """Whether the log shows a `delete` whose reply was lost. A shard has its receipt."""
        if not ticket.attempt or self._remote.store.sharded:
            return False
        return self._log.position_of(ticket.attempt[:-2]) > self._log.floors.start

    def _name_of(self, namespace: str, text: str) -> bytes:
        space = self._spaces.get(namespace)
        return (space.prefix if space else self._remote.entry_prefix(namespace)) + text.encode()

    def _fence(self, budget: Budget, commit: Commit, edit: Edit) -> None:
        """On a shard, a lease takes the entry's place. A node takes it over once it has heard the
        event, so no load begins in between, on a snapshot that the event would have ruled out."""
        stamp, until = record.fence_stamp(commit.id), commit.now + budget.left
        edit.data = record.pack_lease(stamp, until, commit.epoch, max(commit.known, 0), edit.number)
        edit.milliseconds = max(math.ceil(budget.left * 1000), 1)
