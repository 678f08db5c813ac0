"""Caches the results of queries that read only chosen tables, with no decorator.

A query runs as a load, so its entry depends on what `reads` finds. What is cached is the driver's
rows. The ORM makes its instances from them as it always does, in its session too.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from time import monotonic
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._base.errors import Overloaded
from tiered._config.units import Duration, positive_seconds
from tiered._integration import Node
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.schema.catalog import Ambiguous
from tiered.contrib._sql.sources import OF_QUERIES, DataSource
from tiered.contrib._sql.text.steps import Effect, script_of
from tiered.contrib._sql.tracker import Tracker

MOST_ROWS = 1000
# The parameters whose `repr` tells their value. A subclass comes before its base.
_PLAIN = (bool, int, str, float, bytes, Decimal, UUID, datetime, date, time, timedelta, NoneType)
_EXACT = frozenset(_PLAIN)
# PostgreSQL may read such a text as a time that depends on the clock.
_RELATIVE_TIME = re.compile(r"""['"] *(?:now|today|tomorrow|yesterday)\b[\d :.+-]*['"]""", re.I)
# A loader uses its caller's connection, so it must never run apart from the caller.
_IN_THE_CALLER: dict[str, Any] = {
    "rebuild": "wait",
    "refresh_ahead": None,
    "soft_timeout": None,
    "audit": 0,
    "follow_reads": True,
    "fallback": None,
}


class Query(NamedTuple):
    """A statement whose results may be cached."""

    namespace: Namespace
    digest: Any
    ttl: dict[str, float]
    tables: list[str]
    tags: list[str]
    # One of its tables, in SQL.
    table: str
    ambiguous: Ambiguous


class Fetch:
    """A query's loader. `run` gives its result, or None if that is too large."""

    __slots__ = ("_has_snapshot", "_node", "_run", "error", "has_run")

    def __init__(self, node: Node, run: Callable[[], Any], db: Interceptor | None) -> None:
        self._node, self._run, self._has_snapshot = node, run, db is None or db.has_snapshot
        self.error: Exception | None = None
        self.has_run = False

    def __call__(self, key: str) -> Any:
        result, self.has_run = None, True
        try:
            result = self._run()
        except Exception as error:  # It is about this connection, so no other caller may get it.
            self.error = error
        for load in self._node.loads()[:1]:
            if result is None:
                load.veto()
            elif not self._has_snapshot:
                load.reads_latest()
        return result

    def result(self, query: Query, key: str) -> Any:
        """The query's rows, from the cache or from the database."""
        try:
            return self.settle(query.namespace.get_or_load(key, self, **query.ttl))  # type: ignore[arg-type]
        except Overloaded:
            return self.settle(None)

    def settle(self, result: Any) -> Any:
        """Run the query if the cache has refused to load it, and raise the query's own error."""
        if result is None and not self.has_run:
            result = self("")
        if error := self.error:
            self.error = None
            raise error
        return result


