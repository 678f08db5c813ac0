"""`Invalidator`: SQLAlchemy's engines, sessions and models, for the shared code."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, MetaData, Table
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session, scoped_session

from tiered._api.cache import Cache
from tiered._base.errors import ConfigError
from tiered._config.units import Duration
from tiered._integration import Load
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.instances import check_age, given_to, note_instances
from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.invalidator import BaseInvalidator
from tiered.contrib._sql.sources import DataSource, Prediction
from tiered.contrib._sql.tables import Model
from tiered.contrib.sqlalchemy import _models, _sessions
from tiered.contrib.sqlalchemy._binds import binds_in
from tiered.contrib.sqlalchemy._connections import WATCHED, WatchedEngine
from tiered.contrib.sqlalchemy._instances import instances_of, is_mapped, states_in
from tiered.contrib.sqlalchemy._outbox import outbox_table
from tiered.contrib.sqlalchemy._sources import sources_of, uses


class Invalidator(BaseInvalidator):
    """Sends invalidations after each real commit, and keeps uncommitted and old rows uncached.

    With `outbox=metadata`, they are also written to a table in the same transaction.
    `strict_tenants=False` promises that no loader or listener chooses a tenant.
    """

    __module__ = "tiered.contrib.sqlalchemy"

    def __init__(
        self,
        cache: Cache,
        *engines: Engine | AsyncEngine,
        outbox: MetaData | None = None,
        relay_every: Duration = "1s",
        strict_tenants: bool = True,
    ) -> None:
        super().__init__(cache, relay_every, strict_tenants)
        if outbox is not None and not isinstance(outbox, MetaData):
            raise ConfigError("outbox= takes the MetaData to define its table in: Base.metadata")
        self._table = None if outbox is None else outbox_table(outbox)
        self._engines: list[WatchedEngine] = []
        for engine in engines:
            self.watch(engine)
        self._start()
        self._closing.enter_context(_sessions.following(self._tracker))

    def watch(
        self,
        engine: Engine | AsyncEngine,
        *,
        outbox: bool = True,
        replica_of: Engine | AsyncEngine | None = None,
    ) -> None:
        """Follow one more engine. `outbox=False` is for one that does not have the table.

        `replica_of` names a replica's primary, where the servers cannot be asked.
        """
        database, tracker = _watched(engine), self._tracker
        if replica_of is not None:
            self.watch(replica_of)
            database.replica_of = _watched(replica_of)
        if database not in self._engines:
            self._engines = [*self._engines, database]
            if outbox and self._table is not None and replica_of is None:
                self._add_relay(database.key, lambda: database, self._table.schema)
            database.trackers += (tracker,)
            database.results += (self._results,)
            self._closing.callback(self._unwatch, database)

    def announce(
        self,
        session: Session | scoped_session[Any] | Connection,
        model: Any,
        *rows: Mapping[str, Any],
    ) -> None:
        """After raw SQL: these rows of the model have changed, or with none given, any may have."""
        found = _models.mapper_or_table(model)
        if isinstance(session, Session | scoped_session):
            kind = "clause" if isinstance(found, Table) else "mapper"
            session = session.connection(bind_arguments={kind: found})
        if not isinstance(session, Connection):
            raise TypeError(
                f"announce takes a Session or a Connection, not a {type(session).__name__}: "
                "async code awaits aannounce"
            )
        if (database := WATCHED.get(session.dialect)) not in self._engines or not database:
            raise ConfigError("this engine is not watched: pass it to Invalidator, or to watch()")
        if not session.in_transaction():
            session.begin()
        self._announce(database.interceptor(session.connection), self._model(model), rows)

    async def aannounce(
        self, session: AsyncSession | AsyncConnection, model: Any, *rows: Mapping[str, Any]
    ) -> None:
        """The async form of `announce`."""
        await session.run_sync(lambda blocking: self.announce(blocking, model, *rows))

    def _unwatch(self, database: WatchedEngine) -> None:
        database.trackers = tuple(each for each in database.trackers if each is not self._tracker)
        database.results = tuple(each for each in database.results if each is not self._results)

    def _model(self, given: Any) -> Model:
        return _models.model_of(given)

    def _models_in(self, given: Any) -> Iterable[Model]:
        return _models.models_in(given)

    def _databases(self) -> Sequence[Database]:
        return self._engines

    def _main(self) -> Database | None:
        return self._engines[0] if self._engines else None

    def _predict(self, selectors: frozenset[str], held: list[object] | None) -> Prediction:
        binds = list(binds_in(held or ()))
        if sources := list(sources_of(binds)):
            # An engine or a `sessionmaker` may be just the default among those that the loader has.
            tied = [each for each in binds if not isinstance(each, Engine)]
            is_one = len({each.database for each in sources}) == 1
            return Prediction(sources, True, partial(uses, tied) if tied and is_one else None)
        if not (self._engines and (selectors or self._tracker.sources.has_switched)):
            return Prediction()
        # The loader may use a session that it is not given, such as Flask-SQLAlchemy's.
        held_open = (getattr(each, "interceptor", None) for each in self._node.open_transactions())
        in_use = [each.source() for each in held_open if isinstance(each, Interceptor)]
        sources = [each for each in in_use if each.scope or any(each.settings)]
        return Prediction(sources or [DataSource(self._engines[0])])

    def _look_at(self, load: Load) -> None:
        if states := states_in(given_to(load, is_mapped)):
            note_instances(self._tracker, load, instances_of(self._tracker, states))
            # A session answers for the age of the objects that are still in it.
            for session in {state.session for state in states}:
                _sessions.give(load, session)
            if detached := [state for state in states if state.session is None]:
                check_age(self._node, load, partial(instances_of, self._tracker, detached))


def _watched(engine: Engine | AsyncEngine) -> WatchedEngine:
    if isinstance(engine, AsyncEngine):
        engine = engine.sync_engine
    if not isinstance(engine, Engine):
        raise ConfigError(f"expected an Engine or AsyncEngine, not a {type(engine).__name__}")
    return WATCHED.get(engine.dialect) or WatchedEngine(engine)
