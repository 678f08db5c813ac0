"""A write as the shared tier gets it: one request, which it judges, applies, logs and publishes.

A `Commit` holds *changes*, which are what the nodes hear, and *edits*, which are what happens to
the entries. A change that has edits is logged only if one of them ends the nodes' copies.

A request runs at most once, however often it is sent: it leaves a *receipt* that outlasts its
deadline, and is refused after that. A *late* request is one that no caller waits for any more. It
has no deadline, and can run any number of times, since it spares all that was stored after its
call began.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter
from typing import Protocol

import msgspec
from msgspec.structs import replace

from tiered._base.budget import Budget
from tiered._store.events import Change


class Verb(IntEnum):
    # Delete the entry. On a shard, `data` takes its place. `number` is when the call began.
    DROP = 0
    # Store `data`.
    PUT = 1
    # Add `number` to a live int, or else store `data`.
    COUNT = 2
    # Let a live value expire at `number`.
    TOUCH = 3
    # Replace the entry that was `seen` with `data`. A counter keeps its tally, plus `number`.
    REWRITE = 4


class Outcome(IntEnum):
    DONE = 0
    # Its terms were not met. An unconditional DROP has found no live value.
    UNMET = 1
    # Only the node can judge the entry. Nothing has changed, but after an unconditional DROP.
    UNSURE = 2
    # The request came too late, or its node had not heard of something. Nothing has changed.
    AGAIN = 3
    FULL = 4
    # Its shard gave no answer.
    UNKNOWN = 5


# As with `events.KEY`.
DROP, PUT, COUNT, TOUCH, REWRITE = Verb
DONE, UNMET, UNSURE, AGAIN, FULL, UNKNOWN = Outcome


class Terms(msgspec.Struct, gc=False):
    """The facts with which the store can judge whether a value is live, without asking the node."""

    # A value of the commit's epoch is live from this position on, unless another tag has ended it.
    floor: float
    tags: bytes
    version: bytes
    if_absent: bool = False
    if_live: bool = False
    # If not empty, a value with another payload counts as none.
    only: bytes = b""
    # The stamp of an entry that the node has judged itself, and its verdict.
    seen: bytes = b""
    seen_live: bool = False


class Edit(msgspec.Struct, gc=False):
    name: bytes
    verb: Verb
    # The index of the change that tells of it.
    change: int
    data: bytes = b""
    milliseconds: int = 0
    number: float = 0.0
    terms: Terms | None = None
    # For a late DROP: when its own call's value was stored, and the id of its first attempt.
    own: float = 0.0
    attempt: bytes = b""
    spares_durable: bool = False


class Commit(msgspec.Struct, gc=False):
    id: bytes
    changes: list[Change]
    edits: list[Edit]
    # The node knows all floors up to `known`. If one of these groups or tags has a higher floor,
    # the commit is *stale* and is refused.
    epoch: bytes = b""
    known: int = 0
    groups: set[str] = msgspec.field(default_factory=set)
    tags: set[str] = msgspec.field(default_factory=set)
    # What expiries are compared with.
    now: float = 0.0
    # On the server's own clock. After `prompt`, a floor or an edit that may undo a call is refused.
    sent: float = 0.0
    prompt: float = math.inf
    deadline: float = math.inf
    late: bool = True
    # Whether it has a TOUCH, which is refused while the fleet has nodes of release 0.2.
    touches: bool = False


class Reply(msgspec.Struct, gc=False):
    outcome: Outcome
    ends_copies: bool = False
    # The counter that it has left, or the entry that the node has to judge. Of one that an
    # unconditional DROP has removed, only the start.
    entry: bytes = b""


# The entry may have changed.
NO_ANSWER = Reply(UNKNOWN, True)


class Receipt(msgspec.Struct, gc=False):
    # The log's head afterwards, and the server's time.
    epoch: bytes
    position: int
    time: float
    logged: bool
    stale: bool
    expired: bool
    replies: Sequence[Reply] = ()


_ENDS_COPIES = attrgetter("ends_copies")


def logged_changes(commit: Commit, replies: Sequence[Reply]) -> list[Change]:
    if all(map(_ENDS_COPIES, replies)):
        return commit.changes
    silent = {edit.change for edit in commit.edits}
    silent -= {
        e.change for e, reply in zip(commit.edits, replies, strict=True) if reply.ends_copies
    }
    return [change for index, change in enumerate(commit.changes) if index not in silent]


class Shards(Protocol):
    async def edit(self, budget: Budget, commit: Commit) -> list[Reply]:
        """Make each edit on its entry's shard, which knows nothing of the log."""

    async def log(self, budget: Budget, commit: Commit, logged: Sequence[Change]) -> Receipt:
        """Check whether the commit was stale, and append those of its changes."""


async def write_on_shards(shards: Shards, budget: Budget, commit: Commit) -> Receipt:
    """Entries first, so that a node which hears the event cannot read the old ones back."""
    if not commit.edits:
        return await shards.log(budget, commit, commit.changes)
    replies = await shards.edit(budget, commit)
    # The entries have changed, so their event has to follow however late it is.
    commit = replace(commit, late=True, deadline=math.inf)
    receipt = await shards.log(budget, commit, logged_changes(commit, replies))
    receipt.replies = replies
    return receipt
