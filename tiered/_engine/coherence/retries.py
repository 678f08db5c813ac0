"""What callers could not deliver: the keeper's retries, the last attempt, and the alerts."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

from tiered._base.call import Busy
from tiered._base.runtime import Runtime
from tiered._base.text import counted
from tiered._engine.coherence import backlog, sender

if TYPE_CHECKING:
    from tiered._engine.node import Node

ALERT_AFTER = 10.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0


class Retries:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._stuck_since: float | None = None
        self._due = -math.inf
        self._pause = _FIRST_PAUSE
        # How many connections the store had opened at the last retry.
        self._opened = 0
        self._alerted = False
        self._collapsed = 0

    def begin(self, *, at_once: bool = False) -> None:
        """Under the lock: something is pending that no caller is sending."""
        if self._stuck_since is None:
            self._stuck_since = self._node.clock()
        if at_once:
            self._due = -math.inf
        if len(self._node.outbox.pending) > backlog.MAX_TARGETS:
            self._collapsed += self._node.outbox.collapse(backlog.MAX_TARGETS // 2)

    async def retry(self, runtime: Runtime, *, now: bool = False) -> bool:
        """The keeper sends for one heartbeat's time. Returns whether it had to stop early."""
        node, size = self._node, sender.TARGETS_AN_EVENT
        outbox, began = node.outbox, node.clock()
        # A new connection may be to the shard that was dead.
        now |= node.store.opened != self._opened
        if self._stuck_since is None or (began < self._due and not now):
            return False
        self._opened = node.store.opened
        with node.lock:
            items = [item for item in outbox.pending.items() if item[1].settled.fired]
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        self._due = began + self._pause * node.host.random.uniform(0.5, 1)
        for start in range(0, len(items), size):
            if start and node.clock() - began > node.keeper.interval:
                if len(outbox.pending) < len(items):  # It is getting through, so go on.
                    self._due = -math.inf
                return True
            await outbox.sender.send(node.call(runtime), items[start : start + size])
        with node.lock:
            if not any(ticket.settled.fired for ticket in outbox.pending.values()):
                self._stuck_since, self._alerted = None, False
                self._due, self._pause = -math.inf, _FIRST_PAUSE
        return False

    async def flush(self, runtime: Runtime) -> None:
        """The last attempt of a node that closes or a process that ends, even in an outage."""
        node, size = self._node, sender.TARGETS_AN_EVENT
        outbox, call = node.outbox, node.call(runtime)
        outbox.queue_repeats(everything=True)
        with node.lock:
            items = list(outbox.pending.items())
        try:
            while items and call.left > call.timeout / 2:
                await outbox.sender.send(call, items[:size], last=True)
                del items[:size]
            if items:
                # There is time for about one more event, and a clear is better than a loss.
                with node.lock:
                    self._collapsed += outbox.collapse(size // 2)
                    items = list(outbox.pending.items())
                await outbox.sender.send_all(call, items, last=True)
        except Busy as error:
            node.fail(error)

    def tend(self) -> None:
        node = self._node
        with node.lock:
            collapsed, self._collapsed = self._collapsed, 0
            since = self._stuck_since
        if collapsed:
            message = f"{collapsed} undelivered invalidations were too many, and became a clear"
            node.alerts.emit("outbox_overflow", logging.WARNING, message)
        if since is not None and node.clock() - since >= ALERT_AFTER and not self._alerted:
            self._alerted = True
            self.alert(f"for {ALERT_AFTER:g} s")

    def alert(self, when: str) -> None:
        if count := len(self._node.outbox.pending):
            message = f"{counted(count, 'invalidation')} stayed undelivered {when}"
            message += ": other nodes may serve old values"
            self._node.alerts.emit("undelivered", logging.ERROR, message)
