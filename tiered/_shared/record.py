"""The bytes of an entry in the shared tier, format 1.

An entry is a lease, a value, or a value with a lease beside it, so all have one header. The lease
fields come first and are patched in place; the checksum covers everything after itself.
"""

import struct

import msgspec
from xxhash import xxh3_64_intdigest

VERSION = 1
LEASE, VALUE, ABSENT = range(3)

TOKEN_BITS = 96
# The version and the token: what a swap compares.
STAMP_BYTES = 1 + TOKEN_BITS // 8
WANTED_AT = STAMP_BYTES
DEADLINE_AT = WANTED_AT + 1
# How long Redis keeps a lease that nobody renews or takes over.
LEASE_MILLISECONDS = 60_000

DEADLINE = struct.Struct("<d")
_LOCK = struct.Struct("<13sxd")
_CHECKSUM = struct.Struct("<Q")
_FACTS = struct.Struct("<B8sQddI")
_HEADER = struct.Struct("<13sxdQB8sQddI")
_HEADER_BYTES = _HEADER.size
_CHECKED_FROM = _LOCK.size + _CHECKSUM.size


class Record(msgspec.Struct, gc=False):
    """Times are on the log server's clock."""

    stamp: bytes
    leased_until: float
    kind: int
    epoch: bytes
    # The highest log position that the node knew of when the load began.
    position: int
    born: float
    expires: float
    tags: tuple[str, ...]
    payload: bytes


def stamp_of(token: int) -> bytes:
    return (VERSION << TOKEN_BITS | token).to_bytes(STAMP_BYTES)


def pack_lock(stamp: bytes, until: float) -> bytes:
    return _LOCK.pack(stamp, until)


def pack_lease(stamp: bytes, until: float, epoch: bytes, position: int) -> bytes:
    return _HEADER.pack(stamp, until, 0, LEASE, epoch, position, 0.0, 0.0, 0)


def pack(record: Record) -> bytes:
    names = "\n".join(record.tags).encode()
    facts = (record.kind, record.epoch, record.position, record.born, record.expires, len(names))
    checked = _FACTS.pack(*facts) + names + record.payload
    lock = _LOCK.pack(record.stamp, record.leased_until)
    return lock + _CHECKSUM.pack(xxh3_64_intdigest(checked)) + checked


def unpack(raw: object) -> Record | None:
    """None for no entry, another format, or damage."""
    if type(raw) is not bytes or len(raw) < _HEADER_BYTES or raw[0] != VERSION:
        return None
    stamp, until, checksum, kind, epoch, position, born, expires, names = _HEADER.unpack_from(raw)
    if kind == LEASE:
        if len(raw) != _HEADER_BYTES:
            return None
    elif checksum != xxh3_64_intdigest(raw[_CHECKED_FROM:]):
        return None
    end = _HEADER_BYTES + names
    tags = tuple(raw[_HEADER_BYTES:end].decode(errors="replace").split("\n")) if names else ()
    return Record(stamp, until, kind, epoch, position, born, expires, tags, raw[end:])
