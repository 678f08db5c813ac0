"""Follows the transactions on one engine's connections.

SQLAlchemy has no event for "the database has committed": a session's `after_commit` also fires for
savepoints and for transactions that another owns, and not when the commit raises. So the engine's
dialect is wrapped where it calls the driver.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, Table, event
from sqlalchemy.engine.interfaces import ExecuteStyle

from tiered.contrib._sql.core import Node
from tiered.contrib._sql.execution import Execution
from tiered.contrib._sql.reads import current_load, note_reads
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.tables import Tables
from tiered.contrib._sql.text.steps import steps_of
from tiered.contrib._sql.unit import join_fleet
from tiered.contrib.sqlalchemy._channel import AlchemyChannel, ConnectionUnit
from tiered.contrib.sqlalchemy._models import Schema
from tiered.contrib.sqlalchemy._running import run
from tiered.contrib.sqlalchemy._writes import Write, dml_in


class Watcher:
    """Its listeners stay for good: it is not safe to remove one that another thread may call."""

    @classmethod
    def of(cls, engine: Engine) -> "Watcher":
        """A closed one is used again, or a test suite would pile up one for each test."""
        hooked = _HOOKED.setdefault(engine.dialect, [])
        for watcher in hooked:
            if watcher._closed and not watcher._units:
                return watcher
        hooked.append(watcher := cls(engine))
        return watcher

    def __init__(self, engine: Engine) -> None:
        self._closed = True
        self._tracks_now: Callable[[], bool] = lambda: False
        # By the driver's connection, since that is what a transaction belongs to.
        self._units: dict[int, ConnectionUnit] = {}
        while proxied := getattr(engine, "_proxied", None):  # From `execution_options()`.
            engine = proxied
        event.listen(engine, "begin", self.unit_if_watched)
        event.listen(engine, "before_execute", self._before_execute, retval=True)
        event.listen(engine, "after_execute", self._after_execute)
        event.listen(engine, "before_cursor_execute", self._before_statement)
        event.listen(engine, "after_cursor_execute", self._after_statement)
        event.listen(engine, "handle_error", self._statement_failed)
        event.listen(engine, "commit", self._before_commit)
        event.listen(engine, "prepare_twophase", self._before_commit)
        event.listen(engine, "commit_twophase", self._before_commit)
        event.listen(engine, "reset", self._returned)
        self._dialect = dialect = engine.dialect
        for name in ("do_commit", "do_commit_twophase"):
            setattr(dialect, name, functools.partial(self._commit, getattr(dialect, name)))
        for name in ("do_rollback", "do_rollback_twophase", "do_close", "do_terminate"):
            setattr(dialect, name, functools.partial(self._roll_back, getattr(dialect, name)))

    def open(
        self,
        node: Node,
        schema: Schema,
        tables: Tables,
        tracks_now: Callable[[], bool],
        outbox: tuple[Table, Relay] | None,
    ) -> None:
        self.node = node
        self._schema = schema
        self._tracks_now = tracks_now
        self.tables = tables
        self.catalog = Catalog()
        self.outbox = outbox[0] if outbox else None
        self._relay = outbox[1] if outbox else None
        self._closed = False
        WATCHERS[self._dialect] = (*WATCHERS.get(self._dialect, ()), self)

    def close(self) -> None:
        self._closed = True
        WATCHERS[self._dialect] = tuple(w for w in WATCHERS[self._dialect] if w is not self)

    def unit(self, connection: Connection) -> ConnectionUnit:
        """The connection's transaction, which the caller is about to use."""
        key = _key(connection)
        unit = self._units.get(key)
        if unit is None:
            run(functools.partial(join_fleet, self.node))
            unit = ConnectionUnit(
                self.node, self._relay, connection.engine.pool, autocommit=_autocommits(connection)
            )
            self._units[key] = unit
        for each in (unit, *unit.companions):
            if each.open:
                each.use()
        return unit

    def unit_if_watched(self, connection: Connection) -> ConnectionUnit | None:
        """A transaction under way is followed to its end, though the watcher has closed."""
        over = self._closed or self.node.closed
        return None if over and _key(connection) not in self._units else self.unit(connection)

    def take_unit(self, connection: Any) -> ConnectionUnit | None:
        return self._units.pop(_key(connection), None)

    def end_if_committed(self, connection: Connection) -> None:
        """Autocommit, or SQLite's RELEASE of a savepoint that no transaction is around."""
        unit = self._units.get(_key(connection))
        if unit and unit.writing and not unit.writes and _has_committed(connection, unit):
            unit.autocommit = True
            channel = AlchemyChannel(connection, self)
            try:
                channel.post(unit)
                if channel.vendor == "sqlite" and _sqlite_has_begun(connection):
                    # The driver has begun a transaction for the outbox's row.
                    connection.connection.commit()
            finally:
                channel.end(committed=True)

    def _before_execute(
        self, connection: Connection, statement: Any, many: Any, one: Any, options: Any
    ) -> tuple[Any, Any, Any]:
        dml = None if "tiered_own" in options else dml_in(statement)
        if dml and self._tracks_now():
            concerned = dml[1] in self._schema.rules or self._schema.referrers(dml[1])
            if concerned and (unit := self.unit_if_watched(connection)):
                channel = AlchemyChannel(connection, self)
                write = Write(channel, self._schema, dml, many or [one], options)
                statement = write.before(statement)
                unit.writes[statement] = write
        return statement, many, one

    def _after_execute(
        self, connection: Connection, statement: Any, many: Any, one: Any, options: Any, result: Any
    ) -> None:
        unit = None if "tiered_own" in options else self._units.get(_key(connection))
        if unit and unit.writes and (write := unit.writes.pop(statement, None)):
            try:
                write.after(result)
            except BaseException:
                write.widen("")  # The rows are written, and the caller may commit them.
                raise
            self.end_if_committed(connection)

    def _before_statement(
        self, connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
    ) -> None:
        if _is_own(context) or not (unit := self.unit_if_watched(connection)):
            return
        channel = AlchemyChannel(connection, self)
        each = many and context.execute_style is ExecuteStyle.EXECUTEMANY
        parameters = None if context and context.no_parameters else values if each else [values]
        built = unit.writes.get(getattr(context, "invoked_statement", None))
        steps = steps_of(sql, channel.vendor)
        if load := current_load(self.node):
            note_reads(load, channel, steps, parameters)
        execution = Execution(channel, steps, parameters, tracks=self._tracks_now(), built=built)
        execution.before()
        unit.executions[id(cursor)] = execution

    def _after_statement(
        self, connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
    ) -> None:
        unit = None if _is_own(context) else self._units.get(_key(connection))
        if unit and (execution := unit.executions.pop(id(cursor), None)):
            execution.after(cursor.rowcount)
            self.end_if_committed(connection)

    def _statement_failed(self, context: Any) -> None:
        connection = context.connection
        if connection is None or not (unit := self._units.get(_key(connection))):
            return
        while unit.executions:
            unit.executions.popitem()[1].failed(context.original_exception)
        while unit.writes:
            unit.writes.popitem()[1].failed()
        if unit.autocommit and unit.writing:
            self.take_unit(connection)
            unit.in_doubt()

    def _before_commit(self, connection: Connection, *two_phase: object) -> None:
        if not connection.invalidated and (unit := self._units.get(_key(connection))):
            try:
                AlchemyChannel(connection, self).post(unit)
            except BaseException as error:
                # SQLAlchemy now takes the transaction for ended, and would not roll it back.
                connection.invalidate(error)
                raise

    def _commit(
        self, commit: Callable[..., None], connection: Any, *rest: Any, **more: Any
    ) -> None:
        unit = self._units.pop(_key(connection), None)
        try:
            commit(connection, *rest, **more)
        except BaseException:
            if unit:
                unit.in_doubt()
            raise
        if unit:
            run(unit.committed)

    def _returned(self, connection: Any, record: object, state: Any) -> None:
        if not state.asyncio_safe:  # An async one that was dropped: the driver gets no call.
            self._roll_back(lambda _: None, connection)

    def _roll_back(
        self, end: Callable[..., None], connection: Any, *rest: Any, **more: Any
    ) -> None:
        unit = self._units.pop(_key(connection), None)
        try:
            end(connection, *rest, **more)
        finally:
            if unit and unit.autocommit and unit.writing:
                unit.in_doubt()
            elif unit:
                unit.rolled_back()


