"""The shared tier's part in a read: which of its entries count, and who may load the rest."""

from collections.abc import Sequence

from tiered._base.call import Busy, Unavailable
from tiered._engine import stats
from tiered._engine.coherence.marks import Floors
from tiered._engine.flows import local
from tiered._engine.flows.load import load
from tiered._engine.flows.request import Request, Want
from tiered._engine.loading.flights import Ending
from tiered._engine.loading.leases import Lease
from tiered._shared import record
from tiered._shared.protocol import Action, Found, Swap
from tiered._shared.record import Record
from tiered._values.coder import Unreadable

# Waiters are woken by pub/sub. This is for a lost message or a dead holder.
_POLL = 0.5
_SHORTEST_POLL = 0.005

# A want that Redis did not answer: its entry's bytes, and the record if that is valid.
Miss = tuple[Want, bytes | None, Record | None]


class _Reading:
    """What one round trip made of some wants, beside the hits."""

    __slots__ = ("again", "floors", "misses", "unasked")

    def __init__(self, floors: Floors) -> None:
        self.floors = floors
        self.misses: list[Miss] = []
        # Redis was not asked, or gave no answer: the origin is all that is left.
        self.unasked: list[Want] = []
        # Something has changed that the local tier should be asked about first.
        self.again: list[Want] = []


async def peek(request: Request, wants: list[Want]) -> tuple[list[Want], list[Want]]:
    """Read without a lease. Returns the misses, and the wants that start over."""
    reading = await _read(request, wants, None)
    return reading.unasked + [miss[0] for miss in reading.misses], reading.again


async def lead(request: Request, wants: list[Want]) -> list[Want]:
    """For the leader of the wants' flights: read, load or wait. Returns those that start over."""
    space = request.space
    leases = space.node.leases
    again: list[Want] = []
    while wants:
        lease = leases.new(space.settings.max_load_time)
        try:
            reading = await _read(request, wants, lease)
            again += reading.again
            if not (reading.misses or reading.unasked or lease.names):
                break
            mine, theirs, wants = await _take_leases(request, reading, lease)
            if theirs and request.patience() <= 0:
                mine += [want for want, _ in theirs]
                theirs = []
            if mine:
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


async def _read(request: Request, wants: list[Want], lease: Lease | None) -> _Reading:
    space, call = request.space, request.call
    node = space.node
    # Both before the look at the outbox: whatever enters it later is noticed by one of them.
    floors, tick = node.follower.floors, node.history.tick
    reading = _Reading(floors)
    if node.breaker.down or not (space.shared and request.trusted and floors.epoch):
        reading.unasked = list(wants)
        return reading
    if node.outbox.pending or request.transactions or any(want.cut_off for want in wants):
        wants = await _askable(request, wants, reading)
        if not wants:
            return reading

    prefix = space.prefix
    names = [prefix + want.text.encode() for want in wants]
    found: Sequence[Found]
    try:
        if lease is None:
            found = await node.store.read(call, names)
        else:
            position = floors.top
            lease.names = dict.fromkeys(names, False)
            claim = record.pack_lease(lease.stamp, lease.until, floors.epoch, position)
            found = await node.store.claim(call, names, claim)
            for want, name, raw in zip(wants, names, found, strict=True):
                want.epoch, want.position, want.lease = floors.epoch, position, None
                # A command that was sent twice finds its own lease.
                if raw is None or raw == claim:
                    want.lease = lease
                else:
                    del lease.names[name]
        # A new connection may lead to a server that was rolled back since the last heartbeat.
        if node.store.opened != node.keeper.checked and not await node.keeper.catch_up(call):
            raise Busy
        if node.follower.floors is not floors:
            reading.again += wants
            return reading
        records = [record.unpack(raw) if type(raw) is bytes else None for raw in found]
        if tagged := [each for each in records if each and each.tags]:
            await _learn_tag_floors(request, floors, tagged)
    except Busy as error:
        node.fail(error)
        found = [Unavailable("") if node.breaker.down else error] * len(wants)
        records = [None] * len(wants)

    now = node.clock()
    for want, raw, entry in zip(wants, found, records, strict=True):
        if isinstance(raw, Unavailable):
            if raw.misconfigured:
                node.fail(raw)
            want.cut_off = True
            reading.again.append(want)
        elif isinstance(raw, Busy):
            reading.unasked.append(want)
        elif entry is None or not _counts(request, want, floors, entry):
            space.counters.unreadable += entry is None and raw is not None
            reading.misses.append((want, raw, None))
        elif entry.kind == record.LEASE:
            reading.misses.append((want, raw, entry))
        else:
            try:
                if not _take_value(request, want, entry, tick, now):
                    reading.misses.append((want, raw, entry))
            except Unreadable:
                space.counters.unreadable += 1
                reading.misses.append((want, raw, None))
    if reading.again:
        request.end_flights(reading.again, Ending.RETRY)
    return reading


