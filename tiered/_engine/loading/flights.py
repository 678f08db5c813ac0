"""One read of Redis and one load per key at a time, within a node.

A flight is registered before Redis is read. An invalidation unregisters it: those who joined
before still get its result, later callers start a new flight, and the result is not stored.
"""

from enum import Enum, auto
from typing import Literal

import msgspec

from tiered._base.runtime import Signal
from tiered._local.entry import Entry

Source = Literal["local", "redis", "origin", "bloom", "fallback"]


class Ending(Enum):
    """How a flight can end, beside an entry or the loader's error."""

    # Cancelled, overtaken, or content with a stale value: the waiters start over.
    RETRY = auto()
    # The value cannot be shared: each waiter runs its own loader.
    PRIVATE = auto()
    HELD_BACK = auto()


class Flight(msgspec.Struct, eq=False):
    began: float
    tick: int
    thread: int
    # Made by the first waiter, under the node's lock.
    signal: Signal | None = None
    outcome: Entry | Exception | Ending | None = None
    source: Source = "origin"
    # Its leader has had to queue for the origin, which a waiter with a stale value need not.
    queued: bool = False

    def queue(self) -> None:
        """Under the node's lock. Those who wait already start over, and so look again."""
        self.queued = True
        signal, self.signal = self.signal, None
        if signal:
            signal.fire()
