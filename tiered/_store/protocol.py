"""What the engine needs from a shared tier.

Which entry a read may use, and whether the log still continues a node's history, is decided in the
engine, for Redis and memory alike. Only writes are judged by the store: see `writes`.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

from tiered._base.budget import Budget, NoReply
from tiered._store.floors import Floor
from tiered._store.link.protocol import Counters, Subscription
from tiered._store.writes import Commit, Receipt

# The log keeps between one and two such spans of its newest events.
LOG_SPAN_BYTES = 4 << 20
# What one event costs beyond its message.
EVENT_OVERHEAD = 32
PAGE_EVENTS = 500
NEWS_EVENTS = 64
PAGE_BYTES = 1 << 20
# The most floors of tags, and of inputs. Past this, the largest group's old floors merge into its
# horizon.
MAX_TAG_FLOORS = 131_072
# On a small Redis, its `maxmemory` divided by these bounds a span's bytes, and the number of floors
# of tags and of inputs. Together they take about a tenth of it.
LOG_SHARE, FLOORS_SHARE = 48, 5120
# To find the group that has the most floors, so many are looked at.
SAMPLES, FEWEST_TO_STAND_OUT = 64, 4
# Writes stay readable by release 0.2 for this many seconds after its last heartbeat.
OLD_NODES_LINGER = 600
# The most floors of namespaces that were cleared or are inputs. Past this, the older half is
# forgotten.
MAX_GROUP_FLOORS = 65_536
# From this many subscribers on, publishes are spaced by so many seconds for each, which keeps them
# to about a fifth of Redis's time. A quiet fleet has `BURST` seconds in hand.
LARGE_FLEET = 20
GAP_A_SUBSCRIBER = 80e-6
LONGEST_GAP = 0.2
BURST = 0.1
# A held-back event that is this late is published by the next heartbeat.
_OVERDUE = 0.005


class Cursor(NamedTuple):
    """A place in the log. Positions are reused until a rollback is noticed; ids never are."""

    epoch: bytes
    position: int
    event_id: bytes


NOWHERE = Cursor(b"", 0, b"")
# From a tuple, with no call of a Python function.
new_cursor = partial(tuple.__new__, Cursor)


# Release 0.1 began each epoch at zero, and not at the server's time.
FIRST_TIMED_POSITION = 10**14
# For so long after a break, a witness may still come.
WITNESS_SECONDS = 10


class Loss(IntEnum):
    """What Redis had lost of tiered's own keys when an epoch began."""

    NONE = 0
    FLOORS = 1
    # As after a flush.
    ALL = 2


class Bookmark(NamedTuple):
    """Up to where a shard has the log's deletions."""

    cursor: Cursor
    # Whether an entry of that name is on the shard.
    holds: Callable[[bytes], bool]


class Era(NamedTuple):
    """How the present epoch began, and which entries of earlier ones count."""

    start: int
    # Earlier entries are valid from this position on. It equals `start` until a witness has
    # vouched. Of 0.1's epochs, which all began at zero, only the `root` epoch is valid.
    base: int
    root: bytes = b""
    # No namespace's floor has been lost since this position. Only on a page that has the floors.
    intact: int = 0
    loss: Loss = Loss.ALL
    # The log's head, its last sign of life and the primaries' ids before, if those were kept.
    prior: Cursor = NOWHERE
    alive: float = 0.0
    lineage: bytes = b""
    # The horizon of the tags. Only on a page that has the floors.
    horizon: int = 0
    # From this position on, the events up to `prior` were never published. 0 if all were.
    withheld: int = 0


class Testimony(NamedTuple):
    """What a witness sends to declare earlier entries valid, with the floors that apply to them."""

    epoch: bytes
    base: int
    root: bytes
    groups: Mapping[str, int]
    # If the tags' floors were lost: all those above the horizon.
    horizon: int | None
    tags: Mapping[str, int]


class Page(NamedTuple):
    head: Cursor
    # The log server's clock, in seconds.
    time: float
    # The events after the cursor in its own epoch, or the oldest that remain.
    messages: list[bytes]
    # The namespaces' floors. Only sent if the cursor is of another epoch, or the base has moved.
    floors: dict[str, int]
    era: Era
    # Stays the same only while nothing can have been rolled back. Empty if it is not known.
    server: bytes
    # The time of the last `Poll.shown` before this page.
    shown_at: float = 0.0
    first_this_second: bool = False
    # The ages of events that this node is to check again (see `Recheck`), each with the second at
    # which the fleet last did. Each age goes to the first node that asks in a second.
    turns: Mapping[int, int] = {}
    # Whether the fleet has nodes of release 0.2.
    has_old_nodes: bool = False


