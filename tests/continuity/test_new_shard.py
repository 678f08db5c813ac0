"""A Cluster that grows loses nothing."""

import probe
from servers import ClusterGroup
from support import eventually, fill

KEYS = range(200)


def test_entries_stay_when_a_new_shard_gets_a_slot(node):
    def rows(cache):
        return cache.namespace("rows", tiers="redis")

    with ClusterGroup() as cluster:
        witness = node(cluster.url, redis_timeout=1)
        fill(rows(witness), KEYS)
        assert rows(witness).invalidate(0) and rows(witness).set(1, "only here")
        shard, epoch = cluster.add_shard(), probe.epoch(witness)
        cluster.begin_move("tiered:rows:1", shard).finish()
        assert shard.primary.call("EXISTS", "tiered:rows:1")

        rows(witness).get(1)  # The redirection tells it of the shard.
        eventually(lambda: witness.catch_up() and probe.epoch(witness) != epoch)
        eventually(lambda: probe.has_vouched(witness))
        expected = dict.fromkeys(KEYS[2:], "old") | {1: "only here"}
        for cache in witness, node(cluster.url):
            assert rows(cache).get_many(KEYS) == expected
