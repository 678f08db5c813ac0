"""Which data each watched database holds, and how far a replica has got.

Two databases count as one only if their servers say so, or the application has declared one to be a
replica of the other. With a single database there is nothing to tell apart, and nothing is asked.
"""

import contextlib
import os
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tiered._store.events import Target
from tiered.contrib._sql.raw_connection import RawConnection, SideConnection, is_mariadb
from tiered.contrib._sql.schema.catalog import LIFETIME, Catalog
from tiered.contrib._sql.text.parameters import MARK

# Whatever a `creator` or a connection's options say, these tell where it has arrived.
LOGIN = {
    "postgresql": "SELECT current_database(), session_user",
    "mysql": "SELECT database(), current_user()",
    "sqlite": "SELECT file, '' FROM pragma_database_list WHERE name = 'main'",
}
_SERVER = {
    "postgresql": "SELECT concat_ws(' ', inet_server_addr(), current_setting('port'), "
    "current_setting('search_path'), current_user), pg_is_in_recovery()",
    "mysql": "SELECT concat(@@hostname, @@port, @@datadir), @@read_only",
    "sqlite": "SELECT '', 0",
}
# A server's own id, and a text that holds the ids of those that it has replicated from.
_LINEAGE = {
    "postgresql": "SELECT id::text, id::text FROM pg_control_system() s(version, catalog, id)",
    "mysql": "SELECT @@server_uuid, @@gtid_executed",
}
# A primary's position, and whether a replica has reached it and will show that to its next query.
_POSITIONS = {
    "postgresql": (
        "SELECT pg_current_wal_lsn()::text",
        f"SELECT pg_last_wal_replay_lsn() >= CAST(CAST({MARK} AS text) AS pg_lsn), "
        "current_setting('transaction_isolation') = 'read committed'",
    ),
    "mysql": (
        "SELECT @@gtid_executed",
        f"SELECT GTID_SUBSET({MARK}, @@gtid_executed), @@transaction_isolation = 'READ-COMMITTED'",
    ),
    "mariadb": ("SELECT @@gtid_binlog_pos", f"SELECT MASTER_GTID_WAIT({MARK}, 0) = 0, 0"),
}
# A primary is asked for its position at most this often.
_SAMPLE_SECONDS = 0.05


class Identity(NamedTuple):
    server: str
    database: str
    user: str
    id: str = ""
    is_replica: bool = False
    sources: str = ""
    product: str = ""


class Database(ABC):
    """An engine of SQLAlchemy, or an alias of Django."""

    vendor: str
    # What its settings say of where it is.
    address: str
    # The name by which a loader's argument may choose it.
    alias: str | None = None
    # Stays the same when a test run puts another database in its source.
    key: object

    def __init__(self) -> None:
        self.replica_of: Database | None = None
        self.identity: Identity | None = None
        self._asked_again_at = 0.0
        self._token = uuid.uuid4().hex
        # What `LOGIN` gave on its first connection, and whether another has given something else.
        self.login: Any = None
        self.has_mixed_logins = False
        # The level that its transactions have unless they choose one.
        self.isolation = ""
        # What this process's prepared transactions owe, by their ids.
        self.prepared: dict[str, dict[Any, Collection[Target]]] = {}

    @abstractmethod
    def connect(self) -> SideConnection: ...

    @abstractmethod
    def is_open_to_threads(self) -> bool:
        """Whether a connection of tiered's own may be opened now, and would find the same data."""

    @property
    def name(self) -> str:
        """The same in every process, and for no database with other data."""
        return repr((self.address, self.identity[:4] if self.identity else self._token))

    @property
    def was_asked(self) -> bool:
        return bool(self._asked_again_at)

    def identify(self) -> Identity | None:
        """Asks once in a while, since a replica may be promoted. None until it has answered."""
        if (now := time.monotonic()) > self._asked_again_at and self.vendor in LOGIN:
            self._asked_again_at = now + LIFETIME
            if not self.is_open_to_threads():
                self.identity = self.identity or Identity(self._token, "", "")
                return self.identity
            with contextlib.suppress(Exception), contextlib.closing(self.connect()) as db:
                self.identity = _identity(db)
        return self.identity


