"""Keeps entries apart by their *data source*: the database, schema and settings that they read.

A hit runs no loader, so a call's sources are predicted when it begins: from the sessions that it is
given, the router, and the settings of its thread's connections. The entry's name gets a word for
each source. When the loader runs, every statement is checked against those words, and a value from
a source that was not predicted is not stored. The main database with no settings has no word.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from tiered.contrib._sql.core import Load, Node
from tiered.contrib._sql.databases import Database, Databases
from tiered.contrib._sql.text.settings import UNKNOWN, Settings

_WORD = "sql"
_MAIN = f"{_WORD}main"
# Among what a namespace is known to read: something that depends on the application's settings.
_PERSONAL = "personal"
# In a scope: the application's listeners have run for the transaction, or are yet to run.
LISTENED, TO_LISTEN = " listened", " to listen"
_ADVICE = "pass the loader its session, make the choice before the call, or give it a vary_by"


class DataSource(NamedTuple):
    database: Database
    # The tenant's schema, where the ORM chooses one.
    scope: str = ""
    settings: Settings = Settings()


class Prediction(NamedTuple):
    sources: Collection[DataSource] = ()
    # Whether the call names its databases. If not, the loader may pick any.
    is_told: bool = True
    # Whether other calls of the namespace may have other data sources.
    varies: bool = False


# Gets what the namespace is known to read, and what the loader holds: None for a call without one.
Predict = Callable[[frozenset[str], list[object] | None], Prediction]


class _Reads(NamedTuple):
    """What a namespace's source depends on. Rules tell some of it, and loads show the rest."""

    selectors: frozenset[str] = frozenset()
    # A process that has not seen those loads must not find their entries under the plain key.
    word: str = ""


