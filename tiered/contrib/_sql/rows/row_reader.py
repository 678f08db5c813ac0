"""Reads a table's rows with no ORM, for the rules. Each method gives None where it cannot."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import UUID

from tiered._base.batches import batches
from tiered.contrib._sql.raw_connection import RawConnection, marks, mysql_code
from tiered.contrib._sql.schema.catalog import Facts
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.text.parameters import MARK
from tiered.contrib._sql.text.statement import COMPUTED, Write

# Past this, clearing is cheaper.
MAX_ROWS = 10_000
_ROWS_A_QUERY = 250
# MySQL refuses a table that is not locked under LOCK TABLES, or that the user may not read.
_REFUSED = (1044, 1099, 1100, 1142, 1143, 1792)

Found = list[dict[tuple[str, str], Any]]


class RowReader:
    def __init__(self, db: RawConnection, write: Write, facts: Facts) -> None:
        """Of the table as the write spells it."""
        self._db, self.facts, self.codes = db, facts, facts.codes
        self.name, self._sql, self._alias = write.table, write.sql, write.alias

    def has(self, names: Iterable[str]) -> bool:
        """A migration runs against columns that are not yet, or no longer, the model's."""
        facts = self.facts
        readable = self._sql and not facts.views and "unreadable" not in facts.traits
        return bool(readable) and all(name in facts.columns for name in names)

    def take_sqlites_lock(self) -> None:
        """SQLite has one write lock, and may refuse it to a transaction that has read first."""
        in_transaction = self._db.vendor == "sqlite" and not self._db.is_autocommit
        if in_transaction and self.facts.columns and self.has(()):
            self._db.query(f"DELETE FROM {self._sql} WHERE 0")

    def find(
        self,
        names: Sequence[str],
        wanted: Sequence[Mapping[str, Any]],
        lock: str = "",
        also: str = "",
    ) -> Found | None:
        """The rows that have the values of one of the `wanted`."""
        found: Found = []
        key = list(wanted[0]) if wanted else []
        if not self.has(key) or any(v is COMPUTED for row in wanted for v in row.values()):
            return None
        for some in batches(wanted, _ROWS_A_QUERY):
            if len(key) == 1:
                where = f"{self._list(key)} IN ({marks(len(some))})"
            else:
                one = " AND ".join(f"{self._list([name])} = {MARK}" for name in key)
                where = " OR ".join([one] * len(some))
            values = [row[name] for row in some for name in key]
            if (rows := self.select(names, f"({where}){also}", values, lock)) is None:
                return None
            found += rows
        return found

    def select(
        self, names: Sequence[str], where: str, values: Sequence[Any], lock: str = ""
    ) -> Found | None:
        """`lock` is "UPDATE" or "NO KEY UPDATE"."""
        db = self._db
        if not self.has(names) or (
            lock and not self.facts.traits.isdisjoint(("unlockable", "secured"))
        ):
            return None
        sql = f"SELECT {self._list(names)} FROM {self._sql} {self._alias} WHERE ({where})"
        sql += f" LIMIT {MAX_ROWS + 1}"
        if lock and db.vendor != "sqlite":
            sql += f" FOR {lock if db.vendor == 'postgresql' else 'UPDATE'}"
        try:
            rows = db.query(sql, values)
        except Exception as error:
            if db.vendor == "mysql" and mysql_code(error) in _REFUSED:
                return None
            raise
        columns = [(self.name, name) for name in names]
        self.codes.update(zip(columns, (each[1] for each in db.description), strict=True))
        found = [dict(zip(columns, row, strict=True)) for row in rows]
        return found if len(found) <= MAX_ROWS else None

    def _list(self, names: Iterable[str]) -> str:
        return ", ".join(self._db.quote(self.facts.columns[name]) for name in names)


def comparable(column: Column | None, value: Any) -> Any:
    """PostgreSQL stores values that it refuses to compare, such as a number as text."""
    kind = column and column.kind
    if kind in (int, str, bool) and not isinstance(value, kind | None):
        return int(value) if kind is int and type(value) is str and value.isdecimal() else COMPUTED
    return value if kind is not UUID or isinstance(value, UUID | str | None) else COMPUTED
