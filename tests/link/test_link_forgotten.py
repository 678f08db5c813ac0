"""Connections that a NAT has forgotten: silent for good, while new ones work."""

import signal
import time
from contextlib import ExitStack

import anyio
import pytest
from linking import (
    AMPLE,
    asend,
    attempt,
    blocked,
    output_of,
    send,
    start_program,
    subscribe,
    survey,
)
from proxies import Proxy
from servers import SentinelGroup
from support import eventually

from tiered._base.budget import Held, Unavailable

PING = ("PING",)
TIMEOUT = 1.0


@pytest.fixture
def behind_nat(link_to):
    """A link or a node that reaches each server by a proxy, and a call that makes them forget."""
    with ExitStack() as stack:

        def behind_nat(url, servers, make=link_to):
            proxies = {server.port: stack.enter_context(Proxy(server)) for server in servers}
            for server in servers:
                url = url.replace(server.address, f"{server.host}:{proxies[server.port].port}")
            link = make(url, address_remap=lambda at: (at[0], proxies[at[1]].port))
            return link, lambda: [proxy.mute(existing=True) for proxy in proxies.values()]

        yield behind_nat


@pytest.mark.parametrize("size", [1, 3, 64])
def test_one_call_replaces_all_connections_and_the_subscription(
    server, proxy, link_to, threads, size
):
    link, count = link_to(proxy.url, max_connections=size), min(size, 3)
    holders = [threads.submit(send, link, ("BLPOP", "gate", 0)) for _ in range(count)]
    eventually(lambda: blocked(server) == count)
    server.call("LPUSH", "gate", *range(count))
    assert all(holder.result() for holder in holders)
    listening = threads.submit(subscribe(link).receive)

    proxy.mute(existing=True)
    assert send(link, PING, timeout=TIMEOUT) == [b"PONG"]
    assert link.counters.resent == 1
    assert isinstance(listening.exception(AMPLE), Unavailable)
    eventually(lambda: proxy.open_connections == 1)


def test_tasks_go_on_over_a_new_connection(proxy, link_to, backend):
    link, replies = link_to(proxy.url), []
    send(link, PING)

    async def echo(word):
        replies.append(await asend(link, ("ECHO", word), timeout=TIMEOUT) == [b"%d" % word])

    async def main():
        async with anyio.create_task_group() as group:
            for word in range(20):
                group.start_soon(echo, word)

    proxy.mute(existing=True)
    anyio.run(main, backend=backend)
    assert replies == [True] * 20


def test_a_nat_that_answers_with_a_reset_has_lost_the_subscription_too(proxy, link_to, threads):
    link = link_to(proxy.url)
    listening = threads.submit(subscribe(link).receive)
    hold, replies = proxy.hold_request(b"PING"), threads.submit(send, link, PING)
    hold.wait()
    proxy.cut(only="commands")
    assert replies.result(AMPLE) == [b"PONG"]
    assert isinstance(listening.exception(AMPLE), Unavailable)


def test_a_server_that_is_only_slow_is_not_asked_twice(server, proxy, link_to, threads):
    link = link_to(proxy.url)
    subscription = subscribe(link)
    send(link, PING)
    server.freeze()
    replies = threads.submit(send, link, ("INCR", "count"), timeout=2 * TIMEOUT)
    eventually(lambda: proxy.connections == 3)
    server.thaw()
    assert replies.result() == [1]
    assert link.counters.resent == 0
    send(link, ("PUBLISH", "news", "still here"))
    assert subscription.receive() == b"still here"


def test_a_distant_server_is_not_doubted(proxy, link_to):
    proxy.delay(TIMEOUT / 10)
    link = link_to(proxy.url)
    assert [attempt(link, PING, timeout=TIMEOUT) for _ in range(2)] == [b"PONG"] * 2
    assert proxy.connections == 1


def test_a_command_that_is_slow_on_any_connection_is_sent_again_once(server, link_to):
    link = link_to(server.url)
    assert isinstance(attempt(link, ("BLPOP", "gate", 0), timeout=TIMEOUT), Held)
    assert link.counters.resent == 1


def test_a_connection_that_was_opening_when_the_pause_began_is_tried_again(proxy):
    hold = proxy.hold_request(b"HELLO")
    program = start_program("print(attempt(link, ('PING',), timeout=0.8)); link.close()", proxy.url)
    hold.wait(30)
    program.send_signal(signal.SIGSTOP)
    hold.drop()
    time.sleep(2.5)
    program.send_signal(signal.SIGCONT)
    assert output_of(program) == "b'PONG'"


def test_a_failover_during_the_pause_is_heard_in_the_first_survey(behind_nat):
    with SentinelGroup() as group:
        link, forget = behind_nat(group.url, [group.primary, *group.replicas, *group.sentinels])
        for _ in range(2):
            survey(link), send(link, PING)
        forget()
        assert send(link, PING, timeout=TIMEOUT) == [b"PONG"]
        group.fail_over()
        survey(link, 2 * TIMEOUT)
        assert str(group.primary.port) in str(send(link, ("CONFIG", "GET", "port")))


def test_a_node_on_a_cluster_catches_up_with_no_outage(cluster, behind_nat, node):
    def make(url, **options):
        return node(url, redis=options, redis_timeout=TIMEOUT, coherence_window=60)

    cache, forget = behind_nat(cluster.url, cluster.servers, make)
    mine, theirs = cache.namespace("items"), node(cluster.url).namespace("items")
    mine.get_many(range(20), lambda keys: dict.fromkeys(keys, "old"))
    forget()
    assert theirs.invalidate_many(range(20))
    assert cache.catch_up()
    assert mine.get_many(range(20)) == {}
    assert cache.health().state == "ok"


def test_every_shard_of_a_cluster_is_reached_again_within_one_call(cluster, behind_nat, threads):
    link, forget = behind_nat(cluster.url, cluster.servers)
    reads = [("GET", shard.key()) for shard in cluster.shards]
    send(link, *reads)
    listening = threads.submit(subscribe(link).receive)
    forget()
    assert send(link, *reads, timeout=TIMEOUT) == [None] * 3
    assert isinstance(listening.exception(AMPLE), Unavailable)