class Results:
    def __init__(self, cache: Cache, tracker: Tracker) -> None:
        self._cache = cache
        self._window = cache.settings.coherence_window
        self._tracker, self.node = tracker, tracker.node
        # By table: the ttl, or None for the cache's own.
        self.tables: dict[str, float | None] = {}

    def add(self, tables: Iterable[str], ttl: Duration | None) -> None:
        seconds = None if ttl is None else positive_seconds(ttl, "ttl")
        self.tables = self.tables | dict.fromkeys(tables, seconds)
        self._tracker.forget()

    def query(
        self, sql: str, source: DataSource, connect: Callable[[], Interceptor | None]
    ) -> Query | None:
        """`connect` is called only if the catalog has to be asked."""
        tracker = self._tracker
        # A cached function's own entry needs to learn what it reads, and where.
        if tracker.node.closed or tracker.node.loads():
            return None
        catalog = tracker.catalog(source.database, source.settings.role)
        if (found := catalog.plans.get(sql, False)) is False:
            if not (interceptor := connect()) or interceptor.has_changed_the_schema:
                return None
            catalog.keep(sql, found := self._plan(sql, interceptor), len(sql))
        return found  # type: ignore[no-any-return]

    def key(
        self, query: Query, parameters: str, source: DataSource, interceptor: Interceptor | None
    ) -> str | None:
        """The key for these `spelled` parameters. None if this run has to go to the database."""
        tracker, lately = self._tracker, monotonic() - self._window
        # After a conflict or a lock, the caller needs a write that the node may not have heard of.
        if tracker.conflicts and any(
            tracker.conflicts.get(t, lately) > lately for t in query.tables
        ):
            return None
        if reason := tracker.sources.doubt(source, query.ambiguous):
            name = query.namespace.name
            message = f"a query of namespace {name!r} is not cached, since {reason}"
            tracker.node.warn_once("not_stored", name, message)
            return None
        if interceptor and (
            interceptor.locked_at > lately
            or not interceptor.may_skip(tracker, query.tags, query.table)
        ):
            return None
        digest = query.digest.copy()
        digest.update((tracker.sources.word(source) + parameters).encode(errors="surrogatepass"))
        return str(digest.hexdigest())

    def has_settings(self) -> bool:
        """Whether any connection has been seen to leave its usual data source."""
        return self._tracker.sources.has_switched

    def _plan(self, sql: str, interceptor: Interceptor) -> Query | None:
        tracker, steps = self._tracker, script_of(sql, interceptor.vendor).steps
        if len(steps) != 1 or steps[0].effect is not Effect.READ or steps[0].assigns:
            return None
        plan = interceptor.plan(tracker, steps[0], Call(None, sql, [()]))
        if steps[0].verb not in ("SELECT", "WITH") or not (statement := plan.statement):
            return None
        reading = plan.reading(interceptor)
        if steps[0].calls or reading.traits or reading.opaque or reading.missing:
            return None
        named = [*(read.table for read in statement.reads), *sorted(reading.tables)]
        tables = [name for name in named if not plan.facts(interceptor, name).views]
        if not tables or not self.tables.keys() >= {*tables}:
            return None
        name = f"sql.{tables[0]}"
        OF_QUERIES.add(name)
        ttls = [ttl for each in tables if (ttl := self.tables[each])]
        driver = type(interceptor.driver).__module__, type(interceptor).__module__
        return Query(
            namespace := self._cache.namespace(name, **_IN_THE_CALLER),
            hashlib.blake2b(f"{driver}{sql}".encode(errors="surrogatepass"), digest_size=16),
            {"ttl": min(ttls)} if ttls else {},
            tables,
            [tracker.tracked[each].tags.any for each in tables],
            interceptor.quote(tracker.tracked[tables[0]].name),
            # A schema that the text names is part of the key, unless it is an attached file's.
            {
                (schema, table): schemas
                for (schema, table), schemas in reading.ambiguous.items()
                if not (namespace.settings.vary_by or (schema and interceptor.vendor != "sqlite"))
            },
        )


def spelled(parameters: Any) -> str | None:
    """A text that differs for different parameters, or None if no result may be cached for them."""
    names, values = "", parameters or ()
    if type(parameters) is dict:
        names, values = repr([*parameters]), [*parameters.values()]
    try:
        text = repr(values) if _EXACT.issuperset(map(type, values)) else _spelled(list(values))
    except TypeError:
        return None
    return None if _RELATIVE_TIME.search(text) else names + text


def _spelled(value: Any) -> str:
    """Spell it as its base class does, since a subclass's own `repr` may hide the value."""
    if type(value) is list:
        return f"[{', '.join(map(_spelled, value))}]"
    for base in _PLAIN:
        if isinstance(value, base):
            return f"{type(value).__qualname__}:{base.__repr__(value)}"  # type: ignore[call-arg]
    raise TypeError
