"""Puts tickets on the wire, and takes Redis's answers back to them.

One attempt is one request, which the store applies, logs and publishes in one step. A request is
refused, with nothing changed, if it may undo a call that began later, or if it rests on floors
that have risen. The node then reads the log, and either gives way to that call or tries again.
"""

from collections.abc import Sequence

from tiered._base.batches import batches
from tiered._base.budget import Budget, NoReply, TooLarge
from tiered._base.runtime import Signal
from tiered._core.coherence import backlog
from tiered._core.coherence.log import Log
from tiered._core.coherence.outbox import Outbox
from tiered._core.coherence.ticket import Item, Ticket
from tiered._core.consistency import LogCheck
from tiered._core.gatherer import Gatherer
from tiered._core.health import NodeHealth
from tiered._core.host import Host
from tiered._core.pulse import Pulse
from tiered._core.remote import Remote
from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.writing.commits import Composer
from tiered._store import record
from tiered._store.events import Change, Target
from tiered._store.record import Record
from tiered._store.writes import Commit, Edit, Outcome, Receipt, Reply, Verb, logged_changes

TARGETS_AN_EVENT = 500
# Each further attempt follows a refusal, so this only bounds a store that takes no time.
MOST_ATTEMPTS = 64
# A task with a larger value does not make others wait for it.
_SHARED_BYTES = 1 << 16
_WITNESS_PAUSE = 0.02
_AGAIN, _UNKNOWN = Reply(Outcome.AGAIN), Reply(Outcome.UNKNOWN, True)
_DONE = Reply(Outcome.DONE, True)


