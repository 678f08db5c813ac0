"""Whether the node can vouch for its values, and whether Redis is in use: one state machine.

    ok ──── fail, isolate ───► outage ──── trust(end_outage) ───► recovering ──── time ───► ok
     └──────────────────── lose_log ─────────────────────────────────┘

Beside the state runs the *trust* deadline: until then, no invalidation older than
`coherence_window` is unknown here. Only a heartbeat extends it, or ends an outage.

A recovery is for what was lost or left stale. So it lasts `recovery` if the log was lost, and
otherwise as long as the outage did.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tiered._base.budget import Held, NoReply, Unavailable
from tiered._base.errors import TieredError
from tiered._base.locks import new_lock
from tiered._core.alerts import Alerts
from tiered._core.clock import Clock

State = Literal["ok", "outage", "recovering"]

# This many heartbeats in a row that time out count as an outage.
_LATE_BEATS = 3


@dataclass(frozen=True, slots=True)
class Health:
    """What `Cache.health` returns.

    Attributes:
        state: `"ok"`, `"outage"` or `"recovering"`.
        cause: What began the outage or the recovery. None when the state is `"ok"`.
        pending: How many invalidations Redis has not acknowledged.
    """

    __module__ = "tiered"

    state: State
    cause: str | None
    pending: int


class NodeHealth:
    """Others read its attributes, without a lock. Only its methods write them."""

    def __init__(self, clock: Clock, alerts: Alerts, window: float, recovery: float) -> None:
        self._clock = clock
        self._alerts = alerts
        self.window = window
        self.recovery = recovery
        self.trusted_until = -math.inf
        self.down = False
        self.down_since = -math.inf
        # Redis answers reads and lets writes wait, as during a failover.
        self.writes_held = False
        # When the state last ceased to be "ok", and when an outage last ended.
        self.unwell_since = self.back_since = -math.inf
        self.recovering_until = -math.inf
        self.recovering_for = 0.0
        self._lost_while_down = False
        self.cause: str | None = None
        # While set, the node acts as if Redis were unreachable, for this cause.
        self.isolation: str | None = None
        self.closed = False
        # Called when an outage begins or ends, to wake whoever waits.
        self.watchers: list[Callable[[], object]] = []
        self._late_beats = 0
        self._told_as_error = False
        self._told_unwell = False
        self._lock = new_lock()

    def state(self) -> State:
        if self.down:
            return "outage"
        return "recovering" if self._clock.now() < self.recovering_until else "ok"

    def is_trusted(self) -> bool:
        return self._clock.now() < self.trusted_until

    def check_open(self) -> None:
        if self.closed:
            raise TieredError("this cache is closed")

    def trust(self, sent: float, *, end_outage: bool) -> bool:
        """A heartbeat sent at that time has reached the head of the log."""
        with self._lock:
            if self.closed or self.isolation is not None or self.down != end_outage:
                return False
            self.trusted_until = sent + self.window
            if end_outage:
                self.back_since = self._clock.now()
                lasted = max(self.back_since - self.down_since, self.window)
                self._recover(math.inf if self._lost_while_down else lasted)
                self.down = self._told_as_error = self._lost_while_down = False
        if end_outage:
            self._wake_watchers()
            self._alerts.emit("recovering", logging.INFO, "Redis is reachable again")
        return True

    def distrust(self) -> None:
        with self._lock:
            self.trusted_until = min(self.trusted_until, self._clock.now())

    def fail(self, error: NoReply) -> None:
        """Begin an outage, if the error shows that Redis is at fault and not just this call."""
        if isinstance(error, Held):
            self.writes_held = True
        if not isinstance(error, Unavailable) or self.closed:
            return
        with self._lock:
            news = not self.down or (error.misconfigured and not self._told_as_error)
            self._told_as_error |= error.misconfigured
            self._go_down(str(error))
        self._wake_watchers()
        if news:
            level = logging.ERROR if error.misconfigured else logging.WARNING
            message = f"Redis is out of use, local values stand in: {error}"
            self._alerts.emit("outage", level, message)

    def after_beat(self, error: NoReply | None, *, trusted: bool = False) -> None:
        """`trusted`: the node has made up for the error, so it is no late heartbeat."""
        self.writes_held &= isinstance(error, Held)
        self._late_beats = self._late_beats + 1 if error and not trusted else 0
        if self._late_beats >= _LATE_BEATS and not (self.down or isinstance(error, Unavailable)):
            error = Unavailable("Redis is too slow to answer within redis_timeout")
        if error:
            self.fail(error)
        unwell, self._told_unwell = self._told_unwell, self.state() != "ok"
        if unwell and not self._told_unwell:
            self._alerts.emit("recovered", logging.INFO, "the recovery is over")

    def lose_log(self, cause: str) -> None:
        with self._lock:
            if self.state() == "ok":
                self.unwell_since = self._clock.now()
            self._recover(math.inf)
            self._lost_while_down = self.down
            if not self.down:
                self.cause = cause

    def end_recovery(self) -> None:
        self.recovering_until = -math.inf

    def isolate(self, cause: str | None) -> None:
        """Begin to act as if Redis were unreachable, or with None, let a heartbeat end that."""
        self.isolation = cause
        if cause is not None:
            self.fail(Unavailable(cause))

    def begin_closing(self) -> bool:
        """New calls raise from now on. Returns whether this was the first to close."""
        with self._lock:
            first, self.closed = not self.closed, True
            self.distrust()
        return first

    def finish_closing(self) -> None:
        """Calls still under way finish without Redis."""
        with self._lock:
            self._go_down("the cache is closed")
        self._wake_watchers()

    def after_fork(self) -> None:
        self._lock = new_lock()
        self.distrust()

    def _recover(self, seconds: float) -> None:
        """Never shortens the recovery that is under way."""
        seconds = min(seconds, self.recovery)
        if (until := self._clock.now() + seconds) > self.recovering_until:
            self.recovering_for, self.recovering_until = seconds, until

    def _go_down(self, cause: str) -> None:
        self.cause = cause
        if self.state() == "ok":
            self.unwell_since = self._clock.now()
        if not self.down:
            self.down_since = self._clock.now()
            self.down = True
        self.distrust()

    def _wake_watchers(self) -> None:
        for wake in self.watchers:
            wake()
