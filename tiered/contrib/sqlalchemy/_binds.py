"""Finds the sessions, engines and connections among the objects that a loader holds."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, Engine, inspect
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from sqlalchemy.orm.attributes import opt_manager_of_class

# An object with more attributes is no repository or service that keeps a session.
_MOST_ATTRIBUTES = 32
_BINDS: tuple[Any, ...] = (Session, Engine, Connection)


def _in_scope(scoped: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # Outside its scope, such as Flask's context.
        return scoped.registry() if scoped.registry.has() else scoped.session_factory


# For each kind of object: what stands behind it.
_BEHIND: dict[Any, Any] = {
    AsyncSession: lambda held: held.sync_session,
    AsyncEngine: lambda held: held.sync_engine,
    AsyncConnection: lambda held: held.sync_connection,
    sessionmaker: lambda held: held.kw.get("bind"),
    scoped_session: _in_scope,
    async_scoped_session: _in_scope,
}


def binds_in(held: Iterable[Any], *, attributes: bool = True) -> Iterator[Any]:
    for each in held:
        if (kind := _kind(type(each))) in _BINDS:  # type: ignore[arg-type]
            yield each
        elif kind in _BEHIND:
            yield from binds_in([_BEHIND[kind](each)], attributes=False)
        elif kind and opt_manager_of_class(type(each)) is not None:
            yield from binds_in([getattr(inspect(each, raiseerr=False), "session", None)])
        elif kind and attributes:
            values = list(object.__getattribute__(each, "__dict__").values())
            yield from binds_in(values if len(values) <= _MOST_ATTRIBUTES else (), attributes=False)


@functools.lru_cache(maxsize=1024)
def _kind(kind: type) -> type | None:
    """Its known base, or `object` if it has attributes. `isinstance` would wake a lazy object."""
    plain = kind.__dictoffset__ and not issubclass(kind, type)
    known = (each for each in (*_BINDS, *_BEHIND) if issubclass(kind, each))
    return next(known, object if plain else None)
