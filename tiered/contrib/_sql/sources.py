"""Keeps entries apart by their *data source*: the database, schema and settings that they read.

A hit runs no loader, so a call's sources are *predicted* when it begins: from the sessions that it
is given, the router, and the settings of its thread's connections. The entry's name gets a word for
each source. The main database with no settings has no word.

A loader can still choose another source, by something that the call does not show. So each of its
queries is checked, with one of three outcomes:

- The query went where it was predicted to, and had nowhere else to go. The value is cached.
- The loader *could have* chosen: say, its table is in several schemas or databases, and the call
  picked none of them. The value is not cached (`load.veto`).
- The loader *has* chosen: say, it ran a SET. Its loads for other callers may look innocent, so
  their values are dropped too, and no node that hears of it caches them again (`_has_chosen`).
  For that, each value has a `CHOICE` tag, made of its namespace and its prediction.
"""

import functools
import hashlib
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tiered._integration import Load, Node
from tiered.contrib._sql.databases import EMPTY, UNASKED, Database, Databases
from tiered.contrib._sql.schema.catalog import Ambiguous
from tiered.contrib._sql.tags import CHOICE, as_targets
from tiered.contrib._sql.text.settings import UNKNOWN, Settings

_WORD = "sql"
_MAIN = f"{_WORD}main"
# Among what a namespace is known to read: something that depends on the application's settings.
_PERSONAL = "personal"
# A node reports a loader's choice again after so many seconds, for nodes that have started since.
_REPORT_EVERY = 1.0
# The namespaces of cached queries, whose keys hold their source already.
OF_QUERIES: set[str] = set()
_VARY = "give the namespace a vary_by"
_ADVICE = f"choose the tenant before the call, or {_VARY}"
_OR_PROMISE = "If no loader or listener chooses a tenant, give the Invalidator strict_tenants=False"


class Scope(str):
    """A tenant's schema. `chooser` is the tenant object or the schema map that it comes from."""

    chooser: object


def scope_by(chooser: object, text: str) -> str:
    if text:
        text = Scope(text)
        text.chooser = chooser
    return text


class DataSource(NamedTuple):
    database: Database
    # The tenant's schema, where the ORM chooses one.
    scope: str = ""
    settings: Settings = Settings()


class Prediction(NamedTuple):
    sources: Collection[DataSource] = ()
    # Whether other calls of the namespace may have other data sources.
    varies: bool = False
    # Given a query's interceptor: whether the call gave the loader that session or connection.
    holds: Callable[[object], bool] | None = None
    # Whether Django's router or an instance names a database, and does not leave it to the default.
    has_a_route: Callable[[], bool] = bool


@dataclass(eq=False)
class _Call:
    """A load's `Prediction`, as it was before the loader ran. It is kept in the load's `used`."""

    sources: Collection[DataSource] = ()
    words: tuple[str, ...] = ()
    holds: Callable[[object], bool] | None = None
    has_a_route: bool = False
    # Django's router, and not the loader, has picked the database of the next query.
    is_routed: bool = False


# Gets what the namespace is known to read, and what the loader holds: None for a call without one.
Predict = Callable[[frozenset[str], list[object] | None], Prediction]


class _Reads(NamedTuple):
    """What a namespace's source depends on. Rules tell some of it, and loads show the rest."""

    # The tables to ask Django's router about, the aliases that have tenants, and `_PERSONAL`.
    selectors: frozenset[str] = frozenset()
    # A process that has not seen those loads must not find their entries under the plain key.
    word: str = ""


