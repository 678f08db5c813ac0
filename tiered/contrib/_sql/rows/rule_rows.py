"""Finds the old and new values of the rows that one write changes, for its table's rules.

An object in memory cannot tell: another transaction may have changed a column since it was read,
and the server works out defaults and expressions. So the old rows are read under the lock that the
write is about to take anyway, and the new ones after it. A rule on an integer or UUID primary key
needs neither.

Where the rows cannot be told, the write *widens*: for a condition that picks over 10,000 rows,
calls a function or reads other tables; for new keys that do not come back; for a MERGE, a COPY, DDL
or a script; and where the database's own code writes.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any
from uuid import UUID

from tiered._store.events import Target
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.rows.row_reader import MAX_ROWS, Found, RowReader, comparable
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import Table, TableRule
from tiered.contrib._sql.targets import of_rule, of_unknown_values
from tiered.contrib._sql.text.parameters import Values
from tiered.contrib._sql.text.statement import COMPUTED, Conflict

UNSTEADY = "its condition reads other rows, or may pick other rows each time it runs"
_UPSERT = "an upsert does not tell which rows it replaces"
_RACED = "another transaction added a row to those that one statement changes"
_UNREADABLE = f"its rows cannot be read and locked, or are over {MAX_ROWS:,}"
# In place of a value from a child's table that has no such row.
_ABSENT = object()

# Locks some rows, and gives these columns of them.
Select = Callable[[Sequence[str], str], Found | None]
# Gives a tracked table of the same model, and a way to read it.
Relative = Callable[[str], tuple[Table, RowReader]]


class RuleRows:
    """Call `widen` or a `before_` method ahead of the statement, and `targets` after it."""

    def __init__(
        self, db: RawConnection, table: Table, reader: RowReader, relative: Relative
    ) -> None:
        self._db = db
        self._table = table
        self.reader = reader
        self._relative = relative
        self._rules = [each for each in table.rules if each.rule.names]
        # A rule whose column is not there widens by itself.
        own = {c.name for each in self._rules for c in each.columns or () if c.table == reader.name}
        self._names = [*table.key, *(n for n in sorted(own - {*table.key}) if reader.has([n]))]
        self._doubt = ""
        self._knows_new_rows = False
        # None: it may delete. Otherwise the columns that it may change.
        self._changes: Collection[str] | None = ()
        self._old: Found = []
        self._scanned: Found = []
        self._after: Callable[[int | None, list[Values] | None], Found] = lambda *_: []
        # The primary keys of its rows, once they are certain.
        self.keys: list[Values] | None = None

    def before_insert(self, given: list[Values] | None, changes: Collection[str]) -> None:
        """`changes`: the columns that may not be stored as they were given."""

        def after(count: int | None, keys: list[Values] | None) -> Found:
            if keys is not None and not changes and self._suffice(keys):
                return self._as_found(keys)
            found = None if keys is None else self._find(keys)
            if found is not None and len(found) >= min(len(keys or ()), count or MAX_ROWS):
                return found
            exact = [
                {n: v for n, v in row.items() if n not in changes and self._is_exact(n, v)}
                for row in given or [{}]
            ]
            self._doubt, self._knows_new_rows = "its new rows are not known", True
            return self._as_found(exact)

        self._after = after

    def before_change(
        self,
        keys: list[Values] | None,
        select: Select | None,
        assigned: Values | None,
        *,
        steady: bool = True,
    ) -> None:
        """Ahead of an update, or with no `assigned` a delete.

        `keys`: those that it is pinned to. `select` locks its rows by their condition, and is None
        if no lock would last. `steady`: that condition looks at nothing but the row.
        """
        self._changes = assigned
        rekeyed = {n: v for n, v in (assigned or {}).items() if n in self._table.key}
        if keys is not None and not rekeyed and self._suffice(keys):
            self._old = self._as_found(keys)
            return None
        if select is None:
            return self.widen(UNSTEADY, assigned)
        lock = "UPDATE" if assigned is None or rekeyed else "NO KEY UPDATE"
        self.reader.take_sqlites_lock()
        old = self._find(keys, lock) if keys is not None else None
        by_key = old is not None
        if old is None and (old := self._joined(select(self._names, lock), lock)) is None:
            return self.widen(_UNREADABLE, assigned)
        self._old = old
        if not (by_key or steady or assigned is None):
            self._scanned = self._scan()

        def after(count: int | None, _: object) -> Found:
            locked = self._keys_of(old)
            if count is None and not by_key and self._db.vendor != "sqlite":
                return self._give_up(_RACED)
            if (count or 0) > len(old):
                return self._give_up(_RACED)
            if not (by_key or steady):
                left = self._find(locked, lock) if assigned is None and self._table.key else None
                if left is None or count != len(old) - len(left):
                    return self._give_up(UNSTEADY)
            self.keys = None if rekeyed else locked
            if assigned is None or not any(map(self._loses, self._rules)):
                return []
            new = self._find([{**key, **rekeyed} for key in locked]) if self._table.key else None
            if new is None or len(new) < (len(old) if count is None else count):
                return self._give_up("its new primary keys are not known")
            return new

        self._after = after
        return None

    def before_upsert(
        self, rows: list[Values] | None, conflict: Conflict, assigned: Collection[str] | None
    ) -> None:
        """Ahead of an insert that updates the rows in its way, or with no `assigned` deletes."""
        primary, vendor = self._table.key, self._db.vendor
        self._changes = assigned
        self.reader.take_sqlites_lock()
        keys = [frozenset(conflict.key)] if conflict.key else self.reader.facts.unique
        # A primary key that the database generates conflicts with nothing.
        keys = [k for k in keys if k != {*primary} or any(k & row.keys() for row in rows or ())]
        moved = set(assigned or ()) - conflict.kept
        if not (rows and keys and primary) or any(
            name in moved or name not in row for key in keys for name in key for row in rows
        ):
            return self.widen(_UPSERT, assigned)
        wanted = [[{name: row[name] for name in key} for row in rows] for key in keys]

        def find(lock: str = "") -> Found | None:
            found = [self._find(each, lock) for each in wanted]
            every = [row for some in found for row in some or ()]
            return None if None in found else list({repr(row): row for row in every}.values())

        # MySQL would lock the gaps where rows are missing, and two upserts then deadlock.
        old = find("" if vendor == "mysql" else "NO KEY UPDATE")
        if vendor == "mysql" and old:
            old = self._find(self._keys_of(old), "UPDATE")
        if old is None:
            return self.widen(_UPSERT, assigned)
        self._old = old

        def after(count: int | None, _: object) -> Found:
            new = find()
            if new is None or len(new) < len(rows):
                return self._give_up(_UPSERT)
            # A row that was not there to lock may have been inserted by another, and replaced.
            locked = set(map(repr, self._keys_of(old)))
            fresh = [key for key in self._keys_of(new) if repr(key) not in locked]
            if vendor == "mysql" and (fresh or assigned is None):
                # It counts an insert once, and twice a row that it changes or replaces.
                same = set(map(repr, new)) if assigned is not None else set()
                if not 0 <= (count or 0) - len(rows) <= len(set(map(repr, old)) - same):
                    self._doubt = _RACED
            elif vendor == "postgresql" and fresh:
                inserted = self.reader.find(primary, fresh, also=" AND xmax = 0")
                self._doubt = "" if len(inserted or ()) == len(fresh) else _RACED
            self._knows_new_rows = True
            return new

        self._after = after
        return None

    def widen(self, cause: str, changes: Collection[str] | None) -> None:
        self._doubt, self._changes = cause, changes
        self._scanned = self._scan()

    def targets(
        self, count: int | None, keys: list[Values] | None, *, may_query: bool = True
    ) -> list[Target]:
        """`keys`: those of the rows that it inserted."""
        rows = self._old + self._after(count, keys)
        table, targets = self._table, []
        doubted = [each for each in self._rules if self._doubt and not self._is_sure(each, rows)]
        if may_query and any(not each.rule.namespace for each in doubted):
            self._scanned += self._scan(ahead=False)
        for each in self._rules:
            known = rows + self._scanned if each in doubted and not each.rule.namespace else rows
            # A parent's row that has no child's is none of that model.
            foreign = [c[:2] for c in each.columns or () if c.table != self.reader.name]
            known = [row for row in known if all(row.get(c) is not _ABSENT for c in foreign)]
            if each in doubted:
                known = [row for row in known if all(c[:2] in row for c in each.columns or ())]
            targets += of_rule(table, each, known, self._convert) if known else []
            if each in doubted:
                scanned = may_query and "large" not in self.reader.facts.traits
                targets += of_unknown_values(table, each, self._doubt, scanned=scanned)
        return targets

    @property
    def locked(self) -> int:
        return len(self._old)

    def _give_up(self, cause: str) -> Found:
        self._doubt = cause
        return []

    def _scan(self, *, ahead: bool = True) -> Found:
        """All rows of a small table. Entries may have been given their tags without reading it."""
        wanted = [r for r in self._rules if not r.rule.namespace and (self._loses(r) or not ahead)]
        if not wanted or "large" in self.reader.facts.traits:
            return []
        if ahead:
            self.reader.take_sqlites_lock()
        if (rows := self._joined(self.reader.select(self._names, "1 = 1", ()))) is None:
            self.reader.facts.traits.add("large")
        return rows or []

    def _is_sure(self, bound: TableRule, rows: Found) -> bool:
        """Whether the new rows tell all, though the old ones are not known."""
        told = all(column[:2] in row for column in bound.columns or () for row in rows)
        return self._knows_new_rows and told and not self._loses(bound)

    def _loses(self, bound: TableRule) -> bool:
        """Whether the rule's old values may be gone afterwards."""
        changes = self._changes
        return changes is None or any(each.name in changes for each in bound.columns or ())

    def _find(self, wanted: Iterable[Values], lock: str = "") -> Found | None:
        columns = self._table.columns
        rows = [{n: comparable(columns.get(n), v) for n, v in row.items()} for row in wanted]
        return self._joined(self.reader.find(self._names, rows, lock), lock)

    def _joined(self, rows: Found | None, lock: str = "") -> Found | None:
        """With the rules' columns that lie in a parent's or a child's table."""
        columns = {c[:2] for each in self._rules for c in each.columns or ()}
        for name in {table for table, _ in columns} - {self.reader.name} if rows else ():
            table, reader = self._relative(name)
            names = [column for owner, column in columns if owner == name]
            keys = [tuple(key.values()) for key in self._keys_of(rows or ())]
            wanted = [dict(zip(table.key, key, strict=True)) for key in keys]
            if (parts := reader.find([*{*table.key, *names}], wanted, lock)) is None:
                continue
            self.reader.codes |= reader.codes
            by_key = {tuple(part[name, n] for n in table.key): part for part in parts}
            for key, row in zip(keys, rows or (), strict=True):
                row.update(by_key.get(key) or {(name, n): _ABSENT for n in names})
        return rows

    def _convert(self, column: Column, value: Any) -> Any:
        if column.kind or not column.convert:
            return column.read(value)
        return column.convert(self._db, value, self.reader.codes.get(column[:2]))

    def _suffice(self, keys: Sequence[Values]) -> bool:
        """Whether the rules need only these. The database may spell a text in its own way."""
        primary = {c[:2] for c in self._table.primary if c.kind in (int, UUID)}
        needed = {c[:2] for each in self._rules for c in each.columns or ()}
        return needed <= primary and all(
            self._is_exact(name, key[name]) for _, name in needed for key in keys
        )

    def _is_exact(self, name: str, value: Any) -> bool:
        kind = column.kind if (column := self._table.columns.get(name)) else None
        as_text = kind is UUID and type(value) is str
        return value is None or (
            value is not COMPUTED and (isinstance(value, kind or ()) or as_text)
        )

    def _as_found(self, rows: Iterable[Values]) -> Found:
        return [{(self.reader.name, name): value for name, value in row.items()} for row in rows]

    def _keys_of(self, rows: Iterable[Mapping[tuple[str, str], Any]]) -> list[Values]:
        return [{name: row[self.reader.name, name] for name in self._table.key} for row in rows]
