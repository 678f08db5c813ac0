"""Invalidations by a key that no call of a namespace's function can have.

A process that lacks the function, or has another release's, cannot check its keys: it invalidates
`7` where the function has gained a parameter and its entries are `(7, "en")`. Which of them were
meant cannot be told, so a node that knows the function takes the event for a clear.
"""

from tiered._base.budget import Budget
from tiered._core.coherence.ticket import Ticket
from tiered._core.context import plain
from tiered._core.hooks import Observer
from tiered._core.node import Node
from tiered._store.events import Cause, Change, Kind


def watch(node: Node) -> None:
    with node.spaces.lock:
        if not any(isinstance(each, _ClearsOnMismatch) for each in node.observers.all):
            node.observe(_ClearsOnMismatch(node))


class _ClearsOnMismatch(Observer):
    def __init__(self, node: Node) -> None:
        self._node = node
        # Namespaces that Redis has yet to clear, for nodes that lack the function or start later.
        self._owed: set[str] = set()

    def changed(self, change: Change, position: int | None) -> None:
        name, space = change.namespace, self._node.spaces.get(change.namespace)
        if position is None or not (space and space.key_fits and change.ends_entries):
            return
        if change.kind is Kind.CLEAR:
            self._owed.discard(name)
        elif change.cause == Cause.OPERATOR:
            return
        elif change.kind is Kind.KEY and not all(map(space.key_fits, map(plain, change.names))):
            self._node.log.floors.note(clear := Change(Kind.CLEAR, name, [""]), position)
            self._node.spaces.apply(clear)
            self._owed.add(name)

    async def tend(self, budget: Budget) -> None:
        """The first node to come here spares the others their clear."""
        node = self._node
        with node.spaces.lock:
            owed, self._owed = self._owed, set()
        for name in owed:
            node.queue.settle(
                Ticket.of([(Kind.CLEAR, name, "")], Cause.INVALIDATE, node.clock.now())
            )
            if space := node.spaces.get(name):
                space.report_once(
                    "wide_invalidation",
                    "another process invalidates keys of another shape than the arguments of this "
                    "namespace's function, and each of them clears it",
                )

    async def close(self, budget: Budget) -> None:
        if self._owed:
            await self.tend(budget)
            await self._node.retries.flush(budget.runtime)
