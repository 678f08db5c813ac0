"""Follows identity maps, which answer without SQL and may outlive their transactions."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import (
    InstanceState,
    ORMExecuteState,
    Session,
    SessionTransaction,
    scoped_session,
)

from tiered._store.events import Target
from tiered.contrib._sql.core import Load, Node, Transaction, Update, find_transactions_with
from tiered.contrib._sql.instances import Age, Instance, note_instances
from tiered.contrib._sql.unit import Unit
from tiered.contrib.sqlalchemy._connections import WATCHED
from tiered.contrib.sqlalchemy._instances import AGES, states_in
from tiered.contrib.sqlalchemy._running import may_wait, run


class Memory(Transaction):
    """A session's objects, as a transaction that began when the oldest of them was read."""

    def __init__(self, node: Node, session: Session) -> None:
        self._session = weakref.ref(session)
        self.unit: Unit | None = None
        # Invalidations made since the session began, while it has no connection yet.
        self.early: Unit | None = None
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
        unit = self._unit()
        return unit is not None and unit.touch(targets)

    def stage(self, update: Update) -> bool:
        unit = self._unit()
        return unit is not None and unit.stage(update)

    def _unit(self) -> Unit | None:
        session = self._session()
        if session is None or not session.in_transaction():
            return None
        unit = self.unit if self.unit and self.unit.open else self.early
        if unit is None:
            unit = self.early = Unit(self.node)
            self._if_dropped = weakref.finalize(session, unit.rolled_back)
        unit.writing |= self.writing
        return unit

    def attach(self, unit: Unit) -> None:
        self.unit = unit
        self.is_as_old_as(unit)
        if early := self.early:
            unit.touch(early.targets)
            unit.writing |= early.writing
            for update in early.staged.values():
                unit.stage(update)
            early.discard()
            self._if_dropped.detach()
            self.early = None

    def transaction_ended(self) -> None:
        if self.early:
            self._if_dropped.detach()
            self.early.rolled_back()
        self.unit = self.early = None


class _State:
    def __init__(self) -> None:
        self.memories: dict[Node, Memory] = {}
        # The memories, and the transactions of the session's connections.
        self.members: list[Transaction] = []
        self.connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        # What had been set at each savepoint, which is sent only if a statement follows.
        self.savepoints: dict[SessionTransaction, dict[Unit, dict[Target, Update]]] = {}
        # An object that was still loaded at the last look, which saves the next one a search.
        self.loaded: weakref.ref[InstanceState[Any]] | None = None

    def use(self) -> None:
        for member in self.members:
            if member.open:
                member.use()

    def units(self) -> list[Unit]:
        early = [memory.early for memory in self.memories.values()]
        return [each for each in (*self.members, *early) if isinstance(each, Unit)]

    def forget_if_expired(self, session: Session) -> None:
        known = self.loaded and self.loaded()
        if not (known and not known.expired and session.identity_map.contains_state(known)):
            known = next((s for s in session.identity_map.all_states() if not s.expired), None)
            self.loaded = weakref.ref(known) if known else None
        if known is None:
            for memory in self.memories.values():
                memory.discard()
            self.memories = {}
        self.members = list(self.memories.values())


_STATES: weakref.WeakKeyDictionary[Session, _State] = weakref.WeakKeyDictionary()
# Gives the rows behind some objects: with their own, or only those of their relationships.
Rows = Callable[[Iterable[Any], bool], Iterable[Instance]]
# Which engine a session will use is not known when it begins. Replaced, never changed.
_followers: dict[Rows, Node] = {}


def follow(node: Node, rows: Rows) -> Callable[[], None]:
    """Returns the function that undoes it."""
    global _followers
    _install()
    _followers = {k: v for k, v in _followers.items() if not v.closed} | {rows: node}
    return functools.partial(_unfollow, rows)


