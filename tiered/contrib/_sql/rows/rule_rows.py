"""Finds the old and new values of the rows that one write changes, for its table's rules.

An object in memory cannot tell: another transaction may have changed a column since it was read,
and the server works out defaults and expressions. So the old rows are read under the lock that the
write is about to take anyway, and the new ones after it. A rule on an integer or UUID primary key
needs neither.

Where the rows cannot be told, the write *widens*: for a condition that picks over 10,000 rows,
calls a function or reads other tables; for new keys that do not come back; for a MERGE, a COPY, DDL
or a script; and where the database's own code writes.
"""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import Any, Self
from uuid import UUID

from tiered._integration import Target
from tiered.contrib._sql.rows.row_reader import MAX_ROWS, UNSTEADY, Found, RowReader, Unknown
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import TableRule
from tiered.contrib._sql.text.parameters import Values
from tiered.contrib._sql.text.statement import COMPUTED, Conflict

_UPSERT = "an upsert does not tell which rows it replaces"
_RACED = "another transaction added a row to those that one statement changes"
# In place of a value from a child's table that has no such row.
_ABSENT = object()

# Gives these columns of some rows, under this lock.
Select = Callable[[Sequence[str], str], Found]
# The statement runs at the `yield`, which gives its row count and the keys of the rows that it
# inserted, each None if it is not known. On either side, `Unknown` widens the write.
Search = Generator[None, tuple[int | None, list[Values] | None], None]


