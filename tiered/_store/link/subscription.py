"""A connection that listens to one channel."""

import threading

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.runtime import BLOCKING, drive
from tiered._store.link.credentials import Credentials
from tiered._store.link.pool import Pool
from tiered._store.link.resp import pack
from tiered._store.link.wire import BROKEN, INCOMPLETE, Garbled, Wire

# How often the receiver looks for a new token. Under TLS no other thread may write meanwhile.
WAKE_SECONDS = 5.0


class WireSubscription:
    def __init__(self, pool: Pool, wire: Wire, channel: bytes, credentials: Credentials) -> None:
        self.pool = pool
        self.wire = wire
        self.channel = channel
        self.credentials = credentials
        self.closed = False
        self.receiving = threading.Lock()

    def receive(self) -> bytes:
        if self.wire.inherited:  # The lock may be held by a thread that the fork left behind.
            raise Unavailable(f"the subscription to {self.wire.name} is another process's")
        try:
            with self.receiving:
                while not self.closed:
                    if self.wire.renewal is not self.credentials.renewal:
                        self.log_in()
                    if self.is_message(reply := self.wire.listen(WAKE_SECONDS)):
                        return reply[2]  # type: ignore[no-any-return]
        except (NoReply, *BROKEN):
            pass
        finally:
            if self.closed:
                self.close()
        self.close()
        raise Unavailable(f"the subscription to {self.wire.name} has ended")

    def drain(self) -> list[bytes]:
        messages = []
        try:
            for reply in iter(self.wire.reader.gets, INCOMPLETE):
                if self.is_message(reply):
                    messages.append(reply[2])
        except Garbled:
            self.close()
        return messages

    def is_message(self, reply: object) -> bool:
        """An error closes the subscription, unless it only refuses a new token."""
        if isinstance(reply, Exception) and str(reply).startswith("WRONGPASS"):
            self.wire.refusals.clear()
            self.credentials.refused()
        elif isinstance(reply, Exception):
            self.close()
        return isinstance(reply, list) and reply[0] == b"message"

    def log_in(self) -> None:
        # RESP2 takes no AUTH from a subscriber. Redis runs what one read brings with no other
        # client's command in between, so no message falls into the gap.
        renewal = self.wire.renewal = self.credentials.renewal
        request = pack(("UNSUBSCRIBE",)) + renewal + pack(("SUBSCRIBE", self.channel))
        drive(self.wire.exchange(Budget(BLOCKING, WAKE_SECONDS), request, 0))

    def close(self) -> None:
        if self.wire.inherited:
            self.wire.close()
            return
        self.closed = True
        self.pool.sever(self.wire)
        # A receiver is still using the descriptor: it wakes and comes here itself.
        if not self.receiving.locked():
            self.pool.discard(self.wire)
