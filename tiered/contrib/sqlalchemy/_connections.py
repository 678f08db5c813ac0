"""Leads an engine's statements and transactions through an `Interceptor`.

SQLAlchemy has no event for "the database has committed": a session's `after_commit` also fires for
savepoints and for transactions that another owns, and not when the commit raises. So the engine's
dialect is wrapped where it calls the driver. That also costs a statement less than events do.
"""

import asyncio
import contextlib
import operator
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import (
    Engine,
    NullPool,
    QueuePool,
    SingletonThreadPool,
    StaticPool,
    create_engine,
    event,
)
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.engine.interfaces import ExecuteStyle
from sqlalchemy.util import greenlet_spawn

from tiered._base.runtime import BLOCKING
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.raw_connection import SideConnection
from tiered.contrib._sql.results import Results
from tiered.contrib._sql.sources import scope_by
from tiered.contrib._sql.text.settings import LISTENERS
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib.sqlalchemy._results import answer
from tiered.contrib.sqlalchemy._running import run

T = TypeVar("T")

# By dialect, which an engine shares with its `execution_options()` copies and its async front.
WATCHED: weakref.WeakValueDictionary[Any, "WatchedEngine"] = weakref.WeakValueDictionary()


def scope_of(schemas: Any) -> str:
    """A `schema_translate_map` as text, without the "_none" that SQLAlchemy adds to it."""
    pairs = schemas and sorted((a or "", b or "") for a, b in schemas.items() if a != "_none")
    return scope_by(schemas, repr(pairs)) if pairs else ""


class EngineDatabase(Database):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine, self.key, url = engine, self, engine.url
        self.vendor = "mysql" if engine.name == "mariadb" else engine.name
        query = sorted(pair for pair in url.query.items() if "pass" not in pair[0])
        self.address = repr((engine.name, url.username, url.host, url.port, url.database, query))
        self.catalog_name = url.database or ""
        self.label = f"the database {self.catalog_name!r} on {url.host or 'this host'}"

    def connect(self) -> SideConnection:
        return _SideConnection(self)

    def is_open_to_threads(self) -> bool:
        """An in-memory SQLite is another connection's, and so is the one of a static pool."""
        url, pool = self.engine.url, self.engine.pool
        in_memory = ":memory:" in (url.database or ":memory:") or url.query.get("mode") == "memory"
        is_shared = isinstance(pool, StaticPool | SingletonThreadPool)
        return self.vendor != "sqlite" or not (in_memory or is_shared)


def database_of(engine: Engine) -> EngineDatabase:
    dialect: Any = engine.dialect
    # On the dialect, so that it lives as long as the engine and no longer.
    if not (database := WATCHED.get(dialect) or vars(dialect).get("tiered_database")):
        database = dialect.tiered_database = EngineDatabase(engine)
    return database


