"""A read: the local tier, then Redis, then one load for all who want the key."""

import threading
from collections.abc import Sequence
from itertools import filterfalse

from tiered._base.errors import TieredError
from tiered._base.runtime import Signal
from tiered._engine import stats, transactions
from tiered._engine.flows import background, fetch, local
from tiered._engine.flows.ask import Reading, ask
from tiered._engine.flows.load import answer_held_back, answer_or_raise, load
from tiered._engine.flows.request import RUNNING, Request, Want
from tiered._engine.loading.flights import Ending, Flight
from tiered._local.entry import Entry


async def read(request: Request, wants: list[Want]) -> None:
    """Leaves each answer in its want. The wants are for distinct keys."""
    space = request.space
    node = space.node
    began = node.clock()
    try:
        if space.enabled and began >= node.trusted_until:
            request.trusted = await node.regain_trust(request.call)
        if transactions.FINDERS or transactions.OPEN.get():
            request.transactions = transactions.around(node, request.loader)
        if not space.enabled or space.bypassed:
            node.check_open()
            await load(request, wants)
            return
        todo = wants
        while todo and (todo := local.consult(request, todo)):
            if request.loader is None or (request.transactions and request.writing()):
                # With no loader, or one that may see uncommitted rows: no flight and no lease.
                reading = await ask(request, todo, None)
                if reading.misses or reading.unasked:
                    await load(request, _unanswered(request, reading))
                todo = reading.again
            else:
                todo = await _read_together(request, todo)
            for want in todo:
                want.stand_in = want.lease = None
        if request.due:
            background.reload(request, request.due, read)
    finally:
        if not request.reloading:
            reads = space.counters.reads
            for want in wants:
                reads[want.outcome] += 1
            if stopwatch := node.stopwatch:
                stopwatch(node.clock() - began)


def _unanswered(request: Request, reading: Reading) -> list[Want]:
    """The misses that no stale value carries through a recovery."""
    missing = reading.unasked + [miss[0] for miss in reading.misses]
    return [want for want in missing if not local.carries(request, want)]


async def _read_together(request: Request, wants: list[Want]) -> list[Want]:
    """Lead a flight or join one for each key. Returns the wants that start over."""
    space = request.space
    again: list[Want] = []
    if space.reloading or space.node.clock() < space.node.breaker.recovering_until:
        # Most of these get an old value, so look before taking a lease or joining a reload.
        reloading = () if request.reloading else space.reloading
        carried = [w for w in wants if w.text in reloading or local.may_carry(request, w)]
        if carried:
            wants = list(filterfalse(set(carried).__contains__, wants))
            reading = await ask(request, carried, None)
            wants += _unanswered(request, reading)
            again += reading.again
    if RUNNING.get():
        _refuse_cycles(request, wants)
    led, joined = _board(request, wants, again)
    if led:
        try:
            again += await fetch.lead(request, led)
        finally:
            request.end_flights(led, Ending.RETRY)
    # Only now, or two batches could each wait for a key that the other leads.
    if joined:
        again += await _follow(request, joined)
    return again


def _board(
    request: Request, wants: list[Want], again: list[Want]
) -> tuple[list[Want], list[tuple[Want, Flight]]]:
    space = request.space
    node = space.node
    led, joined = [], []
    thread = threading.get_ident()
    with node.lock:
        now, history, flights = node.clock(), node.history, space.flights
        for want in wants:
            flight = flights.get(want.text)
            if space.local.peek(want.text) is not want.seen:
                # A flight landed between the look at the local tier and this lock.
                again.append(want)
            elif (
                flight is None
                or now >= flight.began + space.settings.max_load_time
                or history.tags_changed(request.tags, flight.tick)
            ):
                flights[want.text] = want.flight = Flight(now, history.tick, thread)
                led.append(want)
            elif not request.reloading:
                flight.signal = flight.signal or Signal()
                joined.append((want, flight))
    return led, joined


async def _follow(request: Request, joined: list[tuple[Want, Flight]]) -> list[Want]:
    space, runtime = request.space, request.call.runtime
    again, alone, held_back = [], [], []
    for want, flight in joined:
        if flight.queued and flight.outcome is None and want.answer_stale():
            continue
        # A blocking call cannot wait for a task of the loop that it is blocking.
        stuck = runtime.blocking and flight.thread == threading.get_ident()
        if flight.outcome is None and flight.signal and not stuck:
            overdue_in = flight.began + space.settings.max_load_time - space.node.clock()
            await runtime.wait(flight.signal, min(overdue_in, request.patience()))
        outcome = flight.outcome
        if isinstance(outcome, Entry):
            want.answer(outcome.copy(), flight.source, stats.SHARED, outcome.born)
        elif isinstance(outcome, Exception):
            answer_or_raise(request, [want], outcome)
        elif outcome is Ending.HELD_BACK:
            held_back.append(want)
        elif outcome is Ending.PRIVATE or (outcome is None and (stuck or request.patience() <= 0)):
            alone.append(want)
        else:
            again.append(want)
    if held_back:
        await answer_held_back(request, held_back)
    if alone:
        await load(request, alone)
    return again


def _refuse_cycles(request: Request, wants: Sequence[Want]) -> None:
    space = request.space
    loading = {
        want.text
        for running in RUNNING.get()
        if running.space is space and not running.over
        for want in running.wants
    }
    for want in wants:
        if want.text in loading:
            raise TieredError(
                f"the loader of {want.text!r} in namespace {space.name!r} asked for that same key, "
                "directly or through other loaders"
            )
