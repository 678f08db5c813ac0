"""A transaction's isolation level, known without a query for each transaction."""

import re
from typing import Any

from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.raw_connection import RawConnection, is_mariadb

_LEVEL = re.compile(r"READ[-_ ]+(?:UN)?COMMITTED|REPEATABLE[-_ ]+READ|SERIALIZABLE", re.I)
_LASTING = re.compile(r"\b(?:SESSION|default_transaction_isolation|tx_isolation)\b", re.I)
# By psycopg2's numbers. psycopg's are an enum with these names.
_NUMBERED = {1: "READ COMMITTED", 2: "REPEATABLE READ", 3: "SERIALIZABLE", 4: "READ UNCOMMITTED"}


class Isolation:
    def __init__(self) -> None:
        # What statements have set, and what the ORM says that it has set.
        self.of_transaction = self._of_session = self.of_orm = ""

    def note(self, sql: str) -> None:
        """Take the level that a SET or a BEGIN names, if any."""
        if level := _level_in(sql):
            self.of_transaction = level
            self._of_session = level if _LASTING.search(sql) else self._of_session

    def level(self, db: RawConnection, driver: Any, database: Database) -> str:
        if db.vendor == "sqlite":
            return "REPEATABLE READ"
        own = getattr(driver, "isolation_level", None)
        own = _NUMBERED.get(own) if type(own) is int else getattr(own, "name", own)
        if told := self.of_transaction or own or self.of_orm or self._of_session:
            return _level_in(told) or "SERIALIZABLE"
        if not database.isolation:
            sql = "SELECT current_setting('default_transaction_isolation')"
            if db.vendor == "mysql":
                sql = f"SELECT @@{'tx' if is_mariadb(db) else 'transaction'}_isolation"
            known = db.vendor in ("mysql", "postgresql")
            database.isolation = _level_in(db.query(sql)[0][0]) if known else "SERIALIZABLE"
        return database.isolation


def snapshot_sql(vendor: str, table: str) -> str:
    """The cheapest statement that makes a transaction take its snapshot."""
    return "PRAGMA schema_version" if vendor == "sqlite" else f"SELECT 1 FROM {table} LIMIT 1"


def _level_in(text: str) -> str:
    return re.sub("[-_ ]+", " ", found[0].upper()) if (found := _LEVEL.search(text)) else ""
