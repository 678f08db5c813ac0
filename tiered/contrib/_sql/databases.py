"""Which data each watched database holds, and how far a replica has got.

Two databases count as one only if their servers say so, or the application has declared one to be a
replica of the other. That holds between nodes too: each value is tagged with its node's main
database, its *origin*, and a node with another main database takes the value for a miss.
"""

import contextlib
import functools
import os
import socket
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from tiered._base import threads
from tiered._base.runtime import BLOCKING
from tiered._integration import ORIGIN, Target
from tiered.contrib._sql.raw_connection import RawConnection, SideConnection
from tiered.contrib._sql.schema.catalog import LIFETIME, Catalog
from tiered.contrib._sql.text.parameters import MARK

# These ask which database and user a connection really has, whatever its URL or `creator` says.
LOGIN = {
    "postgresql": "SELECT current_database(), session_user, current_setting('search_path')",
    "mysql": "SELECT database(), current_user()",
    "sqlite": "SELECT file, '' FROM pragma_database_list WHERE name = 'main'",
}
# An `Identity`'s `server`, `is_replica`, `schemas` and `instance`, and whether it tells its id.
_SERVER = {
    "postgresql": "SELECT concat_ws(' ', inet_server_addr(), current_setting('port'), "
    "current_setting('search_path'), current_user), pg_is_in_recovery(), "
    "current_schemas(false)::text, extract(epoch FROM pg_postmaster_start_time())::text, "
    "has_function_privilege('pg_control_system()', 'EXECUTE')",
    "mysql": "SELECT concat(@@hostname, @@port, @@datadir), @@read_only, '', '', "
    "version() NOT LIKE '%MariaDB%'",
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
# What a database's copy of a table is like.
_ABSENT, EMPTY, _FILLED, UNASKED = "absent", "empty", "filled", "unasked"


class Identity(NamedTuple):
    server: str
    database: str
    user: str
    # Its replicas and its copies from a backup may have the same one.
    id: str = ""
    is_replica: bool = False
    # Holds the ids of the servers that it has replicated from.
    lineage: str = ""
    product: str = ""
    schemas: str = ""
    # The same by any route to the server, and for no other server.
    instance: str = ""


class Database(ABC):
    """An engine of SQLAlchemy, or an alias of Django."""

    vendor: str
    # What its settings say of where it is.
    address: str
    # What its settings call the database, and what a warning calls it.
    catalog_name: str
    label: str
    alias: str | None = None
    # Stays the same when a test run puts another database in its place.
    key: object
    # The application's code opens a connection for each use, and so may pick another database.
    may_choose = False

    @property
    def has_idle_copies(self) -> bool:
        """Whether an empty table in another database may be one that only a migration has made."""
        return False

    def owns(self, name: str) -> bool:
        """Whether that is the name of this database."""
        return name == self.catalog_name

    @property
    def trackers(self) -> Sequence[Any]:
        """The `Tracker` of each `Invalidator` that watches this database."""
        return ()

    def __init__(self) -> None:
        self.replica_of: Database | None = None
        self.identity: Identity | None = None
        self._asked_again_at = 0.0
        self._is_asking = False
        # Its name until its server has been asked. No other process has the same.
        self.provisional_name = uuid.uuid4().hex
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
        """A name that is the same in every process, and that no database with other data has."""
        return repr((self.address, self.identity[:4])) if self.identity else self.provisional_name

    def identify(self, db: RawConnection | None = None) -> Identity | None:
        """Ask its server who it is, once in a while, since a replica may be promoted. Blocks.

        `db` is a connection that has changed no setting. Without one, this opens its own.
        """
        is_needed = not self.identity and (db or self._is_asking)
        if (is_needed or time.monotonic() > self._asked_again_at) and self.vendor in LOGIN:
            self._asked_again_at = time.monotonic() + LIFETIME
            if db:
                self.identity = self._ask(db)
            elif self.is_open_to_threads():
                self._is_asking = True
                with contextlib.suppress(Exception), contextlib.closing(self.connect()) as side:
                    self.identity = self._ask(side)
                self._is_asking = False
        return self.identity

    def identified(self) -> Identity | None:
        """`identify` for a hit, which waits only for the first answer, and not on an event loop."""
        if not self.identity and time.monotonic() > self._asked_again_at:
            if not BLOCKING.stalls_a_loop():
                return self.identify()
            threads.start("identify", self.identify)
        return self.identity

    def is_also(self, other: "Database") -> bool:
        """Whether the two are one database of one server, perhaps for different users."""
        ours, theirs = self.identity, other.identity
        if not (ours and theirs):
            return False
        return (ours.instance, ours.database) == (theirs.instance, theirs.database)

    def origin_tag(self, *, with_schemas: bool) -> str:
        data, schemas, *route = self._origin()
        return ORIGIN + ".".join([data, schemas * with_schemas, *route])

    def is_origin(self, tag: str) -> bool:
        """Whether the tag names this database. A failover changes the instance but no address."""
        data, schemas, instance, address = self._origin()
        theirs = tag.removeprefix(ORIGIN).split(".")
        is_same_data = theirs[:2] in ([data, schemas], [data, ""])
        return is_same_data and (instance in theirs[2:] or address in theirs[2:])

    def _origin(self) -> list[str]:
        # Another vendor cannot be asked.
        unasked = self.provisional_name if self.vendor in LOGIN else self.address
        return _digests(self.identified() or Identity("", "", "", unasked), self.address)

    def _ask(self, db: RawConnection) -> Identity:
        database, user, *_ = db.query(LOGIN[db.vendor])[0]
        if db.vendor == "sqlite":  # One with no file is in this process's memory.
            host = socket.gethostname() if database else self.provisional_name
            return Identity(host, database, user, instance=host)
        ((server, is_replica, schemas, instance, has_id),) = db.query(_SERVER[db.vendor])
        id, lineage = db.query(_LINEAGE[db.vendor])[0] if has_id else ("", "")
        product = "mariadb" if db.vendor == "mysql" and not has_id else db.vendor
        ids = id, bool(is_replica), lineage, product
        return Identity(server, database, user, *ids, schemas, instance or server)


@functools.lru_cache(maxsize=64)
def _digests(identity: Identity, address: str) -> list[str]:
    data = identity.id or identity.instance, identity.database
    parts = data, identity.schemas, identity.instance, address
    return [xxh3_64_hexdigest(repr(each).encode())[:10] for each in parts]


class Databases:
    """The databases that one `Invalidator` watches."""

    def __init__(
        self, watched: Callable[[], Sequence[Database]], main: Callable[[], Database | None]
    ) -> None:
        self.watched, self.main = watched, main
        # By database: when to ask again, and what its copies of some tables are like.
        self.copies: dict[Database, tuple[float, dict[str, str]]] = {}
        self._primaries: dict[Database, _Primary] = {}

    def identify(self, database: Database) -> None:
        """Ahead of a load's query: ask the servers that `name_of` compares it with."""
        own, main = database.identify(), self.main()
        for each in self.watched():
            if (own and own.is_replica) or (each is main and each.address == database.address):
                each.identify()

    def name_of(self, database: Database) -> str:
        """The name that a primary shares with its replicas. Empty for the main database."""
        main = self.main()
        if database is main:
            return ""
        for each in (database, main) if main and main.address == database.address else [database]:
            each.identified()
        name = self._primary_of(database).name
        return "" if main and name == self._primary_of(main).name else name

    def _primary_of(self, database: Database) -> Database:
        """The database that it is a replica of, or itself."""
        own = database.identity
        if database.replica_of or not (own and own.is_replica):
            return database.replica_of or database
        primaries = {
            other.server: each
            for each in reversed(self.watched())
            if (other := each.identified()) and other.id and not other.is_replica
            if other.id in own.lineage and other.database == own.database
        }
        return primaries.popitem()[1] if len(primaries) == 1 else database

    def rivals(self, database: Database, schemas: Collection[str]) -> list[str]:
        """Those of the schemas between which a connection of this database may be switched.

        MySQL's schemas are databases. A watched one has connections of its own: see `another_with`.
        """
        if database.vendor != "mysql" or (own := database.catalog_name) not in schemas:
            return sorted(schemas)
        return [own, *sorted(s for s in schemas if not any(d.owns(s) for d in self.watched()))]

    def another_with(
        self, database: Database, tables: Collection[str], harmless: set[str]
    ) -> Database | None:
        """A database with other data that has one of these tables, in no `harmless` state."""
        for other in self.watched():
            self.identify(other)
            if self.name_of(other) == self.name_of(database) or other.is_also(database):
                continue
            if not (tables and {_ABSENT, *harmless}.issuperset(self._copies_in(other, tables))):
                return other
        return None

    def _copies_in(self, database: Database, tables: Collection[str]) -> list[str]:
        expires, known = self.copies.get(database, (0.0, {}))
        if expires < time.monotonic():
            _, known = self.copies[database] = time.monotonic() + LIFETIME, {}
        missing = [name for name in tables if name not in known]
        if missing and (identity := database.identity) and database.is_open_to_threads():
            known |= dict.fromkeys(missing, UNASKED)
            with contextlib.suppress(Exception), contextlib.closing(database.connect()) as db:
                for name, facts in Catalog().about(db, missing).items():
                    # MySQL's catalog also lists the tables of its server's other databases.
                    is_anothers = db.vendor == "mysql" and identity.database not in facts.schemas
                    if is_anothers or not facts.exists:
                        known[name] = _ABSENT
                    else:
                        has_rows = db.query(f"SELECT 1 FROM {db.quote(name)} LIMIT 1")
                        known[name] = _FILLED if has_rows else EMPTY
        return [known.get(name, UNASKED) for name in tables]

    def lags(self, database: Database) -> bool:
        """Whether it is a replica, and not just another name for its primary's server."""
        own, declared = database.identity, database.replica_of
        # Only Django's settings tell the server. An engine's `creator` may ignore its URL.
        if declared and database.alias and database.address == declared.address:
            return False
        if declared and own and (other := declared.identify()):
            return own[:2] != other[:2]
        return bool(declared or (own and own.is_replica))

    def reached(
        self, database: Database, db: RawConnection, tick: int, *, fresh: bool
    ) -> int | None:
        """A tick whose writes have all reached the replica, or -1. None if that cannot be asked.

        `fresh`: the transaction of `db` has no snapshot yet.
        """
        primary_database = self._primary_of(database)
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
