"""The drills' servers, with what only tests need: TLS, unix sockets, replicas and failovers."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlencode

from tiered import _rig as rig
from tiered._base.errors import TieredError
from tiered._rig import cluster
from tiered._rig.cluster import SLOTS, _node_id, slot_of
from tiered._rig.replication import replicable_server, wait_for_copy
from tiered._rig.server import quoted
from tiered._rig.waiting import wait_until


@dataclass(frozen=True)
class Tls:
    """PEM files. The server's certificate must name its host and be signed by `ca`.

    With `client_cert` (a certificate and its key in one file), the server demands one.
    """

    cert: Path
    key: Path
    ca: Path
    client_cert: Path | None = None


class RedisServer(rig.RedisServer):
    """With `unix`, `url` names a unix socket."""

    def __init__(self, config=None, *, unix=False, tls=None, **options):
        super().__init__(config, **options)
        self._tls = tls
        self.socket_path = self.directory / "redis.sock" if unix else None
        if unix:
            self.configure({"unixsocket": quoted(self.socket_path)})
        if tls:
            self.configure(
                {
                    "port": 0,
                    "tls-port": self.port,
                    "tls-cert-file": quoted(tls.cert),
                    "tls-key-file": quoted(tls.key),
                    "tls-ca-cert-file": quoted(tls.ca),
                    "tls-auth-clients": "yes" if tls.client_cert else "no",
                }
            )

    @property
    def url(self):
        if self.socket_path:
            return f"unix://{self.userinfo}{quote(str(self.socket_path))}"
        return super().url

    def url_at(self, address):
        if not self._tls:
            return super().url_at(address)
        files = {"ssl_ca_certs": self._tls.ca, "ssl_certfile": self._tls.client_cert}
        query = urlencode({name: path for name, path in files.items() if path})
        return f"rediss://{self.userinfo}{address}/0?{query}"


class SentinelGroup(rig.SentinelGroup):
    @property
    def replicas(self) -> list[RedisServer]:
        """The other data servers, a former primary among them."""
        primary = self.primary
        return [server for server in self.servers if server is not primary]

    def sync(self) -> None:
        """Wait until the running replicas have all that the primary acknowledged."""
        primary = self.primary
        for replica in self.replicas:
            if replica.running:
                wait_for_copy(primary, replica)

    def fail_over(self) -> RedisServer:
        """Promote a replica, and return the old primary, which lives on.

        It goes on acknowledging writes until `rejoin`, or until the Sentinels demote it some ten
        seconds later.
        """
        old = self.primary
        sentinel = next(each for each in self.sentinels if each.running)
        wait_until(lambda: sentinel.call("SENTINEL", "FAILOVER", self.service), "a fit replica")
        self.wait_for_failover(old)
        return old

    def rejoin(self, server: RedisServer) -> None:
        """Make a former primary, dead or alive, a replica now. It loses its own writes."""
        if not server.pid:
            server.start()
        self._follow(self.primary, server)


class Shard(cluster.Shard):
    @property
    def primary(self) -> RedisServer:
        """The server that last acted as the primary. It may be dead."""
        claimants = [s for s in self.servers if s.running and s.call("ROLE")[0] == "master"]
        if claimants and self._primary not in claimants:
            self._primary = claimants[0]
        return self._primary

    @property
    def replicas(self) -> list[RedisServer]:
        primary = self.primary
        return [server for server in self.servers if server is not primary]

    def key(self, prefix: str = "key") -> str:
        """A Redis key that lives on this shard."""
        keys = (f"{prefix}{number}" for number in range(SLOTS * 10))
        return next(key for key in keys if slot_of(key) in self.slots)


class ClusterGroup(rig.ClusterGroup):
    """A shard's replica takes over by itself once its primary is silent for `node_timeout`."""

    def __init__(self, config=None, *, replicas=0, **options):
        self._replicas = replicas
        super().__init__(config, **options)

    def start(self):
        super().start()
        wait_until(lambda: all(map(self._lists_all, self.servers)), "the replicas to be listed")
        return self

    def add_shard(self) -> Shard:
        """One with no slots and no replica. It takes two seconds to serve."""
        new = replicable_server(self._config, self._password)
        self._adopt(new)
        new.start()
        for server in self.servers:
            self._meet(new, server)
        self.servers.append(new)
        self.shards.append(Shard([new], ()))
        self.settle()
        new_id = _node_id(new)
        wait_until(
            lambda: all(new_id in str(each.call("CLUSTER", "NODES")) for each in self.servers),
            f"the cluster to know {new}",
        )
        return self.shards[-1]

    def sync(self) -> None:
        """Wait until the running replicas have all that their primaries acknowledged."""
        for shard in self.shards:
            for replica in shard.replicas:
                if replica.running and shard.primary.running:
                    wait_for_copy(shard.primary, replica)

    def fail_over(self, shard: Shard) -> RedisServer:
        """Promote a replica now, and return the old primary. If that lives, no write is lost."""
        old = shard.primary
        heir = next((replica for replica in shard.replicas if replica.running), None)
        if not heir:
            raise TieredError("A shard needs a running replica to fail over: pass replicas=1")
        heir.call("CLUSTER", "FAILOVER", *([] if old.running else ["TAKEOVER"]))
        self.wait_for_failover(old)
        return old

    def wait_for_failover(self, old: RedisServer) -> RedisServer:
        """Wait until the whole cluster knows the successor of `old`, and return it."""
        shard = next(shard for shard in self.shards if old in shard.servers)
        wait_until(lambda: shard.primary is not old, f"a replica to replace {old}")
        self.settle()
        return shard.primary

    def _attach_replicas(self, shard: Shard) -> None:
        primary, *replicas = shard.servers
        for replica in replicas:
            _replicate(primary, replica)
        # A replica is not listed in CLUSTER SLOTS, nor promoted, before its first command.
        primary.call("FLUSHALL")

    def _lists_all(self, server: RedisServer) -> bool:
        return sum(len(row[2:]) for row in server.call("CLUSTER", "SLOTS")) == len(self.servers)

    def _new_shard(self, slots):
        count = 1 + self._replicas
        return Shard([replicable_server(self._config, self._password) for _ in range(count)], slots)

    def _connect(self):
        for shard in self.shards:
            for replica in shard.servers[1:]:
                replica.start()
        super()._connect()
        for shard in self.shards:
            self._attach_replicas(shard)


def _replicate(primary: RedisServer, replica: RedisServer) -> None:
    primary_id = _node_id(primary)
    wait_until(lambda: replica.call("CLUSTER", "REPLICATE", primary_id), f"{replica} to join")
    wait_for_copy(primary, replica)
