"""One connection. Its socket never blocks and belongs to no loop, so any caller can drive it."""

import contextlib
import socket
import ssl
import weakref
from time import monotonic
from typing import Any

from redis.exceptions import ResponseError

from tiered._base.call import Busy, Call, Unavailable
from tiered._shared.link import resp
from tiered._shared.link.resp import INCOMPLETE, Garbled
from tiered._shared.link.waiting import charge, next_slice, out_of_time, poller, socket_ready

CHUNK = 64 * 1024
# Bytes a second. Time in which data moves at least this fast is not taken from the budget.
FLOWING = 4 * 1024 * 1024
NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """Methods raise OSError once it is broken. After any exception it is fit only for closing."""

    def __init__(self, sock: socket.socket, name: str) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.name = name
        self.born = monotonic()
        self.buffer = bytearray(CHUNK)
        self.poll = poller(sock, writing=False)
        self.written = 0
        # The error replies so far. While it is empty, nobody needs to look for one.
        refusals: list[Exception] = []
        self.refusals = refusals

        def refuse(text: str) -> Exception:
            refusals.append(ResponseError(text))  # Unlike in redis-py, the code stays in front.
            return refusals[-1]

        self.reader = resp.new_reader(refuse)
        # Closes this process's descriptor only, so it is also right after a fork.
        self.close = sock.close
        weakref.finalize(self, sock.close).atexit = False

    def sever(self) -> None:
        """Wake whoever is using it, from another thread. They close it."""
        with contextlib.suppress(OSError):
            # SSLSocket's own shutdown() would let a concurrent send go out in the clear.
            socket.socket.shutdown(self.sock, socket.SHUT_RDWR)

    def push(self, payload: bytes) -> memoryview | None:
        """Begin a request. Returns what the socket did not take at once, for `write`."""
        self.written = size = len(payload)
        try:
            moved = self.sock.send(payload)
        except NOT_READY:
            moved = 0
        return None if moved == size else memoryview(payload)[moved:]

    async def write(self, call: Call, rest: memoryview | None) -> None:
        budget, silence = call.left, 0.0
        while rest:
            try:
                moved = self.sock.send(rest)
            except NOT_READY:
                if call.left <= 0:
                    raise self.overdue(call, silence) from None
                seconds, started = next_slice(call), monotonic()
                if call.runtime.blocking:
                    poller(self.sock, writing=True)(seconds * 1000)
                else:
                    await socket_ready(self.sock.fileno(), True, seconds)
                silence += charge(call, started)
            else:
                rest = rest[moved:]
                call.left, silence = min(budget, call.left + moved / FLOWING), 0.0

    async def read(self, call: Call, count: int) -> list[Any]:
        replies: list[Any] = []
        gets = self.reader.gets
        budget, silence, moved = call.left, 0.0, 0
        while True:
            while (reply := gets()) is not INCOMPLETE:
                replies.append(reply)
                if len(replies) == count:
                    return replies
            if moved:
                call.left, silence = min(budget, call.left + moved / FLOWING), 0.0
            elif call.left > 0:
                seconds, started = next_slice(call), monotonic()
                if call.runtime.blocking:
                    self.poll(seconds * 1000)
                else:
                    await socket_ready(self.sock.fileno(), False, seconds)
                silence += charge(call, started)
            # The socket has the last word, however late this thread or task was woken.
            moved = self.pull()
            if not moved and call.left <= 0:
                raise self.overdue(call, silence)

    def listen(self) -> Any:
        """Block for the next reply, with no deadline."""
        while (reply := self.reader.gets()) is INCOMPLETE:
            while not self.pull():
                self.poll(None)
        return reply

    def pull(self) -> int:
        try:
            moved = self.sock.recv_into(self.buffer)
        except NOT_READY:
            return 0
        if not moved:
            raise ConnectionResetError("the server closed the connection")
        self.reader.feed(self.buffer, 0, moved)
        return moved

    def overdue(self, call: Call, silence: float) -> Busy:
        # A large request may still be draining from the kernel's buffer, which looks like silence.
        if silence >= call.timeout / 2 and self.written <= CHUNK:
            return Unavailable(f"{self.name} did not answer for {silence:.2g} s")
        return out_of_time(self.name)


BROKEN = (OSError, Garbled)