def _identity(db: RawConnection) -> Identity:
    ((server, is_replica),), ((database, user),) = map(
        db.query, (_SERVER[db.vendor], LOGIN[db.vendor])
    )
    product, lineage = "mariadb" if is_mariadb(db) else db.vendor, ("", "")
    with contextlib.suppress(Exception):  # Not every server tells, or tells every user.
        (lineage,) = db.query(_LINEAGE[product])
    return Identity(server, database, user, lineage[0], bool(is_replica), lineage[1], product)


class Databases:
    """Those of one `Invalidator`. The first is its main database."""

    def __init__(self, watched: Callable[[], Sequence[Database]]) -> None:
        self.watched = watched
        self._catalogs: dict[Database, Catalog] = {}
        self._primaries: dict[Database, _Primary] = {}

    def primary_of(self, database: Database, *, ask: bool) -> Database:
        """The database that it is a replica of, or itself."""
        if database.replica_of:
            return database.replica_of
        own = database.identity
        if not (own and own.is_replica):
            return database
        others = [(each, each.identify() if ask else each.identity) for each in self.watched()]
        primaries = {
            other.server: each
            for each, other in reversed(others)
            if other and other.id and not other.is_replica
            if other.id in own.sources and other.database == own.database
        }
        return primaries.popitem()[1] if len(primaries) == 1 else database

    def are_one(self, one: Database, other: Database) -> bool:
        return one is other or one.name == other.name

    def is_elsewhere_too(self, database: Database, tables: Collection[str]) -> bool:
        """Whether a database with other data has one of these tables, or may have."""
        primary_database = self.primary_of(database, ask=True)
        for other in self.watched():
            other.identify()
            if self.are_one(self.primary_of(other, ask=True), primary_database):
                continue
            catalog = self._catalogs.get(other)
            if catalog is None or catalog.expires < time.monotonic():
                catalog = self._catalogs[other] = Catalog()
            if not (tables and other.is_open_to_threads()):
                return True
            try:
                with contextlib.closing(other.connect()) as db:  # It connects only to ask.
                    if any(each.exists for each in catalog.about(db, tables).values()):
                        return True
            except Exception:
                return True
        return False

    def lags(self, database: Database) -> bool:
        """Whether it is a replica, and not just another name for its primary's server."""
        own, declared = database.identity, database.replica_of
        if declared and own and (other := declared.identify()):
            return own[:2] != other[:2] and database.address != declared.address
        return bool(declared or (own and own.is_replica))

    def reached(
        self, database: Database, db: RawConnection, tick: int, *, fresh: bool
    ) -> int | None:
        """A tick whose writes have all reached the replica, or -1. None if that cannot be asked.

        `fresh`: the link's transaction has no snapshot yet.
        """
        primary_database = self.primary_of(database, ask=True)
        identity = primary_database.identify()
        if primary_database is database or not identity or identity.product not in _POSITIONS:
            return None
        ask_primary, ask_replica = _POSITIONS[identity.product]
        primary = self._primaries.setdefault(primary_database, _Primary(primary_database))
        for tick_then, position in primary.positions(ask_primary, tick):
            ((has_reached, shows_it),) = db.query(ask_replica, [position])
            if has_reached is None:
                return None
            if has_reached and (fresh or shows_it):
                return tick_then
        return -1 if primary.samples else None

    def close(self) -> None:
        while self._primaries:
            self._primaries.popitem()[1].close()


class _Primary:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._by_process: dict[int, SideConnection] = {}
        # The newest first: a node's tick, and the primary's position just after it.
        self.samples: list[tuple[int, str]] = []
        self._sampled_at = self._kept_at = 0.0

    def positions(self, sql: str, tick: int) -> list[tuple[int, str]]:
        """A new one, and one from some seconds ago for a replica that is always a little behind."""
        now = time.monotonic()
        due = now > self._sampled_at + _SAMPLE_SECONDS and tick not in dict(self.samples)
        if due and self._lock.acquire(blocking=False):
            try:
                self._sampled_at = now
                db = self._by_process.setdefault(os.getpid(), self._database.connect())
                ((position,),) = db.query(sql)
                older = self.samples[1:]
                if now > self._kept_at + LIFETIME / 10:
                    older, self._kept_at = self.samples[:2], now
                self.samples = [(tick, position), *older] if position else []
            except Exception:  # The primary is down, so the old samples have to do.
                self.close()
            finally:
                self._lock.release()
        return self.samples

    def close(self) -> None:
        if db := self._by_process.pop(os.getpid(), None):
            with contextlib.suppress(Exception):
                db.close()
