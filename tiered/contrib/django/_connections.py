"""Leads the statements and transactions of Django's connections through an `Interceptor`.

Signals and `on_commit` would not do: they miss bulk writes, `SET_NULL`, raw SQL, manual
transactions and a commit that raises. So a few methods of the base backend are wrapped, once.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.query import ModelIterable, RawModelIterable

from tiered.contrib._sql.cursors import Call, Replay, text_of
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib.django._instances import dated
from tiered.contrib.django._interceptor import TRACKERS, interceptor_of, known_interceptor


def watch(alias: str, tracker: Tracker) -> None:
    _install()
    TRACKERS[alias] = (*(each for each in TRACKERS.get(alias, ()) if not each.node.closed), tracker)


def unwatch(alias: str, tracker: Tracker) -> None:
    TRACKERS[alias] = tuple(each for each in TRACKERS[alias] if each is not tracker)


@functools.cache
def _install() -> None:
    wrap(BaseDatabaseWrapper, "_cursor", _cursor)
    wrap(BaseDatabaseWrapper, "commit", _commit)
    wrap(BaseDatabaseWrapper, "rollback", _roll_back)
    wrap(BaseDatabaseWrapper, "close", _close)
    wrap(BaseDatabaseWrapper, "set_autocommit", _set_autocommit)
    wrap(ModelIterable, "__iter__", dated)
    wrap(RawModelIterable, "__iter__", dated)


def wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return around(original, self, *arguments, **options)

    setattr(owner, name, wrapped)


def _cursor(make: Any, connection: Any, name: str | None = None) -> Any:
    interceptor = known_interceptor(connection)
    cursor = make(connection, name)
    if interceptor is None or interceptor.driver is not connection.connection:
        if (interceptor := interceptor_of(connection)) is None:
            return cursor
        if interceptor.vendor == "postgresql":  # Only its new cursors report COPY.
            cursor.close()
            cursor = make(connection, name)
    interceptor.hold_the_pool()
    cursor.__class__, cursor.tiered_interceptor = _watched(type(cursor)), interceptor  # type: ignore[arg-type]
    return cursor


@functools.cache
def _watched(base: Any) -> type:
    """Below the application's `execute_wrapper`s, where the statement is final."""

    class Watched(base):  # type: ignore[misc]
        def _execute(self, sql: Any, params: Any, *rest: Any) -> Any:
            runs = None if params is None else [params]
            return _as_django(
                self, sql, runs, lambda text: base._execute(self, text, params, *rest)
            )

        def _executemany(self, sql: Any, param_list: Any, *rest: Any) -> Any:
            runs = param_list if param_list is None else list(param_list)
            return _as_django(
                self, sql, runs, lambda sql: base._executemany(self, sql, runs, *rest)
            )

        def callproc(self, procname: str, *rest: Any, **more: Any) -> Any:
            sql = f"{'SELECT' if self.db.vendor == 'postgresql' else 'CALL'} {procname}()"
            return _follow(self, sql, None, lambda _: base.callproc(self, procname, *rest, **more))

        @property
        def executescript(self) -> Any:
            run = self.cursor.executescript
            return lambda script: _follow(self, script, None, run)

    Watched.__name__ = Watched.__qualname__ = base.__name__
    return Watched


def _as_django(wrapper: Any, sql: Any, runs: Any, run: Callable[[Any], Any]) -> Any:
    """The driver may raise while tiered fetches rows or asks for its state."""
    try:
        return _follow(wrapper, sql, runs, run)
    except wrapper.db.Database.Error:
        with wrapper.db.wrap_database_errors:
            raise


def _follow(wrapper: Any, sql: Any, runs: Any, run: Callable[[Any], Any]) -> Any:
    connection, cursor = wrapper.db, wrapper.cursor
    if type(cursor) is Replay:
        cursor = wrapper.cursor = cursor.real
    interceptor = wrapper.tiered_interceptor
    if connection.needs_rollback or interceptor.driver is not connection.connection:
        return run(sql)  # Django or the driver refuses it.
    if type(text := sql) is not str:
        text, run = text_of(sql, cursor), partial(lambda run, _: run(sql), run)
    scope = getattr(connection, "schema_name", "")  # Of django-tenants.
    if scope and text.startswith("SET search_path"):  # It sends this for each cursor.
        return run(sql)
    call = Call(cursor, text, runs, scope, not getattr(cursor, "name", None))
    result = interceptor.execute(call, run)
    wrapper.cursor = call.cursor
    return call.cursor if result is cursor else result


def _commit(commit: Any, connection: Any) -> None:
    # In an atomic block Django refuses, and the transaction goes on.
    if (interceptor := known_interceptor(connection)) and not connection.in_atomic_block:
        interceptor.commit(partial(commit, connection))
    else:
        commit(connection)


def _roll_back(roll_back: Any, connection: Any) -> None:
    if (interceptor := known_interceptor(connection)) and not connection.in_atomic_block:
        interceptor.roll_back(partial(roll_back, connection))
    else:
        roll_back(connection)


def _close(close: Any, connection: Any) -> None:
    interceptor = known_interceptor(connection)
    close(connection) if interceptor is None else interceptor.close(partial(close, connection))


def _set_autocommit(
    change: Any, connection: Any, autocommit: bool, *rest: Any, **more: Any
) -> None:
    interceptor = known_interceptor(connection)
    left = {}
    # Django runs the `on_commit` hooks inside this call, and they may begin a transaction.
    if interceptor and autocommit and not (connection.autocommit or connection.in_atomic_block):
        left, interceptor.transactions = interceptor.transactions, {}
    try:
        change(connection, autocommit, *rest, **more)
    finally:
        for transaction in left.values():  # SQLite and MySQL commit one that is still open.
            transaction.in_doubt()
    if not autocommit and (interceptor := interceptor_of(connection)):
        interceptor.begin()
    elif connection.settings_dict["OPTIONS"].get("pool"):
        interceptor_of(connection)  # Django has just connected: its COPY is to be followed again.
