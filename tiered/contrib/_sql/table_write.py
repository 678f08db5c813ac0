"""One statement's write to one tracked table: which rows and columns, and so what to invalidate."""

from collections.abc import Sequence

from tiered._integration import Target
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.schema.catalog import Facts
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.tags import Change, as_targets
from tiered.contrib._sql.text.parameters import Arguments, Values
from tiered.contrib._sql.text.statement import COMPUTED, Conflict, Term, Verb, Write

# For each indexed column that gets values: their terms.
_Given = dict[str, Sequence[Term]]


class TableWrite:
    """Part of a plan, so it is made once for all runs of the statement."""

    def __init__(self, table: Table, write: Write, facts: Facts, *, triggered: bool) -> None:
        self.table, self.write = table, write
        self._auto, self.triggered = facts.auto, triggered
        # The columns that the database may set by itself.
        self.unasked = set(table.columns) if triggered else facts.computed
        self._is_pinned = write.verb in (Verb.UPDATE, Verb.DELETE)
        known = self._change_by_text(table.tags.narrowing(facts.indexed))
        # It may have done anything to any row.
        self._is_wide = known is None
        self._change, given = known or (Change(table.tags), {})
        self._given = {n: [COMPUTED] if n in self.unasked else each for n, each in given.items()}

    def targets(self, keys: list[Values] | None, arguments: Arguments) -> list[Target]:
        """What a run of the statement invalidates, apart from the rules that name columns."""
        rows = None if keys is None or self._is_wide else [[*key.values()] for key in keys]
        values = {name: arguments.of(terms) for name, terms in self._given.items()}
        return as_targets(self._change.tags(rows, values)) + self.table.of_any_write

    def keys(self, call: Call, arguments: Arguments, count: int | None) -> list[Values] | None:
        """The written rows' primary keys: from the WHERE, RETURNING, VALUES or `lastrowid`."""
        write, key, auto = self.write, self.table.key, self._auto
        if self._is_pinned and (keys := arguments.pinned(write.pins, key)) is not None:
            return keys
        if not key or (not self._is_pinned and Verb.DELETE in write.verb):
            return None
        positions = write.outputs and call.positions(write.outputs, key)
        if positions and (rows := call.rows()) is not None:
            return [dict(zip(key, (row[at] for at in positions), strict=True)) for row in rows]
        by_key = write.verb is Verb.INSERT or (write.conflict and {*write.conflict.key} == {*key})
        if not (write.rows and by_key) or self.triggered:
            return None
        keys = arguments.rows([{n: row.get(n, COMPUTED) for n in key} for row in write.rows])
        # In such a column, NULL and on MySQL 0 stand for the next id.
        generated = (COMPUTED, None, 0, "0") if auto in key else (COMPUTED, None)
        if any(value in generated for each in keys for value in each.values()):
            told = key == [auto] and count == len(write.rows) == 1 and write.verb is Verb.INSERT
            last = getattr(call.cursor, "lastrowid", None) if told and not call.is_many else None
            return [{auto: last}] if last else None
        return keys or None

    def _change_by_text(self, indexed: Sequence[str]) -> tuple[Change, _Given] | None:
        write, key, tags = self.write, {*self.table.key}, self.table.tags
        assigned, conflict = write.assigned or {}, write.conflict or Conflict()
        if write.verb is Verb.DELETE:
            return Change(tags), {}
        if write.verb is Verb.INSERT:
            given: _Given = {
                n: [row.get(n, COMPUTED) for row in write.rows or [{}]] for n in indexed
            }
            return Change(tags, inserts=True, alters=False), given
        keeps_key = {*conflict.key} == key and key & assigned.keys() <= conflict.kept
        if not assigned or (key & assigned.keys() and not keeps_key):
            return None
        if write.conflict:
            return Change(tags, inserts=True), dict.fromkeys(indexed, (COMPUTED,))
        changed = {*assigned, *self.unasked}
        is_whole = changed.union(key).issuperset(self.table.columns)
        given = {
            name: [assigned[name]] if name in assigned else write.pins.get(name, [COMPUTED])
            for name in indexed
            if is_whole or name in changed
        }
        return Change(tags, None if is_whole else changed), given
