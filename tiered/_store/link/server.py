"""Round trips to one server: when to send again, and what counts as an outage.

It is an outage if a connection is refused, or breaks again on a fresh one; if a call runs out of
time after silence for half of `redis_timeout`; or if Redis answers READONLY, LOADING, MASTERDOWN,
BUSY, MISCONF or NOREPLICAS. These are none:

    Old connections died silently  after an eighth of the timeout a new one is tried
    All connections are in use     that call does without Redis, as when a reply trickles
    The process or loop stalls     each stall costs the call a quarter of the timeout at most
    A request is over the limit    its value is uncacheable, and none so large is sent for a minute
    A large value is moving        at 4 MiB/s or faster, the time is not counted
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from tiered._base.budget import Budget, Held, NoReply, TooLarge, Unavailable
from tiered._base.runtime import BLOCKING, drive
from tiered._store.link import resp
from tiered._store.link.background import BackgroundQuery
from tiered._store.link.credentials import POLL_SECONDS, Credentials
from tiered._store.link.deployment import Address, Deployment
from tiered._store.link.dial import HUNG_UP, Dialer
from tiered._store.link.parts import Parts
from tiered._store.link.pool import Closed, Pool
from tiered._store.link.protocol import Counters
from tiered._store.link.refusals import LARGE, outage_in, quote
from tiered._store.link.subscription import WireSubscription
from tiered._store.link.waiting import out_of_time
from tiered._store.link.wire import BROKEN, SilentlyDropped, TryAnother, Unusable, Wire, is_broken

# A connection whose request is written and whose replies are not yet read.
Begun = tuple[Pool, Wire]


class Shared:
    """What servers with the same login have in common."""

    def __init__(self, deployment: Deployment, parts: Parts) -> None:
        self.deployment = deployment
        self.parts = parts
        self.counters = Counters()
        self.counters.connecting = True
        self.credentials = Credentials(deployment.options)
        self.heartbeat_thread = 0
        self.renewer = BackgroundQuery(parts, self.renew)
        self.renewed = monotonic()
        self.servers: Sequence[Server] = ()
        parts.add(self)

    def before_heartbeat(self, budget: Budget, servers: Sequence["Server"]) -> None:
        self.heartbeat_thread = threading.get_ident()
        if self.credentials.provider and monotonic() - self.renewed > POLL_SECONDS:
            self.renewed, self.servers = monotonic(), servers
            self.renewer.nudge(budget.timeout)

    def renew(self, budget: Budget) -> None:
        self.credentials.poll()
        for server in self.servers:
            server.renew_idle(budget.timeout)

    def after_fork(self) -> None:
        self.counters.connecting = True
        self.heartbeat_thread = 0  # A new thread may get the id of the parent's.

    def close(self) -> None:
        self.servers = ()


class Server:
    def __init__(self, shared: Shared, address: Address) -> None:
        self.shared = shared
        self.address = address
        self.credentials = shared.credentials
        self.dialer = Dialer(shared.deployment, address, self.credentials)
        self.name = self.dialer.name
        size = shared.deployment.options["max_connections"]
        self.pool = Pool(self.name, self.dial, size)
        # For the heartbeat, when callers hold all the others.
        self.reserve = Pool(self.name, self.dial, 1)
        self.listeners = Pool(self.name, self.dial_listener, 1024)
        self.subscriptions: weakref.WeakSet[WireSubscription] = weakref.WeakSet()
        shared.parts.add(self)

    def dial(self, timeout: float) -> Wire:
        """Counts in `opened`, unless it leads to the primary that the last heartbeat checked."""
        counters = self.shared.counters
        known = counters.server
        wire, replies = self.dialer.dial(timeout, [("INFO", "replication")] if known else ())
        lines = replies[0].split() if replies and isinstance(replies[0], bytes) else ()
        if not (b"role:master" in lines and b"master_replid:" + known in lines):
            counters.opened += 1
        counters.note_connection()
        return wire

    def dial_listener(self, timeout: float) -> Wire:
        wire = self.dialer.dial(timeout)[0]
        wire.listens = True
        return wire

    async def send(
        self,
        budget: Budget,
        payload: bytes,
        count: int,
        begun: Begun | None = None,
        keep: Callable[[Wire], None] | None = None,
    ) -> list[Any]:
        """Send `count` packed commands. `keep` takes over a listener's connection."""
        broke, alive = math.inf, False
        try:
            while True:
                if begun:
                    pool, wire = begun
                elif budget.left <= 0:
                    raise out_of_time(self.name)
                else:
                    pool = self.listeners if keep else self.pool
                    if idle := pool.take():
                        wire = idle
                    else:
                        taken = not keep and (pool.wires or pool.waiters)
                        if taken and self.shared.heartbeat_thread == threading.get_ident():
                            pool = self.reserve
                        wire = await pool.acquire(budget)
                # An old connection may have been dropped long ago. Only the failure of a new one
                # is evidence against the server.
                evidence = wire.born > broke
                try_another = None if evidence else pool.try_another
                try:
                    if wire.renewal is not self.credentials.renewal and not begun:
                        await self.log_in(budget, wire, try_another)
                    request = b"" if begun else payload
                    replies = await wire.exchange(budget, request, count, try_another)
                    break
                except BaseException as error:
                    pool.discard(wire)
                    if not is_broken(error):
                        raise
                    self.shared.counters.resent += 1
                    if pool.closed:
                        raise Closed(f"{self.name} is no longer in use") from None
                    hung_up = isinstance(error, HUNG_UP) and not isinstance(error, SilentlyDropped)
                    if len(payload) > LARGE and hung_up and not wire.severed:
                        # Redis hangs up on a request over its limit, often before it is all sent.
                        if evidence:
                            raise TooLarge(f"{self.name} hung up on a large request") from None
                        pool.drop_idle()
                    elif not wire.severed:
                        if evidence:
                            raise Unavailable(f"lost {self.name}: {quote(error)}") from None
                        self.drop_quiet_wires(wire, error)
                    noticed = wire.asked if isinstance(error, SilentlyDropped) else monotonic()
                    alive = isinstance(error, SilentlyDropped) or wire.severed
                    broke, begun = min(broke, noticed), None
            if wire.refusals:
                wire.refusals.clear()
                if failure := outage_in(self.name, replies):
                    pool.discard(wire)
                    raise failure
            (keep or pool.release)(wire)
            return replies
        except NoReply as error:
            if alive and budget.left <= 0:
                raise Held(f"{self.name} holds the command") from None
            # Idle connections may be dead too, and each would cost a caller a timeout.
            if isinstance(error, Unavailable) and not keep:
                self.drop_idle()
            raise

    async def begin(self, budget: Budget, payload: bytes) -> Begun | None:
        """Write now, if a connection is idle, for `send` to read the replies later."""
        if budget.left <= 0:
            return None
        if not (wire := self.pool.take()):
            self.pool.prepare(budget)
            return None
        if wire.renewal is not self.credentials.renewal:  # That is for `send`.
            self.pool.release(wire)
            return None
        try:
            await wire.exchange(budget, payload, 0)
        except BaseException as error:
            self.pool.discard(wire)
            if is_broken(error) or isinstance(error, NoReply):
                self.shared.counters.resent += 1
                return None
            raise
        return self.pool, wire

    def subscribe(self, budget: Budget, channel: bytes) -> WireSubscription:
        kept: list[Wire] = []
        payload = resp.pack(("SUBSCRIBE", channel))
        [reply] = drive(self.send(budget, payload, 1, keep=kept.append))
        subscription = WireSubscription(self.listeners, kept[0], channel, self.credentials)
        if isinstance(reply, Exception):
            subscription.close()
            if str(reply).startswith("OOM"):  # Redis 8 does. Heartbeats serve until there is room.
                raise NoReply(f"{self.name} is out of memory")
            raise self.dialer.misconfigured(f"refused to subscribe: {quote(reply)}")
        with self.listeners.lock:
            self.subscriptions.add(subscription)
        return subscription

    async def log_in(self, budget: Budget, wire: Wire, try_another: TryAnother | None) -> None:
        renewal = wire.renewal = self.credentials.renewal
        await wire.exchange(budget, renewal, 1, try_another)
        if wire.refusals:
            wire.refusals.clear()
            self.credentials.refused()

    def renew_idle(self, timeout: float) -> None:
        """Those in use log in again before their next request."""
        for pool in (self.pool, self.reserve):
            for wire in pool.idle[:]:
                if wire.renewal is not self.credentials.renewal and pool.take_this(wire):
                    try:
                        drive(self.log_in(Budget(BLOCKING, timeout), wire, None))
                    except (NoReply, *BROKEN):
                        pool.discard(wire)
                    else:
                        pool.release(wire)

    def drop_idle(self) -> None:
        self.pool.drop_idle()
        self.reserve.drop_idle()

    def drop_quiet_wires(self, lost: Wire, error: BaseException) -> None:
        """If the network dropped one connection, it may have dropped all that were quiet."""
        if isinstance(error, Unusable):  # The server hung up, as it will have on any others.
            return
        for pool in (self.pool, self.reserve):
            pool.drop_unheard(lost.asked, in_use=isinstance(error, SilentlyDropped))
        # A subscription never writes, so it would not find out by itself.
        self.listeners.drop_unheard(lost.asked, in_use=True)

    def unsubscribe(self) -> None:
        with self.listeners.lock:
            for subscription in list(self.subscriptions):
                subscription.close()

    def after_fork(self) -> None:
        for pool in (self.pool, self.reserve, self.listeners):
            pool.after_fork()
        self.subscriptions = weakref.WeakSet()

    def close(self) -> None:
        for pool in (self.pool, self.reserve, self.listeners):
            pool.close()
        self.unsubscribe()