async def _askable(request: Request, wants: list[Want], reading: _Reading) -> list[Want]:
    """Set aside the keys for which Redis may hold a value that this node has invalidated."""
    space = request.space
    outbox = space.node.outbox
    askable = []
    for want in wants:
        ticket = outbox.blocking(space.name, want.text, request.tags)
        if ticket and not ticket.settled.fired and not request.call.runtime.stalls_a_loop():
            # It is on the wire. Waiting for it keeps the load to one for the fleet.
            await space.node.wait_for_redis(request.call, ticket.settled, request.call.left)
            ticket = outbox.blocking(space.name, want.text, request.tags)
        if ticket or want.cut_off or request.touched(want.text, request.tags):
            reading.unasked.append(want)
        else:
            askable.append(want)
    return askable


async def _learn_tag_floors(request: Request, floors: Floors, records: list[Record]) -> None:
    node = request.space.node
    current = (each for each in records if each.epoch == floors.epoch)
    tags = sorted({tag for each in current for tag in floors.unknown_for(each.tags, each.position)})
    if tags:
        positions = await node.store.tag_floors(request.call, floors.epoch, tags)
        if positions is None:
            node.keeper.nudge()
            raise Busy
        with node.lock:
            for tag, position in zip(tags, positions, strict=True):
                floors.tags.note(tag, position)


def _counts(request: Request, want: Want, floors: Floors, entry: Record) -> bool:
    """Whether no invalidation that this node knows of has overtaken the value or the lease."""
    space = request.space
    position, groups = entry.position, floors.groups
    if entry.epoch != floors.epoch:
        return False
    if groups and (
        position < groups.get(space.cleared, 0)
        or (entry.kind != record.VALUE and position < groups.get(space.absents_cleared, 0))
    ):
        return False
    tags = entry.tags + request.tags
    return not tags or not (
        # In this order: an invalidation gets its floor before it stops being pending.
        space.node.outbox.blocking_tags(tags)
        or position < floors.known_for(tags)
        or floors.unknown_for(entry.tags, position)
        or request.touched(want.text, tags)
    )


def _take_value(request: Request, want: Want, found: Record, tick: int, now: float) -> bool:
    """Answer with the value and keep it, or if it has expired, note it as a stand-in."""
    space = request.space
    node = space.node
    if found.kind == record.ABSENT:
        value, held, thaw, size = None, None, None, 0
    else:
        value, held, thaw, size = space.coder.unpack(found.payload)
    offset = node.follower.clock_offset
    entry = space.entry(held, thaw, size, found.born - offset, found.expires - offset, now)
    if now >= (entry.fresh_until if request.reloading else entry.expires):
        if not (request.fresh or request.unexpired) and now < entry.expires + space.stale_ttl:
            want.stand_in, want.stand_in_source = entry, "redis"
            if local.serves_while_reloading(request, want):
                request.end_flights((want,), Ending.RETRY)
                return True
        return False

    want.answer(value, "redis", stats.REDIS_HIT, entry.born)
    if now >= entry.fresh_until and request.loader:
        request.reload_later(want)
    with node.lock:
        current = not node.history.tags_changed(found.tags, tick)
        if flight := want.flight:
            want.flight, flight.source = None, "redis"
            current &= space.end_flight(want.text, flight, entry if current else Ending.RETRY)
        else:
            current &= not node.history.key_changed(space.name, want.text, tick)
        if current:
            space.keep(want.text, want.alias, entry, found.tags)
    return True


async def _take_leases(
    request: Request, reading: _Reading, lease: Lease
) -> tuple[list[Want], list[tuple[Want, Record]], list[Want]]:
    """Sort the misses: to load, leased by others, and to read again."""
    space, floors = request.space, reading.floors
    node = space.node
    now = node.clock() + node.follower.clock_offset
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
