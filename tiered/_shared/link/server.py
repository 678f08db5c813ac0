"""Round trips to one server: the retry, and the verdict."""

import weakref
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from tiered._base.call import Call, Unavailable
from tiered._base.runtime import drive
from tiered._shared.link import resp
from tiered._shared.link.dial import Dialer
from tiered._shared.link.pool import Closed, Pool
from tiered._shared.link.refusals import quote, verdict
from tiered._shared.link.subscription import WireSubscription
from tiered._shared.link.target import Address, Target
from tiered._shared.link.waiting import out_of_time
from tiered._shared.link.wire import BROKEN, Wire

# A connection whose request is written and whose replies are not yet read.
Begun = tuple[Pool, Wire]


class Shared:
    """What a link's servers have in common."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.opened = 0
        self.resent = 0
        self.heartbeat_thread = 0


class Server:
    def __init__(self, shared: Shared, address: Address) -> None:
        self.shared = shared
        self.address = address
        self.dialer = dialer = Dialer(shared.target, address)
        self.name = dialer.name
        size = shared.target.options["max_connections"]
        self.pool = Pool(self.name, self.dial, size)
        # For the heartbeat, when callers hold all the others.
        self.reserve = Pool(self.name, self.dial, 1)
        self.listeners = Pool(self.name, lambda timeout: dialer.dial(timeout)[0], 1024)
        self.subscriptions: weakref.WeakSet[WireSubscription] = weakref.WeakSet()

    def dial(self, timeout: float) -> Wire:
        wire = self.greet(timeout)
        self.shared.opened += 1
        return wire

    def greet(self, timeout: float) -> Wire:
        return self.dialer.dial(timeout)[0]

    async def send(
        self,
        call: Call,
        payload: bytes,
        count: int,
        begun: Begun | None = None,
        keep: Callable[[Wire], None] | None = None,
    ) -> list[Any]:
        """Send `count` packed commands. `keep` takes over a listener's connection."""
        broke = None
        try:
            while True:
                if begun:
                    pool, wire = begun
                elif call.left <= 0:
                    raise out_of_time(self.name)
                else:
                    pool = self.listeners if keep else self.pool
                    if idle := pool.take():
                        wire = idle
                    else:
                        taken = not keep and (pool.wires or pool.waiters)
                        if taken and self.shared.heartbeat_thread == get_ident():
                            pool = self.reserve
                        wire = await pool.acquire(call)
                try:
                    if not begun and (rest := wire.push(payload)):
                        await wire.write(call, rest)
                    replies = await wire.read(call, count)
                    break
                except BaseException as error:
                    pool.discard(wire)
                    if not isinstance(error, BROKEN):
                        raise
                    self.shared.resent += 1
                    if pool.closed:
                        raise Closed(f"{self.name} is no longer in use") from None
                    # An old connection may have been dropped long ago. A new one is evidence.
                    if broke and wire.born > broke:
                        raise Unavailable(f"lost {self.name}: {quote(error)}") from None
                    broke, begun = broke or monotonic(), None
                    self.drop_idle()
            if wire.refusals:
                wire.refusals.clear()
                if failure := verdict(self.name, replies):
                    pool.discard(wire)
                    raise failure
            (keep or pool.release)(wire)
            return replies
        except Unavailable:
            # Were they half open, each would cost some caller a timeout.
            if not keep:
                self.drop_idle()
            raise

    async def begin(self, call: Call, payload: bytes) -> Begun | None:
        """Write now, if a connection is idle, for `send` to read the replies later."""
        if call.left <= 0:
            return None
        if not (wire := self.pool.take()):
            self.pool.prepare(call)
            return None
        try:
            await wire.write(call, wire.push(payload))
        except BaseException as error:
            self.pool.discard(wire)
            if isinstance(error, Exception):
                self.shared.resent += 1
                return None
            raise
        return self.pool, wire

    def subscribe(self, call: Call, channel: bytes) -> WireSubscription:
        kept: list[Wire] = []
        payload = resp.pack(("SUBSCRIBE", channel))
        [reply] = drive(self.send(call, payload, 1, keep=kept.append))
        subscription = WireSubscription(self.listeners, kept[0])
        if isinstance(reply, Exception):
            subscription.close()
            raise self.dialer.misconfigured(f"refused to subscribe: {quote(reply)}")
        with self.listeners.lock:
            self.subscriptions.add(subscription)
        return subscription

    def drop_idle(self) -> None:
        self.pool.drop_idle()
        self.reserve.drop_idle()

    def unsubscribe(self) -> None:
        with self.listeners.lock:
            for subscription in list(self.subscriptions):
                subscription.close()

    def after_fork(self) -> None:
        for pool in (self.pool, self.reserve, self.listeners):
            pool.after_fork()
        for subscription in self.subscriptions:
            subscription.closed = True

    def close(self) -> None:
        for pool in (self.pool, self.reserve, self.listeners):
            pool.close()
        self.unsubscribe()
