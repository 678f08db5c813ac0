"""Publishes held-back events at close, and counts values that were too large to send."""

from tiered._base.budget import Budget
from tiered._core.health import NodeHealth
from tiered._core.hooks import Observer
from tiered._core.remote import Remote
from tiered._core.spaces import Spaces


class Outgoing(Observer):
    def __init__(self, remote: Remote, spaces: Spaces, health: NodeHealth) -> None:
        self._store = remote.store
        self._spaces = spaces
        self._health = health
        self._store.on_oversize = self._count

    async def close(self, budget: Budget) -> None:
        """Until an event is published, only its writer could send it again after a failover."""
        if not self._health.down:
            await self._store.flush(budget)

    def _count(self, name: bytes) -> None:
        for space in self._spaces.all():
            if name.startswith(space.prefix):
                space.refuse_oversize()
