"""Follows the log, which is the truth; pub/sub only brings its events sooner.

Each event names the one before it. The node applies an event only if it continues the node's
cursor, whether the listener heard it or a heartbeat read it. So a lost message, a deaf socket and a
reconnect are one case: the next heartbeat fills the gap. Three things break the chain:

- the events after the cursor were trimmed: the node *fell off* the log, and doubts its entries;
- the log holds another history at the cursor, lacks an event that Redis acknowledged to this node,
  or is of an epoch older than the cursor: Redis was *rolled back*, and the node ends the epoch;
- the *epoch* is new: Redis may have lost something. A node that can tell what (see `witness`) sends
  that again and goes on as before. Any other's entries carry it through a recovery.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import monotonic

from msgspec.structs import replace

from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import Signal
from tiered._core.alerts import Alerts
from tiered._core.coherence.backlog import Delivery, Recent
from tiered._core.coherence.floors import Floors
from tiered._core.coherence.witness import Heard, Witness, changes_in, endings_of
from tiered._core.coherence.write_queue import WriteQueue
from tiered._core.health import NodeHealth
from tiered._core.history import HighWater
from tiered._core.hooks import Observers
from tiered._core.remote import Remote
from tiered._core.spaces import Spaces
from tiered._store import events, protocol
from tiered._store.events import EVENT_START, ID_AT, KEY, PAYLOAD_AT, POSITIONS_A_SECOND, Change
from tiered._store.protocol import NOWHERE, Cursor, Era, Loss, Page, new_cursor

# How many events may wait while a heartbeat fetches the missing ones before them.
_EARLY_EVENTS = 1024
# At a break, the time that the listener gets to hand over the last events before it.
_DRAIN = 0.02
# How long after a break a witness waits for a shard that does not answer.
_SHARDS_RETURN = 3.0
# Use the cheap poll if another node ran the full check within this share of a window.
CROWDED = 1 / 32
# The longest time between two full checks, which read the server's clock; and that clock's drift.
POLLING, _DRIFT = 30.0, 2e-4
# Above any base, so that a page brings the floors.
_ANY_BASE = 1 << 52
_NO_ERA = Era(0, 0)


class Log:
    def __init__(
        self,
        remote: Remote,
        spaces: Spaces,
        queue: WriteQueue,
        health: NodeHealth,
        observers: Observers,
        alerts: Alerts,
    ) -> None:
        self._remote = remote
        self._spaces = spaces
        self._queue = queue
        self._health = health
        self._observers = observers
        self._alerts = alerts
        self._lock, self._clock = spaces.lock, spaces.clock
        self.cursor = NOWHERE
        self.floors = Floors(b"", 0, {}, _NO_ERA)
        # The head of the log at the last heartbeat.
        self.head = 0
        # Whether the fleet had nodes of release 0.2 at the last heartbeat.
        self.has_old_nodes = False
        # See `take_turns`.
        self._ages: Sequence[int] = ()
        self._turns: tuple[int, Mapping[int, int]] = 0, {}
        # By event id, the positions of the events that this node has applied lately.
        self._seen = HighWater()
        self._beats = 0
        # This node's events that Redis acknowledged but the log has not yet shown: beat and
        # position.
        self._owed: dict[bytes, tuple[int, int]] = {}
        self._recent = Recent()
        # By position, the events that were heard ahead of their turn.
        self._early: dict[int, bytes] = {}
        self.witness = Witness(remote, spaces.clock, health.window)
        # The floors from before a rollback, kept until the next epoch begins.
        self._shelved: Floors | None = None
        # Where the last epoch ended, and what Redis lost then if this node has yet to vouch.
        self._prior = NOWHERE
        self._unvouched: Loss | None = None
        # The epoch that the next heartbeat is to end.
        self._retire = b""
        self._polls_until = self._paged_at = -math.inf
        # How far off the server's time may be, as the node reckons it.
        self._doubt = 0.0
        # Whether the next page must bring the floors, and the last epoch that had too many of them.
        self._needs_floors, self._overgrown = False, b""
        # Alerts that wait for the lock to be released.
        self._news: list[tuple[str, str]] = []

    def hear(self, messages: list[bytes]) -> bool:
        """Take messages from the channel. False if they call for a heartbeat."""
        expected = True
        with self._lock:
            for message in messages[self._advance(messages) :]:
                event = events.unpack_event(message)
                if not event or event.epoch != self.cursor.epoch:
                    expected = False
                    if event:
                        self._rescue(event)
                elif event.position <= self.cursor.position:
                    expected &= bool(self._seen.exact(event.event_id))
                elif self._advance([message]):
                    self._apply_early()
                else:
                    expected = False
                    if len(self._early) < _EARLY_EVENTS:
                        self._early[event.position] = message
            self._apply_early()
        return expected

    def acknowledge(self, delivery: Delivery) -> None:
        """Note that Redis has logged an event of this node's. The caller holds the lock."""
        self._note_floors(delivery)
        self._recent.add(delivery)
        # A node that fell off the log meanwhile has jumped over it, and will never see it.
        if delivery.position > self.floors.joined and not self._seen.exact(delivery.event_id):
            self._owed[delivery.event_id] = self._beats, delivery.position

    async def beat(self, budget: Budget) -> bool:
        """Read one page of the log. Returns whether the node has reached its head."""
        with self._lock:
            self._beats += 1
            asked, floors = self._trying(), self.floors
            named = len(floors.groups) + len(floors.followed)
            if named > protocol.MAX_GROUP_FLOORS and self._overgrown != floors.epoch:
                self._needs_floors, self._overgrown = True, floors.epoch  # Reading prunes them.
        store, sent = self._remote.store, self._clock.now()
        base = _ANY_BASE if self._needs_floors else floors.base
        is_first = store.counters.connecting
        page = await store.follow(budget, asked, self._retire, base, self._ages)
        if is_first:  # Time spent on connecting says nothing about the error of the server's clock.
            sent = max(sent, self._clock.now() - (monotonic() - store.counters.connected_at))
        self._retire, self._turns = b"", (int(page.time), page.turns)
        self.has_old_nodes = page.has_old_nodes
        self._clock.relate(page.time, sent)
        self._doubt = self._clock.now() - sent + POLLING * _DRIFT
        mended = True
        if asked.epoch and page.head.epoch != asked.epoch and not self._is_behind(page, asked):
            await budget.runtime.wait(Signal(), _DRAIN)
            mended = await self._mend_shards(budget, page)
        with self._lock:
            self._queue.apply_queued()
            reached = self._absorb(page, asked, mended)
            self._polls_until = -math.inf
            if reached:
                if max(self._paged_at, page.time - self._health.window * CROWDED) < page.shown_at:
                    self._polls_until = sent + POLLING * self._remote.chance.uniform(0.5, 1)
                self._needs_floors = False
                self.witness.in_contact(page)
            # Polling relies on another node's full check, never on this node's own.
            self._paged_at = page.time + 1 / POSITIONS_A_SECOND
            self._apply_early()
            self._early.clear()
            news, self._news = self._news, []
        for kind, message in news:
            self._alerts.emit(kind, logging.WARNING, message)
        return reached

    async def poll(self, budget: Budget, oldest: float) -> float | None:
        """A cheap heartbeat. Returns until when the node knows all events, or None if unsure.

        It reads `shown`, which another node's full check wrote at most `oldest` ago. Any copy of
        the server that has `shown` has all events before it, so the answer holds even after a
        break.
        """
        clock = self._clock
        with self._lock:
            # An acknowledged event that is missing from the log may mean a rollback.
            if clock.now() >= self._polls_until or self._retire or self._is_owed():
                return None
            self._beats += 1
            asked, sent = self._trying(), clock.now()
        seen = await self._remote.store.poll(budget)
        if seen is None or seen.head.epoch != asked.epoch or seen.base < self.floors.base:
            return None
        set_back = seen.head != asked and seen.head.position <= asked.position
        if set_back or not seen.is_recent(sent + clock.offset, oldest):
            return None
        # The listener is about to receive the missing event.
        if self.cursor.position < seen.shown.position:
            await budget.runtime.wait(Signal(), _DRAIN)
        with self._lock:
            if self.witness.after(seen.shown) is None:
                return None
            self.head = seen.shown.position
            self.witness.polled(seen.shown_at)
        return min(sent, seen.shown_at - clock.offset - self._doubt)

    async def vouch(self, budget: Budget) -> None:
        """Declare the last epoch's entries valid, once this witness has resent what Redis lost."""
        with self._lock:
            loss, floors = self._unvouched, self.floors
            if loss is None or not floors.epoch or self._queue.items(settled_only=True):
                return
            testimony = floors.testimony(with_tags=loss is not Loss.NONE)
        await self._remote.store.vouch(budget, testimony)
        self._unvouched = None

    def position_of(self, event_id: bytes) -> int:
        """0 unless the node has lately applied that event, or knows it to be logged."""
        return self._seen.exact(event_id) or self._owed.get(event_id, (0, 0))[1]

    def take_turns(self, ages: Sequence[int]) -> tuple[int, Mapping[int, int]]:
        """The last heartbeat's second and `Page.turns`. The next ones ask for these ages."""
        turns, self._turns, self._ages = self._turns, (0, {}), ages
        return turns

    def lose_place(self) -> None:
        """Start over, as a new node does."""
        self.cursor, self.floors = NOWHERE, Floors(b"", 0, {}, _NO_ERA)

    def _trying(self) -> Cursor:
        # From the last good heartbeat: what was recent when an outage began stays so.
        self._recent.prune(min(self._clock.now(), self._health.trusted_until))
        self.witness.trying()
        return self.cursor

    def _is_owed(self) -> bool:
        """Whether the log still lacks an event that was acknowledged before the last heartbeat."""
        return any(beat < self._beats for beat, _ in self._owed.values())

    def _is_behind(self, page: Page, asked: Cursor) -> bool:
        """Whether Redis shows an epoch that the cursor has left behind."""
        return page.head.epoch != asked.epoch and page.era.start <= asked.position

    async def _mend_shards(self, budget: Budget, page: Page) -> bool:
        """False if a shard may have lost deletions that this node cannot name."""
        if page.era.base < page.era.start:
            return True
        try:
            marks = await self._remote.store.bookmarks(budget, page.era)
        except NoReply:
            # A shard that has just restarted refuses all commands for two seconds.
            if page.time < page.era.start / POSITIONS_A_SECOND + _SHARDS_RETURN:
                raise
            return False  # A shard's failure is no outage of the log.
        with self._lock:
            self._read_on(page)
            missed = [(mark, self.witness.after(mark.cursor)) for mark in marks or ()]
        for mark, heard in missed:
            endings = endings_of(self._remote, heard or [])
            there = {name: ending for name, ending in endings.items() if mark.holds(name)}
            if heard is None or await self.witness.mend(budget, there):
                return False
        return marks is not None

    def _absorb(self, page: Page, asked: Cursor, mended: bool) -> bool:
        """Apply a page of the log, under the lock. Returns whether the node is at the head."""
        head = page.head
        self.head = head.position
        if not asked.epoch:
            self._jump(page, head, carry=False)
            return True
        if self._is_behind(page, asked):
            return self._rolled_back(head)
        if head.epoch != asked.epoch:
            return self._cross(page, asked, mended)
        if head.position <= asked.position and head != asked:
            return self._rolled_back(head)
        for message in page.messages:
            event = events.unpack_event(message)
            if event is None or event.position > self.cursor.position + 1:
                return self._fall_off(page)
            if event.position > self.cursor.position:
                if event.previous != self.cursor.event_id:
                    return self._rolled_back(head)
                if not self._advance([message]):
                    return self._fall_off(page)
        if self.cursor.position < head.position:
            return self._fall_off(page) if self.cursor == asked else False
        if self._is_owed():
            return self._rolled_back(head)
        if page.era.base < self.floors.base and self.cursor == head:  # A witness has vouched.
            self._take_floors(page)
        return True

    def _read_on(self, page: Page) -> None:
        """Apply the page's events of the last epoch. A node that missed them is no witness."""
        for message in page.messages:
            if self._advance([message]) and not 0 < page.era.withheld <= self.cursor.position:
                self.witness.look_away()

    def _advance(self, messages: Sequence[bytes]) -> int:
        """Apply events for as long as each continues the cursor. Returns how many did.

        The keys that they end are dropped together, and only then does the cursor move.
        """
        queue, cursor, floors = self._queue, self.cursor, self._shelved or self.floors
        epoch, position, id = cursor
        if queue.unapplied:
            queue.apply_queued()
        ended: defaultdict[str, list[str]] = defaultdict(list)
        for message in messages:
            position += 1
            if not message.startswith(EVENT_START % (epoch, position, id)):
                break
            id, payload = message[ID_AT:PAYLOAD_AT], message[PAYLOAD_AT:]
            if (changes := events.unpack_changes(payload)) is None:
                break
            # This node has applied its own changes, unless their caller left without an answer.
            own = self._owed.pop(id, None) or id in queue.on_the_wire
            for change in changes:
                floors.note(change, position)
                repeated = (change.late or not change.latest) and self._is_repeated(change)
                for observer in self._observers.of_changes:
                    observer.changed(change, position)
                if own:
                    continue
                if queue.storing:
                    queue.overtake(change)
                if change.kind is KEY and not repeated:
                    ended[change.namespace] += change.names
                else:
                    self._spaces.apply(change, repeated=repeated)
            self.witness.note(cursor := new_cursor((epoch, position, id)), payload)
            self._seen.note_all((id,), position)
        for namespace, names in ended.items():
            self._spaces.apply(Change(KEY, namespace, names))
        applied, self.cursor = cursor.position - self.cursor.position, cursor
        return applied

    def _is_repeated(self, change: Change) -> bool:
        """Whether another node has sent it again, and this one has applied it before."""
        if not change.again:
            return False
        self._queue.sent_by_another(change)
        return bool(self._seen.exact(change.first_event))

    def _apply_early(self) -> None:
        while self._early and (message := self._early.pop(self.cursor.position + 1, None)):
            self._advance([message])

    def _rolled_back(self, head: Cursor) -> bool:
        self._retire = head.epoch
        self._shelved = self._shelved or self.floors
        # Until the next epoch no entry in Redis is valid here, and none is written.
        self.floors = Floors(b"", 0, {}, _NO_ERA)
        self._health.distrust()
        return False

    def _cross(self, page: Page, asked: Cursor, mended: bool) -> bool:
        """Move the cursor into a new epoch, as a witness if the node can be one."""
        era, epoch = page.era, page.head.epoch
        self._read_on(page)
        if asked.position < self.cursor.position < era.prior.position and page.messages:
            return False  # There is more of the last epoch to read.
        lost, start = self.witness.after(era.prior), Cursor(epoch, era.start, epoch * 2)
        vouched, floors = era.base < era.start, self._shelved or self.floors
        heard = self.witness.beyond(page) if lost is None else lost
        # Locks and sessions need no witness, so resend all recent deletes if a shard was not
        # mended.
        kept = self._kept(page, asked, lost) if mended else 0
        early, self._prior, self._unvouched = list(self._early.values()), era.prior, None
        if lost is None or not (vouched or (mended and self.witness.saw_the_break(page))):
            # Read the new log from its start, so that no value that it invalidates stands in.
            self._lose_log()
            self._jump(page, start, carry=True)
        else:
            if not vouched or (era.loss and floors.horizon < era.horizon):
                self._unvouched = era.loss
            self.cursor, self._shelved = start, None
            self.floors = floors.carried_into(epoch, era.start)
            pruned = vouched and len(floors.groups) > max(
                len(page.floors), protocol.MAX_GROUP_FLOORS // 2
            )
            if pruned:
                self.floors.forget_below(era.base)
            self.witness.note(start, b"")
            self.witness.look_away()  # It has dropped what it heard of this epoch so far.
            self._owed.clear()
            self._early.clear()
            # Bloom filters are rebuilt, since a key that one lacks would be rejected for ever.
            if pruned or not self.witness.is_same(page):
                self._tell_observers()
        self._queue.send_again(
            [*changes_in(heard, era.start / POSITIONS_A_SECOND), *self._recent.after(kept)]
        )
        for event in filter(None, map(events.unpack_event, early)):
            self._rescue(event)
        return page.head == start

    def _kept(self, page: Page, asked: Cursor, lost: list[Heard] | None) -> int:
        """Up to which position Redis surely has this node's own events."""
        if page.era.loss is Loss.ALL or (lost is None and not self.witness.is_same(page)):
            return 0
        # An event that the node never read back may have lost its position to another.
        unseen = [position - 1 for _, position in self._owed.values()]
        return min([page.era.prior.position or asked.position, *unseen])

    def _rescue(self, event: events.Event) -> None:
        """Resend an event of the last epoch that arrived late, and that Redis has lost."""
        lost = event.epoch == self._prior.epoch and event.position > self._prior.position
        if lost and not self._seen.exact(event.event_id):
            heard: Heard = Cursor(event.epoch, event.position, event.event_id), event.payload
            changes = changes_in([heard], self.floors.start / POSITIONS_A_SECOND)
            self._queue.send_again([replace(each, again=b"") for each in changes], apply=True)

    def _lose_log(self) -> None:
        cause = "Redis lost its data, was rolled back or failed over"
        self._health.lose_log(cause)
        self._news.append(("new_epoch", f"{cause}: local values stand in while they are reloaded"))

    def _fall_off(self, page: Page) -> bool:
        if not self._needs_floors:
            self._needs_floors = True
            return False
        message = "this node missed part of the log: its local tier refills from Redis"
        self._news.append(("log_gap", message))
        self._jump(page, page.head, carry=False)
        if not page.server:  # Without INFO, a rollback could be hidden among the trimmed events.
            self._queue.send_again(self._recent.after(0))
        return True

    def _jump(self, page: Page, cursor: Cursor, *, carry: bool) -> None:
        self.cursor, self._shelved, self._unvouched = cursor, None, None
        self.witness.start_over(cursor)
        self._take_floors(page)
        self._owed.clear()
        self._early.clear()
        self._spaces.doubt(carry=carry)
        self._queue.overtake_cancelled()
        self._tell_observers()

    def _tell_observers(self) -> None:
        for observer in self._observers.all:
            observer.rejoined()

    def _take_floors(self, page: Page) -> None:
        self.floors = Floors(page.head.epoch, page.head.position, page.floors, page.era)
        # A floor that this node was told of after the page was read is not in the page.
        for delivery in self._recent.deliveries:
            self._note_floors(delivery)

    def _note_floors(self, delivery: Delivery) -> None:
        for change in delivery.changes:
            self.floors.note(change, delivery.position)