class Sender:
    def __init__(
        self,
        outbox: Outbox,
        log: Log,
        spaces: Spaces,
        remote: Remote,
        health: NodeHealth,
        pulse: Pulse,
        check: LogCheck,
        host: Host,
    ) -> None:
        self._check = check
        self._outbox = outbox
        self._log = log
        self._spaces = spaces
        self._remote = remote
        self._health = health
        self._pulse = pulse
        self._lock, self._clock = spaces.lock, spaces.clock
        self._composer = Composer(remote, spaces, log, outbox)
        self.gatherer = Gatherer(host, self._attempt)

    async def deliver(self, budget: Budget, ticket: Ticket) -> bool:
        """The caller's part. Returns whether Redis has acknowledged all of the ticket."""
        for _ in range(MOST_ATTEMPTS):
            await self.attempt(budget, ticket)
            if len(ticket.owed) <= len(ticket.deferred) or not self.may_go_on(budget, ticket):
                break
        if ticket.deferred:
            await self.send_deferred(budget, ticket)
        if ticket.rivals and not ticket.owed:
            return await self._are_covered(budget, ticket)
        return not ticket.owed

    async def attempt(self, budget: Budget, ticket: Ticket) -> None:
        if ahead := ticket.behind:
            # After its allowance, that `set` would be refused for this write.
            await self._clock.spend(budget, ahead.settled, 2 * ahead.allowance)
            ticket.behind = None
        if budget.runtime.blocking or len(ticket.owed) > 1 or _is_large(ticket):
            await self._attempt(budget, [ticket])
        else:
            await self.gatherer.serve(budget, ticket)

    def may_go_on(self, budget: Budget, ticket: Ticket) -> bool:
        return not (ticket.unanswered or self._health.down) and budget.left > 0

    async def waits_for_witness(self, budget: Budget, space: Space, entry: Record) -> bool:
        """True, after a pause, if the entry is from before a break and may yet count again."""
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

    async def _attempt(self, budget: Budget, tickets: list[Ticket]) -> None:
        # Floors that are raised along with a value go first, or they would end it.
        wide: list[Item] = []
        keys: list[Item] = []
        for ticket in tickets:
            for target, update in ticket.owed.items():
                if target not in ticket.deferred:
                    (keys if update or ticket.condition else wide).append((target, ticket))
        if not wide or not keys:
            parts = [wide or keys]
        elif any(target[0] or ticket.updates for target, ticket in wide):
            parts = [wide, keys]
        else:
            parts = [wide + keys]
        if len(wide) + len(keys) > TARGETS_AN_EVENT:
            parts = [[*some] for part in parts for some in batches(part, TARGETS_AN_EVENT)]
        try:
            for index, items in enumerate(parts):
                if index and len(parts[index - 1]) == TARGETS_AN_EVENT:
                    budget.left = budget.timeout  # A long job is not an unresponsive Redis.
                if not self._health.down:
                    await self._send_prompt(budget, items)
        except NoReply as error:
            self._health.fail(error)
            for ticket in tickets:
                ticket.unanswered += bool(ticket.owed and ticket.eager)
                ticket.error = str(error)

    async def _send_prompt(self, budget: Budget, items: list[Item]) -> None:
        with self._lock:
            current = []
            for item in items:
                target, ticket = item
                if ticket.rivals:
                    self._outbox.give_way(ticket)
                gone = ticket.abandoned or target not in ticket.owed or target in ticket.deferred
                if not gone:
                    ticket.tried = True
                    ticket.unanswered += 1
                    current.append(item)
        if not current:
            return
        try:
            commit, edited = self._composer.prompt(budget, current)
            await self._send(budget, commit, current, edited)
        except TooLarge:
            budget.left = budget.timeout
            for _, ticket in current:
                ticket.unanswered -= 1
            if len(current) > 1:
                await self._send_prompt(budget, current[: len(current) // 2])
                await self._send_prompt(budget, current[len(current) // 2 :])
            elif self._refuse_large(*current[0]):
                await self._send_prompt(budget, current)

    async def _send(
        self,
        budget: Budget,
        commit: Commit,
        items: Sequence[Item],
        edited: list[Item],
        *,
        last: bool = False,
    ) -> None:
        store, on_the_wire = self._remote.store, self._outbox.on_the_wire
        sent, resent = self._clock.now(), store.counters.resent
        try:
            if all(ticket.applied for _, ticket in items):
                on_the_wire.add(commit.id)
            receipt = await store.write(budget, commit)
            replies = receipt.replies
            if (
                receipt.stale
                or receipt.epoch != self._log.floors.epoch
                or _AGAIN in replies
                or receipt.expired
            ):
                doubled = resent != store.counters.resent
                replies = await self._look_again(budget, commit, receipt, items, sent, doubled)
            with self._lock:
                # If not, the event may be on a server that no one follows.
                followed = last or receipt.epoch == self._log.floors.epoch
                if receipt.logged and receipt.epoch == self._log.floors.epoch:
                    changes = logged_changes(commit, receipt.replies)
                    self._log.acknowledge(
                        backlog.Delivery(sent, commit.id, receipt.position, changes)
                    )
                for (target, ticket), reply in zip(edited, replies, strict=True):
                    self._take(target, ticket, reply, commit.late, followed)
                if len(edited) < len(items):
                    reply, done = (
                        _DONE if receipt.logged and not receipt.expired else _AGAIN,
                        set(edited),
                    )
                    for item in items:
                        if item not in done:
                            self._take(*item, reply, commit.late, followed)
        finally:
            on_the_wire.discard(commit.id)

    async def _look_again(
        self,
        budget: Budget,
        commit: Commit,
        receipt: Receipt,
        items: Sequence[Item],
        sent: float,
        doubled: bool,
    ) -> Sequence[Reply]:
        """Catch up with what the store knew. Returns the replies that stand."""
        log, clock = self._log, self._clock
        for _, ticket in items:
            ticket.allowance = max(ticket.allowance, 2 * (clock.now() - sent))
        behind = receipt.epoch != log.cursor.epoch or receipt.position > log.cursor.position
        # A failover or a suspended machine can leave the node wrong about the server's clock.
        misdated = receipt.time > clock.on_server(clock.now()) + items[0][1].allowance / 2
        if commit.late or self._health.closed:
            self._pulse.nudge()  # This may be the heartbeat, or there may be none.
        elif misdated or commit.touches or receipt.position < commit.known:
            if not await self._pulse.catch_up(budget):
                budget.left = 0
        elif behind and not await self._check.now(budget):
            budget.left = 0
        replies, unchecked = list(receipt.replies), receipt.stale and self._remote.store.sharded
        for index, (edit, reply) in enumerate(zip(commit.edits, replies, strict=True)):
            if reply.outcome is Outcome.AGAIN:
                # The receipt of a first copy lasts only until the deadline.
                if doubled and clock.on_server(clock.now(), latest=True) > commit.deadline:
                    replies[index] = _UNKNOWN
            elif unchecked and not await self._stands(budget, commit, edit, reply):
                replies[index] = _AGAIN if budget.left > 0 else _UNKNOWN
        return replies

    async def _stands(self, budget: Budget, commit: Commit, edit: Edit, reply: Reply) -> bool:
        """For an edit that a shard has made by floors that were out of date."""
        if (
            edit.verb is Verb.DROP
            or commit.late
            or reply.outcome in (Outcome.UNSURE, Outcome.UNKNOWN)
        ):
            return True
        entry = reply.outcome is Outcome.DONE and record.unpack(reply.entry or edit.data)
        space = self._spaces.get(commit.changes[edit.change].namespace)
        if not (entry and space):
            return False
        # Made again now, an `incr` would count twice once a witness has vouched for the first.
        while edit.terms and await self.waits_for_witness(budget, space, entry):
            if budget.left <= 0:
                return False
        with self._lock:
            floors = self._log.floors
            return floors.keeps(space, "", entry) and (
                floors.judge(entry.tags, entry.position) is not None
            )

    def _take(
        self, target: Target, ticket: Ticket, reply: Reply, late: bool, followed: bool
    ) -> None:
        """Under the lock."""
        outbox, outcome = self._outbox, reply.outcome
        if outcome is Outcome.UNKNOWN:
            ticket.error = "the key's shard gave no answer"
            if outbox.pending.get(target) is ticket:
                outbox.pending.move_to_end(target)  # A dead shard holds up no other.
            return
        if not late:
            ticket.reply = reply
            if outcome is Outcome.FULL:
                ticket.refused = True
            elif ticket.rivals and outcome is Outcome.DONE and ticket.owed.get(target):
                ticket.rivals.pop(target, None)  # Its value came first after all.
            # The local tier may hold a value that Redis has refused, or that this write has ended.
            later = outbox.pending.get(target)
            overlapped = later is not ticket and (later is None or later.tried)
            if reply.ends_copies and (not ticket.applied or overlapped or outcome is Outcome.FULL):
                outbox.apply(Change(target[0], target[1], [target[2]]))
        if reply.ends_copies and not followed:
            outbox.defer(ticket, target)
        elif outcome is not Outcome.AGAIN and (late or reply.ends_copies or ticket.eager):
            outbox.release(target, ticket)
        ticket.unanswered -= not late

    def _refuse_large(self, target: Target, ticket: Ticket) -> bool:
        """Returns whether the key's old value is to go all the same."""
        if space := self._spaces.get(target[1]):
            space.refuse_oversize()
        ticket.refused, ticket.reply = True, Reply(Outcome.FULL)
        if not (ticket.eager and ticket.owed.get(target)):
            return False
        ticket.owed[target] = None
        return True

    async def _are_covered(self, budget: Budget, ticket: Ticket) -> bool:
        """Whether the writes of this node's that it gave way to have been acknowledged."""
        for target in ticket.rivals or ():
            later = self._outbox.pending.get(target)
            if later and not budget.runtime.stalls_a_loop():
                await self._clock.spend(budget, later.settled, budget.left)
            if target in later.owed if later else self._outbox.blocking([backlog.wider(target)]):
                return False
        return True


def _is_large(ticket: Ticket) -> bool:
    if ticket.condition:
        return len(ticket.condition.edit.data) > _SHARED_BYTES
    return bool(ticket.updates) and len(ticket.updates[0].parcel.payload) > _SHARED_BYTES
