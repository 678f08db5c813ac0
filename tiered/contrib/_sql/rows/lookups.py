"""Chooses the look-ups for one statement: of its own rows, of cascades, or of whole tables."""

import contextlib
from functools import partial

from tiered._integration import Target
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.rows.row_reader import MAX_ROWS, RowReader, Unknown
from tiered.contrib._sql.rows.rule_rows import RuleRows, Select
from tiered.contrib._sql.schema.reach import CASCADE
from tiered.contrib._sql.table_write import TableWrite
from tiered.contrib._sql.tags import as_targets
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.statement import COMPUTED, Verb, Write


class Lookups:
    """Made just before the statement runs."""

    def __init__(self, db: RawConnection, plan: Plan, arguments: Arguments) -> None:
        self._db, self._plan, self._arguments = db, plan, arguments
        self._tracked, step = plan.tracker.tracked, plan.step
        looks_ahead = step.is_alone and not step.looks_back
        # MySQL's procedures may leave results on the connection, which a query would discard.
        self._may_query = looks_ahead and step.verb != "CALL"
        self._can_lock = self._may_query and not db.is_autocommit
        self.own = {each: self._of_write(each) for each in plan.table_writes}
        # How many rows a DELETE picks, and by table the rows that its ON DELETE actions reach.
        self._picked, self._cascaded = 0, dict[str, list[RuleRows]]()
        ruled = [name for name in plan.wide if looks_ahead and self._tracked[name].needs_rows]
        if ruled and self._can_lock and [each.verb for each in plan.writes] == [Verb.DELETE]:
            with contextlib.suppress(Unknown):
                self._picked, self._cascaded = self._of_cascades(plan.writes[0])
        ahead = [name for name in ruled if name not in self._cascaded and step.verb != "CREATE"]
        self._scanned = {name: self._scan(name, None) for name in ahead}

    def of_table(self, name: str, cause: str, count: int | None) -> list[Target]:
        """After the statement, for a table that it has written without saying which rows."""
        table, cascaded = self._tracked[name], self._cascaded.get(name)
        if (
            cause == CASCADE
            and cascaded is not None
            and count is not None
            and count <= self._picked
        ):
            targets = [target for each in cascaded for target in each.targets(len(each.rows), None)]
            wide = as_targets(tag for tag in table.tags.wide if tag != table.tags.unruled)
            return [*targets, *wide, *table.of_any_write] if cascaded else []
        targets = table.of_any_rows(cause)
        may_query = self._may_query and not self._plan.definition
        if rows := self._scanned.get(name) or (may_query and self._scan(name, ())):
            targets += rows.targets(None, None, may_query=may_query)
        return targets

    def _of_write(self, own: TableWrite) -> RuleRows | None:
        if not own.table.needs_rows:
            return None
        write, arguments, key = own.write, self._arguments, own.table.key
        reader, given = RowReader(self._db, self._plan, write), arguments.rows(write.rows or ())
        unasked, assigned = dict.fromkeys(own.unasked - {*key}, COMPUTED), None
        if write.assigned is not None and Verb.DELETE not in write.verb:
            # A value that differs from run to run is not known for any one row.
            values = {name: arguments.of([term]) for name, term in write.assigned.items()}
            assigned = {n: v[0] if len(v) == 1 else COMPUTED for n, v in values.items()} | unasked
        if write.verb is Verb.INSERT:
            rows = RuleRows(reader, ())
            return rows.start(rows.insert(given, unasked))
        if write.conflict and self._can_lock:
            rows = RuleRows(reader, assigned)
            return rows.start(rows.upsert(given, write.conflict))
        if write.verb is Verb.DELETE or (write.verb is Verb.UPDATE and assigned):
            rows = RuleRows(reader, assigned)
            select = partial(reader.picked, arguments.runs) if self._can_lock else None
            return rows.start(rows.change(arguments.pinned(write.pins, key), select, assigned))
        return RuleRows(reader, None).give_up("the statement does not tell its rows")

    def _scan(self, name: str, changes: tuple[()] | None) -> RuleRows | None:
        """Only a rule of tags needs one, and only where it would read the written schema."""
        table = self._tracked[name]
        has_tags = any(each.rule.names and not each.rule.namespace for each in table.rules)
        if not has_tags or any("." in each.sql for each in self._plan.writes):
            return None
        reader = RowReader(self._db, self._plan, Write(name, Verb.ANY)).of(table)
        return RuleRows(reader, changes).give_up("the statement does not tell its rows")

    def _of_cascades(self, write: Write) -> tuple[int, dict[str, list[RuleRows]]]:
        ruled = [name for name, cause in self._plan.wide.items() if cause == CASCADE]
        reached: dict[str, list[RuleRows]] = {n: [] for n in ruled if self._tracked[n].rules}
        (reader := RowReader(self._db, self._plan, write)).take_sqlites_lock()
        runs = self._arguments.runs
        deleted: list[tuple[str, Select]] = [(write.table, partial(reader.picked, runs))]
        referred = {
            name for key in reader.facts.referrers if key.on_delete for name in key.referred
        }
        if len(runs) > 1 and (pinned := self._arguments.pinned(write.pins, sorted(referred))):
            deleted = [(write.table, partial(reader.find, pinned))]
        elif write.reads_others:
            raise Unknown
        counts, seen = [], set[tuple[object, ...]]()
        for parent, select_parents in deleted:
            keys = [key for key in self._plan.facts(self._db, parent).referrers if key.on_delete]
            names = sorted({name for key in keys for name in key.referred})
            if len(seen) > MAX_ROWS or not all(key.near for key in keys):
                raise Unknown
            counts.append(len(rows := select_parents(names, "UPDATE") if keys else []))
            for key in keys:
                name, is_deleted = key.child.lower(), key.on_delete == "CASCADE"
                found = {(name, *key.columns, *(r[parent, n] for n in key.referred)) for r in rows}
                values = [each[-len(key.columns) :] for each in found - seen]
                seen |= found
                if not values:
                    continue
                child = reader.beside(key.child)
                select = partial(
                    child.find, [dict(zip(key.columns, v, strict=True)) for v in values]
                )
                deleted += [(name, select)] if is_deleted else []
                if name in reached:
                    nulled = None if is_deleted else dict.fromkeys(key.columns, COMPUTED)
                    children = RuleRows(child, nulled)
                    reached[name].append(children.start(children.change(None, select, nulled)))
        return counts[0], reached
