"""One statement, for one `Invalidator`: `before`, and then `after` or `failed`."""

import time

from tiered._store.events import Target
from tiered.contrib._sql.core import Load
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.reads import StatementReads
from tiered.contrib._sql.schema.locks import Inquiry
from tiered.contrib._sql.sources import DataSource
from tiered.contrib._sql.text.steps import Effect
from tiered.contrib._sql.tracker import UNTRACKED, Tracker
from tiered.contrib._sql.writes import StatementWrites


class Execution:
    def __init__(
        self,
        db: RawConnection,
        tracker: Tracker,
        plan: Plan,
        call: Call,
        loads: list[Load],
        alone: bool,
    ) -> None:
        self._db, self._call, self._alone = db, call, alone
        self.tracker, self.plan, self.loads = tracker, plan, loads
        effect, writing = plan.step.effect, plan.writing
        self.may_write = effect in (Effect.WRITE, Effect.DEFINE) or bool(
            writing.opaque or writing.tables
        )
        self._tracks = self.may_write and bool(tracker.tracked) and tracker not in UNTRACKED.get()
        # MySQL's catalog does not show a temporary table, so it would pass for unknown code.
        self._tracks &= not (db.temporary and plan.is_about(db.temporary))
        self.reads = None
        if loads and effect in (Effect.READ, Effect.WRITE):
            self.reads = StatementReads(db, tracker, plan, call, loads, alone=alone)
        elif loads and (effect is Effect.DEFINE or plan.step.verb == "LOCK"):
            loads[0].veto()
        # A cursor on the server runs its query as its rows are fetched.
        can_ask = db.vendor == "postgresql" and alone and not getattr(call.cursor, "name", None)
        opaque = writing.opaque or (self.reads and self.reads.reading.opaque)
        self.would_ask = can_ask and bool(opaque) and plan.step.verb != "DECLARE"
        self._writes: StatementWrites | None = None
        self._inquiry: Inquiry | None = None
        # It is only assumed to have written.
        self.is_unsure = False

    def needs_a_transaction(self, *, outbox: bool) -> bool:
        """Only in one can tiered ask for its locks, keep its rows locked or add an outbox row."""
        if self.would_ask or not self._tracks:
            return self.would_ask
        tracked, plan = self.tracker.tracked, self.plan
        names = [*(write.table for write in plan.writes), *plan.writing.tables]
        tables = [tracked[name] for name in names if name in tracked]
        if outbox:
            return bool(tables or plan.writing.opaque)
        return any(each.rule.names for table in tables for each in table.rules)

    def before(self, *, in_transaction: bool, has_written: bool) -> None:
        db, tracker, plan = self._db, self.tracker, self.plan
        if self._tracks:
            self._writes = StatementWrites(
                db, tracker, plan, self._call, alone=self._alone, can_lock=in_transaction
            )
        if self.would_ask and in_transaction:
            own = [w.sql for w in plan.writes if w.is_main and w.table in tracker.tracked]
            reads = bool(self.reads and self.reads.reading.opaque)
            self._inquiry = Inquiry(db, reads=reads, has_written=has_written, own="".join(own))

    def after(self, source: DataSource) -> list[Target] | None:
        """What it has made stale, or None if it has written nothing."""
        writes, step = self._writes, self.plan.step
        touched = (
            self._inquiry.touched(writes.count() if writes else None) if self._inquiry else None
        )
        targets = writes.targets(touched) if writes else []
        if self.reads:
            self.reads.note(source, touched)
        self.is_unsure = bool(self.plan.writing.opaque) and not touched
        only_read = step.effect is Effect.READ and touched and touched.written == set()
        return targets if self.may_write and not (only_read and not targets) else None

    def failed(self) -> None:
        for write in self.plan.writes:
            if write.table in self.tracker.tracked:
                self.tracker.conflicts[write.table] = time.monotonic()
        # The loader may catch the error, or stop a stream early, and make a value of that.
        if self.reads and self.reads.reads_tables:
            self.loads[0].veto()

    def of_failure(self) -> list[Target]:
        """After an error that may have left some rows written."""
        return self._writes.of_failure() if self._writes else []
