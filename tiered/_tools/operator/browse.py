"""What an operator asks of Redis and a node never does. Nothing here writes."""

import re
from typing import Any

from tiered._base.budget import Budget, Unavailable
from tiered._store.link.cluster import ClusterLink
from tiered._store.link.protocol import Argument, Link
from tiered._store.link.resp import pack
from tiered._store.link.server import Server
from tiered._store.protocol import PAGE_EVENTS
from tiered._store.redis.store import RedisStore

_KEYS_A_SCAN = 1000

# One primary of a Cluster, or None for the only one that other links have.
Primary = Server | None


async def time(budget: Budget, store: RedisStore) -> float:
    """The clock of the server that holds the log."""
    [reply] = await store.link.send(budget, [(store.log_keys[0], (b"TIME",))])
    seconds, microseconds = _checked(reply)
    return int(seconds) + int(microseconds) / 1e6


async def primaries(budget: Budget, link: Link) -> list[Primary]:
    """After `link.survey`."""
    if not isinstance(link, ClusterLink):
        return [None]
    if None in link.slots.owners:
        raise Unavailable(f"no shard serves slot {link.slots.owners.index(None)}")
    return list(dict.fromkeys(link.slots.owners))


async def scan(
    budget: Budget, link: Link, primary: Primary, prefix: bytes, cursor: int
) -> tuple[int, list[bytes]]:
    """One step through the names that have the prefix. A name may come more than once."""
    pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
    words = (b"SCAN", cursor, b"MATCH", pattern, b"COUNT", _KEYS_A_SCAN)
    following, names = await _ask(budget, link, primary, words)
    return int(following), names


async def events(
    budget: Budget, store: RedisStore, first: int, last: int, count: int = PAGE_EVENTS
) -> list[tuple[int, bytes, float | None]]:
    """Some of the log's messages from one position on towards another, which may be before it.

    Each comes with its position and, unless 0.1.0 wrote it, its time.
    """
    log = store.log_keys[1]
    words = (b"XRANGE", log, first, last) if first <= last else (b"XREVRANGE", log, first, last)
    [reply] = await store.link.send(budget, [(log, (*words, b"COUNT", count))])
    found = ((id, dict(zip(flat[::2], flat[1::2], strict=True))) for id, flat in _checked(reply))
    return [(int(id.split(b"-")[0]), f.get(b"e", b""), _time(f.get(b"t", b""))) for id, f in found]


async def fleets(budget: Budget, link: Link) -> set[tuple[str, int]]:
    """The prefix and the database of every fleet that listens on this Redis."""
    found = set()
    for primary in await primaries(budget, link):
        for channel in await _ask(budget, link, primary, (b"PUBSUB", b"CHANNELS", b"*::*")):
            if match := re.fullmatch(rb"(.+)::(\d{1,9})", channel):
                found.add((match[1].decode(errors="replace"), int(match[2])))
    return found


async def _ask(budget: Budget, link: Link, primary: Primary, words: tuple[Argument, ...]) -> Any:
    if primary is None:
        [reply] = await link.send(budget, [(b"", words)])
    else:
        [reply] = await primary.send(budget, pack(words), 1)
    return _checked(reply)


def _time(text: bytes) -> float | None:
    return float(text) if re.fullmatch(rb"\d{1,11}\.\d+", text) else None


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise Unavailable(f"Redis refused a command: {reply}")
    return reply
