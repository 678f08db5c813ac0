"""The bytes of an entry in the shared tier, format 1.

An entry is a lease, a value, or a value with a lease beside it, so all have one header. Numbers are
little-endian, and times are doubles, in seconds on the log server's clock.

    Bytes  Field
    1      format
    12     a token; with the format, the *stamp*, which changes whenever the entry is replaced
    1      whether another node waits for the lease
    8      until when it is leased, or 0; negative in a *marked* entry
    8      XXH3-64 of all that follows, but for a tally; 0 in a bare lease
    1      kind: see below
    8, 8   the epoch and the log position
    8, 8   when it was loaded, and when it expires
    4      the length of the tags
           the tags, joined by newlines; a zero and 8 bytes if it has a version; the value
           only in a COUNTER, its *tally*: up to 32 steps, and then one byte with their number

A script cannot work out the checksum, so all that it changes lies outside of it. In a marked entry
the negative time is when the value was stored, and the token's first byte holds the marks. Its last
eight are the new expiry of a TOUCHED value, or the checksum that a COUNTABLE one has as a COUNTER.

A counter's number is its value plus the total of its last step. A step is an id and that total, of
8 bytes each. Release 0.2 adds a step for each increment, and this one overwrites its own last.

The tag of an input is `{NAMESPACE}KEY`, and `{NAMESPACE}%@HEX` tells which version of that
namespace was read. An entry that is right in one context only has that as its first tag, and
`_IN_CONTEXT` in front of its version, so that release 0.2 takes it for a miss.
"""

import struct
from collections.abc import Callable, Container, Iterable, Mapping
from random import Random
from typing import Any

import msgspec
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest

from tiered._base.interrupts import reraise_interrupt
from tiered._values.limits import HARMLESS

VERSION = 1
# The kinds. The odd ones hold a value: one whose ttl its writer chose, or its namespace did. An
# absent that was an error holds that error.
LEASE, VALUE, ABSENT, ORDINARY_VALUE, RAISED = range(5)
# Values that change without an event, so no node keeps a copy. The second has no tally yet.
COUNTER, NEW_COUNTER = 5, 7
# The payload of an absent whose ttl is its namespace's.
ORDINARY_ABSENT = b"\1"

# The marks. A STORED value was written and not loaded, so it may be the only copy. A DURABLE one is
# never a copy of a row: a lock, a counter or a session.
STORED, DURABLE, COUNTABLE, TOUCHED = 1, 2, 4, 8
# A tally's total stays below this, so that it is exact as a number of Lua's.
LARGEST_TOTAL = 2**46

TOKEN_BITS = 96
# The version and the token: what a swap compares.
STAMP_BYTES = 1 + TOKEN_BITS // 8
WANTED_AT = STAMP_BYTES
DEADLINE_AT = WANTED_AT + 1
# How long Redis keeps a lease that nobody renews or takes over.
LEASE_MILLISECONDS = 60_000

DEADLINE = struct.Struct("<d")
_LOCK = struct.Struct("<13sxd")
_START = struct.Struct("<13sxdQ")
_FACTS = struct.Struct("<B8sQddI")
_HEADER = struct.Struct("<13sxdQB8sQddI")
# With the format, the marks and the sign of the lease's time, in place of the stamp and that time.
_plain = struct.Struct("<BB19xbQB8sQddI").unpack_from
_STEP = struct.Struct("<8sq")
HEADER_BYTES = _HEADER.size
KIND_AT = _CHECKED_FROM = _START.size
BORN_AT = KIND_AT + 17
_SPARE_AT = STAMP_BYTES - 8
_FIRST_STEP, _LATER_STEP = b"tiered:1", b"tiered:n"
_MOST_STEPS = 32
# From this size on, a copy of the bytes costs more than the means to avoid one.
_LARGE = 1 << 14
_CONTEXT_BEGINS, _IN_CONTEXT = "%@", b"\0context:"
# A write judges an entry by its bytes up to this one.
LAST_PEEKED = 1023
LONGEST_VERSION = len(_IN_CONTEXT) + 9


class Record(msgspec.Struct, gc=False):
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
    marks: int = 0
    # What the tally adds to a counter's value.
    added: int = 0
    context: str = ""

    @property
    def stored_at(self) -> float:
        """0 for a loaded value."""
        if not self.marks & STORED:
            return 0.0
        return -self.leased_until if self.leased_until < 0 else self.born

    @property
    def durable(self) -> bool:
        return bool(self.marks & DURABLE)


