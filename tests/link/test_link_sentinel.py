import threading
from contextlib import ExitStack

import anyio
import pytest
from linking import AMPLE, SHORT, asend, attempt, send, subscribe, survey
from proxies import Proxy
from servers import RedisServer, SentinelGroup
from support import eventually

from tiered._base.budget import Budget, Unavailable
from tiered._base.runtime import BLOCKING

PORT = ("CONFIG", "GET", "port")


def reaches(link, server):
    survey(link, 1.0)
    return str(server.port) in str(attempt(link, PORT, timeout=1.0))


def lone_sentinel(primary, epoch, **options):
    lines = [f"monitor main {primary.host} {primary.port} 2", f"config-epoch main {epoch}"]
    return RedisServer({"sentinel": lines}, sentinel=True, **options)


def url_of(*sentinels):
    return f"redis+sentinel://{','.join(each.address for each in sentinels)}/main"


def test_a_demoted_primary_is_left_although_it_lives(link_to):
    with SentinelGroup(password="data", sentinel_password="watch") as group:
        assert "wants a sentinel_password" in str(attempt(link_to(group.url), PORT))
        link = link_to(group.url, sentinel_password="watch")
        assert anyio.run(asend, link, ("SET", "k", 1)) == [b"OK"]
        subscription, opened = subscribe(link), link.counters.opened
        group.fail_over()
        survey(link)
        assert str(group.primary.port) in str(send(link, PORT))
        assert link.counters.opened > opened
        with pytest.raises(Unavailable):
            subscription.receive()
        subscription = subscribe(link)
        group.primary.call("PUBLISH", "news", "moved")
        assert subscription.receive() == b"moved"


def test_the_highest_epoch_wins_and_is_not_given_up_lightly(server, link_to):
    with (
        RedisServer() as newer,
        lone_sentinel(server, 1) as lagging,
        lone_sentinel(newer, 2) as current,
    ):
        link = link_to(url_of(lagging, current))
        eventually(lambda: reaches(link, newer))
        current.kill()
        assert all(reaches(link, newer) for _ in range(5))
        newer.kill()
        eventually(lambda: reaches(link, server))


@pytest.mark.parametrize("one_is_dead", [False, True])
def test_sentinels_that_all_name_a_new_primary_are_believed(server, link_to, one_is_dead):
    with ExitStack() as stack:
        newer = stack.enter_context(RedisServer())
        sentinels = [stack.enter_context(lone_sentinel(server, 5)) for _ in range(3)]
        link = link_to(url_of(*sentinels))
        if one_is_dead:
            sentinels.pop().kill()
        for sentinel in sentinels:
            assert all(reaches(link, server) for _ in range(3))
            sentinel.call("SENTINEL", "REMOVE", "main")
            sentinel.call("SENTINEL", "MONITOR", "main", newer.host, newer.port, 2)
        eventually(lambda: reaches(link, newer))


def test_a_survey_hears_the_sentinels_before_it_returns(server, link_to):
    with RedisServer() as newer, lone_sentinel(server, 1) as sentinel, Proxy(sentinel) as proxy:
        link = link_to(f"redis+sentinel://{proxy.host}:{proxy.port}/main")
        assert reaches(link, server)
        sentinel.call("SENTINEL", "REMOVE", "main")
        sentinel.kill()
        lines = [f"monitor main {newer.host} {newer.port} 2", "config-epoch main 2"]
        sentinel.configure({"sentinel": lines})
        sentinel.start()
        proxy.delay(0.05)
        survey(link)
        assert str(newer.port) in str(send(link, PORT))


def test_dead_and_frozen_sentinels_are_no_outage_and_do_not_slow_the_beat(server, link_to):
    with (
        lone_sentinel(server, 1) as frozen,
        lone_sentinel(server, 1) as second,
        lone_sentinel(server, 1) as third,
    ):
        frozen.freeze()
        link = link_to(url_of(frozen, second, third))
        for victims in ([], [second, third]):
            for victim in victims:
                victim.kill()
            budget = Budget(BLOCKING, 8 * AMPLE)
            assert link.survey(budget) == []
            assert budget.timeout - budget.left < AMPLE
            assert reaches(link, server)
        newcomer = link_to(url_of(frozen, second, third))
        eventually(lambda: "cannot find the primary" in str(attempt(newcomer, PORT, timeout=SHORT)))
        frozen.thaw()
        eventually(lambda: attempt(newcomer, ("PING",)) == b"PONG")


def test_a_replica_is_not_taken_for_the_primary(server, link_to):
    with lone_sentinel(server, 1) as sentinel:
        server.call("REPLICAOF", server.host, server.reserve_port())
        with pytest.raises(Unavailable, match="is a replica"):
            send(link_to(url_of(sentinel)), ("GET", "k"))


def test_announced_addresses_can_be_remapped(server, link_to):
    with lone_sentinel(server, 1) as sentinel, Proxy(server) as proxy:
        routes = {(server.host, server.port): (proxy.host, proxy.port)}
        assert reaches(link_to(url_of(sentinel), address_remap=routes.get), server)
        assert proxy.connections == 1


def test_tls_to_the_sentinels_and_the_primary(link_to, tls):
    with RedisServer(tls=tls) as server, lone_sentinel(server, 1, tls=tls) as sentinel:
        url = url_of(sentinel).replace("redis", "rediss")
        link = link_to(url, ssl_ca_certs=str(tls.ca), ssl_certfile=str(tls.client_cert))
        assert send(link, ("PING",)) == [b"PONG"]


def test_background_threads_end_when_left_idle(server, link_to, monkeypatch):
    monkeypatch.setattr("tiered._store.link.background.IDLE_SECONDS", 0.01)
    before = set(threading.enumerate())
    with lone_sentinel(server, 1) as sentinel:
        link = link_to(url_of(sentinel))
        for _ in range(2):
            assert reaches(link, server)
            eventually(lambda: set(threading.enumerate()) <= before)
