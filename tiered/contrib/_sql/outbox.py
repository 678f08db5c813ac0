"""The outbox's table: how a writer adds rows, and how a relay takes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tiered.contrib._sql.raw_connection import RawConnection, SideConnection, marks
from tiered.contrib._sql.text.parameters import MARK

TABLE = "tiered_outbox"
# Of a writer's row, and of a trigger's.
VERSION, TRIGGERS_VERSION = 1, 2
ROWS_A_BATCH = 100
_MOST_RECENT = 200_000


class Row(NamedTuple):
    """Times are seconds since 1970."""

    id: str
    version: int
    prefix: str
    payload: bytes
    # By the writer's clock, which decides only how soon others step in.
    created: float
    epoch: str = ""
    # By the clock of the Redis server of that epoch.
    sent: float = 0.0


def insert(db: RawConnection, table: str, rows: Sequence[Row]) -> None:
    columns, values_sql = ", ".join(Row._fields), [MARK] * len(Row._fields)
    if db.vendor == "mysql":  # Beside PyMySQL 1.2, aiomysql cannot bind bytes.
        values_sql[3] = f"unhex({MARK})"
    elif db.vendor == "sqlite":
        # Each takes the connection's last rowid, so that `last_insert_rowid()` stays what it was.
        columns, values_sql = f"{columns}, rowid", [*values_sql, "last_insert_rowid()"]
    for row in rows:
        if db.vendor == "sqlite":
            free = f"(SELECT max(rowid) + 1 FROM {table})"
            db.query(f"UPDATE {table} SET rowid = {free} WHERE rowid = last_insert_rowid()")
        values = row._replace(payload=row.payload.hex()) if db.vendor == "mysql" else row  # type: ignore[arg-type]
        db.query(f"INSERT INTO {table} ({columns}) VALUES ({', '.join(values_sql)})", values)


class Outbox(NamedTuple):
    """The writers' rows with this prefix, and the triggers' with these addresses.

    Inside a transaction, a batch is locked, and skips the rows that other relays have taken.
    """

    db: SideConnection
    table: str
    prefix: str
    addresses: Sequence[str]

    def unsent(self, epoch: str, young: tuple[float, float]) -> list[tuple[str, str, bytes]]:
        """The id, prefix and payload of a batch without that stamp, but for new, unstamped rows."""
        # Unlike <>, two comparisons can use the index.
        due = "(epoch < ? OR epoch > ?) AND (epoch <> '' OR created NOT BETWEEN ? AND ?)"
        rows = self._batch("id, prefix, payload", due, epoch, epoch, *young)
        return [(id, prefix, bytes(payload)) for id, prefix, payload in rows]

    def recent(self, since: float) -> list[tuple[str, float, str, float]]:
        """The id, `created`, `epoch` and `sent` of the unstamped rows of triggers and new rows."""
        new = "(created > ? OR created = 0 AND epoch = '')"
        return self._select("id, created, epoch, sent", new, [since], f"LIMIT {_MOST_RECENT}")

    def read(self, ids: Sequence[str]) -> list[tuple[str, str, bytes]]:
        rows = self._select("id, prefix, payload", f"id IN ({marks(len(ids))})", ids, "")
        return [(id, prefix, bytes(payload)) for id, prefix, payload in rows]

    def stamp(self, ids: Sequence[str], epoch: str, sent: float) -> None:
        if ids and (free := self._ids(f"id IN ({marks(len(ids))})", *ids)):
            sql = f"UPDATE {self.table} SET epoch = {MARK}, sent = {MARK}"
            self.db.query(f"{sql} WHERE id IN ({marks(len(free))})", [epoch, sent, *free])

    def delete(self, epoch: str, sent_before: float) -> int:
        """Delete a batch with that stamp. Returns its size."""
        if ids := self._ids("epoch = ? AND sent < ?", epoch, sent_before):
            sql = f"DELETE FROM {self.table} WHERE epoch = {MARK} AND id IN ({marks(len(ids))})"
            self.db.query(sql, [epoch, *ids])
        return len(ids)

    def _ids(self, condition: str, *values: Any) -> list[str]:
        return [id for (id,) in self._batch("id", condition, *values)]

    def _batch(self, columns: str, condition: str, *values: Any) -> list[Any]:
        lock = "" if self.db.vendor == "sqlite" else " FOR UPDATE SKIP LOCKED"
        return self._select(columns, condition, values, f"LIMIT {ROWS_A_BATCH}{lock}")

    def _select(self, columns: str, condition: str, values: Sequence[Any], end: str) -> list[Any]:
        mine = f"prefix = {MARK} AND version = {VERSION}"
        if self.addresses:
            mine += f" OR prefix IN ({marks(len(self.addresses))}) AND version = {TRIGGERS_VERSION}"
        where = f"({mine}) AND {condition.replace('?', MARK)}"
        sql = f"SELECT {columns} FROM {self.table} WHERE {where} {end}"
        return self.db.query(sql, [self.prefix, *self.addresses, *values])
