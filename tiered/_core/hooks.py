"""Where features attach to a node without the core knowing of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tiered._base.budget import Budget
from tiered._store.events import Change


class Observer:
    """Its methods run under the node's lock or in the heartbeat, so they call no user code."""

    def changed(self, change: Change, position: int | None) -> None:
        """Under the node's lock, before the change takes effect on the local tier.

        Called for every change in the log, in order and with its position, and before that with
        None when this node makes the change itself.
        """

    def rejoined(self) -> None:
        """Under the node's lock: the log's cursor jumped, so changes may have been missed."""

    def opened(self, namespace: str) -> None:
        """Under the node's lock, before any read of the namespace."""

    async def before_trust(self, budget: Budget) -> None:
        """A heartbeat has reached the head, and reads still wait for it. Must not raise."""

    async def tend(self, budget: Budget) -> None:
        """After each heartbeat, failed ones too. Must be brief. May raise `NoReply`."""

    async def close(self, budget: Budget) -> None:
        """The node is closing. May raise `NoReply`."""

    async def exiting(self, budget: Budget) -> None:
        """The process is ending with the node still open. May raise `NoReply`."""

    def after_fork(self) -> None:
        """In the child, which has none of the parent's threads."""


class Observers:
    def __init__(self) -> None:
        self.all = ()

    @property
    def all(self) -> tuple[Observer, ...]:
        """A tuple, so that it can be iterated while another thread adds an observer."""
        return self._all

    @all.setter
    def all(self, observers: tuple[Observer, ...]) -> None:
        self._all = observers
        self.of_changes = tuple(o for o in observers if type(o).changed is not Observer.changed)


class ReadHooks(NamedTuple):
    """Those of an integration that knows where loaders get their data, such as a database."""

    # Gets a namespace's name, and the objects that the call's loader holds (None with no loader).
    # Returns what the entries vary by: "" for the usual source, or None if nothing could vary.
    # From its first answer other than None, the namespace's local hits ask too.
    context: Callable[[str, list[object] | None], str | None]
    # Whether an entry's `ORIGIN` tag names a database of this node's.
    is_origin: Callable[[str], bool]
    # Gets each `Load` before its loader runs.
    before_load: Callable[[Any], None]


class Guard(Observer):
    def excludes(self, text: str) -> bool:
        """Whether the key surely does not exist, by all the changes that this node has seen."""
        return False
