"""All that one statement writes: by its text and the catalog, by asking, or at worst."""

from collections.abc import Mapping, Sequence

from tiered._store.events import Target
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.schema.locks import Touched
from tiered.contrib._sql.schema.reach import CASCADE
from tiered.contrib._sql.tags import ANY_CODE, SCHEMA, table_tag
from tiered.contrib._sql.targets import as_targets, of_any_rows
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.statement import Verb, Write
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib._sql.writes.cascades import Select, follow_cascades
from tiered.contrib._sql.writes.row_reader import Found, RowReader
from tiered.contrib._sql.writes.rule_rows import RuleRows
from tiered.contrib._sql.writes.table import TableWrite, name_in_sql, pinned, rule_rows, select

_SCRIPT = "it is one of several statements in a script"


class StatementWrites:
    """Made just before the statement runs. Of a script's statements only the tables are taken."""

    def __init__(
        self,
        db: RawConnection,
        tracker: Tracker,
        plan: Plan,
        call: Call,
        *,
        alone: bool,
        can_lock: bool,
    ) -> None:
        self._db, self._tracker, self._plan, self._call = db, tracker, plan, call
        self._alone = alone
        tracked = tracker.tracked
        # The tables in which any row may change, with the cause.
        self._wide = {name: why for name, why in plan.writing.tables.items() if name in tracked}
        self._exact: list[tuple[Write, TableWrite]] = []
        self._cascaded: tuple[int, dict[str, list[RuleRows]]] | None = None
        self._scanned: dict[str, RuleRows] = {}
        # MySQL's procedures may leave results on the connection, which a query would discard.
        self._may_query = alone and not plan.step.looks_back and plan.step.verb != "CALL"
        can_lock &= self._may_query
        for write in plan.writes:
            if write.table in tracked and alone:
                each = TableWrite(db, tracker, plan, write, call, can_lock=can_lock)
                self._exact.append((write, each))
            elif write.table in tracked:
                self._wide[write.table] = _SCRIPT
        if plan.definition:
            names = tracked if plan.definition.names is None else plan.definition.names
            cause = f"{plan.step.verb} may change any of its rows"
            self._wide |= {name: cause for name in names if name in tracked}
        if self._wide and alone and not plan.step.looks_back:
            self._look_ahead(can_lock)

    def targets(self, touched: Touched | None) -> list[Target]:
        """After it has run. `touched` is what the database has said, if it was asked."""
        count = self.count()
        wide, targets = self._wide | self._by_code(touched), self._of_definitions(touched)
        for write, each in self._exact:
            targets += each.targets(count if write.is_main else None)
        if count == 0 and not (self._plan.writing.triggered or self._plan.step.calls):
            return targets if len(self._plan.writes) == 1 else targets + self._widened(wide)
        if self._cascaded and count is not None and count <= self._cascaded[0]:
            for name, rows in self._cascaded[1].items():
                if wide[name] == CASCADE:
                    del wide[name]
                    targets += self._of_cascade(name, rows)
        return targets + self._widened(wide)

    def count(self) -> int | None:
        """Of the rows that the statement itself has changed."""
        if not (self._alone and any(write.is_main for write in self._plan.writes)):
            return None
        if self._db.vendor == "sqlite":  # It goes on writing until its RETURNING is fetched.
            self._call.rows()
        count = self._call.cursor.rowcount
        # After an `executemany`, some drivers count only its last run.
        return count if count >= self._call.is_many and self._call.is_plain else None

    def of_failure(self) -> list[Target]:
        """After an error that may have left some rows written. Asks the database nothing."""
        own = {write.table: "" for write, _ in self._exact}
        tracked, names = self._tracker.tracked, own | self._wide | self._by_code(None)
        return [target for name in names for target in of_any_rows(tracked[name], "")]

    def _look_ahead(self, can_lock: bool) -> None:
        db, tracker, plan = self._db, self._tracker, self._plan
        ruled = [
            name for name in self._wide if any(r.rule.names for r in tracker.tracked[name].rules)
        ]
        write = plan.writes[0] if len(plan.writes) == 1 else None
        if ruled and can_lock and write and write.verb is Verb.DELETE:
            self._cascaded = follow_cascades(db, tracker, plan, write, self._parents(write))
        for name in ruled if plan.step.verb != "CREATE" else ():
            if name not in (self._cascaded[1] if self._cascaded else ()) and self._is_in_reach(
                name
            ):
                self._scanned[name] = self._scan(name, self._wide[name], changes=None)

    def _is_in_reach(self, name: str) -> bool:
        """Under another schema's name, a statement writes other tables than a look-up reads."""
        by_tags = any(
            r.rule.names and not r.rule.namespace for r in self._tracker.tracked[name].rules
        )
        return by_tags and not any("." in each.sql for each in self._plan.writes)

    def _parents(self, write: Write) -> Select:
        db, plan = self._db, self._plan
        reader = RowReader(db, write.table, plan.facts(db, write.table), write.sql, write.alias)
        arguments = Arguments(plan.slots, self._call.runs or [()])
        reader.take_sqlites_lock()

        def parents(names: Sequence[str], lock: str) -> Found | None:
            if (wanted := pinned(arguments, write.pins, names)) and len(arguments.runs) > 1:
                return reader.find(names, wanted, lock)
            return (
                None if write.reads_others else select(reader, plan, write, arguments, names, lock)
            )

        return parents

    def _scan(self, name: str, cause: str, changes: tuple[()] | None) -> RuleRows:
        sql = name_in_sql(self._db, self._tracker.tracked[name])
        ruled = rule_rows(self._db, self._tracker, self._plan, Write(name, Verb.ANY, sql))
        ruled.widening(cause, changes)
        return ruled

    def _of_cascade(self, name: str, rows: list[RuleRows]) -> list[Target]:
        table = self._tracker.tracked[name]
        targets = [target for each in rows for target in each.targets(each.locked, None)]
        targets += [t for r in table.rules if rows and not r.rule.names for t in r.rule.widened("")]
        return targets + as_targets(t for t in table.tags.wide if rows and t != table.tags.unruled)

    def _widened(self, causes: Mapping[str, str]) -> list[Target]:
        tracked, targets = self._tracker.tracked, []
        for name, cause in causes.items():
            targets += of_any_rows(tracked[name], cause)
            after = self._may_query and not self._plan.definition
            if after and name not in self._scanned and self._is_in_reach(name):
                self._scanned[name] = self._scan(name, cause, changes=())
            if ruled := self._scanned.get(name):
                targets += ruled.targets(None, None, may_query=after)
        return targets

    def _by_code(self, touched: Touched | None) -> dict[str, str]:
        """The tracked tables that code which is not understood has written, or may have."""
        plan, tracked, db = self._plan, self._tracker.tracked, self._db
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
        self._tracker.warn_once("wide_invalidation", code, message)
        # MySQL lets no trigger or function change the table that its statement is writing.
        spared = {
            w.table for w in plan.writes if db.vendor == "mysql" and plan.facts(db, w.table).exists
        }
        return {name: cause for name in tracked if name not in spared}

    def _of_definitions(self, touched: Touched | None) -> list[Target]:
        """For the loads that read through a view or a routine."""
        plan = self._plan
        tags: list[str] = []
        if definition := plan.definition:
            tags += map(table_tag, definition.names or () if definition.of_code else ())
            tags += [ANY_CODE] * (definition.of_code and plan.step.verb != "REFRESH")
            tags += [SCHEMA] * (
                plan.step.verb not in ("TRUNCATE", "REFRESH") and not definition.temporary
            )
        elif touched and touched.written:
            facts = plan.about(self._db, touched.written).items()
            tags += [table_tag(name) for name, each in facts if "materialized" in each.traits]
        elif plan.writing.opaque and not (touched and touched.written is not None):
            tags.append(ANY_CODE)
        return as_targets(tags)
