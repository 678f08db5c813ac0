"""The only way out for an invalidation, healthy or not.

In one step under the node's lock, an invalidation is applied here and becomes *pending*. Reads of
what is pending stay away from Redis, which may still hold the old value. It stops being pending
only after Redis has acknowledged it and its floor is known here, so there is no moment at which
the old value can come back. A lost reply leaves it pending, and the keeper sends it again.
"""

from __future__ import annotations

import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tiered._base.call import Busy, Call
from tiered._base.runtime import Runtime, Signal
from tiered._engine.coherence import backlog
from tiered._engine.coherence.marks import History
from tiered._shared import events
from tiered._shared.events import EVERY_TAG, Kind, Target
from tiered._shared.protocol import Append

if TYPE_CHECKING:
    from tiered._engine.node import Node

TARGETS_AN_EVENT = 500
ALERT_AFTER = 10.0
# How long a batch waits for the one on the wire.
_GATHER = 0.02
_FIRST_RETRY = 0.05
_LONGEST_RETRY = 5.0


class Ticket:
    """One call's invalidations."""

    __slots__ = ("again", "delivered", "lease", "position", "resent", "settled", "targets")

    def __init__(self, targets: Sequence[Target], again: bytes = b"") -> None:
        self.targets = targets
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


class _Batch:
    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self.done = Signal()


