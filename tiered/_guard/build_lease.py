"""The lease that lets one node at a time build or upload a namespace's filter.

It only saves work. If two nodes build at once, both filters are still complete.
"""

from tiered._base.budget import Budget
from tiered._core.node import Node
from tiered._guard.snapshots import blob_name

SECONDS = 4.0
_RENEW_EVERY = 1.0
# A `keys()` that yields nothing for this long is taken to hang, and other nodes may try.
STALL = 300.0


class BuildLease:
    def __init__(self, node: Node, namespace: str) -> None:
        self._remote, self._clock, self._health = node.remote, node.clock, node.health
        self._name = blob_name(namespace, "lease")
        self._token = b""
        self._taken = self._renewed = 0.0

    async def take(self, budget: Budget, *, by_force: bool = False) -> bool:
        """Whether this node may go ahead. If Redis is too full for a lease, every node may."""
        store, token = self._remote.store, self._remote.new_event_id()
        expect = None if by_force else b""
        if await store.put_blob(budget, self._name, token, SECONDS, expect=expect):
            self._token = token
            self._taken = self._renewed = self._clock.now()
            return True
        return by_force or await store.get_blob(budget, self._name) is None

    async def renew(self, budget: Budget, progressed: float) -> None:
        """`progressed` is when `keys()` last yielded a key."""
        now, token = self._clock.now(), self._token
        alive = now < max(self._taken, progressed) + STALL
        if token and alive and now >= self._renewed + _RENEW_EVERY:
            self._renewed = now
            await self._remote.store.put_blob(budget, self._name, token, SECONDS, expect=token)

    async def release(self, budget: Budget) -> None:
        token, self._token = self._token, b""
        if token and not self._health.down:
            await self._remote.store.put_blob(budget, self._name, b"", SECONDS, expect=token)
