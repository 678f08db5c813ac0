"""What a node can answer by itself: fresh entries, stale stand-ins and Bloom rejections."""

import math

from tiered._engine import stats
from tiered._engine.flows.request import Request, Want
from tiered._local.entry import Entry


def consult(request: Request, wants: list[Want]) -> list[Want]:
    """Answer what can be, note the stand-ins, and return the other wants."""
    space = request.space
    guard, peek = space.guard, space.local.peek
    if guard is None and not space.local.max_entries:
        return wants
    now = space.node.clock()
    left = []
    for want in wants:
        entry = want.seen = peek(want.text)
        if entry is None and guard is None:
            left.append(want)
            continue
        if entry is not None and entry.tags and entry.gone():
            entry = None
        if request.transactions and request.touched(want.text, _tags(request, entry)):
            left.append(want)
        elif entry is not None:
            if not _from_entry(request, want, entry, now):
                left.append(want)
        elif not _from_filter(request, want, now):
            left.append(want)
    return left


def may_carry(request: Request, want: Want) -> bool:
    """Whether a recovery still lets the key's stale value answer."""
    node = request.space.node
    return (
        want.stand_in is not None
        and not (node.breaker.down or want.cut_off)
        and node.clock() < node.breaker.stand_in_until(want.text)
    )


def carries(request: Request, want: Want) -> bool:
    """In a recovery, after Redis had nothing: the stale value answers, unless it is its turn."""
    return may_carry(request, want) and _stands_in(request, want, request.space.node.clock())


def serves_while_reloading(request: Request, want: Want) -> bool:
    """Logical expiry: answer with the expired value, and have it reloaded in the background."""
    detaches = request.space.settings.rebuild == "background" and request.loader is not None
    if detaches and want.text not in request.space.cut_short and want.answer_stale():
        request.reload_later(want)
        return True
    return False


def _tags(request: Request, entry: Entry | None) -> tuple[str, ...]:
    return (*request.tags, *(cell.name for cell in (entry and entry.tags) or ()))


def _from_entry(request: Request, want: Want, entry: Entry, now: float) -> bool:
    space = request.space
    node = space.node
    entry.used = True
    down = node.breaker.down
    if entry.doubted_until is not None:
        stale_since = entry.fresh_until
    elif request.trusted:
        stale_since = entry.fresh_until if request.reloading else entry.expires
    elif down and entry.born >= node.breaker.down_since:
        # Nothing that was loaded within the window can be staler than the window.
        stale_since = min(entry.expires, entry.born + node.settings.coherence_window)
    else:
        stale_since = min(entry.expires, max(node.trusted_until, entry.born), now)

    if now < stale_since and entry.doubted_until is None:
        want.answer(entry.copy(), "local", stats.LOCAL_HIT, entry.born)
        if now >= entry.fresh_until and request.loader and not request.reloading:
            if not down or _its_turn(request, want, entry, now):
                request.reload_later(want)
        elif want.alias is not None and space.local.index.get(want.alias) is not entry:
            with node.lock:
                if space.local.peek(want.text) is entry:
                    space.local.link(want.alias, entry)
        return True

    # While Redis can be reached, an entry that may have missed its invalidation stands in only
    # if the log was lost, and only through the recovery.
    coherent = request.trusted and (entry.doubted_until is None or now < entry.doubted_until)
    limit = stale_since + space.stale_ttl
    if request.unexpired:
        limit = min(limit, entry.expires)
    if request.fresh or now >= limit or not (down or coherent):
        return not down and _from_filter(request, want, now)
    want.stand_in, want.stand_in_source = entry, "local"
    if down or want.cut_off:
        return _stands_in(request, want, now)
    return entry.doubted_until is None and (
        now >= node.breaker.recovering_until and serves_while_reloading(request, want)
    )


def _stands_in(request: Request, want: Want, now: float) -> bool:
    if _its_turn(request, want, want.stand_in, now):
        return serves_while_reloading(request, want)
    return want.answer_stale()


def _its_turn(request: Request, want: Want, entry: Entry | None, now: float) -> bool:
    """Whether this caller goes to the origin, so that stale values keep converging on it."""
    space = request.space
    if request.loader is None or want.text in space.flights or request.writing():
        return False
    repeat = entry is None or entry.born >= space.node.breaker.down_since > -math.inf
    return space.pace.allows(now, repeat=repeat)


def _from_filter(request: Request, want: Want, now: float) -> bool:
    space = request.space
    node = space.node
    if space.guard is None or not space.guard.excludes(want.text):
        return False
    if not request.trusted:
        # The key may have been added since the node last heard from Redis.
        usable = node.breaker.down and now < node.trusted_until + space.stale_ttl
        if request.fresh or not usable or _its_turn(request, want, None, now):
            return False
        want.stale = True
    want.answer(None, "bloom", stats.BLOOM_REJECTION, min(now, node.trusted_until))
    return True
