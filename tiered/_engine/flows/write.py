"""Invalidations, writes and the ends of transactions."""

import threading
from collections.abc import Sequence

from tiered._base.call import Busy, Call
from tiered._base.runtime import Runtime
from tiered._engine import transactions
from tiered._engine.coherence.outbox import Ticket
from tiered._engine.flows.fill import fill
from tiered._engine.flows.request import Request, Want
from tiered._engine.loading.flights import Ending, Flight
from tiered._engine.node import Node
from tiered._engine.space import Parcel, Space
from tiered._engine.transactions import Transaction
from tiered._shared import events, record
from tiered._shared.events import Change, Kind, Target
from tiered._shared.protocol import Append


async def invalidate(node: Node, call: Call, targets: Sequence[Target]) -> bool:
    """Returns whether Redis acknowledged them. Otherwise they are queued, or await a commit."""
    return not _deferred(node, targets) and await send(node, call, targets)


async def send(node: Node, call: Call, targets: Sequence[Target]) -> bool:
    """Invalidate now, whatever transactions are open."""
    return not targets or await deliver(node, call, queue(node, targets))


async def commit(transaction: Transaction, call: Call, *, nested: bool = False) -> bool:
    """End the transaction and send its invalidations: if `nested`, with those around it."""
    node = transaction.node
    with node.lock:
        transaction.discard()
        targets = list(transaction.targets)
        if not targets:
            return True
        if nested and _deferred(node, targets):
            return False
        ticket = queue(node, targets)
    return await deliver(node, call, ticket)


def queue(node: Node, targets: Sequence[Target], *, repeat: bool = True) -> Ticket:
    """Apply invalidations on this node. `deliver` or `node.outbox.settle` must follow."""
    node.check_open()
    repeats: dict[float, list[Target]] = {}
    for target in targets:
        space = node.spaces.get(target[1])
        if space:
            space.counters.invalidations += 1
        # A tag reaches into every namespace.
        spaces = (space,) if space else () if target[1] else node.spaces.values()
        for each in spaces if repeat else ():
            if delay := each.settings.invalidate_again_after:
                repeats.setdefault(delay, []).append(target)
    for delay, some in repeats.items():
        node.outbox.repeat(some, delay)
    return node.outbox.add(targets)


async def deliver(node: Node, call: Call, ticket: Ticket) -> bool:
    try:
        reachable = node.is_trusted() or await node.regain_trust(call)
        return reachable and await node.outbox.deliver(call, ticket)
    finally:
        node.outbox.settle(ticket)


async def write(space: Space, runtime: Runtime, want: Want, parcel: Parcel) -> bool:
    """An invalidation that leaves a lease, then a fill: so a value is never replayed or late."""
    node = space.node
    request = Request(space, node.call(runtime), None)
    call = request.call
    target = (Kind.KEY, space.name, want.text)
    if _deferred(node, (target,)):
        return False
    if not space.enabled or space.bypassed:
        return await send(node, call, (target,))
    with node.lock:
        ticket = queue(node, (target,), repeat=False)
        own = node.outbox.history
        queued = own.tick

    def overtaken() -> bool:
        """By this node's later invalidation, in whichever order the two land.

        Another node's may be older than this call, however late it is heard: the log orders those.
        """
        return own.key_invalidated(space.name, want.text, queued) or own.tags_changed(
            parcel.tags, queued
        )

    lease = None
    try:
        try:
            reachable = node.is_trusted() or await node.regain_trust(call)
            if reachable and not space.shared:
                # With no copy in Redis, an earlier invalidation heard late would lose the value.
                await node.keeper.catch_up(call)
            with node.lock:
                if node.outbox.pending.get(target) is ticket and not overtaken():
                    want.flight = Flight(node.clock(), node.history.tick, threading.get_ident())
                    space.flights[want.text] = want.flight
                    floors = node.follower.floors
                    want.epoch, want.position = floors.epoch, floors.top
            if want.flight and reachable and space.shared:
                lease = node.leases.new(space.settings.max_load_time)
                lease.names[space.prefix + want.text.encode()] = False
                ticket.lease = record.pack_lease(
                    lease.stamp, lease.until, want.epoch, want.position
                )
            resent = node.store.resent
            delivered = reachable and await node.outbox.deliver(call, ticket)
        finally:
            node.outbox.settle(ticket)
        if want.flight:
            if ticket.resent:  # By the outbox, which the store's count does not show.
                resent = -1
            leased = delivered and lease and await node.leases.secure(call, lease, resent)
            if leased and not overtaken():
                want.lease = lease
                if want.epoch == node.follower.floors.epoch:
                    want.position = max(want.position, ticket.position)
            await fill(request, [(want, parcel)])
        return delivered
    finally:
        request.end_flights((want,), Ending.RETRY)
        if lease:
            node.leases.abandon(lease)


async def notify(node: Node, call: Call, namespace: str, name: str) -> None:
    """Tell every node's observers to look at a blob. One attempt: raises `Busy`."""
    if node.breaker.down:
        raise Busy
    payload = events.pack_changes([Change(Kind.NOTICE, namespace, [name])])
    await node.store.append(call, Append(node.new_mark(), payload, {}, (), ()))


def _deferred(node: Node, targets: Sequence[Target]) -> bool:
    """Note the targets in the open transactions. Returns whether they must wait for one."""
    deferred = False
    for transaction in transactions.open_on(node):
        # One that has not written yet may be about to, so its end sends them once more.
        deferred |= transaction.touch(targets) and transaction.writing
    return deferred
