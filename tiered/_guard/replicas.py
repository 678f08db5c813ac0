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

import threading

from tiered._base.runtime import Signal
from tiered._bloom.filter import BloomFilter
from tiered._core.coherence.log import Log
from tiered._core.coherence.write_queue import WriteQueue
from tiered._guard.replica import CLEARS, Build, Replica
from tiered._store.events import Change, Kind, group_of


class Replicas:
    def __init__(self, namespace: str, log: Log, queue: WriteQueue, lock: threading.RLock) -> None:
        self._namespace = namespace
        self._log = log
        self._queue = queue
        self._lock = lock
        self.current: Replica | None = None
        self.filter: BloomFilter | None = None
        self.after_fork()

    def after_fork(self) -> None:
        """The child keeps the current replica, which is as complete as the cursor that it keeps."""
        self.draft: Replica | None = None
        # Fires, and is replaced, whenever a waiter should look again.
        self.news = Signal()

    def wake_waiters(self) -> None:
        """Have the waiters look again."""
        with self._lock:
            news, self.news = self.news, Signal()
        news.fire()

    def open_draft(self, build: Build) -> Replica:
        """Under the lock. The draft is void from the start if a clear is newer than the build."""
        draft = self.draft = Replica(build)
        draft.void = not self.may_use(build)
        own = (Kind.KEY, self._namespace)
        draft.add([target[2] for target in self._queue.pending if target[:2] == own])
        return draft

    def close_draft(self) -> None:
        with self._lock:
            if self.draft:
                self.draft.void, self.draft = True, None

    def may_use(self, build: Build) -> bool:
        floors = self._log.floors
        cleared = max(floors.groups.get(group_of(kind, self._namespace), 0) for kind in CLEARS)
        return bool(floors.epoch) and build.began >= cleared and not self.owes_a_clear()

    def owes_a_clear(self) -> bool:
        return any((kind, self._namespace, "") in self._queue.pending for kind in CLEARS)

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
