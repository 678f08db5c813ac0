"""Which primary of a Cluster holds each slot, kept current in the background."""

import random
from time import monotonic
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from tiered._base.budget import Budget, Unavailable
from tiered._base.runtime import drive
from tiered._store.link.background import BackgroundQuery
from tiered._store.link.deployment import Address
from tiered._store.link.refusals import quote
from tiered._store.link.resp import pack
from tiered._store.link.server import Server, Shared
from tiered._store.link.shard import Shard

REFRESH_SECONDS = 1.0
_HINT = "a primary that is announced as '?' needs a cluster-announce-hostname"


def unserved(slot: int) -> Unavailable:
    return Unavailable(f"no known shard serves slot {slot} ({_HINT})")


class MapSource(Server):
    """A seed or a replica, asked for the map only when no known primary answers."""

    def __init__(self, slots: "SlotMap", address: Address) -> None:
        super().__init__(Shared(slots.shared.deployment, slots.parts), address)
        self.slots = slots
        self.query = BackgroundQuery(slots.parts, self.ask)

    def ask(self, budget: Budget) -> None:
        self.slots.read_from(self, budget)
        self.drop_idle()


class SlotMap:
    def __init__(self, shared: Shared) -> None:
        self.shared, self.parts = shared, shared.parts
        self.owners: list[Shard | None] = []
        self.shards: dict[Address, Shard] = {}
        self.sources = {
            address: MapSource(self, address) for address in shared.deployment.addresses
        }
        self.refresher = BackgroundQuery(self.parts, self.refresh)
        self.last_reply: Any = None
        self.due = 0.0

    def live(self) -> list[Shard]:
        return [shard for shard in self.shards.values() if not shard.down]

    def watch(self, timeout: float) -> None:
        """Have the map read again, if it is time or there is reason to doubt it."""
        if not self.live():
            for each in self.sources.values():
                each.query.nudge(timeout)
        elif monotonic() > self.due or any(s.down or s.demoted for s in self.shards.values()):
            self.refresher.nudge(timeout)

    def doubt(self) -> None:
        """Have the map read again at the next heartbeat."""
        self.due, self.last_reply = 0.0, None

    def refresh(self, budget: Budget) -> None:
        if live := self.live():
            self.read_from(random.choice(live), budget)

    def read_from(self, server: Server, budget: Budget) -> None:
        [reply] = drive(server.send(budget, pack(("CLUSTER", "SLOTS")), 1))
        if isinstance(reply, Exception):
            raise server.dialer.misconfigured(f"refused CLUSTER SLOTS: {quote(reply)}")
        if not reply:
            raise Unavailable(f"{server.name} knows no slots")
        with self.parts.lock:
            if reply != self.last_reply:
                self.adopt(server, reply)
            self.due, self.last_reply = monotonic() + REFRESH_SECONDS, reply

    def adopt(self, source: Server, ranges: list[Any]) -> None:
        owners: list[Shard | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        primaries, others = set(), set(self.shared.deployment.addresses)
        for first, last, *nodes in ranges:
            primary, *replicas = (
                self.locate(source, (host or b"").decode(), port) for host, port, *_ in nodes
            )
            if primary:
                owners[first : last + 1] = [self.shard_at(primary)] * (last + 1 - first)
                primaries.add(primary)
            others.update(filter(None, replicas))
        if not primaries:
            raise source.dialer.misconfigured(f"names no primary: {_HINT}")
        self.owners = owners
        # The dicts are replaced and never changed, so that readers need no lock.
        shards, sources = self.shards, self.sources
        self.shards = {address: shards[address] for address in primaries}
        self.sources = {
            address: sources.get(address) or MapSource(self, address) for address in others
        }
        for address in shards.keys() - primaries:
            shards[address].close()
            shards[address].probe.close()
        for address in sources.keys() - others:
            sources[address].close()

    def locate(self, source: Server, host: str, port: int) -> Address | None:
        # No host means the one at which the source was reached. A "?" may be any other.
        remap = self.shared.deployment.remap
        return None if host == "?" else remap(host or source.address[0], port)

    def shard_at(self, address: Address) -> Shard:
        with self.parts.lock:
            if address not in self.shards:
                self.shards = {**self.shards, address: Shard(self.shared, address)}
            return self.shards[address]

    def redirected(self, source: Server, text: str) -> Shard | None:
        """The shard that a MOVED or ASK reply names, if its endpoint is known."""
        kind, slot, place = text.split()
        host, _, port = place.rpartition(":")
        with self.parts.lock:
            address = self.locate(source, host, int(port))
            shard = self.shard_at(address) if address else None
            if kind == "MOVED":
                self.owners[int(slot)] = shard
                self.doubt()
        return shard
