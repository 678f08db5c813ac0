"""Leads the statements and transactions of Django's connections through an `Interceptor`.

Signals and `on_commit` would not do: they miss bulk writes, `SET_NULL`, raw SQL, manual
transactions and a commit that raises. So a few methods of the base backend are wrapped, once.
"""

import functools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models.query import ModelIterable, RawModelIterable

from tiered.contrib._sql.cursors import Call, Replay, text_of
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib.django._instances import dating
from tiered.contrib.django._interceptor import (
    TRACKERS,
    database_of,
    every_tracker,
    interceptor_of,
    known_interceptor,
    scope_of,
)

# Django asks MySQL for its features on each new thread, perhaps in a loader that reads none of it.
_FEATURES = re.compile(r"\s*SELECT VERSION\(\),\s+@@sql_mode,")


def watch(alias: str, tracker: Tracker) -> None:
    _install()
    TRACKERS[alias] = (*(each for each in TRACKERS.get(alias, ()) if not each.node.closed), tracker)


def unwatch(alias: str, tracker: Tracker) -> None:
    TRACKERS[alias] = tuple(each for each in TRACKERS[alias] if each is not tracker)


@functools.cache
def _install() -> None:
    # Below the application's `execute_wrapper`s, where the statement is final.
    CursorWrapper._execute = _executing(CursorWrapper._execute, many=False)
    CursorWrapper._executemany = _executing(CursorWrapper._executemany, many=True)
    CursorWrapper.executescript = property(_script_runner)
    BaseDatabaseWrapper.cursor = _making(BaseDatabaseWrapper.cursor)
    wrap(CursorWrapper, "callproc", _call)
    wrap(BaseDatabaseWrapper, "commit", partial(_end, "commit"))
    wrap(BaseDatabaseWrapper, "rollback", partial(_end, "roll_back"))
    wrap(BaseDatabaseWrapper, "close", _close)
    wrap(BaseDatabaseWrapper, "set_autocommit", _set_autocommit)
    for iterable in (ModelIterable, RawModelIterable):
        iterable.__iter__ = dating(iterable.__iter__)
    if len(connections.settings) > 1:
        wrap(type(router), "db_for_read", _route)
        wrap(type(router), "db_for_write", _route)


def wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return around(original, self, *arguments, **options)

    setattr(owner, name, wrapped)


def _route(route: Any, *arguments: Any, **hints: Any) -> Any:
    """Django asks this for each query whose database the application has not named."""
    for tracker in every_tracker():
        tracker.sources.note_a_route(by_router=True)
    return route(*arguments, **hints)


def _executing(execute: Any, *, many: bool) -> Any:
    def wrapped(wrapper: Any, sql: Any, given: Any, *rest: Any) -> Any:
        runs = None if given is None else list(given) if many else [given]
        given = runs if many else given
        try:
            return _follow(wrapper, sql, runs, lambda text: execute(wrapper, text, given, *rest))
        except wrapper.db.Database.Error:  # From the driver, as tiered fetched rows or its state.
            with wrapper.db.wrap_database_errors:
                raise

    return wrapped


def _call(call: Any, wrapper: Any, procname: str, *rest: Any, **more: Any) -> Any:
    sql = f"{'SELECT' if wrapper.db.vendor == 'postgresql' else 'CALL'} {procname}()"
    return _follow(wrapper, sql, None, lambda _: call(wrapper, procname, *rest, **more))


def _script_runner(wrapper: Any) -> Any:
    run = wrapper.cursor.executescript  # Only SQLite's has it.
    return lambda script: _follow(wrapper, script, None, run)


def _follow(wrapper: Any, sql: Any, runs: Any, run: Callable[[Any], Any]) -> Any:
    connection, cursor = wrapper.db, wrapper.cursor
    if type(cursor) is Replay:
        cursor = wrapper.cursor = cursor.real
    if not TRACKERS.get(connection.alias) and connection.alias in connections.settings:
        for tracker in every_tracker():
            if tracker.node.loads():
                tracker.note_unwatched(database_of(connection.alias), str(sql), "format")
    if connection.needs_rollback or (interceptor := interceptor_of(connection)) is None:
        return run(sql)
    if interceptor.has_a_pool:
        interceptor.hold_the_pool()
    if type(text := sql) is not str:
        text, run = text_of(sql, cursor), partial(lambda run, _: run(sql), run)
    if interceptor.lets_pass(text):
        return run(sql)
    scope = scope_of(connection)
    # django-tenants sets the path for each cursor.
    if (scope and text.startswith("SET search_path")) or _FEATURES.match(text):
        return run(sql)
    call = Call(cursor, text, runs, scope, not getattr(cursor, "name", None))
    with interceptor.follow(call):
        result = run(call.sql)
    wrapper.cursor = call.cursor
    return call.cursor if result is cursor else result


def _making(make: Any) -> Any:
    @functools.wraps(make)
    def wrapped(connection: Any) -> Any:
        cursor = make(connection)
        is_new = not known_interceptor(connection) and interceptor_of(connection)
        if is_new and connection.vendor == "postgresql":
            cursor.close()  # Only the cursors that are made after the interceptor report COPY.
            return make(connection)
        return cursor

    return wrapped


def _end(how: str, end: Any, connection: Any) -> None:
    # In an atomic block Django refuses, and the transaction goes on.
    if (interceptor := known_interceptor(connection)) and not connection.in_atomic_block:
        getattr(interceptor, how)(partial(end, connection))
    else:
        end(connection)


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
