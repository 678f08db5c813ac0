"""A node's store, its timeout, and the ids that it gives to its events."""

import itertools
from random import Random

from tiered._base.budget import Budget
from tiered._base.runtime import Runtime
from tiered._store import names
from tiered._store.protocol import Store


class Remote:
    def __init__(self, store: Store, timeout: float, chance: Random) -> None:
        self.store = store
        self.timeout = timeout
        self.chance = chance
        self.rename()

    def rename(self) -> None:
        self.node_id = self.chance.randbytes(8)
        self._events = itertools.count()

    def new_event_id(self) -> bytes:
        """Sixteen bytes that name this node, and that no node has used lately."""
        return self.node_id + (next(self._events) & 0xFFFFFFFF).to_bytes(8)

    def budget(self, runtime: Runtime) -> Budget:
        return Budget(runtime, self.timeout)

    def entry_prefix(self, namespace: str) -> bytes:
        return names.entry_prefix(self.store.prefix, namespace)
