import socket
import time

import pytest
import redis
from support import eventually

SUBSCRIBE = b"*2\r\n$9\r\nSUBSCRIBE\r\n$4\r\nnews\r\n"


@pytest.fixture
def connect(proxy):
    """Opens bare sockets, so that no client library retries or reconnects."""
    sockets = []

    def connect(*, subscribe=False):
        sockets.append(wire := socket.create_connection((proxy.host, proxy.port), timeout=10))
        assert ask(wire, SUBSCRIBE if subscribe else b"PING")
        return wire

    yield connect
    for wire in sockets:
        wire.close()


def send(wire, command):
    wire.sendall(command.removesuffix(b"\r\n") + b"\r\n")


def ask(wire, command):
    send(wire, command)
    return wire.recv(4096)


def is_silent(wire):
    wire.settimeout(0.05)
    try:
        wire.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return True
    finally:
        wire.settimeout(10)
    return False


def is_closed(wire):
    try:
        return wire.recv(1) == b""
    except ConnectionResetError:
        return True


def test_it_counts_connections_and_round_trips(proxy):
    with redis.Redis.from_url(proxy.url) as client:
        client.ping()
        before = proxy.round_trips
        client.set("big", value := b"x" * 3_000_000)
        assert client.pipeline().get("big").get("none").execute() == [value, None]
        assert proxy.round_trips - before == 2
        assert (proxy.connections, proxy.open_connections) == (1, 1)
    eventually(lambda: proxy.open_connections == 0)


def test_a_delay_applies_in_each_direction(proxy, connect):
    wire = connect()
    proxy.delay(0.05)
    start = time.monotonic()
    assert ask(wire, b"PING") == b"+PONG\r\n"
    assert time.monotonic() - start >= 0.1


def test_lost_replies_leave_the_write_done(server, proxy, connect):
    wire = connect()
    proxy.mute(direction="replies")
    send(wire, b"SET key value")
    eventually(lambda: server.call("GET", "key"))
    assert is_silent(wire)


def test_muted_subscribers_stay_open_and_hear_nothing(server, proxy, connect):
    subscriber, other = connect(subscribe=True), connect()
    proxy.mute(only="subscribers")
    assert ask(other, b"PUBLISH news lost") == b":1\r\n"
    assert is_silent(subscriber)
    assert proxy.subscribers == 1


def test_muting_existing_connections_spares_new_ones(proxy, connect):
    old = connect()
    proxy.mute(existing=True)
    send(old, b"INCR count")
    assert is_silent(old)
    assert ask(connect(), b"INCR count") == b":1\r\n"


def test_stalled_traffic_arrives_on_healing(proxy, connect):
    wire = connect()
    proxy.stall()
    send(wire, b"ECHO late")
    assert is_silent(wire)
    proxy.heal()
    assert b"late" in wire.recv(4096)


def test_a_cut_takes_only_the_chosen_connections(proxy, connect):
    subscriber, other = connect(subscribe=True), connect()
    proxy.cut(only="subscribers")
    assert is_closed(subscriber)
    assert ask(other, b"PING") == b"+PONG\r\n"
    connect(subscribe=True)


def test_it_refuses_until_healed(proxy, connect):
    wire = connect()
    proxy.refuse()
    assert is_closed(wire)
    with pytest.raises(ConnectionRefusedError):
        connect()
    proxy.heal()
    connect(subscribe=True)


def test_no_client_hangs_that_connects_just_as_it_refuses(proxy):
    for _ in range(30):
        with socket.create_connection((proxy.host, proxy.port), timeout=10) as wire:
            proxy.refuse()
            assert is_closed(wire)
        proxy.heal()


def test_a_refused_subscription_never_reaches_the_server(server, proxy, connect):
    proxy.refuse(only="subscribers")
    wire = connect()
    send(wire, SUBSCRIBE)
    assert is_closed(wire)
    assert "cmdstat_subscribe" not in server.info("INFO", "commandstats")


def test_the_death_of_the_server_reaches_the_client(server, proxy, connect):
    wire = connect()
    server.kill()
    assert is_closed(wire)
    server.start()
    connect()


def test_a_held_request_lands_after_a_later_one_though_its_sender_is_gone(server, proxy, connect):
    slow, quick = connect(), connect()
    with proxy.hold_request(b"SET") as hold:
        assert ask(slow, b"EXISTS key") == b":0\r\n"
        send(slow, b"SET key first")
        assert b"first" in hold.wait()
        slow.close()
        assert ask(quick, b"SET key second") == b"+OK\r\n"
        assert server.call("GET", "key") == "second"
    eventually(lambda: server.call("GET", "key") == "first")


def test_a_reply_is_held_by_its_request(server, proxy, connect):
    wire = connect()
    hold = proxy.hold_reply(to=lambda request: request.startswith(b"INCR"))
    assert ask(wire, b"PING") == b"+PONG\r\n"
    send(wire, b"INCR count")
    assert hold.wait() == b":1\r\n"
    assert is_silent(wire)
    hold.release()
    assert wire.recv(4096) == b":1\r\n"


def test_a_dropped_message_is_lost_and_the_next_arrives(server, proxy, connect):
    subscriber = connect(subscribe=True)
    hold = proxy.hold_reply(b"first", only="subscribers")
    server.call("PUBLISH", "news", "first")
    hold.wait()
    server.call("PUBLISH", "news", "second")
    hold.drop()
    heard = subscriber.recv(4096)
    assert b"second" in heard
    assert b"first" not in heard


def test_a_hold_that_caught_nothing_says_so_and_is_disarmed(proxy, connect):
    with proxy.hold_request() as hold, pytest.raises(TimeoutError, match="No traffic matched"):
        hold.wait(0.01)
    connect()
    assert not hold.held


def test_a_predicate_that_raises_fails_the_wait(proxy, connect):
    wire = connect()
    hold = proxy.hold_request(lambda request: 1 / 0)
    assert ask(wire, b"PING") == b"+PONG\r\n"
    with pytest.raises(ZeroDivisionError):
        hold.wait()


def test_it_closes_with_traffic_held(proxy, connect):
    wire = connect()
    hold = proxy.hold_request()
    send(wire, b"PING")
    hold.wait()
    proxy.close()
    hold.release()
    assert is_closed(wire)
