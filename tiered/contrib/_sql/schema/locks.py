"""Asks PostgreSQL what a statement that was not understood has touched.

Inside a transaction, a backend holds a lock on every table that it has read or written, by whatever
code. A block that catches an exception gives its locks up. Its writes are undone then, but what it
has read may still shape the answer, so a load also compares the counts of scans.
"""

from typing import NamedTuple

from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.text.parameters import MARK

_CHANGES = """CASE WHEN current_setting('track_counts')::bool
  THEN pg_stat_get_xact_tuples_inserted({0}) + pg_stat_get_xact_tuples_updated({0})
    + pg_stat_get_xact_tuples_deleted({0}) END"""
# A relation that this transaction has dropped has no name.
_LOCKS = f"""
SELECT CASE WHEN locktype = 'advisory' THEN '' ELSE lower(relname) END, relation::bigint,
  CASE WHEN locktype = 'advisory' THEN 'RowShareLock' ELSE mode END, {_CHANGES.format("relation")}
FROM pg_catalog.pg_locks LEFT JOIN pg_catalog.pg_class c ON c.oid = relation
WHERE pid = pg_backend_pid() AND (locktype = 'advisory' OR locktype = 'relation'
  AND relation >= 16384 AND coalesce(relkind, 'r') IN ('r', 'p', 'v', 'f', 'm'))"""
_COUNT = f"SELECT r::oid::bigint, {_CHANGES.format('r')} FROM to_regclass({MARK}) r"
_SCANS = """
SELECT lower(t.relname), sum(scans) FROM (
  SELECT oid, pg_stat_get_xact_numscans(oid) AS scans FROM pg_catalog.pg_class WHERE oid >= 16384
) s LEFT JOIN pg_catalog.pg_index ON indexrelid = s.oid
JOIN pg_catalog.pg_class t ON t.oid = coalesce(indrelid, s.oid)
WHERE scans > 0 AND t.relkind IN ('r', 'm') GROUP BY 1
UNION ALL SELECT '', NULL WHERE NOT current_setting('track_counts')::bool"""
_READING = ("AccessShareLock", "RowShareLock")
_WRITING = "RowExclusiveLock"


class Touched(NamedTuple):
    """The tables that a statement has read and written. None stands for any table."""

    read: set[str] | None
    # Beyond the rows that the statement itself reports.
    written: set[str] | None
    locks_rows: bool = False


class Inquiry:
    """Made just before the statement, in the transaction that it will run in."""

    def __init__(self, db: RawConnection, *, reads: bool, has_written: bool, own: str) -> None:
        """`own`: the table that the statement writes, if its own rows are to be told apart."""
        self._db = db
        self._scans = dict(db.query(_SCANS)) if reads else None
        # By table: how many rows had been changed.
        locks = db.query(_LOCKS) if has_written else ()
        self._changes = {id: count for _, id, mode, count in locks if mode == _WRITING}
        self._own = dict(db.query(_COUNT, [own])) if own else {}

    def touched(self, count: int | None) -> Touched:
        locks = self._db.query(_LOCKS)
        if any(name is None for name, *_ in locks):
            return Touched(None, None)
        read = None
        if self._scans is not None and "" not in self._scans:
            scanned = [name for name, n in self._db.query(_SCANS) if n != self._scans.get(name)]
            read = {*scanned, *(name for name, *_ in locks if name)}
        expected = self._changes | {id: (n or 0) + (count or 0) for id, n in self._own.items()}
        written = {
            name
            for name, id, mode, changes in locks
            if mode not in _READING
            and (mode != _WRITING or changes is None or changes != expected.get(id))
        }
        return Touched(read, written, any(mode == "RowShareLock" for _, _, mode, _ in locks))


def role_and_path(db: RawConnection) -> object:
    return db.query("SELECT current_user, current_setting('search_path')")
