"""What one statement writes: known from its text, asked of the database, or else assumed."""

from collections.abc import Mapping

from tiered._store.events import Target
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.lookups import Lookups
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.rows.rule_rows import RuleRows
from tiered.contrib._sql.schema.locks import Touched
from tiered.contrib._sql.schema.reach import CASCADE
from tiered.contrib._sql.tags import ANY_CODE, SCHEMA, table_tag
from tiered.contrib._sql.targets import as_targets, of_any_rows
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.statement import Verb, Write
from tiered.contrib._sql.tracker import Tracker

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
        self._arguments = Arguments(plan.slots if plan.writes else (), call.runs or [()])
        self._lookups = lookups = Lookups(db, tracker, plan, self._arguments)
        self._cascaded: tuple[int, dict[str, list[RuleRows]]] | None = None
        self._scanned: dict[str, RuleRows] = {}
        # MySQL's procedures may leave results on the connection, which a query would discard.
        self._may_query = alone and not plan.step.looks_back and plan.step.verb != "CALL"
        can_lock &= self._may_query
        self._own = {
            each: lookups.of_write(each, can_lock=can_lock) if each.table.needs_rows else None
            for each in plan.table_writes * alone
        }
        self._wide |= {each.write.table: _SCRIPT for each in plan.table_writes if not alone}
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
        for each, ruled in self._own.items():
            own_count = count if each.write.is_main else None
            targets += each.targets(self._call, self._arguments, own_count, ruled)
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
        return self._call.count(self._db.vendor, may_fetch=self._plan.needs_rows)

    def of_failure(self) -> list[Target]:
        """After an error that may have left some rows written. Asks the database nothing."""
        own = {each.write.table: "" for each in self._own}
        tracked, names = self._tracker.tracked, own | self._wide | self._by_code(None)
        return [target for name in names for target in of_any_rows(tracked[name], "")]

    def _look_ahead(self, can_lock: bool) -> None:
        plan, lookups = self._plan, self._lookups
        ruled = [name for name in self._wide if self._tracker.tracked[name].needs_rows]
        if ruled and can_lock and [each.verb for each in plan.writes] == [Verb.DELETE]:
            self._cascaded = lookups.of_cascades(plan.writes[0])
        followed = self._cascaded[1] if self._cascaded else ()
        for name in ruled if plan.step.verb != "CREATE" else ():
            if name not in followed and self._is_worth_a_scan(name):
                self._scanned[name] = lookups.of_table(name, self._wide[name], changes=None)

    def _is_worth_a_scan(self, name: str) -> bool:
        """Only a rule of tags needs one, and only where a scan would read the written schema."""
        rules = [each.rule for each in self._tracker.tracked[name].rules]
        has_tags = any(rule.names and not rule.namespace for rule in rules)
        return has_tags and not any("." in each.sql for each in self._plan.writes)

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
            if after and name not in self._scanned and self._is_worth_a_scan(name):
                self._scanned[name] = self._lookups.of_table(name, cause, changes=())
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
        self._tracker.node.warn_once("wide_invalidation", code, message)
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
            keeps_schema = definition.temporary or plan.step.verb in ("TRUNCATE", "REFRESH")
            tags += [] if keeps_schema else [SCHEMA]
        elif touched and touched.written:
            facts = plan.about(self._db, touched.written).items()
            tags += [table_tag(name) for name, each in facts if "materialized" in each.traits]
        elif plan.writing.opaque and not (touched and touched.written is not None):
            tags.append(ANY_CODE)
        return as_targets(tags)