class Poll(NamedTuple):
    """The log's state as one HMGET shows it. Times are on the log server's clock."""

    head: Cursor
    base: int
    alive: float
    # The last head that a full check found sound and completely published, and when.
    shown: Cursor
    shown_at: float
    # When the events after it are to be published.
    due: float

    def is_recent(self, now: float, oldest: float) -> bool:
        """Whether other nodes have lately done all that this one's full check would."""
        overdue = self.head != self.shown and now > self.due + _OVERDUE
        return abs(now - self.shown_at) <= oldest and now <= self.alive + 1 and not overdue


class Put(NamedTuple):
    """An entry's bytes, and how long they are kept."""

    data: bytes
    milliseconds: int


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


class Full(NoReply):
    """The entry is missing, and there is no memory for a lease."""


# An entry's bytes, None if there is none, or why its shard gave no answer.
Found = bytes | NoReply | None


class Store(Protocol):
    """Each method raises `NoReply` or `Unavailable` when Redis as a whole gives no answer."""

    prefix: bytes
    counters: Counters
    # Whether entries live apart from the log, so that no one command reaches both.
    sharded: bool
    # Told the name of each entry that was deleted, since its value is too large to send.
    on_oversize: Callable[[bytes], None]

    @property
    def hides_shards(self) -> bool:
        """Whether a shard could be set back with nothing to show it."""

    async def read(self, budget: Budget, names: Sequence[bytes]) -> list[Found]: ...

    async def peek(self, budget: Budget, names: Sequence[bytes]) -> Sequence[bytes | None]:
        """Enough of each entry to judge it by: its header, its tags and its version."""

    async def scan(self, budget: Budget, prefix: bytes, place: Any) -> tuple[list[bytes], Any]:
        """Some names with the prefix, and the next place. None is the first and the end."""

    async def claim(self, budget: Budget, names: Sequence[bytes], lease: bytes) -> list[Found]:
        """As `read`, and each entry reported as None now holds the lease."""

    async def swap(self, budget: Budget, swaps: Sequence[Swap]) -> list[bool | NoReply]:
        """Whether each stamp matched. A PUT that finds no memory deletes the entry instead."""

    async def write(self, budget: Budget, commit: Commit) -> Receipt:
        """Raises `TooLarge`, with nothing changed, if the server takes no request of that size."""

    async def follow(
        self,
        budget: Budget,
        cursor: Cursor,
        retire: bytes = b"",
        base: int = 0,
        ages: Sequence[int] = (),
    ) -> Page:
        """The heartbeat. Starts a new epoch if the current one is damaged or is `retire`.

        Publishes what is held back and due. The floors come if the log's base is below `base`.
        The page has this node's `turns` for the `ages`.
        """

    async def poll(self, budget: Budget) -> Poll | None:
        """The cheap poll, which checks and changes nothing. None if a `follow` is needed."""

    async def flush(self, budget: Budget) -> None:
        """Publish now, if an event of this node's may still be held back."""

    async def read_log(self, budget: Budget, cursor: Cursor) -> Page:
        """As `follow`, for a reader other than the heartbeat."""

    async def news(self, budget: Budget, cursor: Cursor) -> tuple[Cursor, list[bytes]]:
        """The head and the first few events after the cursor, whether or not the log is sound."""

    async def bookmarks(self, budget: Budget, era: Era) -> list[Bookmark] | None:
        """The bookmarks of the shards that may have been rolled back. None if one cannot tell."""

    async def vouch(self, budget: Budget, testimony: Testimony) -> None:
        """The first witness sets the base. Later ones may restore more of the tags' floors."""

    async def tag_floors(
        self, budget: Budget, epoch: bytes, tags: Sequence[str]
    ) -> list[Floor] | None:
        """None if the epoch is over."""

    async def follow_keys(self, budget: Budget, epoch: bytes, namespaces: Sequence[str]) -> bool:
        """From now on, an invalidated key of theirs leaves the floors `{NAMESPACE}KEY` and
        `{NAMESPACE}`. What is older than now is below them all. False if the epoch is over."""

    async def put_blob(
        self, budget: Budget, name: str, data: bytes, seconds: float, *, expect: bytes | None = None
    ) -> bool:
        """Keep bytes beside the log, if the blob holds `expect` (b"": if there is none).

        Empty data deletes it. False also when there is no memory.
        """

    async def get_blob(self, budget: Budget, name: str) -> bytes | None: ...

    async def put_report(self, budget: Budget, node: str, data: bytes, seconds: float) -> None:
        """Post a node's report for so long. Empty data withdraws it."""

    async def reports(self, budget: Budget) -> dict[str, bytes]: ...

    def subscribe(self, budget: Budget) -> Subscription: ...

    def after_fork(self) -> None: ...

    def close(self) -> None: ...
