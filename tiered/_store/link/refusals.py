"""Which of Redis's error replies put the server out of use."""

import re
from collections.abc import Iterable

from redis.exceptions import ResponseError

from tiered._base.budget import NoReply, TooLarge, Unavailable
from tiered._base.text import printable

OUT_OF_USE = {"BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY"}
DENIED = (
    "NOAUTH",
    "NOPERM",
    "ERR The user executing the script",  # NOPERM inside a script, on Redis 7.0.
    "The user executing the script",  # On 6.2.
    "ERR ACL failure in script",  # The same from 7.2 on.
)
# Redis 6.2 puts the place in the script before an error's code.
_IN_SCRIPT = re.compile(r"(ERR Error running script [^:]*: )?(@user_script: ?\d+: )+-?")
_OVER_THE_LIMIT = ("ERR Protocol error: invalid bulk length", "ERR max request size exceeded")
# No server's limit on a request is below this many bytes.
LARGE = 1 << 19


def quote(error: object) -> str:
    return printable(str(error)[:300])


def outage_in(name: str, replies: Iterable[object]) -> NoReply | None:
    """The error to raise if a reply says that the server cannot be used."""
    for reply in replies:
        if isinstance(reply, ResponseError):
            text = str(reply)
            if place := _IN_SCRIPT.match(text):
                text = text[place.end() :]
            if text.startswith(_OVER_THE_LIMIT):
                return TooLarge(f"{name} answered {quote(text)}")
            if text.startswith(DENIED):
                return Unavailable(f"{name} denied a command: {quote(text)}", misconfigured=True)
            if text.partition(" ")[0] in OUT_OF_USE:
                return Unavailable(f"{name} answered {quote(text)}")
    return None
