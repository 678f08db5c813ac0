"""One load per key across the fleet.

A lease sits in the entry's own key, and is both the mutex and the fence: a fill lands only if its
stamp is still there, and an invalidation removes the stamp. The deadline in the lease says when
others may take over; the heartbeat extends it while the load runs, up to `max_load_time`.
"""

from collections.abc import Mapping, Sequence

import msgspec

from tiered._base.budget import Budget, NoReply
from tiered._base.locks import new_lock
from tiered._base.runtime import Signal
from tiered._core.clock import Clock
from tiered._core.health import NodeHealth
from tiered._core.hooks import Observer
from tiered._core.pulse import Pulse
from tiered._core.remote import Remote
from tiered._store import record
from tiered._store.events import Change, Kind
from tiered._store.protocol import Action, Found, Full, Swap
from tiered._store.record import Record

LEASE_SECONDS = 3.0
# Renewing a batch takes time, so a lease on more keys than this lasts longer, up to ten times.
_KEYS_A_LEASE = 5000
# A large batch is renewed in parts, so that heartbeats can run between them.
_RENEWALS_A_BEAT = 1000
# Past this, leftover leases are left to lapse.
_MAX_LEFTOVERS = 10_000
# Waiters are woken by pub/sub. This is for a lost message or a dead holder.
_POLL = 0.5
_SHORTEST_POLL = 0.005


class Lease(msgspec.Struct, eq=False, gc=False):
    """One call's claim on some entries. Times are on the log server's clock."""

    stamp: bytes
    # What a missing entry gets.
    claim: bytes
    # Where in the log the load begins.
    epoch: bytes
    position: int
    renewed: float
    seconds: float
    until: float
    cap: float
    # `Counters.resent` before the lease was placed. See `Leases.hold`.
    resent: int
    # The entries that may hold the lease, and for each whether it also has an old value.
    names: dict[bytes, bool] = {}
    unrenewed: Sequence[bytes] = ()
    # False if a command that places the lease may still be on its way. Nothing is filled then.
    secure: bool = True

    def releases(self) -> list[Swap]:
        ended = record.DEADLINE.pack(0)
        return [
            Swap(name, self.stamp, Action.PATCH, ended, 0, record.DEADLINE_AT, wake=True)
            if beside
            else Swap(name, self.stamp, Action.DELETE, wake=True)
            for name, beside in self.names.items()
        ]


