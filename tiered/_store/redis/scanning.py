"""SCAN, on one server or on each primary of a Cluster."""

import re
from typing import Any

from tiered._base.budget import Budget, Unavailable
from tiered._store.link.base import Link
from tiered._store.link.cluster import ClusterLink
from tiered._store.link.protocol import Argument
from tiered._store.link.resp import pack
from tiered._store.link.server import Server

_KEYS_A_SCAN = 1000

# One primary of a Cluster, or None for the only one that other links have.
Primary = Server | None


class Refused(Unavailable):
    """Redis has answered, with an error."""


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
    words = (b"SCAN", str(cursor), b"MATCH", pattern, b"COUNT", str(_KEYS_A_SCAN))
    following, names = await ask(budget, link, primary, words)
    return int(following), names


async def ask(budget: Budget, link: Link, primary: Primary, words: tuple[Argument, ...]) -> Any:
    if primary is None:
        [reply] = await link.send(budget, [(b"", words)])
    else:
        [reply] = await primary.send(budget, pack(words), 1)
    return checked(reply)


def checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise Refused(f"Redis refused a command: {reply}")
    return reply
