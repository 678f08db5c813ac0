"""Connections to one server, shared by all threads and loops.

Taking and returning an idle one needs no lock. A caller that finds none queues for whichever comes
first, a returned one or a new one. New ones are opened by threads of their own, because a name
look-up cannot be given a timeout, and one that is slow to open still serves the next caller.
"""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic

from tiered._base import threads
from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.locks import new_lock
from tiered._base.runtime import Signal, close_lost_tasks
from tiered._store.link.dial import NoRoom
from tiered._store.link.waiting import again, out_of_time, wait_for
from tiered._store.link.wire import Wire

MOST_DIALS = 4


class Closed(NoReply):
    """The server is no longer in use: it was replaced, or the link was closed."""


class Waiter(Signal):
    __slots__ = ("outcome",)

    def __init__(self) -> None:
        super().__init__()
        self.outcome: Wire | NoReply | None = None


class Pool:
    def __init__(self, name: str, dial: Callable[[float], Wire], size: int) -> None:
        self.name = name
        self.dial = dial
        self.size = size
        self.closed = False
        # Weak, so that a connection which an interrupt kept from being returned frees its place.
        self.wires = weakref.WeakSet[Wire]()
        self.after_fork()

    def after_fork(self) -> None:
        # Only the parent's connections: one that this process has opened may be in use.
        for wire in list(self.wires):
            if wire.inherited:
                wire.close()
        self.lock = new_lock()
        self.wires = weakref.WeakSet()
        self.idle: list[Wire] = []
        self.waiters: deque[Waiter] = deque()
        self.dials: list[float] = []  # When each one in progress began.
        self.last_dial_ended = self.last_opened = -math.inf

    def take(self) -> Wire | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def take_this(self, wire: Wire) -> bool:
        try:
            self.idle.remove(wire)
        except ValueError:
            return False
        return True

    def release(self, wire: Wire) -> None:
        # A waiter queues and then looks at `idle`, so one of the two sees the other.
        self.idle.append(wire)
        if self.waiters or self.closed:
            self.hand_over()

    def discard(self, wire: Wire) -> None:
        with self.lock:
            self.wires.discard(wire)
            wire.close()
            if self.waiters:
                self.grow(len(self.waiters))

    def drop_idle(self) -> None:
        while wire := self.take():
            self.discard(wire)

    def drop_unheard(self, since: float, *, in_use: bool) -> None:
        """Give up the connections that have shown no life since then."""
        with self.lock:
            for wire in [wire for wire in self.wires if wire.heard < since]:
                if self.take_this(wire):
                    self.discard(wire)
                elif in_use:
                    wire.sever()

    def try_another(self, budget: Budget, since: float) -> bool:
        """Whether a connection has opened since then. Tries one, even if the pool is full."""
        with self.lock:
            if self.last_dial_ended < since and not self.dials and not self.closed:
                self.timeout = budget.timeout
                self.start_dial()
            return self.last_opened > since

    def full(self) -> bool:
        return len(self.wires) + len(self.dials) >= self.size

    def prepare(self, budget: Budget) -> None:
        """Start opening a connection that `acquire` will soon ask for."""
        with self.lock:
            self.timeout = budget.timeout
            self.grow(len(self.waiters) + 1)

    async def acquire(self, budget: Budget) -> Wire:
        close_lost_tasks()  # They may hold connections.
        waiter, left, is_first = Waiter(), budget.left, self.last_opened == -math.inf
        try:
            with self.lock:
                self.timeout = budget.timeout
                self.waiters.append(waiter)
                self.hand_over()
                self.grow(len(self.waiters))
            lost = await wait_for(budget, waiter)
        except BaseException:
            if isinstance(outcome := self.withdraw(waiter), Wire):
                self.release(outcome)
            raise
        outcome = self.withdraw(waiter)
        if isinstance(outcome, Wire):
            if is_first:  # Connecting had its own timeouts, and is not charged to the call.
                budget.left = left
            return outcome
        raise again(outcome) if outcome else self.overdue(budget, lost)

    def withdraw(self, waiter: Waiter) -> Wire | NoReply | None:
        with self.lock:
            if waiter.outcome is None:
                with contextlib.suppress(ValueError):
                    self.waiters.remove(waiter)
            return waiter.outcome

    def overdue(self, budget: Budget, lost: float) -> NoReply:
        if self.wires:
            return NoReply(f"all {len(self.wires)} connections to {self.name} are in use")
        # A name look-up and a credential provider have no timeout, so they are judged here. But
        # if this thread was woken late, the dialling thread may only be short of CPU too.
        age = monotonic() - min(self.dials[:], default=monotonic())
        if age > 1.5 * budget.timeout and lost < budget.timeout / 20:
            return Unavailable(
                f"no connection to {self.name} after {age:.1f} s: "
                "the name look-up or the credential provider hangs"
            )
        return out_of_time(self.name)

    def hand_over(self) -> None:
        with self.lock:
            if self.closed:
                self.drop_idle()
                self.fail(Closed(f"{self.name} is no longer in use"))
            while self.waiters and (wire := self.take()):
                self.settle(wire)

    def settle(self, outcome: Wire | NoReply) -> None:
        waiter = self.waiters.popleft()
        waiter.outcome = outcome
        waiter.fire()

    def fail(self, error: NoReply) -> None:
        while self.waiters:
            self.settle(error)

    def grow(self, wanted: int) -> None:
        if not (self.closed or self.full() or len(self.dials) >= min(wanted, MOST_DIALS)):
            self.start_dial()

    def start_dial(self) -> None:
        began = monotonic()
        try:
            self.dials.append(began)
            if not threads.start("connect", lambda: self.open(began)):
                self.open(began)
        except BaseException:  # An interrupt. If the entry stayed, no other dial might begin.
            self.dials = [each for each in self.dials if each != began]
            raise

    def open(self, began: float) -> None:
        outcome: Wire | NoReply
        try:
            outcome = self.dial(self.timeout)
        except NoReply as error:
            outcome = again(error)
        except Exception as error:
            outcome = Unavailable(f"cannot connect to {self.name}: {type(error).__name__}")
        with self.lock:
            with contextlib.suppress(ValueError):  # A fork or an interrupt has removed it.
                self.dials.remove(began)
            self.last_dial_ended = monotonic()
            if isinstance(outcome, Wire):
                self.last_opened = self.last_dial_ended
                if len(self.wires) < self.size:
                    self.wires.add(outcome)
                    self.release(outcome)
                else:
                    outcome.close()
                self.grow(len(self.waiters))
            elif not (isinstance(outcome, NoRoom) and (self.wires or self.dials)):
                self.fail(outcome)

    def sever(self, wire: Wire) -> None:
        with self.lock:  # Or its descriptor might be closed, and reused, under us.
            wire.sever()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.hand_over()
            for wire in list(self.wires):
                wire.sever()
