"""A node's memory of the log, from which it can tell what Redis has lost.

A *break* is a restart or a failover. Replication and snapshots keep a prefix of Redis's writes, so
after a break the entries are right as of the log's head, and only the later events are missing. A
node that followed the log up to the break has heard those. It is a *witness*: it sends them again,
and then *vouches* for the earlier entries, which no node serves until then.

In a large fleet Redis publishes in batches, so nobody may have heard the last events before a
break. Their writers send those again, and a writer that closes has them published first.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import NamedTuple

from xxhash import xxh3_128_digest

from tiered._base.batches import batches
from tiered._base.budget import Budget, NoReply
from tiered._core.clock import Clock
from tiered._core.coherence.backlog import repeated
from tiered._core.remote import Remote
from tiered._store import events, record
from tiered._store.events import Change, Kind, Target
from tiered._store.protocol import Action, Cursor, Page, Swap

# How much of the log a node remembers, and what it reckons an event to take beside its payload.
REMEMBERED_BYTES = 4 << 20
_EVENT_BYTES = 300
# After this long out of contact, Redis may have taken writes that the node never heard of.
LONGEST_ABSENCE = 300.0
# The log's last sign of life is to the second.
_SLACK = 1.0
_CHECKED_AT_ONCE = 1000

Heard = tuple[Cursor, bytes]


class Ending(NamedTuple):
    """An event that has deleted or replaced an entry."""

    target: Target
    change: Change
    cursor: Cursor

    def ends(self, entry: record.Record) -> bool:
        if entry.stored_at and self.change.latest:
            durable = entry.durable and self.change.spares_durable
            return not (durable or self.change.spares(entry.stored_at))
        if not entry.kind and entry.born:  # A fence, under which nothing can be filled.
            return False
        # Release 0.2 makes a value's stamp from the id of its event.
        its_own = entry.stamp[1:] == xxh3_128_digest(self.cursor.event_id)[: record.STAMP_BYTES - 1]
        return entry.position < self.cursor.position and not its_own


class Witness:
    """The recent events that this node could send again. Changed under the node's lock."""

    def __init__(self, remote: Remote, clock: Clock, window: float) -> None:
        self._remote = remote
        self._clock = clock
        self._window = window
        # An unbroken chain of events, each as its place and its payload.
        self._heard: deque[Heard] = deque()
        self._bytes = 0
        self._server = b""
        self._contact = self._tried = -math.inf
        # Whether the node is subscribed now; and whether it has been, and was awake, since its last
        # contact.
        self.listening = self._attentive = False
        # `listening` when the last heartbeat began. A break may end it before the reply is read.
        self._was_listening = False

    def start_over(self, cursor: Cursor) -> None:
        self._heard, self._bytes = deque([(cursor, b"")]), _EVENT_BYTES

    def note(self, cursor: Cursor, payload: bytes) -> None:
        self._heard.append((cursor, payload))
        self._bytes += len(payload) + _EVENT_BYTES
        while self._bytes > REMEMBERED_BYTES and len(self._heard) > 1:
            self._bytes -= len(self._heard.popleft()[1]) + _EVENT_BYTES

    def look_away(self) -> None:
        self._attentive = False

    def trying(self) -> None:
        """Before each heartbeat. A process that was paused may have been cut off meanwhile."""
        now = self._clock.now()
        self._attentive &= now - self._tried < self._window + _SLACK + 4 * self._remote.timeout
        self._tried, self._was_listening = now, self.listening

    def in_contact(self, page: Page) -> None:
        self._server, self._contact, self._attentive = page.server, page.time, self._was_listening

    def polled(self, time: float) -> None:
        self._contact, self._attentive = max(time, self._contact), self._was_listening

    def after(self, cursor: Cursor) -> list[Heard] | None:
        """The events after the cursor. None if the node does not remember that place."""
        later: list[Heard] = []
        for heard in reversed(self._heard):
            if heard[0] == cursor:
                return later[::-1]
            later.append(heard)
        return None

    def since(self, position: int) -> list[Heard]:
        """The events after the position, as far as the node remembers them."""
        return list(takewhile(lambda h: h[0].position > position, reversed(self._heard)))[::-1]

    def beyond(self, page: Page) -> list[Heard]:
        """The events heard after the last epoch's end, even on another branch of the log."""
        prior = page.era.prior
        # Without INFO, a rollback keeps its epoch and goes back an unknown distance.
        forked = b"" if page.server else prior.epoch
        return [
            h for h in self._heard if h[0].position > prior.position > 0 or h[0].epoch == forked
        ]

    def saw_the_break(self, page: Page) -> bool:
        """Whether the node has heard every event that Redis may have lost."""
        return self.is_same(page) or (
            self._attentive
            and page.era.alive - _SLACK - self._window < self._contact > page.time - LONGEST_ABSENCE
        )

    async def mend(
        self,
        budget: Budget,
        endings: Mapping[bytes, Ending],
        on_old: Callable[[Ending], object] = lambda ending: None,
    ) -> set[bytes]:
        """Delete again the entries that have come back. Returns those out of reach."""
        store, unreached = self._remote.store, set()
        for names in batches(list(endings), _CHECKED_AT_ONCE):
            budget.left, swaps = budget.timeout, []
            for name, raw in zip(names, await store.read(budget, names), strict=True):
                if isinstance(raw, NoReply):
                    unreached.add(name)
                elif (entry := record.unpack(raw)) and endings[name].ends(entry):
                    swaps.append(Swap(name, entry.stamp, Action.DELETE))
            try:
                replies = await store.swap(budget, swaps) if swaps else []
            finally:
                for swap in swaps:
                    on_old(endings[swap.name])
            unreached |= {
                s.name for s, r in zip(swaps, replies, strict=True) if isinstance(r, NoReply)
            }
        return unreached

    def is_same(self, page: Page) -> bool:
        return bool(page.server) and page.server == self._server


def endings_of(remote: Remote, heard: list[Heard]) -> dict[bytes, Ending]:
    """By entry, the last of the events that delete or replace it."""
    endings = {}
    for cursor, payload in heard:
        for change in events.unpack_changes(payload) or ():
            if change.kind is Kind.KEY and change.ends_entries:
                prefix = remote.entry_prefix(change.namespace)
                for text in change.names:
                    target = Kind.KEY, change.namespace, text
                    endings[prefix + text.encode()] = Ending(target, change, cursor)
    return endings


def changes_in(heard: list[Heard], latest: float) -> list[Change]:
    """The events' changes, ready to be sent again. None of their calls began after `latest`."""
    return [
        repeated(change, cursor.event_id, latest)
        for cursor, payload in heard
        for change in events.unpack_changes(payload) or ()
        if change.kind is not Kind.NOTICE
    ]
