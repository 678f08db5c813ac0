"""The subscription that brings events within milliseconds.

Heartbeats keep the promises without it. Only a server that refuses it for good makes an outage.
"""

from time import monotonic, sleep

from tiered._base.budget import NoReply, Unavailable
from tiered._base.runtime import Runtime, Signal
from tiered._core.parts import Part, Services
from tiered._store import events
from tiered._store.events import WAKE
from tiered._store.link.protocol import Subscription

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
# Waking the thread costs more than applying an event. So after this many messages in quick
# succession, the listener pauses between reads, unless it has a backlog.
_BUSY_AFTER, _BUSY_GAP, _BUSY_PAUSE = 8, 0.001, 0.002
_BACKLOG_BYTES = 1 << 15


class Listener(Part):
    def __init__(self, node: Services) -> None:
        super().__init__(node)
        node.health.watchers.append(self._outage_changed)
        self.after_fork()

    def after_fork(self) -> None:
        self._subscription: Subscription | None = None
        self._log.witness.listening = False
        self._log.witness.look_away()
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
                    await runtime.wait(self._wake, pause * self._remote.chance.uniform(0.5, 1))
                pause = min(pause * 2, _LONGEST_PAUSE)
        finally:
            self.stopped.fire()

    def _listen(self, runtime: Runtime) -> bool:
        """Until the subscription ends. False if there was none."""
        try:
            subscription = self._remote.store.subscribe(self._remote.budget(runtime))
        except NoReply as error:
            self.refusal = error if isinstance(error, Unavailable) and error.misconfigured else None
            return False
        self.refusal = None
        self._silent_beats = 0
        self._subscription, self._log.witness.listening = subscription, True
        self._pulse.nudge()  # For what was published before now.
        try:
            busy = 0
            while not self._stopping:
                began = monotonic()
                messages = [subscription.receive(), *subscription.drain()]
                busy = busy + 1 if monotonic() - began < _BUSY_GAP else 0
                self.hear(messages)
                if busy > _BUSY_AFTER and sum(map(len, messages)) < _BACKLOG_BYTES:
                    sleep(_BUSY_PAUSE)
        except NoReply:
            self._pulse.nudge()
        finally:
            self._subscription, self._log.witness.listening = None, False
            subscription.close()
        return True

    def hear(self, messages: list[bytes]) -> None:
        self._heard, logged = True, []
        if self._health.isolation is not None:
            return
        for message in messages:
            if message[:1] != WAKE:
                logged.append(message)
            elif message.startswith(events.BUNDLE):
                logged += events.unbundle(message)
            else:
                self._leases.wake(message[1:])
        if not self._log.hear(logged):
            self._pulse.nudge()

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

    def reconnect(self) -> None:
        self._silent_beats = 0
        if subscription := self._subscription:
            subscription.close()
        self._wake.fire()

    def stop(self) -> None:
        self._stopping = True
        self.reconnect()

    def _outage_changed(self) -> None:
        if not self._health.down:
            self._wake.fire()
