"""Redis's wire format, by hiredis.

redis-py's own parsers read from a blocking socket, so they cannot serve an event loop.
"""

import re
from collections.abc import Callable, Sequence
from io import BytesIO
from operator import itemgetter
from typing import Any

import hiredis

from tiered._store.link.protocol import Argument, Command

pack: Callable[[tuple[Argument, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]
_WORDS = itemgetter(1)
# The start of a reply that is one string of 1 to 100 MB, alone or as MGET gives it.
starts_long_string = re.compile(rb"(\*1\r\n)?\$(\d{7,8})\r\n").match


class Bulky(tuple[bytes, ...]):
    """The words of a command with a large value, which hiredis would copy several times over."""


class LongString:
    """Gathers such a reply. hiredis would copy all of it each time that its buffer grows by 1 MiB.

    The reader is given an empty string in its place, and so still checks the end of the reply.
    """

    def __init__(self, start: re.Match[bytes], reader: hiredis.Reader) -> None:
        self._skipped, self._left = start.end(), int(start[2])
        self._file = BytesIO(bytes(self._left))
        reader.feed((start[1] or b"") + b"$0\r\n")

    def take(self, buffer: bytearray, length: int) -> int:
        """Returns where in the buffer the rest begins."""
        start, self._skipped = self._skipped, 0
        end = min(length, start + self._left)
        self._left -= self._file.write(memoryview(buffer)[start:end])
        return end

    def put_into(self, reply: Any) -> Any:
        return [self._file.getvalue()] if type(reply) is list else self._file.getvalue()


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
