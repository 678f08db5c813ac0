"""What a store and its connections have in common."""

from time import monotonic
from typing import Protocol

# No numbers: hiredis crashes if a signal's handler raises while it formats one.
Argument = bytes | str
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
