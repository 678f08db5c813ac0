"""A Redis Cluster of three shards."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Self

from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from tiered._rig.replication import replicable_server
from tiered._rig.server import RedisServer
from tiered._rig.throwaway import Throwaway
from tiered._rig.waiting import wait_until

_SHARDS = 3
_PHANTOM = "f" * 40


def slot_of(key: str | bytes) -> int:
    return key_slot(key.encode() if isinstance(key, str) else key)


def _node_id(server: RedisServer) -> str:
    return str(server.call("CLUSTER", "MYID"))


class Shard:
    """A primary with its replicas, and the slots that they hold."""

    def __init__(self, servers: list[RedisServer], slots: Iterable[int]) -> None:
        self.servers = servers
        self.slots = set(slots)
        self._primary = servers[0]

    @property
    def primary(self) -> RedisServer:
        return self._primary

    def kill(self) -> None:
        """Kill every server of the shard, so that nothing can take over."""
        for server in self.servers:
            server.kill()


class SlotMove:
    """Slots on their way to another shard, one step at a time.

    At first the source serves the keys that it has and answers ASK for others. After
    `move_keys()` it answers ASK for all, and after `finish()` MOVED.
    """

    def __init__(self, cluster: "ClusterGroup", slots: set[int], source: Shard, target: Shard):
        self.source, self.target = source, target
        self._cluster, self._slots = cluster, slots
        self._mark(target, "IMPORTING", source)
        self._mark(source, "MIGRATING", target)

    def move_keys(self) -> None:
        target = self.target.primary
        login = ["AUTH", target.password] if target.password else []
        migrate = ["MIGRATE", target.host, target.port, "", 0, 30_000, *login, "KEYS"]
        with self.source.primary.client(protocol=2) as source:
            source.response_callbacks.clear()
            for slot in self._slots:
                while keys := source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1000):
                    source.execute_command(*migrate, *keys)

    def finish(self) -> None:
        self.move_keys()
        self._mark(self.target, "NODE", self.target)
        for shard in self._cluster.shards:
            if shard is not self.target and shard.primary.running:
                self._mark(shard, "NODE", self.target)
        self.source.slots -= self._slots
        self.target.slots |= self._slots

    def _mark(self, shard: Shard, state: str, other: Shard) -> None:
        other_id = _node_id(other.primary)
        with shard.primary.client() as client:
            commands = client.pipeline(transaction=False)
            for slot in self._slots:
                commands.execute_command("CLUSTER", "SETSLOT", slot, state, other_id)
            commands.execute()


class ClusterGroup(Throwaway):
    """Three shards. A dead one takes only its own slots down."""

    def __init__(
        self,
        config: Mapping[str, object] | None = None,
        *,
        password: str | None = None,
        node_timeout: float = 1.0,
    ) -> None:
        super().__init__()
        self._node_timeout_ms = round(node_timeout * 1000)
        self._password = password
        self._config = {
            "cluster-enabled": "yes",
            "cluster-require-full-coverage": "no",
            "cluster-node-timeout": self._node_timeout_ms,
            "cluster-allow-replica-migration": "no",
            "cluster-replica-validity-factor": 0,
            **(config or {}),
        }
        self.shards = [
            self._new_shard(range(index * SLOTS // _SHARDS, (index + 1) * SLOTS // _SHARDS))
            for index in range(_SHARDS)
        ]
        self.servers = [server for shard in self.shards for server in shard.servers]
        self._bus_ports: dict[RedisServer, int] = {}
        for server in self.servers:
            self._adopt(server)
        seeds = ",".join(shard.servers[0].address for shard in self.shards)
        self.url = f"redis+cluster://{self.servers[0].userinfo}{seeds}"

    def start(self) -> Self:
        for epoch, shard in enumerate(self.shards):
            self._found(shard, epoch)
        self._connect()
        self.settle()
        return self

    def shard_of(self, key: str | bytes) -> Shard:
        """The shard that holds a Redis key. A slot that is being moved is still its source's."""
        return self._owner(slot_of(key))

    def restart(self, shard: Shard) -> None:
        """Start the shard's dead servers, empty, and wait until they serve: two seconds or so."""
        for server in shard.servers:
            if not server.pid:
                server.start()
        self.settle()

    def begin_move(self, what: str | bytes | Iterable[int], to: Shard | None = None) -> SlotMove:
        """Begin to move a key's slot, or slots of one shard, by default to the next shard."""
        slots = {slot_of(what)} if isinstance(what, str | bytes) else set(what)
        source = self._owner(min(slots))
        target = to or self.shards[(self.shards.index(source) + 1) % len(self.shards)]
        if not slots <= source.slots or target is source:
            raise ValueError("The slots must all be on one shard, and go to another")
        return SlotMove(self, slots, source, target)

    def settle(self) -> None:
        """Wait until every running server serves, and knows the primary of every slot."""
        wait_until(
            lambda: all(self._is_settled(server) for server in self.servers if server.running),
            "the cluster to settle",
        )

    def _new_shard(self, slots: range) -> Shard:
        return Shard([replicable_server(self._config, self._password)], slots)

    def _connect(self) -> None:
        for one, other in combinations(self.servers, 2):
            self._meet(one, other)

    def _adopt(self, server: RedisServer) -> None:
        self._bus_ports[server] = server.reserve_port()
        self._resources.callback(server.close)
        server.configure({"cluster-port": self._bus_ports[server]})

    def _meet(self, one: RedisServer, other: RedisServer) -> None:
        one.call("CLUSTER", "MEET", other.host, other.port, self._bus_ports[other])

    def _owner(self, slot: int) -> Shard:
        return next(shard for shard in self.shards if slot in shard.slots)

    def _found(self, shard: Shard, epoch: int) -> None:
        """Start a shard's primary with its slots.

        A server that starts as a primary refuses commands for two seconds. So this one starts as
        the replica of a primary that does not exist, and takes over from it.
        """
        server = shard.servers[0]
        nowhere = server.reserve_port()
        slots = f"{min(shard.slots)}-{max(shard.slots)}"
        (server.directory / "nodes.conf").write_text(
            f"{_PHANTOM} {server.host}:{nowhere}@{nowhere} master - 0 0 0 connected {slots}\n"
            f"{server.port:040} {server.address}@{self._bus_ports[server]} "
            f"myself,slave {_PHANTOM} 0 0 0 connected\n"
            f"vars currentEpoch {epoch} lastVoteEpoch 0\n"
        )
        server.configure({"cluster-node-timeout": 3_600_000})  # The phantom must not seem dead.
        server.start()
        wait_until(lambda: _serves(server), f"{server} to serve")
        server.call("CLUSTER", "FAILOVER", "TAKEOVER")
        server.call("CLUSTER", "FORGET", _PHANTOM)
        server.call("CONFIG", "SET", "cluster-node-timeout", self._node_timeout_ms)
        server.configure({"cluster-node-timeout": self._node_timeout_ms})

    def _is_settled(self, server: RedisServer) -> bool:
        known = {
            (slot, primary[1])
            for first, last, primary, *_ in server.call("CLUSTER", "SLOTS")
            for slot in range(first, last + 1)
        }
        ports = {shard: shard.primary.port for shard in self.shards}
        actual = {(slot, port) for shard, port in ports.items() for slot in shard.slots}
        return known == actual and _serves(server)


def _serves(server: RedisServer) -> bool:
    return server.info("CLUSTER", "INFO")["cluster_state"] == "ok"
