"""What a node's filter has, and so which keys it may turn away.

A replica is complete if it has (a) all that `keys()` yielded, and (b) every key that was
invalidated or set after the log position at which `keys()` was called. A writer commits before it
invalidates, so each key that exists is in one of the two.

For (b), a replica begins as a *draft*. In one step under the node's lock it takes the keys that
this node has yet to deliver, and starts to receive every change; only then is it filled, from
`keys()`, or from a snapshot and the log behind that. So nothing falls between the two, and the
draft replaces the current replica by one assignment.

What hides keys from (b) makes a replica *void*: a clear, which stands for unnamed keys, a later
build, a gap in the log, a new epoch. Without a replica the answer is "maybe".
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiered._base.call import Call
from tiered._base.runtime import Signal, loop_scheduler
from tiered._bloom.filter import BloomFilter
from tiered._config.settings import Bloom
from tiered._engine.guard.replica import CLEARS, WANTED, Build, Replica
from tiered._engine.guard.source import Source
from tiered._engine.guard.upkeep import Upkeep
from tiered._engine.hooks import Guard
from tiered._shared.events import Change, Kind

if TYPE_CHECKING:
    from tiered._engine.space import Space


class BloomGuard(Guard):
    def __init__(self, space: Space, settings: Bloom) -> None:
        self.space = space
        self.node = space.node
        self.settings = settings
        self.current: Replica | None = None
        self._filter: BloomFilter | None = None
        # A process that only writes, or only imports the namespace, needs no filter.
        self._used = False
        self.after_fork()

    def after_fork(self) -> None:
        """The child keeps the current replica, which is as complete as the cursor that it keeps."""
        self.draft: Replica | None = None
        # Fires, and is replaced, whenever a waiter should look again.
        self.news = Signal()
        self.source = Source(self.space, self.settings.keys)
        self.upkeep = Upkeep(self)
        # No caller has come by since the last heartbeat.
        self._unvisited = True

    def excludes(self, text: str) -> bool:
        if self._unvisited:
            self.visit()
        bloom = self._filter
        return bloom is not None and text not in bloom

    def visit(self, *, blocks: bool = False) -> None:
        """On a caller's thread: note its loop, and start what work is due.

        Reads come by once a heartbeat at most. `blocks`: the caller will wait without awaiting.
        """
        self._unvisited = False
        if loop := loop_scheduler():
            # A loop that is blocked waiting for the filter cannot also build it.
            self.source.loop = None if blocks else loop
        self._used = True
        self.node.start()
        self.upkeep.start()

    def rest(self) -> None:
        """Start no work until the next visit, as if the filter had never been used."""
        self._used, self._unvisited = False, True

    def tell(self) -> None:
        """Have the waiters look again."""
        with self.node.lock:
            news, self.news = self.news, Signal()
        news.fire()

    def open_draft(self, build: Build) -> Replica:
        """Under the lock. The draft is void from the start if a clear is newer than the build."""
        name = self.space.name
        draft = self.draft = Replica(build)
        draft.void = not self.may_use(build)
        pending = self.node.outbox.pending
        draft.add([text for kind, space, text in pending if kind is Kind.KEY and space == name])
        return draft

    def may_use(self, build: Build) -> bool:
        floors, space = self.node.follower.floors, self.space
        clears = (floors.groups.get(group, 0) for group in (space.cleared, space.absents_cleared))
        return bool(floors.epoch) and build.began >= max(clears) and not self.owes_a_clear()

    def owes_a_clear(self) -> bool:
        return any((kind, self.space.name, "") in self.node.outbox.pending for kind in CLEARS)

    def install(self, draft: Replica) -> bool:
        with self.node.lock:
            if draft.void:
                return False
            self.current, self._filter, self.draft = draft, draft.filter, None
            self.tell()
            return True

    def changed(self, change: Change, position: int | None) -> None:
        if change.namespace != self.space.name:
            return
        for replica in self.current, self.draft:
            if replica:
                replica.absorb(change, position)
        if change.kind is Kind.KEY:
            return
        if self.current and change.kind in CLEARS:
            self.upkeep.forgive()
        elif self.current and position and change.names == [WANTED]:
            self.upkeep.wanted_at = position
        self._review()

    def rejoined(self) -> None:
        self._void_all()
        self._review()

    async def tend(self, call: Call) -> None:
        self._unvisited = True
        if self._used:
            self.upkeep.start()
        if not self.node.breaker.down:
            await self.upkeep.turn.renew(call, self.source.progressed)

    async def close(self, call: Call) -> None:
        with self.node.lock:
            self._void_all()
            self._review()
        await self.upkeep.turn.release(call)

    def _void_all(self) -> None:
        for replica in self.current, self.draft:
            if replica:
                replica.void = True

    def _review(self) -> None:
        """Under the lock, after anything that may call for work."""
        if self.current and self.current.void:
            self.current = self._filter = None
        self.tell()
        if self._used and (self.current is None or self.upkeep.wanted_at):
            self.node.keeper.nudge()
