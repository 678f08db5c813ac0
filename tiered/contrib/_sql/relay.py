"""The transactional outbox: invalidations that are committed with the rows, and outlive a process.

The writer sends them itself, right after its commit, and its relay then stamps the row with the
epoch in which Redis acknowledged it. Every node's relay sends what has no stamp of the current
epoch: its writer died, or Redis has forgotten things since. A row is deleted once its stamp has
stood for as long as a demoted primary can go on acknowledging writes. Sending twice does no harm.

A trigger's row has no writer that would send it, and names rows: the relay applies the rules.
"""

import contextlib
import logging
import threading
import time
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.util import Finalize
from typing import NamedTuple

from tiered._base import threads
from tiered._base.batches import batches
from tiered._store.events import EVERY_TAG, Kind, Target
from tiered.contrib._sql import core
from tiered.contrib._sql.core import Node, Worker
from tiered.contrib._sql.link import Link
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.tables import Tables
from tiered.contrib._sql.triggers import mysql, notes

TABLE = "tiered_outbox"
VERSION = 1
TARGETS_A_LETTER = 1000
LETTERS_A_BATCH = 100
# For so many intervals, a row is left to its writer.
_GRACE = 2
_LAST_ROUND = 5.0
_CLAIMED = "-"
_MOST_UNSTAMPED = 100_000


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


class PostOffice(Link):
    """A relay's own way into one database, on one thread. Its reads skip locked rows."""

    # The table's name in SQL.
    outbox: str
    # Its rows: those of version 1 with this prefix, and the triggers' with these addresses.
    prefix: str
    addresses: Sequence[str] = ()

    @abstractmethod
    def open(self) -> AbstractContextManager[None]:
        """A transaction, which queries need."""

    @abstractmethod
    def is_shut(self) -> bool:
        """Whether the relay's thread must keep away for now."""

    @abstractmethod
    def rest(self) -> None:
        """A round is over, or has failed."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def unsent(self, epoch: str, young: tuple[float, float]) -> list[tuple[str, str, bytes]]:
        """Lock a batch without that stamp, but for the unstamped ones created in that span.

        Gives the id, the prefix and the payload of each.
        """

    @abstractmethod
    def stamp(self, ids: Sequence[str], epoch: str, sent: float) -> None: ...

    @abstractmethod
    def delete(self, epoch: str, sent_before: float) -> int:
        """Delete a batch with that stamp. Returns its size."""


Database = Callable[[], PostOffice]


class Relay(Worker):
    """Runs on a thread of its own for as long as the node's own threads do."""

    def __init__(self, node: Node, database: Database, tables: Tables, interval: float) -> None:
        self._node = node
        self._database = database
        self._tables = tables
        self._catalog = Catalog()
        self._sees_truncations = True
        self._interval = interval
        self._failing = False
        self.after_fork()
        self._leave = node.add_worker(self)

    def after_fork(self) -> None:
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._at_exit: Finalize[None] | None = None
        # One that drops out of here is merely sent again.
        self._acknowledged: deque[tuple[str, str]] = deque(maxlen=_MOST_UNSTAMPED)

    def address(self, targets: Sequence[Target]) -> list[Letter]:
        letters = []
        for some in batches(targets, TARGETS_A_LETTER):
            id = uuid.uuid4().hex
            letters.append(Letter(id, VERSION, self._node.prefix, core.pack(some), time.time()))
        return letters

    def acknowledged(self, letters: Iterable[Letter], epoch: str) -> None:
        self._acknowledged.extend((epoch, letter.id) for letter in letters)
        # Unlike `atexit`, this also runs in the workers of `multiprocessing`.
        self._at_exit = self._at_exit or Finalize(None, self.stop, exitpriority=0)

    def tend(self) -> None:
        if self._thread is None and not self._stopping.is_set():
            self._thread = threads.start("relay", self._run)

    def closing(self) -> None:
        self._stopping.set()

    def stop(self) -> None:
        """Stamps the rows that this process has sent, or others would send them again."""
        self._leave()
        self._stopping.set()
        if self._at_exit:
            self._at_exit.cancel()
        if self._thread:
            self._thread.join(_LAST_ROUND)
        if self._acknowledged and not (self._thread and self._thread.is_alive()):
            with self._surviving(), contextlib.closing(self._database()) as office:
                if not office.is_shut():
                    self._stamp_own(office)

    @contextlib.contextmanager
    def visit(self) -> Iterator[PostOffice]:
        """A transaction in its database, for any thread."""
        with contextlib.closing(self._database()) as office, office.open():
            yield office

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
                self._node.emit("relay_failed", logging.ERROR, message)
            self._failing = True
        else:
            self._failing = False

    def _round(self, office: PostOffice, grace: float) -> int:
        node = self._node
        self._stamp_own(office)
        office.addresses = self._addresses(office)
        if office.vendor == "mysql":
            with office.open():
                self.look_for_truncations(office)
        relayed, more = 0, True
        # Each batch needs an epoch that Redis has just confirmed.
        while more and (epoch := node.confirmed_epoch()):
            now = time.time()
            with office.open():
                letters = office.unsent(epoch, (now - grace, now + grace))
                if letters and not self._send(office, letters, epoch):
                    break
                if letters:
                    office.stamp([id for id, _, _ in letters], epoch, node.redis_time())
                deleted = office.delete(epoch, node.settled_before())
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
                with office.open():
                    office.stamp(some, epoch, self._node.redis_time())

    def _addresses(self, office: PostOffice) -> list[str]:
        return [notes.address_of(office.prefix, name) for name in self._tables.tracked]

    def look_for_truncations(self, office: PostOffice) -> None:
        if office.vendor == "mysql" and self._tables.tracked and self._sees_truncations:
            try:
                mysql.note_truncations(office, office.outbox, self._addresses(office))
            except Exception as error:
                if "PROCESS" not in str(error):
                    raise
                self._sees_truncations = False
                message = "a TRUNCATE by another program goes unseen without the PROCESS privilege"
                self._node.emit("relay_failed", logging.WARNING, message)

    def _send(self, office: PostOffice, letters: list[tuple[str, str, bytes]], epoch: str) -> bool:
        node = self._node
        targets: list[Target] = []
        by_table: dict[str, list[bytes]] = {}
        for _, address, payload in letters:
            if len(address) > len(office.prefix):
                by_table.setdefault(address[len(office.prefix) + 1 :], []).append(payload)
            else:
                targets += self._targets(payload)
        if by_table and office.vendor == "sqlite":
            office.stamp([id for id, _, _ in letters], _CLAIMED, 0)
        for name, payloads in by_table.items():
            facts = self._catalog.of(office, name)
            targets += notes.targets_of(self._tables.tracked[name], facts, payloads)
        return not targets or node.send(list(dict.fromkeys(targets)), epoch)

    def _targets(self, payload: bytes) -> list[Target]:
        if (targets := core.unpack(payload)) is not None:
            return targets
        message = f"a row of {TABLE} cannot be read, so this node's namespaces are cleared"
        self._node.emit("relay_failed", logging.ERROR, message)
        return [EVERY_TAG, *((Kind.CLEAR, name, "") for name in self._node.namespaces())]
