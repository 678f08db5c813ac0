"""`Invalidator`: the rules, and the engines that they apply to."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, MetaData, Table
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session, scoped_session

from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._config.units import Duration
from tiered.contrib._sql import tables
from tiered.contrib._sql.core import Load
from tiered.contrib._sql.instances import Instance, check_age, given_to, note_instances
from tiered.contrib._sql.invalidator import BaseInvalidator, announce, check_rows
from tiered.contrib._sql.rules import BoundRule, Key, StoredRule, Tags, make_rules
from tiered.contrib.sqlalchemy import _sessions
from tiered.contrib.sqlalchemy._connections import Watcher
from tiered.contrib.sqlalchemy._instances import instances_of, is_mapped, states_in
from tiered.contrib.sqlalchemy._models import Model, Schema, column_of, tables_in
from tiered.contrib.sqlalchemy._outbox import Office, outbox_table
from tiered.contrib.sqlalchemy._places import place_of, usual_place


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
        self._rules: dict[object, list[BoundRule]] = {}
        self._following: dict[Table, list[BoundRule]] = {}
        self._watchers: dict[object, Watcher] = {}
        self._closed = False
        for engine in engines:
            self.watch(engine)
        self._usual = usual_place(cache, engines[0] if engines else None)
        self._watch_reads()
        _sessions.follow(self._node, self._instances)

    def watch(self, engine: Engine | AsyncEngine, *, outbox: bool = True) -> None:
        """Follow one more engine. `outbox=False` is for a replica, or where the table is not."""
        if isinstance(engine, AsyncEngine):
            engine = engine.sync_engine
        if not isinstance(engine, Engine):
            raise ConfigError(f"expected an Engine or AsyncEngine, not a {type(engine).__name__}")
        if engine.dialect not in self._watchers:
            post = None
            if outbox and self._table is not None:
                office = partial(Office, engine, self._table, self._node.prefix)
                post = self._table, self._add_relay(office)
            watcher = self._watchers[engine.dialect] = Watcher.of(engine)
            watcher.open(self._node, self._schema, self._tables, self._tracks_now, post)

    def track(
        self,
        model: Any,
        namespace: Namespace | None = None,
        *,
        key: Key | None = None,
        tags: Tags | None = None,
    ) -> None:
        """Have every cached load that reads the model's tables follow their writes, or add a rule.

        `model` is a mapped class, a `Table` or a many-to-many relationship, or with no rule also a
        `MetaData` or a declarative base. A rule says what a changed row invalidates, by both its
        old and its new values. `key` is a column's name, a tuple of names, or like `tags` a
        function whose parameters are named after columns. With no `key`, any change clears the
        namespace.

        A load that reads over 256 rows by key, or by a key that is no integer, text, UUID, date or
        bool, follows the whole table. Objects that a session already holds, or that the loader is
        given, count as read. Tables are matched by name in any schema. One statement that writes
        over 1,000 rows counts as a write to all. A rule's function that raises, on a NULL too,
        widens: have it return [] there.
        """
        if namespace is None and key is None and tags is None:
            for table in tables_in(model):
                self._follow_table(table)
            return
        found = Model(model)
        columns = {name: column_of(some[0]) for name, some in found.columns.items()}
        for rule in make_rules(self._node, found.label, columns, namespace, key, tags):
            self._rules.setdefault(found.identity, []).append(BoundRule(rule, rule.names))
            for table, source, bound in found.bind(rule):
                self._schema.add(table, source, bound)
                own: list[Any] = list(bound.columns)
                names = [each.name.lower() if each.table is table else "" for each in own]
                self._table_of(table).rules.append(StoredRule(rule, names))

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
        if not (watcher and (unit := watcher.unit_if_watched(session))):
            raise ConfigError("this engine is not watched: pass it to Invalidator, or to watch()")
        rules = self._rules.get(found.identity, []) + [
            BoundRule(each.rule, [found.name_of(column) for column in each.columns])
            for table in found.tables()
            for each in self._following.get(table, ())
        ]
        announce(unit, found.label, rules, rows)
        watcher.end_if_committed(session)

    async def aannounce(
        self, session: AsyncSession | AsyncConnection, model: Any, *rows: Mapping[str, Any]
    ) -> None:
        await session.run_sync(lambda blocking: self.announce(blocking, model, *rows))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            _sessions.unfollow(self._instances)
            for watcher in self._watchers.values():
                watcher.close()
            self._watchers.clear()
            super().close()

    def _context(self, namespace: str, held: list[object]) -> str | None:
        return place_of(held, self._usual)

    def _look_at(self, load: Load) -> None:
        if states := states_in(given_to(load, is_mapped)):
            note_instances(load, self._instances(states))
            # A session answers for the age of the objects that are still in it.
            for session in {state.session for state in states}:
                _sessions.give(load, session)
            if detached := [state for state in states if state.session is None]:
                check_age(self._node, load, partial(self._instances, detached))

    def _instances(self, states: Iterable[Any], own: bool = True) -> Iterator[Instance]:
        return instances_of(self._node, self._tables, self._schema, states, own=own)

    def _table_named(self, given: Any) -> str:
        found = Model(given).identity
        return str((found if isinstance(found, Table) else found.local_table).description)

    def _table_of(self, table: Table) -> tables.Table:
        primary = [column_of(column) for column in table.primary_key]
        return self._tables.table(table.name, table.schema, primary, map(column_of, table.c))

    def _follow_table(self, table: Table) -> None:
        if table not in self._following:
            primary = list(table.primary_key)
            rules = self._follow(self._table_of(table), [column_of(each) for each in primary])
            self._following[table] = [BoundRule(r, primary if r.names else ()) for r in rules]
            for bound in self._following[table]:
                self._schema.add(table, table, bound)
