"""Keeps uncommitted rows and old snapshots out of the cache."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType

from msgspec.structs import replace

from tiered._base import forks
from tiered._core.space import Update
from tiered._core.spaces import Spaces
from tiered._core.targets import covering, first_among
from tiered._store.events import Target

OPEN: ContextVar[tuple["Transaction", ...]] = ContextVar("tiered.transactions", default=())
# Each gets an object that a loader holds, and enters the transactions behind it, if any.
FINDERS: list[Callable[[object], None]] = []


class Transaction:
    """A database transaction as the calls inside it see it. Making one enters it.

    While it is `writing`, invalidations wait for its end and loads are neither stored nor shared.
    Before that, a load is stored unless its key was invalidated after the transaction began.
    `Writer.commit` ends it; `discard` ends one that changed nothing. A forked child is outside it.
    """

    def __init__(self, spaces: Spaces, *, writing: bool) -> None:
        forks.check()
        self.spaces = spaces
        self.pid = forks.pid
        self.writing = writing
        self.tick = spaces.history.tick
        self.began = spaces.clock.now()
        self.open = True
        # What to invalidate at its end, and what to store if it commits.
        self.targets: dict[Target, None] = {}
        self.staged: dict[Target, Update] = {}
        self._held: dict[Target, bool] = {}
        self.enter()

    def enter(self) -> None:
        """Make the calls of the current thread or task part of it."""
        current = OPEN.get()
        if self not in current:
            OPEN.set((*(other for other in current if other.open), self))

    def touch(self, targets: Iterable[Target]) -> bool:
        """Note what to invalidate at the end. False if it has ended."""
        new = dict.fromkeys(targets, True)
        with self.spaces.lock:
            if not self._hold(new):
                return False
            self.targets.update(dict.fromkeys(new))
            for target, update in list(self.staged.items()):
                if first_among(new, update.covered_by()):
                    del self.staged[target]
                    self.targets[target] = None
            return True

    def stage(self, update: Update) -> bool:
        """Take a `set`, or return False if it can be stored at once."""
        with self.spaces.lock:
            waits = self.writing or first_among(self._held, update.covered_by())
            if waits and self._hold((update.target,)):
                self.staged[update.target] = update
                return True
            return False

    def updates(self) -> list[Update]:
        """The staged sets, as if they were made now, at the commit."""
        now = self.spaces.clock.now()
        return [replace(update, began=now) for update in self.staged.values()]

    def starves_a_load(self) -> bool:
        """Whether another load in this process may be waiting for this transaction's connection."""
        return False

    def touched(self, namespace: str, text: str, tags: tuple[str, ...]) -> bool:
        return bool(self._held and first_among(self._held, covering(namespace, text, tags)))

    def discard(self) -> None:
        with self.spaces.lock:
            self.open = False
            while self._held and self.pid == forks.pid:
                self.spaces.hold(self._held.popitem()[0], -1)
        OPEN.set(tuple(other for other in OPEN.get() if other.open))

    def _hold(self, targets: Iterable[Target]) -> bool:
        if not self.open or self.pid != forks.pid:
            return False
        for target in targets:
            if target not in self._held:
                self._held[target] = True
                self.spaces.hold(target, +1)
        return True


def open_on(spaces: Spaces) -> list[Transaction]:
    """The node's transactions that the current thread or task is inside."""
    return [t for t in OPEN.get() if t.open and t.spaces is spaces and t.pid == forks.pid]


def around(spaces: Spaces, loader: object) -> list[Transaction]:
    """As `open_on`, with those that the loader brings along from another thread or task."""
    for find in FINDERS:
        for held in held_by(loader):
            find(held)
    return open_on(spaces)


def held_by(loader: object) -> Iterator[object]:
    while isinstance(loader, partial):
        yield from loader.args
        yield from loader.keywords.values()
        loader = loader.func
    if isinstance(loader, MethodType):
        yield loader.__self__
    elif isinstance(loader, FunctionType):
        for cell in loader.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
