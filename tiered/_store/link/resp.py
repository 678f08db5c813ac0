"""Redis's wire format, by hiredis.

redis-py's own parsers read from a blocking socket, so they cannot serve an event loop.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import hiredis

from tiered._store.link.protocol import Argument, Command

pack: Callable[[tuple[Argument, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]
_WORDS = itemgetter(1)


class Bulky(tuple[bytes, ...]):
    """The words of a command with a large value, which hiredis would copy several times over."""


def pack_all(commands: Sequence[Command]) -> bytes:
    if commands and type(words := commands[0][1]) is Bulky:
        pieces = [b"*%d\r\n" % len(words)]
        for word in words:
            pieces += b"$%d\r\n" % len(word), word, b"\r\n"
        return b"".join((*pieces, pack_all(commands[1:])))
    return b"".join(map(pack, map(_WORDS, commands)))


def fields(reply: Any) -> dict[bytes, Any]:
    """A map, which RESP2 sends as a flat array."""
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
