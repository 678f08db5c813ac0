"""Leads the statements and transactions of Django's connections through a `Channel`.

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
from tiered.contrib._sql.watcher import Watcher
from tiered.contrib.django._channel import WATCHERS, channel_of, known_channel
from tiered.contrib.django._instances import dated


def watch(alias: str, watcher: Watcher) -> None:
    _install()
    WATCHERS[alias] = (*(each for each in WATCHERS.get(alias, ()) if not each.node.closed), watcher)


def unwatch(alias: str, watcher: Watcher) -> None:
    WATCHERS[alias] = tuple(each for each in WATCHERS[alias] if each is not watcher)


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
    channel = known_channel(connection)
    cursor = make(connection, name)
    if channel is None or channel.driver is not connection.connection:
        if (channel := channel_of(connection)) is None:
            return cursor
        if (
            channel.vendor == "postgresql"
        ):  # Only now does the driver make cursors that report COPY.
            cursor.close()
            cursor = make(connection, name)
    channel.hold_the_pool()
    cursor.__class__, cursor.tiered_channel = _watched(type(cursor)), channel  # type: ignore[arg-type]
    return cursor


@functools.cache
def _watched(base: Any) -> type:
    """Below the application's `execute_wrapper`s, where the statement is final."""

    class Watched(base):  # type: ignore[misc]
        def _execute(self, sql: Any, params: Any, *rest: Any) -> Any:
            runs = None if params is None else [params]
            return _follow(self, sql, runs, lambda text: base._execute(self, text, params, *rest))

        def _executemany(self, sql: Any, param_list: Any, *rest: Any) -> Any:
            runs = param_list if param_list is None else list(param_list)
            return _follow(self, sql, runs, lambda text: base._executemany(self, text, runs, *rest))

        def callproc(self, procname: str, *rest: Any, **more: Any) -> Any:
            sql = f"{'SELECT' if self.db.vendor == 'postgresql' else 'CALL'} {procname}()"
            return _follow(self, sql, None, lambda _: base.callproc(self, procname, *rest, **more))

        @property
        def executescript(self) -> Any:
            run = self.cursor.executescript
            return lambda script: _follow(self, script, None, run)

    Watched.__name__ = Watched.__qualname__ = base.__name__
    return Watched


def _follow(wrapper: Any, sql: Any, runs: Any, run: Callable[[Any], Any]) -> Any:
    connection, cursor = wrapper.db, wrapper.cursor
    if type(cursor) is Replay:
        cursor = wrapper.cursor = cursor.real
    channel = wrapper.tiered_channel
    if connection.needs_rollback or channel.driver is not connection.connection:
        return run(sql)  # Django or the driver refuses it.
    if type(text := sql) is not str:
        text, run = text_of(sql, cursor), partial(lambda run, _: run(sql), run)
    scope = getattr(connection, "schema_name", "")  # Of django-tenants.
    if scope and text.startswith("SET search_path"):  # It sends this for each cursor.
        return run(sql)
    call = Call(cursor, text, runs, scope, not getattr(cursor, "name", None))
    result = channel.execute(call, run)
    wrapper.cursor = call.cursor
    return call.cursor if result is cursor else result


def _commit(commit: Any, connection: Any) -> None:
    # In an atomic block Django refuses, and the transaction goes on.
    if (channel := known_channel(connection)) and not connection.in_atomic_block:
        channel.commit(partial(commit, connection))
    else:
        commit(connection)


def _roll_back(roll_back: Any, connection: Any) -> None:
    if (channel := known_channel(connection)) and not connection.in_atomic_block:
        channel.roll_back(partial(roll_back, connection))
    else:
        roll_back(connection)


def _close(close: Any, connection: Any) -> None:
    channel = known_channel(connection)
    close(connection) if channel is None else channel.close(partial(close, connection))


def _set_autocommit(
    change: Any, connection: Any, autocommit: bool, *rest: Any, **more: Any
) -> None:
    channel = known_channel(connection)
    left = {}
    # Django runs the `on_commit` hooks inside this call, and they may begin a transaction.
    if channel and autocommit and not (connection.autocommit or connection.in_atomic_block):
        left, channel.units = channel.units, {}
    try:
        change(connection, autocommit, *rest, **more)
    finally:
        for unit in left.values():  # SQLite and MySQL commit a transaction that is still open.
            unit.in_doubt()
    if not autocommit and (channel := channel_of(connection)):
        channel.begin()
