"""Follows the log, which is the truth; pub/sub only brings its events sooner.

Each event names the mark of the one before it. The node applies an event only if it continues the
node's cursor, whether the listener heard it or a heartbeat read it. So a lost message, a deaf
socket and a reconnect are one case: the next heartbeat fills the gap. Three things break the chain:

- the events after the cursor were trimmed: the node *fell off* the log, and doubts its entries;
- the log holds another history at the cursor, lacks an event that Redis acknowledged to this node,
  or is of an epoch that it has seen end: Redis was *rolled back*, and the node ends the epoch;
- the *epoch* is new: the log was lost, and the node's entries carry it through a recovery.
"""

from __future__ import annotations

import logging
from collections import deque
from typing import TYPE_CHECKING

from tiered._base.call import Call
from tiered._engine.coherence.marks import Floors, Marks
from tiered._shared import events
from tiered._shared.protocol import NOWHERE, Cursor, Page

if TYPE_CHECKING:
    from tiered._engine.node import Node

# How many events the listener may hold while a heartbeat fetches the ones before them.
_EARLY_EVENTS = 1024


class Follower:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.cursor = NOWHERE
        self.floors = Floors(b"", 0, {})
        # The head of the log at the last heartbeat.
        self.head = 0
        # Add to the node's clock for the log server's. Entries carry that one clock's times, so
        # machines never compare theirs.
        self.clock_offset = 0.0
        # How far tests have moved the node's clock ahead.
        self.skew = 0.0
        # The marks of the events that it has applied lately.
        self.seen = Marks()
        self._beats = 0
        # The marks that Redis acknowledged but the log has not shown yet, and during which beat.
        self._owed: dict[bytes, int] = {}
        # By position, the events that were heard ahead of their turn.
        self._early: dict[int, events.Event] = {}
        # The epochs that it has seen end, and the one that the next heartbeat is to end.
        self._ended: deque[bytes] = deque(maxlen=64)
        self._retire = b""
        # Alerts that wait for the lock to be released.
        self._news: list[tuple[str, str]] = []

    def hear(self, message: bytes) -> None:
        """Take a message from the channel."""
        node = self._node
        if node.isolation is not None:
            return
        if message[:1] == events.WAKE:
            node.leases.wake(message[1:])
            return
        event = events.unpack_event(message)
        with node.lock:
            if event and event.epoch == self.cursor.epoch:
                if event.position <= self.cursor.position:
                    if self.seen.exact(event.mark):
                        return
                elif self._advance(event):
                    self._apply_early()
                    return
                elif len(self._early) < _EARLY_EVENTS:
                    self._early[event.position] = event
        node.keeper.nudge()

    def expect(self, mark: bytes, position: int) -> None:
        """Under the lock: Redis acknowledged this event in the current epoch."""
        # A node that fell off the log meanwhile has jumped over it, and will never see it.
        if position > self.floors.joined and not self.seen.exact(mark):
            self._owed[mark] = self._beats

    async def beat(self, call: Call) -> bool:
        """Read one page of the log. Returns whether the node has reached its head."""
        node = self._node
        with node.lock:
            self._beats += 1
            asked = self.cursor
        sent = node.clock()
        page = await node.store.follow(call, asked, self._retire)
        self._retire = b""
        # The server read its clock between `sent` and now. Moving the offset no further than
        # that demands keeps the precision of the quickest heartbeat.
        time = page.time + self.skew
        self.clock_offset = min(max(self.clock_offset, time - node.clock()), time - sent)
        with node.lock:
            reached = self._absorb(page, asked)
            self._apply_early()
            self._early.clear()
            news, self._news = self._news, []
        for kind, message in news:
            node.alerts.emit(kind, logging.WARNING, message)
        return reached

    def _absorb(self, page: Page, asked: Cursor) -> bool:
        """Under the lock. Like the three ways out below, returns whether it is at the head."""
        head = page.head
        self.head = head.position
        if head.epoch in self._ended:
            return self._rolled_back(head)
        if head.epoch != asked.epoch:
            return self._join(page)
        if head.position <= asked.position and head != asked:
            return self._rolled_back(head)
        for message in page.messages:
            event = events.unpack_event(message)
            if event is None or event.position > self.cursor.position + 1:
                return self._fall_off(page)
            if event.position > self.cursor.position:
                if event.previous != self.cursor.mark:
                    return self._rolled_back(head)
                if not self._advance(event):
                    return self._fall_off(page)
        if self.cursor.position < head.position:
            return self._fall_off(page) if self.cursor == asked else False
        if any(beat < self._beats for beat in self._owed.values()):
            return self._rolled_back(head)
        return True

    def _advance(self, event: events.Event) -> bool:
        cursor = self.cursor
        if (event.position, event.previous) != (cursor.position + 1, cursor.mark):
            return False
        changes = events.unpack_changes(event.payload)
        if changes is None:
            return False
        node = self._node
        own = event.mark.startswith(node.id)
        for change in changes:
            self.floors.note(change.kind, change.namespace, change.names, event.position)
            for observer in node.observers:
                observer.changed(change, event.position)
            if not own:  # This node applied its own changes before it sent them.
                node.apply(change, repeated=bool(change.again and self.seen.exact(change.again)))
        self.cursor = Cursor(cursor.epoch, event.position, event.mark)
        self.seen.note(event.mark, 1)
        self._owed.pop(event.mark, None)
        return True

    def _apply_early(self) -> None:
        while self._early and (event := self._early.pop(self.cursor.position + 1, None)):
            self._advance(event)

    def _rolled_back(self, head: Cursor) -> bool:
        self._retire = head.epoch
        # Until the next epoch no entry in Redis is valid here, and none is written.
        self.floors = Floors(b"", 0, {})
        self._node.distrust()
        return False

    def _join(self, page: Page) -> bool:
        if not self.cursor.epoch:
            self._jump(page, page.head, carry=False)
            return True
        self._ended.append(self.cursor.epoch)
        cause = "Redis lost its data, was rolled back or failed over"
        self._node.breaker.begin_recovery(self._node.clock(), cause)
        self._news.append(("new_epoch", f"{cause}: local values stand in while they are reloaded"))
        # From the start of the new log, so that what was invalidated there does not stand in.
        epoch = page.head.epoch
        self._jump(page, Cursor(epoch, 0, epoch * 2), carry=True)
        self._node.outbox.queue_recent()
        return page.head.position == 0

    def _fall_off(self, page: Page) -> bool:
        message = "this node missed part of the log: its local tier refills from Redis"
        self._news.append(("log_gap", message))
        self._jump(page, page.head, carry=False)
        # A floor that this node was told of after the page was read is not in the page.
        self._node.outbox.restore_floors()
        return True

    def _jump(self, page: Page, cursor: Cursor, *, carry: bool) -> None:
        self._node.doubt_everything(carry=carry)
        self.cursor = cursor
        self.floors = Floors(page.head.epoch, page.head.position, page.floors)
        self._owed.clear()
        self._early.clear()
        for observer in self._node.observers:
            observer.rejoined()
