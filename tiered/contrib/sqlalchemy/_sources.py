"""The databases, schemas and settings behind what a loader is given."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from tiered.contrib._sql.sources import DataSource
from tiered.contrib._sql.text.settings import LISTENERS
from tiered.contrib.sqlalchemy._connections import WATCHED, EngineDatabase, scope_of
from tiered.contrib.sqlalchemy._sessions import connections_of, has_listeners

# An object with more attributes is no repository or service that keeps a session.
_MOST_ATTRIBUTES = 32
_MAP = "schema_translate_map"
_SYNC = {
    AsyncSession: "sync_session",
    AsyncEngine: "sync_engine",
    AsyncConnection: "sync_connection",
}
_KNOWN = (Session, Engine, Connection, *_SYNC, scoped_session, async_scoped_session, sessionmaker)


def sources_of(held: Iterable[Any], *, nested: bool = False) -> Iterator[DataSource]:
    for each in held:
        kind = _kind(type(each))  # type: ignore[arg-type]
        if kind is Session:
            yield from _of_session(each)
        elif kind is Engine or kind is Connection:
            yield _source(each, {})
        elif kind and not (nested and kind is object):
            yield from sources_of(_inside(each, kind), nested=True)


def _inside(held: Any, kind: type) -> Iterable[Any]:
    if kind in _SYNC:
        return [getattr(held, _SYNC[kind])]
    if kind is sessionmaker:
        return [held.kw.get("bind")]
    if kind is not object:
        with contextlib.suppress(RuntimeError):  # Outside its scope, such as Flask's context.
            return [held.registry() if held.registry.has() else held.session_factory]
        return ()
    attributes = object.__getattribute__(held, "__dict__")
    if state := attributes.get("_sa_instance_state"):
        return [state.session]
    return list(attributes.values()) if len(attributes) <= _MOST_ATTRIBUTES else ()


def _source(bind: Any, options: Any, *, has_listeners: bool = False) -> DataSource:
    scope = scope_of(options[_MAP] if _MAP in options else bind.get_execution_options().get(_MAP))
    if not (database := WATCHED.get(bind.dialect)):
        # On the dialect, so that it lives as long as the engine and no longer.
        if not (unwatched := vars(bind.dialect).get("tiered_database")):
            unwatched = bind.dialect.tiered_database = EngineDatabase(bind.engine)
        return DataSource(unwatched, scope)
    live = isinstance(bind, Connection) and not (bind.closed or bind.invalidated)
    interceptor = database.known(bind.connection) if live else None
    source = interceptor.source(scope) if interceptor else DataSource(database, scope)
    if has_listeners and database.vendor != "sqlite" and LISTENERS not in source.settings.local:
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


@functools.lru_cache(maxsize=1024)
def _kind(kind: type) -> type | None:
    """By type, since `isinstance` would wake a lazy object."""
    plain = kind.__dictoffset__ and not issubclass(kind, type)
    return next((each for each in _KNOWN if issubclass(kind, each)), object if plain else None)
