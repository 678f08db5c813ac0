"""Redis's wire format: by hiredis, or in Python where that cannot be installed.

redis-py's own parsers read from a blocking socket, so they cannot serve an event loop.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from tiered._shared.link.protocol import Argument, Command

# What a reader gives until a whole reply has arrived.
INCOMPLETE = object()


class Garbled(Exception):
    """The peer does not speak Redis's protocol."""


def python_pack(words: tuple[Argument, ...]) -> bytes:
    parts = [b"*%d\r\n" % len(words)]
    for word in words:
        data = word if isinstance(word, bytes) else str(word).encode()
        parts += (b"$%d\r\n" % len(data), data, b"\r\n")
    return b"".join(parts)


class PythonReader:
    """The part of `hiredis.Reader` that the link uses."""

    def __init__(self, refuse: Callable[[str], Exception]) -> None:
        self.refuse = refuse
        self.buffer = bytearray()
        self.parsing = self.parse()

    def feed(self, data: bytearray, start: int, length: int) -> None:
        self.buffer += data[start : start + length]

    def gets(self) -> Any:
        try:
            next(self.parsing)
        except StopIteration as stop:
            self.parsing = self.parse()
            return stop.value
        except ValueError:
            raise Garbled from None
        return INCOMPLETE

    def parse(self) -> Generator[None, None, Any]:
        while (end := self.buffer.find(b"\r\n")) < 0:
            yield
        line = self.take(end)
        kind, text = line[:1], line[1:]
        if kind == b"+":
            return text
        if kind == b"-":
            return self.refuse(text.decode(errors="replace"))
        if kind == b"_":
            return None
        size = int(text)
        if kind == b":":
            return size
        if size < 0:
            return None
        if kind in (b"$", b"="):
            while len(self.buffer) < size + 2:
                yield
            return self.take(size)[4 if kind == b"=" else 0 :]
        if kind not in (b"*", b">", b"%"):
            raise Garbled
        items = []
        for _ in range(2 * size if kind == b"%" else size):
            items.append((yield from self.parse()))
        return fields(items) if kind == b"%" else items

    def take(self, size: int) -> bytes:
        data = bytes(self.buffer[:size])
        del self.buffer[: size + 2]
        return data


def fields(reply: Any) -> dict[bytes, Any]:
    """A map, which RESP2 sends as a flat array."""
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))


pack: Callable[[tuple[Argument, ...]], bytes]
new_reader: Callable[[Callable[[str], Exception]], Any]
try:
    import hiredis
except ImportError:
    pack, new_reader = python_pack, PythonReader
else:

    def hiredis_reader(refuse: Callable[[str], Exception]) -> Any:
        return hiredis.Reader(protocolError=Garbled, replyError=refuse, notEnoughData=INCOMPLETE)

    pack, new_reader = hiredis.pack_command, hiredis_reader  # type: ignore[assignment]


def pack_all(commands: Sequence[Command]) -> bytes:
    if len(commands) == 1:
        return pack(commands[0][1])
    return b"".join([pack(words) for _, words in commands])
