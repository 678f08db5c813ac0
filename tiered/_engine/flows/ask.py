"""One round trip to the shared tier, and which of the entries that come back count."""

from collections.abc import Sequence

import msgspec

from tiered._base.call import Busy, Unavailable
from tiered._engine.coherence.marks import Floors
from tiered._engine.flows import local
from tiered._engine.flows.request import Request, Want
from tiered._engine.loading.flights import Ending
from tiered._engine.loading.leases import Lease
from tiered._engine.stats import REDIS_HIT
from tiered._shared.protocol import Found, Full
from tiered._shared.record import ABSENT, LEASE, VALUE, Record, pack_lease, unpack
from tiered._values.coder import Unreadable


class Reading(msgspec.Struct, gc=False):
    """What became of the wants that were no hits."""

    # The node's knowledge when it asked.
    floors: Floors
    tick: int
    # Each with its entry's bytes, and the record if that is a valid lease or an expired value.
    misses: list[tuple[Want, bytes | None, Record | None]] = []
    # Redis was not asked, or gave no answer: the origin is all that is left.
    unasked: list[Want] = []
    # Something has changed that the local tier should be asked about first.
    again: list[Want] = []


async def ask(request: Request, wants: list[Want], lease: Lease | None) -> Reading:
    """Answer the hits. With a lease, the entries that are missing get it in the same command."""
    space, call = request.space, request.call
    node = space.node
    floors = node.follower.floors
    # Before the look at the outbox: whatever enters that later changes the floors or the tick.
    reading = Reading(floors, node.history.tick)
    if node.breaker.down or not (space.shared and request.trusted and floors.epoch):
        reading.unasked += wants
        return reading
    if node.outbox.pending or request.transactions or request.cut_off:
        wants = await _askable(request, wants, reading)
        if not wants:
            return reading
    names = []
    for want in wants:
        names.append(space.prefix + want.text.encode())
    found: Sequence[Found]
    try:
        if lease is None:
            found = await node.store.read(call, names)
        else:
            position = floors.top
            claim = pack_lease(lease.stamp, lease.until, floors.epoch, position)
            try:
                found = await node.store.claim(call, names, claim)
            except BaseException:
                lease.names = dict.fromkeys(names, False)  # Redis may have run it all the same.
                raise
            for index, want in enumerate(wants):
                want.epoch, want.position, want.lease = floors.epoch, position, None
                # A command that was sent twice finds its own lease.
                if found[index] is None or found[index] == claim:
                    want.lease, lease.names[names[index]] = lease, False
        # A new connection may lead to a server that was rolled back since the last heartbeat.
        if node.store.opened != node.keeper.checked and not await node.keeper.catch_up(call):
            raise Busy
        records = list(map(unpack, found))
        for record in records:
            if record and record.tags:
                await _learn_tag_floors(request, floors, records)
                break
    except Busy as error:
        node.fail(error)
        found = [Unavailable("") if node.breaker.down else error] * len(wants)
        records = [None] * len(wants)
    if node.follower.floors is floors:
        _sort(request, reading, wants, found, records)
    else:
        reading.again += wants
    if reading.again:
        request.end_flights(reading.again, Ending.RETRY)
    return reading


async def _askable(request: Request, wants: list[Want], reading: Reading) -> list[Want]:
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


async def _learn_tag_floors(request: Request, floors: Floors, records: list[Record | None]) -> None:
    node = request.space.node
    unknown: set[str] = set()
    for record in records:
        if record and record.epoch == floors.epoch:
            unknown.update(floors.unknown_for(record.tags, record.position))
    if unknown:
        tags = sorted(unknown)
        positions = await node.store.tag_floors(request.call, floors.epoch, tags)
        if positions is None:
            node.keeper.nudge()
            raise Busy
        with node.lock:
            for tag, position in zip(tags, positions, strict=True):
                floors.tags.note(tag, position)


def _sort(
    request: Request,
    reading: Reading,
    wants: list[Want],
    found: Sequence[Found],
    records: list[Record | None],
) -> None:
    space, floors = request.space, reading.floors
    now = space.node.clock()
    floor = absent_floor = 0
    if floors.groups:
        floor = floors.groups.get(space.cleared, 0)
        absent_floor = max(floor, floors.groups.get(space.absents_cleared, 0))
    for index, record in enumerate(records):
        want = wants[index]
        if record is None:
            pass
        elif (
            record.epoch != floors.epoch
            # A lease may yet turn out an absent.
            or record.position < (floor if record.kind == VALUE else absent_floor)
            or ((record.tags or request.tags) and _tagged_out(request, want, floors, record))
        ):
            record = None
        elif record.kind != LEASE:
            try:
                if _take(request, want, record, reading.tick, now):
                    continue
            except Unreadable:
                record = records[index] = None

        raw = found[index]
        if not isinstance(raw, Busy):
            space.counters.unreadable += raw is not None and records[index] is None
            reading.misses.append((want, raw, record))
        elif isinstance(raw, Unavailable):
            if raw.misconfigured:
                space.node.fail(raw)
            elif not space.node.breaker.down:
                space.report_once("shard_down", f"keys on one shard do without Redis: {raw}")
            request.cut_off = want.cut_off = True
            reading.again.append(want)
        else:
            # Slow or full: no outage, but every other caller may be on its way to the origin too.
            request.cut_off = True
            # A call may run out of time a moment before another's verdict opens the breaker.
            want.cut_off = want.stand_in is not None and not isinstance(raw, Full)
            (reading.again if want.cut_off else reading.unasked).append(want)


def _tagged_out(request: Request, want: Want, floors: Floors, record: Record) -> bool:
    tags = record.tags + request.tags
    return bool(
        # In this order: an invalidation gets its floor before it stops being pending.
        request.space.node.outbox.blocking_tags(tags)
        or record.position < floors.known_for(tags)
        or floors.unknown_for(record.tags, record.position)
        or (request.transactions and request.touched(want.text, tags))
    )


def _take(request: Request, want: Want, record: Record, tick: int, now: float) -> bool:
    """Answer with the value and keep it, or if it has expired, note it as a stand-in."""
    space = request.space
    node = space.node
    if record.kind == ABSENT:
        value, held, thaw, size = None, None, None, 0
    else:
        value, held, thaw, size = space.coder.unpack(record.payload)
    offset = node.follower.clock_offset
    born, expires = record.born - offset, record.expires - offset
    if now < expires and request.loader is None and not space.local.max_entries:
        want.answer(value, "redis", REDIS_HIT, born)  # Nothing keeps, shares or reloads it.
        return True
    entry = space.entry(held, thaw, size, born, expires, now)
    if now >= entry.fresh_until:
        if request.reloading:
            return False
        if now >= entry.expires:
            if not (request.fresh or request.unexpired) and now < entry.expires + space.stale_ttl:
                want.stand_in, want.stand_in_source = entry, "redis"
                if local.serves_while_reloading(request, want):
                    request.end_flights((want,), Ending.RETRY)
                    return True
            return False
        if request.loader:
            request.reload_later(want)

    want.value, want.source, want.outcome, want.born = value, "redis", REDIS_HIT, born
    flight, history = want.flight, node.history
    with node.lock:
        quiet = history.tick == tick
        current = quiet or not history.tags_changed(record.tags, tick)
        if flight:
            want.flight, flight.source = None, "redis"
            current &= space.end_flight(want.text, flight, entry if current else Ending.RETRY)
        elif not quiet:
            current &= not history.key_changed(space.name, want.text, tick)
        if current:
            space.keep(want.text, want.alias, entry, record.tags)
    return True
