"""One database transaction, from its first statement to its commit or rollback.

If the commit raises, its invalidations are sent, and again after 1, 5 and 30 s, since it may still
land. A rollback to a savepoint drops those since then. Under AUTOCOMMIT they go after each
statement. Users' own calls act at once before the first write, and go again at the commit.
"""

from collections.abc import Callable, Iterable, Mapping

from tiered._base.runtime import Runtime
from tiered._store.events import EVERY_TAG, Target
from tiered.contrib._sql.core import Node, Transaction, Update
from tiered.contrib._sql.relay import Letter, Relay
from tiered.contrib._sql.text.steps import Effect, Step

# A commit whose reply was lost may land after its invalidations, so they go again this much later.
IN_DOUBT_REPEATS = (1.0, 5.0, 30.0)


async def join_fleet(node: Node, runtime: Runtime) -> None:
    if not node.has_joined:
        await node.join(runtime)


class Bystander(Transaction):
    """It has a say in reads, and holds no write back."""

    def touch(self, targets: Iterable[Target]) -> bool:
        return False

    def stage(self, update: Update) -> bool:
        return False


class Unit(Transaction):
    def __init__(self, node: Node, relay: Relay | None, *, autocommit: bool = False) -> None:
        super().__init__(node)
        self._relay = relay
        # The driver commits each statement, and no BEGIN has been sent by hand.
        self.autocommit = autocommit
        # `writing` may come earlier, from a session's objects or from `announce`.
        self.has_written = False
        # Its last statement is not over until the caller has fetched its rows.
        self.commits_late = False
        # It may be a migration that runs before the outbox's table is made.
        self.may_lack_outbox = False
        # What callers invalidated themselves, which may be about more than this transaction.
        self._asked: dict[Target, None] = {}
        # What its rows stand for, in order. At each savepoint: how many, and what had been set.
        self._declared: dict[Target, None] = {}
        self._savepoints: dict[str, tuple[int, Mapping[Target, Update]]] = {}
        self._partly_undone = False
        self._letters: list[Letter] = []
        # See `declare_later`.
        self._later: list[Callable[[], list[Target] | None]] = []

    def touch(self, targets: Iterable[Target]) -> bool:
        targets = dict.fromkeys(targets)
        with self.lock:
            self._asked.update(targets)
            return super().touch(targets)

    def declare(self, targets: Iterable[Target]) -> None:
        targets = dict.fromkeys(targets)
        self.writing = True
        self._declared.update(targets)
        super().touch(targets)

    def declare_later(self, tags: Callable[[], list[Target] | None]) -> None:
        """For tags that only the log can tell, after the commit. Until then they may be any."""
        self._later.append(tags)
        super().touch([EVERY_TAG])

    def will_write(self) -> None:
        self.writing = self.has_written = True

    def has_run(self, step: Step) -> None:
        if step.effect is Effect.SAVEPOINT:
            self._savepoints[step.savepoint] = len(self._declared), dict(self.staged)
            return
        self._partly_undone = True
        declared, staged = self._savepoints.get(step.savepoint, (len(self._declared), {}))
        while len(self._declared) > declared:
            self._declared.popitem()
        self.undo_sets(staged)

    def undo_sets(self, kept: Mapping[Target, Update]) -> None:
        """Each may have taken the place of an earlier `set`, so its key is invalidated."""
        self.touch([key for key, update in self.staged.items() if kept.get(key) is not update])

    def may_have_committed(self) -> None:
        """A statement failed that commits what came before it. The transaction may also go on."""
        self.touch([*self._declared, *self.staged])
        self.node.send_soon(self.owed())

    def letters(self) -> list[Letter]:
        """The outbox rows to insert just before the commit."""
        if self._relay is None or not self.writing or self._letters:
            return []
        self._letters = self._relay.address(self.owed())
        return self._letters

    async def committed(self, runtime: Runtime) -> None:
        # All that a loader can have seen here is now true.
        self.writing &= self._partly_undone
        if self._later and not self.node.closed:
            await self._declare_the_rest(runtime)
        late = self.owed() if self.autocommit and self.commits_late else []
        if (epoch := await self.deliver(runtime)) and self._relay:
            self._relay.acknowledged(self._letters, epoch)
        self.node.send_soon(late, IN_DOUBT_REPEATS)

    def in_doubt(self) -> None:
        """The commit raised, and may have happened. Waits for nothing: the task may be ending."""
        self.touch(list(self.staged))  # Whether they hold is not known.
        self.hand_over(IN_DOUBT_REPEATS)

    def rolled_back(self) -> None:
        self._declared.clear()
        self._later.clear()
        self.staged.clear()
        if not self.writing:
            self._asked.clear()  # They did not wait.
        self.hand_over()

    async def _declare_the_rest(self, runtime: Runtime) -> None:
        try:
            heard = await self.node.catch_up(runtime)
        except BaseException:
            self.in_doubt()
            raise
        for ask in self._later:
            tags = ask() if heard else None
            self._declared.update(dict.fromkeys([EVERY_TAG] if tags is None else tags))
        self._later = []

    def owed(self) -> list[Target]:
        with self.lock:
            unknown = [EVERY_TAG] if self._later else []
            return list(self._declared | self._asked | dict.fromkeys([*self.staged, *unknown]))
