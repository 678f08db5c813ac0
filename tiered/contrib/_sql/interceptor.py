"""The one path of every statement, whichever ORM or cursor it comes from."""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from tiered._integration import Load, Target
from tiered.contrib._sql.connection_state import ConnectionState
from tiered.contrib._sql.cursors import Call, follow_copies
from tiered.contrib._sql.databases import LOGIN, Database
from tiered.contrib._sql.execution import Execution
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.schema.locks import role_and_path
from tiered.contrib._sql.sources import DataSource
from tiered.contrib._sql.tags import ANY_CODE, as_targets
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.settings import UNKNOWN, Settings
from tiered.contrib._sql.text.steps import Effect, Step, script_of
from tiered.contrib._sql.text.words import plain
from tiered.contrib._sql.tracker import Tracker

T = TypeVar("T")

# These do the same in a transaction of their own as they do in none.
_ATOMIC = {"SELECT", "INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE", "WITH", "COPY", "EXECUTE"}
# Python's sqlite3 begins a transaction ahead of these, and of no others.
_SQLITE_BEGINS = {"INSERT", "UPDATE", "DELETE", "REPLACE"}
# These errors are the database's answer. After any other, a write in autocommit may have landed.
_REFUSALS = ("IntegrityError", "DataError", "ProgrammingError")
_ROW_COUNT = re.compile(r"('[^']*')|\b(?:ROW_COUNT|changes)\s*\(\s*\)", re.I)
_ENDINGS = (Effect.COMMIT, Effect.PREPARE)


