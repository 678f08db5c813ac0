"""`Unavailable` needs evidence; a call that merely lacks time or a connection is `NoReply`."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from linking import (
    AMPLE,
    SHORT,
    asend,
    attempt,
    blocked,
    commands,
    output_of,
    send,
    start_program,
    survey,
)
from support import eventually

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.runtime import ASYNC, BLOCKING, drive
from tiered._store.link.wire import Wire

PING = ("PING",)


def open_several(server, link, threads, count=3):
    holders = [threads.submit(send, link, ("BLPOP", "gate", 0)) for _ in range(count)]
    eventually(lambda: blocked(server) == count)
    server.call("LPUSH", "gate", *range(count))
    assert all(holder.result() for holder in holders)


def test_a_dead_server_is_unavailable_until_it_is_back(server, link_to):
    link = link_to(server.url)
    send(link, PING)
    server.kill()
    with pytest.raises(Unavailable, match="refused") as caught:
        send(link, PING)
    assert not caught.value.misconfigured
    server.start()
    assert send(link, PING) == [b"PONG"]
    assert link.counters.opened == 2


def test_only_a_connection_to_the_known_primary_is_not_counted(server, link_to):
    link = link_to(server.url)
    link.counters.server = server.info("INFO", "replication")["master_replid"].encode()
    send(link, PING)
    assert link.counters.opened == 0
    server.call("REPLICAOF", server.host, server.reserve_port())  # It keeps its id, as any replica.
    link.server.drop_idle()
    send(link, PING)
    assert link.counters.opened == 1
    server.restart()
    send(link, PING)
    assert link.counters.opened == 2


def test_dropped_connections_are_no_outage(server, link_to, threads):
    link = link_to(server.url)
    open_several(server, link, threads)
    server.call("CLIENT", "KILL", "TYPE", "normal")
    assert send(link, PING) == [b"PONG"]


def test_a_fresh_connection_that_breaks_too_is_evidence(proxy, link_to, threads):
    first, second = proxy.hold_request(b"PING"), proxy.hold_request(b"PING")
    outcome = threads.submit(attempt, link_to(proxy.url), PING)
    for hold in (first, second):
        hold.wait()
        proxy.cut()
    assert isinstance(outcome.result(), Unavailable)
    assert proxy.connections == 2


@pytest.mark.parametrize("connected", [True, False])
def test_a_frozen_server_is_unavailable_within_the_budget(server, link_to, connected):
    link = link_to(server.url)
    if connected:
        send(link, PING)
    server.freeze()
    budget = Budget(BLOCKING, SHORT if connected else 1.0)
    with pytest.raises(Unavailable, match="did not answer"):
        drive(link.send(budget, commands(PING)))
    assert -budget.timeout / 4 <= budget.left < budget.timeout / 2
    server.thaw()
    assert send(link, ("ECHO", "mine")) == [b"mine"]


@pytest.mark.parametrize("left", [0, 0.02])
def test_a_nearly_spent_budget_gives_no_verdict(server, link_to, left):
    link = link_to(server.url)
    send(link, PING)
    server.freeze()
    budget = Budget(BLOCKING, AMPLE)
    budget.left = left
    with pytest.raises(NoReply) as caught:
        drive(link.send(budget, commands(PING)))
    assert type(caught.value) is NoReply


def test_replies_that_put_a_server_out_of_use(server, link_to, threads):
    link = link_to(server.url)
    write = ("EVAL", "#!lua flags=allow-oom\nreturn 1", 0)

    def cause():
        error = attempt(link, write)
        return isinstance(error, Unavailable) and not error.misconfigured and str(error)

    server.call("CONFIG", "SET", "min-replicas-to-write", 1, "busy-reply-threshold", 1)
    assert "NOREPLICAS" in cause()
    server.call("CONFIG", "SET", "min-replicas-to-write", 0)
    threads.submit(server.call, "EVAL", "while true do end", 0)
    assert "BUSY" in eventually(cause)
    server.restart()
    server.call("REPLICAOF", server.host, server.reserve_port())
    assert "READONLY" in cause()
    server.call("CONFIG", "SET", "replica-serve-stale-data", "no")
    with pytest.raises(Unavailable, match="MASTERDOWN"):
        send(link, ("GET", "k"))


def test_a_full_server_only_refuses_the_command(server, link_to):
    server.call("CONFIG", "SET", "maxmemory", 1)
    refused, read = send(link_to(server.url), ("SET", "k", 1), ("GET", "k"))
    assert str(refused).startswith("OOM")
    assert read is None


def test_a_full_pool_is_busy_and_does_not_starve_the_heartbeat(server, link_to, threads):
    link = link_to(server.url, max_connections=2)
    holders = [threads.submit(send, link, ("BLPOP", "gate", 0)) for _ in range(3)]
    eventually(lambda: blocked(server) == 2)
    assert type(attempt(link, PING, timeout=SHORT)) is NoReply
    survey(link)
    assert send(link, PING) == [b"PONG"]
    assert blocked(server) == 2
    server.call("LPUSH", "gate", 1, 2, 3)
    assert all(holder.result() for holder in holders)


def test_a_busy_loop_is_no_outage(server, link_to, backend):
    link = link_to(server.url)
    send(link, PING)

    async def hog():
        while not blocked(server):
            await anyio.sleep(0)
        time.sleep(1.1)
        server.call("LPUSH", "gate", "late")

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(hog)
            return await link.send(budget, commands(("BLPOP", "gate", 0)))

    budget = Budget(ASYNC, 1)
    assert anyio.run(main, backend=backend) == [[b"gate", b"late"]]
    assert budget.left > 0


def test_a_stalled_process_does_not_blame_a_connection_that_is_slow_to_open(proxy, link_to):
    async def hog():
        while True:
            await anyio.sleep(0)
            time.sleep(SHORT / 2)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(hog)
            with pytest.raises(NoReply) as caught:
                await asend(link, PING, timeout=SHORT)
            group.cancel_scope.cancel()
        return caught.value

    link, opener = link_to(proxy.url), Budget(BLOCKING, AMPLE)
    opener.left = 0.01
    with proxy.hold_request(b"HELLO"):
        with pytest.raises(NoReply):
            drive(link.send(opener, commands(PING)))
        assert type(anyio.run(main)) is NoReply


def test_a_paused_process_does_not_blame_redis(server):
    source = """
        send(link, ("PING",))
        print(send(link, ("BLPOP", "gate", 0), timeout=1))
        link.close()
    """
    program = start_program(source, server.url)
    eventually(lambda: blocked(server), 30)
    program.send_signal(signal.SIGSTOP)
    time.sleep(1.1)
    server.call("LPUSH", "gate", "late")
    program.send_signal(signal.SIGCONT)
    assert output_of(program) == "[[b'gate', b'late']]"


def test_a_starved_thread_does_not_blame_redis(server):
    source = """
        import threading, time
        def spin():
            while True:
                pass
        send(link, ("PING",))
        send(link, ("QUIT",))
        sys.setswitchinterval(0.1)
        threading.Thread(target=spin, daemon=True).start()
        outcomes = []
        while b"PONG" not in outcomes:
            outcomes.append(attempt(link, ("PING",), timeout=0.08))
        sys.setswitchinterval(0.001)
        print({type(outcome).__name__ for outcome in outcomes} - {"NoReply"})
        link.close()
    """
    assert output_of(start_program(source, server.url)) == "{'bytes'}"


def test_64_megabytes_travel_both_ways(server, link_to):
    link, value = link_to(server.url), b"x" * 2**26
    assert send(link, ("SET", "k", value), ("GET", "k")) == [b"OK", value]


def read_paced(piece, pieces, pause):
    """Read, within a budget of half a second, a reply that comes piece by piece."""
    ours, theirs = socket.socketpair()

    def write():
        with theirs:
            theirs.sendall(b"$%d\r\n" % (len(piece) * pieces))
            for _ in range(pieces):
                time.sleep(pause)
                try:
                    theirs.sendall(piece)
                except OSError:
                    return
            theirs.sendall(b"\r\n")

    threading.Thread(target=write, daemon=True).start()
    with ours:
        return drive(Wire(ours, "Redis").exchange(Budget(BLOCKING, 0.5), b"", 1))


def test_a_flowing_reply_may_outlast_the_timeout():
    assert read_paced(b"x" * 500_000, 60, 0.01) == [b"x" * 30_000_000]


@pytest.mark.parametrize("pause", [0.01, 0.0001])
def test_a_trickling_reply_may_not(pause):
    with pytest.raises(NoReply) as caught:
        read_paced(b"x", 20_000, pause)
    assert type(caught.value) is NoReply


def test_a_large_request_that_stalls_gives_no_verdict(server, link_to):
    link = link_to(server.url)
    send(link, PING)
    server.freeze()
    assert type(attempt(link, ("SET", "k", b"x" * 2**24), timeout=SHORT)) is NoReply


@pytest.mark.parametrize(("reply", "lasting"), [(b"-OOM not allowed", False), (b"-ERR no", True)])
def test_a_full_redis_refuses_a_subscription_only_for_now(proxy, link_to, reply, lasting):
    link = link_to(proxy.url)
    with ThreadPoolExecutor() as pool, proxy.hold_request(b"SUBSCRIBE") as hold:
        attempt = pool.submit(link.subscribe, Budget(BLOCKING, 30), b"channel")
        hold.wait()
        proxy.inject(reply + b"\r\n")
        assert getattr(attempt.exception(), "misconfigured", False) is lasting
