"""The part of `Invalidator` that does not depend on the ORM."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._config.units import Duration, positive_seconds
from tiered._integration import Load, Node, ReadHooks
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.outbox import TABLE
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.results import Results
from tiered.contrib._sql.rules import Key, Rule, Tags, make_rules
from tiered.contrib._sql.schema.catalog import Body, Catalog
from tiered.contrib._sql.sources import Prediction
from tiered.contrib._sql.tables import Layout, Model, Table
from tiered.contrib._sql.text.statement import Verb, Write
from tiered.contrib._sql.tracker import UNTRACKED, Tracker
from tiered.contrib._sql.triggers.notes import TriggerTable
from tiered.contrib._sql.triggers.statements import trigger_statements


class BaseInvalidator(ABC):
    def __init__(self, cache: Cache, relay_every: Duration, strict_tenants: bool) -> None:
        if not isinstance(cache, Cache):
            raise ConfigError(f"Invalidator takes a Cache first, not a {type(cache).__name__}")
        self.cache = cache
        self._node = Node(cache)
        self._interval = positive_seconds(relay_every, "relay_every")
        self._tracker = Tracker(
            self._node, self._databases, self._main, self._predict, strict_tenants
        )
        self._results = Results(cache, self._tracker)
        self._closing = contextlib.ExitStack()

    def track(
        self,
        model: Any,
        namespace: Namespace | None = None,
        *,
        key: Key | None = None,
        tags: Tags | None = None,
        exclude: Any = (),
    ) -> None:
        """Have every cached load that reads the model's tables follow their writes.

        `model` is a model or a many-to-many relation, or with no rule all those of an app, a
        `MetaData` or a declarative base. `exclude` leaves out some of these, given in the same way
        or by a table's name. Tables are matched by name in any schema.

        A rule also says which keys or tags a changed row invalidates, by both its old and its new
        values. `key` is a column's name, a tuple of names, or like `tags` a function whose
        parameters are named after columns. With no `key`, any change clears the namespace. A
        function that raises, on a NULL too, widens the write: have it return [] there.
        """
        if namespace is None and key is None and tags is None:
            self._follow(model, exclude)
            return
        if exclude:
            raise ConfigError("exclude= is for a track(...) with no rule")
        found = self._model(model)
        for rule in make_rules(self._node, found.label, found.columns, namespace, key, tags):
            self._add_rule(model, found, rule)

    def cache_queries(self, model: Any, *, ttl: Duration | None = None, exclude: Any = ()) -> None:
        """Track these models, and cache every query that reads no other tables, with no decorator.

        It takes what `track` takes. Each table has a namespace, `sql.` and its name, with the
        queries that begin there. Without a `ttl`, that namespace's settings apply.
        """
        self._results.add(self._follow(model, exclude), ttl)

    def describe(self, name: str, *, reads: Any = (), writes: Any = ()) -> None:
        """Say which tables a view, a stored routine or a table's triggers read and write.

        It replaces what the database's catalog tells of them. Each table is a model or a name.

        Without it, code that tiered can neither parse nor ask PostgreSQL about counts as writing to
        every tracked table, and a load that reads through it is not cached.
        """
        if not isinstance(name, str):
            raise ConfigError(f"describe takes the name that SQL uses, not a {type(name).__name__}")
        written = tuple(Write(table, Verb.ANY) for table in self._names(writes))
        body = Body(frozenset(self._names(reads)), writes=written)
        self._tracker.described[name.rpartition(".")[2].lower()] = body
        self._tracker.forget()

    @contextlib.contextmanager
    def untracked(self) -> Iterator[None]:
        """The statements in the block invalidate nothing by themselves: `announce` their rows."""
        token = UNTRACKED.set((*UNTRACKED.get(), self._tracker))
        try:
            yield
        finally:
            UNTRACKED.reset(token)

    def relay(self) -> int:
        """Send what waits in the outbox now, and block. Returns the number of outbox rows sent."""
        self._node.check_open()
        return sum(relay.run_once() for relay in self._outboxes())

    def install_triggers(self) -> None:
        """Have the databases write every change of a tracked table to the outbox. Blocks.

        Repeat it when tables, partitions, rules or foreign keys have changed. On SQLite, remove
        the triggers before you drop a column that a rule names.
        """
        self._carry_out(self._plans(remove=False))

    def remove_triggers(self) -> None:
        """Remove the triggers of the tracked tables. Call it before you stop tracking one."""
        self._carry_out(self._plans(remove=True))

    def trigger_sql(self) -> list[str]:
        """The statements that `install_triggers` would run. It reads the database's catalog."""
        first, *others = self._plans(remove=False)
        if any(each != first for each in others):
            raise ConfigError("its databases need different triggers: make an Invalidator for one")
        return first

    def close(self) -> None:
        """Stop watching and relaying. Transactions under way still send their invalidations."""
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _model(self, given: Any) -> Model: ...

    @abstractmethod
    def _models_in(self, given: Any) -> Iterable[Model]:
        """The given model, or all models of an app or a `MetaData`."""

    @abstractmethod
    def _databases(self) -> Sequence[Database]: ...

    @abstractmethod
    def _main(self) -> Database | None:
        """The database whose entries have the plain keys, which `get` and `set` use."""

    @abstractmethod
    def _predict(self, selectors: frozenset[str], held: list[object] | None) -> Prediction: ...

    @abstractmethod
    def _look_at(self, load: Load) -> None:
        """Before its loader runs: have it follow the instances that it is given."""

    def _before_load(self, load: Load) -> None:
        self._tracker.sources.before_load(load)
        self._look_at(load)

    def _start(self) -> None:
        node, tracker = self._node, self._tracker
        self._closing.callback(node.observe(tracker))
        hooks = ReadHooks(tracker.sources.context, tracker.sources.is_origin, self._before_load)
        self._closing.enter_context(node.watching_reads(hooks))
        self._closing.callback(tracker.databases.close)

    def _follow(self, given: Any, exclude: Any) -> list[str]:
        """Returns the names of the tables."""
        tracker, left_out = self._tracker, {TABLE, *self._names(exclude, labels=True)}
        tracker.excluded |= left_out
        layouts = [layout for each in self._models_in(given) for layout in each.layouts]
        layouts = [each for each in layouts if each.name.lower() not in left_out]
        for layout in layouts:
            tracker.table(layout).is_followed = True
        return [each.name.lower() for each in layouts]

    def _add_rule(self, given: Any, model: Model, rule: Rule) -> None:
        for layout in model.layouts:
            self._tracker.table(layout).add_rule(rule, model)
        self._tracker.forget()

    def _announce(
        self, interceptor: Interceptor, model: Model, rows: Sequence[Mapping[str, Any]]
    ) -> None:
        tracker = self._tracker
        for row in rows:
            if not isinstance(row, Mapping):
                raise TypeError(f"announce takes each row as a dict, not a {type(row).__name__}")
        names = [each.name.lower() for each in model.layouts]
        if not (tables := [tracker.tracked[name] for name in names if name in tracker.tracked]):
            raise ConfigError(f"{model.label} is not tracked: call track({model.label}, ...) first")
        stored = [
            {column[:2]: row[name] for name in row for column in model.columns.get(name, ())}
            for row in rows
        ]
        transaction = interceptor.transaction(tracker)
        for table in tables:
            transaction.declare(
                table.of_rows(stored, lambda _, value: value) if rows else table.of_any_rows()
            )
        interceptor.settle()

    def _add_relay(
        self, key: object, database: Callable[[], Database], schema: str | None = None
    ) -> None:
        tracker = self._tracker
        relay = Relay(self._node, database, schema, lambda: tracker.tracked, self._interval)
        tracker.relays[key] = relay
        self._closing.callback(relay.stop)

    def _outboxes(self) -> list[Relay]:
        if not self._tracker.relays:
            raise ConfigError("this Invalidator has no outbox: give it outbox=")
        return list(self._tracker.relays.values())

    def _plans(self, *, remove: bool) -> list[list[str]]:
        """For each database with an outbox, the statements for the tracked tables that it has."""
        tracked, plans = self._tracker.tracked, []
        missing = set(() if remove else tracked)
        for relay in self._outboxes():
            with relay.visit() as outbox:
                known = Catalog().about(outbox.db, [TABLE, *tracked])
                watched = [
                    each
                    for name, table in tracked.items()
                    if (facts := known[name]).columns
                    if not (facts.views or "materialized" in facts.traits)
                    for each in _with_triggers(outbox.prefix, table, facts.columns)
                ]
                plans.append(trigger_statements(outbox.db, outbox.table, watched, remove=remove))
            if not known[TABLE].exists:
                raise ConfigError(f"the database has no table {TABLE}: create it first")
            missing -= {name for name, facts in known.items() if facts.exists}
        if missing or not tracked:
            cause = f"the database has no table {min(missing)}" if missing else "nothing is tracked"
            raise ConfigError(f"cannot make triggers: {cause}")
        return plans

    def _carry_out(self, plans: list[list[str]]) -> None:
        for relay, statements in zip(self._outboxes(), plans, strict=True):
            with relay.visit() as outbox:
                with outbox.db.transaction():
                    for statement in statements:
                        outbox.db.query(statement)
                relay.look_for_truncations(outbox)

    def _names(self, given: Any, *, labels: bool = False) -> Iterator[str]:
        """The tables' names. With `labels`, a text may also name a Django app or model."""
        for each in given if isinstance(given, list | tuple | set) else [given]:
            if isinstance(each, str):
                yield each.rpartition(".")[2].lower()
            if labels or not isinstance(each, str):
                with contextlib.suppress(*[ConfigError] * isinstance(each, str)):
                    yield from [model.layouts[0].name.lower() for model in self._models_in(each)]


def _with_triggers(prefix: str, table: Table, present: Collection[str]) -> Iterator[TriggerTable]:
    ruled = [c for each in table.rules for c in each.columns or () if c.name in present]
    primary = [column for column in table.primary if column.name in present]
    for schema in table.schemas:
        yield TriggerTable.of(prefix, Layout(table.name, schema, primary, ()), ruled)
