"""The lease that lets one node at a time build or upload a namespace's filter.

It only saves work. Two nodes that both go ahead end up with a right answer all the same.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiered._base.call import Call
from tiered._engine.guard.snapshots import blob_name

if TYPE_CHECKING:
    from tiered._engine.space import Space

SECONDS = 4.0
_RENEW_EVERY = 1.0
# A `keys()` that yields nothing for this long is taken to hang, and other nodes may try.
STALL = 300.0


class Turn:
    def __init__(self, space: Space) -> None:
        self._node = space.node
        self._name = blob_name(space.name, "lease")
        self._token = b""
        self._taken = self._renewed = 0.0

    async def take(self, call: Call, *, by_force: bool = False) -> bool:
        """Whether to go ahead. With no room in Redis for a lease, each node does."""
        store, token = self._node.store, self._node.new_mark()
        expect = None if by_force else b""
        if await store.put_blob(call, self._name, token, SECONDS, expect=expect):
            self._token = token
            self._taken = self._renewed = self._node.clock()
            return True
        return by_force or await store.get_blob(call, self._name) is None

    async def renew(self, call: Call, progressed: float) -> None:
        now, token = self._node.clock(), self._token
        alive = now < max(self._taken, progressed) + STALL
        if token and alive and now >= self._renewed + _RENEW_EVERY:
            self._renewed = now
            await self._node.store.put_blob(call, self._name, token, SECONDS, expect=token)

    async def release(self, call: Call) -> None:
        token, self._token = self._token, b""
        if token and not self._node.breaker.down:
            await self._node.store.put_blob(call, self._name, b"", SECONDS, expect=token)
