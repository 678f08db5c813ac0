"""`MemoryStore` with the ways in which a real Redis forgets, and what the scripts then do."""

from copy import copy

from tiered._shared.memory import MemoryStore
from tiered._shared.protocol import Action, Full

PREFIX = "sim"
_BOOKKEEPING = ("head", "log", "log_bytes", "floors", "tags", "horizon", "lineage", "damaged")


class Server(MemoryStore):
    # Grows with each restart, which ends every connection.
    boot = 0
    replication_id = 0
    demoted = False
    down_until = frozen_until = full_until = shard_down_until = 0.0

    def __init__(self, scheduler, broadcast):
        self._scheduler = scheduler
        self._broadcast = broadcast
        super().__init__(PREFIX, lambda: scheduler.now + 9000, scheduler.chance.randbytes)

    def new_epoch(self):
        self.lineage = self.replication_id
        self.damaged = False
        super().new_epoch()

    def publish(self, message):
        self._broadcast(self, message)

    def snapshot(self):
        books = {name: copy(getattr(self, name)) for name in _BOOKKEEPING}
        return self._scheduler.stamp(), books, dict(self.items)

    def restore(self, snapshot):
        _, books, items = snapshot
        for name, value in books.items():
            setattr(self, name, copy(value))
        self.items.clear()
        self.items.update(items)

    def repair(self):
        if self.damaged:
            self.new_epoch()

    async def follow(self, call, cursor, retire=b""):
        self.damaged |= self.lineage != self.replication_id
        self.repair()
        return await super().follow(call, cursor, retire)

    async def tag_floors(self, call, epoch, tags):
        return None if self.damaged else await super().tag_floors(call, epoch, tags)

    async def claim(self, call, names, lease):
        if self._is_full():
            return [Full() if raw is None else raw for raw in await self.read(call, names)]
        return await super().claim(call, names, lease)

    async def swap(self, call, swaps):
        if self._is_full():
            swaps = [
                swap._replace(action=Action.DELETE, data=b"")
                if swap.action is Action.PUT
                else swap._replace(data=b"")
                for swap in swaps
            ]
        return await super().swap(call, swaps)

    async def put_blob(self, call, name, data, seconds, *, expect=None):
        if data and self._is_full():
            return False
        return await super().put_blob(call, name, data, seconds, expect=expect)

    async def replace(self, entries):
        for name, lease in entries.items():
            self._put(name, lease, 60_000)
        return [True] * len(entries)

    def _is_full(self):
        return self._scheduler.now < self.full_until
