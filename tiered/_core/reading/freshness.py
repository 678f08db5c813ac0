"""Decides whether an entry is fresh, stale or a miss. No state and no I/O."""

import math
from enum import Enum, auto

import msgspec
from xxhash import xxh3_64_intdigest

from tiered._core.health import NodeHealth
from tiered._core.local.entry import Entry

# Stale values stop standing in between this share of `recovery` and its end.
_EARLIEST_DEADLINE = 0.25


class Verdict(Enum):
    FRESH = auto()
    # Fresh, and due for a reload in the background.
    REFRESH = auto()
    # It may stand in where nothing better can be had.
    STALE = auto()
    MISS = auto()


class Mode(msgspec.Struct, frozen=True):
    """What a read accepts as its answer."""

    stale: bool = True
    expired: bool = True
    fallback: bool = True
    # Whether a value that is due for a reload will do.
    due: bool = True
    # Whether its loader may read stale values, even if the read itself takes none.
    stale_inputs: bool = False
    # Whether a caller is reading, as far as the statistics go.
    counted: bool = True
    # Whether `bypassed()` applies. A framework's backend has no other copy of its sessions.
    bypassable: bool = True


ANY = Mode()
UNEXPIRED = Mode(expired=False)
FRESH = Mode(stale=False)
WARMING = Mode(stale=False, fallback=False)
# Under `soft_timeout`: the load of a caller who takes stale values, and has one already.
AWAITED = Mode(stale=False, fallback=False, stale_inputs=True, counted=False)
RELOADING = Mode(stale=False, fallback=False, due=False, counted=False)


def judge(
    text: str, entry: Entry, node: NodeHealth, trusted: bool, mode: Mode, grace: float, now: float
) -> Verdict:
    """`trusted`: the node had its trust when the read began. `grace`: the `stale_ttl`."""
    generation = entry.generation
    doubted = generation.vouched_until < math.inf
    if doubted:
        stale_since = min(entry.expires, max(generation.vouched_until, entry.born))
    elif trusted:
        stale_since = entry.expires if mode.due else entry.fresh_until
    elif node.down and entry.born >= node.down_since:
        # Nothing that was loaded within the window can be staler than the window.
        stale_since = min(entry.expires, entry.born + node.window)
    else:
        stale_since = min(entry.expires, max(node.trusted_until, entry.born), now)

    if now < stale_since and not doubted:
        return Verdict.FRESH if now < entry.fresh_until else Verdict.REFRESH
    if not mode.stale or now >= stale_since + grace or not (mode.expired or now < entry.expires):
        return Verdict.MISS
    # While Redis can be reached, an entry that may have missed its invalidation stands in only
    # if the log was lost, and only through the recovery.
    carried = not doubted or now < deadline_for(text, generation.carried_until, node.recovery)
    return Verdict.STALE if node.down or (trusted and carried) else Verdict.MISS


def is_carried(text: str, entry: Entry, node: NodeHealth, now: float) -> bool:
    """Whether a stale entry may still answer during a recovery, to spare the origin a load.

    Only an entry that became stale because of the outage may. Any other would have been loaded
    anyway.
    """
    doubted = entry.generation.vouched_until < math.inf
    if entry.expires < node.unwell_since or (entry.expires > node.back_since and not doubted):
        return False
    return now < deadline_for(text, node.recovering_until, node.recovering_for)


def deadline_for(text: str, recovering_until: float, recovery: float) -> float:
    """When a key stops standing in: spread, so that a recovery's end is no second avalanche."""
    share = xxh3_64_intdigest(text.encode()) / 2**64
    return recovering_until - recovery * (1 - _EARLIEST_DEADLINE) * share
