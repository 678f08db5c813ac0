"""The origin's part in a read: the limits, the loader, and what becomes of its result."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tiered._base.errors import EncodeError, Overloaded
from tiered._engine import stats, transactions
from tiered._engine.flows.fill import fill
from tiered._engine.flows.request import RUNNING, Request, Running, Want, nested
from tiered._engine.loading.flights import Ending
from tiered._engine.space import Parcel, Space


async def load(request: Request, wants: list[Want]) -> None:
    """Answer the wants from the loader. Only results for which it leads a flight are stored."""
    if not wants or request.loader is None:
        return
    space, runtime = request.space, request.call.runtime
    limits, thread = space.limits, threading.get_ident()
    cut_off = not request.trusted or request.cut_off
    if not limits.try_enter(runtime, cut_off=cut_off, nested=nested()):
        request.end_flights([want for want in wants if want.answer_stale()], Ending.RETRY)
        wants = [want for want in wants if want.source is None]
        if not wants:
            return
        with space.node.lock:
            for want in wants:
                if want.flight:
                    want.flight.queue()
        if not await limits.enter(runtime, cut_off=cut_off):
            request.end_flights(wants, Ending.HELD_BACK)
            await answer_held_back(request, wants)
            return
    running = Running(space, wants)
    try:
        try:
            values = await _run_loader(request, wants, running)
        finally:
            limits.leave(thread)
        parcels = _wrap(request, wants, values)
    except Exception as error:
        request.end_flights(wants, error)
        answer_or_raise(request, wants, error)
        return
    if parcels and (request.transactions or running.used or transactions.OPEN.get()):
        loaded, parcels = parcels, await _committed(request, parcels, running)
        # Only this caller's view was unfit to share: those who wait for it can share another load.
        kept = {want for want, _ in parcels}
        request.end_flights([want for want, _ in loaded if want not in kept], Ending.RETRY)
    if parcels:
        await fill(request, parcels)
    request.end_flights(wants, Ending.PRIVATE)


def answer_or_raise(request: Request, wants: Sequence[Want], error: Exception) -> None:
    """After the loader failed: stale values answer where the settings or an outage allow."""
    space = request.space
    node = space.node
    excused = isinstance(error, space.settings.stale_on) or node.breaker.state(node.clock()) != "ok"
    excused = excused or all(want.text in space.cut_short for want in wants)
    if not all(want.stand_in and (excused or want.cut_off) for want in wants):
        raise error
    for want in wants:
        want.answer_stale()


async def answer_held_back(request: Request, wants: Sequence[Want]) -> None:
    space = request.space
    settings = space.settings
    wants = [want for want in wants if not want.answer_stale()]
    if not wants:
        return
    space.counters.overloaded += len(wants)
    message = (
        f"a load waited {settings.queue_timeout:g} s for the origin limits "
        "(max_loads, load_rate, outage_max_loads)"
    )
    space.report_once("overloaded", message)
    if settings.fallback is None or request.no_fallback:
        raise Overloaded(f"namespace {space.name!r}: {message}")
    for want in wants:
        value = await request.call.runtime.run(settings.fallback, want.key)
        want.answer(value, "fallback", stats.MISS, space.node.clock())


async def _run_loader(request: Request, wants: list[Want], running: Running) -> list[Any]:
    space, loader = request.space, request.loader
    assert loader is not None
    counters, clock = space.counters, space.node.clock
    began = clock()
    for want in wants:
        if want.flight:
            want.flight.began = began
    token = RUNNING.set((*(outer for outer in RUNNING.get() if not outer.over), running))
    counters.loads += 1
    try:
        if not request.batch:
            return [await request.call.runtime.run(loader)]
        found = await request.call.runtime.run(loader, [want.key for want in wants])
        if not isinstance(found, Mapping):
            kind = type(found).__name__
            raise TypeError(f"a loader of many keys must return a dict by key, not {kind}")
        by_text = {space.key_text(key): value for key, value in found.items()}
        return [by_text.get(want.text) for want in wants]
    except Exception:
        counters.load_errors += 1
        raise
    finally:
        running.over, running.wants = True, ()
        with contextlib.suppress(ValueError):  # The collector closed this flow, in another context.
            RUNNING.reset(token)
        took = clock() - began
        counters.load_seconds += took
        if took > space.settings.max_load_time:
            message = f"a load took {took:.1f} s, so others took over: raise max_load_time"
            space.report_once("slow_load", message)


def _wrap(request: Request, wants: list[Want], values: list[Any]) -> list[tuple[Want, Parcel]]:
    """Give the caller its values, and make ready the ones that others may see."""
    space = request.space
    now = space.node.clock()
    parcels = []
    for want, value in zip(wants, values, strict=True):
        if want.flight:
            try:
                parcel = space.wrap(want.key, value, request.tags)
            except EncodeError as error:
                space.counters.uncacheable += 1
                space.report_once("uncacheable", f"a loaded value was not cached: {error}")
                _supersede(space, want)
            else:
                if parcel.ttl <= 0 or (request.unless is not None and request.unless(value)):
                    parcel = parcel._replace(ttl=0)
                    _supersede(space, want)
                parcels.append((want, parcel))
        want.answer(value, "origin", stats.MISS, now)
    return parcels


def _supersede(space: Space, want: Want) -> None:
    """Nothing is stored, but the origin has spoken: the old value may no longer stand in."""
    if want.lease:
        want.lease.names[space.prefix + want.text.encode()] = False  # Its release deletes both.
    with space.node.lock:
        if space.local.peek(want.text) is want.seen:
            space.local.drop(want.text)


async def _committed(
    request: Request, parcels: list[tuple[Want, Parcel]], running: Running
) -> list[tuple[Want, Parcel]]:
    """Leave out what the loader may have read from an uncommitted write or an old snapshot."""
    space = request.space
    node = space.node
    # The loader itself may have begun a transaction, or flushed its first write.
    used = [*request.transactions, *transactions.open_on(node)]
    used += [each for each in tuple(running.used) if each.node is node]
    if any(each.writing for each in used):
        return []
    # One that began after the loader did is as new as the lease.
    loading_since = max(want.flight.began for want, _ in parcels if want.flight)
    older = [each for each in used if each.began <= loading_since]
    if not older:
        return parcels
    # An invalidation from before the lease was taken did not void it, and may be unheard as yet.
    if any(want.lease for want, _ in parcels) and not await node.keeper.catch_up(request.call):
        return []
    began = min(each.tick for each in older)
    return [
        (want, parcel)
        for want, parcel in parcels
        if not node.history.key_changed(space.name, want.text, began)
        and not node.history.tags_changed(parcel.tags, began)
        and not request.touched(want.text, parcel.tags)
    ]
