"""Answers a queryset from the cache, before Django opens a connection or a cursor for it."""

import functools
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.constants import MULTI, SINGLE

from tiered.contrib._sql.results import MOST_ROWS, Fetch, Results
from tiered.contrib._sql.sources import DataSource
from tiered.contrib.django._compiled import Statement, compiled
from tiered.contrib.django._connections import wrap
from tiered.contrib.django._interceptor import (
    database_of,
    interceptor_of,
    known_interceptor,
    scope_of,
)
from tiered.contrib.django._models import table_name

# By alias.
RESULTS: dict[str, Results] = {}


@functools.cache
def install() -> None:
    wrap(SQLCompiler, "execute_sql", _execute)


def _execute(
    execute: Any,
    compiler: Any,
    result_type: Any = MULTI,
    chunked_fetch: bool = False,
    *rest: Any,
    **more: Any,
) -> Any:
    connection, model = compiler.connection, compiler.query.model
    results = RESULTS.get(connection.alias)
    run = functools.partial(execute, compiler, result_type, chunked_fetch, *rest, **more)
    if not (results and model and _table_of(model) in results.tables) or chunked_fetch:
        return run()
    if result_type not in (MULTI, SINGLE) or connection.needs_rollback:
        return run()
    try:
        statement = compiled(compiler)
    except EmptyResultSet:
        return iter([]) if result_type == MULTI else None
    compiler.as_sql = lambda: statement[:2]  # Once is enough.
    try:
        return _answer(results, connection, statement, result_type, run)
    finally:
        del compiler.as_sql


def _answer(results: Results, connection: Any, statement: Statement, kind: str, run: Any) -> Any:
    def connect() -> Any:
        connection.close_if_health_check_failed()
        connection.ensure_connection()
        return interceptor_of(connection)

    # What `connection_created` handlers set shows only once there is a connection.
    interceptor = connect() if results.has_settings() else known_interceptor(connection)
    scope = scope_of(connection)
    source = (
        interceptor.source(scope)
        if interceptor
        else DataSource(database_of(connection.alias), scope)
    )
    query = statement.spelling and results.query(statement.sql, source, connect)
    if query and not interceptor and (interceptor := known_interceptor(connection)):
        source = interceptor.source(scope)
    if not (
        key := query and results.key(query, f"{kind}{statement.spelling}", source, interceptor)
    ):
        return run()
    large = []

    def fetch() -> Any:
        found = run()
        rows = (found,) if kind == SINGLE else tuple(row for chunk in found for row in chunk)
        if len(rows) <= MOST_ROWS and connect().source(scope) == source:
            return rows
        large.append(rows)
        return None

    rows = Fetch(results.node, fetch, interceptor).result(query, key)
    rows = large[0] if rows is None else rows
    return rows[0] if kind == SINGLE else [rows]


@functools.lru_cache(maxsize=4096)
def _table_of(model: Any) -> str:
    return table_name(model).lower()
