"""The transactional outbox: invalidations that are committed with the rows, and outlive a process.

The writer sends them itself, right after its commit, and its relay then stamps the row with the
epoch in which Redis acknowledged it. Every node's relay sends what has no stamp of the current
epoch: its writer died, or Redis has forgotten things since. A row is deleted once its stamp has
stood for as long as a demoted primary can go on acknowledging writes. Sending twice does no harm.

A trigger's row has no writer that would send it, and names rows: the relay applies the rules.

While a node cannot reach Redis, its relay reads all new rows and applies them to that node.
"""

import contextlib
import logging
import math
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.util import Finalize

from tiered._base import forks, threads
from tiered._base.batches import batches
from tiered._base.runtime import BLOCKING, drive
from tiered._integration import (
    EVERY_TAG,
    Kind,
    Node,
    Observer,
    Target,
    pack_targets,
    unpack_targets,
)
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.outbox import ROWS_A_BATCH, TABLE, VERSION, Outbox, Row
from tiered.contrib._sql.raw_connection import SideConnection
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.triggers import mysql, notes

TARGETS_A_ROW = 1000
# For so many intervals, a row is left to its writer.
_GRACE = 2
_LAST_ROUND = 5.0
# The stamp of a trigger's row on SQLite while a relay sends it.
_CLAIMED = "-"
_MOST_UNSTAMPED = 100_000
# In seconds: how far a writer's clock may be behind, with the time that its commit takes.
_SKEW = 10.0
# In seconds. A round that takes longer may be waiting for a lock of the thread that forks.
_FORK_WAIT = 2.0
_RELAYS: weakref.WeakSet["Relay"] = weakref.WeakSet()
# By the thread that is forking: the rounds that it holds back.
_HELD_BACK: dict[int, list["threading.Lock"]] = {}


