"""One call's write, from the call to its acknowledgement."""

from collections.abc import Sequence
from enum import Enum, auto

import msgspec

from tiered._base.runtime import Signal
from tiered._core.space import Update
from tiered._store.events import Cause, Target
from tiered._store.writes import Edit, Reply


class Rival(Enum):
    """A later call that a `set` which has yet to land gives way to."""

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
    # Fires when its caller is done with it. What is owed then is the heartbeat's to send.
    settled: Signal
    updates: Sequence[Update] = ()
    # Whether it takes effect on its node at once, and not only after Redis has changed the entry.
    eager: bool = True
    condition: Condition | None = None

    # How far it has got: into the outbox, onto the wire, and past its caller's return.
    queued: bool = False
    tried: bool = False
    abandoned: bool = False
    # How many of its targets were sent without an answer, and which need no prompt attempt.
    unanswered: int = 0
    deferred: frozenset[Target] | set[Target] = frozenset()
    # Whether a value of its was not stored, though Redis has answered.
    refused: bool = False

    # Its order among other calls. The first two bound `began` on the log server's clock.
    earliest: float = 0.0
    latest: float = 0.0
    # How long its request may take before Redis asks whether a later call has come first.
    allowance: float = 0.0
    # This node's `set` of one of its keys that is on the wire, and the calls that overtook it.
    behind: "Ticket | None" = None
    rivals: dict[Target, Rival] | None = None

    # For the heartbeat. In a new epoch: the id of the event that first carried it.
    again: bytes = b""
    # What tells the retry of a `delete` whether it has run, or that of an `add` what to undo.
    attempt: bytes = b""
    # Of a clear: the overflow of the same namespace, which is sent along with it.
    overflow: "Ticket | None" = None

    @classmethod
    def of(cls, targets: Sequence[Target], cause: int, began: float) -> "Ticket":
        return cls(targets, cause, began, dict.fromkeys(targets), Signal())

    @property
    def ends_entries(self) -> bool:
        return self.cause <= Cause.SET

    def defer(self, target: Target) -> None:
        """It is to be sent as a late write."""
        if isinstance(self.deferred, frozenset):
            self.deferred = set()
        self.deferred.add(target)


Item = tuple[Target, Ticket]
