"""A connection that listens to one channel."""

import threading

from tiered._base.call import Unavailable
from tiered._shared.link.pool import Pool
from tiered._shared.link.wire import BROKEN, Wire


class WireSubscription:
    def __init__(self, pool: Pool, wire: Wire) -> None:
        self.pool = pool
        self.wire = wire
        self.closed = False
        self.receiving = threading.Lock()

    def receive(self) -> bytes:
        try:
            with self.receiving:
                while not self.closed:
                    reply = self.wire.listen()
                    if not isinstance(reply, list):
                        break
                    if reply[0] == b"message":
                        return reply[2]  # type: ignore[no-any-return]
        except BROKEN:
            pass
        finally:
            if self.closed:
                self.close()
        self.close()
        raise Unavailable(f"the subscription to {self.wire.name} has ended")

    def close(self) -> None:
        self.closed = True
        self.pool.sever(self.wire)
        # A receiver is still using the descriptor: it wakes and comes here itself.
        if not self.receiving.locked():
            self.pool.discard(self.wire)
