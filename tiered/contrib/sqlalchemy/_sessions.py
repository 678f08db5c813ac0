"""Follows identity maps, which answer without SQL and may outlive their transactions."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, Dialect, event
from sqlalchemy.orm import InstanceState, ORMExecuteState, Session, SessionTransaction

from tiered._integration import FINDERS, Load, Node, Target, Transaction, Update
from tiered.contrib._sql.instances import Age, note_instances
from tiered.contrib._sql.tracker import Tracker
from tiered.contrib._sql.transaction import SqlTransaction
from tiered.contrib.sqlalchemy._binds import binds_in
from tiered.contrib.sqlalchemy._connections import WATCHED, database_of
from tiered.contrib.sqlalchemy._instances import AGES, instances_of, states_in
from tiered.contrib.sqlalchemy._running import may_wait, run


class IdentityMap(Transaction):
    """A session's objects, as a transaction that began when the oldest of them was read."""

    def __init__(self, node: Node, session: Session) -> None:
        self._session = weakref.ref(session)
        self.transaction: SqlTransaction | None = None
        # Invalidations made since the session began, while it has no connection yet.
        self.early: SqlTransaction | None = None
        super().__init__(node)

    @property
    def open(self) -> bool:
        session = self._session()
        if session is None or self._ended:
            return False
        return session.in_transaction() or len(session.identity_map) > 0

    @open.setter
    def open(self, value: bool) -> None:
        self._ended = not value

    @property
    def writing(self) -> bool:
        """Whether an object has changes that are not flushed."""
        session = self._session()
        return session is not None and not self._ended and not session._is_clean()

    @writing.setter
    def writing(self, value: bool) -> None:
        """It follows from the session."""

    def touch(self, targets: Iterable[Target]) -> bool:
        transaction = self._transaction()
        return transaction is not None and transaction.touch(targets)

    def stage(self, update: Update) -> bool:
        transaction = self._transaction()
        return transaction is not None and transaction.stage(update)

    def _transaction(self) -> SqlTransaction | None:
        session = self._session()
        if session is None or not session.in_transaction():
            return None
        transaction = self.transaction if self.transaction and self.transaction.open else self.early
        if transaction is None:
            transaction = self.early = SqlTransaction(self.node)
            self._if_dropped = weakref.finalize(session, transaction.rolled_back)
        transaction.writing |= self.writing
        return transaction

    def attach(self, transaction: SqlTransaction) -> None:
        self.transaction = transaction
        self.is_as_old_as(transaction)
        if early := self.early:
            transaction.touch(early.targets)
            transaction.writing |= early.writing
            for update in early.staged.values():
                transaction.stage(update)
            early.discard()
            self._if_dropped.detach()
            self.early = None

    def transaction_ended(self) -> None:
        if self.early:
            self._if_dropped.detach()
            self.early.rolled_back()
        self.transaction = self.early = None


class _State:
    def __init__(self) -> None:
        self.identity_maps: dict[Tracker, IdentityMap] = {}
        # The identity maps' transactions, and those of the session's connections.
        self.members: list[Transaction] = []
        self.connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        # What had been set at each savepoint, which is sent only if a statement follows.
        self.savepoints: dict[SessionTransaction, dict[SqlTransaction, dict[Target, Update]]] = {}
        # An object that was still loaded at the last look, which saves the next one a search.
        self.loaded: weakref.ref[InstanceState[Any]] | None = None

    def use(self) -> None:
        for member in self.members:
            if member.open:
                member.use()

    def transactions(self) -> list[SqlTransaction]:
        early = [identity_map.early for identity_map in self.identity_maps.values()]
        return [each for each in (*self.members, *early) if isinstance(each, SqlTransaction)]

    def forget_if_expired(self, session: Session) -> None:
        known = self.loaded and self.loaded()
        if not (known and not known.expired and session.identity_map.contains_state(known)):
            known = next((s for s in session.identity_map.all_states() if not s.expired), None)
            self.loaded = weakref.ref(known) if known else None
        if known is None:
            for identity_map in self.identity_maps.values():
                identity_map.discard()
            self.identity_maps = {}
        self.members = list(self.identity_maps.values())


_STATES: weakref.WeakKeyDictionary[Session, _State] = weakref.WeakKeyDictionary()
# Which engine a session will use is not known when it begins. Replaced, never changed.
_trackers: list[Tracker] = []


@contextlib.contextmanager
def following(tracker: Tracker) -> Iterator[None]:
    global _trackers
    _install()
    _trackers = [*(each for each in _trackers if not each.node.closed), tracker]
    yield
    _trackers = [each for each in _trackers if each is not tracker]


