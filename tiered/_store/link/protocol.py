"""What the Redis store needs from a connection layer."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, Protocol

from tiered._base.budget import Budget

Argument = bytes | str | int
Words = tuple[Argument, ...]
# The key that decides the shard, and the command's words.
Command = tuple[bytes, Words]


class Subscription(Protocol):
    def receive(self) -> bytes:
        """Block for the next message. Raises `Unavailable` once broken or closed."""

    def drain(self) -> list[bytes]:
        """The further messages that `receive` has read already."""

    def close(self) -> None:
        """Callable from any thread; wakes `receive`."""


class Counters:
    """Plain attributes, as every read looks at them."""

    __slots__ = ("connected_at", "connecting", "opened", "resent", "server")

    def __init__(self) -> None:
        # Grows with each new command connection, before a reply from it is returned. The server
        # behind it may have been rolled back, so the node checks before it trusts it.
        self.opened = 0
        # The replication id that the last heartbeat found, if INFO is allowed. A new connection
        # that leads to the same data need not count.
        self.server = b""
        # Grows before a command is sent again, whose first copy may still be on its way.
        self.resent = 0
        # Until a link has opened its first connection, and when it did.
        self.connecting, self.connected_at = False, 0.0

    def note_connection(self) -> None:
        now = monotonic()  # First, so that it is before any request, whichever thread wins.
        if self.connecting:
            self.connected_at, self.connecting = now, False


class Link(Protocol):
    """One node's connections. Making one does no I/O."""

    database: int
    sharded: bool
    counters: Counters  # One object for the link's life.
    # Gives the words to send again while a command's keys are split between two shards.
    while_split: Callable[[Words], Words]

    async def send(self, budget: Budget, commands: Sequence[Command]) -> list[Any]:
        """Pipeline the commands and return their raw replies in order.

        Never suspends if `budget.runtime.blocking`. A command that Redis refuses has a
        `redis.ResponseError` for its reply (NOSCRIPT, OOM, WRONGTYPE), and one for a dead shard
        has a `NoReply`. Commands may be sent twice, so they must be safe to repeat.
        Raises `Unavailable` or `NoReply`.
        """

    async def deliver(self, budget: Budget, commands: Sequence[Command]) -> list[Any]:
        """As `send`, in a pipeline that no other caller shares."""

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        """The keys' indexes, in groups that one command may name together."""

    def survey(self, budget: Budget) -> list[bytes]:
        """Before each heartbeat, blocking: follow a failover or a resharding.

        Returns the node ids and replication ids of a Cluster's reachable primaries, else nothing.
        """

    def subscribe(self, budget: Budget, channel: bytes) -> Subscription:
        """Blocks until the server has confirmed the subscription."""

    def after_fork(self) -> None:
        """In the child: let go of the parent's sockets and locks without disturbing them.

        Any time after the fork will do, and no fork hook need have run.
        """

    def close(self) -> None: ...
