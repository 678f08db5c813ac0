"""Turns tickets into the request that the store gets."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from tiered._base.budget import Budget
from tiered._core.coherence.ticket import Condition, Item, Ticket
from tiered._core.parts import Part
from tiered._core.space import Update
from tiered._core.targets import covering_tags, tag_of
from tiered._store import record
from tiered._store.events import KEY, SPARING, Cause, Change, Kind
from tiered._store.floors import group_of
from tiered._store.writes import DROP, PUT, REWRITE, TOUCH, Commit, Edit, Terms

# A request's allowance: this many seconds, plus this many round trips (as the clock's bounds give).
_LEAST_ALLOWANCE, _ROUND_TRIPS = 0.002, 4
# Bytes a second. A large request gets the time that it would take at this speed on top.
_SLOWEST_FLOW = 4 << 20
_SET = Cause.SET


class Composer(Part):
    def prompt(self, budget: Budget, items: Sequence[Item]) -> tuple[Commit, list[Item]]:
        """The commit for callers who are waiting, and the item that each of its edits is for."""
        commit, earliest, latest = self._begin(budget, items)
        id, top, changes, edited, size = commit.id, commit.known, commit.changes, [], 0
        # A shard dates a write after the `born` of the value that it replaces.
        born = max(commit.now, latest) if self._remote.store.sharded else commit.now
        indexes: dict[object, int] = {}
        for item in items:
            target, ticket = item
            kind, namespace, name = target
            update, condition = ticket.owed.get(target), ticket.condition
            cause = _SET if update and not condition else ticket.cause
            # An edit that may change nothing has a change of its own.
            group = ticket if condition else (kind, namespace, cause)
            if (index := indexes.get(group)) is None:
                index = indexes[group] = len(changes)
                again = SPARING + id if self._hides_from_old_nodes(kind, cause) else b""
                changes.append(Change(kind, namespace, [name], again, cause, earliest, latest))
            else:
                changes[index].names.append(name)
            if condition:
                edit = self._conditional(commit, ticket, condition, index)
            elif update:
                edit = self._put(commit, update, index, top, earliest, born)
                ticket.earliest, ticket.latest = earliest, latest
            elif kind is KEY:
                edit = Edit(self._name_of(namespace, name), DROP, index)
            else:
                continue
            if edit.verb is DROP:
                self._date_drop(budget, commit, edit, latest)
            elif ticket.below_floor and (stamp := ticket.below_floor.get(target)):
                edit.terms = Terms(math.inf, b"", b"", if_live=True, seen=stamp, seen_live=True)
            size += len(edit.data)
            commit.edits.append(edit)
            edited.append(item)
        commit.prompt += size / _SLOWEST_FLOW
        commit.deadline += size / _SLOWEST_FLOW
        for _, ticket in items:
            ticket.allowance = commit.prompt - commit.sent
        return commit, edited

    def late(self, budget: Budget, items: Sequence[Item]) -> tuple[Commit, list[Item]]:
        """As `prompt`, for writes that were queued or are sent again. These never store a value."""
        floors, id = self._log.floors, self._remote.new_event_id()
        commit = Commit(id, [], [], floors.epoch, floors.top, set(), set(), self._clock.log_time())
        changes, edited = commit.changes, []
        indexes: dict[object, int] = {}
        for item in items:
            (kind, namespace, name), ticket = item
            for each in filter(None, (ticket.sparing, ticket)):
                index = indexes.setdefault((each, kind, namespace), len(changes))
                if index == len(changes):
                    changes.append(self._late_change(kind, namespace, each, id))
                changes[index].names.append(name)
                if kind is KEY and (
                    edit := self._late_edit(budget, commit, (item[0], each), index)
                ):
                    commit.edits.append(edit)
                    edited.append(item)
            for stamp in ticket.undo:
                commit.groups.add(group_of(Kind.CLEAR, namespace))
                terms = Terms(0, b"", b"", seen=stamp, seen_live=True)
                entry = self._name_of(namespace, name)
                commit.edits.append(Edit(entry, REWRITE, len(changes), terms=terms))
                changes.append(replace(changes[index], names=[name]))
                edited.append(item)
        return commit, edited

    def _begin(self, budget: Budget, items: Sequence[Item]) -> tuple[Commit, float, float]:
        """An empty commit, and the bounds of when the calls began on the log server's clock."""
        clock, floors = self._clock, self._log.floors
        first, last, allowance = math.inf, -math.inf, 0.0
        for _, ticket in items:
            if ticket.began < first:
                first = ticket.began
            if ticket.began > last:
                last = ticket.began
            if ticket.allowance > allowance:
                allowance = ticket.allowance
        id, now = self._remote.new_event_id(), clock.now()
        earliest, latest = clock.bounds(first)
        allowance = max(allowance, _LEAST_ALLOWANCE + _ROUND_TRIPS * (latest - earliest))
        commit = Commit(id, [], [], floors.epoch, floors.top, set(), set(), now + clock.offset)
        commit.sent = sent = clock.on_server(now)
        commit.prompt, commit.deadline, commit.late = sent + allowance, sent + budget.left, False
        return commit, earliest, latest + (last - first)

    def _put(
        self, commit: Commit, update: Update, index: int, top: int, stored_at: float, born: float
    ) -> Edit:
        space, parcel = update.space, update.parcel
        commit.groups.add(space.cleared)
        if parcel.tags:
            _rest_on(commit, parcel.tags)
        data, stay = space.stored(parcel, commit.epoch, top, born, commit.id, stored_at)
        return Edit(space.prefix + update.entry[2].encode(), PUT, index, data, stay)

    def _conditional(
        self, commit: Commit, ticket: Ticket, condition: Condition, index: int
    ) -> Edit:
        commit.groups.add(condition.cleared)
        if condition.tags:
            _rest_on(commit, condition.tags)
        commit.known = min(commit.known, condition.known if condition.epoch == commit.epoch else -1)
        edit = condition.edit
        edit.change = index
        if edit.verb is TOUCH:
            commit.touches = True
        elif edit.verb is DROP:
            ticket.attempt = commit.id + index.to_bytes(2)
        return edit

    def _late_change(self, kind: Kind, namespace: str, ticket: Ticket, id: bytes) -> Change:
        # A node that has never reached Redis does not know its clock, and so spares nothing.
        latest = min(self._queue.latest(ticket), 2.0**35)
        again = ticket.again
        if self._hides_from_old_nodes(kind, ticket.cause) and len(again) <= len(id):
            again = SPARING + (again or id)
        return Change(kind, namespace, [], again, ticket.cause, ticket.earliest, latest, True)

    def _late_edit(self, budget: Budget, commit: Commit, item: Item, index: int) -> Edit | None:
        (_, namespace, text), ticket = item
        name, change = self._name_of(namespace, text), commit.changes[index]
        if not ticket.ends_entries or self._has_run(ticket):
            return None
        edit = Edit(name, DROP, index, attempt=ticket.attempt, spares_durable=change.spares_durable)
        edit.own = change.earliest if ticket.cause == _SET else 0.0
        self._date_drop(budget, commit, edit, change.latest)
        return edit

    def _hides_from_old_nodes(self, kind: Kind, cause: int) -> bool:
        """Whether release 0.2 must not delete the entries when it sends the change again."""
        store = self._remote.store
        return kind is KEY and (cause >= _SET or (store.sharded and store.hides_shards))

    def _has_run(self, ticket: Ticket) -> bool:
        """Whether the log shows a `delete` whose reply was lost. A shard has its receipt."""
        if not ticket.attempt or self._remote.store.sharded:
            return False
        return self._log.position_of(ticket.attempt[:-2]) > self._log.floors.start

    def _name_of(self, namespace: str, text: str) -> bytes:
        space = self._spaces.get(namespace)
        return (space.prefix if space else self._remote.entry_prefix(namespace)) + text.encode()

    def _date_drop(self, budget: Budget, commit: Commit, edit: Edit, began: float) -> None:
        """Date a DROP. On a shard, also make it leave a *fence*: a lease in the entry's place.

        A node takes the fence over once it has heard the event. So no load begins between the drop
        and the event, when a node could still use inputs that the event invalidates.
        """
        edit.number = began
        if self._remote.store.sharded:
            stamp, until = record.fence_stamp(commit.id), commit.now + budget.left
            edit.data = record.pack_lease(stamp, until, commit.epoch, max(commit.known, 0), began)
            edit.milliseconds = max(math.ceil(budget.left * 1000), 1)


def _rest_on(commit: Commit, tags: Iterable[str]) -> None:
    """The commit is stale if a floor has risen that ends an entry with these tags."""
    for target in covering_tags(tags):
        if target[0] > Kind.TAG:
            commit.groups.add(group_of(target[0], target[1]))
        else:
            commit.tags.add(tag_of(target))
