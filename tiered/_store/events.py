"""The messages of the log and the channel, format 1.

An event is the same bytes in both: `E`, the epoch (8 bytes), the position (16 digits), the
previous event's id, its own (16 bytes each), then MessagePack `[format, changes]`.

A change is `[kind, namespace, names, again, cause, earliest, latest, late]`, and may end after any
of them from the third on. Release 0.2 reads and writes the first four.
"""

from enum import IntEnum
from typing import NamedTuple

import msgspec

VERSION = 1
EPOCH_BYTES = 8
_ID_BYTES = 16
# The channel also carries `W` and an entry's name when a wanted lease ends, and `N` for an epoch.
WAKE = b"W"
NEW_EPOCH = b"N"
# Several events, each after its length and a space.
BUNDLE = WAKE + b"\xff"
# An event as far as its own id: the epoch, the position and the previous event's id.
EVENT_START = b"E%b%016d%b"
ID_AT, PAYLOAD_AT = 41, 57
# An epoch begins at the server's time in these units, so positions only grow.
POSITIONS_A_SECOND = 100_000
# Before the id in a change's `again`: release 0.2 must not delete these entries a second time.
SPARING = b"="


class Kind(IntEnum):
    KEY = 0
    TAG = 1
    CLEAR = 2
    CLEAR_ABSENT = 3
    ALL_TAGS = 4
    # Invalidates nothing: tells the nodes to look at the blob that it names.
    NOTICE = 5


# An enum's member is slow to look up, and every write and event needs this one.
KEY = Kind.KEY

# One thing to invalidate: its kind, namespace and name, with "" where one does not apply.
Target = tuple[Kind, str, str]
EVERY_TAG: Target = (Kind.ALL_TAGS, "", "")


class Cause(IntEnum):
    """The kind of call that made a change."""

    # From the command or the console. No node takes such a key for a clear, whatever its shape.
    OPERATOR = -1
    INVALIDATE = 0
    DELETE = 1
    # The audit has found the entry stale.
    AUDIT = 2
    # It stands for more invalidations than a node could queue.
    OVERFLOW = 3
    # The second half of `invalidate_again_after`.
    REPEAT = 4
    SET = 5
    # The rest say nothing against the earlier value, so sending them again deletes no entry.
    # A SAVE is the `set` of a session, or one with a condition.
    SAVE = 6
    ADD = 7
    INCR = 8
    TOUCH = 9


# No call has asked for these changes, so they must end no lock, counter or session.
SPARE_DURABLE = Cause.OVERFLOW, Cause.REPEAT


class Change(msgspec.Struct, array_like=True, gc=False):
    kind: Kind
    namespace: str
    names: list[str]
    # For a change sent again in a new epoch: the id of the event that first carried it.
    again: bytes = b""
    # A `Cause`, or a number that a later release has added.
    cause: int = Cause.INVALIDATE
    # Its call began between these two times on the log server's clock. 0 if they are not known.
    earliest: float = 0.0
    latest: float = 0.0
    # It was queued or is sent again, so it spares the values that were stored after `latest`.
    late: bool = False

    @property
    def ends_entries(self) -> bool:
        """Whether it ends the entries in Redis, and not only the nodes' copies."""
        return self.cause <= Cause.SET if self.latest else len(self.again) <= _ID_BYTES

    @property
    def first_event(self) -> bytes:
        return self.again[-_ID_BYTES:]

    @property
    def spares_durable(self) -> bool:
        return self.cause in SPARE_DURABLE

    def spares(self, stored_at: float) -> bool:
        """Whether a value that was stored at that time is the call's own, or a newer one."""
        return self.latest < stored_at or (self.cause == Cause.SET and self.earliest == stored_at)


class Event(NamedTuple):
    epoch: bytes
    position: int
    previous: bytes
    event_id: bytes
    payload: bytes


_DECODER = msgspec.msgpack.Decoder(tuple[int, list[Change]])
pack_change = msgspec.msgpack.Encoder().encode


def pack_changes(changes: list[Change]) -> bytes:
    return msgspec.msgpack.encode((VERSION, changes))


def unpack_changes(payload: bytes) -> list[Change] | None:
    """None if this release cannot tell what the event invalidates."""
    try:
        version, changes = _DECODER.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return changes if version == VERSION else None


def pack_event(event: Event) -> bytes:
    return (EVENT_START + b"%b%b") % event


def unbundle(bundle: bytes) -> list[bytes]:
    """As far as it is whole."""
    messages, at = [], len(BUNDLE)
    while (space := bundle.find(b" ", at, at + 10)) > 0 and bundle[at:space].isdigit():
        at = space + 1 + int(bundle[at:space])
        messages.append(bundle[space + 1 : at])
    return messages


def unpack_event(message: bytes) -> Event | None:
    digits = message[9:25]
    if len(message) < PAYLOAD_AT or message[:1] != b"E" or not digits.isdigit():
        return None
    id, payload = message[ID_AT:PAYLOAD_AT], message[PAYLOAD_AT:]
    return Event(message[1:9], int(digits), message[25:ID_AT], id, payload)
