"""What a read does about the keys that Redis lacks: lease and load them, or wait for who does."""

from tiered._base.call import Busy
from tiered._engine.flows import local
from tiered._engine.flows.ask import Reading, ask
from tiered._engine.flows.load import load
from tiered._engine.flows.request import Request, Want
from tiered._engine.loading.leases import Lease
from tiered._shared import record
from tiered._shared.protocol import Action, Swap
from tiered._shared.record import Record

# Waiters are woken by pub/sub. This is for a lost message or a dead holder.
_POLL = 0.5
_SHORTEST_POLL = 0.005


async def lead(request: Request, wants: list[Want]) -> list[Want]:
    """For the leader of the wants' flights: read, load or wait. Returns those that start over."""
    space = request.space
    leases = space.node.leases
    again: list[Want] = []
    while wants:
        lease, resent = leases.new(space.settings.max_load_time), space.node.store.resent
        try:
            reading = await ask(request, wants, lease)
            again += reading.again
            if not (reading.misses or reading.unasked or lease.names):
                break
            mine, theirs, wants = await _take_leases(request, reading, lease)
            if theirs and request.patience() <= 0:
                mine += [want for want, _ in theirs]
                theirs = []
            if mine:
                if not await leases.secure(request.call, lease, resent):
                    for want in mine:
                        want.lease = None
                leases.held.add(lease)
                await load(request, mine)
        except Exception:
            await _release(request, lease)
            raise
        except BaseException:
            leases.abandon(lease)
            raise
        finally:
            leases.held.discard(lease)
        await _release(request, lease)
        if theirs:
            if not (mine or wants):  # Otherwise time has passed, so read again first.
                await _await_holders(request, theirs)
            # Redis has answered all along: this call is waiting for a loader.
            request.call.left = request.call.timeout
            wants += [want for want, _ in theirs]
    return again


async def _release(request: Request, lease: Lease) -> None:
    if lease.names:
        leases = request.space.node.leases
        try:
            await leases.swap(request.call, lease.releases())
        except BaseException:
            leases.abandon(lease)
            raise


async def _take_leases(
    request: Request, reading: Reading, lease: Lease
) -> tuple[list[Want], list[tuple[Want, Record]], list[Want]]:
    """Sort the misses: to load, leased by others, and to read again."""
    space, floors = request.space, reading.floors
    node = space.node
    now = node.log_time()
    mine, theirs = reading.unasked, []
    changed: list[Want] = []
    takers, swaps = [], []
    for want, raw, entry in reading.misses:
        name = space.prefix + want.text.encode()
        if raw is None or want.lease:
            mine.append(want)
        elif entry and now < entry.leased_until:
            if not (local.may_carry(request, want) and want.answer_stale()):
                theirs.append((want, entry))
        else:
            stamp = raw[: record.STAMP_BYTES]
            beside = lease.names[name] = entry is not None and entry.kind != record.LEASE
            if beside:
                action, data = Action.PATCH, record.pack_lock(lease.stamp, lease.until)
            else:
                action = Action.PUT
                data = record.pack_lease(lease.stamp, lease.until, floors.epoch, want.position)
            takers.append(want)
            swaps.append(Swap(name, stamp, action, data, record.LEASE_MILLISECONDS, wake=True))
    if swaps:
        try:
            results = await node.store.swap(request.call, swaps)
        except Busy as error:
            node.fail(error)
            results = [error] * len(swaps)
        for want, taken in zip(takers, results, strict=True):
            if taken is True:
                want.lease = lease
            (changed if taken is False else mine).append(want)
    return mine, theirs, changed


async def _await_holders(request: Request, theirs: list[tuple[Want, Record]]) -> None:
    """Mark the leases as wanted, so that their end is published, and wait for the first to end."""
    space = request.space
    node = space.node
    names = [space.prefix + want.text.encode() for want, _ in theirs]
    with node.leases.watch(names) as woken:
        marks = [
            Swap(name, entry.stamp, Action.PATCH, b"\x01", offset=record.WANTED_AT)
            for name, (_, entry) in zip(names, theirs, strict=True)
        ]
        try:
            if False in await node.store.swap(request.call, marks):
                return
        except Busy as error:
            node.fail(error)
            return
        lapses = min(entry.leased_until for _, entry in theirs) - node.follower.clock_offset
        pause = min(_POLL, lapses - node.clock(), request.patience())
        await request.call.runtime.wait(woken, max(pause, _SHORTEST_POLL))
