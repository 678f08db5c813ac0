"""`Invalidator`: the rules, and the engines that they apply to."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, MetaData, Table
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session, scoped_session

from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._config.units import Duration
from tiered.contrib._sql.invalidator import BaseInvalidator, announce, check_rows
from tiered.contrib._sql.rules import Key, Rule, Tags, make_rules
from tiered.contrib.sqlalchemy import _sessions
from tiered.contrib.sqlalchemy._connections import Watcher
from tiered.contrib.sqlalchemy._models import Model, Schema
from tiered.contrib.sqlalchemy._outbox import Office, outbox_table


class Invalidator(BaseInvalidator):
    """Sends invalidations after each real commit, and keeps uncommitted and old rows uncached.

    With `outbox=metadata`, they are also written to a table in the same transaction.
    """

    __module__ = "tiered.contrib.sqlalchemy"

    def __init__(
        self,
        cache: Cache,
        *engines: Engine | AsyncEngine,
        outbox: MetaData | None = None,
        relay_every: Duration = "1s",
    ) -> None:
        super().__init__(cache, relay_every)
        if outbox is not None and not isinstance(outbox, MetaData):
            raise ConfigError("outbox= takes the MetaData to define its table in: Base.metadata")
        self._table = None if outbox is None else outbox_table(outbox)
        self._schema = Schema()
        self._rules: dict[object, list[Rule]] = {}
        self._watchers: dict[object, Watcher] = {}
        self._closed = False
        for engine in engines:
            self.watch(engine)
        _sessions.follow(self._node)

    def watch(self, engine: Engine | AsyncEngine, *, outbox: bool = True) -> None:
        """Follow one more engine. `outbox=False` is for a replica, or where the table is not."""
        if isinstance(engine, AsyncEngine):
            engine = engine.sync_engine
        if not isinstance(engine, Engine):
            raise ConfigError(f"expected an Engine or AsyncEngine, not a {type(engine).__name__}")
        if engine.dialect not in self._watchers:
            post = None
            if outbox and self._table is not None:
                office = partial(Office, engine, self._table, self._node.settings.prefix)
                post = self._table, self._add_relay(office)
            watcher = self._watchers[engine.dialect] = Watcher.of(engine)
            watcher.open(self._node, self._schema, self._tracks_now, post)

    def track(
        self,
        model: Any,
        namespace: Namespace | None = None,
        *,
        key: Key | None = None,
        tags: Tags | None = None,
    ) -> None:
        """Declare what a changed row invalidates, by both its old and its new values.

        `model` is a mapped class, a `Table` or a many-to-many relationship. `key` is a column's
        name, a tuple of names, or like `tags` a function whose parameters are named after columns.
        With no `key`, any change clears the namespace.
        """
        found = Model(model)
        for rule in make_rules(self._node, found.label, list(found.columns), namespace, key, tags):
            self._rules.setdefault(found.identity, []).append(rule)
            for bound in found.bind(rule):
                self._schema.add(*bound)

    def announce(
        self,
        session: Session | scoped_session[Any] | Connection,
        model: Any,
        *rows: Mapping[str, Any],
    ) -> None:
        """After raw SQL: these rows of the model have changed, or with none given, any may have."""
        check_rows(rows)
        found = Model(model)
        if isinstance(session, Session | scoped_session):
            kind = "clause" if isinstance(found.identity, Table) else "mapper"
            session = session.connection(bind_arguments={kind: found.identity})
        if not isinstance(session, Connection):
            raise TypeError(
                f"announce takes a Session or a Connection, not a {type(session).__name__}: "
                "async code awaits aannounce"
            )
        watcher = self._watchers.get(session.dialect)
        if not session.in_transaction():
            session.begin()
        if not (watcher and (unit := watcher.unit(session))):
            raise ConfigError("this engine is not watched: pass it to Invalidator, or to watch()")
        announce(unit, found.label, self._rules.get(found.identity, []), rows)
        watcher.end_if_committed(session, unit)

    async def aannounce(
        self, session: AsyncSession | AsyncConnection, model: Any, *rows: Mapping[str, Any]
    ) -> None:
        await session.run_sync(lambda blocking: self.announce(blocking, model, *rows))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            _sessions.unfollow(self._node)
            for watcher in self._watchers.values():
                watcher.close()
            self._watchers.clear()
            super().close()
