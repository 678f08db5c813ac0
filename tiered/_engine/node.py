"""One cache in one process: the parts that its namespaces share, and the trust that gates them.

One lock guards all of a node's state. It is never held across I/O or user code, and a hit never
takes it.
"""

import contextlib
import itertools
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable

from tiered._base.call import Busy, Call, Unavailable
from tiered._base.errors import TieredError
from tiered._base.runtime import Runtime, Signal
from tiered._config.settings import CacheSettings
from tiered._engine.alerts import Alerts
from tiered._engine.coherence.breaker import Breaker, Health
from tiered._engine.coherence.follower import Follower
from tiered._engine.coherence.keeper import Keeper
from tiered._engine.coherence.listener import Listener
from tiered._engine.coherence.marks import History
from tiered._engine.coherence.outbox import Outbox
from tiered._engine.coherence.retries import Retries
from tiered._engine.hooks import Observer
from tiered._engine.host import Host
from tiered._engine.loading.leases import Leases
from tiered._engine.space import Space
from tiered._keys.text import name_text
from tiered._local.entry import TagCells
from tiered._shared.events import Change, Kind
from tiered._shared.protocol import Store


class Node:
    def __init__(self, settings: CacheSettings, store: Store, host: Host) -> None:
        self.settings = settings
        self.store = store
        self.host = host
        self.clock = host.clock
        self.lock = threading.RLock()
        # Both are replaced, never changed, so they can be walked without the lock.
        self.spaces: dict[str, Space] = {}
        self.observers: tuple[Observer, ...] = ()
        self.tags = TagCells()
        self.history = History()
        self.breaker = Breaker(settings.recovery)
        self.alerts = Alerts(settings.on_event)
        self.follower = Follower(self)
        self.outbox = Outbox(self)
        self.retries = Retries(self)
        # Until then, no invalidation older than `coherence_window` is unknown here.
        self.trusted_until = -math.inf
        # While set, the node acts as if Redis were unreachable, for this cause.
        self.isolation: str | None = None
        # While set, told how long each read takes that is not a local hit.
        self.stopwatch: Callable[[float], None] | None = None
        self.closed = False
        # No user can reach the cache any more: the node closes once it owes nothing.
        self.abandoned = False
        # By namespace, or "" for all: the open transactions that have invalidated something there.
        self._gates: Counter[str] = Counter()
        # This outage has been told as an error.
        self._misconfigured = False
        self._begin_process()

    def _begin_process(self) -> None:
        self.id = self.host.random.randbytes(8)
        self._marks = itertools.count()
        self.leases = Leases(self)
        self.keeper = Keeper(self)
        self.listener = Listener(self)
        self.started = False

    def add_space(self, space: Space) -> None:
        with self.lock:
            self.spaces = {**self.spaces, space.name: space}
            for observer in self.observers:
                observer.opened(space)
            self.set_gates(space.name)

    def observe(self, observer: Observer) -> None:
        with self.lock:
            self.observers += (observer,)

    def unobserve(self, observer: Observer) -> None:
        with self.lock:
            self.observers = tuple(each for each in self.observers if each is not observer)

    def entry_prefix(self, namespace: str) -> bytes:
        space = self.spaces.get(namespace)
        return (
            space.prefix
            if space
            else b"%b:%b:" % (self.store.prefix, name_text(namespace).encode())
        )

    def new_mark(self) -> bytes:
        """Sixteen bytes that no node has used before, and that name this one."""
        return self.id + next(self._marks).to_bytes(8)

    def log_time(self) -> float:
        """The log server's clock, by which all times in Redis go."""
        return self.clock() + self.follower.clock_offset

    def call(self, runtime: Runtime) -> Call:
        return Call(runtime, self.settings.redis_timeout)

    def health(self) -> Health:
        self.start()
        state = self.breaker.state(self.clock())
        return Health(
            state, None if state == "ok" else self.breaker.cause, len(self.outbox.pending)
        )

    # Invalidation

    def apply(self, change: Change, *, repeated: bool = False) -> None:
        """Under the lock: make what the change covers gone on this node."""
        kind = change.kind
        if kind is Kind.NOTICE:
            return
        self.history.note(kind, change.namespace, change.names)
        if kind is Kind.TAG or kind is Kind.ALL_TAGS:
            for tag in change.names:
                self.tags.invalidate(tag)
        elif space := self.spaces.get(change.namespace):
            space.apply(change, repeated=repeated)

    def doubt_everything(self, *, carry: bool) -> None:
        """Under the lock. With `carry`, the entries stand in through the recovery."""
        self.history.note_loss()
        for space in self.spaces.values():
            space.doubt(carry=carry)

    # Trust

    def is_trusted(self) -> bool:
        return self.clock() < self.trusted_until

    async def regain_trust(self, call: Call) -> bool:
        """Wait for one catch-up, unless the node is in an outage."""
        self.check_open()
        self.start()
        if not self.started:
            await self.retries.flush(call.runtime)  # There is no keeper to do it later.
        if self.breaker.down:
            return False
        return await self.keeper.catch_up(call, self.is_trusted)

    def trust(self, sent: float, *, end_outage: bool) -> bool:
        """A heartbeat sent at that time has reached the head of the log."""
        with self.lock:
            if self.closed or self.isolation is not None or self.breaker.down != end_outage:
                return False
            self.trusted_until = sent + self.settings.coherence_window
            if end_outage:
                self._misconfigured = False
                self.breaker.close(self.clock())
                self.listener.wake()
            self.set_gates()
            return True

    def distrust(self) -> None:
        with self.lock:
            self.trusted_until = min(self.trusted_until, self.clock())
            self.set_gates()

    def fail(self, error: Busy) -> None:
        """Open the breaker, if the error is a verdict on Redis."""
        if not isinstance(error, Unavailable) or self.closed:
            return
        with self.lock:
            began = not self.breaker.down
            news = began or (error.misconfigured and not self._misconfigured)
            self._misconfigured |= error.misconfigured
            self.breaker.open(self.clock(), str(error))
            self.distrust()
            self.leases.wake_all()
        self.keeper.release_waiters()
        if news:
            level = logging.ERROR if error.misconfigured else logging.WARNING
            self.alerts.emit(
                "outage", level, f"Redis is out of use, local values stand in: {error}"
            )

    def isolate(self, cause: str | None) -> None:
        """Begin to act as if Redis were unreachable, or with None, end that."""
        self.isolation = cause
        if cause is not None:
            self.fail(Unavailable(cause))
        self.keeper.nudge(even_in_outage=True)

    def gate(self, namespace: str, change: int) -> None:
        """Under the lock: count the transactions that keep a namespace's hits off the fast path."""
        self._gates[namespace] += change
        self.set_gates(namespace)

    def set_gates(self, only: str = "") -> None:
        """Under the lock: tell the local tiers until when a hit needs no other check."""
        gates = self._gates
        for name in (only,) if only else self.spaces:
            if space := self.spaces.get(name):
                shut = gates[""] or gates[name] or space.bypassed or not space.enabled
                space.local.open_until = -math.inf if shut else self.trusted_until

    async def wait_for_redis(self, call: Call, signal: Signal, longest: float) -> None:
        """Wait for another caller's round trip, at this call's expense."""
        began, longest = self.clock(), min(longest, call.left)
        await call.runtime.wait(signal, longest)
        call.left -= min(self.clock() - began, longest)

    # Lifetime

    def check_open(self) -> None:
        if self.closed:
            raise TieredError("this cache is closed")

    def start(self) -> None:
        """Threads start on first use, so a process that only forks workers never has any."""
        if not self.started:
            with self.lock:
                if self.started or self.closed:
                    return
                self.started = True
            try:
                self.host.start("keeper", self.keeper.run)
            except RuntimeError as error:  # From Python 3.12 on, in an exit handler.
                self.started = False
                self.fail(Unavailable(str(error)))
                return
            with contextlib.suppress(RuntimeError):  # Heartbeats alone keep the promises.
                self.host.start("listener", self.listener.run)

    async def close(self, runtime: Runtime) -> None:
        with self.lock:
            was_closed, self.closed = self.closed, True
            self.distrust()
        if not self.started:
            if not was_closed:
                await self.shut_down(runtime)
            return
        self.keeper.nudge(even_in_outage=True)
        # The keeper may be in a heartbeat, and then makes the last attempt.
        timeout = self.settings.redis_timeout
        if await runtime.wait(self.keeper.stopped, timeout * (3 if self.outbox.outstanding else 1)):
            await runtime.wait(self.listener.stopped, timeout / 5)

    async def shut_down(self, runtime: Runtime) -> None:
        self.closed = True
        self.listener.stop()
        try:
            await self.retries.flush(runtime)
            self.retries.alert("when the cache was closed")
            call = self.call(runtime)
            if not self.breaker.down:
                with contextlib.suppress(Busy):
                    await self.leases.renew(call)
            for observer in self.observers:
                with contextlib.suppress(Busy):
                    await observer.close(call)
        finally:
            with self.lock:
                # Calls still under way finish without Redis.
                self.breaker.open(self.clock(), "the cache is closed")
                self.distrust()
                self.leases.wake_all()
                for space in self.spaces.values():
                    space.local.clear(at_once=True)
            self.keeper.release_waiters()
            self.store.close()

    def after_fork(self) -> None:
        """The child keeps the parent's entries and cursor, and catches up on its first call."""
        self.host.after_fork()
        self.store.after_fork()
        self.alerts.after_fork()
        self._begin_process()
        self.outbox.after_fork()
        for space in self.spaces.values():
            space.begin_process()
        for observer in self.observers:
            observer.after_fork()
        self.distrust()
