"""Answers a query from the cache, in the place of the driver's cursor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.util import greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from tiered._base.errors import Overloaded
from tiered.contrib._sql.cursors import Call, Replay
from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.results import MOST_ROWS, Fetch, Query, Results, spelled
from tiered.contrib.sqlalchemy._running import await_


def answer(
    results: Results, interceptor: Interceptor, call: Call, execute: Callable[[], object]
) -> bool:
    """False if the query is not one to cache, and has not run."""
    if not call.is_plain or len(call.runs or ()) != 1:
        return False
    source = interceptor.source(call.scope)
    if not (query := results.query(call.sql, source, lambda: interceptor)):
        return False
    interceptor.check_the_login()
    parameters = spelled((call.runs or ())[0])
    if not (key := parameters and results.key(query, parameters, source, interceptor)):
        return False
    cursor, has_run = call.cursor, []

    def fetch() -> Any:
        has_run.append(execute())
        rows = call.rows(MOST_ROWS)
        return (
            None if rows is None else (tuple(tuple(c[:2]) for c in cursor.description), tuple(rows))
        )

    loader = Fetch(results.node, fetch, interceptor)
    result = _await_result(loader, query, key) if in_greenlet() else loader.result(query, key)
    if not has_run:
        columns, rows = result
        call.cursor = replay = Replay(cursor, rows, complete=True)
        description = [(*each, None, None, None, None, None) for each in columns]
        vars(replay).update(
            description=description, rowcount=-1 if interceptor.vendor == "sqlite" else len(rows)
        )
    return True


def _await_result(fetch: Fetch, query: Query, key: str) -> Any:
    try:
        load = partial(greenlet_spawn, fetch)
        result = await_(query.namespace.aget_or_load(key, load, **query.ttl))  # type: ignore[arg-type]
    except Overloaded:
        result = None
    return fetch.settle(result)
