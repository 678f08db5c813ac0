"""What callers could not deliver: the heartbeat's retries, the last attempt, and the alerts."""

import logging
import math

from tiered._base.budget import NoReply
from tiered._base.runtime import Runtime
from tiered._base.text import counted
from tiered._core.parts import Part, Services
from tiered._core.writing import sender
from tiered._store.protocol import NOWHERE

ALERT_AFTER = 10.0
# A ticket that is this many timeouts old has lost its caller.
_OVERDUE = 4
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0


class Retries(Part):
    def __init__(self, node: Services, sends: sender.Sender) -> None:
        super().__init__(node)
        self._sender = sends
        self._alerts = node.alerts
        self._due = -math.inf
        self._pause = _FIRST_PAUSE
        # How many connections the store had opened at the last retry.
        self._opened = 0
        self._alerted = False

    async def retry(self, runtime: Runtime, *, now: bool = False) -> bool:
        """Send for one heartbeat's time. Returns whether it had to stop early."""
        queue, remote, size = self._queue, self._remote, sender.TARGETS_AN_EVENT
        began, opened = self._clock.now(), remote.store.counters.opened
        # A new connection may be to the shard that was dead.
        now |= queue.take_urgency() or opened != self._opened
        if queue.stuck_since is None or (began < self._due and not now):
            return False
        self._opened = opened
        items = queue.items(settled_only=True)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        self._due = began + self._pause * remote.chance.uniform(0.5, 1)
        for start in range(0, len(items), size):
            if start and self._clock.now() - began > self._pulse.interval:
                if len(queue.pending) < len(items):  # It is getting through, so go on.
                    self._due = -math.inf
                return True
            await self._sender.send_late(remote.budget(runtime), items[start : start + size])
        if not queue.items(settled_only=True):
            self._due, self._pause, self._alerted = -math.inf, _FIRST_PAUSE, False
        return False

    async def flush(self, runtime: Runtime) -> None:
        """The last attempt of a node that closes or a process that ends, even in an outage."""
        queue, budget, size = self._queue, self._remote.budget(runtime), sender.TARGETS_AN_EVENT
        queue.queue_repeats(everything=True)
        items = queue.items()
        try:
            # A late write is dated on Redis's clock, which a new node may not know yet.
            if items and self._clock.bounds(sent := self._clock.now())[1] == math.inf:
                page = await self._remote.store.read_log(budget, NOWHERE)
                self._clock.relate(page.time, sent)
                budget.left = budget.timeout
            while items and budget.left > budget.timeout / 2:
                await self._sender.send_late(budget, items[:size], last=True)
                del items[:size]
            if items:
                # There is time for about one more event, and a clear is better than a loss.
                queue.collapse(size // 2)
                await self._sender.send_late(budget, queue.items(), last=True)
        except NoReply as error:
            self._health.fail(error)

    def tend(self) -> None:
        self._queue.adopt(self._clock.now() - _OVERDUE * self._remote.timeout)
        if collapsed := self._queue.take_collapsed():
            message = f"{collapsed} undelivered invalidations were too many, and became a clear"
            self._alerts.emit("outbox_overflow", logging.WARNING, message)
        since = self._queue.stuck_since
        if since is not None and self._clock.now() - since >= ALERT_AFTER and not self._alerted:
            self._alerted = True
            self.alert(f"for {ALERT_AFTER:g} s")

    def alert(self, when: str) -> None:
        if count := len(self._queue.pending):
            message = f"{counted(count, 'invalidation')} stayed undelivered {when}"
            message += ": other nodes may serve old values"
            self._alerts.emit("undelivered", logging.ERROR, message)
