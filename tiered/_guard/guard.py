"""Connects a namespace's Bloom filter to the engine's reads, changes and heartbeats."""

from tiered._base.budget import Budget
from tiered._base.runtime import loop_scheduler
from tiered._config.settings import Bloom
from tiered._core.hooks import Guard
from tiered._core.node import Node
from tiered._core.space import Space
from tiered._guard.replica import CLEARS, WANTED
from tiered._guard.replicas import Replicas
from tiered._guard.source import Source
from tiered._guard.upkeep import Upkeep
from tiered._keys.text import unsealed
from tiered._store.events import Change, Kind


class BloomGuard(Guard):
    def __init__(self, node: Node, space: Space, settings: Bloom) -> None:
        self._node = node
        self._space = space
        self.settings = settings
        self.replicas = Replicas(node, space.name)
        # A process that only writes, or only imports the namespace, needs no filter.
        self._used = False
        self.after_fork()

    def after_fork(self) -> None:
        self.replicas.after_fork()
        self._source = Source(self._space, self.settings.keys, self._node.clock)
        self.upkeep = Upkeep(
            self._node, self._space.name, self.settings, self.replicas, self._source
        )
        # Whether no caller has used the filter since the last heartbeat.
        self._unvisited = True

    def excludes(self, text: str) -> bool:
        if self._unvisited:
            self.visit()
        bloom = self.replicas.filter
        return bloom is not None and unsealed(text) not in bloom

    def visit(self, *, blocks: bool = False) -> None:
        """Start any build or load that is due, and note the caller's event loop for it.

        Reads call this once a heartbeat at most. `blocks` says that the caller blocks its loop.
        """
        self._node.pulse.start()
        self._unvisited, self._used = False, True
        if loop := loop_scheduler():
            # A loop that is blocked waiting for the filter cannot also build it.
            self._source.loop = None if blocks else loop
        self.upkeep.start()

    def rest(self) -> None:
        """Start no work until the next visit, as if the filter had never been used."""
        self._used, self._unvisited = False, True

    def changed(self, change: Change, position: int | None) -> None:
        if change.namespace != self._space.name:
            return
        if self.replicas.current:
            if change.kind in CLEARS:
                self.upkeep.reset_backoff()
            elif position and change.kind is Kind.NOTICE and change.names == [WANTED]:
                self.upkeep.wanted_at = position
        self.replicas.absorb(change, position)
        if change.kind is not Kind.KEY:
            self._hurry_heartbeat()

    def rejoined(self) -> None:
        self.replicas.void()
        self._hurry_heartbeat()

    async def tend(self, budget: Budget) -> None:
        self._unvisited = True
        if self._used:
            self.upkeep.start()
        if not self._node.health.down:
            await self.upkeep.lease.renew(budget, self._source.progressed)

    async def close(self, budget: Budget) -> None:
        self.replicas.void()
        await self.upkeep.lease.release(budget)

    def _hurry_heartbeat(self) -> None:
        if self._used and (self.replicas.current is None or self.upkeep.wanted_at):
            self._node.pulse.nudge()
