"""Sends tickets to Redis, and records the replies in them.

One attempt is one request, which the store applies, logs and publishes in one step. The store
refuses a request, and changes nothing, if it may undo a call that began later or if a floor has
risen that the node did not know of. The node then reads the log, and either gives way to that call
or tries again.
"""

from collections.abc import Awaitable, Coroutine, Iterable, Sequence
from itertools import repeat
from typing import Any

from tiered._base.batches import batches
from tiered._base.budget import Budget, BusyBudget, NoReply, TooLarge
from tiered._base.gatherer import Gatherer
from tiered._base.runtime import Signal
from tiered._core.coherence.backlog import Delivery, wider
from tiered._core.coherence.ticket import Item, Rival, Ticket
from tiered._core.parts import Part, Services
from tiered._core.space import Space
from tiered._core.writing.commits import Composer
from tiered._store import record
from tiered._store.events import KEY, Cause, Change, Target
from tiered._store.record import Record
from tiered._store.writes import (
    AGAIN,
    DONE,
    DROP,
    FULL,
    NO_ANSWER,
    PUT,
    UNKNOWN,
    UNMET,
    UNSURE,
    Commit,
    Edit,
    Receipt,
    Reply,
    logged_changes,
)

TARGETS_AN_EVENT = 500
# The deadline normally ends the attempts. This bounds them for a store that takes no time.
MOST_ATTEMPTS = 64
# A larger write is sent alone, so that other tasks do not wait for it.
_SHARED_BYTES, _SHARED_TARGETS = 1 << 16, 16
_WITNESS_PAUSE = 0.02
_AGAIN, _DONE = Reply(AGAIN), Reply(DONE, True)