class DataSources:
    def __init__(
        self,
        node: Node,
        databases: Databases,
        predict: Predict,
        main: Callable[[], Database | None],
    ) -> None:
        self._node = node
        self._databases = databases
        self._predict = predict
        self.main = main
        self._reads: dict[str, _Reads] = {}
        # The namespaces whose keys hold their source already.
        self.exempt: set[str] = set()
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
        if namespace in self.exempt:
            return None
        reads = self._reads.get(namespace, _Reads())
        if held is not None:
            self._loading.add(namespace)
        sources, _, varies = self._predict(reads.selectors, held)
        if not (varies or reads.word or (self.has_switched and held is not None)):
            return None
        words = {self._word(source, ask=False): source for source in sources}
        for load in self._node.loads():  # The values around this one are made of it.
            self.learn(load, reads.selectors)
            for word, source in words.items():
                if not (self._is_predicted(load, word) or load.settings.vary_by):
                    self._check_unpredicted(load, source, ())
                if _PERSONAL in reads.selectors:
                    self._check_personal(load, source)
        found = [word or _MAIN for word in words] if any(words) else []
        if _PERSONAL in reads.selectors:
            found += [self._word(source, ask=False, own=True) for source in sources]
        return " ".join(sorted({*found, reads.word} - {""}))

    def learn(self, load: Load, selectors: Collection[str]) -> bool:
        """The load's source depends on these. False if its entry's name did not allow for that."""
        if load.namespace in self.exempt:
            return True
        reads = self._reads.get(load.namespace, _Reads())
        if not reads.selectors.issuperset(selectors):
            every = reads.selectors.union(selectors)
            reads = self._reads[load.namespace] = _Reads(
                every, f"of{_digest(tuple(sorted(every)))}"
            )
            self._node.begin_varying(load.namespace)
        if reads.word and not load.varies_by(reads.word):
            load.veto("its first read of a table that depends on the caller")
            return False
        return True

    def check(
        self, load: Load, source: DataSource, tables: Collection[str], *, personal: bool
    ) -> str:
        """A statement of the load reads these tables. Returns why it is not stored, or ""."""
        if load.settings.vary_by or load.namespace in self.exempt:
            return ""
        if personal and (reason := self._check_personal(load, source)):
            return reason
        if source.database.has_mixed_logins:
            return _veto(load, "its engine's connections lead to different databases")
        if _is_unknown(source):
            return _veto(load, "its connection has a setting whose value is not known")
        if self._is_predicted(load, word := self._word(source, ask=True)):
            several = len(self._databases.watched()) > 1
            if word or not several or self._predict(frozenset(), list(load.held())).is_told:
                return ""
        # An async call cannot wait for the server's name, so the first one goes by another.
        if load.varies_by(_word_for(source.database.provisional_name, source)):
            load.veto("its database had not been identified when the call began")
            return ""
        return self._check_unpredicted(load, source, tables)

    def origin(self, load: Load) -> list[str]:
        """The tag that names this node's main database, for a value that is made from rows."""
        if not (main := self.main()):
            return []
        # Under a `vary_by`, each tenant's connection may have another search path.
        return [main.origin_tag(with_schemas=not load.settings.vary_by)]

    def is_origin(self, tag: str) -> bool:
        return not (main := self.main()) or main.is_origin(tag)

    def word(self, source: DataSource) -> str | None:
        """For a key that is to hold its source. None if that is not known."""
        if source.database.has_mixed_logins or (any(source.settings) and _is_unknown(source)):
            return None
        return self._word(source, ask=False)

    def _check_personal(self, load: Load, source: DataSource) -> str:
        settings = source.settings.current(own=True)
        if UNKNOWN in dict(settings).values() or not (settings or self._word(source, ask=False)):
            return _veto(load, "it depends on a role or a setting that was not seen to be set")
        word = self._word(source, ask=False, own=True)
        if self.learn(load, [_PERSONAL]) and not load.varies_by(word):
            return _veto(load, "it depends on a setting that was made inside the loader")
        return ""

    def _check_unpredicted(self, load: Load, source: DataSource, tables: Collection[str]) -> str:
        database = source.database
        if source.scope.endswith(LISTENED):
            return _veto(load, "a listener that may choose a tenant ran inside the loader")
        if source.scope or source.settings.current(own=False):
            return _veto(load, "its schema, role or settings were chosen inside the loader")
        if not tables:
            return _veto(load, "its database was chosen inside the loader")
        named = any(type(each) is str and each == database.alias for each in load.held())
        if not named and self._databases.is_elsewhere_too(database, tables):
            return _veto(load, "its database was chosen inside the loader")
        return ""

    def _is_predicted(self, load: Load, word: str) -> bool:
        return load.varies_by(word or _MAIN) or not (word or load.varies_by(_WORD))

    def _word(self, source: DataSource, *, ask: bool, own: bool = False) -> str:
        return _word_for(self._name(source.database, ask), source, own=own)

    def _name(self, database: Database, ask: bool) -> str:
        """Empty for the main database. `ask`: for a load, which may ask a server again."""
        main, databases = self.main(), self._databases
        if database.has_mixed_logins:
            return UNKNOWN
        if database is main and not (ask and len(databases.watched()) > 1):
            return ""
        for each in (database, main) if main and main.address == database.address else [database]:
            each.identify() if ask else each.identify_once()
        database = databases.primary_of(database, ask=ask)
        return "" if main and databases.are_one(database, main) else database.name


def _word_for(name: str, source: DataSource, *, own: bool = False) -> str:
    settings = tuple(source.settings.current(own=own)) if any(source.settings) else ()
    parts = name, source.scope, settings
    return f"{_WORD}{_digest((own, *parts))}" if any(parts) else ""


def _is_unknown(source: DataSource) -> bool:
    return UNKNOWN in dict(source.settings.current(own=False)).values()


def _veto(load: Load, reason: str) -> str:
    load.veto(reason)
    return f"{reason}: {_ADVICE}"


@functools.lru_cache(maxsize=4096)
def _digest(parts: tuple[object, ...]) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