class WatchedEngine(EngineDatabase):
    """An engine whose dialect is wrapped for good, as another thread may be calling a wrapper."""

    # Replaced, never changed.
    trackers: tuple[Tracker, ...] = ()
    results: tuple[Results, ...] = ()

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        dialect = engine.dialect
        # By the driver's connection, since that is what a transaction belongs to.
        self._interceptors: dict[int, _Interceptor] = {}
        WATCHED[dialect] = self
        event.listen(engine.pool, "checkout", self._checked_out)
        event.listen(engine.pool, "reset", self._returned)
        wrappers: dict[str, Any] = {
            "do_execute": self._execute,
            "do_executemany": partial(self._execute, many=True),
            "do_execute_no_params": self._execute_plainly,
            "do_begin": self._begin,
            "do_commit": self._commit,
            "do_rollback": self._roll_back,
            "do_close": self._close,
            "do_terminate": self._close,
            "do_prepare_twophase": partial(self._two_phase, "prepare"),
            "do_commit_twophase": partial(self._two_phase, "commit"),
            "do_rollback_twophase": partial(self._two_phase, "rollback"),
        }
        for name, wrapper in wrappers.items():
            setattr(dialect, name, partial(wrapper, getattr(dialect, name)))

    @property
    def may_choose(self) -> bool:  # type: ignore[override]
        """Any other pool hands one caller's connection to the next, so its `creator` cannot."""
        if not isinstance(pool := self.engine.pool, NullPool):
            return False
        is_own = getattr(pool._creator, "__module__", "") != create_engine.__module__
        return is_own or bool(self.engine.dialect.dispatch.do_connect)

    @property
    def doubts_listeners(self) -> bool:
        """Whether a listener may choose a tenant. SQLite has no schemas, roles or settings."""
        return self.vendor != "sqlite" and any(each.sources.is_strict for each in self.trackers)

    def interceptor(self, pooled: Any) -> "_Interceptor":
        """The interceptor of a connection that the pool has handed out, made if need be."""
        adapter = pooled.dbapi_connection
        if (interceptor := self._interceptors.get(id(adapter))) is None:
            interceptor = self._interceptors[id(adapter)] = _Interceptor(
                self, pooled.driver_connection, adapter
            )
        return interceptor

    def known(self, pooled: Any) -> "_Interceptor | None":
        """The interceptor that the pool's or the driver's connection has already."""
        return self._interceptors.get(id(getattr(pooled, "dbapi_connection", pooled)))

    def _checked_out(self, adapter: Any, record: Any, pooled: Any) -> None:
        if self.trackers:
            self.interceptor(pooled)

    def _returned(self, adapter: Any, record: object, state: Any) -> None:
        if not state.asyncio_safe:  # An async one that was dropped: the driver gets no call.
            self._close(lambda _: None, adapter)

    def _execute_plainly(self, execute: Any, cursor: Any, sql: str, context: Any = None) -> None:
        self._execute(lambda c, text, _, x: execute(c, text, x), cursor, sql, None, context)

    def _execute(
        self,
        execute: Any,
        cursor: Any,
        sql: str,
        given: Any,
        context: Any = None,
        many: bool = False,
    ) -> None:
        def run(text: str) -> None:
            execute(cursor, text, given, context)

        connection = context and context.root_connection
        interceptor = connection and self.known(connection.connection)
        # The dialect's own first statements are in no transaction.
        if not interceptor and self.trackers and connection and connection.in_transaction():
            interceptor = self.interceptor(connection.connection)
        if not interceptor:
            return run(sql)
        options = context.execution_options
        scope = scope_of(options.get("schema_translate_map"))
        runs = given if many or given is None else [given]
        call = Call(cursor, sql, runs, scope, not options.get("stream_results"))
        interceptor.isolation.of_orm = options.get("isolation_level", "")
        follow = partial(interceptor.execute, call, run)
        if not any(r.tables and answer(r, interceptor, call, follow) for r in self.results):
            follow()
        if context.execute_style is ExecuteStyle.INSERTMANYVALUES:
            context.fetchall_for_returning = lambda given: (
                given if call.cursor is cursor else call.cursor
            ).fetchall()
        elif call.cursor is not cursor and context.cursor is cursor:
            context.cursor = call.cursor
        return None

    def _begin(self, begin: Any, pooled: Any) -> None:
        begin(pooled)
        if self.trackers:
            interceptor, events = self.interceptor(pooled), self.engine.dispatch
            # An engine's `isolation_level` option is set by a listener of SQLAlchemy's own.
            modules = {getattr(each, "__module__", "") for each in events.engine_connect}
            if events.begin or modules - {DefaultDialect.__module__}:
                interceptor.note_listeners()
            if interceptor.in_transaction():
                interceptor.begin()

    def _commit(self, commit: Any, pooled: Any) -> None:
        if (interceptor := self.known(pooled)) is None:
            commit(pooled)
            return
        try:
            interceptor.commit(partial(commit, pooled))
        finally:
            # The outbox has failed, and SQLAlchemy will not roll back.
            if interceptor.transactions:
                with contextlib.suppress(Exception):
                    interceptor.roll_back(pooled.rollback)

    def _roll_back(self, roll_back: Any, pooled: Any) -> None:
        interceptor = self.known(pooled)
        interceptor.roll_back(partial(roll_back, pooled)) if interceptor else roll_back(pooled)

    def _close(self, close: Any, adapter: Any) -> None:
        interceptor = self._interceptors.pop(id(adapter), None)
        interceptor.roll_back(partial(close, adapter)) if interceptor else close(adapter)

    def _two_phase(self, phase: str, run: Any, connection: Any, *rest: Any, **more: Any) -> None:
        interceptor = self.interceptor(connection.connection)
        if phase == "prepare":
            interceptor.write_outbox()
        ends = {"commit": interceptor.commit, "rollback": interceptor.roll_back}
        # A commit may prepare first, which comes here again.
        outer, interceptor.in_two_phases = interceptor.in_two_phases, True
        try:
            ends.get(phase, operator.call)(partial(run, connection, *rest, **more))
        finally:
            interceptor.in_two_phases = outer
        if phase == "commit" and (more.get("recover") or any(rest[2:])):
            interceptor.commit_prepared()


class _Interceptor(Interceptor):
    needs_login_check = True
    database: WatchedEngine

    def __init__(self, database: WatchedEngine, driver: Any, adapter: Any) -> None:
        self.dialect = database.engine.dialect
        self.style = self.dialect.paramstyle
        super().__init__(database, driver, adapter)

    def cursor(self) -> Any:
        return self._adapter.cursor()

    def run(self, flow: Any) -> None:
        run(flow)

    def note_listeners(self) -> None:
        if self.database.doubts_listeners:
            self.choose(self.settings.put(LISTENERS, "run", local=True), by_listener=True)

    def starves_a_load(self) -> bool:
        pool = self.database.engine.pool
        limited = isinstance(pool, QueuePool) and pool._max_overflow >= 0
        return limited and not pool.checkedin() and pool.overflow() >= pool._max_overflow  # type: ignore[attr-defined]


class _SideConnection(SideConnection):
    """Has a pool of its own: an async engine's connections belong to the application's loop.

    It connects at its first query.
    """

    def __init__(self, database: EngineDatabase) -> None:
        self._engine = engine = database.engine
        self.vendor, self.style = database.vendor, engine.dialect.paramstyle
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pooled: Any = None

    def cursor(self) -> Any:
        if self._pooled is None:
            self._pool = self._engine.pool.recreate()
            self._pooled = self._pool.connect()
            adapter = self._pooled.dbapi_connection
            self._engine.dialect.set_isolation_level(adapter, "AUTOCOMMIT")
        return self._pooled.cursor()

    def close(self) -> None:
        try:
            if self._pooled is not None:
                self._call(self._pooled.close)
                self._call(self._pool.dispose)
        finally:
            if self._loop:
                self._loop.close()

    def _run(self, sql: str, values: tuple[Any, ...]) -> list[Any]:
        return self._call(partial(super()._run, sql, values))

    def _call(self, function: Callable[[], T]) -> T:
        if not self._engine.dialect.is_async:
            return function()
        self._loop = self._loop or asyncio.new_event_loop()
        step = greenlet_spawn(function)
        if not BLOCKING.stalls_a_loop():
            return self._loop.run_until_complete(step)
        with ThreadPoolExecutor(1) as thread:  # One thread cannot run two loops.
            return thread.submit(self._loop.run_until_complete, step).result()
