"""The subscription that brings events within milliseconds.

Heartbeats keep the promises without it. Only a server that refuses it for good makes an outage.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiered._base.call import Busy, Unavailable
from tiered._base.runtime import Runtime, Signal
from tiered._shared.link.protocol import Subscription

if TYPE_CHECKING:
    from tiered._engine.node import Node

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0


class Listener:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._subscription: Subscription | None = None
        self._wake = Signal()
        self._stopping = False
        self._heard = False
        self._position = 0
        self._silent_beats = 0
        # Why Redis will not let this node subscribe, if waiting cannot help.
        self.refusal: Unavailable | None = None
        self.stopped = Signal()

    async def run(self, runtime: Runtime) -> None:
        pause = _FIRST_PAUSE
        try:
            while not self._stopping:
                self._wake = Signal()
                if self._listen(runtime):
                    pause = _FIRST_PAUSE
                if not self._stopping:
                    await runtime.wait(self._wake, pause * self._node.host.random.uniform(0.5, 1))
                pause = min(pause * 2, _LONGEST_PAUSE)
        finally:
            self.stopped.fire()

    def _listen(self, runtime: Runtime) -> bool:
        """Until the subscription ends. False if there was none."""
        node = self._node
        try:
            subscription = node.store.subscribe(node.call(runtime))
        except Busy as error:
            self.refusal = error if isinstance(error, Unavailable) and error.misconfigured else None
            return False
        self.refusal = None
        self._silent_beats = 0
        self._subscription = subscription
        node.keeper.nudge()  # For what was published before now.
        try:
            while not self._stopping:
                message = subscription.receive()
                self._heard = True
                node.follower.hear(message)
        except Busy:
            node.keeper.nudge()
        finally:
            self._subscription = None
            subscription.close()
        return True

    def check(self, position: int) -> None:
        """After a heartbeat: replace a subscription that stays silent while the log grows."""
        if self._heard:
            self._silent_beats = 0
        elif position != self._position or self._silent_beats:
            self._silent_beats += 1
        self._heard = False
        self._position = position
        if self._silent_beats > 2:
            self.reconnect()

    def wake(self) -> None:
        """Cut short the pause before the next attempt to subscribe."""
        self._wake.fire()

    def reconnect(self) -> None:
        self._silent_beats = 0
        if subscription := self._subscription:
            subscription.close()
        self.wake()

    def stop(self) -> None:
        self._stopping = True
        self.reconnect()
