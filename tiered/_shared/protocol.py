"""What the engine needs from a shared tier.

A store keeps bytes and makes no judgement: which entry is valid, and whether the log still
continues a node's history, is decided once, in the engine, for Redis and memory alike.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from tiered._base.call import Busy, Call
from tiered._shared.link.protocol import Subscription

# The log keeps between one and two such spans of its newest events.
LOG_SPAN_BYTES = 4 << 20
# What one event costs beyond its message.
EVENT_OVERHEAD = 32
PAGE_EVENTS = 500
PAGE_BYTES = 1 << 20
# Past this, the oldest floors merge into one horizon, which only tagged entries have to clear.
MAX_TAG_FLOORS = 131_072


class Cursor(NamedTuple):
    """A place in the log. Positions are reused after a rollback; marks never are."""

    epoch: bytes
    position: int
    mark: bytes


NOWHERE = Cursor(b"", 0, b"")


class Page(NamedTuple):
    head: Cursor
    # The log server's clock, in seconds.
    time: float
    # The events after the cursor, or the oldest that remain.
    messages: list[bytes]
    # The floors of whole groups; left empty for a cursor at the head.
    floors: dict[str, int]


class Append(NamedTuple):
    """One event, and what it does to the shared tier."""

    mark: bytes
    payload: bytes
    # Entries to delete, each with the lease that takes its place, or b"".
    entries: Mapping[bytes, bytes]
    groups: Sequence[str]
    tags: Sequence[str]


class Receipt(NamedTuple):
    epoch: bytes
    position: int
    # Entries on a shard that could not be reached. The event was logged all the same.
    missed: frozenset[bytes] = frozenset()


class Action(IntEnum):
    PUT = 0
    PATCH = 1
    DELETE = 2


class Swap(NamedTuple):
    """A change to an entry that happens only if the entry still begins with `stamp`."""

    name: bytes
    stamp: bytes
    action: Action
    data: bytes = b""
    # PUT sets the physical expiry; PATCH only ever extends it.
    milliseconds: int = 0
    offset: int = 0
    # Tell the nodes that marked the entry as wanted.
    wake: bool = False


class Full(Busy):
    """The entry is missing, and there is no memory for a lease."""


# An entry's bytes, None if there is none, or why its shard gave no answer.
Found = bytes | Busy | None


class Store(Protocol):
    """Each method raises `Busy` or `Unavailable` when Redis as a whole gives no answer."""

    prefix: bytes

    @property
    def opened(self) -> int:
        """Grows with each new connection."""

    @property
    def resent(self) -> int:
        """Grows before a command is sent again, whose first copy may still be on its way."""

    async def read(self, call: Call, names: Sequence[bytes]) -> list[Found]: ...

    async def claim(self, call: Call, names: Sequence[bytes], lease: bytes) -> list[Found]:
        """As `read`, and each entry reported as None now holds the lease."""

    async def swap(self, call: Call, swaps: Sequence[Swap]) -> list[bool | Busy]:
        """Whether each stamp matched. A PUT that finds no memory deletes the entry instead."""

    async def append(self, call: Call, append: Append) -> Receipt:
        """Apply the change, log it and publish it."""

    async def follow(self, call: Call, cursor: Cursor, retire: bytes = b"") -> Page:
        """The heartbeat. Starts a new epoch if the current one is damaged or is `retire`."""

    async def read_log(self, call: Call, cursor: Cursor) -> Page:
        """As `follow`, for a reader other than the heartbeat."""

    async def tag_floors(self, call: Call, epoch: bytes, tags: Sequence[str]) -> list[int] | None:
        """None if the epoch is over."""

    async def put_blob(
        self, call: Call, name: str, data: bytes, seconds: float, *, expect: bytes | None = None
    ) -> bool:
        """Keep bytes beside the log, if the blob holds `expect` (b"": if there is none).

        Empty data deletes it. False also when there is no memory.
        """

    async def get_blob(self, call: Call, name: str) -> bytes | None: ...

    async def put_report(self, call: Call, node: str, data: bytes, seconds: float) -> None:
        """Post a node's report for so long. Empty data withdraws it."""

    async def reports(self, call: Call) -> dict[str, bytes]: ...

    def subscribe(self, call: Call) -> Subscription: ...

    def after_fork(self) -> None: ...

    def close(self) -> None: ...
