"""Reads a table's rows with no ORM."""

from collections.abc import Iterable, Sequence
from typing import Any

from tiered._base.batches import batches
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection, marks, mysql_code
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.text.parameters import MARK, Values
from tiered.contrib._sql.text.statement import COMPUTED, Verb, Write

# Past this, clearing is cheaper.
MAX_ROWS = 10_000
_ROWS_A_QUERY = 250
# MySQL refuses a table that is not locked under LOCK TABLES, or that the user may not read.
_REFUSED = (1044, 1099, 1100, 1142, 1143, 1792)
_UNREADABLE = f"its rows cannot be read and locked, or are over {MAX_ROWS:,}"
UNSTEADY = "its condition reads other rows, or may pick other rows each time it runs"

# Rows, each with its values by table and column.
Found = list[dict[tuple[str, str], Any]]


class Unknown(Exception):
    """The rows cannot be told. The message says why, for the `wide_invalidation` warning."""


class RowReader:
    """Of a table as a write spells it. A `lock` is "UPDATE" or "NO KEY UPDATE"."""

    def __init__(self, db: RawConnection, plan: Plan, write: Write) -> None:
        self.db, self.plan, self.write = db, plan, write
        self.facts = plan.facts(db, write.table)

    def beside(self, name: str) -> "RowReader":
        """For another table of the same schema, by the name as it is spelled."""
        sql = f"{self.write.sql.rpartition('.')[0]}.{self.db.quote(name)}".lstrip(".")
        return RowReader(self.db, self.plan, Write(name.lower(), Verb.ANY, sql))

    def of(self, table: Table) -> "RowReader":
        """For a tracked table. It reads nothing if the models put that in several schemas."""
        if table.schemas == [None]:
            return self.beside(table.name)
        sql = self.db.qualified(table.schemas[0], table.name) if len(table.schemas) == 1 else ""
        return RowReader(self.db, self.plan, Write(table.name.lower(), Verb.ANY, sql))

    def has(self, names: Iterable[str]) -> bool:
        """A migration runs against columns that are not yet, or no longer, the model's."""
        facts = self.facts
        readable = self.write.sql and not facts.views and "unreadable" not in facts.traits
        return bool(readable) and all(name in facts.columns for name in names)

    def take_sqlites_lock(self) -> None:
        """SQLite has one write lock, and may refuse it to a transaction that has read first."""
        in_transaction = self.db.vendor == "sqlite" and not self.db.is_autocommit
        if in_transaction and self.facts.columns and self.has(()):
            self.db.query(f"DELETE FROM {self.write.sql} WHERE 0")

    def find(
        self, wanted: Sequence[Values], names: Sequence[str], lock: str = "", also: str = ""
    ) -> Found:
        """The rows that have the values of one of the `wanted`."""
        found: Found = []
        key = list(wanted[0]) if wanted else []
        if not self.has(key) or any(v is COMPUTED for row in wanted for v in row.values()):
            raise Unknown(_UNREADABLE)
        for some in batches(wanted, _ROWS_A_QUERY):
            if len(key) == 1:
                where = f"{self._list(key)} IN ({marks(len(some))})"
            else:
                one = " AND ".join(f"{self._list([name])} = {MARK}" for name in key)
                where = " OR ".join([one] * len(some))
            values = [row[name] for row in some for name in key]
            found += self.select(f"({where}){also}", values, names, lock)
        return found

    def picked(self, runs: Sequence[Any], names: Sequence[str], lock: str) -> Found:
        """The rows that the write's own condition picks."""
        if not (self.write.selectable and len(runs) == 1 and (where := self.plan.condition)):
            raise Unknown(UNSTEADY)
        try:
            values = [runs[0][key] for key in where.keys]
        except (LookupError, TypeError):  # The driver is about to say what is wrong with them.
            raise Unknown(UNSTEADY) from None
        return self.select(where.text, values, names, lock)

    def select(
        self, where: str, values: Sequence[Any], names: Sequence[str], lock: str = ""
    ) -> Found:
        db, write = self.db, self.write
        if not self.has(names) or (lock and self.facts.traits & {"unlockable", "secured"}):
            raise Unknown(_UNREADABLE)
        sql = f"SELECT {self._list(names)} FROM {write.sql} {write.alias} WHERE ({where})"
        sql += f" LIMIT {MAX_ROWS + 1}"
        if lock and db.vendor != "sqlite":
            sql += f" FOR {lock if db.vendor == 'postgresql' else 'UPDATE'}"
        try:
            rows = db.query(sql, values)
        except Exception as error:
            if db.vendor == "mysql" and mysql_code(error) in _REFUSED:
                raise Unknown(_UNREADABLE) from None
            raise
        if len(rows) > MAX_ROWS:
            raise Unknown(_UNREADABLE)
        self.facts.codes.update(zip(names, (each[1] for each in db.description), strict=True))
        columns = [(write.table, name) for name in names]
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _list(self, names: Iterable[str]) -> str:
        return ", ".join(self.db.quote(self.facts.columns[name]) for name in names)
