"""All that happened to one fleet in a drill. Times are of the machine's monotonic clock."""

import zlib

from msgspec import Struct

from tiered._tools.drill.linearizability import Call

ABSENT = 0
"""The version of a row that does not exist."""


def digest(value: object) -> int:
    """Differs for values that differ in content or in type."""
    return zlib.crc32(repr(value).encode())


class Failure(Struct, frozen=True, array_like=True):
    name: str
    message: str
    from_origin: bool
    """The database failed, or the origin limits refused the call. Anything else is the cache's."""


class RecordedRead(Struct, array_like=True, gc=False):
    node: int
    key: int
    due: float
    """When the workload wanted it to begin. Latency counts from here, so a backlog shows."""
    began: float
    ended: float
    version: int = ABSENT
    digest: int = 0
    source: str = ""
    stale: bool = False
    failure: Failure | None = None


class RecordedWrite(Struct, array_like=True, gc=False):
    """A commit, then the invalidation that announces it."""

    node: int
    key: int
    version: int
    committed: float
    invalidated: float
    delivered: bool
    failure: Failure | None = None


class Load(Struct, array_like=True, gc=False):
    """A query that the cache sent to the database."""

    node: int
    key: int
    asked: float | None
    """When the read began in whose thread it ran, or None if it ran in no reader's thread."""
    began: float
    ended: float
    version: int | None
    """None if the query failed."""
    ttl: float
    """The longest that its result may count as fresh."""


class Sample(Struct, array_like=True, gc=False):
    """A node's account of its health, true at some moment between `began` and `ended`."""

    node: int
    began: float
    ended: float
    state: str
    pending: int


class Version(Struct, array_like=True, gc=False):
    """A row as the database itself recorded it."""

    key: int
    version: int
    digest: int
    began: float
    """When its transaction began: nobody can have read it earlier."""


class Cut(Struct, frozen=True):
    """A time in which the drill kept Redis from these nodes."""

    nodes: tuple[int, ...]
    began: float
    ended: float
    forgets: bool = False
    """Redis came out of it with less than it had acknowledged."""
    keys: frozenset[int] | None = None
    """Only the shard of these keys was gone, so the nodes still heard of every invalidation."""
    witnessed: bool = False
    """What it forgot was only its last moments, which a running node has heard."""


class History(Struct):
    """Loads before `start` warmed the cache, and count for no figure."""

    start: float = 0.0
    reads: list[RecordedRead] = []
    writes: list[RecordedWrite] = []
    loads: list[Load] = []
    samples: list[Sample] = []
    versions: list[Version] = []
    cuts: list[Cut] = []
    slowdowns: list[tuple[float, float]] = []
    """From when to when the drill delayed Redis's answers."""
    has_outbox: bool = False
    """Relays may send any write's invalidation again."""
    lags: list[float] = []
    """How long after it fell due each request was sent. No wait for a free thread is in that."""
    stored: list[Call] = []
    """The calls on sessions, the lock and the counter."""
    setbacks: list[Call] = []
    """What the drill made Redis do to those: its snapshots, rollbacks and losses."""

    def absorb(self, other: "History") -> None:
        self.reads += other.reads
        self.writes += other.writes
        self.loads += other.loads
        self.samples += other.samples
        self.lags += other.lags
        self.stored += other.stored