def new_stamp(chance: Random) -> bytes:
    return (VERSION << TOKEN_BITS | chance.getrandbits(TOKEN_BITS)).to_bytes(STAMP_BYTES)


def marked_stamp(marks: int, event_id: bytes) -> bytes:
    return b"\1%c%b%b" % (marks, event_id[:7], event_id[12:])


def fence_stamp(event_id: bytes) -> bytes:
    """The stamp of a *fence*: a lease in a deleted entry's place, until the event is logged."""
    return b"\1" + event_id[:8] + event_id[12:]


def event_of_fence(stamp: bytes) -> bytes:
    return stamp[1:9] + bytes(4) + stamp[9:]


def version_prefix(version: str) -> bytes:
    """For payloads. No coder's begins with a zero, so a reader with no version cannot open it."""
    return b"\0" + xxh3_64_digest(version.encode())


def version_of(payload: bytes) -> bytes:
    return payload[:9] if payload[:1] == b"\0" else b""


def without_version(payload: bytes) -> bytes:
    return payload[len(version_of(payload)) :]


def pack_lock(stamp: bytes, until: float) -> bytes:
    return _LOCK.pack(stamp, until)


def pack_lease(stamp: bytes, until: float, epoch: bytes, position: int, born: float = 0.0) -> bytes:
    """A fence is `born` when the call began that deleted the entry."""
    return _HEADER.pack(stamp, until, 0, LEASE, epoch, position, born, 0.0, 0)


def pack(record: Record) -> bytes:
    tags, stamp, payload = record.tags, record.stamp, record.payload
    if record.context:
        tags, payload = (record.context, *tags), _IN_CONTEXT + payload
    names = "\n".join(tags).encode()
    facts = _FACTS.pack(
        record.kind, record.epoch, record.position, record.born, record.expires, len(names)
    )
    if len(payload) < _LARGE:
        checksum = xxh3_64_intdigest(facts + names + payload)
    else:
        (hashed := xxh3_64(facts + names)).update(payload)
        checksum = hashed.intdigest()
    if record.marks & COUNTABLE:
        as_counter = xxh3_64_digest(b"%c%b%b%b" % (COUNTER, facts[1:], names, payload))
        stamp = stamp[:_SPARE_AT] + as_counter[::-1]
    tally = _STEP.pack(_FIRST_STEP, record.added) + b"\1" if record.kind == COUNTER else b""
    start = _START.pack(stamp, record.leased_until, checksum)
    return b"".join((start, facts, names, payload, tally))


def unpack(raw: object, whole: bool = True, view: bool = False) -> Record | None:
    """None for no entry, another format, or damage. Unless `whole`, its end is not looked at.

    With `view`, a large payload is a memoryview: a copy would double the time to read it.
    """
    if type(raw) is not bytes or len(raw) < HEADER_BYTES or raw[0] != VERSION:
        return None
    stamp, until, checksum, kind, epoch, position, born, expires, names = _HEADER.unpack_from(raw)
    marks = added = 0
    if until < 0:
        marks = stamp[1]
        if marks & TOUCHED:
            [expires] = DEADLINE.unpack_from(stamp, _SPARE_AT)
    if kind >= COUNTER:
        marks |= STORED | DURABLE
        if (
            whole
            and kind == COUNTER
            and _STEP.size < len(tally := tally_of(raw)) <= len(raw) - HEADER_BYTES
        ):
            added, raw = _last_step(tally)[1], raw[: -len(tally)]
    checked = raw[_CHECKED_FROM:] if len(raw) < _LARGE else memoryview(raw)[_CHECKED_FROM:]
    if whole and not (
        checksum == xxh3_64_intdigest(checked) and kind <= NEW_COUNTER
        if kind
        else len(raw) == HEADER_BYTES
    ):
        return None
    end = HEADER_BYTES + names
    payload: Any = memoryview(raw)[end:] if view and len(raw) >= _LARGE else raw[end:]
    record = Record(stamp, until, kind, epoch, position, born, expires, (), payload, marks, added)
    if names:
        record.tags = tags = tuple(raw[HEADER_BYTES:end].decode(errors="replace").split("\n"))
        if tags[0].startswith(_CONTEXT_BEGINS):
            record.context, record.tags = tags[0], tags[1:]
            record.payload = payload[len(_IN_CONTEXT) :]
    return record