class Outbox:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.pending: OrderedDict[Target, Ticket] = OrderedDict()
        # This node's own invalidations, whose order the log does not decide.
        self.history = History()
        self._recent = backlog.Recent()
        self._repeats = backlog.Repeats()
        self._on_the_wire: _Batch | None = None
        self._forming: _Batch | None = None
        self._stuck_since: float | None = None
        self._retry_at = -math.inf
        self._backoff = _FIRST_RETRY
        self._opened = 0
        self._alerted = False
        self._collapsed = 0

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
        with self._node.lock:
            self._repeats.add(targets, delay, self._node.clock())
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

    async def deliver(self, call: Call, ticket: Ticket) -> bool:
        """One attempt. Tickets that arrive while a batch is on the wire share the next event."""
        node = self._node
        if call.runtime.stalls_a_loop() or len(ticket.targets) > TARGETS_AN_EVENT:
            await self._attempt(call, [ticket])
            return ticket.delivered
        with node.lock:
            ahead, batch = self._on_the_wire, self._forming
            leads = batch is None
            if batch is None:
                batch = self._forming = _Batch()
            batch.tickets.append(ticket)
        if not leads:
            # The leader may be cancelled, or its loop stalled, so half the time is kept back.
            await node.wait_for_redis(call, batch.done, call.left / 2)
            if not ticket.delivered:
                ticket.resent = True
                await self._attempt(call, [ticket])
            return ticket.delivered
        try:
            if ahead:
                await node.wait_for_redis(call, ahead.done, _GATHER)
            with node.lock:
                self._forming, self._on_the_wire = None, batch
            await self._attempt(call, batch.tickets)
        finally:
            with node.lock:
                if self._forming is batch:
                    self._forming = None
                if self._on_the_wire is batch:
                    self._on_the_wire = None
            batch.done.fire()
        return ticket.delivered

    def settle(self, ticket: Ticket) -> None:
        """Hand what is left of the ticket to the keeper."""
        ticket.lease = b""
        ticket.settled.fire()
        if any(self.pending.get(target) is ticket for target in ticket.targets):
            with self._node.lock:
                self._note_stuck()
            self._node.keeper.nudge()

    async def retry(self, runtime: Runtime, *, now: bool = False) -> bool:
        """The keeper sends for one heartbeat's time. Returns whether it had to stop early."""
        node = self._node
        began = node.clock()
        # A new connection may be to the shard that was dead.
        now |= node.store.opened != self._opened
        if self._stuck_since is None or (began < self._retry_at and not now):
            return False
        self._opened = node.store.opened
        with node.lock:
            items = [item for item in self.pending.items() if item[1].settled.fired]
        self._backoff = min(self._backoff * 2, _LONGEST_RETRY)
        self._retry_at = began + self._backoff * node.host.random.uniform(0.5, 1)
        for start in range(0, len(items), TARGETS_AN_EVENT):
            if start and node.clock() - began > node.keeper.interval:
                if len(self.pending) < len(items):
                    self._retry_at = -math.inf
                return True
            await self._send(node.call(runtime), items[start : start + TARGETS_AN_EVENT])
        with node.lock:
            if not any(ticket.settled.fired for ticket in self.pending.values()):
                self._stuck_since, self._alerted = None, False
                self._retry_at, self._backoff = -math.inf, _FIRST_RETRY
        return False

    async def flush(self, runtime: Runtime) -> None:
        """The last attempt of a node that closes or a process that ends, even in an outage."""
        node = self._node
        self.queue_repeats(everything=True)
        call = node.call(runtime)
        with node.lock:
            items = list(self.pending.items())
        try:
            while items and call.left > call.timeout / 2:
                await self._send(call, items[:TARGETS_AN_EVENT], last=True)
                del items[:TARGETS_AN_EVENT]
            if items:
                # There is time for about one more event, and a clear is better than a loss.
                with node.lock:
                    self._collapse(TARGETS_AN_EVENT // 2)
                    items = list(self.pending.items())
                await self._send_all(call, items, last=True)
        except Busy as error:
            node.fail(error)

    def queue_repeats(self, *, everything: bool = False) -> None:
        with self._node.lock:
            if due := self._repeats.take_due(math.inf if everything else self._node.clock()):
                self.add(due).settled.fire()
                self._note_stuck()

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
            self._retry_at = -math.inf
            self._note_stuck()

    def restore_floors(self) -> None:
        """Under the lock, when the node's floors were read anew within one epoch."""
        for delivery in self._recent.deliveries:
            self._note_floors(delivery.changes, delivery.position)

    def tend(self) -> None:
        node = self._node
        with node.lock:
            now = node.clock()
            # From the last good heartbeat: what was recent when an outage began stays so.
            self._recent.prune(min(now, node.trusted_until))
            collapsed, self._collapsed = self._collapsed, 0
            stuck = self._stuck_since is not None and now - self._stuck_since >= ALERT_AFTER
        if collapsed:
            message = f"{collapsed} undelivered invalidations were too many, and became a clear"
            node.alerts.emit("outbox_overflow", logging.WARNING, message)
        if stuck and not self._alerted:
            self._alerted = True
            self.alert(f"have been undelivered for {ALERT_AFTER:g} s")

    def alert(self, what_happened: str) -> None:
        if count := len(self.pending):
            message = f"{count} invalidations {what_happened}: other nodes may serve old values"
            self._node.alerts.emit("undelivered", logging.ERROR, message)

    def after_fork(self) -> None:
        """The child keeps what is pending, since it must not read the old values either."""
        self._on_the_wire = self._forming = None
        for ticket in self.pending.values():
            ticket.lease, ticket.settled = b"", Signal()
            ticket.settled.fire()
        if self.pending:
            self._note_stuck()

    def _note_stuck(self) -> None:
        if self._stuck_since is None:
            self._stuck_since = self._node.clock()
        if len(self.pending) > backlog.MAX_TARGETS:
            self._collapse(backlog.MAX_TARGETS // 2)

    def _collapse(self, keep: int) -> None:
        # Not applied here: this node has applied each of them, and needs its other values.
        narrow, wide = backlog.collapse(self.pending, keep)
        ticket = Ticket(tuple(wide))
        ticket.settled.fire()
        self.pending.update(dict.fromkeys(sorted(wide), ticket))
        for target in narrow:
            if target not in wide:
                del self.pending[target]
        self._collapsed += len(narrow)

    async def _attempt(self, call: Call, tickets: list[Ticket]) -> None:
        if self._node.breaker.down:
            return
        items = [(target, ticket) for ticket in tickets for target in ticket.targets]
        try:
            missed = await self._send_all(call, items)
        except Busy as error:
            self._node.fail(error)
            return
        for ticket in tickets:
            ticket.delivered = ticket.delivered or missed.isdisjoint(ticket.targets)

    async def _send_all(self, call: Call, items: list[Item], *, last: bool = False) -> set[Target]:
        missed: set[Target] = set()
        for start in range(0, len(items), TARGETS_AN_EVENT):
            if start and not last:
                call.left = call.timeout  # A long job is not an unresponsive Redis.
            missed |= await self._send(call, items[start : start + TARGETS_AN_EVENT], last=last)
        return missed

    async def _send(self, call: Call, items: list[Item], *, last: bool = False) -> set[Target]:
        """Send one event. Returns the keys whose shard was out of reach."""
        node = self._node
        changes = backlog.changes_of((target, ticket.again) for target, ticket in items)
        names: dict[bytes, Item] = {}
        groups, tags = [], []
        for item in items:
            kind, namespace, name = item[0]
            if kind is Kind.KEY:
                names[node.entry_prefix(namespace) + name.encode()] = item
            elif kind is Kind.TAG:
                tags.append(name)
            else:
                groups.append(events.group_of(kind, namespace))
        leases = {name: ticket.lease for name, (_, ticket) in names.items()}
        mark, sent = node.new_mark(), node.clock()
        append = Append(mark, events.pack_changes(changes), leases, groups, tags)
        receipt = await node.store.append(call, append)
        missed = {names[name][0] for name in receipt.missed}
        with node.lock:
            if receipt.epoch == node.follower.floors.epoch:
                self._note_floors(changes, receipt.position)
                node.follower.expect(mark, receipt.position)
                self._recent.add(backlog.Delivery(sent, mark, receipt.position, changes))
            elif not last:
                # Redis and this node disagree on the epoch, so this event may be on a server
                # that no one follows. All stays pending until a heartbeat has settled that.
                node.keeper.nudge()
                return missed
            for target, ticket in items:
                ticket.position = ticket.position or receipt.position
                if self.pending.get(target) is ticket:
                    if target in missed:
                        self.pending.move_to_end(target)  # A dead shard holds up no other.
                    else:
                        del self.pending[target]
        return missed

    def _note_floors(self, changes: list[events.Change], position: int) -> None:
        for change in changes:
            self._node.follower.floors.note(change.kind, change.namespace, change.names, position)
