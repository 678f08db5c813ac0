"""What the Redis store needs from a connection layer."""

from collections.abc import Sequence
from typing import Any, Protocol

from tiered._base.call import Call

Argument = bytes | str | int
# The key that decides the shard, and the command's words.
Command = tuple[bytes, tuple[Argument, ...]]


class Subscription(Protocol):
    def receive(self) -> bytes:
        """Block for the next message. Raises `Unavailable` once broken or closed."""

    def close(self) -> None:
        """Callable from any thread; wakes `receive`."""


class Link(Protocol):
    """One node's connections. Making one does no I/O."""

    database: int
    sharded: bool

    @property
    def opened(self) -> int:
        """Grows with each new command connection, before a reply from it is returned.

        The server behind a new connection may have been rolled back, so the node checks before it
        trusts it.
        """

    @property
    def resent(self) -> int:
        """Grows before a command is sent again, whose first copy may still be on its way."""

    async def send(self, call: Call, commands: Sequence[Command]) -> list[Any]:
        """Pipeline the commands and return their raw replies in order.

        Never suspends if `call.runtime.blocking`. A command that Redis refuses has a
        `redis.ResponseError` for its reply (NOSCRIPT, OOM, WRONGTYPE), and one for a dead shard
        has a `Busy`. Commands may be sent twice, so they must be safe to repeat.
        Raises `Unavailable` or `Busy`.
        """

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        """The keys' indexes, in groups that one command may name together."""

    def survey(self, call: Call) -> list[bytes]:
        """Before each heartbeat, blocking: follow a failover or a resharding.

        Returns the node ids and replication ids of a Cluster's reachable primaries, else nothing.
        """

    def subscribe(self, call: Call, channel: bytes) -> Subscription:
        """Blocks until the server has confirmed the subscription."""

    def after_fork(self) -> None:
        """In the child: let go of the parent's sockets and locks without disturbing them."""

    def close(self) -> None: ...