@functools.cache
def _install() -> None:
    event.listen(Session, "after_transaction_create", _transaction_began)
    event.listen(Session, "after_transaction_end", _transaction_ended)
    event.listen(Session, "after_commit", _committed)
    event.listen(Session, "after_soft_rollback", _rolled_back)
    event.listen(Session, "after_begin", _connected)
    event.listen(Session, "before_attach", _attaching, raw=True)
    event.listen(Session, "persistent_to_detached", _detached, raw=True)
    event.listen(Session, "do_orm_execute", _executing)
    # Unlike an engine's events, a dialect's cost a statement next to nothing.
    event.listen(Dialect, "do_execute", _sending)
    FINDERS.append(_find)

    # No event tells of an answer from the identity map. Subclasses are meant to override this.
    look_up = Session._identity_lookup

    @functools.wraps(look_up)
    def identity_lookup(session: Session, *arguments: Any, **options: Any) -> Any:
        _use(session)
        found = look_up(session, *arguments, **options)
        for tracker in _trackers:
            for load in tracker.node.loads()[:1]:
                note_instances(tracker, load, instances_of(tracker, states_in([found])))
        return found

    Session._identity_lookup = identity_lookup  # type: ignore[method-assign,assignment]


def _executing(execution: ORMExecuteState) -> None:
    """A query may return objects whose relationships were loaded before the load began."""
    session = execution.session
    for tracker in _trackers:
        if execution.bind_arguments.get("bind"):
            tracker.sources.note_a_bind()
        if (loads := tracker.node.loads()) and (tracker, session) not in loads[0].used:
            loads[0].used.add((tracker, session))
            states = session.identity_map.all_states()
            note_instances(tracker, loads[0], instances_of(tracker, states, own=False))


def _sending(cursor: Any, sql: str, parameters: Any, context: Any) -> None:
    if context and not ((watched := WATCHED.get(context.dialect)) and watched.trackers):
        for tracker in _trackers:
            if tracker.node.loads():
                tracker.note_unwatched(database_of(context.engine), sql, context.dialect.paramstyle)


def _detached(session: Session, instance: InstanceState[Any]) -> None:
    if state := _STATES.get(session):
        AGES[instance] = {t: Age(m.tick, m.transaction) for t, m in state.identity_maps.items()}


def connections_of(session: Session) -> list[Connection]:
    return list(state.connections) if (state := _STATES.get(session)) else []


def has_listeners(session: Session) -> bool:
    """Whether any code but `_connected` runs as it takes a connection."""
    return len(session.dispatch.after_begin) > 1


def give(load: Load, session: Session | None) -> None:
    """The load, which has not begun, gets objects of this session."""
    _use(session)
    if session is not None and (state := _STATES.get(session)):
        load.used.update(member for member in state.members if member.open)


def _use(session: Session | None) -> None:
    if session is not None and (state := _STATES.get(session)):
        if not session.in_transaction():
            state.forget_if_expired(session)
        state.use()


def _find(held: object) -> None:
    for each in binds_in([held], attributes=False):
        if isinstance(each, Session):
            _use(each)


def _transaction_began(session: Session, scope: SessionTransaction) -> None:
    if scope.parent is None and _trackers:
        state = _STATES.get(session) or _STATES.setdefault(session, _State())
        state.forget_if_expired(session)
        for tracker in _trackers:
            if tracker not in state.identity_maps and not (node := tracker.node).closed:
                if not node.has_joined and may_wait():
                    run(node.join)
                identity_map = state.identity_maps[tracker] = IdentityMap(node, session)
                if state.loaded:
                    identity_map.is_as_old_as(None)
                state.members.append(identity_map)
    elif scope.nested and (known := _STATES.get(session)):
        known.savepoints[scope] = {
            transaction: dict(transaction.staged) for transaction in known.transactions()
        }
    _use(session)


def _committed(session: Session) -> None:
    if not session.in_nested_transaction() and (state := _STATES.get(session)):
        for identity_map in state.identity_maps.values():
            if identity_map.early and identity_map.early.staged:  # It never had anything to flush.
                run(identity_map.early.committed)


def _rolled_back(session: Session, scope: SessionTransaction) -> None:
    if (state := _STATES.get(session)) and scope in state.savepoints:
        staged = state.savepoints.pop(scope)
        for transaction in state.transactions():
            transaction.undo_sets(staged.get(transaction, {}))


def _transaction_ended(session: Session, scope: SessionTransaction) -> None:
    if scope.parent is None and (state := _STATES.get(session)):
        for identity_map in state.identity_maps.values():
            identity_map.transaction_ended()
        state.savepoints.clear()
        state.connections.clear()
        state.forget_if_expired(session)


def _connected(session: Session, scope: SessionTransaction, connection: Connection) -> None:
    if scope.parent is None and (state := _STATES.get(session)):
        state.connections.add(connection)
        if not (database := WATCHED.get(connection.dialect)):
            return
        interceptor = database.interceptor(connection.connection)
        if has_listeners(session):
            interceptor.note_listeners()
        if interceptor.in_transaction():
            for tracker in interceptor.trackers:
                state.members.append(transaction := interceptor.transaction(tracker))
                transaction.companions = state.members
                if identity_map := state.identity_maps.get(tracker):
                    identity_map.attach(transaction)


def _attaching(session: Session, instance: InstanceState[Any]) -> None:
    if state := _STATES.get(session):
        if instance.has_identity and not instance.expired:
            # A detached object, which was read at any time by any session.
            for identity_map in state.identity_maps.values():
                identity_map.is_as_old_as(None)
        state.use()
