"""All of a node's namespaces, and what an invalidation does to them.

One lock guards their tiers and flights, the write queue and the cursor, so that an invalidation
takes effect on all of these in one step. It is never held across I/O or user code, and a hit never
takes it.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from tiered._base.locks import new_lock
from tiered._core.clock import Clock
from tiered._core.health import NodeHealth
from tiered._core.history import History
from tiered._core.hooks import ReadHooks
from tiered._core.local.room import Room
from tiered._core.local.tags import TagIndex
from tiered._core.local.tier import LocalTier
from tiered._core.space import Space
from tiered._store.events import Change, Kind, Target


class Spaces:
    def __init__(
        self, clock: Clock, health: NodeHealth, total_bytes: int, loading: Callable[[], object]
    ) -> None:
        self._loading = loading
        self.clock = clock
        self._health = health
        self.lock = new_lock()
        self.history = History()
        self._by_name: dict[str, Space] = {}
        self.get = self._by_name.get
        # Those with `invalidate_again_after`.
        self.delaying: tuple[Space, ...] = ()
        # Replaced, never changed.
        self.read_hooks: tuple[ReadHooks, ...] = ()
        # The `vary_by` functions that it knows, by their labels.
        self.contexts: dict[str, Callable[[], Any]] = {}
        # What `set` adds to a value's own tags, since no loader tells what that was made from.
        self.tags_of_sets: tuple[str, ...] = ()
        # While set, told how long each read takes that is not a local hit.
        self.stopwatch: Callable[[float], None] | None = None
        self._tags = TagIndex()
        self._room = Room(total_bytes)
        # The holds on namespaces that are not open yet.
        self._early: Counter[Target] = Counter()

    def all(self) -> list[Space]:
        return list(self._by_name.values())

    def new_tier(self, entries: int, size: int) -> LocalTier:
        return LocalTier(
            entries, size, self._room, self._tags, self.clock, self._health, self._loading
        )

    def add(self, space: Space) -> None:
        """Under the lock, like all that follows."""
        self._by_name[space.name] = space
        if space.settings.invalidate_again_after:
            self.delaying += (space,)
        self._room.let(space.local, space.local.max_bytes)
        for target in [target for target in self._early if target[1] == space.name]:
            space.local.hold(target[2], self._early.pop(target))

    def apply(self, change: Change, *, repeated: bool = False) -> None:
        """Make what the change covers gone on this node."""
        kind = change.kind
        if kind is Kind.NOTICE:
            return
        self.history.note(kind, change.namespace, change.names)
        self._tags.invalidate(change)
        if space := self.get(change.namespace):
            space.apply(change, repeated=repeated)

    def doubt(self, *, carry: bool) -> None:
        """Mark all local entries as possibly stale. With `carry`, they serve in the recovery."""
        self.history.note_loss()
        vouched_until = min(self.clock.now(), self._health.trusted_until)
        carried_until = self._health.recovering_until if carry else -math.inf
        for space in self._by_name.values():
            space.flights.revoke()
            space.local.end_generation(vouched_until, carried_until)

    def hold(self, target: Target, change: int) -> None:
        """Count an open transaction that will invalidate the target. Reads skip the fast path."""
        _, namespace, name = target
        self._tags.hold(target, change)
        if space := self.get(namespace):
            space.local.hold(name, change)
        elif namespace:
            self._early[target] += change
            if not self._early[target]:
                del self._early[target]

    def after_fork(self, *, torn: bool) -> None:
        """`torn`: a thread of the parent was half-way through a change."""
        self._tags.held.clear()
        self._early.clear()
        for space in self._by_name.values():
            space.begin_process()
            space.local.held.clear()
            if space.bypassed:
                space.local.hold("", 1)
            if torn:
                space.local.clear()
