"""One statement's write to one tracked table: which rows and columns, and so what to invalidate."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tiered._store.events import Target
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.tags import Change
from tiered.contrib._sql.targets import as_targets
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.statement import COMPUTED, Conflict, Verb, Write
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib._sql.writes.row_reader import Found, RowReader
from tiered.contrib._sql.writes.rule_rows import RuleRows, Values, product_of


def rule_rows(db: RawConnection, tracker: Tracker, plan: Plan, write: Write) -> RuleRows:
    schema = write.sql.rpartition(".")[0]

    def relative(name: str) -> tuple[Table, RowReader]:
        table = tracker.tracked[name]
        return table, RowReader(db, name, plan.facts(db, name), name_in_sql(db, table, schema))

    reader = RowReader(db, write.table, plan.facts(db, write.table), write.sql, write.alias)
    return RuleRows(db, tracker.tracked[write.table], reader, relative)


def name_in_sql(db: RawConnection, table: Table, schema: str = "") -> str:
    """Empty if it may be in any of several schemas."""
    if table.schemas == [None]:
        return f"{schema}.{db.quote(table.name)}".lstrip(".")
    return db.qualified(table.schemas[0], table.name) if len(table.schemas) == 1 else ""


def pinned(arguments: Arguments, pins: Any, names: Sequence[str]) -> list[Values] | None:
    """The values in these columns that a row must have for the statement to touch it."""
    if not names or any(name not in pins for name in names):
        return None
    found: list[Values] = []
    for run in arguments.each():
        if (rows := product_of({name: run.of(pins[name]) for name in names})) is None:
            return None
        found += rows
    return found


def select(
    reader: RowReader,
    plan: Plan,
    write: Write,
    arguments: Arguments,
    names: Sequence[str],
    lock: str,
) -> Found | None:
    """The rows that the write's condition picks."""
    if not (write.selectable and len(arguments.runs) == 1 and (where := plan.condition)):
        return None
    try:
        values = [arguments.runs[0][key] for key in where.keys]
    except (LookupError, TypeError):  # The driver is about to say what is wrong with them.
        return None
    return reader.select(names, where.text, values, lock)


class TableWrite:
    """Made just before the statement runs."""

    def __init__(
        self,
        db: RawConnection,
        tracker: Tracker,
        plan: Plan,
        write: Write,
        call: Call,
        *,
        can_lock: bool,
    ) -> None:
        self._db, self._plan, self._write, self._call = db, plan, write, call
        self._table = table = tracker.tracked[write.table]
        self._facts = facts = plan.facts(db, write.table)
        self._arguments = arguments = Arguments(plan.slots, call.runs or [()])
        # The columns that the database may set by itself.
        self._unasked = table.columns if write.table in plan.writing.triggered else facts.computed
        self._given = arguments.rows(write.rows) if write.rows else None
        self._keys = pinned(arguments, write.pins, table.key)
        self._ruled = None
        if any(each.rule.names for each in table.rules):
            self._ruled = rule_rows(db, tracker, plan, write)
            self._prepare(self._ruled, can_lock)

    def targets(self, count: int | None) -> list[Target]:
        """After it has run. `count` is None if the driver does not tell."""
        if count == 0 and self._write.table not in self._plan.writing.triggered:
            return []
        table, keys, targets = self._table, self._own_keys(count), []
        if self._ruled:
            targets = self._ruled.targets(count, keys)
            keys = self._ruled.keys if keys is None else keys
        targets += [t for each in table.rules if not each.rule.names for t in each.rule.widened("")]
        return as_targets(table.tags.of_change(self._change(keys))) + targets

    def _prepare(self, ruled: RuleRows, can_lock: bool) -> None:
        write, unasked = self._write, dict.fromkeys({*self._unasked} - {*self._table.key}, COMPUTED)
        assigned = None
        if write.assigned is not None and Verb.DELETE not in write.verb:
            # A value that differs from run to run is not known for any one row.
            given = {name: self._arguments.of([term]) for name, term in write.assigned.items()}
            assigned = {n: v[0] if len(v) == 1 else COMPUTED for n, v in given.items()} | unasked
        if write.verb is Verb.INSERT:
            ruled.inserting(self._given, unasked)
        elif write.conflict and can_lock:
            ruled.upserting(self._given, write.conflict, assigned)
        elif write.verb is Verb.DELETE or (write.verb is Verb.UPDATE and assigned):
            by_condition = partial(select, ruled.reader, self._plan, write, self._arguments)
            steady = not write.reads_others or self._db.vendor == "sqlite"
            ruled.picking(self._keys, by_condition if can_lock else None, assigned, steady=steady)
        else:
            ruled.widening("the statement does not tell its rows", None)

    def _own_keys(self, count: int | None) -> list[Values] | None:
        """From its condition, its RETURNING, its values or the cursor's last id."""
        write, call, key = self._write, self._call, self._table.key
        if write.verb in (Verb.UPDATE, Verb.DELETE) and self._keys is not None:
            return self._keys
        if not key or (Verb.DELETE in write.verb and write.verb is not Verb.DELETE):
            return None
        if (positions := call.positions(write.outputs, key)) and (rows := call.rows()) is not None:
            return [dict(zip(key, (row[at] for at in positions), strict=True)) for row in rows]
        given, auto = self._given, self._facts.auto
        by_key = write.verb is Verb.INSERT or (write.conflict and {*write.conflict.key} == {*key})
        if not (given and by_key) or write.table in self._plan.writing.triggered:
            return None
        keys: list[Values] = [{name: row.get(name, COMPUTED) for name in key} for row in given]
        # In such a column, NULL and on MySQL 0 stand for the next id.
        generated = (COMPUTED, None, 0, "0") if auto in key else (COMPUTED, None)
        if any(value in generated for each in keys for value in each.values()):
            told = key == [auto] and count == len(keys) == 1 and write.verb is Verb.INSERT
            last = getattr(call.cursor, "lastrowid", None) if told else None
            return [{auto: last}] if last else None
        return keys

    def _change(self, keys: list[Values] | None) -> Change:
        write, table, facts = self._write, self._table, self._facts
        assigned = write.assigned or {}
        told = write.verb is Verb.DELETE or write.verb is Verb.INSERT or assigned
        if not told or (not assigned.keys().isdisjoint(table.key) and not self._keeps_key()):
            return Change()
        found = None if keys is None else [list(key.values()) for key in keys]
        if write.verb is Verb.DELETE:
            return Change(found)
        indexed = table.tags.narrowing(facts.indexed)
        if write.verb is Verb.INSERT:
            rows = self._given or [{}]
            values = {n: [row.get(n, COMPUTED) for row in rows] for n in indexed}
            return Change(found, None, self._known(values), inserts=True, alters=False)
        if write.conflict:
            return Change(found, None, dict.fromkeys(indexed), inserts=True)
        changed = {*assigned, *self._unasked}
        whole = changed.union(table.key).issuperset(table.columns)
        values = {
            n: self._arguments.of([assigned[n]] if n in assigned else write.pins.get(n, [COMPUTED]))
            for n in indexed
            if whole or n in changed
        }
        return Change(found, None if whole else changed, self._known(values))

    def _keeps_key(self) -> bool:
        conflict, key = self._write.conflict or Conflict(), {*self._table.key}
        return {*conflict.key} == key and key & {*(self._write.assigned or ())} <= conflict.kept

    def _known(self, values: dict[str, list[Any]]) -> dict[str, list[Any] | None]:
        return {name: None if name in self._unasked else each for name, each in values.items()}
