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

from tiered._engine.node import Node
from tiered._engine.transactions import Transaction
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.statements import Effect, effect_of
from tiered.contrib._sql.unit import Unit, join_fleet, use
from tiered.contrib.sqlalchemy._models import Schema
from tiered.contrib.sqlalchemy._running import OWN, run
from tiered.contrib.sqlalchemy._writes import Write, dml_in


class ConnectionUnit(Unit):
    def __init__(self, node: Node, relay: Relay | None, *, autocommit: bool) -> None:
        super().__init__(node, relay)
        # The driver commits each statement, and no BEGIN has been sent by hand.
        self.autocommit = autocommit
        # `writing` may come earlier, from a session's objects or from `announce`.
        self.has_written = False
        # What else a session that runs on it has read from.
        self.companions: list[Transaction] = []
        # Under way, by statement: a column's default may run statements of its own.
        self.writes: dict[Any, Write] = {}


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
        event.listen(engine, "begin", self.unit)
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
        tracks_now: Callable[[], bool],
        outbox: tuple[Table, Relay] | None,
    ) -> None:
        self.node = node
        self._schema = schema
        self._tracks_now = tracks_now
        self._table = outbox[0] if outbox else None
        self._relay = outbox[1] if outbox else None
        self._closed = False
        WATCHERS[self._dialect] = (*WATCHERS.get(self._dialect, ()), self)

    def close(self) -> None:
        self._closed = True
        WATCHERS[self._dialect] = tuple(w for w in WATCHERS[self._dialect] if w is not self)

    def unit(self, connection: Connection) -> ConnectionUnit | None:
        """The connection's transaction, which the caller is about to use."""
        key = _key(connection)
        unit = self._units.get(key)
        if unit is None:
            if self._closed or self.node.closed:
                return None
            run(functools.partial(join_fleet, self.node))
            driver = connection.connection.dbapi_connection
            autocommit = getattr(driver, "autocommit", 0) is True
            autocommit |= connection._is_autocommit_isolation()
            unit = self._units[key] = ConnectionUnit(self.node, self._relay, autocommit=autocommit)
        for each in (unit, *unit.companions):
            if each.open:
                use(each)
        return unit

    def end_if_committed(self, connection: Connection, unit: ConnectionUnit) -> None:
        """Autocommit, or SQLite's RELEASE of a savepoint that no transaction is around."""
        if unit.writing and _has_committed(connection, unit):
            try:
                self._post(connection, unit)
                if connection.dialect.name == "sqlite":
                    # The driver may have begun a transaction for the outbox's row.
                    connection.connection.commit()
            finally:
                self._units.pop(_key(connection), None)
                run(unit.committed)

    def _before_execute(
        self, connection: Connection, statement: Any, many: Any, one: Any, options: Any
    ) -> tuple[Any, Any, Any]:
        dml = None if "tiered_own" in options else dml_in(statement)
        if dml and self._tracks_now():
            concerned = dml[1] in self._schema.rules or self._schema.referrers(dml[1])
            if concerned and (unit := self.unit(connection)):
                write = Write(unit, self._schema, connection, dml, many or [one], options)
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
            self.end_if_committed(connection, unit)

    def _before_statement(
        self, connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
    ) -> None:
        if not _is_own(context) and (unit := self.unit(connection)):
            effect, _ = effect_of(sql)
            unit.will_run(effect)
            unit.has_written |= effect is Effect.WRITE

    def _after_statement(
        self, connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
    ) -> None:
        unit = None if _is_own(context) else self._units.get(_key(connection))
        if unit and getattr(context, "invoked_statement", None) not in unit.writes:
            effect, savepoint = effect_of(sql)
            unit.has_run(effect, savepoint)
            if effect is Effect.BEGIN:
                unit.autocommit = False
            if effect is Effect.COMMIT:
                del self._units[_key(connection)]
                run(unit.committed)
            else:
                self.end_if_committed(connection, unit)

    def _statement_failed(self, context: Any) -> None:
        connection = context.connection
        if connection is not None and not (connection.closed or connection.invalidated):
            unit = self._units.get(_key(connection))
            while unit and unit.writes:
                unit.writes.popitem()[1].failed()

    def _before_commit(self, connection: Connection, *two_phase: object) -> None:
        if not connection.invalidated and (unit := self._units.get(_key(connection))):
            try:
                self._post(connection, unit)
            except BaseException as error:
                # SQLAlchemy now takes the transaction for ended, and would not roll it back.
                connection.invalidate(error)
                raise

    def _post(self, connection: Connection, unit: Unit) -> None:
        if self._table is not None and (letters := unit.letters()):
            rows = [letter._asdict() for letter in letters]
            # The relay reads one table, whatever schema this connection's tenant has.
            options = {**OWN, "schema_translate_map": None}
            connection.execute(self._table.insert(), rows, execution_options=options)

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


def _has_committed(connection: Connection, unit: ConnectionUnit) -> bool:
    if connection.dialect.name != "sqlite":
        return unit.autocommit
    # Its driver sends BEGIN only ahead of the first write.
    begun = getattr(connection.connection.driver_connection, "in_transaction", True)
    return not begun and (unit.autocommit or unit.has_written)
