import sys

import pytest
import redis
from linking import AMPLE, commands, send, subscribe

from tiered._base.budget import Budget, Unavailable
from tiered._base.runtime import BLOCKING, drive

PUSH = b">2\r\n+invalidate\r\n*1\r\n+k\r\n"


@pytest.mark.parametrize("protocol", [2, 3])
def test_replies_and_messages_are_raw_and_alike(server, link_to, protocol):
    link = link_to(server.url, protocol=protocol, decode_responses=True)
    value = b"\r\n\xff\0" * 100_000
    *replies, info, unknown, wrong = send(
        link,
        ("SET", "é", value),
        ("MGET", "é", "absent"),
        ("EVAL", "return {-1, false, {'', {}}}", 0),
        ("INFO", "server"),
        ("EVALSHA", "0" * 40, 0),
        ("LLEN", "é"),
    )
    assert replies == [b"OK", [value, None], [-1, None, [b"", []]]]
    assert info.startswith(b"# Server")
    assert str(unknown).startswith("NOSCRIPT")
    assert isinstance(wrong, redis.ResponseError)
    assert str(wrong).startswith("WRONGTYPE")

    subscription = subscribe(link)
    assert send(link, ("PUBLISH", "news", value), ("PUBLISH", "news", "")) == [1, 1]
    assert [subscription.receive(), subscription.receive()] == [value, b""]
    server.kill()
    with pytest.raises(Unavailable):
        subscription.receive()


@pytest.mark.parametrize("size", [999_999, 1_000_000, 3 << 20])
def test_a_long_string_comes_whole_though_it_looks_like_replies(server, link_to, size):
    link, value = link_to(server.url), (b"*1\r\n$1000000\r\n\0\0" * (size // 16 + 1))[:size]
    send(link, ("SET", "k", value))
    assert send(link, ("GET", "k")) + send(link, ("MGET", "k")) == [value, [value]]
    assert send(link, ("GET", "k"), ("ECHO", "next")) == [value, b"next"]
    assert link.counters.opened == 1


@pytest.mark.parametrize("stray", [b"+stray\r\n", b"*2\r\n+half\r\n", b"$", PUSH])
def test_what_reaches_an_idle_connection_is_nobodys_reply(proxy, link_to, stray):
    link = link_to(proxy.url)
    send(link, ("PING",))
    proxy.inject(stray)
    assert send(link, ("ECHO", "mine")) == [b"mine"]
    assert send(link, ("ECHO", "next")) == [b"next"]


def test_no_reply_of_a_round_trip_with_one_too_many_is_believed(proxy, link_to, threads):
    link = link_to(proxy.url)
    with proxy.hold_reply(to=b"ECHO") as hold:
        replies = threads.submit(send, link, ("ECHO", "mine"))
        real = hold.wait()
        proxy.inject(b"+stray\r\n" + real)
        assert replies.result(AMPLE) == [b"mine"]
    assert link.counters.resent == 1


def test_a_round_trip_does_not_end_in_the_middle_of_a_push(proxy, link_to, threads):
    link = link_to(proxy.url, protocol=3)
    hold = proxy.hold_reply(to=b"ECHO")
    replies = threads.submit(send, link, ("ECHO", "mine"))
    proxy.inject(hold.wait() + PUSH[:-4])
    with pytest.raises(TimeoutError):
        replies.result(0.05)
    hold.drop()
    proxy.inject(PUSH[-4:])
    assert replies.result(AMPLE) == [b"mine"]
    assert send(link, ("ECHO", "next")) == [b"next"]
    assert link.counters.opened == 1


def test_a_push_among_the_replies_is_passed_over(server, link_to):
    link = link_to(server.url, protocol=3)
    send(link, ("CLIENT", "TRACKING", "on"))
    for _ in range(2):
        replies = send(link, ("GET", "k"), ("SET", "k", 1), ("DEL", "k"), ("ECHO", "mine"))
        assert replies == [None, b"OK", 1, b"mine"]
    assert link.counters.opened == 1


def test_a_round_trip_takes_six_python_calls(server, link_to):
    link, calls = link_to(server.url), []
    send(link, ("PING",))
    budget, batch = Budget(BLOCKING, AMPLE), commands(("MGET", "k"))
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        replies = drive(link.send(budget, batch))
    finally:
        sys.setprofile(None)
    calls.remove("drive")
    assert replies == [[None]]
    assert len(calls) <= 6, calls


def test_an_empty_batch_needs_no_server(server, link_to):
    server.kill()
    link = link_to(server.url)
    assert send(link) == []
    assert link.group([b"a", b"b"]) == [[0, 1]]
