"""Invalidations, sets and the ends of transactions, as callers make them."""

from collections.abc import Coroutine, Sequence
from contextvars import Context
from functools import partial
from typing import Any

from tiered._base import forks
from tiered._base.budget import Budget, NoReply
from tiered._base.errors import TieredError
from tiered._base.runtime import Signal, at_once
from tiered._core import transactions
from tiered._core.coherence.ticket import Ticket
from tiered._core.parts import Part, Services
from tiered._core.space import Update
from tiered._core.transactions import Transaction
from tiered._core.writing.retries import Retries
from tiered._core.writing.sender import Sender
from tiered._store.events import Cause, Change, Kind, Target
from tiered._store.writes import Commit


class Writer(Part):
    """Each call returns whether Redis acknowledged it. If not, it is queued or awaits a commit."""

    def __init__(self, node: Services, sender: Sender, retries: Retries) -> None:
        super().__init__(node)
        self._sender = sender
        self._retries = retries

    def invalidate(self, budget: Budget, targets: Sequence[Target]) -> Coroutine[Any, Any, bool]:
        if not targets or (transactions.OPEN.get() and self._deferred(targets)):
            return at_once(not targets)
        return self.deliver(budget, self.ticket(targets))

    async def send(
        self, budget: Budget, targets: Sequence[Target], cause: Cause = Cause.INVALIDATE
    ) -> bool:
        """Invalidate now, whatever transactions are open."""
        return not targets or await self.deliver(budget, self.ticket(targets, cause=cause))

    async def send_or_drop(self, budget: Budget, targets: Sequence[Target]) -> bool | None:
        """An operator's `send`, never later than the call. None if Redis may or may not have it."""
        ticket = self.ticket(targets, cause=Cause.OPERATOR, repeat=False)
        ticket.eager, ticket.attended = False, True
        if await self._pulse.regain_trust(budget):
            await self._sender.attempt(budget, ticket)
            if await self._sender.finish(budget, ticket):
                return True
        return None if ticket.unanswered or len(ticket.owed) < len(targets) else False

    def set(self, budget: Budget, updates: Sequence[Update]) -> Coroutine[Any, Any, bool]:
        """The updates are for distinct keys of one namespace."""
        if transactions.OPEN.get() or not updates:
            return self._set_or_stage(budget, updates)
        return self.put(budget, updates)

    def put(self, budget: Budget, updates: Sequence[Update]) -> Coroutine[Any, Any, bool]:
        """Set now, whatever transactions are open. False also if Redis had no room for a value."""
        targets = [each.target for each in updates]
        return self.deliver(budget, self.ticket(targets, updates, Cause.SET, repeat=False))

    def owe(self, targets: Sequence[Target], cause: Cause = Cause.INVALIDATE) -> None:
        """Leave an invalidation to the heartbeat."""
        self._pulse.start()
        self._queue.settle(self.ticket(targets, cause=cause, repeat=cause <= Cause.SET))

    async def commit(self, transaction: Transaction, budget: Budget) -> bool:
        """End the transaction and send its invalidations, or leave them to those around it."""
        forks.check()
        with self._spaces.lock:
            transaction.discard()
            targets = list(transaction.targets)
            if not targets:
                return True
            if self._deferred(targets):
                return False
            ticket = self.queue(targets)
        return await self.deliver(budget, ticket)

    def ticket(
        self,
        targets: Sequence[Target],
        updates: Sequence[Update] = (),
        cause: Cause = Cause.INVALIDATE,
        *,
        repeat: bool = True,
    ) -> Ticket:
        """Make a ticket that invalidates the targets and stores `updates`. Nothing changes yet."""
        forks.check()
        self._health.check_open()
        spaces = self._spaces
        owed: dict[Target, Update | None] = {}
        for target in targets:
            owed[target] = None
            if space := spaces.get(target[1]):
                space.counters.invalidations += 1
        if repeat and spaces.delaying:
            self._repeat(targets)
        kept = []
        for update in updates:
            if update.space.in_use:
                kept.append(update)
                if update.space.shared and not update.parcel.local_only:
                    owed[update.entry] = update
        began = kept[0].began if kept else self._clock.now()
        return Ticket(targets, cause, began, owed, Signal(), kept)

    def queue(self, targets: Sequence[Target], updates: Sequence[Update] = ()) -> Ticket:
        """Apply them on this node. `deliver` or `WriteQueue.settle` must follow."""
        ticket = self.ticket(targets, updates, Cause.SET if updates else Cause.INVALIDATE)
        self._queue.add(ticket)
        return ticket

    async def deliver(self, budget: Budget, ticket: Ticket) -> bool:
        trusted, is_mine = self._clock.now() < self._health.trusted_until, True
        try:
            ticket.attended = True
            for update in ticket.updates:
                if update.suffix or not (trusted and ticket.owed.get(update.entry)):
                    await self._prepare(budget, ticket)
                    break
            if not ticket.queued:
                self._queue.enqueue(ticket)
            if not (trusted or await self._regain_trust(budget)):
                return not (ticket.owed or ticket.updates)
            await self._sender.attempt(budget, ticket)
            done = not (ticket.owed or ticket.rivals) or await self._sender.finish(budget, ticket)
            return done and not ticket.refused
        except BaseException as error:
            is_cancelled = not (
                budget.runtime.blocking or isinstance(error, Exception | GeneratorExit)
            )
            if is_cancelled and ticket.updates and not ticket.handed_over:
                self._hand_over(budget, ticket)
                is_mine = False
            raise
        finally:
            if is_mine:
                ticket.attended = False
                self._queue.settle(ticket)

    async def notify(self, budget: Budget, namespace: str, name: str) -> None:
        """Tell every node's observers to look at a blob. One attempt: raises `NoReply`."""
        if self._health.down:
            raise NoReply
        commit = Commit(self._remote.new_event_id(), [Change(Kind.NOTICE, namespace, [name])], [])
        await self._remote.store.write(budget, commit)

    def _hand_over(self, budget: Budget, ticket: Ticket) -> None:
        """Have another task send a cancelled `set`. The heartbeat would send a delete instead."""

        async def send() -> None:
            try:
                await self._sender.gatherer.wait_for_batches(budget)  # One of them may have it.
                if ticket.owed and not ticket.unanswered:
                    await self.deliver(budget, ticket)
            except TieredError:
                pass  # The cache has been closed, which sends what is pending.
            finally:
                self._queue.settle(ticket)

        ticket.handed_over = True
        if not ticket.queued:
            self._queue.enqueue(ticket)
        self._queue.apply_queued()
        self._host.spawn(send, Context(), partial(self._queue.settle, ticket))

    async def _set_or_stage(self, budget: Budget, updates: Sequence[Update]) -> bool:
        forks.check()
        around = transactions.open_on(self._spaces)[::-1]
        now = [each for each in updates if not any(t.stage(each) for t in around)]
        return (not now or await self.put(budget, now)) and len(now) == len(updates)

    async def _regain_trust(self, budget: Budget) -> bool:
        self._queue.apply_queued()
        if await self._pulse.regain_trust(budget):
            return True
        if not self._pulse.started:  # There is no heartbeat to do it later.
            await self._retries.flush(budget.runtime)
        return False

    async def _prepare(self, budget: Budget, ticket: Ticket) -> None:
        """Catch up with the log before a `set` that the node could otherwise not keep locally."""
        with self._spaces.lock:
            for update in () if ticket.queued else ticket.updates:
                self._queue.watch(ticket, update.target)
        # An earlier invalidation that arrives late would drop a value that Redis has no copy of.
        shared = all(ticket.owed.get(each.entry) for each in ticket.updates) or ticket.queued
        # Joining the log marks all local values as possibly stale, so that comes first too.
        if not await (self._pulse.regain_trust if shared else self._pulse.catch_up)(budget):
            return
        try:
            await self._lookups.follow_keys(
                budget, {e.space.name for e in ticket.updates if e.suffix}
            )
        except NoReply as error:
            self._health.fail(error)

    def _repeat(self, targets: Sequence[Target]) -> None:
        repeats: dict[float, list[Target]] = {}
        for target in targets:
            # A tag reaches into every namespace.
            for space in self._spaces.delaying:
                if target[1] in (space.name, "") and (
                    delay := space.settings.invalidate_again_after
                ):
                    repeats.setdefault(delay, []).append(target)
        for delay, some in repeats.items():
            self._queue.repeat(some, delay)

    def _deferred(self, targets: Sequence[Target]) -> bool:
        """Note the targets in the open transactions. Returns whether they must wait for one."""
        forks.check()
        deferred = False
        for transaction in transactions.open_on(self._spaces):
            # A transaction that has not written yet still may, so its end sends them again.
            deferred |= transaction.touch(targets) and transaction.writing
        return deferred
