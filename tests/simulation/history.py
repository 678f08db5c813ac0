"""What happened in one run, as the checker reads it. Times are on the scheduler's one clock."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

FALLBACK = -1


class Span(NamedTuple):
    start: float
    end: float

    def meets(self, start, end):
        return self.start <= end and start <= self.end


class Answer(NamedTuple):
    key: int
    # The number of the `Source` that made the value, None for "absent", or FALLBACK.
    value: int | None
    # Only `lookup` tells these.
    tier: str | None = None
    stale: bool | None = None


@dataclass(eq=False, slots=True)
class Call:
    kind: str
    node: int
    space: str
    keys: list
    start: float
    end: float = inf
    result: object = None
    error: BaseException | None = None
    answers: list = field(default_factory=list)
    fresh: bool = False
    unexpired: bool = False
    nested: bool = False
    # What its namespace's `vary_by` gave, if it has one.
    variant: int | None = None
    # What any `vary_by` gives in this call.
    context: int = 0
    in_transaction: bool = False
    # The keys that its transaction had invalidated.
    touched: tuple = ()
    # The local tier had a value for its one key when it began.
    held: bool = False
    # How many times it may spend `redis_timeout`: anew after each full event that it sends, and
    # each time that Redis tells it to wait for another's load.
    budgets: int = 1
    # For Redis, and for no load.
    waited: float = 0.0
    # When its node applied its invalidations. A `set` may first wait for a heartbeat.
    queued: float = inf

    def __str__(self):
        where = f" {self.space}{self.keys}" if self.space else f" {self.keys or ''}"
        return f"n{self.node} {self.kind}{where} @{self.start:.4f}"


@dataclass(eq=False, slots=True)
class Source:
    """One key's value, from a load or a `set`."""

    number: int
    call: Call
    key: int
    absent: bool
    tags: tuple
    # When it read the origin: when the load began, or else its snapshot.
    as_of: float
    ttl: float
    load: "Load | None" = None
    uncommitted: bool = False

    def __str__(self):
        value = "absent" if self.absent else "value"
        return f"{value} #{self.number} (as of {self.as_of:.4f}, tags {self.tags}, by {self.call})"


@dataclass(eq=False, slots=True)
class Load:
    """One run of a loader."""

    call: Call
    start: float
    detached: bool
    end: float = inf
    succeeded: bool = False
    # The reads that it made of other namespaces, from which its values are made.
    reads: list = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Invalidation:
    call: Call
    # As in the log, or (REBUILD, namespace, "").
    target: tuple

    def __str__(self):
        return str(self.call)


REBUILD = "rebuild"


@dataclass(eq=False, slots=True)
class Event:
    """An append that reached a server."""

    node: int
    sent: float
    landed: float
    event_id: bytes
    changes: list
    previous: tuple
    # The entries whose shard was out of reach.
    missed: frozenset
    on_demoted: bool
    rolled_back: bool = False
    # From when no node could tell that Redis had it, or a witness that missed it vouched.
    forgotten: float = inf
    applied: dict = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Attempt:
    """A call on a stored value."""

    # As the drills' checker takes it.
    call: object
    consistent: bool
    error: BaseException | None = None

    def __str__(self):
        call, manner = self.call, "consistent " * self.consistent
        return f"n{call.node} {manner}{call.kind} s[{call.key}] @{call.began:.4f}"


@dataclass(eq=False, slots=True)
class Life:
    """One node's."""

    ended: float = inf
    outages: list = field(default_factory=list)
    # When it found that the log was lost, and when it lost its place in the log for any cause.
    new_epochs: list = field(default_factory=list)
    jumps: list = field(default_factory=list)
    # While it talked to a primary that had been replaced.
    misled: list = field(default_factory=list)


class History:
    def __init__(self, plan, tracing):
        self.plan = plan
        self.calls = []
        self.loads = []
        self.sources = []
        self.invalidations = []
        self.events = []
        self.attempts = []
        # What Redis did to its entries, as calls for the drills' checker.
        self.setbacks = []
        # The faults after which the log begins a new epoch.
        self.breaks = []
        # When the last fault had ended and every node was at rest.
        self.calm = inf
        # By an event's id: when its sender was done with it.
        self.acknowledged = {}
        self.lives = []
        # For each namespace and key: the spans in which the origin did not have it.
        self.absences = {}
        # While a fault was at work; of those, the pauses; and while only pub/sub suffered.
        self.troubles = []
        self.pauses = []
        self.deafness = []
        # What was still wrong long after the last fault, and errors that the engine swallowed.
        self.leftovers = []
        self.trace = [] if tracing else None