class Interceptor(ConnectionState):
    # Whether the connections of one `Database` may lead to different data sources.
    needs_login_check = False

    def __init__(self, database: Database, driver: Any, adapter: Any = None) -> None:
        super().__init__(database, driver, adapter)
        # On a replica: the tick up to which it is known to have every write.
        self._reached: dict[Tracker, int] = {}
        # The ORM is running the statements of a two-phase commit, and reports that itself.
        self.in_two_phases = False
        if self.vendor == "postgresql":
            follow_copies(driver, self)

    def lets_pass(self, sql: str) -> bool:
        """Whether it needs no `follow`: it only reads, calls no routine and is in no loader."""
        is_plain = False
        for tracker in self.database.trackers:
            catalog = self.catalog(tracker)
            if (is_plain := catalog.plans.get((sql,))) is None:  # type: ignore[assignment]
                steps, only_reads = script_of(sql, self.vendor)
                is_plain = only_reads and not tracker.node.closed
                is_plain = is_plain and not tracker.hidden_calls(catalog, self, steps[0])
                catalog.keep((sql,), is_plain, len(sql))
            if not is_plain or tracker.node.loads():
                return False
        if is_plain and self.in_transaction():
            self._note_a_statement()
        return is_plain

    def execute(self, call: Call, run: Callable[[str], T]) -> T:
        """`run` has the driver execute the text that it is given."""
        try:
            if self.lets_pass(call.sql):
                return run(call.sql)
        except BaseException:
            self._has_failed = True
            raise
        with self.follow(call):
            return run(call.sql)

    @contextlib.contextmanager
    def follow(self, call: Call) -> Iterator[None]:
        """The driver runs the call inside this block."""
        steps, vendor = script_of(call.sql, self.vendor).steps, self.vendor
        # A transaction under way is followed to its end, though its `Invalidator` has closed.
        trackers = {*self.trackers, *self.transactions}
        if not (steps and trackers):
            yield
            return
        first = steps[0]
        executions: list[Execution] = []
        wraps = sent = done = False
        try:
            for step in steps:
                for tracker in trackers if step.uses_tables else ():
                    executions.append(self._execution(tracker, step, call))
            self.is_autocommit = self._commits_itself(first)
            if self.is_autocommit and self._needs_wrapping(first, call, executions):
                self.query("BEGIN IMMEDIATE" if vendor == "sqlite" else "BEGIN")
                wraps, self.is_autocommit, self._has_begun = True, False, True
            aborted = first.effect in _ENDINGS and self.is_aborted()
            session = self._before(first, call, executions, aborted=aborted)
            sent = True
            yield
            done, holds = True, not (wraps or self.is_autocommit)
            self._forget_the_count(first)
            if vendor == "sqlite" and first.effect is Effect.WRITE and not holds:
                call.rows()  # It cannot commit until its RETURNING is fetched.
            queries, count = self.queries, vendor == "mysql" and call.cursor.rowcount
            for step in steps:
                self._after(step, call, executions, holds=holds, aborted=aborted)
            if session and session != role_and_path(self):
                self._set(self.settings.put("any", UNKNOWN))
            if wraps:
                self.write_outbox()
        except BaseException as error:
            self._failed(steps, call, executions if sent else [], error)
            if wraps:
                self._end_own_transaction("ROLLBACK" if done else "COMMIT", failed=True)
            else:
                self._settle(failed=True)
            raise
        if wraps:
            self._end_own_transaction("COMMIT", failed=False)
        else:
            self._settle(failed=False, aside=vendor == "mysql" and first.verb not in _ATOMIC)
        if vendor == "mysql" and self.queries != queries:
            self._row_count = -1 if call.cursor.description else count

    def commit_prepared(self, id: str = "") -> None:
        """Invalidate every tracked table: any process may have prepared it, with any writes."""
        for tracker in self.trackers:
            cause = "a prepared transaction was committed"
            targets = [t for each in tracker.tracked.values() for t in each.of_any_rows(cause)]
            owed = self.database.prepared.get(id, {}).get(tracker, ())
            targets += [*as_targets([ANY_CODE]), *owed]
            self.transaction(tracker).declare(targets, hold=False)
        self.database.prepared.pop(id, None)
        self.end(committed=True)

    def settle(self) -> None:
        """Send what has been declared, unless a transaction holds it back."""
        if not self.in_transaction():
            self._settle_committed()

    def source(self, scope: str = "") -> DataSource:
        return DataSource(self.database, scope, self.settings)

    def plan(self, tracker: Tracker, step: Step, call: Call) -> Plan:
        catalog, style = self.catalog(tracker), None if call.runs is None else self.style
        if (plan := catalog.plans.get(key := (step.text, style, step.is_alone))) is None:
            plan = Plan(tracker, catalog, step, self, style)
            if not step.looks_back:  # It was made without asking the catalog.
                catalog.keep(key, plan, len(step.text))
        return plan

    def _note_a_statement(self) -> None:
        self.begin()
        self._has_run = True

    def _execution(self, tracker: Tracker, step: Step, call: Call) -> Execution:
        loads = tracker.node.loads()
        if loads and step.effect is Effect.READ and not step.looks_back:
            self._check_the_server(tracker, loads[0], call.scope)
        return Execution(self, step, self.plan(tracker, step, call), call, loads)

    def check_the_login(self) -> None:
        """Ask, once, whether this connection has the database and user of its engine's first."""
        if self.needs_login_check and self.vendor in LOGIN and not any(self.settings):
            self.needs_login_check = False
            login, database = self.query(LOGIN[self.vendor]), self.database
            database.login = database.login or login
            database.has_mixed_logins |= login != database.login
            for tracker in self.trackers if database.has_mixed_logins else ():
                tracker.sources.switch()

    def _check_the_server(self, tracker: Tracker, load: Load, scope: str) -> None:
        """Before a load's query: learn which database this is, and how far a replica has got."""
        database, databases = self.database, tracker.databases
        self.check_the_login()
        if not (scope or any(self.settings)):
            database.identify(self)
        if len(databases.watched()) == 1:
            return
        databases.identify(database)
        if not databases.lags(database):
            return
        tick, known = tracker.node.tick, self._reached.get(tracker, -1)
        reached: int | None = tick
        if known != tick:
            reached = databases.reached(database, self, tick, fresh=not self._has_run)
        if reached is not None:
            self._reached[tracker] = max(known, reached)
            load.read_as_of(max(known, reached))
        elif not load.settings.invalidate_again_after:
            reason = "it reads a replica whose lag cannot be asked: set invalidate_again_after"
            load.veto(reason)

    def _commits_itself(self, step: Step) -> bool:
        """Whether it will be in no transaction."""
        if self.vendor == "sqlite" and step.verb not in _SQLITE_BEGINS:
            return not self.driver.in_transaction
        return not self.in_transaction()

    def _needs_wrapping(self, step: Step, call: Call, executions: list[Execution]) -> bool:
        """Whether a statement in autocommit needs a transaction, and does the same in one."""
        for each in executions:
            if each.needs_a_transaction(self.database.key):
                break
        else:
            return False
        if not (step.is_alone and step.verb in _ATOMIC and (call.is_plain or step.verb == "COPY")):
            return False
        # psycopg2 commits each run of an `executemany`, and an error would now undo them all.
        if call.is_many and self.vendor == "postgresql" and not hasattr(self.driver, "pipeline"):
            return False
        # MySQL's BEGIN would release the locks, and reset what the statement asks about.
        return not (self._has_locked or (step.looks_back and self.vendor == "mysql"))

    def _before(
        self, first: Step, call: Call, executions: list[Execution], *, aborted: bool
    ) -> object:
        """Returns the session's role and search path, if a routine may change them."""
        if self.transactions and self.is_autocommit and not self.in_transaction():
            self.end(committed=None)  # The driver's own commit or rollback has ended it.
        if self.transactions or not self.is_autocommit:
            self._note_a_statement()
        if first.looks_back and self._row_count is not None:
            call.sql = _ROW_COUNT.sub(lambda found: found[1] or f"({self._row_count})", call.sql)
        sets = False
        for each in executions:
            transaction = self.transactions.get(each.plan.tracker)
            each.before(has_written=bool(transaction and transaction.has_written))
            sets |= each.plan.writing.sets
        commits = first.effect in _ENDINGS or self._commits_first(first)
        if commits and not (aborted or self.in_two_phases):
            self.write_outbox()
        return sets and role_and_path(self)

    def _after(
        self, step: Step, call: Call, executions: list[Execution], *, holds: bool, aborted: bool
    ) -> None:
        effect, plan = step.effect, None
        if self._commits_first(step):
            self.end(committed=True)
            self._has_locked = step.verb == "LOCK" or (self._has_locked and effect is Effect.DEFINE)
        for each in executions:
            if each.step is step:
                plan, targets = each.plan, each.after()
                if each.reads:
                    each.reads.note(self.source(call.scope), each.touched)
                if targets is not None:
                    self._declare(each, targets, holds=holds)
        if step.locks:
            self.note_a_lock(may_outlast=effect is Effect.READ and bool(step.calls))
        if plan and plan.may_change_the_session:
            self._note_its_session(step, call, plan)
        if effect is Effect.DEFINE and step.commits:
            self._settle_committed()
        elif effect is Effect.SET:
            self.choose(self.settings.after(step, call.runs or (), self.vendor))
            self.isolation.note(step.text)
        elif not (step.uses_tables or self.in_two_phases):
            self._note_its_transaction(step, call, aborted=aborted)

    def _declare(self, execution: Execution, targets: list[Target], *, holds: bool) -> None:
        tracker, step = execution.plan.tracker, execution.step
        is_over = step.is_alone and step.effect is Effect.WRITE and not (holds or self.transactions)
        if not is_over or self.database.key in tracker.relays:
            self.transaction(tracker).declare(targets, hold=holds)
            self._is_unsure |= bool(execution.plan.writing.opaque) and not execution.touched
            self._may_commit_unseen |= step.verb == "COPY"
        elif targets:  # It has committed already, and there is nothing to wait for.
            self.run(partial(tracker.node.invalidate, targets))

    def _commits_first(self, step: Step) -> bool:
        """Whether MySQL commits the open transaction ahead of it."""
        return step.commits or (step.verb == "UNLOCK" and self._has_locked)

    def _note_its_transaction(self, step: Step, call: Call, *, aborted: bool) -> None:
        effect = step.effect
        if effect in (Effect.SAVEPOINT, Effect.ROLLBACK_TO):
            name = plain(step.code)
            if effect is Effect.ROLLBACK_TO:
                self._has_failed = False
                saved = self._saved_settings
                self.settings = saved.get(name) or saved.get("") or self.settings
                self._own_catalogs = None if self._own_catalogs is None else {}
            elif self._saved_settings:
                self._saved_settings[name] = self.settings
            if self.in_transaction():
                self._note_a_statement()
            for each in self.transactions.values():
                each.savepoint(name) if effect is Effect.SAVEPOINT else each.roll_back_to(name)
        elif effect is Effect.BEGIN:
            self._has_begun = True
            self.isolation.note(step.text)
            self.begin()
        elif effect is Effect.COMMIT_PREPARED:
            self.commit_prepared(_id_in(step, call))
        elif effect is Effect.PREPARE:
            owed = {tracker: each.owed() for tracker, each in self.transactions.items()}
            self.database.prepared[_id_in(step, call)] = dict(owed)
            self.end(committed=False)
        elif effect in (Effect.COMMIT, Effect.ROLLBACK):
            # In a script, the statements before a ROLLBACK may have been in no transaction.
            undone = False if step.is_alone else None
            self.end(committed=True if effect is Effect.COMMIT and not aborted else undone)
            if re.search(r"AND\s+CHAIN", step.code, re.I):
                self._has_begun = True

    def _note_its_session(self, step: Step, call: Call, plan: Plan) -> None:
        settings = self.settings
        if definition := plan.definition:
            if definition.temporary:
                self.temporary = self.temporary.union(definition.names or ())
                if any(name in each.tracked for each in self.trackers for name in self.temporary):
                    settings = settings.put("any", UNKNOWN)  # It hides a table that others see.
            is_code = definition.of_code or definition.kind in ("TRIGGER", "RULE")
            if is_code and (definition.temporary or self.temporary):
                self._catalog_suffix = uuid.uuid4().hex
            is_its_own = definition.temporary or plan.is_about(self.temporary)
            if is_code or not (is_its_own or step.verb == "TRUNCATE"):
                self._own_catalogs = {}
        elif "set_config" in step.calls:
            arguments = Arguments(plan.slots, call.runs)
            calls = plan.statement.settings if plan.statement else [()]
            self.choose(settings.configured(map(arguments.of, calls)))
            settings = self.settings
        assigns = self.vendor == "mysql" and (step.assigns or plan.writing.opaque)
        if assigns or plan.writing.sets:
            settings = settings.put(UNKNOWN, UNKNOWN)
        if settings is not self.settings:
            self._set(settings)

    def choose(self, settings: Settings, *, by_listener: bool = False) -> None:
        """The application has made a setting, which may choose a tenant."""
        if settings is not self.settings:
            in_a_loader = any(tracker.node.loads() for tracker in self.trackers)
            self._set(settings.left_over_since(self.settings) if in_a_loader else settings)
            for tracker in self.trackers:
                tracker.sources.note_a_setting(by_listener=by_listener)

    def _set(self, settings: Settings) -> None:
        if self.vendor == "postgresql":
            self._saved_settings.setdefault("", self.settings)
        self.settings = settings
        for tracker in self.trackers if settings.current(own=False) else ():
            tracker.sources.switch()

    def _forget_the_count(self, step: Step) -> None:
        if self.vendor == "mysql" or step.effect is Effect.WRITE:
            self._row_count = None

    def _failed(
        self,
        steps: Sequence[Step],
        call: Call,
        executions: list[Execution],
        error: BaseException,
    ) -> None:
        """Note what a failed call may have written. The connection may be gone: ask nothing."""
        self._has_failed = True
        self._forget_the_count(steps[0])
        commits = any(step.commits or step.effect in _ENDINGS for step in steps)
        refused = any(each.__name__ in _REFUSALS for each in type(error).__mro__)
        several = not steps[0].is_alone or call.is_many
        for each in executions:
            each.failed()
            # A single statement that the database refuses leaves nothing, unless it says OR FAIL.
            step = each.step
            partial = several or step.verb not in _ATOMIC or "FAIL" in step.code.upper()
            if each.plan.may_write and (partial or not refused):
                self.transaction(each.plan.tracker).declare(each.of_failure())
                self._is_unsure = True
        for transaction in self.transactions.values():
            if commits:
                transaction.may_have_committed()
            elif not refused and self.vendor != "postgresql":  # A deadlock undoes all of it.
                transaction.undo_sets({})

    def _end_own_transaction(self, ending: str, *, failed: bool) -> None:
        """A failed statement has undone itself, so a COMMIT leaves what autocommit would."""
        try:
            if self.vendor != "sqlite" or self.driver.in_transaction:
                self.query(ending)
        except BaseException:
            with contextlib.suppress(Exception):
                self.query("ROLLBACK")
            self.end(committed=None)
            if not failed:
                raise
        else:
            self.end(committed=(None if ending == "COMMIT" else False) if failed else True)

    def _settle(self, *, failed: bool, aside: bool = False) -> None:
        """End tiered's transaction if the call has left none open in the database."""
        if not (self.transactions or self._saved_settings or self._own_catalogs is not None):
            return
        with contextlib.suppress(*[Exception] * failed):
            # SQLite also commits at the RELEASE of a savepoint that no transaction is around.
            idle = self.vendor == "sqlite" and not self.driver.in_transaction
            has_written = any(each.has_written for each in self.transactions.values())
            if not self.in_transaction() or (idle and has_written):
                self.end(committed=None) if failed else self._settle_committed(aside=aside)

    def _settle_committed(self, *, aside: bool = False) -> None:
        """The rows are committed already, so their outbox row has to follow them."""
        try:
            queries = self.queries
            self.write_outbox(aside=aside)
            # The driver may have begun a transaction for it.
            began = self.driver.in_transaction if self.vendor == "sqlite" else self.in_transaction()
            if began and self.queries != queries:
                self.query("COMMIT")
        finally:
            self.end(committed=True)


def _id_in(step: Step, call: Call) -> str:
    """The id of the prepared transaction that the statement names."""
    return repr((re.findall(r"'[^']*'", step.text), call.runs))