class Relay(Observer):
    """Runs on a thread of its own for as long as the node's own threads do."""

    def __init__(
        self,
        node: Node,
        database: Callable[[], Database],
        schema: str | None,
        tracked: Callable[[], Mapping[str, Table]],
        interval: float,
    ) -> None:
        self._node = node
        self._database = database
        # The outbox's.
        self.schema = schema
        self._tracked = tracked
        self._sees_truncations = True
        self._interval = interval
        self._failing = False
        # When the node last heard from Redis, and last read the outbox in its place.
        self._in_touch_at = self._read_at = time.time()
        self._applied: set[str] = set()
        self.after_fork()
        self._leave = node.observe(self)
        _RELAYS.add(self)

    def after_fork(self) -> None:
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._in_a_round = threading.Lock()
        self._overdue_at = math.inf
        self._at_exit: Finalize[None] | None = None
        # One that drops out of here is merely sent again.
        self._acknowledged: deque[tuple[str, str]] = deque(maxlen=_MOST_UNSTAMPED)
        self._own: deque[str] = deque(maxlen=_MOST_UNSTAMPED)

    def rows_for(self, targets: Sequence[Target]) -> list[Row]:
        prefix, now = self._node.prefix, time.time()
        payloads = map(pack_targets, batches(targets, TARGETS_A_ROW))
        rows = [Row(uuid.uuid4().hex, VERSION, prefix, payload, now) for payload in payloads]
        self._own.extend(row.id for row in rows)
        return rows

    def acknowledged(self, rows: Iterable[Row], epoch: str) -> None:
        self._acknowledged.extend((epoch, row.id) for row in rows)
        # Unlike `atexit`, this also runs in the workers of `multiprocessing`.
        self._at_exit = self._at_exit or Finalize(None, self.stop, exitpriority=0)

    async def tend(self, budget: object) -> None:
        if self._node.is_in_touch:
            self._in_touch_at = time.time()
        if self._thread is None and not self._stopping.is_set():
            self._thread = threads.start("relay", self._run)

    async def close(self, budget: object) -> None:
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
            self._stamp_at_the_end()
        _RELAYS.discard(self)

    @contextlib.contextmanager
    def visit(self) -> Iterator[Outbox]:
        """A connection to its database, for any thread."""
        with contextlib.closing(self._database().connect()) as db:
            yield self._outbox(db)

    def run_once(self) -> int:
        """Send what waits, however young. Returns the number of rows."""
        with self.visit() as outbox:
            return self._round(outbox, grace=0)

    def _outbox(self, db: SideConnection) -> Outbox:
        prefix = self._node.prefix
        addresses = [notes.address_of(prefix, name) for name in self._tracked()]
        return Outbox(db, db.qualified(self.schema, TABLE), prefix, addresses)

    def _run(self) -> None:
        db = None
        while not self._stopping.wait(self._interval):
            with self._in_a_round:
                self._overdue_at = time.monotonic() + _FORK_WAIT
                with self._surviving():
                    if is_open := self._database().is_open_to_threads():
                        db = db or self._database().connect()
                        self._round(self._outbox(db), _GRACE * self._interval)
                if db and (self._failing or not is_open):
                    _close(db)
                    db = None
                self._overdue_at = math.inf
        _close(db)
        self._stamp_at_the_end()

    def _stamp_at_the_end(self) -> None:
        if self._acknowledged and self._database().is_open_to_threads():
            with self._surviving(), self.visit() as outbox:
                self._stamp_own(outbox)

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

    def _round(self, outbox: Outbox, grace: float) -> int:
        node = self._node
        self._stamp_own(outbox)
        self.look_for_truncations(outbox)
        relayed, more = 0, True
        # Each batch needs an epoch that Redis has just confirmed.
        while more and (epoch := node.confirmed_epoch()):
            now = time.time()
            with outbox.db.transaction():
                rows = outbox.unsent(epoch, (now - grace, now + grace))
                if rows and not self._send(outbox, rows, epoch):
                    break
                outbox.stamp([id for id, _, _ in rows], epoch, node.redis_time())
                deleted = outbox.delete(epoch, node.settled_before())
            relayed += len(rows)
            more = ROWS_A_BATCH in (len(rows), deleted) and not self._stopping.is_set()
            self._stamp_own(outbox)
        if more:
            self._apply_here(outbox)
        return relayed

    def _apply_here(self, outbox: Outbox) -> None:
        """Redis does not answer. Other nodes may still reach it, so stamped rows count too."""
        now, lost_at = time.time(), self._in_touch_at
        rows = outbox.recent(max(self._read_at, lost_at) - _SKEW - _GRACE * self._interval)
        # The node has heard of an older row, unless its writer could not send it and so stamp it.
        due = {
            id
            for id, created, epoch, _ in rows
            if created > lost_at or (not epoch and created < now - _GRACE * self._interval)
        }
        # On SQLite, a trigger's row for any rows also stands for the writes that come after it.
        new = due.difference(self._applied, self._own.copy()) | {r[0] for r in rows if r[3] == -1}
        for ids in batches(list(new), ROWS_A_BATCH):
            self._node.hand_over(self._node.queue(self._targets_in(outbox.read(ids))))
        self._applied, self._read_at = due, now

    def _stamp_own(self, outbox: Outbox) -> None:
        waiting = self._acknowledged
        by_epoch: dict[str, list[str]] = {}
        with contextlib.suppress(IndexError):  # `run_once` may be taking them too.
            for _ in range(len(waiting)):
                epoch, id = waiting.popleft()
                by_epoch.setdefault(epoch, []).append(id)
        for epoch, ids in by_epoch.items():
            for some in batches(ids, ROWS_A_BATCH):
                with outbox.db.transaction():
                    outbox.stamp(some, epoch, self._node.redis_time())

    def look_for_truncations(self, outbox: Outbox) -> None:
        if outbox.db.vendor == "mysql" and outbox.addresses and self._sees_truncations:
            try:
                with outbox.db.transaction():
                    mysql.note_truncations(outbox.db, outbox.table, outbox.addresses)
            except Exception as error:
                if "PROCESS" not in str(error):
                    raise
                self._sees_truncations = False
                message = "a TRUNCATE by another program goes unseen without the PROCESS privilege"
                self._node.emit("relay_failed", logging.WARNING, message)

    def _send(self, outbox: Outbox, rows: list[tuple[str, str, bytes]], epoch: str) -> bool:
        if outbox.db.vendor == "sqlite" and any(row[1] != outbox.prefix for row in rows):
            outbox.stamp([id for id, _, _ in rows], _CLAIMED, 0)
        node, targets = self._node, self._targets_in(rows)
        return not targets or drive(node.deliver(BLOCKING, node.queue(targets))) == epoch

    def _targets_in(self, rows: list[tuple[str, str, bytes]]) -> list[Target]:
        prefix = self._node.prefix
        targets: list[Target] = []
        by_table: dict[str, list[bytes]] = {}
        for _, address, payload in rows:
            if address == prefix:
                targets += self._targets(payload)
            else:
                by_table.setdefault(address[len(prefix) + 1 :], []).append(payload)
        for name, payloads in by_table.items():
            targets += notes.targets_of(self._tracked()[name], payloads)
        return list(dict.fromkeys(targets))

    def _targets(self, payload: bytes) -> list[Target]:
        if (targets := unpack_targets(payload)) is not None:
            return targets
        message = f"a row of {TABLE} cannot be read, so this node's namespaces are cleared"
        self._node.emit("relay_failed", logging.ERROR, message)
        return [EVERY_TAG, *((Kind.CLEAR, name, "") for name in self._node.namespaces())]


def _close(db: SideConnection | None) -> None:
    if db:
        with contextlib.suppress(Exception):  # It may be dead already.
            db.close()


def _before_fork() -> None:
    """Wait for the rounds under way. In the child, no thread would release the driver's locks."""
    forks.check()
    held = _HELD_BACK[threading.get_ident()] = []
    for relay in list(_RELAYS):
        patience = min(_FORK_WAIT, max(0, relay._overdue_at - time.monotonic()))
        if relay._in_a_round.acquire(timeout=patience):
            held.append(relay._in_a_round)


def _after_fork() -> None:
    for lock in _HELD_BACK.pop(threading.get_ident(), ()):
        lock.release()


forks.register(_before_fork, _after_fork, lambda _: _HELD_BACK.clear())
