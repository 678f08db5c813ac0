"""The only way out for an invalidation, healthy or not.

In one step under the node's lock, an invalidation is applied here and becomes *pending*. Reads of
what is pending stay away from Redis, which may still hold the old value. It stops being pending
only after Redis has acknowledged it and its floor is known here, so there is no moment at which
the old value can come back. A lost reply leaves it pending, and the keeper sends it again.

This is the record of what is pending. `sender` puts it on the wire, and `retries` has the rest.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from tiered._base.call import Call
from tiered._base.runtime import Signal
from tiered._engine.coherence import backlog
from tiered._engine.coherence.marks import History
from tiered._engine.coherence.sender import Sender
from tiered._shared.events import EVERY_TAG, Kind, Target

if TYPE_CHECKING:
    from tiered._engine.node import Node


class Ticket:
    """One call's invalidations."""

    __slots__ = ("again", "delivered", "lease", "position", "resent", "settled", "targets")

    def __init__(self, targets: Sequence[Target], again: bytes = b"") -> None:
        self.targets = targets
        # When sent again in a new epoch: the mark of the event that first carried it.
        self.again = again
        # What a `set` leaves in the entry's place. Only its own attempt sends it.
        self.lease = b""
        self.delivered = False
        # A first copy of its lease may still be on its way.
        self.resent = False
        # Of its event in the log, once that is acknowledged.
        self.position = 0
        # Fires when its caller is done with it. What is pending then is the keeper's to send.
        self.settled = Signal()


Item = tuple[Target, Ticket]


class Outbox:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.pending: OrderedDict[Target, Ticket] = OrderedDict()
        # This node's own invalidations, whose order the log does not decide.
        self.history = History()
        self._recent = backlog.Recent()
        self._repeats = backlog.Repeats()
        self.sender = Sender(node)

    @property
    def outstanding(self) -> int:
        return len(self.pending) + len(self._repeats)

    def add(self, targets: Sequence[Target]) -> Ticket:
        """Apply and queue. The caller must then `deliver` or `settle` the ticket."""
        node = self._node
        ticket = Ticket(targets)
        with node.lock:
            self.pending.update(dict.fromkeys(targets, ticket))
            for change in backlog.changes_of((target, b"") for target in targets):
                for observer in node.observers:
                    observer.changed(change, None)
                node.apply(change)
                self.history.note(change.kind, change.namespace, change.names)
        return ticket

    def repeat(self, targets: Sequence[Target], delay: float) -> None:
        """Invalidate them again after the delay."""
        with self._node.lock:
            self._repeats.add(targets, delay, self._node.clock())
        # The keeper's pause was chosen before there was any repeat to wake for.
        if delay < self._node.keeper.interval and len(self._repeats) == len(targets):
            self._node.keeper.nudge()

    def blocking(self, namespace: str, text: str, tags: tuple[str, ...]) -> Ticket | None:
        """A pending ticket that may cover the entry."""
        get = self.pending.get
        return (
            get((Kind.KEY, namespace, text))
            or get((Kind.CLEAR, namespace, ""))
            or get((Kind.CLEAR_ABSENT, namespace, ""))
            or self.blocking_tags(tags)
        )

    def blocking_tags(self, tags: tuple[str, ...]) -> Ticket | None:
        for tag in tags:
            if ticket := self.pending.get((Kind.TAG, "", tag)):
                return ticket
        return self.pending.get(EVERY_TAG) if tags else None

    def owes(self, ticket: Ticket) -> bool:
        return any(self.pending.get(target) is ticket for target in ticket.targets)

    def deliver(self, call: Call, ticket: Ticket) -> Coroutine[Any, Any, bool]:
        """The caller's one attempt. `settle` must follow."""
        return self.sender.deliver(call, ticket)

    def settle(self, ticket: Ticket) -> None:
        """Hand what is left of the ticket to the keeper."""
        ticket.lease = b""
        ticket.settled.fire()
        if self.owes(ticket):
            with self._node.lock:
                self._node.retries.begin()
            self._node.keeper.nudge()

    def note_logged(self, delivery: backlog.Delivery) -> None:
        """Under the lock, before `release`: the log that this node follows has the event."""
        self._note_floors(delivery)
        self._node.follower.expect(delivery.mark, delivery.position)
        self._recent.add(delivery)

    def release(self, items: list[Item], position: int, missed: set[Target]) -> None:
        """Under the lock: these are pending no more, but for those whose shard missed them."""
        for target, ticket in items:
            ticket.position = ticket.position or position
            if self.pending.get(target) is ticket:
                if target in missed:
                    self.pending.move_to_end(target)  # A dead shard holds up no other.
                else:
                    del self.pending[target]

    def collapse(self, keep: int) -> int:
        """Under the lock: trade all but about `keep` for wider ones. Returns how many went."""
        # Not applied here: this node has applied each of them, and needs its other values.
        narrow, wide = backlog.collapse(self.pending, keep)
        ticket = Ticket(tuple(wide))
        ticket.settled.fire()
        self.pending.update(dict.fromkeys(sorted(wide), ticket))
        for target in narrow:
            if target not in wide:
                del self.pending[target]
        return len(narrow)

    def queue_repeats(self, *, everything: bool = False) -> None:
        with self._node.lock:
            if due := self._repeats.take_due(math.inf if everything else self._node.clock()):
                self.add(due).settled.fire()
                self._node.retries.begin()

    def next_repeat(self) -> float:
        with self._node.lock:
            return self._repeats.next_due()

    def queue_recent(self) -> None:
        """Under the lock, in a new epoch: Redis may have acknowledged these and lost them."""
        for target, again in self._recent:
            if target not in self.pending:
                self.pending[target] = ticket = Ticket((target,), again)
                ticket.settled.fire()
        self._recent = backlog.Recent()
        if self.pending:
            self._node.retries.begin(at_once=True)

    def restore_floors(self) -> None:
        """Under the lock, when the node's floors were read anew within one epoch."""
        for delivery in self._recent.deliveries:
            self._note_floors(delivery)

    def prune_recent(self) -> None:
        node = self._node
        with node.lock:
            # From the last good heartbeat: what was recent when an outage began stays so.
            self._recent.prune(min(node.clock(), node.trusted_until))

    def after_fork(self) -> None:
        """The child keeps what is pending, since it must not read the old values either."""
        self.sender = Sender(self._node)
        for ticket in self.pending.values():
            ticket.lease, ticket.settled = b"", Signal()
            ticket.settled.fire()
        if self.pending:
            self._node.retries.begin()

    def _note_floors(self, delivery: backlog.Delivery) -> None:
        floors = self._node.follower.floors
        for change in delivery.changes:
            floors.note(change.kind, change.namespace, change.names, delivery.position)
