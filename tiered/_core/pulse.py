"""Lets callers start the heartbeat, ask for one now, and wait for it."""

import math
from collections.abc import Callable

from tiered._base import forks
from tiered._base.budget import Budget
from tiered._base.locks import new_lock
from tiered._base.runtime import Signal
from tiered._core.clock import Clock
from tiered._core.health import NodeHealth
from tiered._core.remote import Remote

_BEATS_A_WINDOW = 4
# Leases are renewed between heartbeats, whatever the window.
LONGEST_INTERVAL = 0.5
_SLICES = 4
# While a node opens its first connection, a call may wait this many extra timeouts.
_CONNECTING = 2


class Pulse:
    def __init__(
        self,
        clock: Clock,
        health: NodeHealth,
        remote: Remote,
        launch: Callable[[], bool],
        step_here: Callable[[], None],
    ) -> None:
        self._remote = remote
        self._step_here = step_here
        self._clock = clock
        self._health = health
        self._launch = launch
        self.interval = min(health.window / _BEATS_A_WINDOW, LONGEST_INTERVAL)
        # `Counters.opened` at the last good heartbeat. A later connection has yet to be checked.
        self.checked = 0
        health.watchers.append(self._outage_changed)
        self.after_fork()

    def after_fork(self) -> None:
        self._starting = new_lock()
        self.started = False
        self.nudged = Signal()
        # Fires when a heartbeat has reached the head or has found Redis out of use.
        self.stepped = Signal()
        # Fires once a caller has waited for a heartbeat other than the node's first.
        self.needed_again = Signal()
        self._stepped_at = -math.inf
        # Heartbeats are numbered when they are sent.
        self._sent = self._reached = 0

    def start(self) -> None:
        """Threads start on first use, so a process that only forks workers never has any."""
        forks.check()
        if self.started:
            return
        with self._starting:
            if self.started or self._health.closed:
                return
            launched = False
            try:
                self.started = True  # Launching may import code that calls the cache.
                launched = self._launch()
            finally:
                self.started = launched

    def has_started(self) -> bool:
        """The answer cannot change once the node is closed."""
        with self._starting:
            return self.started

    @property
    def has_joined(self) -> bool:
        return bool(self._reached)

    def nudge(self, *, even_in_outage: bool = False) -> None:
        if even_in_outage or not self._health.down:
            self.nudged.fire()

    async def regain_trust(self, budget: Budget) -> bool:
        self._health.check_open()
        return await self.catch_up(budget, self._health.is_trusted)

    async def catch_up(self, budget: Budget, enough: Callable[[], bool] = lambda: False) -> bool:
        """Wait until a heartbeat sent after now reaches the head, or until `enough()`."""
        forks.check()
        needed = self._sent + 1
        self.start()
        joining, left, spare = not self._reached, budget.left, budget.timeout * _CONNECTING
        while True:
            stepped = self.stepped
            if not (self.started or self._health.closed):
                # With no thread to be had, callers take turns as the heartbeat.
                with self._starting:
                    self._step_here()
            if self._health.down:
                return False
            if self._reached >= needed or enough():
                # A new process's first call gets as long for its work as later ones do.
                if joining:
                    budget.left = left
                return True
            if budget.left <= 0:
                return False
            if self._sent < needed:
                self.nudge()
                if not joining:
                    self.needed_again.fire()
            # A busy loop wakes its tasks late, and a pause stops the heartbeat too. Neither is
            # time spent waiting for Redis, so it costs one slice of the call's time at most.
            began, longest = self._clock.now(), min(budget.timeout / _SLICES, budget.left)
            connecting = joining and spare > 0 and self._remote.store.counters.connecting
            woken = await budget.runtime.wait(stepped, longest)
            spent = min(max(self._stepped_at - began, 0), longest) if woken else longest
            if connecting:
                spare -= spent
            else:
                budget.left -= spent

    def rearm(self) -> Signal:
        """Returns the signal that the next `nudge` fires. Only the heartbeat calls this."""
        self.nudged = Signal()
        return self.nudged

    def sending(self) -> None:
        self._sent += 1

    def reached(self, connections: int) -> None:
        self._reached, self.checked = self._sent, connections
        self._release_waiters()

    def _outage_changed(self) -> None:
        if self._health.down:
            self._release_waiters()

    def _release_waiters(self) -> None:
        stepped, self.stepped = self.stepped, Signal()
        self._stepped_at = self._clock.now()
        stepped.fire()
