"""The databases, schemas and settings behind what a loader is given."""

from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.sources import DataSource
from tiered.contrib._sql.text.settings import LISTENERS
from tiered.contrib.sqlalchemy._connections import WATCHED, WatchedEngine, database_of, scope_of
from tiered.contrib.sqlalchemy._sessions import connections_of, has_listeners

_MAP = "schema_translate_map"


def sources_of(binds: Iterable[Any]) -> Iterator[DataSource]:
    for each in binds:
        yield from _of_session(each) if isinstance(each, Session) else [_source(each, {})]


def uses(binds: Iterable[Any], interceptor: Any) -> bool:
    """Whether one of these sessions and connections has the interceptor's connection."""
    taken = [c for b in binds for c in (connections_of(b) if isinstance(b, Session) else [b])]
    return any(_interceptor_of(each) is interceptor for each in taken)


def _interceptor_of(bind: Any) -> Interceptor | None:
    database = WATCHED.get(bind.dialect)
    live = isinstance(bind, Connection) and not (bind.closed or bind.invalidated)
    return database.known(bind.connection) if database and live else None


def _source(bind: Any, options: Any, *, has_listeners: bool = False) -> DataSource:
    scope = scope_of(options[_MAP] if _MAP in options else bind.get_execution_options().get(_MAP))
    if not isinstance(database := database_of(bind.engine), WatchedEngine):
        return DataSource(database, scope)
    interceptor = _interceptor_of(bind)
    source = interceptor.source(scope) if interceptor else DataSource(database, scope)
    if has_listeners and database.doubts_listeners and LISTENERS not in source.settings.local:
        return source._replace(settings=source.settings.put(LISTENERS, "to run"))
    return source


def _of_session(session: Session) -> Iterator[DataSource]:
    state = vars(session)
    several = state.get("binds") or state.get("_Session__binds")  # Its name before 2.1.
    binds = list(several.values()) if several else []
    try:  # noqa: SIM105 - each hit comes here.
        binds.append(session.get_bind())
    except Exception:
        pass  # It has no bind for all models, or its override needs to be told one.
    # Settings, and `session.connection(execution_options=...)`, show only on the connection.
    taken = {connection.engine: connection for connection in connections_of(session)}
    for bind in {**dict(zip(binds, binds, strict=True)), **taken}.values():
        yield _source(
            bind, state.get("execution_options") or {}, has_listeners=has_listeners(session)
        )
