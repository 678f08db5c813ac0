"""Keeps a node's Bloom filter complete, so that it never turns away a key that exists.

A replica is complete if it has (a) all that `keys()` yielded, and (b) every key that was
invalidated or set after the log position at which `keys()` was called. A writer commits before it
invalidates, so each key that exists is in one of the two.

For (b), a new replica, the *draft*, starts to receive changes before it is filled. In one step
under the node's lock, it takes the keys of this node's queued invalidations and subscribes to all
later ones. It is then filled from `keys()`, or from a snapshot and the log after that snapshot.
Finally it replaces the current replica.

A replica becomes *void* when (b) can no longer be known: at a clear, which names no keys, at a
later build, at a gap in the log, and in a new epoch. With no replica, every key gets through.
"""

from tiered._base.runtime import Signal
from tiered._bloom.filter import BloomFilter
from tiered._core.node import Node
from tiered._guard.replica import CLEARS, Build, Replica
from tiered._store.events import Change, Kind
from tiered._store.floors import group_of


class Replicas:
    def __init__(self, node: Node, namespace: str) -> None:
        self._node, self._namespace, self._lock = node, namespace, node.spaces.lock
        self.current: Replica | None = None
        # The current replica's filter, which each guarded read looks at.
        self.filter: BloomFilter | None = None
        self.after_fork()

    def after_fork(self) -> None:
        """The child keeps the current replica: it follows the log from the same position."""
        self.draft: Replica | None = None
        # Fires, and is replaced, whenever a waiter should look again.
        self.news = Signal()

    def wake_waiters(self) -> None:
        with self._lock:
            news, self.news = self.news, Signal()
        news.fire()

    def open_draft(self, build: Build) -> Replica:
        """Under the lock. The draft is void from the start if a clear is newer than the build."""
        draft = self.draft = Replica(build)
        draft.void = not self.may_use(build)
        own = (Kind.KEY, self._namespace)
        draft.add([target[2] for target in self._node.queue.pending if target[:2] == own])
        return draft

    def close_draft(self) -> None:
        with self._lock:
            if self.draft:
                self.draft.void, self.draft = True, None

    def may_use(self, build: Build) -> bool:
        """False if the namespace has been cleared since the build began."""
        floors = self._node.log.floors
        cleared = max(floors.groups.get(group_of(kind, self._namespace), 0) for kind in CLEARS)
        return bool(floors.epoch) and build.began >= cleared and not self.has_queued_clear()

    def has_queued_clear(self) -> bool:
        return any((kind, self._namespace, "") in self._node.queue.pending for kind in CLEARS)

    def install(self, draft: Replica) -> bool:
        with self._lock:
            if draft.void:
                return False
            self.current, self.filter, self.draft = draft, draft.filter, None
            self.wake_waiters()
            return True

    def absorb(self, change: Change, position: int | None) -> None:
        """Under the lock."""
        for replica in self.current, self.draft:
            if replica:
                replica.absorb(change, position)
        if change.kind is not Kind.KEY:
            self._review()

    def void(self) -> None:
        with self._lock:
            for replica in self.current, self.draft:
                if replica:
                    replica.void = True
            self._review()

    def _review(self) -> None:
        if self.current and self.current.void:
            self.current = self.filter = None
        self.wake_waiters()