class DataSources:
    def __init__(self, node: Node, databases: Databases, predict: Predict, *, strict: bool) -> None:
        self._node = node
        self._databases = databases
        self._predict = predict
        self.is_strict = strict
        self._reads: dict[str, _Reads] = {}
        # By namespace: the tables that its loads in this process have read.
        self._tables: dict[str, set[str]] = {}
        # The namespaces that have had a call with a loader.
        self._loading: set[str] = set()
        # Some connection has left its usual source, so every hit has to predict its own.
        self.has_switched = False
        # The `CHOICE` tags that some node has invalidated, each with when this node last did so.
        self.choices: dict[str, float] = {}

    def switch(self) -> None:
        if not self.has_switched:
            self.has_switched = True
            for namespace in list(self._loading):
                self._node.begin_varying(namespace)

    def expect(self, namespace: str, selectors: Iterable[str]) -> None:
        known = self._reads.get(namespace, _Reads())
        self._reads[namespace] = known._replace(selectors=known.selectors.union(selectors))

    def context(self, namespace: str, held: list[object] | None) -> str | None:
        """The words for the name of a call's entry. None if the namespace's calls never differ."""
        if namespace in OF_QUERIES:
            return None
        reads = self._reads.get(namespace, _Reads())
        if held is not None:
            self._loading.add(namespace)
        sources, varies, *_ = self._predict(reads.selectors, held)
        # A call inside other loaders counts as a query of theirs, since it may be a hit.
        for load in (loads := self._node.loads()):
            _call_of(load).is_routed = False  # The prediction may have asked the router.
            self._follow_choices(load)
        if not (varies or reads.word or (self.has_switched and held is not None)):
            return None
        personal = _PERSONAL in reads.selectors
        for load in loads:
            self._learn(load, reads.selectors)
            tables = self._tables.get(namespace, set())
            for source in sources if self._must_predict(load) else ():
                self._check_source(load, source, tables, None, personal=personal, is_routed=True)
        words = [self.word(source) for source in sources]
        found = [word or _MAIN for word in words] if any(words) else []
        found += [self.word(source, own=True) for source in sources if personal]
        return " ".join(sorted({*found, reads.word} - {""}))

    def before_load(self, load: Load) -> None:
        if not (self.is_strict and self._must_predict(load)):
            return
        selectors = self._reads.get(load.namespace, _Reads()).selectors
        sources, _, holds, has_a_route = self._predict(selectors, list(load.held()))
        if (has_a_choice := self._has_a_choice()) or sources:
            words = tuple(sorted({*map(self.word, sources)} - {""}))
            load.used.add(_Call(sources, words, holds, has_a_choice and has_a_route()))

    def note_a_route(self, *, by_router: bool) -> None:
        """Whether Django's router has just been asked, and so stands behind the next query."""
        for load in self._node.loads():
            _call_of(load).is_routed = by_router

    def note_a_bind(self) -> None:
        """A loader has told its session which engine to use."""
        for load in self._node.loads():
            _call_of(load).holds = None

    def check(
        self,
        load: Load,
        db: object,
        source: DataSource,
        tables: Collection[str],
        selectors: Collection[str],
        *,
        personal: bool,
        ambiguous: Ambiguous,
    ) -> None:
        """A query of the load has read these tables, through the interceptor `db`."""
        self._tables.setdefault(load.namespace, set()).update(tables)
        call = _call_of(load)
        is_routed, call.is_routed = call.is_routed, False
        if not (self._learn(load, selectors) and self._must_predict(load)):
            return
        if reason := self.doubt(source, ambiguous):
            is_choice = source.database.has_mixed_logins or any(named for named, _ in ambiguous)
            self._has_chosen(load, reason) if is_choice else load.veto(reason)
        self._check_source(load, source, tables, db, personal=personal, is_routed=is_routed)
        self._follow_choices(load)

    def doubt(self, source: DataSource, ambiguous: Ambiguous) -> str:
        """Why the source does not tell which data a query reads. Empty if it does."""
        database = source.database
        if database.has_mixed_logins:
            return f"its engine's connections lead to different databases: {_ADVICE}"
        if any(source.settings) and UNKNOWN in dict(source.settings.current(own=False)).values():
            return f"its connection has a setting whose value is not known: {_ADVICE}"
        if self.is_strict and database.may_choose:
            cause = "its engine has NullPool and a creator or a do_connect listener"
            return f"{cause}, which may pick a database for each caller: {_VARY}. {_OR_PROMISE}"
        scope = source.scope.lower()
        for (named, table), schemas in ambiguous.items() if self.is_strict else ():
            if named:
                is_chosen = scope == named or repr(named) in scope  # A tenant's, or in a map.
            else:
                is_chosen = bool(scope) or source.settings.names_a_schema
            if not is_chosen and len(rivals := self._databases.rivals(database, schemas)) > 1:
                cause = f"the table {table} is in both {rivals[0]} and {rivals[1]}"
                if named and database.vendor == "sqlite":
                    cause = f"each connection may attach another file as {named}"
                return f"{cause}, and the call has chosen no schema: {_ADVICE}. {_OR_PROMISE}"
        return ""

    def note_a_setting(self, *, by_listener: bool) -> None:
        """Veto the loads around a SET, even if the connection had that value already."""
        for load in filter(self._must_predict, self._node.loads()):
            if by_listener:
                cause = "a listener that may choose a tenant ran in the loader"
                load.veto(f"{cause}: {_ADVICE}. {_OR_PROMISE}")
            else:
                self._has_chosen(load, f"a setting was made inside the loader: {_ADVICE}")

    def note_unwatched(self, database: Database, table: str) -> None:
        """A statement on a database that nothing watches names a tracked table."""
        cause = f"it reads {table} from {database.label}, which the Invalidator does not watch"
        for load in filter(self._must_predict, self._node.loads() if self.is_strict else ()):
            if all(each.database is not database for each in _call_of(load).sources):
                self._has_chosen(load, f"{cause}: watch it, or {_VARY}. {_OR_PROMISE}")

    def note_the_origin(self, load: Load) -> None:
        """Tag a value that is made from rows with this node's main database."""
        if main := self._databases.main():
            # Under a `vary_by`, each tenant's connection may have another search path.
            load.depends_on([main.origin_tag(with_schemas=not load.settings.vary_by)])

    def is_origin(self, tag: str) -> bool:
        return not (main := self._databases.main()) or main.is_origin(tag)

    def word(self, source: DataSource, *, own: bool = False) -> str:
        """The source's word in an entry's name. `own`: count the application's settings too."""
        database = source.database
        name = UNKNOWN if database.has_mixed_logins else self._databases.name_of(database)
        return _word_for(name, source, own=own)

    def _has_a_choice(self) -> bool:
        return self.is_strict and len(self._databases.watched()) > 1

    def _must_predict(self, load: Load) -> bool:
        return not (load.settings.vary_by or load.namespace in OF_QUERIES)

    def _follow_choices(self, load: Load) -> None:
        """Give the value its `CHOICE` tag, and veto it if that was ever invalidated."""
        if self.is_strict and self._must_predict(load):
            load.depends_on([tag := _choice_tag(load)])
            if tag in self.choices:
                cause = "one of that namespace's loaders was seen to choose a tenant"
                load.veto(f"{cause}: {_ADVICE}. {_OR_PROMISE}")

    def _has_chosen(self, load: Load, reason: str) -> None:
        """Veto the load, and drop the values of all calls that have the same prediction."""
        call, tag, now = _call_of(load), _choice_tag(load), time.monotonic()
        # An audit or a refresh runs on another thread, so its prediction may not be its entry's.
        is_as_named = all(map(load.varies_by, call.words))
        if not (self.is_strict and is_as_named and (call.sources or not load.varies_by(_WORD))):
            load.veto(reason)
            return
        load.veto(f"{reason}. Until a restart, this also stops the namespace's other values")
        if self.choices.get(tag, -math.inf) + _REPORT_EVERY <= now:
            self.choices[tag] = now
            self._node.hand_over(self._node.queue(as_targets([tag])))

    def _learn(self, load: Load, selectors: Collection[str]) -> bool:
        """The load's source depends on these. False if its entry's name did not allow for that."""
        if load.namespace in OF_QUERIES:
            return True
        reads = self._reads.get(load.namespace, _Reads())
        if not reads.selectors.issuperset(selectors):
            every = reads.selectors.union(selectors)
            word = f"of{_digest(tuple(sorted(every)))}"
            reads = self._reads[load.namespace] = _Reads(every, word)
            self._node.begin_varying(load.namespace)
        if reads.word and not load.varies_by(reads.word):
            load.veto()
            return False
        return True

    def _check_personal(self, load: Load, source: DataSource) -> None:
        """Veto a query whose answer depends on who asks, unless the call was known to say who."""
        is_told = source.scope or source.settings.names_a_tenant
        if not is_told or UNKNOWN in dict(source.settings.current(own=True)).values():
            load.veto(f"it depends on a role or a setting that was not seen to be set: {_ADVICE}")
        elif self._learn(load, [_PERSONAL]) and not load.varies_by(self.word(source, own=True)):
            load.veto(f"it depends on a setting that was made inside the loader: {_ADVICE}")

    def _check_source(
        self,
        load: Load,
        source: DataSource,
        tables: Collection[str],
        db: object,
        *,
        personal: bool,
        is_routed: bool,
    ) -> None:
        """Veto a source that the loader chose, or could have chosen.

        For a cached value that the loader reads, `db` is None, and no `tables` stands for any.
        """
        database, call = source.database, _call_of(load)
        another_with = functools.partial(self._databases.another_with, database, tables)
        if personal:
            self._check_personal(load, source)
        if self._is_predicted(load, source):
            is_held = call.holds is not None and (db is None or call.holds(db))
            is_chosen = is_held or (call.has_a_route and is_routed)
            harmless = {EMPTY} if is_routed and database.has_idle_copies else set()
            if self._has_a_choice() and not is_chosen and (other := another_with(harmless)):
                load.veto(f"{_also_in(other)}. {_OR_PROMISE}" if tables else "")
        elif load.varies_by(_word_for(database.provisional_name, source)):
            load.veto()  # An async call cannot wait for the server to tell its name.
        elif source.scope:
            self._has_chosen(load, f"its schema was chosen inside the loader: {_ADVICE}")
        elif source.settings.current(own=False):
            # No choice of this loader's, whose own SET is seen. A pool may have handed them on.
            load.veto(f"its connection has settings that the call did not show: {_ADVICE}")
        elif tables and (other := another_with({UNASKED})):
            self._has_chosen(load, _also_in(other))
        elif other := another_with(set()):
            load.veto(_also_in(other) if tables else "")

    def _is_predicted(self, load: Load, source: DataSource) -> bool:
        word, scope, before = self.word(source), source.scope, _call_of(load).sources
        # A loader that names its caller's schema anew may name another one for the next caller.
        if before and isinstance(scope, Scope):
            scopes = (each.scope for each in before if isinstance(each.scope, Scope))
            if not any(each.chooser is scope.chooser for each in scopes):
                return False
        return load.varies_by(word or _MAIN) or not (word or load.varies_by(_WORD))


def _call_of(load: Load) -> _Call:
    return next((each for each in tuple(load.used) if type(each) is _Call), None) or _Call()


def _choice_tag(load: Load) -> str:
    return CHOICE + _digest((load.namespace, *_call_of(load).words))


def _also_in(other: Database) -> str:
    cause = f"{other.label} may have its tables too, and the call has chosen no database"
    how = "pass the loader its session or connection"
    if other.alias:
        how = "pass the loader its alias, have a router name the database of each query"
    return f"{cause}: {how}, declare a replica as one, or {_VARY}"


def _word_for(name: str, source: DataSource, *, own: bool = False) -> str:
    settings = tuple(source.settings.current(own=own)) if any(source.settings) else ()
    parts = name, source.scope, settings
    return f"{_WORD}{_digest((own, *parts))}" if any(parts) else ""


@functools.lru_cache(maxsize=4096)
def _digest(parts: tuple[object, ...]) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
