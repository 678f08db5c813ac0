"""The part of `Invalidator` that does not depend on the ORM."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

from tiered._api.cache import Cache
from tiered._base.errors import ConfigError
from tiered._config.units import Duration, positive_seconds
from tiered.contrib._sql.core import Load, Node
from tiered.contrib._sql.recent import RecentTags
from tiered.contrib._sql.relay import TABLE, Database, Relay
from tiered.contrib._sql.rules import BoundRule, Rule, StoredRule, following_rules
from tiered.contrib._sql.schema.catalog import Body, Catalog
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import Table, Tables
from tiered.contrib._sql.text.statement import Verb, Write
from tiered.contrib._sql.triggers.notes import Watched, columns_for
from tiered.contrib._sql.triggers.statements import trigger_statements
from tiered.contrib._sql.unit import Unit

_UNTRACKED: ContextVar[tuple[object, ...]] = ContextVar("tiered.untracked", default=())


class BaseInvalidator(ABC):
    def __init__(self, cache: Cache, relay_every: Duration) -> None:
        if not isinstance(cache, Cache):
            raise ConfigError(f"Invalidator takes a Cache first, not a {type(cache).__name__}")
        self.cache = cache
        self._node = Node(cache)
        self._interval = positive_seconds(relay_every, "relay_every")
        self._undo: list[Callable[[], None]] = []
        self._relays: list[Relay] = []
        self._tables = Tables(RecentTags(self._node))

    def describe(self, name: str, *, reads: Any = (), writes: Any = ()) -> None:
        """Say which tables a view, a stored routine or a table's triggers read and write.

        It replaces what the database's catalog tells of them. Each table is a model or a name.

        The catalog is read once a minute for each name in use. Code that cannot be read, or that
        builds SQL with EXECUTE, counts as touching every tracked table.
        """
        if not isinstance(name, str):
            raise ConfigError(f"describe takes the name that SQL uses, not a {type(name).__name__}")
        written = tuple(Write(table, Verb.ANY) for table in self._names(writes))
        body = Body(frozenset(self._names(reads)), writes=written)
        self._tables.described[name.rpartition(".")[2].lower()] = body

    @contextlib.contextmanager
    def untracked(self) -> Iterator[None]:
        """The statements in the block invalidate nothing by themselves: `announce` their rows."""
        token = _UNTRACKED.set((*_UNTRACKED.get(), self))
        try:
            yield
        finally:
            _UNTRACKED.reset(token)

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
        """Those of the tables that are tracked now, so call it before you stop tracking one."""
        self._carry_out(self._plans(remove=True))

    def trigger_sql(self) -> list[str]:
        """The statements that `install_triggers` would run. It reads the database's catalog."""
        first, *others = self._plans(remove=False)
        if any(each != first for each in others):
            raise ConfigError("its databases need different triggers: make an Invalidator for one")
        return first

    def close(self) -> None:
        """Stop watching and relaying. Transactions under way still send their invalidations."""
        while self._undo:
            self._undo.pop()()
        self._tables.recent.stop()
        for relay in self._relays:
            relay.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _table_named(self, given: Any) -> str: ...

    @abstractmethod
    def _context(self, namespace: str, held: list[object]) -> str | None:
        """At the start of a read, with what its loader holds: what its entry varies by."""

    @abstractmethod
    def _look_at(self, load: Load) -> None:
        """Before its loader runs: have it follow the instances that it is given."""

    def _outboxes(self) -> list[Relay]:
        if not self._relays:
            raise ConfigError("this Invalidator has no outbox: give it outbox=")
        return self._relays

    def _plans(self, *, remove: bool) -> list[list[str]]:
        """For each database with an outbox, the statements for the tracked tables that it has."""
        tracked, plans = self._tables.tracked, []
        missing = set(() if remove else tracked)
        for relay in self._outboxes():
            with relay.visit() as office:
                known = Catalog().about(office, [TABLE, *tracked])
                watched = [
                    Watched(
                        office.prefix,
                        table.name,
                        schema,
                        [c for c in columns_for(table) if c in facts.columns],
                    )
                    for name, table in tracked.items()
                    if (facts := known[name]).columns and not (facts.views or facts.materialized)
                    for schema in table.schemas
                ]
                plans.append(trigger_statements(office, office.outbox, watched, remove=remove))
            if not known[TABLE].columns:
                raise ConfigError(f"the database has no table {TABLE}: create it first")
            missing -= {name for name, facts in known.items() if facts.columns or facts.views}
        if missing or not tracked:
            cause = f"the database has no table {min(missing)}" if missing else "nothing is tracked"
            raise ConfigError(f"cannot make triggers: {cause}")
        return plans

    def _carry_out(self, plans: list[list[str]]) -> None:
        for relay, statements in zip(self._relays, plans, strict=True):
            with relay.visit() as office:
                for statement in statements:
                    office.query(statement)
                relay.look_for_truncations(office)

    def _watch_reads(self) -> None:
        self._undo.append(self._node.add_worker(self._tables.recent))
        self._undo.append(self._node.watch_reads(self._context, self._look_at))

    def _names(self, given: Any) -> Iterable[str]:
        for each in given if isinstance(given, list | tuple | set) else [given]:
            name = each.rpartition(".")[2] if isinstance(each, str) else self._table_named(each)
            yield name.lower()

    def _follow(self, table: Table, primary: Sequence[Column]) -> list[Rule]:
        """The rules by which loads follow the table."""
        if (key := tuple(primary)) not in table.following:
            rules = following_rules(self._node, table.name.lower(), primary)
            table.rules += [StoredRule(rule, rule.names) for rule in rules]
            table.following = {**table.following, key: rules}
        return table.following[key]

    def _tracks_now(self) -> bool:
        return self not in _UNTRACKED.get()

    def _add_relay(self, database: Database) -> Relay:
        relay = Relay(self._node, database, self._tables, self._interval)
        self._relays.append(relay)
        return relay


def announce(
    unit: Unit, label: str, rules: Sequence[BoundRule], rows: Sequence[Mapping[str, Any]]
) -> None:
    """Declare what the rows stand for. With no rows, any row may have changed."""
    if not rules:
        raise ConfigError(f"{label} is not tracked: call track({label}, ...) first")
    for each in rules:
        missing = [name for row in rows for name in each.columns if name not in row]
        if missing or not rows:
            cause = f"a row was announced without {missing[0]!r}" if missing else ""
            unit.declare(each.rule.widened(cause))
        else:
            unit.declare(each.targets(rows, loose=bool(each.rule.texts)))


def check_rows(rows: Sequence[object]) -> None:
    for row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(f"announce takes each row as a dict, not a {type(row).__name__}")
