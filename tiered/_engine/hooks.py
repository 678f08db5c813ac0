"""Where features attach to a node without the core knowing of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiered._base.call import Call
from tiered._shared.events import Change

if TYPE_CHECKING:
    from tiered._engine.space import Space


class Observer:
    """Joins by `node.observe`. It holds up the node's lock or heartbeat, so calls no user code."""

    def changed(self, change: Change, position: int | None) -> None:
        """Under the node's lock, before the change takes effect on the local tier.

        Called for every change in the log, in order and with its position, and before that with
        None when this node makes the change itself.
        """

    def rejoined(self) -> None:
        """Under the node's lock: `node.follower.cursor` jumped, so changes may have been missed."""

    def opened(self, space: Space) -> None:
        """Under the node's lock, before any read of the namespace."""

    async def before_trust(self, call: Call) -> None:
        """A heartbeat has reached the head, and reads still wait for it. Must not raise."""

    async def tend(self, call: Call) -> None:
        """After each heartbeat, failed ones too. Must be brief. May raise `Busy`."""

    async def close(self, call: Call) -> None:
        """The node is closing. May raise `Busy`."""

    def after_fork(self) -> None:
        """In the child, which has none of the parent's threads."""


class Guard(Observer):
    def excludes(self, text: str) -> bool:
        """Whether the key surely does not exist, by all the changes that this node has seen."""
        return False
