"""Django's aliases and connections, as the shared code knows them."""

import math
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django.db import connections, router

from tiered._base.runtime import BLOCKING, drive
from tiered._integration import Node, Target, Transaction, Update
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.interceptor import Interceptor
from tiered.contrib._sql.raw_connection import RawConnection, SideConnection
from tiered.contrib._sql.sources import scope_by
from tiered.contrib._sql.text.settings import Settings
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib.django._tests import is_testing

# By alias. The tuples are replaced, never changed.
TRACKERS: dict[str, tuple[Tracker, ...]] = {}
_ADDRESS = ("ENGINE", "HOST", "PORT", "NAME", "USER")
_DATABASES: dict[tuple[str, Any], "Alias"] = {}
# By alias: its database's name before any test run.
_FIRST_NAMES: dict[str, str] = {}
# By the driver's connection: a pool hands one on with the settings that it has.
_POOLED_SETTINGS: weakref.WeakKeyDictionary[Any, Settings] = weakref.WeakKeyDictionary()


def every_tracker() -> set[Tracker]:
    return {each for some in TRACKERS.values() for each in some}


def database_of(alias: str) -> "Alias":
    """A test run gives an alias another name, and so another database."""
    settings = connections.settings[alias]
    if (found := _DATABASES.get((alias, settings["NAME"]))) is None:
        found = _DATABASES.setdefault((alias, settings["NAME"]), Alias(alias, settings))
    return found


def scope_of(connection: Any) -> str:
    """The schema that django-tenants has chosen."""
    schema = getattr(connection, "schema_name", "")
    return schema and scope_by(getattr(connection, "tenant", None), schema)


class Alias(Database):
    alias: str

    def __init__(self, alias: str, settings: dict[str, Any]) -> None:
        super().__init__()
        self.key = self.alias = alias
        self.vendor = connections[alias].vendor
        self.catalog_name, self.label = str(settings["NAME"]), f"the database {alias!r}"
        real = re.escape(_FIRST_NAMES.setdefault(alias, self.catalog_name))
        tested = re.escape(str(settings["TEST"]["NAME"]))
        # A parallel run adds a worker's number.
        self._twins = re.compile(rf"{real}|(test_{real}|{tested})(_(gw)?\d+)?")
        # Such as a `service`, an `assume_role` or a search path.
        options = [
            (k, v) for k, v in settings["OPTIONS"].items() if type(v) is str and "pass" not in k
        ]
        self.address = repr([*(str(settings.get(part)) for part in _ADDRESS), *sorted(options)])
        if (primary := settings["TEST"]["MIRROR"]) and primary != alias:
            self.replica_of = database_of(primary)

    @property
    def name(self) -> str:
        """Django's settings identify the database, unless it is an SQLite in memory."""
        return (
            super().name if "memory" in self.address and self.vendor == "sqlite" else self.address
        )

    @property
    def has_idle_copies(self) -> bool:
        return not router.routers  # Then `migrate` makes every table in every database.

    def owns(self, name: str) -> bool:
        """The real database and those of its test runs count as one: no loader picks among them."""
        return name == self.catalog_name or bool(self._twins.fullmatch(name))

    @property
    def trackers(self) -> Sequence[Tracker]:
        return TRACKERS.get(self.alias, ())

    def connect(self) -> SideConnection:
        return _SideConnection(self.alias)

    def is_open_to_threads(self) -> bool:
        # A test run forbids other threads, shares one SQLite among them, and drops its database.
        return not is_testing()


class DjangoConnection(RawConnection):
    style = "format"

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.vendor = connection.vendor

    def cursor(self) -> Any:
        return self.connection.create_cursor()

    def _run(self, sql: str, values: tuple[Any, ...]) -> list[Any]:
        with self.connection.wrap_database_errors:
            return super()._run(sql, values)


class _SideConnection(DjangoConnection, SideConnection):
    """It connects at its first query."""

    def __init__(self, alias: str) -> None:
        # Another connection would not find an SQLite in memory, or would wait for this one's lock.
        own = connections[alias]
        self._is_borrowed = own.vendor == "sqlite" and own.connection is not None
        super().__init__(own if self._is_borrowed else connections.create_connection(alias))
        if not self._is_borrowed:
            options = {k: v for k, v in own.settings_dict["OPTIONS"].items() if k != "pool"}
            self.connection.settings_dict = own.settings_dict | {
                "AUTOCOMMIT": True,
                "OPTIONS": options,
            }
            self.connection.inc_thread_sharing()
            self.connection.tiered_interceptor = False

    def cursor(self) -> Any:
        self.connection.ensure_connection()
        return super().cursor()

    def close(self) -> None:
        if not self._is_borrowed:
            self.connection.close()


class DjangoInterceptor(Interceptor, DjangoConnection):
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        super().__init__(database_of(connection.alias), connection.connection)
        self._pooled: dict[Node, _Pooled] = {}
        self.has_a_pool = bool(connection.settings_dict["OPTIONS"].get("pool"))
        if self.has_a_pool:
            self.settings = _POOLED_SETTINGS.get(self.driver, self.settings)

    def run(self, flow: Any) -> None:
        drive(flow(BLOCKING))

    def hold_the_pool(self) -> None:
        """A thread keeps its connection from psycopg's pool until its request ends."""
        for tracker in self.trackers:
            if tracker.node not in self._pooled:
                self._pooled[tracker.node] = _Pooled(tracker.node, self.connection.pool)
            self._pooled[tracker.node].enter()

    def close(self, close: Callable[[], object]) -> None:
        if self.has_a_pool:  # Another thread may have the connection before `close` returns.
            _POOLED_SETTINGS[self.driver] = self._saved_settings.get("", self.settings)
        try:
            close()
        finally:
            # Django keeps an SQLite in memory open.
            if self.connection.connection is None or self.connection.closed_in_transaction:
                self.roll_back(bool)
                while self._pooled:
                    self._pooled.popitem()[1].discard()
            if self.connection.connection is None:
                self.connection.tiered_interceptor = None  # Leaves no cycle of references.


class _Pooled(Transaction):
    """Stands for a pooled connection, so that its thread joins no load that is waiting for one."""

    def __init__(self, node: Node, pool: Any) -> None:
        super().__init__(node)
        self._pool = pool
        self.began = math.inf

    def touch(self, targets: Iterable[Target]) -> bool:
        return False

    def stage(self, update: Update) -> bool:
        return False

    def starves_a_load(self) -> bool:
        return bool(self._pool.get_stats().get("requests_waiting"))


def known_interceptor(connection: Any) -> DjangoInterceptor | None:
    found = getattr(connection, "tiered_interceptor", None)
    # A copy of Django's connection object has the original's attributes.
    is_its_own = found and found.connection is connection and found.driver is connection.connection
    return found if is_its_own else None


def interceptor_of(connection: Any) -> DjangoInterceptor | None:
    """None if the connection is not open, or nothing watches it."""
    if (interceptor := known_interceptor(connection)) is None and TRACKERS.get(connection.alias):
        old = getattr(connection, "tiered_interceptor", None)
        if old is False or connection.connection is None:
            return None
        if old and old.connection is connection:
            old.end(committed=False)
        interceptor = connection.tiered_interceptor = DjangoInterceptor(connection)
        for tracker in interceptor.trackers:
            tracker.connected()
    return interceptor
