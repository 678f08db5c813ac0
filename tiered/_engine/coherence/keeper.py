"""The node's background loop: the heartbeat, and the chores that no caller waits for.

Only this loop extends the node's trust, and only it ends an outage.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from tiered._base.call import Busy, Call, Unavailable
from tiered._base.runtime import Runtime, Signal
from tiered._engine.alerts import logger
from tiered._shared.link.waiting import next_slice

if TYPE_CHECKING:
    from tiered._engine.node import Node

_BEATS_A_WINDOW = 4
# Leases are renewed between heartbeats, whatever the window.
_LONGEST_INTERVAL = 0.5
_FIRST_PROBE = 0.05
# So many heartbeats in a row that ran out of time make an outage, even without a verdict.
_LATE_BEATS = 3


class Keeper:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.interval = min(node.settings.coherence_window / _BEATS_A_WINDOW, _LONGEST_INTERVAL)
        self._nudged = Signal()
        # Fires when a heartbeat has reached the head or has found Redis out of use.
        self.stepped = Signal()
        self._stepped_at = -math.inf
        # Heartbeats are numbered when they are sent.
        self._sent = 0
        self._reached = 0
        # Steps in a row that failed, and the pause between probes in an outage.
        self._late = 0
        self._pause = _FIRST_PROBE
        self._recovering = False
        # An unexpected error has been logged.
        self._broken = False
        # How many of the store's connections were open before the last good heartbeat.
        self.checked = 0
        self.stopped = Signal()

    def nudge(self, *, even_in_outage: bool = False) -> None:
        if even_in_outage or not self._node.breaker.down:
            self._nudged.fire()

    async def catch_up(self, call: Call, enough: Callable[[], bool] = lambda: False) -> bool:
        """Wait until a heartbeat sent after now reaches the head, or until `enough()`."""
        node = self._node
        needed = self._sent + 1
        node.start()
        while True:
            stepped = self.stepped
            if node.breaker.down:
                return False
            if self._reached >= needed or enough():
                return True
            if call.left <= 0:
                return False
            if self._sent < needed:
                self.nudge()
            # A busy loop wakes its tasks late, and a pause stops the heartbeat too. Neither is
            # time spent waiting for Redis, so it costs one slice of the call's time at most.
            began, longest = node.clock(), next_slice(call)
            woken = await call.runtime.wait(stepped, longest)
            call.left -= min(max(self._stepped_at - began, 0), longest) if woken else longest

    def release_waiters(self) -> None:
        stepped, self.stepped = self.stepped, Signal()
        self._stepped_at = self._node.clock()
        stepped.fire()

    async def run(self, runtime: Runtime) -> None:
        node = self._node
        try:
            while True:
                nudged = self._nudged = Signal()
                if node.closed or (node.abandoned and not node.outbox.outstanding):
                    break
                began = node.clock()
                pause = await self._step_safely(runtime)
                if not node.breaker.down:
                    pause -= node.clock() - began
                await runtime.wait(nudged, min(pause, node.outbox.next_repeat() - node.clock()))
        finally:
            try:
                await node.shut_down(runtime)
            finally:
                self.stopped.fire()

    async def _step_safely(self, runtime: Runtime) -> float:
        try:
            return await self._step(runtime)
        except Exception as error:
            # Without this loop the node would never trust itself again.
            if not self._broken:
                self._broken = True
                logger.exception("the heartbeat failed unexpectedly")
            self._node.fail(Unavailable(f"the heartbeat raised {type(error).__name__}"))
            return self.interval

    async def _step(self, runtime: Runtime) -> float:
        """Returns the pause before the next step."""
        node = self._node
        node.outbox.queue_repeats()
        hurry = False
        try:
            hurry = not await self._beat(runtime) or await self._chores(runtime)
            self._late = 0
        except Busy as error:
            self._late += 1
            if self._late >= _LATE_BEATS and not isinstance(error, Unavailable):
                error = Unavailable("Redis is too slow to answer within redis_timeout")
            node.fail(error)
        await self._tend(runtime)
        if hurry:
            return 0
        if not node.breaker.down:
            self._pause = _FIRST_PROBE
            return self.interval
        self._pause = min(self._pause * 2, _LONGEST_INTERVAL)
        return self._pause * node.host.random.uniform(0.5, 1)

    async def _beat(self, runtime: Runtime) -> bool:
        """Returns whether the node has reached the head of the log."""
        node = self._node
        if node.isolation is not None:
            raise Unavailable(node.isolation)
        self._sent += 1
        sent, opened, was_down = node.clock(), node.store.opened, node.breaker.down
        if not await node.follower.beat(node.call(runtime)):
            return False
        if node.listener.refusal:
            raise node.listener.refusal
        if was_down:
            # The outage is over only when all that callers do works again.
            await node.leases.probe(node.call(runtime))
            await node.retries.retry(runtime, now=True)
        for observer in node.observers:
            await observer.before_trust(node.call(runtime))
        if node.trust(sent, end_outage=was_down):
            self._reached, self.checked = self._sent, opened
            self.release_waiters()
        if was_down and not node.breaker.down:
            node.alerts.emit("recovering", logging.INFO, "Redis is reachable again")
        node.listener.check(node.follower.cursor.position)
        return True

    async def _chores(self, runtime: Runtime) -> bool:
        """Returns whether more is waiting."""
        node = self._node
        if node.breaker.down:
            return False
        await node.leases.renew(node.call(runtime))
        return await node.retries.retry(runtime)

    async def _tend(self, runtime: Runtime) -> None:
        node = self._node
        state = node.breaker.state(node.clock())
        if self._recovering and state == "ok":
            node.alerts.emit("recovered", logging.INFO, "the recovery is over")
        self._recovering = state != "ok"
        node.outbox.prune_recent()
        node.retries.tend()
        for space in node.spaces.values():
            space.local.sweep()
        for observer in node.observers:
            with contextlib.suppress(Busy):
                await observer.tend(node.call(runtime))