def _unfollow(rows: Rows) -> None:
    global _followers
    _followers = {other: node for other, node in _followers.items() if other != rows}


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
    find_transactions_with(_find)

    # No event tells of an answer from the identity map. Subclasses are meant to override this.
    look_up = Session._identity_lookup

    @functools.wraps(look_up)
    def identity_lookup(session: Session, *arguments: Any, **options: Any) -> Any:
        _use(session)
        found = look_up(session, *arguments, **options)
        for rows, node in _followers.items():
            for load in node.loads()[:1]:
                note_instances(load, rows(states_in([found]), True))
        return found

    Session._identity_lookup = identity_lookup  # type: ignore[method-assign,assignment]


def _executing(execution: ORMExecuteState) -> None:
    """A query may return objects whose relationships were loaded before the load began."""
    session = execution.session
    for rows, node in _followers.items():
        if (loads := node.loads()) and loads[0].is_first_look_at(session):
            note_instances(loads[0], rows(session.identity_map.all_states(), False))


def _detached(session: Session, instance: InstanceState[Any]) -> None:
    if state := _STATES.get(session):
        AGES[instance] = {node: Age(m.tick, m.unit) for node, m in state.memories.items()}


def connections_of(session: Session) -> list[Connection]:
    return list(state.connections) if (state := _STATES.get(session)) else []


def give(load: Load, session: Session | None) -> None:
    """The load, which has not begun, gets objects of this session."""
    _use(session)
    if session is not None and (state := _STATES.get(session)):
        load.uses(member for member in state.members if member.open)


def _use(session: Session | None) -> None:
    if session is not None and (state := _STATES.get(session)):
        if not session.in_transaction():
            state.forget_if_expired(session)
        state.use()


def _find(held: object) -> None:
    # By type, since `isinstance` would wake a lazy object.
    kind = type(held)
    found: Any = held
    if issubclass(kind, Session):
        _use(found)
    elif issubclass(kind, AsyncSession):
        _use(found.sync_session)
    elif issubclass(kind, scoped_session | async_scoped_session):
        if found.registry.has():
            _find(found.registry())
    elif "_sa_class_manager" in vars(kind) and (state := getattr(held, "_sa_instance_state", None)):
        _use(state.session)


def _transaction_began(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and _followers:
        state = _STATES.get(session) or _STATES.setdefault(session, _State())
        state.forget_if_expired(session)
        for node in _followers.values():
            if node not in state.memories and not node.closed:
                if not node.has_joined and may_wait():
                    run(node.join)
                memory = state.memories[node] = Memory(node, session)
                if state.loaded:
                    memory.is_as_old_as(None)
                state.members.append(memory)
    elif transaction.nested and (known := _STATES.get(session)):
        known.savepoints[transaction] = {unit: dict(unit.staged) for unit in known.units()}
    _use(session)


def _committed(session: Session) -> None:
    if not session.in_nested_transaction() and (state := _STATES.get(session)):
        for memory in state.memories.values():
            if memory.early and memory.early.staged:  # It never had anything to flush.
                run(memory.early.committed)


def _rolled_back(session: Session, transaction: SessionTransaction) -> None:
    if (state := _STATES.get(session)) and transaction in state.savepoints:
        staged = state.savepoints.pop(transaction)
        for unit in state.units():
            unit.undo_sets(staged.get(unit, {}))


def _transaction_ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (state := _STATES.get(session)):
        for memory in state.memories.values():
            memory.transaction_ended()
        state.savepoints.clear()
        state.connections.clear()
        state.forget_if_expired(session)


def _connected(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent is None and (state := _STATES.get(session)):
        state.connections.add(connection)
        database = WATCHED.get(connection.dialect)
        if database and (channel := database.channel(connection.connection)).in_transaction():
            for watcher in channel.watchers:
                state.members.append(unit := channel.unit(watcher))
                unit.companions = state.members
                if memory := state.memories.get(watcher.node):
                    memory.attach(unit)


def _attaching(session: Session, instance: InstanceState[Any]) -> None:
    if state := _STATES.get(session):
        if instance.has_identity and not instance.expired:
            # A detached object, which was read at any time by any session.
            for memory in state.memories.values():
                memory.is_as_old_as(None)
        state.use()