class Sender(Part):
    def __init__(self, node: Services) -> None:
        super().__init__(node)
        self._composer = Composer(node)
        self.gatherer = Gatherer(node.host.spawn, self._send_tickets)

    def attempt(self, budget: Budget, ticket: Ticket) -> Awaitable[object]:
        """Send what the ticket owes, once. Tasks with small writes share a request."""
        if ticket.behind:
            return self._attempt_after(budget, ticket, ticket.behind)
        if budget.runtime.blocking or _is_large(ticket):
            return self._send_tickets(budget, [ticket])
        return self.gatherer.serve(budget, ticket)

    async def finish(self, budget: Budget, ticket: Ticket) -> bool:
        """After the first attempt. Returns whether Redis has acknowledged all of the ticket."""
        for _ in range(MOST_ATTEMPTS):
            if len(ticket.owed) <= len(ticket.deferred) or not self.may_go_on(budget, ticket):
                break
            await self.attempt(budget, ticket)
        if ticket.deferred:
            await self.send_deferred(budget, ticket)
        return not ticket.owed and await self._are_covered(budget, ticket)

    def may_go_on(self, budget: Budget, ticket: Ticket) -> bool:
        return not (ticket.unanswered or self._health.down) and budget.left > 0

    async def waits_for_witness(self, budget: Budget, space: Space, entry: Record) -> bool:
        """If a witness may yet declare the entry valid, wait a moment and return True."""
        if not self._log.floors.awaits_witness(space, entry, self._clock.log_time()):
            return False
        await self._clock.spend(budget, Signal(), _WITNESS_PAUSE)
        if not await self._pulse.catch_up(budget):
            budget.left = 0
        return True

    async def send_deferred(self, budget: Budget, ticket: Ticket) -> None:
        items = [(target, ticket) for target in ticket.owed if target in ticket.deferred]
        try:
            if self.may_go_on(budget, ticket):
                await self.send_late(budget, items)
        except NoReply as error:
            self._health.fail(error)

    async def send_late(self, budget: Budget, items: Sequence[Item], *, last: bool = False) -> None:
        """With `last`, no heartbeat will follow and the call's time is never renewed."""
        for index, some in enumerate(batches(items, TARGETS_AN_EVENT)):
            if index and not last:
                budget.left = budget.timeout
            with self._lock:
                commit, edited = self._composer.late(budget, some)
                for _, ticket in some:
                    ticket.tried = True
            await self._send(budget, commit, some, edited, last=last)

    async def _attempt_after(self, budget: Budget, ticket: Ticket, ahead: Ticket) -> None:
        self._queue.apply_queued()
        # Once its allowance is over, Redis refuses the earlier `set` if this write came first.
        await self._clock.spend(budget, ahead.settled, 2 * ahead.allowance)
        ticket.behind = None
        await self.attempt(budget, ticket)

    def _send_tickets(self, budget: Budget, tickets: list[Ticket]) -> Coroutine[Any, Any, object]:
        items: list[Item] = []
        may_split = sharded = self._remote.store.sharded
        for ticket in tickets:
            items += zip(ticket.owed, repeat(ticket))
            if ticket.updates or ticket.condition:
                may_split = True
        if len(items) <= (1 if may_split else TARGETS_AN_EVENT):
            return self._send_prompt(budget, items)
        return self._send_parts(budget, _parts_of(items, sharded))

    async def _send_parts(self, budget: Budget, parts: Sequence[list[Item]]) -> bool:
        for index, items in enumerate(parts):
            if index and len(parts[index - 1]) == TARGETS_AN_EVENT:
                budget.left = budget.timeout  # A long job is not an unresponsive Redis.
            if not await self._send_prompt(budget, items):
                return False
            if index + 1 < len(parts) and any(map(_holds_back_values, items)):
                return False
        return True

    async def _send_prompt(self, budget: Budget, items: list[Item]) -> bool:
        """One request. False if Redis gave no answer."""
        if self._health.down:
            return False
        with self._lock:
            current = []
            for item in items:
                target, ticket = item
                if ticket.rivals:
                    self._queue.give_way(ticket)
                if ticket.attended and target in ticket.owed and target not in ticket.deferred:
                    ticket.tried = True
                    ticket.unanswered += 1
                    current.append(item)
        try:
            if current:
                commit, edited = self._composer.prompt(budget, current)
                await self._send(budget, commit, current, edited)
        except TooLarge:
            budget.left = budget.timeout
            return await self._send_parts(budget, self._smaller_parts(current))
        except NoReply as error:
            self._health.fail(error)
            for _, ticket in current:
                if ticket.condition:
                    ticket.condition.error = str(error)
            return False
        return True

    async def _send(
        self,
        budget: Budget,
        commit: Commit,
        items: Sequence[Item],
        edited: list[Item],
        *,
        last: bool = False,
    ) -> None:
        """`edited`: the item that each of the commit's edits is for."""
        store, queue = self._remote.store, self._queue
        sent, resent = self._clock.now(), store.counters.resent
        if store.sharded:  # A silent shard may be waited for before anything is sent.
            queue.apply_queued()
        trip = BusyBudget(budget, queue.apply_queued) if queue.unapplied else budget
        try:
            # The listener skips the event if all of its writes are applied here already.
            for _, ticket in items:
                if not ticket.queued:
                    break
            else:
                queue.on_the_wire.add(commit.id)
            try:
                receipt = await store.write(trip, commit)
            finally:
                budget.left = trip.left

            replies, is_rolled_back = receipt.replies, False
            refused = receipt.stale or receipt.expired or _AGAIN in replies
            if refused or receipt.epoch != self._log.floors.epoch:
                doubled = resent != store.counters.resent
                if await self._catch_up(budget, commit, receipt, items, sent):
                    is_rolled_back = receipt.position > self._log.cursor.position
                replies = await self._valid_replies(budget, commit, receipt, edited, doubled)

            answers: Iterable[tuple[Item, Reply]] = zip(edited, replies)  # noqa: B905
            # An item with no edit only has to be logged.
            if commit.late or len(edited) < len(items):
                unedited = _DONE if receipt.logged else _AGAIN
                answers = (dict.fromkeys(items, unedited) | dict(answers)).items()
            with self._lock:
                followed = self._acknowledge(commit, receipt, sent, is_rolled_back)
                for (target, ticket), reply in answers:
                    self._take(target, ticket, reply, commit.late, followed or last)
        finally:
            queue.on_the_wire.discard(commit.id)

    def _acknowledge(self, commit: Commit, receipt: Receipt, sent: float, lost: bool) -> bool:
        """Under the lock. Returns whether the log that the node follows has taken the commit.

        In another epoch, the event may be on a server that no node follows.
        """
        if self._queue.unapplied:
            self._queue.apply_queued()
        followed = receipt.epoch == self._log.floors.epoch and not (lost or receipt.expired)
        if followed and receipt.logged:
            changes = logged_changes(commit, receipt.replies)
            self._log.acknowledge(Delivery(sent, commit.id, receipt.position, changes))
        return followed

    async def _catch_up(
        self, budget: Budget, commit: Commit, receipt: Receipt, items: Sequence[Item], sent: float
    ) -> bool:
        """Read the events that made the store refuse. Returns whether it has read them all.

        If it tries and fails, the call's time is up.
        """
        log, clock = self._log, self._clock
        for _, ticket in items:
            ticket.allowance = max(ticket.allowance, 2 * (clock.now() - sent))
        behind = receipt.epoch != log.cursor.epoch or receipt.position > log.cursor.position
        # A failover or a suspended machine can leave the node wrong about the server's clock.
        mistimed = receipt.time > clock.on_server(clock.now()) + items[0][1].allowance / 2
        if commit.late or self._health.closed:
            self._pulse.nudge()  # This may be the heartbeat, or there may be none.
            if commit.late or not receipt.stale:
                return False
            reached = False
        elif mistimed or commit.touches or receipt.position < commit.known:
            reached = await self._pulse.catch_up(budget)
        else:
            reached = not behind or await self._check.now(budget)
        if not reached:
            budget.left = 0
        return reached

    async def _valid_replies(
        self, budget: Budget, commit: Commit, receipt: Receipt, edited: list[Item], doubled: bool
    ) -> list[Reply]:
        """The replies that are valid now that the node has caught up. `doubled`: sent twice."""
        clock = self._clock
        replies, unchecked = list(receipt.replies), receipt.stale and self._remote.store.sharded
        for index, (edit, reply) in enumerate(zip(commit.edits, replies, strict=True)):
            if reply.outcome is AGAIN:
                # The receipt of a first copy lasts only until the deadline.
                if doubled and clock.on_server(clock.now(), latest=True) > commit.deadline:
                    replies[index] = NO_ANSWER
            elif unchecked and not await self._is_valid(budget, commit, edit, reply):
                replies[index] = _AGAIN if budget.left > 0 else NO_ANSWER
                target, ticket = edited[index]
                if reply.outcome is DONE and (not edit.terms or target in ticket.below_floor):
                    stamp = edit.data[: record.STAMP_BYTES]
                    ticket.below_floor = {**ticket.below_floor, target: stamp}
        return replies

    async def _is_valid(self, budget: Budget, commit: Commit, edit: Edit, reply: Reply) -> bool:
        """Whether an edit holds, although a shard made it by the node's outdated floors."""
        is_unconditional = edit.verb is DROP and not (edit.terms and edit.terms.if_live)
        if is_unconditional or commit.late or reply.outcome in (UNSURE, UNKNOWN):
            return True
        if budget.left <= 0:  # It could not read the log, so its floors may still be outdated.
            return False
        entry = reply.outcome is DONE and record.unpack(reply.entry or edit.data)
        space = self._spaces.get(commit.changes[edit.change].namespace)
        if not (entry and space):
            return False
        # Wait for a witness: a repeated `add` would lose to its own lock once that is vouched for.
        while edit.terms and await self.waits_for_witness(budget, space, entry):
            if budget.left <= 0:
                return False
        is_step = edit.verb is not PUT and reply.entry != edit.data
        if is_step and not self._log.floors.admits(entry.epoch, entry.position, True):
            budget.left = 0  # Its outcome is unknown: if repeated, it could count twice.
            return False
        if not self._log.floors.keeps(space, "", entry):
            return False
        return await self._lookups.is_above_floors(budget, entry, entry.tags)

    def _take(
        self, target: Target, ticket: Ticket, reply: Reply, late: bool, followed: bool
    ) -> None:
        """Record one reply in its ticket, under the lock. Unless `followed`, it is sent again."""
        queue, outcome, ends_copies = self._queue, reply.outcome, reply.ends_copies
        if outcome is UNKNOWN:
            if ticket.condition:
                ticket.condition.error = "the key's shard gave no answer"
            if queue.pending.get(target) is ticket:
                queue.pending.move_to_end(target)  # A dead shard holds up no other.
            return
        if outcome in (UNMET, UNSURE) and target in ticket.below_floor and not late:
            # Another write has replaced the value, and may have built on it.
            ticket.refused = True
            queue.release(target, ticket)
            queue.send_again([Change(KEY, target[1], [target[2]], cause=Cause.TOUCH)], apply=True)
        elif late:
            # A closing node's last attempt sends a `set` that is under way without its value.
            ticket.refused |= bool(ticket.owed.get(target)) and target not in ticket.deferred
        else:
            if ticket.condition:
                ticket.condition.reply = reply
            if outcome is FULL:
                ticket.refused = True
            elif ticket.rivals and outcome is DONE and ticket.owed.get(target):
                ticket.rivals.pop(target, None)  # Its value came first after all.
            # The local tier may hold a value that Redis has refused, or that this write has ended.
            later = queue.pending.get(target)
            overlapped = later is not ticket and (later is None or later.tried)
            if ends_copies and (overlapped or not ticket.queued or outcome is FULL):
                queue.apply(Change(target[0], target[1], [target[2]]))
        if ends_copies and not followed:
            ticket.defer(target)
        elif outcome is not AGAIN and (ends_copies or late or ticket.eager):
            queue.release(target, ticket)
        ticket.unanswered -= not late

    def _smaller_parts(self, items: list[Item]) -> list[list[Item]]:
        """What to send in place of a request that is too large for the server."""
        for _, ticket in items:
            ticket.unanswered -= 1
        if half := len(items) // 2:
            return [items[:half], items[half:]]
        [(target, ticket)] = items
        if space := self._spaces.get(target[1]):
            space.refuse_oversize()
        ticket.refused = True
        if ticket.condition:
            ticket.condition.reply = Reply(FULL)
        if not (ticket.eager and ticket.owed.get(target)):
            return []
        ticket.owed[target] = None  # The key's old value goes all the same.
        return [items]

    async def _are_covered(self, budget: Budget, ticket: Ticket) -> bool:
        """Whether the writes of this node's that it gave way to have been acknowledged."""
        for target, rival in [*(ticket.rivals or {}).items()]:
            if rival is Rival.WIDE and ticket.eager:  # It has dropped the old value itself.
                continue
            if target not in self._queue.pending:  # An overflow may have made a clear of it.
                target = wider(target)
            later = self._queue.pending.get(target)
            if later and not budget.runtime.stalls_a_loop():
                await self._clock.spend(budget, later.settled, budget.left)
            if later and target in later.owed:
                return False
        return True


