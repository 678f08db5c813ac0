"""One connection of a watched database: its transaction, and the settings that end with that."""

import contextlib
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tiered._base.runtime import Runtime
from tiered.contrib._sql import isolation, outbox
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.raw_connection import RawConnection, mysql_code
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.text.settings import Settings
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib._sql.transaction import SqlTransaction

# libpq's states of a connection.
_IDLE, _ABORTED = 0, 3
# MySQL's errors for a table that this session may not write or does not find, and for any write.
_OUT_OF_REACH, _READ_ONLY = (1044, 1046, 1099, 1100, 1142, 1146), (1290, 1792)
_NO_SETTINGS = Settings()


class ConnectionState(RawConnection):
    def __init__(self, database: Database, driver: Any, adapter: Any = None) -> None:
        """`adapter` is SQLAlchemy's blocking wrapper, if the driver's connection is async."""
        self.database = database
        self.vendor = database.vendor
        self.driver = driver
        self._adapter = adapter or driver
        libpq = getattr(driver, "pgconn", None) or getattr(driver, "info", None)
        self._libpq: Any = libpq if hasattr(libpq, "transaction_status") else None
        self.transactions: dict[Tracker, SqlTransaction] = {}
        self.settings = _NO_SETTINGS
        # PostgreSQL's settings at each savepoint, and under "" at the start of the transaction.
        self._saved_settings: dict[str, Settings] = {}
        # A BEGIN was sent as a statement, and so was MySQL's LOCK TABLES.
        self._has_begun = self._has_locked = False
        # In this transaction a statement has run, has failed, or is only assumed to have written.
        self._has_run = self._has_failed = self._is_unsure = False
        self.isolation = isolation.Isolation()
        self.has_snapshot = self._holds_locks = False
        # When it last took a lock that may outlast its transaction, such as an advisory one.
        self.locked_at = -math.inf
        # The driver's own cursor has written, so the driver's own commit may have followed.
        self._may_commit_unseen = False
        # A transaction that has changed the schema has catalogs of its own until it ends.
        self._own_catalogs: dict[Tracker, Catalog] | None = None
        # Set once it has made a temporary trigger or view, which other connections do not see.
        self._catalog_suffix = ""
        # What ROW_COUNT() or changes() would give, had tiered not run statements of its own since.
        self._row_count: int | None = None

    @property
    def trackers(self) -> list[Tracker]:
        return [each for each in self.database.trackers if not each.node.closed]

    @abstractmethod
    def run(self, flow: Callable[[Runtime], Coroutine[Any, Any, None]]) -> None: ...

    def starves_a_load(self) -> bool:
        """Whether others are waiting for a connection of its pool."""
        return False

    def autocommits(self) -> bool:
        driver = self.driver
        if self.vendor == "sqlite":
            return getattr(driver, "autocommit", 0) is True or driver.isolation_level is None
        if self.vendor == "mysql" and hasattr(driver, "get_autocommit"):
            return bool(driver.get_autocommit())
        return getattr(self._adapter, "autocommit", False) is True

    def in_transaction(self) -> bool:
        """Whether one is open, or the next statement will open one."""
        if self.vendor == "sqlite":
            return self.driver.in_transaction or not self.autocommits()
        if self._libpq:
            return not self.autocommits() or self._libpq.transaction_status != _IDLE
        return self._has_begun or not self.autocommits()

    def transaction(self, tracker: Tracker) -> SqlTransaction:
        """The open transaction, made if need be. The current thread or task joins it."""
        if (transaction := self.transactions.get(tracker)) is None:
            if not tracker.node.has_joined:
                self.run(tracker.node.join)
            relay = tracker.relays.get(self.database.key)
            transaction = self.transactions[tracker] = SqlTransaction(tracker.node, relay, self)
            transaction.starves = self.starves_a_load
        else:
            transaction.use()
        return transaction

    def begin(self) -> None:
        for tracker in self.trackers:
            self.transaction(tracker)

    def catalog(self, tracker: Tracker) -> Catalog:
        if self._own_catalogs is not None:
            return self._own_catalogs.setdefault(tracker, Catalog())
        role = "" if self.settings is _NO_SETTINGS else self.settings.role
        return tracker.catalog(self.database, role + self._catalog_suffix)

    @property
    def has_changed_the_schema(self) -> bool:
        return self._own_catalogs is not None

    def note_a_lock(self, *, may_outlast: bool) -> None:
        self._holds_locks = self.in_transaction()
        if may_outlast:
            self.locked_at = time.monotonic()

    def may_skip(self, tracker: Tracker, tags: Sequence[str], table: str) -> bool:
        """Whether a query of these tables would give what is committed now.

        The cache itself looks out for the transaction's own writes. A lock's last holder gives it
        up at its commit, and sends its invalidations only afterwards, so no hit may follow a lock.
        """
        if (
            self.has_changed_the_schema
            or self._has_locked
            or self._holds_locks
            or self.is_aborted()
        ):
            return False
        if not (self.driver.in_transaction if self.vendor == "sqlite" else self.in_transaction()):
            return True
        transaction, level = (
            self.transaction(tracker),
            self.isolation.level(self, self._adapter, self.database),
        )
        if "COMMITTED" in level:
            return level == "READ COMMITTED"
        # There the database refuses to lose an update, so it has to be the one that answers.
        if level == "SERIALIZABLE" or self.vendor == "postgresql":
            return False
        if tracker.node.tags_changed(tags, transaction.tick):
            return False
        if not self.has_snapshot:  # Its later reads have to agree with this one.
            self.query(isolation.snapshot_sql(self.vendor, table))
            self.has_snapshot = self._has_run = True
        return True

    def commit(self, commit: Callable[[], object]) -> None:
        # PostgreSQL answers the COMMIT of a failed transaction with a rollback, and no error.
        if self.is_aborted():
            self.roll_back(commit)
            return
        self.write_outbox()
        try:
            commit()
        except BaseException:
            self.end(committed=None)
            raise
        self.end(committed=True)

    def roll_back(self, roll_back: Callable[[], object]) -> None:
        try:
            roll_back()
        finally:
            unsure = self.transactions if self._may_commit_unseen else {}
            self.transactions = {} if unsure else self.transactions
            self.end(committed=False)
            for transaction in unsure.values():
                transaction.roll_back_to("")  # It keeps its invalidations, and stores nothing.
                self.run(transaction.committed)

    def end(self, *, committed: bool | None) -> None:
        """The transaction is over. None: it is not known how."""
        transactions, self.transactions = self.transactions, {}
        saved, self._saved_settings = self._saved_settings, {}
        if saved:
            self.settings = self.settings.after_transaction(saved[""], committed=committed)
        elif self.settings.local:
            self.settings = Settings(self.settings.lasting)
        for tracker in self.trackers if self._own_catalogs is not None else ():
            tracker.forget()
        self._own_catalogs = None
        self._has_begun = self._has_run = self._has_failed = False
        self._is_unsure = self._may_commit_unseen = self.has_snapshot = self._holds_locks = False
        self.isolation.of_transaction = ""
        if self.vendor == "mysql":
            self._row_count = None
        try:
            while committed and transactions:
                self.run(transactions.popitem()[1].committed)
        finally:
            for transaction in transactions.values():
                transaction.rolled_back() if committed is False else transaction.in_doubt()

    def is_aborted(self) -> bool:
        if self._libpq:
            return bool(self._libpq.transaction_status == _ABORTED)
        if self.vendor == "postgresql" and self._has_failed and self.in_transaction():
            with contextlib.suppress(Exception):
                return not self.query("SELECT 1")
            return True
        return False

    def write_outbox(self, *, aside: bool = False) -> None:
        """Write the transaction's invalidations to the outbox. `aside`: by another connection."""
        for tracker, transaction in self.transactions.items():
            if (rows := transaction.outbox_rows()) and transaction.relay:
                table = self.qualified(transaction.relay.schema, outbox.TABLE)
                if aside or not self._insert(tracker, table, rows):
                    self._insert_aside(tracker, table, rows)

    def _insert(self, tracker: Tracker, table: str, rows: list[outbox.Row]) -> bool:
        """False if this session's role, locks or search path keep it from the table."""
        if self.vendor == "postgresql":
            # An error would end the transaction, so it has to be foreseen.
            facts = self.catalog(tracker).of(self, outbox.TABLE)
            if self._is_unsure and self.query("SHOW transaction_read_only") == [("on",)]:
                return True
            if "closed" in facts.traits:
                return False
            if len(facts.schemas) == 1:
                table = f"{min(facts.schemas)}.{outbox.TABLE}"
        if tracker.is_migrating and not self.catalog(tracker).of(self, outbox.TABLE).exists:
            return True
        try:
            if self.vendor == "sqlite" and not self.driver.in_transaction:
                self._insert_atomically(table, rows)
            else:
                outbox.insert(self, table, rows)
        except Exception as error:
            if self.vendor != "mysql" or mysql_code(error) not in _OUT_OF_REACH + _READ_ONLY:
                raise
            return mysql_code(error) in _READ_ONLY
        return True

    def _insert_atomically(self, table: str, rows: list[outbox.Row]) -> None:
        """On SQLite, an insert first frees a rowid, and no other writer may take that meanwhile."""
        self.query("SAVEPOINT tiered")
        try:
            outbox.insert(self, table, rows)
        finally:
            if self.driver.in_transaction:  # Some errors end it.
                self.query("RELEASE tiered")

    def _insert_aside(self, tracker: Tracker, table: str, rows: list[outbox.Row]) -> None:
        """Use another connection. Relays wait two intervals, so the commit comes first."""
        try:
            with contextlib.closing(self.database.connect()) as db:
                outbox.insert(db, table, rows)
        except Exception:
            # A migration, or a session with locks or settings, need not find the table.
            unusual = tracker.is_migrating or self._is_unsure or self._has_locked
            if self.vendor == "mysql" and not (unusual or any(self.settings)):
                raise

    def _run(self, sql: str, values: tuple[Any, ...]) -> list[Any]:
        counts = self.vendor == "sqlite" and sql.startswith(("INSERT", "UPDATE", "DELETE"))
        if counts and self._row_count is None:
            ((self._row_count,),) = super()._run("SELECT changes()", ())
        return super()._run(sql, values)
