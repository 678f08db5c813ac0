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
    """An edit that depends on its entry, and what the node knew when it made it."""

    edit: Edit
    epoch: bytes
    known: int
    tags: tuple[str, ...]


class Ticket(msgspec.Struct, eq=False):
    targets: Sequence[Target]
    cause: int
    # On the node's clock.
    began: float
    # What Redis has yet to acknowledge, each with its value if it has one to store.
    owed: dict[Target, Update | None]
    # Fires when its caller is done with it. What is owed then is the heartbeat's to send.
    settled: Signal
    updates: Sequence[Update] = ()
    # Whether it takes effect on its node at once, and whether it has. Any other call leaves its
    # node as it is until Redis has changed the entry.
    eager: bool = True
    applied: bool = False
    # The bounds of `began` on the log server's clock, once they are needed.
    earliest: float = 0.0
    latest: float = 0.0
    # When sent again in a new epoch: the id of the event that first carried it.
    again: bytes = b""
    # Whether it has been on the wire. Others may then count on this node to see it through.
    tried: bool = False
    # How many of its targets were sent without an answer, and which of them need no prompt attempt.
    unanswered: int = 0
    deferred: frozenset[Target] | set[Target] = frozenset()
    # How long its request may take before Redis asks whether a later call has come first.
    allowance: float = 0.0
    # This node's `set` of one of its keys that is on the wire, and the calls that overtook it.
    behind: "Ticket | None" = None
    rivals: dict[Target, Rival] | None = None
    # Whether a value of its was not stored, though Redis has answered; and why there was no answer.
    refused: bool = False
    error: str = ""
    # Whether its caller has left. The heartbeat may also take over from one that is only slow.
    abandoned: bool = False
    condition: Condition | None = None
    reply: Reply | None = None
    # What tells the heartbeat's retry of a `delete` whether it has run, or an `add` what to undo.
    attempt: bytes = b""

    @classmethod
    def of(cls, targets: Sequence[Target], cause: int, began: float) -> "Ticket":
        return cls(targets, cause, began, dict.fromkeys(targets), Signal())

    @property
    def ends_entries(self) -> bool:
        return self.cause <= Cause.SET


Item = tuple[Target, Ticket]
