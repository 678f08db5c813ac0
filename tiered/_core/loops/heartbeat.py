"""The node's background loop: the heartbeat, and the chores that no caller waits for."""

import contextlib

from tiered._base.budget import Held, NoReply, Unavailable
from tiered._base.runtime import BLOCKING, Runtime, drive
from tiered._core.alerts import logger
from tiered._core.loops.listener import Listener
from tiered._core.parts import Part, Services
from tiered._core.pulse import LONGEST_INTERVAL
from tiered._core.writing.retries import Retries

_FIRST_PROBE = 0.05
_PROBE_SHARE = 0.1
# A node that can use the cheap poll makes three heartbeats a window, not four.
_AFTER_A_POLL = 4 / 3
# A Cluster's failover holds writes for no longer. Until an outage, each miss waits out its timeout.
_LONGEST_HOLD = 10.0


class Heartbeat(Part):
    def __init__(self, node: Services, listener: Listener, retries: Retries) -> None:
        super().__init__(node)
        self._listener = listener
        self._retries = retries
        self._observers = node.observers
        self._probe_at = 0.0
        # When a step last went through.
        self._beat_at = self._clock.now()
        # An unexpected error has been logged.
        self._broken = False
        # No user can reach the cache any more: the loop ends once nothing is owed.
        self._abandoned = False
        # Whether only the clock calls for the next heartbeat, and whether the last was a poll.
        self._routine = self._polled = False

    def abandon(self) -> None:
        """Runs inside the garbage collector, so takes no lock."""
        self._abandoned = True
        self._pulse.nudge(even_in_outage=True)

    async def run(self, runtime: Runtime) -> None:
        clock, queue = self._clock, self._queue
        while True:
            last, nudged = self._pulse.nudged, self._pulse.rearm()
            self._routine = not last.fired
            if self._health.closed or (self._abandoned and not queue.outstanding):
                return
            began = clock.now()
            try:
                pause = await self._step(runtime)
            except Exception as error:
                # The loop must go on, or the node could never serve its local values as fresh
                # again.
                if not self._broken:
                    self._broken = True
                    logger.exception("the heartbeat failed unexpectedly")
                self._health.fail(Unavailable(f"the heartbeat raised {type(error).__name__}"))
                pause = self._pulse.interval
            if not self._health.down:
                pause -= clock.now() - began
            await runtime.wait(nudged, min(pause, queue.next_repeat() - clock.now()))

    def step_here(self) -> None:
        """One step on a caller's thread; in an outage, only when a probe is due."""
        if not self._health.down or self._clock.now() >= self._probe_at:
            pause = drive(self._step(BLOCKING))
            self._probe_at = self._clock.now() + pause

    async def _step(self, runtime: Runtime) -> float:
        """Returns the pause before the next step."""
        self._queue.queue_repeats()
        try:
            began, joining = self._clock.now(), not self._pulse.has_joined
            reached = await self._beat(runtime)
            if joining and reached and self._pulse.started:
                await self._let_first_call_pass(runtime, self._clock.now() - began)
            hurry = not reached or await self._chores(runtime)
            self._beat_at = self._clock.now()
            self._health.after_beat(None)
        except NoReply as error:
            hurry = isinstance(error, Held) and await self._look_on(runtime)
            self._health.after_beat(error, trusted=hurry)
        await self._tend(runtime)
        if hurry:
            return 0
        if not self._health.down:
            stretch = _AFTER_A_POLL if self._polled else 1
            return min(self._pulse.interval * stretch, LONGEST_INTERVAL)
        # A short outage ends soon after its cause, and a long one is not made worse by probes.
        pause = (self._clock.now() - self._health.down_since) * _PROBE_SHARE
        return min(max(pause, _FIRST_PROBE), LONGEST_INTERVAL) * self._remote.chance.uniform(0.5, 1)

    async def _beat(self, runtime: Runtime) -> bool:
        """Returns whether the node has reached the head of the log."""
        remote, health = self._remote, self._health
        if health.isolation is not None:
            self._log.witness.look_away()
            raise Unavailable(health.isolation)
        self._polled = self._routine and await self._poll(runtime)
        if self._polled:
            return True
        self._pulse.sending()
        sent, opened, was_down = self._clock.now(), remote.store.counters.opened, health.down
        if not await self._log.beat(remote.budget(runtime)):
            return False
        if self._listener.refusal:
            raise self._listener.refusal
        if was_down:
            # The outage is over only when all that callers do works again.
            await self._leases.probe(remote.budget(runtime))
            await self._retries.retry(runtime, now=True)
        for observer in self._observers.all:
            await observer.before_trust(remote.budget(runtime))
        if health.trust(sent, end_outage=was_down):
            self._pulse.reached(opened)
        self._listener.check(self._log.cursor.position)
        return True

    async def _let_first_call_pass(self, runtime: Runtime, joined_in: float) -> None:
        """Let the first call use the heartbeat's connection, so that a cron job opens no other."""
        await runtime.wait(self._pulse.needed_again, min(joined_in, self._pulse.interval / 2))

    async def _poll(self, runtime: Runtime) -> bool:
        """In place of a heartbeat, while other nodes check the server often enough for all."""
        health, counters = self._health, self._remote.store.counters
        if health.down or self._listener.refusal or counters.opened != self._pulse.checked:
            return False
        known_until = await self._log.poll(self._remote.budget(runtime), self._pulse.interval)
        if known_until is None or counters.opened != self._pulse.checked:
            return False
        await self._extend_trust(runtime, known_until)
        self._listener.check(self._log.cursor.position)
        return True

    async def _look_on(self, runtime: Runtime) -> bool:
        """In place of a heartbeat, while Redis holds all scripts: the log can still be read."""
        health, sent = self._health, self._clock.now()
        if sent - self._beat_at > _LONGEST_HOLD:
            health.fail(Unavailable(f"Redis has held writes for {_LONGEST_HOLD:g} s"))
        try:
            reached = not health.down and await self._check.by_reading(self._remote.budget(runtime))
        except Held:  # A proxy greets by itself, whether or not Redis lives.
            health.fail(Unavailable("Redis greets new connections, and answers no command"))
            return False
        except NoReply as error:
            health.fail(error)
            return False
        return reached and await self._extend_trust(runtime, sent)

    async def _extend_trust(self, runtime: Runtime, known_until: float) -> bool:
        health = self._health
        for observer in self._observers.all:
            await observer.before_trust(self._remote.budget(runtime))
        since = max(known_until, health.trusted_until - health.window)
        return health.trust(since, end_outage=False)

    async def _chores(self, runtime: Runtime) -> bool:
        """Returns whether more is waiting."""
        if self._health.down:
            return False
        more = await self._leases.renew(self._remote.budget(runtime))
        more |= await self._retries.retry(runtime)
        await self._log.vouch(self._remote.budget(runtime))
        return more

    async def _tend(self, runtime: Runtime) -> None:
        self._retries.tend()
        for space in self._spaces.all():
            space.local.sweep()
        for observer in () if self._health.writes_held else self._observers.all:
            with contextlib.suppress(NoReply):
                await observer.tend(self._remote.budget(runtime))
