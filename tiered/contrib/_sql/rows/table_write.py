"""One statement's write to one tracked table: which rows and columns, and so what to invalidate."""

from collections.abc import Sequence

from tiered._store.events import Target
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.rows.rule_rows import RuleRows
from tiered.contrib._sql.schema.catalog import Facts
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.tags import Change
from tiered.contrib._sql.targets import as_targets
from tiered.contrib._sql.text.parameters import Arguments, Values
from tiered.contrib._sql.text.statement import COMPUTED, Conflict, Term, Verb, Write


class TableWrite:
    """Part of a plan, so it is made once for all runs of the statement."""

    def __init__(self, table: Table, write: Write, facts: Facts, *, triggered: bool) -> None:
        self.table, self.write = table, write
        self._auto, self._triggered = facts.auto, triggered
        # The columns that the database may set by itself.
        self.unasked = set(table.columns) if triggered else facts.computed
        self._is_pinned = write.verb in (Verb.UPDATE, Verb.DELETE)
        # With terms for its values. None if it may have done anything to any row.
        self._change = self._change_by_text(table.tags.narrowing(facts.indexed))

    def targets(
        self, call: Call, arguments: Arguments, count: int | None, ruled: RuleRows | None = None
    ) -> list[Target]:
        """After it has run. `count` is None if the driver does not tell."""
        if count == 0 and not self._triggered:
            return []
        table, keys, targets = self.table, self._keys(call, arguments, count), []
        if ruled:
            targets = ruled.targets(count, keys)
            keys = ruled.keys if keys is None else keys
        for each in table.rules:
            targets += () if each.rule.names else each.rule.widened("")
        if (change := self._change) is None:
            return as_targets(table.tags.of_change(Change())) + targets
        rows = None if keys is None else [[*key.values()] for key in keys]
        values = {name: terms and arguments.of(terms) for name, terms in change.values.items()}
        change = Change(rows, change.columns, values, change.inserts, change.alters)
        return as_targets(table.tags.of_change(change)) + targets

    def _keys(self, call: Call, arguments: Arguments, count: int | None) -> list[Values] | None:
        """From its condition, its RETURNING, its values or the cursor's last id."""
        write, key, auto = self.write, self.table.key, self._auto
        if self._is_pinned and (keys := arguments.pinned(write.pins, key)) is not None:
            return keys
        if not key or (not self._is_pinned and Verb.DELETE in write.verb):
            return None
        if (positions := call.positions(write.outputs, key)) and (rows := call.rows()) is not None:
            return [dict(zip(key, (row[at] for at in positions), strict=True)) for row in rows]
        by_key = write.verb is Verb.INSERT or (write.conflict and {*write.conflict.key} == {*key})
        if not (write.rows and by_key) or self._triggered:
            return None
        keys = arguments.rows([{n: row.get(n, COMPUTED) for n in key} for row in write.rows])
        # In such a column, NULL and on MySQL 0 stand for the next id.
        generated = (COMPUTED, None, 0, "0") if auto in key else (COMPUTED, None)
        if any(value in generated for each in keys for value in each.values()):
            told = key == [auto] and count == len(write.rows) == 1 and write.verb is Verb.INSERT
            last = getattr(call.cursor, "lastrowid", None) if told and not call.is_many else None
            return [{auto: last}] if last else None
        return keys or None

    def _change_by_text(self, indexed: Sequence[str]) -> Change | None:
        write, key = self.write, {*self.table.key}
        assigned, conflict = write.assigned or {}, write.conflict or Conflict()
        if write.verb is Verb.DELETE:
            return Change()
        if write.verb is Verb.INSERT:
            given = {n: [row.get(n, COMPUTED) for row in write.rows or [{}]] for n in indexed}
            return Change(None, None, self._unless_unasked(given), inserts=True, alters=False)
        keeps_key = {*conflict.key} == key and key & assigned.keys() <= conflict.kept
        if not assigned or (key & assigned.keys() and not keeps_key):
            return None
        if write.conflict:
            return Change(None, None, dict.fromkeys(indexed), inserts=True)
        changed = {*assigned, *self.unasked}
        is_whole = changed.union(key).issuperset(self.table.columns)
        given = {
            name: [assigned[name]] if name in assigned else [*write.pins.get(name, [COMPUTED])]
            for name in indexed
            if is_whole or name in changed
        }
        return Change(None, None if is_whole else changed, self._unless_unasked(given))

    def _unless_unasked(self, given: dict[str, list[Term]]) -> dict[str, list[Term] | None]:
        return {name: None if name in self.unasked else each for name, each in given.items()}
