import pytest
import redis
from redis.exceptions import AskError, MovedError
from servers import ClusterGroup, SentinelGroup

from tiered._base.errors import TieredError


def test_sentinels_fail_over_from_a_live_primary_and_then_from_a_dead_one():
    with SentinelGroup(password="data pass", sentinel_password="sentinel pass") as group:
        addresses = ",".join(sentinel.address for sentinel in group.sentinels)
        assert group.url == f"redis+sentinel://:data%20pass@{addresses}/service/0"
        group.primary.call("SET", "key", "kept")
        group.sync()

        first = group.fail_over()
        assert group.replicas == [first]
        assert first.call("SET", "key", "lost") == "OK"
        group.rejoin(first)
        assert first.call("GET", "key") == "kept"

        group.sentinels[0].kill()
        assert group.wait_for_failover(group.kill_primary()) is first
        assert first.call("SET", "other", "value") == "OK"
    assert not any(each.directory.exists() for each in group.servers + group.sentinels)


def test_a_slot_moves_through_ask_to_moved():
    with ClusterGroup(password="pass") as cluster:
        source = cluster.shard_of("key")
        source.primary.call("SET", "key", "value")
        move = cluster.begin_move("key")
        assert source.primary.call("GET", "key") == "value"
        move.move_keys()
        with pytest.raises(AskError):
            source.primary.call("GET", "key")
        move.finish()
        with pytest.raises(MovedError):
            source.primary.call("GET", "key")
        assert cluster.shard_of("key") is move.target
        assert move.target.primary.call("GET", "key") == "value"
        with pytest.raises(TieredError, match="replicas=1"):
            cluster.fail_over(source)


def test_a_dead_shard_takes_only_its_own_keys():
    with ClusterGroup() as cluster:
        dead, alive, _ = cluster.shards
        with redis.RedisCluster(alive.primary.host, alive.primary.port) as client:
            client.set(dead.key(), "value")
        assert dead.primary.call("DBSIZE") == 1
        dead.kill()
        assert alive.primary.call("SET", alive.key(), "value") == "OK"
        cluster.restart(dead)
        assert dead.primary.call("GET", dead.key()) is None


def test_a_replica_takes_over_from_a_live_primary_and_from_a_dead_one():
    with ClusterGroup(replicas=1) as cluster:
        for shard, dead in zip(cluster.shards, [False, True], strict=False):
            old, heir = shard.servers
            old.call("SET", shard.key(), "value")
            cluster.sync()
            if dead:
                old.kill()
            assert cluster.fail_over(shard) is old
            assert shard.primary is heir
            assert heir.call("GET", shard.key()) == "value"
