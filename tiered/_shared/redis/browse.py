"""What an operator asks of Redis and a node never does. Nothing here writes."""

import re
from typing import Any

from tiered._base.call import Call, Unavailable
from tiered._shared.link.cluster import ClusterLink
from tiered._shared.link.protocol import Argument, Link
from tiered._shared.link.resp import pack
from tiered._shared.link.server import Server

_KEYS_A_SCAN = 1000

# One primary of a Cluster, or None for the only one that other links have.
Primary = Server | None


async def time(call: Call, link: Link) -> float:
    seconds, microseconds = await _ask(call, link, None, (b"TIME",))
    return int(seconds) + int(microseconds) / 1e6


async def primaries(call: Call, link: Link) -> list[Primary]:
    """After `link.survey`."""
    if not isinstance(link, ClusterLink):
        return [None]
    if None in link.slots.owners:
        raise Unavailable(f"no shard serves slot {link.slots.owners.index(None)}")
    return list(dict.fromkeys(link.slots.owners))


async def scan(
    call: Call, link: Link, primary: Primary, start: bytes, cursor: int
) -> tuple[int, list[bytes]]:
    """One step through the names that begin with `start`. A name may come more than once."""
    pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", start) + b"*"
    words = (b"SCAN", cursor, b"MATCH", pattern, b"COUNT", _KEYS_A_SCAN)
    following, names = await _ask(call, link, primary, words)
    return int(following), names


async def fleets(call: Call, link: Link) -> set[tuple[str, int]]:
    """The prefix and the database of every fleet that listens on this Redis."""
    found = set()
    for primary in await primaries(call, link):
        for channel in await _ask(call, link, primary, (b"PUBSUB", b"CHANNELS", b"*::*")):
            if match := re.fullmatch(rb"(.+)::(\d{1,9})", channel):
                found.add((match[1].decode(errors="replace"), int(match[2])))
    return found


async def _ask(call: Call, link: Link, primary: Primary, words: tuple[Argument, ...]) -> Any:
    if primary is None:
        [reply] = await link.send(call, [(b"", words)])
    else:
        [reply] = await primary.send(call, pack(words), 1)
    if isinstance(reply, Exception):
        raise Unavailable(f"Redis refused a command: {reply}")
    return reply
