"""A SQLAlchemy connection, for one `Invalidator`."""

from typing import Any, Protocol

from sqlalchemy import Connection, Dialect, QueuePool, String, Table, bindparam, func

from tiered.contrib._sql.channel import Channel
from tiered.contrib._sql.core import Node, Transaction
from tiered.contrib._sql.execution import Execution
from tiered.contrib._sql.link import Link, rows_of
from tiered.contrib._sql.relay import Letter, Relay
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.tables import Tables
from tiered.contrib._sql.unit import Unit
from tiered.contrib.sqlalchemy._running import OWN, run


class ConnectionUnit(Unit):
    def __init__(self, node: Node, relay: Relay | None, pool: Any, *, autocommit: bool) -> None:
        super().__init__(node, relay, autocommit=autocommit)
        self._pool = pool
        # What else a session that runs on it has read from.
        self.companions: list[Transaction] = []
        # Under way, by statement and by cursor: a column's default may run statements of its own.
        self.writes: dict[Any, Any] = {}
        self.executions: dict[int, Execution] = {}

    def starves_a_load(self) -> bool:
        pool = self._pool
        limited = isinstance(pool, QueuePool) and pool._max_overflow >= 0
        return limited and not pool.checkedin() and pool.overflow() >= pool._max_overflow


class Watching(Protocol):
    tables: Tables
    catalog: Catalog
    outbox: Table | None

    def unit(self, connection: Connection) -> ConnectionUnit: ...

    def take_unit(self, connection: Connection) -> ConnectionUnit | None: ...


def vendor_of(dialect: Dialect) -> str:
    return "mysql" if dialect.name == "mariadb" else dialect.name


class AlchemyLink(Link):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.vendor, self.style = vendor_of(connection.dialect), connection.dialect.paramstyle

    def _run(self, sql: str, values: tuple[Any, ...]) -> list[Any]:
        try:
            return rows_of(self.connection.connection.cursor(), sql, values)
        except BaseException as error:
            # As for its own statements: wraps the error, and drops a dead connection.
            self.connection._handle_dbapi_exception(error, sql, None, None, None)


class AlchemyChannel(AlchemyLink, Channel):
    def __init__(self, connection: Connection, watcher: Watching) -> None:
        super().__init__(connection)
        self._watcher = watcher
        self.tables = watcher.tables
        self.catalog = watcher.catalog

    def unit(self) -> ConnectionUnit:
        return self._watcher.unit(self.connection)

    def take_unit(self) -> Unit | None:
        return self._watcher.take_unit(self.connection)

    def send(self, unit: Unit) -> None:
        run(unit.committed)

    def _insert(self, letters: list[Letter]) -> None:
        table = self._watcher.outbox
        assert table is not None
        # The relay reads one table, whatever schema this connection's tenant has.
        options = {**OWN, "schema_translate_map": None}
        insert, rows = table.insert(), [letter._asdict() for letter in letters]
        if self.vendor == "mysql":  # Beside PyMySQL 1.2, aiomysql cannot bind bytes.
            insert = insert.values(payload=func.unhex(bindparam("hex", type_=String)))
            for row in rows:
                row["hex"] = row.pop("payload").hex()
        self.connection.execute(insert, rows, execution_options=options)
