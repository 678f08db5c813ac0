"""Which of Redis's error replies put the server out of use."""

from collections.abc import Iterable

from redis.exceptions import ResponseError

from tiered._base.call import Unavailable
from tiered._base.text import printable

OUT_OF_USE = {"BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY"}
DENIED = (
    "NOAUTH",
    "NOPERM",
    "ERR The user executing the script",  # NOPERM inside a script, on Redis 7.0.
    "ERR ACL failure in script",  # The same from 7.2 on.
)


def quote(error: object) -> str:
    return printable(str(error)[:300])


def verdict(name: str, replies: Iterable[object]) -> Unavailable | None:
    for reply in replies:
        if isinstance(reply, ResponseError):
            text = str(reply)
            if text.startswith(DENIED):
                return Unavailable(f"{name} denied a command: {quote(text)}", misconfigured=True)
            if text.partition(" ")[0] in OUT_OF_USE:
                return Unavailable(f"{name} answered {quote(text)}")
    return None
