"""One statement, for one `Invalidator`: `before`, and then `after` or `failed`.

What it writes is known from its text, asked of the database, or else assumed.
"""

import time

from tiered._integration import Load, Target
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.reads import StatementReads
from tiered.contrib._sql.rows.lookups import Lookups
from tiered.contrib._sql.schema.locks import Inquiry, Touched
from tiered.contrib._sql.tags import ANY_CODE, as_targets, table_tag
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.statement import Verb, Write
from tiered.contrib._sql.text.steps import Effect, Step
from tiered.contrib._sql.tracker import UNTRACKED


class Execution:
    reads: StatementReads | None = None
    _lookups: Lookups | None = None
    _inquiry: Inquiry | None = None
    # What the database has said of a statement that was not understood.
    touched: Touched | None = None

    def __init__(
        self, db: RawConnection, step: Step, plan: Plan, call: Call, loads: list[Load]
    ) -> None:
        self._db, self.plan, self._call, self._loads = db, plan, call, loads
        self.step, opaque = step, bool(plan.writing.opaque)
        self._tracks = plan.may_write and plan.tracker not in UNTRACKED.get()
        # MySQL's catalog does not show a temporary table, so it would pass for unknown code.
        if not plan.tracker.tracked or (db.temporary and plan.is_about(db.temporary)):
            self._tracks = False
        if loads and step.effect in (Effect.READ, Effect.WRITE):
            self.reads = StatementReads(db, plan, call, loads)
            opaque |= bool(self.reads.reading.opaque)
        elif loads:  # It changes the schema or takes a lock.
            loads[0].veto()
        self._would_ask = opaque and db.vendor == "postgresql" and step.is_alone
        # A cursor on the server runs its query as its rows are fetched.
        if self._would_ask and (step.verb == "DECLARE" or getattr(call.cursor, "name", None)):
            self._would_ask = False

    def needs_a_transaction(self, database: object) -> bool:
        """Whether tiered will ask for the statement's locks, lock its rows or add an outbox row."""
        plan = self.plan
        if self._tracks and database in plan.tracker.relays:
            return bool(plan.table_writes or plan.wide or plan.writing.opaque or self._would_ask)
        return self._would_ask or (self._tracks and plan.needs_rows)

    def before(self, *, has_written: bool) -> None:
        db, plan = self._db, self.plan
        if self._tracks:
            self._arguments = Arguments(plan.slots if plan.writes else (), self._call.runs)
            if plan.needs_rows or plan.wide or plan.writing.opaque:
                self._lookups = Lookups(db, plan, self._arguments)
        if self._would_ask and not db.is_autocommit:
            own = "".join(each.write.sql for each in plan.table_writes if each.write.is_main)
            reads = bool(self.reads and self.reads.reading.opaque)
            self._inquiry = Inquiry(db, reads=reads, has_written=has_written, own=own)

    def after(self) -> list[Target] | None:
        """What the statement has made stale, or None if it has written nothing."""
        plan, count = self.plan, None
        if self._tracks and plan.has_a_count:
            may_fetch = plan.needs_rows or self._db.is_autocommit
            count = self._call.count(self._db.vendor, may_fetch=may_fetch)
        if self._inquiry:
            self.touched = self._inquiry.touched(count)
        targets = self._targets(count) if self._tracks else []
        if self.touched and self.touched.written == set() and plan.step.effect is Effect.READ:
            return targets or None
        return targets if plan.may_write else None

    def failed(self) -> None:
        for each in self.plan.table_writes:
            self.plan.tracker.conflicts[each.write.table] = time.monotonic()
        # The loader may catch the error, or stop a stream early, and make a value of that.
        if self.reads and self.reads.reads_tables:
            self._loads[0].veto()

    def of_failure(self) -> list[Target]:
        """What to invalidate after an error that may have left some rows written."""
        plan, self.touched = self.plan, None
        names = [*(each.write.table for each in plan.table_writes), *plan.wide]
        names = [*names, *self._by_code()] if self._tracks else []
        return [target for name in names for target in plan.tracker.tracked[name].of_any_rows()]

    def _targets(self, count: int | None) -> list[Target]:
        plan, lookups, arguments = self.plan, self._lookups, self._arguments
        targets = plan.schema_targets.copy()
        for each in plan.table_writes:
            own_count = count if each.write.is_main else None
            if own_count != 0 or each.triggered:
                keys = each.keys(self._call, arguments, own_count)
                if rows := lookups and lookups.own[each]:
                    targets += rows.targets(own_count, keys)
                    keys = rows.keys if keys is None else keys
                targets += each.targets(keys, arguments)
        if lookups:
            wide, targets = plan.wide | self._by_code(), targets + self._of_code()
            if count != 0 or plan.writing.triggered or plan.step.calls or len(plan.writes) > 1:
                for name, cause in wide.items():
                    targets += lookups.of_table(name, cause, count)
        return targets

    def _by_code(self) -> dict[str, str]:
        """The tracked tables that code which is not understood has written, or may have."""
        plan, tracked, db, touched = self.plan, self.plan.tracker.tracked, self._db, self.touched
        if not (code := plan.writing.opaque):
            return {}
        if touched and touched.written is not None and not plan.writing.deferred:
            known = plan.about(db, touched.written)
            if not any("deferred" in each.traits for each in known.values()):
                writes = [Write(name, Verb.UPDATE, assigned={}) for name in known]
                names = {*known, *plan.reach(db).writing(writes, ()).tables}
                return dict.fromkeys(names & tracked.keys(), f"the code of {code} writes to it")
        cause = f"what {code} writes is not known: describe(...) tells"
        message = f"a statement invalidates all that read any tracked table, since {cause}"
        plan.tracker.node.warn_once("wide_invalidation", code, message)
        # MySQL lets no trigger or function change the table that its statement is writing.
        own = [each.table for each in plan.writes if db.vendor == "mysql"]
        spared = {name for name in own if plan.facts(db, name).exists}
        return {name: cause for name in tracked if name not in spared}

    def _of_code(self) -> list[Target]:
        """Code that is not understood may refresh a materialized view, or redefine anything."""
        plan, written = self.plan, self.touched.written if self.touched else None
        if plan.definition or not plan.writing.opaque:
            return []
        if written is None:
            return as_targets([ANY_CODE])
        facts = plan.about(self._db, written).items()
        return as_targets(table_tag(name) for name, each in facts if "materialized" in each.traits)