# By dialect, which an engine shares with its `execution_options()` copies and its async front.
WATCHERS: weakref.WeakKeyDictionary[Any, tuple[Watcher, ...]] = weakref.WeakKeyDictionary()
_HOOKED: weakref.WeakKeyDictionary[Any, list[Watcher]] = weakref.WeakKeyDictionary()


def _key(connection: Any) -> int:
    """Takes SQLAlchemy's connection, the pool's or the driver's."""
    if isinstance(connection, Connection):
        if connection.closed or connection.invalidated:
            return 0
        connection = connection.connection
    return id(getattr(connection, "dbapi_connection", connection))


def _is_own(context: Any) -> bool:
    return context is not None and "tiered_own" in context.execution_options


def _autocommits(connection: Connection) -> bool:
    driver: Any = connection.connection.driver_connection
    if hasattr(driver, "get_autocommit"):  # MySQL's drivers.
        return bool(driver.get_autocommit())
    return getattr(driver, "autocommit", 0) is True or connection._is_autocommit_isolation()


def _has_committed(connection: Connection, unit: ConnectionUnit) -> bool:
    if connection.dialect.name != "sqlite":
        return unit.autocommit
    # Its driver sends BEGIN only ahead of the first write.
    return not _sqlite_has_begun(connection) and (unit.autocommit or unit.has_written)


def _sqlite_has_begun(connection: Connection) -> bool:
    return getattr(connection.connection.driver_connection, "in_transaction", True)
