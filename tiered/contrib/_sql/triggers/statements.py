"""The SQL that installs and removes triggers, for any of the three databases."""

from collections.abc import Iterable

from tiered._base.errors import ConfigError
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.triggers import mysql, postgresql, sqlite
from tiered.contrib._sql.triggers.notes import TriggerTable

_VENDORS = {"postgresql": postgresql, "mysql": mysql, "sqlite": sqlite}
_LONGEST_ADDRESS = 255


def trigger_statements(
    db: RawConnection, outbox: str, tables: Iterable[TriggerTable], *, remove: bool = False
) -> list[str]:
    """`outbox` is that table's name in SQL. It reads the catalog, and changes nothing."""
    if not (vendor := _VENDORS.get(db.vendor)):
        raise ConfigError(f"triggers are for PostgreSQL, MySQL and SQLite, not {db.vendor}")
    statements: list[str] = []
    for table in tables:
        if len(table.address) > _LONGEST_ADDRESS:
            raise ConfigError(f"the cache's prefix is too long for the triggers of {table.name}")
        statements += (vendor.remove if remove else vendor.install)(db, outbox, table)
    return list(dict.fromkeys(statements))
