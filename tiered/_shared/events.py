"""The messages of the log and the channel, format 1.

An event is the same bytes in both: `E`, the epoch (8 bytes), the position (16 digits), the
previous event's mark, its own (16 bytes each), then MessagePack `[format, changes]`.
"""

from enum import IntEnum
from typing import NamedTuple

import msgspec

VERSION = 1
EPOCH_BYTES = 8
# The channel also carries `W` and an entry's name when a wanted lease ends, and `N` for an epoch.
WAKE = b"W"
NEW_EPOCH = b"N"
_PAYLOAD_AT = 57


class Kind(IntEnum):
    KEY = 0
    TAG = 1
    CLEAR = 2
    CLEAR_ABSENT = 3
    ALL_TAGS = 4
    # Invalidates nothing: tells the nodes to look at the blob that it names.
    NOTICE = 5


# One thing to invalidate: its kind, namespace and name, with "" where one does not apply.
Target = tuple[Kind, str, str]
EVERY_TAG: Target = (Kind.ALL_TAGS, "", "")


class Change(msgspec.Struct, array_like=True, frozen=True):
    kind: Kind
    namespace: str
    names: list[str]
    # For a change sent again in a new epoch: the mark of the event that first carried it.
    again: bytes = b""


class Event(NamedTuple):
    epoch: bytes
    position: int
    previous: bytes
    mark: bytes
    payload: bytes


_DECODER = msgspec.msgpack.Decoder(tuple[int, list[Change]])


def group_of(kind: Kind, namespace: str) -> str:
    """The name of the floor that a CLEAR, CLEAR_ABSENT or ALL_TAGS raises."""
    return f"{kind:d}{namespace}"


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
    return b"E%b%016d%b%b%b" % event


def unpack_event(message: bytes) -> Event | None:
    digits = message[9:25]
    if len(message) < _PAYLOAD_AT or message[:1] != b"E" or not digits.isdigit():
        return None
    return Event(message[1:9], int(digits), message[25:41], message[41:57], message[_PAYLOAD_AT:])
