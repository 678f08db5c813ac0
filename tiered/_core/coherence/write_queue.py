"""The record of this node's writes that Redis has not acknowledged.

An invalidation becomes *pending* before it is sent. Reads of what is pending stay away from Redis,
which may still hold the old value. It stops being pending only after Redis has acknowledged it and
its floor is known here, so there is no moment at which the old value can come back. A lost reply
leaves it pending, and the heartbeat sends it again.

A caller applies its write to the local tier while Redis is busy with the request. Until then it is
*unapplied*, and whatever depends on its order with other changes calls `apply_queued` first.

`sender` puts it on the wire, and `retries` has the heartbeat's part.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tiered._base.budget import Budget
from tiered._core.coherence import backlog
from tiered._core.coherence.ticket import Item, Rival, Ticket
from tiered._core.hooks import Observers
from tiered._core.pulse import Pulse
from tiered._core.space import Update
from tiered._core.spaces import Spaces
from tiered._core.targets import covering_tags, first_among
from tiered._store.events import KEY, SPARE_DURABLE, Cause, Change, Kind, Target


class WriteQueue:
    def __init__(self, spaces: Spaces, observers: Observers, pulse: Pulse) -> None:
        self._spaces = spaces
        self._observers = observers
        self._pulse = pulse
        self._lock, self._clock = spaces.lock, spaces.clock
        self.pending: OrderedDict[Target, Ticket] = OrderedDict()
        # By key, the `set`s whose values Redis has not yet stored.
        self.storing: dict[Target, list[Ticket]] = {}
        # For each clear or tag's invalidation under way, the values that were set behind it.
        self._followers: dict[Ticket, list[Update]] = {}
        self.unapplied: dict[Ticket, None] = {}
        # The ids of the events being sent. They are applied already, so the listener skips them.
        self.on_the_wire: set[bytes] = set()
        self._repeats = backlog.Repeats()
        # Since when the heartbeat has had writes to retry, and whether a caller waits for them.
        self.stuck_since: float | None = None
        self._urgent = False
        self._collapsed = 0

    @property
    def outstanding(self) -> int:
        return len(self.pending) + len(self._repeats)

    def add(self, ticket: Ticket) -> None:
        """Queue and apply. The caller must then `settle` the ticket."""
        with self._lock:
            self.enqueue(ticket)
            self.apply_queued()

    def enqueue(self, ticket: Ticket) -> None:
        """As `add`, and leave it unapplied."""
        with self._lock:
            if ticket.rivals:
                self.give_way(ticket)
            contested = False
            for target in ticket.owed:
                if target in self.pending:  # It waits for the same `set` as the write it replaces.
                    ticket.behind = self.pending[target].behind or ticket.behind
                self.pending[target] = ticket
                if target[0] is not KEY:
                    self._followers[ticket] = []
                if self.storing and (target[0] is not KEY or target in self.storing):
                    contested = True
            if contested:
                self.apply_queued()
                for change in backlog.changes_of(ticket.owed):
                    self.overtake(change, ticket)
            for update in ticket.updates:
                if not (ticket.rivals and update.target in ticket.rivals):
                    self.watch(ticket, update.target)
                for earlier, followers in self._followers.items() if self._followers else ():
                    if earlier is not ticket and ticket.owed.get(update.entry):
                        followers.append(update)
            self.unapplied[ticket] = None
            ticket.queued = True

    def apply_queued(self) -> None:
        """Apply the queued writes locally. No two conflict, so all drops can come first."""
        with self._lock:
            tickets, now = [*self.unapplied], self._clock.now()
            targets: list[Target] = []
            for ticket in tickets:
                targets += ticket.owed
            for change in backlog.changes_of(targets):
                self.apply(change)
            for ticket in tickets:
                for update in ticket.updates:
                    if not (ticket.rivals and update.target in ticket.rivals):
                        update.keep(now)
                self.unapplied.pop(ticket, None)

    def apply(self, change: Change) -> None:
        """Under the lock, for a change of this node's own."""
        for observer in self._observers.of_changes:
            observer.changed(change, None)
        self._spaces.apply(change)

    def watch(self, ticket: Ticket, target: Target) -> None:
        """From now on, note later calls that overwrite the ticket's value. Needs the lock."""
        tickets = self.storing.setdefault(target, [])
        if ticket not in tickets:
            tickets.append(ticket)

    def overtake(self, change: Change, own: Ticket | None = None) -> None:
        """Mark the `set`s under way that this later change overtakes. Needs the lock."""
        if not (rival := _rival_of(change, own)):
            return
        values = (each for tickets in self.storing.values() for t in tickets for each in t.updates)
        for key in _keys_ended_by(change, values):
            for ticket in self.storing.get(key, ())[:]:
                if change.spares_durable and ticket.cause != Cause.SET:
                    continue  # It ends no session, so a session's save must still be made.
                if own:
                    is_later = own is not ticket and own.began >= ticket.began
                else:
                    is_later = not change.latest or change.earliest > self.latest(ticket)
                if is_later:
                    self._lose_to(rival, ticket, key)
                    if own and change.kind is KEY:
                        own.behind = (ticket if ticket.tried else ticket.behind) or own.behind

    def overtake_cancelled(self) -> None:
        """The node has skipped events, and one may be a later call's. Needs the lock."""
        for key, tickets in [*self.storing.items()]:
            for ticket in [each for each in tickets if each.handed_over]:
                self._lose_to(Rival.WIDE, ticket, key)

    def give_way(self, ticket: Ticket) -> None:
        """Drop the ticket's values that a later call has overtaken. Needs the lock."""
        for update in ticket.updates:
            rival = ticket.rivals and ticket.rivals.get(update.target)
            if not rival or update.entry not in ticket.owed or update.entry in ticket.deferred:
                continue
            if rival is Rival.WIDE and ticket.eager:
                ticket.defer(update.entry)
            else:
                ticket.refused |= rival is Rival.DELETE
                self.release(update.entry, ticket)

    def latest(self, ticket: Ticket) -> float:
        """The latest server time at which the ticket's call can have begun, or infinity."""
        if not ticket.latest:
            earliest, latest = self._clock.bounds(ticket.began)
            if latest == math.inf:
                return latest
            ticket.earliest, ticket.latest = earliest, latest
        return ticket.latest

    def repeat(self, targets: Sequence[Target], delay: float) -> None:
        """Invalidate them again after the delay."""
        with self._lock:
            self._repeats.add(targets, delay, self._clock.now())
        # The heartbeat's pause was chosen before there was any repeat to wake for.
        if delay < self._pulse.interval and len(self._repeats) == len(targets):
            self._pulse.nudge()

    def blocking(self, targets: Iterable[Target]) -> Ticket | None:
        return first_among(self.pending, targets)

    def will_end(self, tags: Iterable[str], stored_at: float, durable: bool) -> bool:
        """Whether a pending write may end an entry with these tags."""
        for target in covering_tags(tags, stored=bool(stored_at)):
            if ticket := self.blocking([target]):
                # Only a late write spares values. The floor of any key or any tag has no date.
                is_dated = ticket.settled.fired and (target[2] or target[0] > Kind.TAG)
                if not is_dated or any(
                    stored_at <= self.latest(each) and not (durable and each.cause in SPARE_DURABLE)
                    for each in filter(None, (ticket, ticket.sparing))
                ):
                    return True
        return False

    async def hurry(self, budget: Budget) -> None:
        """Wait until the heartbeat has tried to send what is queued."""
        self._urgent = True
        # It sends them after one heartbeat has reached the log's head, and before the next.
        if await self._pulse.catch_up(budget):
            await self._pulse.catch_up(budget)

    def owes(self, ticket: Ticket) -> bool:
        return any(self.pending.get(target) is ticket for target in ticket.owed.copy())

    def settle(self, ticket: Ticket) -> None:
        """Hand what is left of the ticket to the heartbeat."""
        ticket.attended = False
        with self._lock:
            if ticket.owed and not ticket.queued:
                self._queue_unfinished(ticket)
            if ticket in self.unapplied:
                self.apply_queued()
            for update in ticket.updates:
                self._unwatch(ticket, update.target)
            if (followers := self._followers.pop(ticket, None)) and ticket.tried:
                self._drop_covered(followers, ticket)
            ticket.updates, ticket.condition, ticket.behind = (), None, None
            if stuck := ticket.queued and ticket.owed and self.owes(ticket):
                ticket.owed = dict.fromkeys(ticket.owed)
                self.latest(ticket)
                ticket.settled.fired = True
                self._note_stuck()
        if stuck:
            self._pulse.nudge()
        ticket.settled.fire()

    def release(self, target: Target, ticket: Ticket) -> None:
        """Remove the ticket from the pending writes. Needs the lock."""
        if self.pending.get(target) is ticket:
            del self.pending[target]
        ticket.owed.pop(target, None)

    def items(self, *, settled_only: bool = False) -> list[Item]:
        with self._lock:
            items = [i for i in self.pending.items() if i[1].settled.fired or not settled_only]
            if not items:
                self.stuck_since = None
            return items

    def adopt(self, began_before: float) -> None:
        """Settle the tickets that a stopped or interrupted caller has left behind."""
        with self._lock:
            oldest = next(iter(self.pending.values()), None)
            if oldest is None or not (oldest.began < began_before or self.stuck_since):
                return
            for ticket in dict.fromkeys(self.pending.values()):
                overdue = ticket.began < began_before and not ticket.settled.fired
                if overdue and not ticket.needs_its_caller:
                    ticket.refused |= bool(ticket.updates)
                    self.settle(ticket)

    def collapse(self, keep: int) -> None:
        """Replace all but about `keep` queued writes with clears. Deletes go last."""
        with self._lock:
            for rank in range(3):
                queued = self._unattended()
                lesser = [target for target, ticket in queued if self._rank(target, ticket) <= rank]
                self._widen(*backlog.collapse(lesser, len(queued) - keep))

    def take_collapsed(self) -> int:
        with self._lock:
            collapsed, self._collapsed = self._collapsed, 0
        return collapsed

    def take_urgency(self) -> bool:
        urgent, self._urgent = self._urgent, False
        return urgent

    def queue_repeats(self, *, everything: bool = False) -> None:
        with self._lock:
            if due := self._repeats.take_due(math.inf if everything else self._clock.now()):
                self._queue_late(Ticket.of(due, Cause.REPEAT, self._clock.now()), apply=True)

    def next_repeat(self) -> float:
        with self._lock:
            return self._repeats.next_due()

    def send_again(self, changes: Iterable[Change], *, apply: bool = False) -> None:
        """Under the lock: Redis may have lost these, as in a new epoch. Oldest first."""
        for change in changes:
            targets = [(change.kind, change.namespace, name) for name in change.names]
            ticket = Ticket.of(targets, change.cause, self._clock.now())
            ticket.earliest, ticket.latest = change.earliest, change.latest
            ticket.again = change.again
            self._queue_late(ticket, apply=apply)
        if self.pending:
            self._urgent = True
            self._note_stuck()

    def sent_by_another(self, change: Change) -> None:
        """Under the lock: another witness has sent it again, so this one need not."""
        for name in change.names:
            target = change.kind, change.namespace, name
            ticket = self.pending.get(target)
            if (
                ticket
                and ticket.again
                and ticket.again.endswith(change.first_event)
                and (change.ends_entries or not ticket.ends_entries)
                and not (ticket.tried or ticket.sparing)
            ):
                del self.pending[target]

    def after_fork(self) -> None:
        """The child keeps what is pending, since it must not read the old values either."""
        self.apply_queued()
        self.storing, self._followers, self.on_the_wire = {}, {}, set()
        for target, ticket in [*self.pending.items()]:
            if ticket.needs_its_caller:  # Its caller is a thread of the parent process.
                del self.pending[target]
            ticket.settled.wakers.clear()
            ticket.settled.fire()
        if self.pending:
            self._note_stuck()

    def _drop_covered(self, followers: list[Update], ticket: Ticket) -> None:
        """These values may have reached Redis before the ticket, which has then ended them."""
        self.apply_queued()
        for wide in backlog.changes_of(t for t in ticket.targets if t[0] is not KEY):
            for change in backlog.changes_of(_keys_ended_by(wide, followers)):
                self.apply(change)

    def _lose_to(self, rival: Rival, ticket: Ticket, key: Target) -> None:
        ticket.rivals = ticket.rivals or {}
        ticket.rivals[key] = rival
        self._unwatch(ticket, key)

    def _unwatch(self, ticket: Ticket, target: Target) -> None:
        tickets = self.storing.get(target)
        if tickets and ticket in tickets:
            tickets.remove(ticket)
            if not tickets:
                del self.storing[target]

    def _queue_unfinished(self, ticket: Ticket) -> None:
        if ticket.eager:
            self.enqueue(ticket)
        elif ticket.unanswered or ticket.deferred:  # Redis may have changed the entry.
            self._queue_late(ticket, apply=True)

    def _queue_late(self, ticket: Ticket, *, apply: bool) -> None:
        """Queue a late write. Two for one key merge into one that drops all that either would."""
        ticket.queued = ticket.settled.fired = True
        for target in ticket.owed:
            other = self.pending.get(target)
            if not other:
                self.pending[target] = ticket
            elif other.settled.fired or self._reach(other) < self._reach(ticket):
                self._merge(target, ticket, other)
        for change in backlog.changes_of(ticket.owed) if apply else ():
            self.apply(change)
        self._note_stuck()

    def _merge(self, target: Target, ticket: Ticket, other: Ticket) -> None:
        further = max(ticket, other, key=self._reach)
        began = ticket.began if further.latest else further.began
        self.pending[target] = merged = Ticket.of([target], further.cause, began)
        merged.earliest, merged.latest = further.earliest, further.latest
        # A node that has applied only the earlier one must not take this for a repeat.
        merged.again = ticket.again and other.again and max(ticket, other, key=self.latest).again
        merged.attempt, merged.undo = further.attempt, other.undo + ticket.undo
        merged.queued = merged.settled.fired = True
        # An overflow or a repeat spares other values than a call does, so both are sent.
        parts = ticket, other, ticket.sparing, other.sparing
        sparing = [each for each in parts if each and each.cause in SPARE_DURABLE]
        if sparing and further.cause not in SPARE_DURABLE:
            merged.sparing = max(sparing, key=self.latest)

    def _reach(self, ticket: Ticket) -> tuple[bool, bool, float]:
        return ticket.ends_entries, ticket.cause not in SPARE_DURABLE, self.latest(ticket)

    def _rank(self, target: Target, ticket: Ticket) -> int:
        """Lower ranks are replaced first, since an overflow's clear deletes no session or lock."""
        space = self._spaces.get(target[1])
        return 2 if space and space.is_session(target[2]) else ticket.cause == Cause.DELETE

    def _widen(self, narrow: list[Target], wide: set[Target]) -> None:
        """Replace the narrow targets with the wide ones. This node has applied the narrow, and
        keeps its other values."""
        began = max((self.pending[target].began for target in narrow), default=0.0)
        for target in sorted(wide):
            ticket = Ticket.of([target], Cause.OVERFLOW, began)
            ticket.queued = ticket.settled.fired = True
            self._merge(target, ticket, self.pending.get(target, ticket))
        for target in narrow:
            if target not in wide:
                del self.pending[target]
        self._collapsed += len(narrow)

    def _unattended(self) -> list[Item]:
        return [item for item in self.pending.items() if not item[1].needs_its_caller]

    def _note_stuck(self) -> None:
        if self.stuck_since is None:
            self.stuck_since = self._clock.now()
        if (
            len(self.pending) > backlog.MAX_TARGETS
            and len(self._unattended()) > backlog.MAX_TARGETS
        ):
            self.collapse(backlog.MAX_TARGETS // 2)


def _keys_ended_by(change: Change, values: Iterable[Update]) -> list[Target]:
    """The keys that it names, or those of the values that it covers."""
    ended = {(change.kind, change.namespace, name): True for name in change.names}
    if change.kind is KEY:
        return [*ended]
    if change.kind is Kind.CLEAR_ABSENT:
        values = (each for each in values if not each.parcel.kind & 1)
    return [each.target for each in set(values) if first_among(ended, each.covered_by())]


def _rival_of(change: Change, own: Ticket | None) -> Rival | None:
    """How a later change affects a `set` under way. `own`: its ticket, if made on this node."""
    is_undated_repeat = change.again and not change.latest
    if is_undated_repeat or not (change.ends_entries or change.cause == Cause.SAVE):
        return None
    if change.kind is not KEY:
        return None if change.kind is Kind.NOTICE else Rival.WIDE
    # Release 0.2 does not say when its call began, nor whether it was a `delete`.
    cause = own.cause if own else change.cause if change.latest else Cause.DELETE
    return Rival.DELETE if cause == Cause.DELETE else Rival.OVERWRITE
