"""What an operator asks of Redis and a node never does. Nothing here writes."""

import re

from tiered._base.budget import Budget, Unavailable
from tiered._store.link.base import Link
from tiered._store.protocol import PAGE_EVENTS
from tiered._store.redis.scanning import Refused, ask, checked, primaries
from tiered._store.redis.store import RedisStore


async def time(budget: Budget, store: RedisStore) -> float:
    """The clock of the server that holds the log."""
    [reply] = await store.link.send(budget, [(store.log_keys[0], (b"TIME",))])
    seconds, microseconds = checked(reply)
    return int(seconds) + int(microseconds) / 1e6


async def events(
    budget: Budget, store: RedisStore, first: int, last: int, count: int = PAGE_EVENTS
) -> list[tuple[int, bytes, float | None]]:
    """Some of the log's messages from one position on towards another, which may be before it.

    Each comes with its position and, unless 0.1.0 wrote it, its time.
    """
    log = store.log_keys[1]
    words = (b"XRANGE" if first <= last else b"XREVRANGE", log, str(first), str(last))
    [reply] = await store.link.send(budget, [(log, (*words, b"COUNT", str(count)))])
    found = ((id, dict(zip(flat[::2], flat[1::2], strict=True))) for id, flat in checked(reply))
    return [(int(id.split(b"-")[0]), f.get(b"e", b""), _time(f.get(b"t", b""))) for id, f in found]


async def fleets(budget: Budget, link: Link) -> set[tuple[str, int]]:
    """The prefix and the database of every fleet that listens on this Redis."""
    found = set()
    for primary in await primaries(budget, link):
        try:
            channels = await ask(budget, link, primary, (b"PUBSUB", b"CHANNELS", b"*::*"))
        except Unavailable as error:
            if error.misconfigured or isinstance(error, Refused):  # An ACL or a proxy forbids it.
                continue
            raise
        for channel in channels:
            if match := re.fullmatch(rb"(.+)::(\d{1,9})", channel):
                found.add((match[1].decode(errors="replace"), int(match[2])))
    return found


def _time(text: bytes) -> float | None:
    return float(text) if re.fullmatch(rb"\d{1,11}\.\d+", text) else None
