"""One connection. Its socket never blocks and belongs to no loop, so any caller can drive it.

Replies are matched to commands by their order alone. So a wire serves only the process that opened
it, and must have no unread bytes when a round trip starts or ends.

A NAT silently drops the connections of a paused process, which looks like a slow server. So while
a request goes unanswered, a new connection is tried beside it.
A slow server answers the old one first. If only the new one is answered, the old one is dead.
"""

import contextlib
import socket
import ssl
import weakref
from collections.abc import Callable
from os import getpid
from time import monotonic
from typing import Any

from hiredis import PushNotification, Reader
from redis.exceptions import ResponseError

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.runtime import BLOCKING, drive
from tiered._store.link.resp import LongString, starts_long_string
from tiered._store.link.waiting import SLICES, out_of_time, poller, socket_ready

# More than a TLS record, so that OpenSSL keeps back nothing that a poll would miss.
CHUNK = 64 * 1024
# A first read of this many bytes may be the start of a long string.
_LONG_READ = 1024
# Bytes a second. Time in which data moves at least this fast is not taken from the budget.
FLOWING = 4 * 1024 * 1024
# Shares of the timeout: the silence after which a new connection is tried, and each later wait.
DOUBT = 1 / 8
RECHECK = 1 / 32
NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# What the reader gives until a whole reply has arrived.
INCOMPLETE = object()
# Tells whether a new connection has been answered since the given time.
TryAnother = Callable[[Budget, float], bool]


class Garbled(Exception):
    """The peer does not keep to Redis's protocol."""


class Unusable(ConnectionError):
    """The wire turned a request away without touching the network."""


class SilentlyDropped(ConnectionError):
    """The wire stays silent although the server answers a new one."""


BROKEN = (OSError, Garbled)


def is_broken(error: BaseException) -> bool:
    """A signal's handler may raise a `TimeoutError` too, but that has no `errno`."""
    return isinstance(error, ConnectionError | Garbled) or (
        isinstance(error, OSError) and error.errno is not None
    )


