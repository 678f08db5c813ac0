"""One load per key across the fleet.

A lease sits in the entry's own key, and is both the mutex and the fence: a fill lands only if its
stamp is still there, and an invalidation removes the stamp. The deadline in the lease says when
others may take over; the keeper extends it while the load runs, up to `max_load_time`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from tiered._base.call import Busy, Call
from tiered._base.runtime import Signal
from tiered._shared import record
from tiered._shared.protocol import Action, Full, Swap

if TYPE_CHECKING:
    from tiered._engine.node import Node

LEASE_SECONDS = 3.0
_RENEW_AFTER = 1.0
# Past this, leftover leases are left to lapse.
_MAX_LEFTOVERS = 10_000


class Lease(msgspec.Struct, eq=False, gc=False):
    """One flow's claim on some entries. Times are on the log server's clock."""

    stamp: bytes
    renewed: float
    until: float
    cap: float
    # The entries that may hold it, and whether it sits beside an old value there.
    names: dict[bytes, bool]

    def releases(self) -> list[Swap]:
        ended = record.DEADLINE.pack(0)
        return [
            Swap(name, self.stamp, Action.PATCH, ended, 0, record.DEADLINE_AT, wake=True)
            if beside
            else Swap(name, self.stamp, Action.DELETE, wake=True)
            for name, beside in self.names.items()
        ]


class Leases:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.held: set[Lease] = set()
        self._watchers: dict[bytes, list[Signal]] = {}
        # Swaps that their caller had no time for, each with the attempts left.
        self._leftovers: list[tuple[Swap, int]] = []

    def new_stamp(self) -> bytes:
        return record.stamp_of(self._node.host.random.getrandbits(record.TOKEN_BITS))

    def new(self, longest: float) -> Lease:
        node = self._node
        now = node.clock() + node.follower.clock_offset
        until = now + (LEASE_SECONDS if longest > LEASE_SECONDS else longest)
        return Lease(self.new_stamp(), now, until, now + longest, {})

    async def swap(self, call: Call, swaps: Sequence[Swap]) -> list[bool | Busy]:
        """Never raises for Redis. What could not be sent is left to the keeper."""
        node = self._node
        try:
            if node.breaker.down:
                raise Busy
            results = await node.store.swap(call, swaps)
        except Busy as error:
            node.fail(error)
            results = [error] * len(swaps)
        self.leave([s for s, r in zip(swaps, results, strict=True) if isinstance(r, Busy)])
        return results

    async def secure(self, call: Call, lease: Lease, resent: int) -> bool:
        """Whether a fill may use the lease, which was placed after `store.resent` was read.

        A command that was sent again may have a first copy still under way, which would put the
        stamp back after an invalidation. So that stamp makes way for another.
        """
        node = self._node
        while lease.names and node.store.resent != resent:
            resent, stamp = node.store.resent, self.new_stamp()
            swaps = [Swap(name, lease.stamp, Action.PATCH, stamp) for name in lease.names]
            releases, lease.stamp = lease.releases(), stamp
            secured = False
            try:
                replies = await node.store.swap(call, swaps)
                secured = not any(isinstance(reply, Busy) for reply in replies)
            except Busy as error:
                node.fail(error)
            finally:
                if not secured:
                    self.leave(releases)
            if not secured:
                return False
        return True

    def leave(self, swaps: Sequence[Swap], attempts: int = 1) -> None:
        """Leave the swaps to the keeper."""
        if swaps and len(self._leftovers) < _MAX_LEFTOVERS:
            down = self._node.breaker.down
            with self._node.lock:
                # Values are not kept through an outage: their leases are released instead.
                self._leftovers += [
                    (Swap(s.name, s.stamp, Action.DELETE, wake=True) if down else s, attempts)
                    for s in swaps
                ]
            self._node.keeper.nudge()

    def abandon(self, lease: Lease) -> None:
        """For a caller that cannot wait, because it was cancelled."""
        # Twice, since the cancelled claim may still be on its way and arrive after the first.
        self.leave(lease.releases(), attempts=2)

    async def renew(self, call: Call) -> None:
        """For the keeper: extend the leases of running loads, and send the leftovers."""
        node = self._node
        now = node.log_time()
        with node.lock:
            leftovers = self._leftovers
            self._leftovers = [(swap, left - 1) for swap, left in leftovers if left > 1]
        swaps = [swap for swap, _ in leftovers]
        for lease in sorted(self.held.copy(), key=lambda lease: lease.stamp):
            if now - lease.renewed >= _RENEW_AFTER:
                # Past the cap only the key is kept alive: the fill lands unless someone took over.
                lease.renewed, lease.until = now, min(now + LEASE_SECONDS, lease.cap)
                patch = (record.DEADLINE.pack(lease.until), record.LEASE_MILLISECONDS)
                swaps += [
                    Swap(name, lease.stamp, Action.PATCH, *patch, record.DEADLINE_AT)
                    for name in list(lease.names)
                ]
        if swaps:
            await node.store.swap(call, swaps)

    async def probe(self, call: Call) -> None:
        """Raise unless the commands of a read work."""
        store = self._node.store
        name = b"%b::{%b}probe" % (store.prefix, store.prefix)
        stamp = self.new_stamp()
        replies = [
            *await store.claim(call, [name], stamp),
            *await store.swap(call, [Swap(name, stamp, Action.DELETE)]),
        ]
        for reply in replies:
            if isinstance(reply, Busy) and not isinstance(reply, Full):
                raise reply

    @contextlib.contextmanager
    def watch(self, names: Sequence[bytes]) -> Iterator[Signal]:
        """A signal for the end of any of these entries' leases."""
        signal = Signal()
        with self._node.lock:
            for name in names:
                self._watchers.setdefault(name, []).append(signal)
        try:
            yield signal
        finally:
            with self._node.lock:
                for name in names:
                    self._watchers[name].remove(signal)
                    if not self._watchers[name]:
                        del self._watchers[name]

    @property
    def watched(self) -> bool:
        return bool(self._watchers)

    def wake(self, name: bytes) -> None:
        for signal in tuple(self._watchers.get(name, ())):
            signal.fire()

    def wake_all(self) -> None:
        for name in tuple(self._watchers):
            self.wake(name)
