import os

import anyio
import pytest
from linking import AMPLE, SHORT, asend, attempt, commands, send, subscribe, survey
from proxies import Proxy
from servers import ClusterGroup, RedisServer
from support import eventually

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.runtime import BLOCKING, drive

KEYS = [f"key{number}" for number in range(100)]


def one_from_each(cluster):
    return [("GET", shard.key()) for shard in cluster.shards]


def lineage(server):
    return server.info("INFO", "replication")["master_replid"].encode()


def test_commands_go_to_their_shards_without_redirects(cluster, link_to, backend):
    link = link_to(cluster.url)
    anyio.run(asend, link, *[("SET", key, key) for key in KEYS], backend=backend)
    assert send(link, *[("GET", key) for key in KEYS]) == [key.encode() for key in KEYS]
    assert all(server.call("DBSIZE") > 20 for server in cluster.servers)
    assert not any("errorstat_MOVED" in server.info() for server in cluster.servers)
    assert link.group([b"{a}1", b"b", b"{a}2"]) == [[0, 2], [1]]
    assert set(map(lineage, cluster.servers)) <= set(survey(link))
    assert "redis+cluster://" in str(attempt(link_to(cluster.servers[0].url), ("PING",)))


def test_every_shard_is_written_to_before_any_is_read(cluster, link_to, threads):
    with Proxy(cluster.servers[0]) as a, Proxy(cluster.servers[1]) as b:
        ports = {cluster.servers[0].port: a.port, cluster.servers[1].port: b.port}
        link = link_to(cluster.url, address_remap=lambda at: (at[0], ports.get(at[1], at[1])))
        send(link, *one_from_each(cluster))
        with a.hold_request(b"GET") as first, b.hold_request(b"GET") as second:
            replies = threads.submit(send, link, *one_from_each(cluster))
            first.wait(5)
            second.wait(5)
        assert replies.result() == [None] * 3


def test_each_step_of_a_slots_move(cluster, link_to, threads):
    link = link_to(cluster.url)
    send(link, ("SET", "{a}old", 1))
    move = cluster.begin_move("{a}")
    assert send(link, ("SET", "{a}new", 2), ("GET", "{a}old")) == [b"OK", b"1"]
    assert move.target.primary.call("DBSIZE") == 1

    both = ("MGET", "{a}old", "{a}new")
    assert isinstance(attempt(link, both, timeout=SHORT), NoReply)
    split = threads.submit(send, link, both)
    move.move_keys()
    assert split.result() == [[b"1", b"2"]]

    move.finish()
    assert send(link, both) == [[b"1", b"2"]]
    move.source.primary.freeze()
    assert send(link, both) == [[b"1", b"2"]]


def test_a_frozen_shard_fails_only_its_own_commands(cluster, link_to):
    link, victim = link_to(cluster.url), cluster.servers[0]
    whole, gone = set(survey(link)), lineage(victim)
    subscriptions = []
    while victim.call("PUBSUB", "NUMSUB", "news")[1] == 0:
        subscriptions.append(subscribe(link))
    send(link, *one_from_each(cluster))
    victim.freeze()
    lost, *others = send(link, *one_from_each(cluster), timeout=0.5)
    assert isinstance(lost, Unavailable)
    assert others == [None, None]
    with pytest.raises(Unavailable):
        subscriptions[-1].receive()

    budget = Budget(BLOCKING, 8 * AMPLE)
    assert isinstance(drive(link.send(budget, commands(one_from_each(cluster)[0])))[0], Unavailable)
    assert budget.left == budget.timeout
    reachable = set(link.survey(budget))
    assert budget.timeout - budget.left < AMPLE
    assert gone not in reachable
    assert set(map(lineage, cluster.servers[1:])) <= reachable
    assert send(link_to(cluster.url), *one_from_each(cluster)[1:]) == [None, None]

    opened = link.counters.opened
    victim.thaw()
    eventually(lambda: set(survey(link)) == whole)
    eventually(lambda: send(link, *one_from_each(cluster)) == [None] * 3)
    assert link.counters.opened > opened


def test_a_failover_shows_in_the_survey_even_without_info(link_to):
    with ClusterGroup({"user": "app on >pw ~* &* +@all -@dangerous"}, replicas=1) as cluster:
        link, shard = link_to(cluster.url, username="app", password="pw"), cluster.shards[0]
        read = ("GET", shard.key())
        send(link, ("SET", shard.key(), 1))
        for alive in (True, False):
            cluster.sync()
            before = set(survey(link))
            assert len(before) == 3
            if not alive:
                shard.primary.kill()
            cluster.fail_over(shard)
            eventually(lambda: survey(link) and attempt(link, read) == b"1")
            assert set(survey(link)) - before


def test_tls_to_a_cluster_that_does_not_know_its_own_address(link_to, tls):
    config = {"cluster-enabled": "yes", "tls-cluster": "yes"}
    server = RedisServer(config, tls=tls)
    server.configure({"cluster-port": server.reserve_port()})
    with server:
        link = link_to(server.url.replace("rediss", "rediss+cluster"))
        assert "knows no slots" in str(attempt(link, ("GET", "k")))
        server.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: survey(link) and attempt(link, ("SET", "k", 1)) == b"OK")


def test_a_node_announced_as_a_question_mark_is_not_sought_at_anothers_host(link_to):
    asked = []
    with ClusterGroup({"cluster-preferred-endpoint-type": "hostname"}) as cluster:
        named, nameless, _ = cluster.shards
        url = f"redis+cluster://{named.primary.address}"
        error = attempt(link_to(url), ("GET", "k"))
        assert error.misconfigured
        assert "cluster-announce-hostname" in str(error)

        named.primary.call("CONFIG", "SET", "cluster-announce-hostname", "named")
        link = link_to(
            url, address_remap=lambda at: asked.append(at) or (named.primary.host, at[1])
        )
        found, lost = send(link, ("GET", named.key()), ("GET", nameless.key()))
        assert found is None
        assert "cluster-announce-hostname" in str(lost)

        # A redirect, as the command is sent by another key than its own.
        misled = [(named.key().encode(), ("GET", nameless.key()))]
        [lost] = drive(link.send(Budget(BLOCKING, AMPLE), misled))
        assert "cluster-announce-hostname" in str(lost)
        assert set(asked) == {("named", named.primary.port)}

        nameless.primary.call("CONFIG", "SET", "cluster-announce-hostname", "found")
        eventually(lambda: survey(link) and attempt(link, ("GET", nameless.key())) is None)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_surveys_a_cluster_with_threads_of_its_own(cluster, link_to):
    link = link_to(cluster.url)
    ids = survey(link)
    opened = link.counters.opened
    if not (child := os.fork()):
        status = 1
        try:
            link.after_fork()
            assert survey(link) == ids
            assert link.counters.opened >= opened + len(cluster.shards)
            link.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert send(link, *one_from_each(cluster)) == [None] * 3
