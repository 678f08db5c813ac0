"""Tells a caller that waits for another's load whether that load is waiting for it in turn.

A loader that waits notes this on the flights that it is inside. After `PATIENCE` it follows those
notes from what it waits for, to see whether they lead back to it. They end at other nodes' leases,
so it also posts in Redis which leases its own are waiting for, and follows the other nodes' posts.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tiered._base.budget import Budget, NoReply
from tiered._core import loads
from tiered._core.flights import Flight
from tiered._core.health import NodeHealth
from tiered._core.reading.request import Request
from tiered._store.protocol import Store
from tiered._store.record import STAMP_BYTES

# How often a caller that waits asks whether it is part of a deadlock.
PATIENCE = 2.0

# A flight in this process, or the stamp of a lease.
Awaited = Collection[Flight | bytes]


def _flights_around() -> list[Flight]:
    return [load.flight for load in loads.running() if load.flight]


def _reach(awaited: Awaited) -> set[Flight | bytes]:
    """The given flights and leases, and all that they wait for in this process."""
    reached, todo = set(), list(awaited)
    while todo:
        if (each := todo.pop()) not in reached:
            reached.add(each)
            if isinstance(each, Flight):
                todo += (other for some in list(each.awaits.values()) for other in some)
    return reached


@contextmanager
def waiting(request: Request, awaited: Awaited) -> Iterator[None]:
    flights = [*_flights_around(), *filter(None, [request.flight])]
    try:
        for flight in flights:
            flight.awaits[request] = awaited
        yield
    finally:
        for flight in flights:
            flight.awaits.pop(request, None)


async def is_deadlocked(
    request: Request, awaited: Awaited, store: Store, health: NodeHealth
) -> bool:
    """Call inside `waiting`. True when in doubt, which costs at most a second load."""
    if request.runtime.stalls_a_loop():  # What the loop's tasks hold cannot be known.
        return True
    if not loads.may_be_awaited():
        return False
    own, reached = _flights_around(), _reach(awaited)
    if not reached.isdisjoint(own):
        return True
    leased = {flight.stamp: flight for flight in own if flight.stamp}
    todo = [each for each in reached if isinstance(each, bytes)]
    if not (leased and todo):
        return False
    try:
        for stamp, flight in leased.items():
            stamps = b"".join(sorted(each for each in _reach([flight]) if isinstance(each, bytes)))
            budget = Budget(request.runtime, request.timeout)
            await store.put_blob(budget, f"waits:{stamp.hex()}", stamps, 3 * PATIENCE)
        while todo and (stamp := todo.pop()) not in leased:
            budget = Budget(request.runtime, request.timeout)
            stamps = await store.get_blob(budget, f"waits:{stamp.hex()}") or b""
            posted = {stamps[at : at + STAMP_BYTES] for at in range(0, len(stamps), STAMP_BYTES)}
            todo += sorted(posted - reached)
            reached |= posted
    except NoReply as error:
        health.fail(error)
        return True
    return not reached.isdisjoint(leased)
