"""One call's write, from the call to its acknowledgement."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType

import msgspec

from tiered._base.runtime import Signal
from tiered._core.space import Update
from tiered._store.events import Cause, Target
from tiered._store.writes import Edit, Reply


class Rival(Enum):
    """The kind of later call that has overtaken a `set` on its way to Redis."""

    # The `set` counts as made and at once overwritten.
    OVERWRITE = auto()
    # That call may have told its caller that there was no value, so the `set` answers False.
    DELETE = auto()
    # A clear or a tag, which may leave the key's older entry in Redis.
    WIDE = auto()


class Condition(msgspec.Struct, gc=False):
    """One attempt at an edit that depends on its entry: what the node knew, and what came of it."""

    edit: Edit
    epoch: bytes
    known: int
    tags: tuple[str, ...]
    # The floor that its namespace's `clear` raises.
    cleared: str
    reply: Reply | None = None
    # Why there is no reply.
    error: str = ""


class Ticket(msgspec.Struct, eq=False):
    # What the call does. `began` is on the node's clock.
    targets: Sequence[Target]
    cause: int
    began: float
    # What Redis has yet to acknowledge, each with its value if it has one to store.
    owed: dict[Target, Update | None]
    # Fires when the call returns. The heartbeat sends whatever is still owed then.
    settled: Signal
    updates: Sequence[Update] = ()
    # Whether it takes effect on its node at once, and not only after Redis has changed the entry.
    eager: bool = True
    condition: Condition | None = None

    # Its progress: it is in the write queue, its caller is delivering it, and it was sent.
    queued: bool = False
    attended: bool = False
    tried: bool = False
    # Its caller was cancelled, and another task is delivering it.
    handed_over: bool = False
    # How many of its targets were sent and not answered, and which are left to a late write.
    unanswered: int = 0
    deferred: frozenset[Target] | set[Target] = frozenset()
    # Redis has answered, but has not stored one of its values.
    refused: bool = False

    # The bounds of `began` on the log server's clock, which order it among other nodes' calls.
    earliest: float = 0.0
    latest: float = 0.0
    # How long its request may take before Redis asks whether a later call has come first.
    allowance: float = 0.0
    # An earlier `set` of the same key that it must follow, and the later calls that overtook it.
    behind: "Ticket | None" = None
    rivals: dict[Target, Rival] | None = None

    # If it is sent again in a new epoch: the id of the event that first carried it.
    again: bytes = b""
    # The id of a `delete`'s first attempt, so that its retry can check whether that ran.
    attempt: bytes = b""
    # The stamps of values to remove: an `add` got no reply, and told its caller False.
    undo: tuple[bytes, ...] = ()
    # The stamps of its values that a shard stored below a floor. Only those may be stored again.
    below_floor: Mapping[Target, bytes] = MappingProxyType({})
    # An overflow or a repeat of the same target, which is sent along with it.
    sparing: "Ticket | None" = None

    @classmethod
    def of(cls, targets: Sequence[Target], cause: int, began: float) -> "Ticket":
        return cls(targets, cause, began, dict.fromkeys(targets), Signal())

    @property
    def ends_entries(self) -> bool:
        return self.cause <= Cause.SET

    @property
    def needs_its_caller(self) -> bool:
        """Whether a late write in its place would lose a value, or falsify the call's answer."""
        return self.attended and self.cause in (Cause.SET, Cause.DELETE)

    def defer(self, target: Target) -> None:
        """Mark the ticket to be sent as a late write."""
        if isinstance(self.deferred, frozenset):
            self.deferred = set()
        self.deferred.add(target)


Item = tuple[Target, Ticket]
