"""One database transaction, from its first statement to its commit or rollback.

If the commit raises, its invalidations are sent, and again after 1, 5 and 30 s, since it may still
land. A rollback to a savepoint drops those since then. Users' own calls act at once before the
first write, and go again at the commit.
"""

import logging
from collections.abc import Callable, Iterable, Mapping

from tiered._base.runtime import Runtime
from tiered._integration import Node, Target, Transaction, Update
from tiered.contrib._sql.outbox import Row
from tiered.contrib._sql.relay import Relay

# A commit whose reply was lost may land after its invalidations, so they go again this much later.
IN_DOUBT_REPEATS = (1.0, 5.0, 30.0)


class SqlTransaction(Transaction):
    def __init__(self, node: Node, relay: Relay | None = None, interceptor: object = None) -> None:
        super().__init__(node)
        self.relay = relay
        self.interceptor = interceptor
        self.starves: Callable[[], bool] = bool
        # The identity maps and other transactions of the session that runs on it.
        self.companions: list[Transaction] = []
        # `writing` may come earlier, from a session's objects or from `announce`.
        self.has_written = False
        # What callers invalidated themselves, which may be about more than this transaction.
        self._asked: dict[Target, None] = {}
        # The targets of its writes, in order. For each savepoint: their number, and the sets.
        self._declared: dict[Target, None] = {}
        self._savepoints: dict[str, tuple[int, Mapping[Target, Update]]] = {}
        self._partly_undone = False
        self._in_outbox: set[Target] = set()
        self._rows: list[Row] = []

    def starves_a_load(self) -> bool:
        return self.starves()

    def use(self) -> None:
        super().use()
        for each in self.companions:
            if each.open:
                Transaction.use(each)

    def touch(self, targets: Iterable[Target]) -> bool:
        targets = dict.fromkeys(targets)
        with self.lock:
            self._asked.update(targets)
            return super().touch(targets)

    def declare(self, targets: Iterable[Target], *, hold: bool = True) -> None:
        """`hold`: the caller may read before the end, and must not be given the old values."""
        targets = dict.fromkeys(targets)
        self.writing = self.has_written = True
        self._declared.update(targets)
        if hold:
            super().touch(targets)

    def savepoint(self, name: str) -> None:
        self._savepoints[name] = len(self._declared), dict(self.staged)

    def roll_back_to(self, name: str) -> None:
        self._partly_undone = True
        declared, staged = self._savepoints.get(name, (len(self._declared), {}))
        while len(self._declared) > declared:
            self._declared.popitem()
        self.undo_sets(staged)

    def undo_sets(self, kept: Mapping[Target, Update]) -> None:
        """Drop the other staged sets. Each may have replaced an earlier one, so invalidate it."""
        self.touch([key for key, update in self.staged.items() if kept.get(key) is not update])

    def may_have_committed(self) -> None:
        """A statement failed that commits what came before it. The transaction may also go on."""
        self.touch([*self._declared, *self.staged])
        self.node.hand_over(self.node.queue(self.owed()))

    def owed(self) -> list[Target]:
        with self.lock:
            return list(self._declared | self._asked | dict.fromkeys(self.staged))

    def outbox_rows(self) -> list[Row]:
        """The rows to insert into the outbox just before the commit."""
        if self.relay is None or not self.writing:
            return []
        targets = [each for each in self.owed() if each not in self._in_outbox]
        self._in_outbox.update(targets)
        self._rows += (rows := self.relay.rows_for(targets))
        return rows

    async def committed(self, runtime: Runtime) -> None:
        # All that a loader can have seen here is now true.
        self.writing &= self._partly_undone
        if (epoch := await self.node.deliver(runtime, self._end())) and self.relay and self._rows:
            self.relay.acknowledged(self._rows, epoch)

    def in_doubt(self) -> None:
        """The commit raised, and may have happened. Waits for nothing: the task may be ending."""
        self.undo_sets({})
        self.node.hand_over(self._end(), IN_DOUBT_REPEATS)

    def rolled_back(self) -> None:
        self._declared.clear()
        self.staged.clear()
        if not self.writing:
            self._asked.clear()  # They did not wait.
        self.node.hand_over(self._end())

    def _end(self) -> object:
        """Returns the ticket of what it owes."""
        with self.lock:
            targets = self.owed() if self.open else []
            self.discard()
            ticket = self.node.queue(targets, self.updates() if self.staged else ())
        if targets and not ticket:
            message = f"{len(targets)} invalidations were not sent: the cache is closed"
            self.node.emit("undelivered", logging.ERROR, message)
        return ticket
