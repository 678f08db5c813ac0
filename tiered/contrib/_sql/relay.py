"""The transactional outbox: invalidations that are committed with the rows, and outlive a process.

The writer sends them itself, right after its commit, and its relay then stamps the row with the
epoch in which Redis acknowledged it. Every node's relay sends what has no stamp of the current
epoch: its writer died, or Redis has forgotten things since. A row is deleted once its stamp has
stood for as long as a demoted primary can go on acknowledging writes. Sending twice does no harm.
"""

import contextlib
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from tiered._base.batches import batches
from tiered._base.call import Call
from tiered._base.runtime import BLOCKING, drive
from tiered._engine.coherence import backlog
from tiered._engine.coherence.outbox import Ticket
from tiered._engine.flows import write
from tiered._engine.hooks import Observer
from tiered._engine.node import Node
from tiered._shared import events
from tiered._shared.events import EVERY_TAG, Kind, Target

TABLE = "tiered_outbox"
VERSION = 1
TARGETS_A_LETTER = 1000
LETTERS_A_BATCH = 100
# For so many intervals, a row is left to its writer.
_GRACE = 2


class Letter(NamedTuple):
    """A row of the table. Times are seconds since 1970."""

    id: str
    version: int
    prefix: str
    payload: bytes
    # By the writer's clock, which decides only how soon others step in.
    created: float
    epoch: str = ""
    # By the clock of the Redis server of that epoch.
    sent: float = 0.0


class Mailbox(Protocol):
    """The table's rows of one prefix and version, in one transaction. Reads skip locked rows."""

    def unsent(self, epoch: str, young: tuple[float, float]) -> list[tuple[str, bytes]]:
        """Lock a batch without that stamp, but for the unstamped ones created in that span."""

    def stamp(self, ids: Sequence[str], epoch: str, sent: float) -> None: ...

    def delete(self, epoch: str, sent_before: float) -> int:
        """Delete a batch with that stamp. Returns its size."""


class PostOffice(Protocol):
    """A relay's own way into one database. It is used on one thread."""

    def open(self) -> AbstractContextManager[Mailbox]: ...

    def is_shut(self) -> bool:
        """Whether the relay's thread must keep away for now."""

    def rest(self) -> None:
        """A round is over, or has failed."""

    def close(self) -> None: ...


Database = Callable[[], PostOffice]


class Relay(Observer):
    """Runs on a thread of its own for as long as the node's own threads do."""

    def __init__(self, node: Node, database: Database, interval: float) -> None:
        self._node = node
        self._database = database
        self._interval = interval
        self._failing = False
        self.after_fork()
        node.observe(self)

    def after_fork(self) -> None:
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        # One that drops out of here is merely sent again.
        self._acknowledged: deque[tuple[str, str]] = deque(maxlen=backlog.MAX_TARGETS)

    def address(self, targets: Sequence[Target]) -> list[Letter]:
        letters = []
        for some in batches(targets, TARGETS_A_LETTER):
            payload = events.pack_changes(backlog.changes_of((target, b"") for target in some))
            prefix = self._node.settings.prefix
            letters.append(Letter(uuid.uuid4().hex, VERSION, prefix, payload, time.time()))
        return letters

    def acknowledged(self, letters: Iterable[Letter], ticket: Ticket, epoch: bytes) -> None:
        if self._holds(ticket, epoch):
            self._acknowledged.extend((epoch.hex(), letter.id) for letter in letters)

    async def tend(self, call: Call) -> None:
        if self._thread is None and not self._stopping.is_set():
            thread = threading.Thread(target=self._run, name="tiered-relay", daemon=True)
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                thread.start()
                self._thread = thread

    async def close(self, call: Call) -> None:
        self._stopping.set()

    def stop(self, timeout: float) -> None:
        self._node.unobserve(self)
        self._stopping.set()
        if self._thread:
            self._thread.join(timeout)

    def run_once(self) -> int:
        """Send what waits, however young. Returns the number of rows."""
        with contextlib.closing(self._database()) as office:
            return self._round(office, grace=0)

    def _run(self) -> None:
        with contextlib.closing(self._database()) as office:
            while not self._stopping.wait(self._interval):
                with self._surviving():
                    try:
                        if not office.is_shut():
                            self._round(office, _GRACE * self._interval)
                    finally:
                        office.rest()
            with self._surviving():
                if not office.is_shut():
                    self._stamp_own(office)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (self._failing or self._node.closed):
                # Only the type: the text of a database's error may hold a password.
                message = (
                    f"the outbox relay failed with {type(error).__name__}, and keeps trying: "
                    f"is the database up, and has it the table {TABLE}?"
                )
                self._node.alerts.emit("relay_failed", logging.ERROR, message)
            self._failing = True
        else:
            self._failing = False

    def _round(self, office: PostOffice, grace: float) -> int:
        node = self._node
        self._stamp_own(office)
        relayed, more = 0, True
        # Each batch needs an epoch that Redis has just confirmed.
        while more and drive(node.keeper.catch_up(node.call(BLOCKING))):
            epoch, now = node.follower.floors.epoch, time.time()
            with office.open() as mailbox:
                letters = mailbox.unsent(epoch.hex(), (now - grace, now + grace))
                if not epoch or (letters and not self._send(letters, epoch)):
                    break
                if letters:
                    mailbox.stamp([id for id, _ in letters], epoch.hex(), node.log_time())
                deleted = mailbox.delete(epoch.hex(), node.log_time() - backlog.RECENT_SECONDS)
            relayed += len(letters)
            more = LETTERS_A_BATCH in (len(letters), deleted) and not self._stopping.is_set()
            self._stamp_own(office)
        return relayed

    def _stamp_own(self, office: PostOffice) -> None:
        waiting = self._acknowledged
        by_epoch: dict[str, list[str]] = {}
        with contextlib.suppress(IndexError):  # `run_once` may be taking them too.
            for _ in range(len(waiting)):
                epoch, id = waiting.popleft()
                by_epoch.setdefault(epoch, []).append(id)
        for epoch, ids in by_epoch.items():
            for some in batches(ids, LETTERS_A_BATCH):
                with office.open() as mailbox:
                    mailbox.stamp(some, epoch, self._node.log_time())

    def _send(self, letters: list[tuple[str, bytes]], epoch: bytes) -> bool:
        node = self._node
        targets = [target for _, payload in letters for target in self._targets(payload)]
        ticket = write.queue(node, list(dict.fromkeys(targets)))
        delivered = drive(write.deliver(node, node.call(BLOCKING), ticket))
        return delivered and self._holds(ticket, epoch)

    def _targets(self, payload: bytes) -> list[Target]:
        changes = events.unpack_changes(payload)
        if changes is not None:
            return [(each.kind, each.namespace, name) for each in changes for name in each.names]
        message = f"a row of {TABLE} cannot be read, so this node's namespaces are cleared"
        self._node.alerts.emit("relay_failed", logging.ERROR, message)
        return [EVERY_TAG, *((Kind.CLEAR, name, "") for name in self._node.spaces)]

    def _holds(self, ticket: Ticket, epoch: bytes) -> bool:
        """Whether it was the server of that epoch that acknowledged the ticket."""
        node = self._node
        with node.lock:
            return node.follower.floors.epoch == epoch and not node.outbox.owes(ticket)