def plain_values(
    texts: Iterable[str],
    found: Iterable[Any],
    epoch: bytes,
    floor: int,
    now: float,
    oldest: float,
    version: bytes,
    readers: Mapping[bytes, tuple[Callable[[bytes], Any], int]],
    tagged: Container[str],
    admits: Callable[[str, bytes, int], bool],
) -> dict[str, Any]:
    """By text, the values of entries that are small, fresh and of that version.

    This is a fast form of `unpack`, and skips every other entry. `readers` is `Coder.readers`.
    `admits(text, tags, position)` decides on an entry that has tags, or is among the `tagged`.
    """
    values, untagged = {}, HEADER_BYTES + len(version)
    for text, raw in zip(texts, found):  # noqa: B905 - a keyword makes it slower.
        if raw is None:
            continue
        try:
            form, marks, sign, checksum, kind, its_epoch, position, born, expires, tags = _plain(
                raw
            )
            if (
                its_epoch == epoch
                and position >= floor
                and expires > now
                and born > oldest
                and (kind == ORDINARY_VALUE or kind == VALUE)  # noqa: SIM109 - it is quicker.
                and form == VERSION
                and not (sign < 0 and marks & TOUCHED)
                and len(raw) <= HARMLESS
                and checksum == xxh3_64_intdigest(raw[_CHECKED_FROM:])
                and (not version or raw.startswith(version, HEADER_BYTES + tags))
                and (
                    not (tags or text in tagged)
                    or admits(text, raw[HEADER_BYTES : HEADER_BYTES + tags], position)
                )
            ):
                start = untagged + tags
                read, skipped = readers[raw[start : start + raw[start + 1]]]
                values[text] = read(raw[start + skipped :])
        except Exception as error:  # No reply, a new header, or bytes that do not read.
            reraise_interrupt(error)
    return values


# What the scripts do to an entry's bytes, for the store in memory.


def without_value(entry: bytes) -> bytes:
    return entry[: HEADER_BYTES + _HEADER.unpack_from(entry)[-1] + LONGEST_VERSION]


def tally_of(counter: bytes) -> bytes:
    return counter[-1 - counter[-1] * _STEP.size :]


def is_first_step(tally: bytes) -> bool:
    return _last_step(tally)[0] == _FIRST_STEP


def stepped(tally: bytes, step: int) -> bytes | None:
    """None if the total would be too large."""
    id, total = _last_step(tally)
    if abs(total + step) >= LARGEST_TOTAL:
        return None
    steps = tally[: -1 - _STEP.size * (id in (_FIRST_STEP, _LATER_STEP))]
    steps = (steps + _STEP.pack(_LATER_STEP, total + step))[-_MOST_STEPS * _STEP.size :]
    return steps + bytes([len(steps) // _STEP.size])


def as_counter(countable: bytes, step: int) -> bytes:
    lock = b"\1%c%b" % (STORED | DURABLE, countable[2 : _LOCK.size])
    checked = b"%c%b" % (COUNTER, countable[_CHECKED_FROM + 1 :])
    return lock + countable[_SPARE_AT:STAMP_BYTES] + checked + _STEP.pack(_FIRST_STEP, step) + b"\1"


def touched(entry: bytes, event_id: bytes, expires: float) -> bytes:
    old = unpack(entry)
    assert old is not None
    marks = old.marks & (STORED | DURABLE) | TOUCHED
    stamp = b"\1%c%b%b" % (marks, event_id[-3:], DEADLINE.pack(expires))
    since = old.leased_until if old.leased_until < 0 else -old.born
    return _LOCK.pack(stamp, since) + entry[_LOCK.size :]


def last_written(entry: bytes) -> float:
    """When the call that last wrote it began, at the latest."""
    head = unpack(entry, whole=False)
    return max(head.born, -head.leased_until) if head else 0.0


def stored_no_earlier(entry: bytes, time: float) -> bytes:
    stamp, until = _LOCK.unpack_from(entry)
    return _LOCK.pack(stamp, min(until, -time)) + entry[_LOCK.size :]


def _last_step(tally: bytes) -> tuple[bytes, int]:
    return _STEP.unpack_from(tally, len(tally) - 1 - _STEP.size)
