"""Puts new values into both tiers, unless an invalidation has overtaken them."""

import math

from tiered._engine.flows.request import Request, Want
from tiered._engine.loading.flights import Ending
from tiered._engine.space import Parcel, Space
from tiered._shared import record
from tiered._shared.protocol import Action, Swap

# Redis keeps an entry with no ttl this long, so that what no one reads goes in the end.
LONGEST_STAY = 30 * 86_400.0


async def fill(request: Request, parcels: list[tuple[Want, Parcel]]) -> None:
    """Each want leads a flight, which ends here. Its lease, if it has one, fences Redis."""
    space = request.space
    node = space.node
    now = node.clock()
    leased = [(want, parcel) for want, parcel in parcels if want.lease and parcel.ttl > 0]
    unkept = {want.text for want, parcel in parcels if parcel.ttl <= 0}
    if leased:
        swaps = [_swap(space, want, parcel, now) for want, parcel in leased]
        results = await node.leases.swap(request.call, swaps)
        for (want, _), swap, result in zip(leased, swaps, results, strict=True):
            assert want.lease is not None
            want.lease.names.pop(swap.name, None)
            if result is False:
                unkept.add(want.text)
    with node.lock:
        for want, (_, held, thaw, size, ttl, tags) in parcels:
            flight, want.flight = want.flight, None
            assert flight is not None
            entry = space.entry(held, thaw, size, flight.began, now + ttl, now)
            # A tag is known only now, and a caller may have joined after it was invalidated.
            if node.history.tags_changed(tags, flight.tick):
                space.end_flight(want.text, flight, Ending.RETRY)
            elif space.end_flight(want.text, flight, entry) and want.text not in unkept:
                space.keep(want.text, want.alias, entry, tags)


def _swap(space: Space, want: Want, parcel: Parcel, now: float) -> Swap:
    assert want.lease is not None
    node, settings = space.node, space.settings
    born = now + node.follower.clock_offset
    kind = record.ABSENT if parcel.held is None else record.VALUE
    facts = (want.epoch, want.position, born, born + parcel.ttl, parcel.tags, parcel.payload)
    # A stamp of its own, so that a late release or renewal cannot touch the value.
    data = record.pack(record.Record(node.leases.new_stamp(), 0.0, kind, *facts))
    stay = parcel.ttl if parcel.ttl < math.inf else LONGEST_STAY
    if settings.rebuild == "background" or settings.stale_on:
        stay += min(space.stale_ttl, LONGEST_STAY)
    name = space.prefix + want.text.encode()
    return Swap(name, want.lease.stamp, Action.PUT, data, math.ceil(stay * 1000), wake=True)
