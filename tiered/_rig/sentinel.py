"""A primary, its replicas and three Sentinels."""

from collections.abc import Mapping
from typing import Self

from tiered._rig.replication import replicable_server, wait_for_copy
from tiered._rig.server import RedisServer, quoted
from tiered._rig.throwaway import Throwaway
from tiered._rig.waiting import wait_until


class SentinelGroup(Throwaway):
    """Real Sentinels, which replace a primary that is silent for `down_after` seconds.

    `config` and `password` are for the data servers. `url` does not carry `sentinel_password`.
    """

    service = "service"

    def __init__(
        self,
        config: Mapping[str, object] | None = None,
        *,
        replicas: int = 1,
        password: str | None = None,
        sentinel_password: str | None = None,
        down_after: float = 0.5,
    ) -> None:
        super().__init__()
        self.servers = [replicable_server(config, password) for _ in range(1 + replicas)]
        self.sentinels = [RedisServer(sentinel=True, password=sentinel_password) for _ in range(3)]
        for member in self.servers + self.sentinels:
            self._resources.callback(member.close)
        for rank, sentinel in enumerate(self.sentinels):
            # One Sentinel is enough to call a vote, and each waits longer than the last. The
            # vote is then never split, which would put the failover off by seconds.
            self._introduce(sentinel, down_after + rank * 0.5)
        addresses = ",".join(sentinel.address for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{self.servers[0].userinfo}{addresses}/{self.service}/0"

    @property
    def primary(self) -> RedisServer:
        """The server that the running Sentinels name, once they agree."""
        return wait_until(self._agreed_primary, "the Sentinels to agree")

    def start(self) -> Self:
        primary, *replicas = self.servers
        primary.start()
        for replica in replicas:
            self._follow(primary, replica.start())
        for sentinel in self.sentinels:
            sentinel.start()
        # The ping period also spaces attempts to connect to a peer that was not yet up. The tilt
        # period is how long a Sentinel sits out after two seconds without CPU: by default 30 s.
        self._tune("ping-period", 10, "tilt-period", 100)
        wait_until(lambda: all(map(self._sees_all, self.sentinels)), "the Sentinels to connect")
        self._tune("ping-period", 1000)
        return self

    def kill_primary(self) -> RedisServer:
        """Kill the primary and return it at once. The Sentinels have yet to notice."""
        old = self.primary
        old.kill()
        return old

    def wait_for_failover(self, old: RedisServer) -> RedisServer:
        """Wait until the Sentinels name another primary than `old`, and return it."""
        wait_until(lambda: self.primary is not old, f"the Sentinels to replace {old}")
        return self.primary

    def _tune(self, *settings: object) -> None:
        for sentinel in self.sentinels:
            sentinel.call("SENTINEL", "DEBUG", *settings)

    def _follow(self, primary: RedisServer, replica: RedisServer) -> None:
        replica.call("REPLICAOF", primary.host, primary.port)
        wait_for_copy(primary, replica)

    def _introduce(self, sentinel: RedisServer, down_after: float) -> None:
        """Write down the whole group, which a Sentinel would take seconds to discover."""
        (primary, *replicas), name = self.servers, self.service
        peers = [peer for peer in self.sentinels if peer is not sentinel]
        lines = [
            f"myid {sentinel.port:040}",
            f"monitor {name} {primary.host} {primary.port} 1",
            f"down-after-milliseconds {name} {round(down_after * 1000)}",
            f"failover-timeout {name} 5000",
            *(f"known-replica {name} {each.host} {each.port}" for each in replicas),
            *(f"known-sentinel {name} {each.host} {each.port} {each.port:040}" for each in peers),
        ]
        if primary.password:
            lines.append(f"auth-pass {name} {quoted(primary.password)}")
        sentinel.configure({"sentinel": lines})

    def _sees_all(self, sentinel: RedisServer) -> bool:
        rows = [
            sentinel.call("SENTINEL", "MASTER", self.service),
            *sentinel.call("SENTINEL", "REPLICAS", self.service),
            *sentinel.call("SENTINEL", "SENTINELS", self.service),
        ]
        members = (dict(zip(row[::2], row[1::2], strict=True)) for row in rows)
        return all(each["runid"] and "disconnected" not in each["flags"] for each in members)

    def _agreed_primary(self) -> RedisServer | None:
        ports = {
            int(sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)[1])
            for sentinel in self.sentinels
            if sentinel.running
        }
        return next((server for server in self.servers if {server.port} == ports), None)
