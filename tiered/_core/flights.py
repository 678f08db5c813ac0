"""One read of Redis and one load per key at a time, within a node.

A flight is registered before Redis is read. An invalidation unregisters it: those who joined
before still get its result, later callers start a new flight, and the result is not stored.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any

import msgspec

from tiered._base.runtime import Signal


class Ending(Enum):
    """How a key's flight can end, beside a result or the loader's error."""

    # Cancelled, or content with a stale value: the waiters start over.
    RETRY = auto()
    # The value cannot be shared: each waiter runs its own loader.
    PRIVATE = auto()
    HELD_BACK = auto()


class Landing(Signal):
    """The signal that wakes the callers who wait for one key of a flight."""

    __slots__ = ("flight", "outcome", "source")

    def __init__(self, flight: "Flight") -> None:
        super().__init__()
        self.flight = flight
        self.outcome: object = None
        self.source: Any = None


class Flight(msgspec.Struct, eq=False):
    """A read and load of some keys, run by one caller: the *leader*."""

    began: float
    tick: int
    thread: int
    # The task that runs the load in steps (see `PausedRead`). That task must not wait for it.
    task: int = 0
    # By key, the tags that its leader knows before the load.
    tags: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    # The keys that have no result yet, and those of them that other callers wait for.
    texts: dict[str, None] = {}
    landings: dict[str, Landing] = {}
    # The leader is queueing for the origin, so a waiter that has a stale value takes that instead.
    queued: bool = False
    loading: bool = False
    # The stamp of its lease; and by caller, the flights and leases that its loader waits for.
    stamp: bytes = b""
    awaits: dict[object, Collection["Flight | bytes"]] = {}
    # A result was invalidated during the load. Only callers who joined before that may have it.
    overtaken: bool = False
    # The load's inputs, which waiting loaders inherit. See `inputs`.
    read: tuple[str, ...] = ()
    storable: bool = True


class Flights:
    """A namespace's flights. Changed under the node's lock."""

    __slots__ = ("open",)

    def __init__(self) -> None:
        self.open: dict[str, Flight] = {}

    def board(
        self,
        texts: Iterable[str],
        flight: Flight,
        worth_joining: Callable[[str, Flight, Flight], bool],
    ) -> dict[str, Landing]:
        """Add to the flight each key that no other flight has. Returns the signals of the rest."""
        flights, led, joined = self.open, flight.texts, {}
        for text in texts:
            if text in flights and worth_joining(text, other := flights[text], flight):
                if text not in other.landings:
                    other.landings[text] = Landing(other)
                joined[text] = other.landings[text]
            else:
                flights[text] = flight
                led[text] = None
        return joined

    def land(self, flight: Flight, outcomes: Mapping[str, object], source: Any = None) -> list[str]:
        """End these keys and wake their waiters. Returns the revoked keys, which are not stored."""
        flights, texts, landings, revoked = self.open, flight.texts, flight.landings, []
        for text in outcomes:
            texts.pop(text, None)
            if flights.get(text) is flight:
                del flights[text]
            else:
                revoked.append(text)
            if landings and (landing := landings.pop(text, None)):
                landing.outcome, landing.source = outcomes[text], source
                landing.fire()
        return revoked

    def queue(self, flight: Flight) -> None:
        """Mark the flight as queued, and make its waiters start over so that they see that."""
        flight.queued = True
        while flight.landings:
            landing = flight.landings.popitem()[1]
            landing.outcome = Ending.RETRY
            landing.fire()

    def revoke(self, text: str | None = None) -> None:
        """Unregister one key's flight, or all."""
        if text is None:
            self.open = {}
        else:
            self.open.pop(text, None)
