"""The queries that tiered adds ahead of a write, for the rules that name columns."""

from collections.abc import Sequence
from functools import partial

from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.rows.row_reader import MAX_ROWS, Found, RowReader
from tiered.contrib._sql.rows.rule_rows import RuleRows, Select
from tiered.contrib._sql.rows.table_write import TableWrite
from tiered.contrib._sql.schema.reach import CASCADE
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.text.parameters import Arguments, Values
from tiered.contrib._sql.text.statement import COMPUTED, Verb, Write
from tiered.contrib._sql.tracker import Tracker


class Lookups:
    def __init__(
        self, db: RawConnection, tracker: Tracker, plan: Plan, arguments: Arguments
    ) -> None:
        self._db, self._tracked, self._plan, self._arguments = db, tracker.tracked, plan, arguments

    def of_write(self, own: TableWrite, *, can_lock: bool) -> RuleRows:
        """The rows that the statement itself writes."""
        write, arguments, key = own.write, self._arguments, own.table.key
        rows, given = self._rule_rows(write), arguments.rows(write.rows) if write.rows else None
        unasked, assigned = dict.fromkeys(own.unasked - {*key}, COMPUTED), None
        if write.assigned is not None and Verb.DELETE not in write.verb:
            # A value that differs from run to run is not known for any one row.
            values = {name: arguments.of([term]) for name, term in write.assigned.items()}
            assigned = {n: v[0] if len(v) == 1 else COMPUTED for n, v in values.items()} | unasked
        if write.verb is Verb.INSERT:
            rows.before_insert(given, unasked)
        elif write.conflict and can_lock:
            rows.before_upsert(given, write.conflict, assigned)
        elif write.verb is Verb.DELETE or (write.verb is Verb.UPDATE and assigned):
            select = partial(self._select, rows.reader, write) if can_lock else None
            steady = not write.reads_others or self._db.vendor == "sqlite"
            rows.before_change(arguments.pinned(write.pins, key), select, assigned, steady=steady)
        else:
            rows.widen("the statement does not tell its rows", None)
        return rows

    def of_table(self, name: str, cause: str, changes: tuple[()] | None) -> RuleRows:
        """All rows of a table, if they are few."""
        rows = self._rule_rows(Write(name, Verb.ANY, self._in_sql(self._tracked[name])))
        rows.widen(cause, changes)
        return rows

    def of_cascades(self, write: Write) -> tuple[int, dict[str, list[RuleRows]]] | None:
        """How many rows a DELETE picks, and those that its ON DELETE actions will reach."""
        db, plan = self._db, self._plan
        reached: dict[str, list[RuleRows]] = {
            name: []
            for name, cause in plan.writing.tables.items()
            if cause == CASCADE and name in self._tracked and self._tracked[name].rules
        }
        (reader := self._reader(write)).take_sqlites_lock()
        schema, picked = write.sql.rpartition(".")[0], -1
        deleted: list[tuple[str, Select]] = [(write.table, partial(self._parents, reader, write))]
        seen: set[tuple[object, ...]] = set()
        for parent, select_parents in deleted:
            keys = [key for key in plan.facts(db, parent).referrers if key.on_delete]
            names = sorted({name for key in keys for name in key.referred})
            rows = select_parents(names, "UPDATE") if keys else []
            if rows is None or len(seen) > MAX_ROWS or not all(key.near for key in keys):
                return None
            picked = len(rows) if picked < 0 else picked
            for key in keys:
                name, sql = key.child.lower(), f"{schema}.{db.quote(key.child)}".lstrip(".")
                found = {(name, *key.columns, *(r[parent, n] for n in key.referred)) for r in rows}
                values = [each[-len(key.columns) :] for each in found - seen]
                seen |= found
                if not values:
                    continue
                child, is_deleted = Write(name, Verb.ANY, sql), key.on_delete == "CASCADE"
                wanted: list[Values] = [dict(zip(key.columns, v, strict=True)) for v in values]
                select = partial(_find, self._reader(child), wanted)
                deleted += [(name, select)] if is_deleted else []
                if name in reached:
                    reached[name].append(children := self._rule_rows(child))
                    nulled = None if is_deleted else dict.fromkeys(key.columns, COMPUTED)
                    children.before_change(None, select, nulled)
        return picked, reached

    def _parents(
        self, reader: RowReader, write: Write, names: Sequence[str], lock: str
    ) -> Found | None:
        if len(self._arguments.runs) > 1 and (wanted := self._arguments.pinned(write.pins, names)):
            return reader.find(names, wanted, lock)
        return None if write.reads_others else self._select(reader, write, names, lock)

    def _select(
        self, reader: RowReader, write: Write, names: Sequence[str], lock: str
    ) -> Found | None:
        """The rows that the write's condition picks."""
        runs = self._arguments.runs
        if not (write.selectable and len(runs) == 1 and (where := self._plan.condition)):
            return None
        try:
            values = [runs[0][key] for key in where.keys]
        except (LookupError, TypeError):  # The driver is about to say what is wrong with them.
            return None
        return reader.select(names, where.text, values, lock)

    def _rule_rows(self, write: Write) -> RuleRows:
        def relative(name: str) -> tuple[Table, RowReader]:
            table, schema = self._tracked[name], write.sql.rpartition(".")[0]
            return table, self._reader(Write(name, Verb.ANY, self._in_sql(table, schema)))

        return RuleRows(self._db, self._tracked[write.table], self._reader(write), relative)

    def _reader(self, write: Write) -> RowReader:
        return RowReader(self._db, write, self._plan.facts(self._db, write.table))

    def _in_sql(self, table: Table, schema: str = "") -> str:
        """Empty if it may be in any of several schemas."""
        if table.schemas == [None]:
            return f"{schema}.{self._db.quote(table.name)}".lstrip(".")
        return self._db.qualified(table.schemas[0], table.name) if len(table.schemas) == 1 else ""


def _find(reader: RowReader, wanted: list[Values], names: Sequence[str], lock: str) -> Found | None:
    return reader.find(names, wanted, lock)
