"""Turns pending invalidations into events, and lets callers who write at once share one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiered._base.call import Busy, Call
from tiered._base.runtime import Signal
from tiered._engine.coherence import backlog
from tiered._shared import events
from tiered._shared.events import Kind, Target
from tiered._shared.protocol import Append

if TYPE_CHECKING:
    from tiered._engine.coherence.outbox import Item, Ticket
    from tiered._engine.node import Node

TARGETS_AN_EVENT = 500
# How long a batch waits for the one on the wire.
_GATHER = 0.02


class _Batch:
    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self.done = Signal()


class Sender:
    """With `last`, no heartbeat will follow and the call's time is never renewed."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._on_the_wire: _Batch | None = None
        self._forming: _Batch | None = None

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

    async def send_all(self, call: Call, items: list[Item], *, last: bool = False) -> set[Target]:
        missed: set[Target] = set()
        for start in range(0, len(items), TARGETS_AN_EVENT):
            if start and not last:
                call.left = call.timeout  # A long job is not an unresponsive Redis.
            missed |= await self.send(call, items[start : start + TARGETS_AN_EVENT], last=last)
        return missed

    async def send(self, call: Call, items: list[Item], *, last: bool = False) -> set[Target]:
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
                node.outbox.note_logged(backlog.Delivery(sent, mark, receipt.position, changes))
            elif not last:
                # Redis and this node disagree on the epoch, so this event may be on a server
                # that no one follows. All stays pending until a heartbeat has settled that.
                node.keeper.nudge()
                return missed
            node.outbox.release(items, receipt.position, missed)
        return missed

    async def _attempt(self, call: Call, tickets: list[Ticket]) -> None:
        if self._node.breaker.down:
            return
        items = [(target, ticket) for ticket in tickets for target in ticket.targets]
        try:
            missed = await self.send_all(call, items)
        except Busy as error:
            self._node.fail(error)
            return
        for ticket in tickets:
            ticket.delivered = ticket.delivered or missed.isdisjoint(ticket.targets)
