"""Keeps entries apart by their *data source*: the database, schema and settings that they read.

A hit runs no loader, so a call's sources are predicted when it begins: from the sessions that it is
given, the router, and the settings of its thread's connections. The entry's name gets a word for
each source. The main database with no settings has no word. When the loader runs, its value is
stored only if both of these hold for each of its queries:

- The query's source was predicted.
- No other call that is predicted alike can have its loader choose other data. The catalogs tell
  where that is possible: a table is in several schemas or databases, or has row-level security.
  There, the call must have made its choice before it began.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from tiered._integration import Load, Node
from tiered.contrib._sql.databases import Database, Databases
from tiered.contrib._sql.schema.catalog import Ambiguous
from tiered.contrib._sql.text.settings import UNKNOWN, Settings

_WORD = "sql"
_MAIN = f"{_WORD}main"
# Among what a namespace is known to read: something that depends on the application's settings.
_PERSONAL = "personal"
# Noted of a load whose call has chosen its database.
_CHOSEN = object()
# The namespaces of cached queries, whose keys hold their source already.
OF_QUERIES: set[str] = set()
_ADVICE = "choose the tenant before the call, or give the namespace a vary_by"
_OR_PROMISE = "If no loader or listener ever chooses one, give the Invalidator strict_tenants=False"


class DataSource(NamedTuple):
    database: Database
    # The tenant's schema, where the ORM chooses one.
    scope: str = ""
    settings: Settings = Settings()


class Prediction(NamedTuple):
    sources: Collection[DataSource] = ()
    # Whether other calls of the namespace may have other data sources.
    varies: bool = False
    # Whether the call has chosen its database, and has not just left that to a default.
    is_chosen: Callable[[], bool] = bool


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
        sources, varies, _ = self._predict(reads.selectors, held)
        if not (varies or reads.word or (self.has_switched and held is not None)):
            return None
        personal = _PERSONAL in reads.selectors
        for load in self._node.loads():  # The values around this one are made of it.
            self._learn(load, reads.selectors)
            tables = self._tables.get(namespace, set())
            for source in sources if self._must_predict(load) else ():
                self._check_source(load, source, tables, personal=personal)
        words = [self.word(source) for source in sources]
        found = [word or _MAIN for word in words] if any(words) else []
        found += [self.word(source, own=True) for source in sources if personal]
        return " ".join(sorted({*found, reads.word} - {""}))

    def before_load(self, load: Load) -> None:
        if self._has_a_choice() and self._must_predict(load):
            selectors = self._reads.get(load.namespace, _Reads()).selectors
            if self._predict(selectors, list(load.held())).is_chosen():
                load.used.add(_CHOSEN)

    def check(
        self,
        load: Load,
        source: DataSource,
        tables: Collection[str],
        selectors: Collection[str],
        *,
        personal: bool,
        ambiguous: Ambiguous,
    ) -> None:
        """A query of the load has read these tables."""
        self._tables.setdefault(load.namespace, set()).update(tables)
        if self._learn(load, selectors) and self._must_predict(load):
            if reason := self.doubt(source, ambiguous):
                load.veto(reason)
            self._check_source(load, source, tables, personal=personal)

    def doubt(self, source: DataSource, ambiguous: Ambiguous) -> str:
        """Why the source does not tell which data a query reads. Empty if it does."""
        if source.database.has_mixed_logins:
            return f"its engine's connections lead to different databases: {_ADVICE}"
        if any(source.settings) and UNKNOWN in dict(source.settings.current(own=False)).values():
            return f"its connection has a setting whose value is not known: {_ADVICE}"
        if ambiguous and self.is_strict and not (source.scope or source.settings.names_a_schema):
            for table, schemas in ambiguous.items():
                if len(rivals := self._databases.rivals(source.database, schemas)) > 1:
                    cause = f"the table {table} is in both {rivals[0]} and {rivals[1]}"
                    return f"{cause}, and the call has chosen no schema: {_ADVICE}. {_OR_PROMISE}"
        return ""

    def note_a_setting(self, *, by_listener: bool) -> None:
        """Veto the loads around a SET, even if the connection had that value already."""
        reason = f"a setting was made inside the loader: {_ADVICE}"
        if by_listener:
            reason = (
                f"a listener that may choose a tenant ran in the loader: {_ADVICE}. {_OR_PROMISE}"
            )
        for load in filter(self._must_predict, self._node.loads()):
            load.veto(reason)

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
        self, load: Load, source: DataSource, tables: Collection[str], *, personal: bool
    ) -> None:
        """Veto a source that the loader chose, or could have. No `tables` stands for any."""
        database = source.database
        if personal:
            self._check_personal(load, source)
        if self._is_predicted(load, self.word(source)):
            if self._has_a_choice() and _CHOSEN not in load.used:
                self._check_database(load, database, tables, usual=True)
        elif load.varies_by(_word_for(database.provisional_name, source)):
            load.veto()  # An async call cannot wait for the server to tell its name.
        elif source.scope or source.settings.current(own=False):
            load.veto(f"its schema or settings were chosen inside the loader: {_ADVICE}")
        else:
            self._check_database(load, database, tables, usual=False)

    def _check_database(
        self, load: Load, database: Database, tables: Collection[str], *, usual: bool
    ) -> None:
        """The loader was free to pick its database: veto if another has the tables too."""
        if other := self._databases.another_with(database, tables, usual=usual):
            cause = f"{other.label} may have its tables too, and the call has chosen no database"
            advice = f"{_ADVICE}. {_OR_PROMISE}" if usual else _ADVICE
            load.veto(f"{cause}: {advice}" if tables else "")

    def _is_predicted(self, load: Load, word: str) -> bool:
        return load.varies_by(word or _MAIN) or not (word or load.varies_by(_WORD))


def _word_for(name: str, source: DataSource, *, own: bool = False) -> str:
    settings = tuple(source.settings.current(own=own)) if any(source.settings) else ()
    parts = name, source.scope, settings
    return f"{_WORD}{_digest((own, *parts))}" if any(parts) else ""


@functools.lru_cache(maxsize=4096)
def _digest(parts: tuple[object, ...]) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
