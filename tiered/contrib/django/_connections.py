"""Follows the transactions and the statements on Django's connections.

Signals and `on_commit` would not do: they miss bulk writes, `SET_NULL`, raw SQL, manual
transactions and a commit that raises. So a few methods of the base backend are wrapped, once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models.sql import compiler as compilers

from tiered._base.runtime import BLOCKING, drive
from tiered._engine.node import Node
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.rules import BoundRule
from tiered.contrib._sql.statements import effect_of
from tiered.contrib._sql.unit import Unit, join_fleet, use
from tiered.contrib.django._outbox import post
from tiered.contrib.django._writes import Write, reached_by_the_database


class Watcher(Protocol):
    _node: Node

    def _relay_for(self, alias: str) -> Relay | None: ...

    def _rules_for(self, model: Any) -> list[tuple[Any, list[BoundRule]]]: ...


# By the alias of a database. The tuples are replaced, never changed.
WATCHERS: dict[str, tuple[Watcher, ...]] = {}


def watch(alias: str, watcher: Watcher) -> None:
    _install()
    WATCHERS[alias] = (*_watching(alias), watcher)


def unwatch(alias: str, watcher: Watcher) -> None:
    WATCHERS[alias] = tuple(each for each in _watching(alias) if each is not watcher)


def _watching(alias: str) -> list[Watcher]:
    return [each for each in WATCHERS.get(alias, ()) if not each._node.closed]


def unit_of(connection: Any, watcher: Watcher) -> Unit:
    """The open transaction, which the caller is about to use."""
    units: dict[Watcher, Unit] = vars(connection).setdefault("_tiered_units", {})
    if watcher not in units:
        drive(join_fleet(watcher._node, BLOCKING))
        units[watcher] = Unit(watcher._node, watcher._relay_for(connection.alias))
    use(units[watcher])
    return units[watcher]


@contextlib.contextmanager
def in_a_transaction(connection: Any) -> Iterator[None]:
    """A lone write gets one, so that its rows are read, written and posted as one step."""
    if connection.get_autocommit():
        with transaction.atomic(using=connection.alias):
            yield
    else:
        yield


@functools.cache
def _install() -> None:
    _wrap(CursorWrapper, "_execute_with_wrappers", _execute)
    _wrap(BaseDatabaseWrapper, "commit", _commit)
    _wrap(BaseDatabaseWrapper, "rollback", _roll_back)
    _wrap(BaseDatabaseWrapper, "close", _roll_back)
    _wrap(BaseDatabaseWrapper, "set_autocommit", _set_autocommit)
    for name in ("SQLInsertCompiler", "SQLUpdateCompiler", "SQLDeleteCompiler"):
        _wrap(getattr(compilers, name), "execute_sql", _write)
    if hasattr(compilers.SQLUpdateCompiler, "execute_returning_sql"):  # From Django 6.0 on.
        _wrap(compilers.SQLUpdateCompiler, "execute_returning_sql", _write_returning)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return around(original, self, *arguments, **options)

    setattr(owner, name, wrapped)


def _take_units(connection: Any) -> list[Unit]:
    return list(vars(connection).pop("_tiered_units", {}).values())


def _execute(execute: Any, cursor: Any, sql: Any, *rest: Any, **options: Any) -> Any:
    connection = cursor.db
    if connection.autocommit:
        return execute(cursor, sql, *rest, **options)
    units = [unit_of(connection, watcher) for watcher in _watching(connection.alias)]
    effect, savepoint = effect_of(sql if isinstance(sql, str) else "")
    for unit in units:
        unit.will_run(effect)
    result = execute(cursor, sql, *rest, **options)
    for unit in units:
        unit.has_run(effect, savepoint)
    return result


def _write(execute: Any, compiler: Any, *arguments: Any, **options: Any) -> Any:
    connection, query = compiler.connection, compiler.query
    concerned = _rules_for(connection, [query.model])
    deleting = isinstance(compiler, compilers.SQLDeleteCompiler)
    cascaded = _rules_for(connection, reached_by_the_database(query.model) if deleting else ())
    # An update with no values of its own only passes on to the parents' tables.
    passes_on = isinstance(compiler, compilers.SQLUpdateCompiler) and not query.values
    if not (concerned or cascaded) or passes_on:
        return execute(compiler, *arguments, **options)
    with in_a_transaction(connection):
        writes = [
            Write(unit_of(connection, watcher), model, rules, compiler)
            for watcher, model, rules in concerned
        ]
        result = execute(compiler, *arguments, **options)
        for write in writes:
            write.after(result, getattr(compiler, "returning_fields", None))
        for watcher, _, rules in cascaded if result else ():
            cause = "the database's own ON DELETE action changes its rows"
            unit_of(connection, watcher).declare(
                target for each in rules for target in each.rule.widened(cause)
            )
    return result


def _write_returning(execute: Any, compiler: Any, returning_fields: Any) -> Any:
    if returning_fields and compiler.connection.features.can_return_rows_from_update:
        return _write(execute, compiler, returning_fields)
    return execute(compiler, returning_fields)  # It calls `execute_sql`.


def _rules_for(
    connection: Any, models: Iterable[Any]
) -> list[tuple[Watcher, Any, list[BoundRule]]]:
    return [
        (watcher, *found)
        for model in models
        for watcher in _watching(connection.alias)
        for found in watcher._rules_for(model)
    ]


def _commit(commit: Any, connection: Any, *arguments: Any, **options: Any) -> None:
    if connection.in_atomic_block:  # Django refuses, and the transaction goes on.
        commit(connection, *arguments, **options)
        return
    for unit in list(vars(connection).get("_tiered_units", {}).values()):
        post(connection.alias, unit.letters())
    units = _take_units(connection)
    try:
        commit(connection, *arguments, **options)
    except BaseException:
        for unit in units:
            unit.in_doubt()
        raise
    for unit in units:
        drive(unit.committed(BLOCKING))


def _set_autocommit(
    set_autocommit: Any, connection: Any, autocommit: bool, *rest: Any, **more: Any
) -> None:
    try:
        set_autocommit(connection, autocommit, *rest, **more)
    finally:
        # With a transaction still open, SQLite and MySQL commit it.
        for unit in _take_units(connection) if connection.autocommit else ():
            unit.in_doubt()
    for watcher in () if autocommit else _watching(connection.alias):
        unit_of(connection, watcher)


def _roll_back(end: Any, connection: Any) -> None:
    try:
        end(connection)
    finally:
        if not connection.in_atomic_block or connection.closed_in_transaction:
            for unit in _take_units(connection):
                unit.rolled_back()