class Wire:
    """Methods raise one of `BROKEN` or `NoReply`. After any exception it is fit only to close."""

    def __init__(self, sock: socket.socket, name: str) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.name = name
        self.pid = getpid()
        self.born = monotonic()
        # When the last request began, and when the server last gave or took bytes after that.
        self.asked = self.heard = self.born
        self.lag = 0.0  # How long the round trip before that one took.
        self.severed = False
        self.renewal = b""  # The `Credentials.renewal` that it has logged in with.
        self.buffer = bytearray(CHUNK)
        self.poll = poller(sock, writing=False)
        self.written = 0  # The size of the last request.
        self.listens = False  # A subscriber is sent what it did not ask for.
        # The error replies so far. While it is empty, nobody needs to look for one.
        refusals: list[Exception] = []
        self.refusals = refusals

        def refuse(text: str) -> Exception:
            refusals.append(ResponseError(text))  # Unlike in redis-py, the code stays in front.
            return refusals[-1]

        self.reader = Reader(Garbled, refuse, notEnoughData=INCOMPLETE)
        # Closes this process's descriptor only, so it is also right after a fork.
        self.close = sock.close
        weakref.finalize(self, sock.close).atexit = False

    @property
    def inherited(self) -> bool:
        return self.pid != getpid()

    def sever(self) -> None:
        """Wake whoever is using it, from another thread. They close it."""
        if not self.inherited:
            self.severed = True
            with contextlib.suppress(OSError):
                # SSLSocket's own shutdown() would let a concurrent send go out in the clear.
                socket.socket.shutdown(self.sock, socket.SHUT_RDWR)

    async def exchange(
        self,
        budget: Budget,
        request: bytes,
        count: int,
        try_another: TryAnother | None = None,
    ) -> list[Any]:
        """Write the request and read `count` replies. A later call may do the reading.

        Every Redis hit runs this, so the usual way through it calls no other Python function.
        """
        replies: list[Any] = []
        unsent: bytes | memoryview = request
        reader, most, silence = self.reader, budget.left, 0.0
        ready = prompt = bool(request)
        new_one_answered, is_first_read = False, ready
        long: LongString | None = None
        if request:
            if self.pid != getpid() or (self.written and not self.listens and self.poll(0)):
                raise Unusable("the connection is another process's, closed, or out of step")
            self.written, self.lag, self.asked = len(request), self.heard - self.asked, monotonic()
        while True:
            if not ready:
                # No wait costs more than a slice, as in `waiting`.
                started, longest = monotonic(), budget.timeout / SLICES
                if (seconds := budget.timeout * (DOUBT if prompt else RECHECK)) > budget.left:
                    seconds = max(budget.left, 0)
                poll = poller(self.sock, writing=True) if unsent else self.poll
                if budget.runtime.blocking:
                    poll(seconds * 1000)
                else:
                    await socket_ready(self.sock.fileno(), bool(unsent), poll, seconds)
                if (spent := monotonic() - started) > longest:
                    spent = longest
                budget.left -= spent
                silence += spent
                if self.pid != getpid():
                    raise Unusable("the connection is another process's")
            # Try the socket before giving up, however late this thread or task was woken.
            try:
                moved = self.sock.send(unsent) if unsent else self.sock.recv_into(self.buffer)
            except NOT_READY:
                if budget.left <= 0:
                    raise self.overdue(budget, silence) from None
                if new_one_answered:
                    raise SilentlyDropped("a new connection was answered before it") from None
                if try_another and (since := self.doubtful_from(budget)) < monotonic():
                    new_one_answered = try_another(budget, since)
                ready = prompt = False
                continue
            if not unsent:
                if not moved:
                    raise ConnectionResetError("the server closed the connection")
                if moved > _LONG_READ and is_first_read and count == 1 and not self.listens:
                    start = starts_long_string(self.buffer, 0, moved)
                    long = start and LongString(start, reader)
                self.heard, is_first_read = monotonic(), False
                taken = long.take(self.buffer, moved) if long else 0
                reader.feed(self.buffer, taken, moved - taken)  # type: ignore[arg-type]
                while (reply := reader.gets()) is not INCOMPLETE:
                    if self.listens:
                        return [reply]
                    if type(reply) is not PushNotification:
                        replies.append(reply)
                    if len(replies) >= count and not reader.has_data():
                        if len(replies) > count:  # Any of them may be the extra one.
                            raise Garbled("it sent a reply that nobody asked for")
                        return [long.put_into(replies[0])] if long else replies
            elif moved < len(unsent):
                if unsent is not request:  # The first bytes only reach the kernel.
                    self.heard = monotonic()
                unsent = memoryview(unsent)[moved:]
            elif count:
                unsent, ready, silence = b"", False, 0.0
                if budget.meanwhile:
                    budget.meanwhile()
                continue
            else:
                return replies
            budget.left = min(most, budget.left + moved / FLOWING)
            ready, new_one_answered, silence = True, False, 0.0

    def listen(self, seconds: float) -> Any:
        """Block for a subscriber's next message. None if the time passes, which does no harm."""
        if (reply := self.reader.gets()) is not INCOMPLETE:
            return reply
        budget = Budget(BLOCKING, seconds / RECHECK)  # So that it waits in one piece.
        budget.left = seconds
        try:
            return drive(self.exchange(budget, b"", 1))[0]
        except NoReply:
            return None

    def doubtful_from(self, budget: Budget) -> float:
        """When silence is no longer explained by a distant server or a large request."""
        usual = min(max(budget.timeout * DOUBT, 2 * self.lag), budget.timeout / 2)
        return max(self.asked, self.heard) + usual + self.written / FLOWING

    def overdue(self, budget: Budget, silence: float) -> NoReply:
        # A large request may still be draining from the kernel's buffer, which looks like silence.
        if silence >= budget.timeout / 2 and self.written <= CHUNK:
            return Unavailable(f"{self.name} did not answer for {silence:.2g} s")
        return out_of_time(self.name)