def _parts_of(items: list[Item], sharded: bool) -> list[list[Item]]:
    """The requests for them. Floors go ahead of values, which they would otherwise end.

    Redis refuses a floor that comes late. On shards it must not refuse the event of keys that have
    changed already, so there floors go apart from all keys.
    """
    floors: list[Item] = []
    drops: list[Item] = []
    values: list[Item] = []
    for item in items:
        target, ticket = item
        if target[0] is not KEY:
            floors.append(item)
        else:
            (values if ticket.owed.get(target) or ticket.condition else drops).append(item)
    parts = [items]
    if values and any(ticket.updates for _, ticket in drops):  # A variant's key has a floor too.
        parts = [floors, drops, values] if sharded else [floors + drops, values]
    elif floors and (values or sharded):
        parts = [floors, drops + values]
    return [[*some] for part in parts for some in batches(part, TARGETS_AN_EVENT)]


def _holds_back_values(item: Item) -> bool:
    """Whether Redis has refused a floor that must be raised before its own call's values."""
    target, ticket = item
    is_refused = target in ticket.owed and not (ticket.unanswered or target in ticket.deferred)
    return is_refused and bool(ticket.updates) and not ticket.owed.get(target)


def _is_large(ticket: Ticket) -> bool:
    if ticket.condition:
        return len(ticket.condition.edit.data) > _SHARED_BYTES
    if ticket.updates:
        return len(ticket.owed) > 1 or len(ticket.updates[0].parcel.payload) > _SHARED_BYTES
    return len(ticket.owed) > _SHARED_TARGETS
