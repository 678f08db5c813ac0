"""One database transaction, from its first statement to its commit or rollback."""

import logging
from collections.abc import Iterable

from tiered._base.runtime import Runtime
from tiered._engine.coherence.outbox import Ticket
from tiered._engine.flows import write
from tiered._engine.flows.request import RUNNING
from tiered._engine.node import Node
from tiered._engine.transactions import Transaction
from tiered._shared.events import Target
from tiered.contrib._sql.relay import Letter, Relay
from tiered.contrib._sql.statements import Effect

# A commit whose reply was lost may land after its invalidations, so they go again this much later.
IN_DOUBT_REPEATS = (1.0, 5.0, 30.0)


def use(transaction: Transaction) -> None:
    """The current thread or task reads from it, and so does each loader that it is inside."""
    transaction.enter()
    for running in RUNNING.get():
        if not running.over:
            running.used.add(transaction)


async def join_fleet(node: Node, runtime: Runtime) -> None:
    """What was read before a node first heard from Redis can never be vouched for."""
    if not node.follower.cursor.epoch and not node.closed:
        await node.regain_trust(node.call(runtime))


class Unit(Transaction):
    def __init__(self, node: Node, relay: Relay | None) -> None:
        super().__init__(node, writing=False)
        self._relay = relay
        # What callers invalidated themselves, which may be about more than this transaction.
        self._asked: dict[Target, None] = {}
        # What its rows stand for, in order, and how many there were at each savepoint.
        self._declared: dict[Target, None] = {}
        self._savepoints: dict[str, int] = {}
        self._partly_undone = False
        self._letters: list[Letter] = []

    def touch(self, targets: Iterable[Target]) -> bool:
        targets = dict.fromkeys(targets)
        with self.node.lock:
            self._asked.update(targets)
            return super().touch(targets)

    def declare(self, targets: Iterable[Target]) -> None:
        targets = dict.fromkeys(targets)
        self.writing = True
        self._declared.update(targets)
        super().touch(targets)

    def will_run(self, effect: Effect) -> None:
        if effect is Effect.WRITE:
            self.writing = True

    def has_run(self, effect: Effect, savepoint: str) -> None:
        if effect is Effect.SAVEPOINT:
            self._savepoints[savepoint] = len(self._declared)
        elif effect is Effect.ROLLBACK_TO:
            self._partly_undone = True
            while len(self._declared) > self._savepoints.get(savepoint, len(self._declared)):
                self._declared.popitem()

    def letters(self) -> list[Letter]:
        """The outbox rows to insert just before the commit."""
        if self._relay is None or not self.writing or self._letters:
            return []
        self._letters = self._relay.address(self._owed())
        return self._letters

    async def committed(self, runtime: Runtime) -> None:
        node = self.node
        # All that a loader can have seen here is now true.
        self.writing &= self._partly_undone
        epoch = node.follower.floors.epoch
        ticket = self._end()
        if ticket and await write.deliver(node, node.call(runtime), ticket) and self._relay:
            self._relay.acknowledged(self._letters, ticket, epoch)

    def in_doubt(self) -> None:
        """The commit raised, and may have happened. Waits for nothing: the task may be ending."""
        if ticket := self._end():
            for delay in IN_DOUBT_REPEATS:
                self.node.outbox.repeat(ticket.targets, delay)
            self._hand_over(ticket)

    def rolled_back(self) -> None:
        self._declared.clear()
        if not self.writing:
            self._asked.clear()  # They did not wait.
        if ticket := self._end():
            self._hand_over(ticket)

    def _owed(self) -> list[Target]:
        with self.node.lock:
            return list(self._declared | self._asked)

    def _end(self) -> Ticket | None:
        node = self.node
        with node.lock:
            targets = self._owed() if self.open else []
            self.discard()
            if not node.closed:
                return write.queue(node, targets) if targets else None
        if targets:
            message = f"{len(targets)} invalidations were not sent: the cache is closed"
            node.alerts.emit("undelivered", logging.ERROR, message)
        return None

    def _hand_over(self, ticket: Ticket) -> None:
        self.node.start()
        self.node.outbox.settle(ticket)
