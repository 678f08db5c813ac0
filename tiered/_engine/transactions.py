"""Keeps uncommitted rows and old snapshots out of the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING

from tiered._shared.events import Kind, Target

if TYPE_CHECKING:
    from tiered._engine.node import Node

OPEN: ContextVar[tuple[Transaction, ...]] = ContextVar("tiered.transactions", default=())
# Each gets an object that a loader holds, and enters the transactions behind it, if any.
FINDERS: list[Callable[[object], None]] = []


class Transaction:
    """A database transaction as the calls inside it see it. Making one enters it.

    While it is `writing`, invalidations wait for its end and loads are neither stored nor shared.
    Before that, a load is stored unless its key was invalidated after the transaction began.
    `flows.write.commit` ends it; `discard` ends one that changed nothing.
    """

    def __init__(self, node: Node, *, writing: bool) -> None:
        self.node = node
        self.writing = writing
        self.tick = node.history.tick
        self.began = node.clock()
        self.open = True
        self.targets: dict[Target, None] = {}
        # The namespaces whose hits must look at transactions meanwhile; "" for all.
        self._gated: set[str] = set()
        self.enter()

    def enter(self) -> None:
        """Make the calls of the current thread or task part of it."""
        current = OPEN.get()
        if self not in current:
            OPEN.set((*(other for other in current if other.open), self))

    def touch(self, targets: Iterable[Target]) -> bool:
        """Note what to invalidate at the end. False if it has ended."""
        node = self.node
        with node.lock:
            if self.open:
                for target in targets:
                    self.targets[target] = None
                    if target[1] not in self._gated:
                        self._gated.add(target[1])
                        node.gate(target[1], +1)
            return self.open

    def touched(self, namespace: str, text: str, tags: Iterable[str]) -> bool:
        targets = self.targets
        return bool(targets) and (
            (Kind.KEY, namespace, text) in targets
            or (Kind.CLEAR, namespace, "") in targets
            or (Kind.CLEAR_ABSENT, namespace, "") in targets
            or any((Kind.TAG, "", tag) in targets for tag in tags)
        )

    def discard(self) -> None:
        with self.node.lock:
            self.open = False
            while self._gated:
                self.node.gate(self._gated.pop(), -1)
        OPEN.set(tuple(other for other in OPEN.get() if other.open))


def open_on(node: Node) -> list[Transaction]:
    """The node's transactions that the current thread or task is inside."""
    return [each for each in OPEN.get() if each.open and each.node is node]


def around(node: Node, loader: object) -> list[Transaction]:
    """As `open_on`, with those that the loader brings along from another thread or task."""
    for find in FINDERS:
        for held in _held_by(loader):
            find(held)
    return open_on(node)


def _held_by(loader: object) -> Iterator[object]:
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
