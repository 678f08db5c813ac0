"""The database and the schemas behind what a loader is given, which its entries vary by."""

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import xxhash
from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session, sessionmaker

# An object with more attributes is no repository or service that keeps a session.
_MOST_ATTRIBUTES = 32
_STATE = "_sa_instance_state"
_DATABASES: weakref.WeakKeyDictionary[Engine, str] = weakref.WeakKeyDictionary()
# By node: the place of the first engine that an `Invalidator` was made with.
_USUAL: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def usual_place(node: object, engine: Engine | AsyncEngine | None) -> str | None:
    """Its entries have the plain keys, which `get` and `set` use."""
    if engine is not None:
        _USUAL.setdefault(node, place_of([engine], None) or "")
    return _USUAL.get(node)


def place_of(held: Iterable[Any], usual: str | None) -> str | None:
    places: dict[str, None] = {}
    for each in held:
        if kind := _kind(type(each)):  # type: ignore[arg-type]
            _gather(each, kind, places)
    if not places:
        return None
    return "" if len(places) == 1 and usual in places else " ".join(places)


def _place(bind: Any, options: Any) -> str:
    engine = bind.engine
    if (database := _DATABASES.get(engine)) is None:
        url = engine.url
        # Its async twin is the same place, and no password reaches a key.
        query = sorted(pair for pair in url.query.items() if "pass" not in pair[0])
        parts = (engine.name, url.username, url.host, url.port, url.database, query)
        database = _DATABASES[engine] = xxhash.xxh3_64_hexdigest(repr(parts).encode())
    name = "schema_translate_map"
    schemas = options[name] if name in options else bind._execution_options.get(name)
    if not schemas:
        return database
    # SQLAlchemy adds "_none" to a map when it first uses it.
    pairs = sorted((str(a or ""), str(b or "")) for a, b in schemas.items() if a != "_none")
    return f"{database}{pairs}"


def _gather(held: Any, kind: type, places: dict[str, None]) -> None:
    inner: Iterable[Any] = ()
    if kind is Session:
        _of_session(held, places)
    elif kind is Engine or kind is Connection:
        places[_place(held, ())] = None
    elif kind in _SYNC:
        inner = [getattr(held, _SYNC[kind])]
    elif kind is sessionmaker:
        inner = [held.kw.get("bind")]
    elif kind is not object:
        with contextlib.suppress(RuntimeError):  # Outside its scope, such as Flask's context.
            inner = [held.registry() if held.registry.has() else held.session_factory]
    elif state := (attributes := object.__getattribute__(held, "__dict__")).get(_STATE):
        inner = [state.session]
    elif len(attributes) <= _MOST_ATTRIBUTES:
        inner = list(attributes.values())
    for each in inner:
        if (found := _kind(type(each))) and found is not object:  # type: ignore[arg-type]
            _gather(each, found, places)


def _of_session(session: Session, places: dict[str, None]) -> None:
    state = vars(session)
    several = state.get("binds") or state.get("_Session__binds")  # Its name before 2.1.
    binds = list(several.values()) if several else []
    try:  # noqa: SIM105 - each hit comes here.
        binds.append(session.get_bind())
    except Exception:
        pass  # It has no bind for all models, or its override needs to be told one.
    # `session.connection(execution_options=...)` shows only on that connection.
    taken = session._transaction._connections if session._transaction else {}
    for bind in binds:
        used = taken[bind][0] if bind in taken else bind
        places[_place(used, state.get("execution_options") or ())] = None


_SYNC = {
    AsyncSession: "sync_session",
    AsyncEngine: "sync_engine",
    AsyncConnection: "sync_connection",
}


@functools.lru_cache(maxsize=1024)
def _kind(kind: type) -> type | None:
    """By type, since `isinstance` would wake a lazy object."""
    known = (
        Session,
        Engine,
        Connection,
        *_SYNC,
        scoped_session,
        async_scoped_session,
        sessionmaker,
    )
    plain = kind.__dictoffset__ and not issubclass(kind, type)
    return next((each for each in known if issubclass(kind, each)), object if plain else None)