class RuleRows:
    """Ahead of the statement, `start` one of its searches or `give_up`. Call `targets` after it."""

    def __init__(self, reader: RowReader, changes: Collection[str] | None) -> None:
        """`changes`: the columns that the write may change in old rows. None: it may delete."""
        self._reader, self._changes, self._vendor = reader, changes, reader.db.vendor
        self._name = name = reader.write.table
        self._table = table = reader.plan.tracker.tracked[name]
        self._rules = [each for each in table.rules if each.rule.names]
        self._columns = {column[:2] for each in self._rules for column in each.columns or ()}
        # A rule whose column is not there widens by itself.
        own = sorted(n for t, n in self._columns if t == name and n not in table.key)
        self._names = [*table.key, *(n for n in own if reader.has([n]))]
        self._search: Search | None = None
        self._doubt = ""
        self._knows_new_rows = False
        self.rows: Found = []
        self._scanned: Found = []
        # The primary keys of its rows, once they are certain.
        self.keys: list[Values] | None = None

    def start(self, search: Search) -> Self:
        try:
            next(search, None)
        except Unknown as unknown:
            return self.give_up(str(unknown))
        self._search = search
        return self

    def give_up(self, cause: str) -> Self:
        self._doubt, self._scanned = cause, self._scan(ahead=True)
        return self

    def targets(
        self, count: int | None, keys: list[Values] | None, *, may_query: bool = True
    ) -> list[Target]:
        try:
            if self._search:
                self._search.send((count, keys))
        except StopIteration:
            pass
        except Unknown as unknown:
            self._doubt = str(unknown)
        table, targets = self._table, []
        doubted = [each for each in self._rules if self._doubt and not self._is_sure(each)]
        if may_query and any(not each.rule.namespace for each in doubted):
            self._scanned += self._scan(ahead=False)
        for each in self._rules:
            columns, rows = [column[:2] for column in each.columns or ()], self.rows
            if each in doubted:
                rows = rows if each.rule.namespace else rows + self._scanned
                rows = [row for row in rows if all(column in row for column in columns)]
                scanned = may_query and "large" not in self._reader.facts.traits
                targets += table.of_unknown_values(each, self._doubt, scanned=scanned)
            # A parent's row that has no child's is none of that model.
            rows = [row for row in rows if all(row.get(c) is not _ABSENT for c in columns)]
            targets += table.of_rule(each, rows, self._convert) if rows else []
        return targets

    def insert(self, given: list[Values] | None, unasked: Collection[str]) -> Search:
        """`unasked`: the columns that may not be stored as they were given."""
        count, keys = yield
        if keys is not None and not unasked and self._suffice(keys):
            self.rows = self._as_found(keys)
            return
        with contextlib.suppress(Unknown):
            if keys is not None:
                self.rows = self._find(keys)
                if len(self.rows) >= min(len(keys), count or MAX_ROWS):
                    return
        self.rows = self._as_found(
            {n: v for n, v in row.items() if n not in unasked and self._is_exact(n, v)}
            for row in given or [{}]
        )
        self._knows_new_rows = True
        raise Unknown("its new rows are not known")

    def change(
        self, keys: list[Values] | None, select: Select | None, assigned: Values | None
    ) -> Search:
        """An update, or with no `assigned` a delete.

        `keys`: those that it is pinned to. `select` locks its rows by their condition, and is None
        if no lock would last.
        """
        primary = self._table.key
        rekeyed = {n: v for n, v in (assigned or {}).items() if n in primary}
        if keys is not None and not rekeyed and self._suffice(keys):
            self.rows = self._as_found(keys)
            return
        if select is None:
            raise Unknown(UNSTEADY)
        lock, old = "UPDATE" if assigned is None or rekeyed else "NO KEY UPDATE", None
        self._reader.take_sqlites_lock()
        with contextlib.suppress(Unknown):
            old = None if keys is None else self._find(keys, lock)
        # No other transaction can change which rows these are. SQLite has one writer at a time.
        is_fixed = old is not None or self._vendor == "sqlite"
        self.rows = old = self._joined(select(self._names, lock), lock) if old is None else old
        is_steady = is_fixed or not self._reader.write.reads_others
        if not is_steady and assigned is not None:
            self._scanned = self._scan(ahead=True)

        count, _ = yield
        locked = self._keys_of(old)
        if not is_fixed if count is None else count > len(old):
            raise Unknown(_RACED)
        # A delete is certain all the same if just so many of the locked rows have gone.
        if not is_steady and (
            assigned is not None or not primary or count != len(old) - len(self._find(locked, lock))
        ):
            raise Unknown(UNSTEADY)
        self.keys = None if rekeyed else locked
        if assigned is not None and any(map(self._loses, self._rules)):
            new = self._find([{**key, **rekeyed} for key in locked]) if primary else []
            if len(new) < (len(old) if count is None else count):
                raise Unknown("its new primary keys are not known")
            self.rows = old + new

    def upsert(self, given: list[Values] | None, conflict: Conflict) -> Search:
        """An insert that updates or deletes the rows in its way."""
        primary, vendor, rows = self._table.key, self._vendor, given or []
        self._reader.take_sqlites_lock()
        keys = [frozenset(conflict.key)] if conflict.key else self._reader.facts.unique
        # A primary key that the database generates conflicts with nothing.
        keys = [k for k in keys if k != {*primary} or any(k & row.keys() for row in rows)]
        moved = set(self._changes or ()) - conflict.kept
        if not (rows and keys and primary) or any(
            name in moved or name not in row for key in keys for name in key for row in rows
        ):
            raise Unknown(_UPSERT)

        def find(lock: str = "") -> Found:
            wanted = ([{name: row[name] for name in key} for row in rows] for key in keys)
            return list({repr(r): r for each in wanted for r in self._find(each, lock)}.values())

        # MySQL would lock the gaps where rows are missing, and two upserts then deadlock.
        old = self._find(self._keys_of(find()), "UPDATE") if vendor == "mysql" else None
        self.rows = old = find("NO KEY UPDATE") if old is None else old

        count, _ = yield
        if len(new := find()) < len(rows):
            raise Unknown(_UPSERT)
        self.rows, self._knows_new_rows = old + new, True
        # A row that was not there to lock may have been inserted by another, and replaced.
        locked = set(map(repr, self._keys_of(old)))
        fresh = [key for key in self._keys_of(new) if repr(key) not in locked]
        if vendor == "mysql" and (fresh or self._changes is None):
            # It counts an insert once, and twice a row that it changes or replaces.
            same = set() if self._changes is None else set(map(repr, new))
            if not 0 <= (count or 0) - len(rows) <= len(set(map(repr, old)) - same):
                raise Unknown(_RACED)
        elif vendor == "postgresql":
            inserted = self._reader.find(fresh, primary, also=" AND xmax = 0")
            if len(inserted) != len(fresh):
                raise Unknown(_RACED)

    def _scan(self, *, ahead: bool) -> Found:
        """All rows of a small table. Entries may have been given their tags without reading it."""
        wanted = [r for r in self._rules if not r.rule.namespace and (self._loses(r) or not ahead)]
        if wanted and "large" not in self._reader.facts.traits:
            if ahead:
                self._reader.take_sqlites_lock()
            with contextlib.suppress(Unknown):
                return self._joined(self._reader.select("1 = 1", (), self._names))
            self._reader.facts.traits.add("large")
        return []

    def _is_sure(self, bound: TableRule) -> bool:
        """Whether the new rows tell all, though the old ones are not known."""
        told = all(column[:2] in row for column in bound.columns or () for row in self.rows)
        return self._knows_new_rows and told and not self._loses(bound)

    def _loses(self, bound: TableRule) -> bool:
        """Whether the rule's old values may be gone afterwards."""
        changes = self._changes
        return changes is None or any(each.name in changes for each in bound.columns or ())

    def _find(self, wanted: Iterable[Values], lock: str = "") -> Found:
        columns = self._table.columns
        rows = [{n: _comparable(columns.get(n), v) for n, v in row.items()} for row in wanted]
        return self._joined(self._reader.find(rows, self._names, lock), lock)

    def _joined(self, rows: Found, lock: str = "") -> Found:
        """With the rules' columns that lie in a parent's or a child's table."""
        for name in {table for table, _ in self._columns} - {self._name} if rows else ():
            table = self._reader.plan.tracker.tracked[name]
            names = [column for owner, column in self._columns if owner == name]
            keys = [tuple(key.values()) for key in self._keys_of(rows)]
            wanted = [dict(zip(table.key, key, strict=True)) for key in keys]
            with contextlib.suppress(Unknown):  # Then only the rules that need them widen.
                parts = self._reader.of(table).find(wanted, [*{*table.key, *names}], lock)
                by_key = {tuple(part[name, n] for n in table.key): part for part in parts}
                for key, row in zip(keys, rows, strict=True):
                    row.update(by_key.get(key) or {(name, n): _ABSENT for n in names})
        return rows

    def _convert(self, column: Column, value: Any) -> Any:
        if column.kind or not column.convert:
            return column.read(value)
        db = self._reader.db
        code = self._reader.plan.facts(db, column.table).codes.get(column.name)
        return column.convert(db, value, code)

    def _suffice(self, keys: Sequence[Values]) -> bool:
        """Whether the rules need only these. The database may spell a text in its own way."""
        primary = {c[:2] for c in self._table.primary if c.kind in (int, UUID)}
        return self._columns <= primary and all(
            self._is_exact(name, key[name]) for _, name in self._columns for key in keys
        )

    def _is_exact(self, name: str, value: Any) -> bool:
        kind = column.kind if (column := self._table.columns.get(name)) else None
        is_a_uuid = kind is UUID and type(value) is str
        return value is None or is_a_uuid or isinstance(value, kind or ())

    def _as_found(self, rows: Iterable[Values]) -> Found:
        return [{(self._name, name): value for name, value in row.items()} for row in rows]

    def _keys_of(self, rows: Found) -> list[Values]:
        return [{name: row[self._name, name] for name in self._table.key} for row in rows]


def _comparable(column: Column | None, value: Any) -> Any:
    """PostgreSQL stores values that it refuses to compare, such as a number as text."""
    kind = column and column.kind
    if kind in (int, str, bool) and not isinstance(value, kind | None):
        return int(value) if kind is int and type(value) is str and value.isdecimal() else COMPUTED
    return value if kind is not UUID or isinstance(value, UUID | str | None) else COMPUTED
