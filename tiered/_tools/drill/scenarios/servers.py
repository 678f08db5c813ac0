"""Scenarios in which the servers change: maintenance, a failover, and a Cluster's shards."""

import socket
import time
from contextlib import suppress

import redis

from tiered._rig import ClusterGroup, SentinelGroup
from tiered._rig.cluster import slot_of
from tiered._rig.replication import replicable_server, wait_for_copy
from tiered._rig.server import answers_ping
from tiered._rig.waiting import PATIENCE, wait_until
from tiered._tools.drill.conductor import Conductor, scenario
from tiered._tools.drill.fleet.stored_calls import COUNTER, LOCK, SESSIONS
from tiered._tools.drill.fleet.subjects import NAMESPACE, PREFIX, STORED
from tiered._tools.drill.fleet.workload import HOT_KEY

_BETWEEN_BREAKS = 1.5
"""Seconds at least. A node that has not yet come back from one break cannot witness the next."""
_MOST_REPLICA_LAG = 1.0
_NODE_TIMEOUT = 15
"""Long, so that a starved machine causes no failure of its own."""


@scenario(
    "maintenance",
    "Redis is backed up, restarts with its data, gets a replica, and fails over to it.",
    plan={"keys": 5000, "skew": 0.6, "rate": 300},
    routine=True,
)
def maintenance(drill: Conductor) -> None:
    replica = drill.own(replicable_server(None, None))
    server, cuts = drill.begin(replicable_server(None, None)), drill.history.cuts

    # As `redis-cli --rdb` does: it poses as a replica, which changes the replication id.
    with (
        socket.create_connection((server.host, server.port), PATIENCE) as link,
        link.makefile("rb") as replies,
    ):
        link.sendall(b"SYNC\r\n")
        size = int(next(line for line in replies if line.strip()).removeprefix(b"$"))
        drill.prove(replies.read(size), f"a backup of {size:,} bytes was taken")

    drill.hold(0.25)
    with drill.cutting():
        with suppress(redis.ConnectionError):
            server.call("SHUTDOWN", "SAVE")
        wait_until(lambda: not server.pid, "Redis to shut down")
        server.start((server.directory / "dump.rdb").read_bytes())
    keys = int(server.info()["rdb_last_load_keys_loaded"])
    drill.prove(keys, f"Redis restarted with its {keys:,} keys")

    drill.hold(0.5)
    replica.call("REPLICAOF", server.host, server.port)
    wait_for_copy(server, replica)
    drill.prove(replica.call("DBSIZE"), "a first replica copied them")

    drill.hold(0.75)
    drill.until(cuts[-1].ended + _BETWEEN_BREAKS)
    successor = replica.info()["run_id"]
    with drill.cutting():
        # FAILOVER holds writes until the replica's next report, which may be a second away.
        server.call("FAILOVER")
        wait_until(lambda: replica.call("ROLE")[0] == "master", "the failover")
        server.kill()
        replica.call("CONFIG", "SET", "port", server.port)  # It takes over the address too.
    took = f"it took the primary's place in {(cuts[-1].ended - cuts[-1].began) * 1000:.0f} ms"
    drill.prove(server.info()["run_id"] == successor, took)
    reads = sum(read.due > cuts[-1].ended for read in drill.finish().reads)
    drill.prove(reads, f"{reads:,} reads came after that")


@scenario("failover", "The primary is killed, and the Sentinels promote its replica.")
def sentinel_failover(drill: Conductor) -> None:
    group, began = drill.begin(SentinelGroup(down_after=1.0)), time.monotonic()
    with drill.cutting(forgets=True, witnessed=True), drill.causing("rollback"):
        with drill.causing("snapshot", since=began - _MOST_REPLICA_LAG):
            old = group.kill_primary()
        new = group.wait_for_failover(old)
    took = time.monotonic() - began
    promoted = not answers_ping(old.url) and new.call("ROLE")[0] == "master"
    drill.prove(promoted, f"the primary was killed, and a replica promoted {took:.1f} s later")


@scenario("shard dead", "One of a Cluster's three shards is killed, and comes back empty.")
def cluster_shard_loss(drill: Conductor) -> None:
    """The log lives on another shard, so the other keys have no excuse until this one returns."""
    cluster = drill.own(ClusterGroup(node_timeout=_NODE_TIMEOUT))
    shard = cluster.shard_of(f"{PREFIX}:{NAMESPACE}:{HOT_KEY}")

    def holds(namespace: str, key: object) -> bool:
        return slot_of(f"{PREFIX}:{namespace}:{key}") in shard.slots

    keys = frozenset(key for key in range(drill.plan.keys) if holds(NAMESPACE, key))
    lost = [key for key in (*SESSIONS, LOCK, COUNTER) if holds(STORED, key)]
    drill.start(cluster.url)
    drill.await_fault()
    held = shard.primary.call("DBSIZE")
    with drill.cutting(keys=keys), drill.causing("loss", *lost):
        shard.kill()
        dead = not answers_ping(shard.primary.url)
        drill.prove(held and dead, f"a shard with {held:,} keys was killed")
        drill.hold()
    with drill.cutting(forgets=True, witnessed=True):  # Every key waits for a witness.
        cluster.restart(shard)


@scenario("resharding", "Every key of a Cluster moves to another shard.")
def cluster_reshard(drill: Conductor) -> None:
    """Every slot that holds a key moves on by one shard: the log's too."""
    cluster, batches = drill.begin(ClusterGroup(node_timeout=_NODE_TIMEOUT)), []
    for shard in cluster.shards:
        slots = sorted(set(map(slot_of, shard.primary.client().scan_iter(count=1000))))
        batches += [batch for batch in (slots[::2], slots[1::2]) if batch]
    for step, batch in enumerate(batches, 1):
        move = cluster.begin_move(batch)
        move.move_keys()
        drill.hold(step / len(batches))
        move.finish()
    redirects = sum(
        int(count.removeprefix("count="))
        for shard in cluster.shards
        for error, count in shard.primary.info("INFO", "errorstats").items()
        if error in ("errorstat_MOVED", "errorstat_ASK")
    )
    moved = sum(map(len, batches))
    drill.prove(redirects, f"{moved:,} slots moved, and Redis redirected {redirects:,} commands")