class Leases(Observer):
    def __init__(self, remote: Remote, clock: Clock, health: NodeHealth, pulse: Pulse) -> None:
        self._remote = remote
        self._clock = clock
        self._health = health
        self._pulse = pulse
        health.watchers.append(self._wake_all)
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = new_lock()
        self.held: set[Lease] = set()
        self._watchers: dict[bytes, list[Signal]] = {}
        # Swaps that their caller had no time for, each with the attempts left.
        self._leftovers: list[tuple[Swap, int]] = []

    def new(self, keys: int, longest: float, epoch: bytes, position: int) -> Lease:
        remote, clock = self._remote, self._clock.now
        now, seconds = clock() + self._clock.offset, LEASE_SECONDS
        if keys > _KEYS_A_LEASE:
            seconds *= min(keys / _KEYS_A_LEASE, 10)
        until = now + (seconds if longest > seconds else longest)
        stamp, resent = record.new_stamp(remote.chance), remote.store.counters.resent
        claim = record.pack_lease(stamp, until, epoch, position)
        return Lease(stamp, claim, epoch, position, now, seconds, until, now + longest, resent)

    async def claim(self, budget: Budget, lease: Lease, names: list[bytes]) -> Sequence[Found]:
        """Read the entries, and lease those that are missing."""
        try:
            found = await self._remote.store.claim(budget, names, lease.claim)
        except BaseException:
            lease.names = dict.fromkeys(names, False)  # Redis may have run it all the same.
            raise
        # A command that was sent twice finds its own lease.
        if None in found or lease.claim in found:
            found = [None if raw == lease.claim else raw for raw in found]
            lease.names = {n: False for n, raw in zip(names, found, strict=True) if raw is None}
        return found

    async def take_over(
        self, budget: Budget, lease: Lease, found: Mapping[bytes, tuple[bytes, bool]]
    ) -> list[bool | NoReply]:
        """Lease entries that are there, each given as its bytes and whether to keep its value."""
        swaps = []
        for name, (raw, beside) in found.items():
            lease.names[name] = beside
            action = Action.PATCH if beside else Action.PUT
            data = record.pack_lock(lease.stamp, lease.until) if beside else lease.claim
            stamp = raw[: record.STAMP_BYTES]
            swaps.append(Swap(name, stamp, action, data, record.LEASE_MILLISECONDS, wake=True))
        results = await self._try(budget, swaps)
        lease.secure &= not any(isinstance(result, NoReply) for result in results)
        return results

    async def hold(self, budget: Budget, lease: Lease) -> None:
        """Before the load: have the heartbeat renew the lease, and make it safe to fill under.

        If a claim was sent twice, the first copy may arrive last, and put the stamp back after an
        invalidation has removed it. So after any resend the lease gets a new stamp.
        """
        counters = self._remote.store.counters
        while lease.secure and lease.names and counters.resent != lease.resent:
            lease.resent, stamp = counters.resent, record.new_stamp(self._remote.chance)
            swaps = [Swap(name, lease.stamp, Action.PATCH, stamp) for name in lease.names]
            releases, lease.stamp, lease.secure = lease.releases(), stamp, False
            try:
                replies = await self._try(budget, swaps)
                lease.secure = not any(isinstance(reply, NoReply) for reply in replies)
            finally:
                if not lease.secure:
                    self._leave(releases)
        self.held.add(lease)

    async def swap(self, budget: Budget, swaps: Sequence[Swap]) -> list[bool | NoReply]:
        """Never raises for Redis. What could not be sent is left to the heartbeat."""
        results = await self._try(budget, swaps)
        if results.count(True) < len(results):
            self._leave([s for s, r in zip(swaps, results, strict=True) if isinstance(r, NoReply)])
        return results

    async def release(self, budget: Budget, lease: Lease) -> None:
        self.held.discard(lease)
        if lease.names:
            await self.swap(budget, lease.releases())
            lease.names = {}

    def abandon(self, lease: Lease) -> None:
        """For a caller that cannot wait, because it was cancelled."""
        self.held.discard(lease)
        # Twice, since the cancelled claim may still be on its way and arrive after the first.
        self._leave(lease.releases(), attempts=2)

    async def await_holders(
        self, budget: Budget, theirs: Mapping[bytes, Record], longest: float
    ) -> None:
        """Flag the leases as wanted, so that their end is published, and wait for one to end."""
        woken = Signal()
        try:
            with self._lock:
                for name in theirs:
                    self._watchers.setdefault(name, []).append(woken)
            flags = [
                Swap(name, entry.stamp, Action.PATCH, b"\x01", offset=record.WANTED_AT)
                for name, entry in theirs.items()
            ]
            replies = await self._try(budget, flags)
            if False not in replies and True in replies:
                lapses_in = min(e.leased_until for e in theirs.values()) - self._clock.log_time()
                pause = max(min(_POLL, lapses_in, longest), _SHORTEST_POLL)
                await budget.runtime.wait(woken, pause)
        finally:
            with self._lock:
                for name in theirs:
                    if others := [s for s in self._watchers.pop(name, ()) if s is not woken]:
                        self._watchers[name] = others

    async def renew(self, budget: Budget) -> bool:
        """For the heartbeat: extend the leases of running loads, and send the leftovers.

        Returns whether more is waiting.
        """
        now = self._clock.log_time()
        with self._lock:
            leftovers = self._leftovers
            self._leftovers = [(swap, left - 1) for swap, left in leftovers if left > 1]
        swaps = [swap for swap, _ in leftovers]
        held = sorted(self.held.copy(), key=lambda lease: lease.stamp)
        for lease in held:
            if now - lease.renewed >= lease.seconds / 3 and not lease.unrenewed:
                # After `cap` others may take over, but the key is kept so that the fill can still
                # land.
                lease.renewed, lease.until = now, min(now + lease.seconds, lease.cap)
                lease.unrenewed = list(lease.names)
            names = lease.unrenewed[:_RENEWALS_A_BEAT]
            lease.unrenewed = lease.unrenewed[_RENEWALS_A_BEAT:]
            patch = (record.DEADLINE.pack(lease.until), record.LEASE_MILLISECONDS)
            swaps += [Swap(n, lease.stamp, Action.PATCH, *patch, record.DEADLINE_AT) for n in names]
        if swaps:
            await self._remote.store.swap(budget, swaps)
        return any(lease.unrenewed for lease in held)

    async def probe(self, budget: Budget) -> None:
        """Raise unless the commands of a read work."""
        store = self._remote.store
        name = b"%b::{%b}probe" % (store.prefix, store.prefix)
        stamp = record.new_stamp(self._remote.chance)
        replies = [
            *await store.claim(budget, [name], stamp),
            *await store.swap(budget, [Swap(name, stamp, Action.DELETE)]),
        ]
        for reply in replies:
            if isinstance(reply, NoReply) and not isinstance(reply, Full):
                raise reply

    def changed(self, change: Change, position: int | None) -> None:
        if self._watchers and change.kind is Kind.KEY:
            prefix = self._remote.entry_prefix(change.namespace)
            for text in change.names:
                self.wake(prefix + text.encode())

    def wake(self, name: bytes) -> None:
        for signal in tuple(self._watchers.get(name, ())):
            signal.fire()

    def _wake_all(self) -> None:
        for name in tuple(self._watchers):
            self.wake(name)

    async def _try(self, budget: Budget, swaps: Sequence[Swap]) -> list[bool | NoReply]:
        try:
            if self._health.down:
                raise NoReply
            return await self._remote.store.swap(budget, swaps)
        except NoReply as error:
            self._health.fail(error)
            return [error] * len(swaps)

    def _leave(self, swaps: Sequence[Swap], attempts: int = 1) -> None:
        """Leave the swaps to the heartbeat."""
        if swaps := swaps[: max(_MAX_LEFTOVERS - len(self._leftovers), 0)]:
            down = self._health.down
            with self._lock:
                # Values are not kept through an outage: their leases are released instead.
                self._leftovers += [
                    (Swap(s.name, s.stamp, Action.DELETE, wake=True) if down else s, attempts)
                    for s in swaps
                ]
            self._pulse.nudge()
