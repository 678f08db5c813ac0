"""Publishes, heartbeats and floors where there are many nodes or namespaces."""

import socket
from contextlib import ExitStack

import probe
import pytest
from support import eventually, fill

from tiered._store import events, protocol

META, CHANNEL = "tiered::{tiered}meta", "tiered::0"
KEYS = range(20)


def calls(server, command):
    line = server.info("INFO", "commandstats").get(f"cmdstat_{command}", "calls=0,")
    return int(line.partition(",")[0].removeprefix("calls="))


@pytest.fixture
def crowd(server):
    """Adds subscribers that do nothing."""

    def add(count):
        for _ in range(count):
            each = stack.enter_context(socket.create_connection((server.host, server.port)))
            each.sendall(f"SUBSCRIBE {CHANNEL}\r\n".encode())
            each.recv(100)

    with ExitStack() as stack:
        yield add


def subscribed(cache):
    eventually(lambda: cache.catch_up() and probe.is_subscribed(cache))
    assert cache.catch_up()
    return cache


def hold_back(server, write):
    """Do the write just before a publish is due. Its caller has stopped all heartbeats."""

    def is_held():
        seconds, microseconds = map(int, server.call("TIME"))
        due = (seconds + microseconds / 1e6 + protocol.LONGEST_GAP) * events.POSITIONS_A_SECOND
        server.call("HSET", META, "due", int(due))
        assert write()
        return server.call("HEXISTS", META, "held")

    eventually(is_held)


def test_a_small_fleet_hears_each_event_at_once(server, node, crowd):
    items = subscribed(node(server.url)).namespace("items")
    crowd(protocol.LARGE_FLEET - 2)
    before = calls(server, "publish")
    assert all(map(items.invalidate, range(300)))
    assert calls(server, "publish") - before == 300


def test_a_large_fleet_hears_many_events_in_one_message(server, node, crowd):
    writer, reader = subscribed(node(server.url)), subscribed(node(server.url))
    fill(items := reader.namespace("items"), range(300))
    probe.stop_heartbeats(reader)
    crowd(500)
    before = calls(server, "publish")
    assert all(map(writer.namespace("items").invalidate, range(300)))
    # The writer's heartbeat sends the last.
    eventually(
        lambda: (
            probe.log_cursor(reader) == probe.log_cursor(writer)
            and not probe.holds_locally(items, 299)
        )
    )
    assert calls(server, "publish") - before < 150
    assert not any(probe.holds_locally(items, key) for key in range(300))


def test_release_0_1_takes_a_bundle_for_a_wake_of_no_entry():
    assert events.BUNDLE.startswith(events.WAKE)
    with pytest.raises(UnicodeDecodeError):
        events.BUNDLE.decode()


@pytest.mark.parametrize("what", ["replicated", "writer closes", "writer lives"])
def test_a_held_event_outlasts_a_restart_and_costs_no_other_entry(server, proxy, node, what):
    witness, writer = subscribed(node(proxy.url)), subscribed(node(server.url))
    fill(witness.namespace("items"), KEYS)
    assert witness.catch_up() and writer.catch_up()
    snapshot, epoch = server.snapshot(), probe.epoch(witness)
    resumes = [probe.stop_heartbeats(each) for each in (witness, writer)]
    assert witness.catch_up() and writer.catch_up()
    hold_back(server, lambda: writer.namespace("items").invalidate(1))
    if what == "replicated":
        snapshot = server.snapshot()
    elif what == "writer closes":
        writer.close()
        eventually(lambda: not probe.holds_locally(witness.namespace("items"), 1))
    server.restart(snapshot)
    for resume in resumes[: 2 if what == "writer lives" else 1]:
        resume()
    for cache in (witness, writer)[: 2 if what == "writer lives" else 1]:
        eventually(lambda cache=cache: cache.catch_up() and probe.epoch(cache) != epoch)
        eventually(lambda cache=cache: probe.has_vouched(cache) and not cache.health().pending)
    for cache in witness, node(server.url):
        assert cache.catch_up()
        assert {*cache.namespace("items").get_many(KEYS)} == {*KEYS} - {1}


def test_a_held_event_outlasts_the_eviction_of_meta(server, node, crowd):
    cache, writer = subscribed(node(server.url)), subscribed(node(server.url))
    fill(items := cache.namespace("items"), KEYS)
    crowd(protocol.LARGE_FLEET)
    epoch, (resume, _) = probe.epoch(cache), map(probe.stop_heartbeats, (cache, writer))
    assert cache.catch_up() and writer.catch_up()
    hold_back(server, lambda: writer.namespace("items").invalidate(1))
    server.call("DEL", META)
    resume()
    eventually(lambda: cache.catch_up() and probe.epoch(cache) != epoch)
    assert items.lookup(1, fresh=True).source is None
    eventually(lambda: probe.has_vouched(cache))
    assert {*node(server.url).namespace("items").get_many(KEYS)} == {*KEYS} - {1}


@pytest.fixture
def polling(server, proxy, node):
    """A node that has begun to poll, and another that checks the server for it."""
    cache, other = subscribed(node(proxy.url)), subscribed(node(server.url))
    fill(cache.namespace("items"), KEYS)

    def polls(count):
        for _ in range(count):
            with proxy.hold_request(b"HMGET\r\n") as hold:
                eventually(lambda: other.catch_up() and hold.held)

    polls(1)
    return cache, other, polls


def test_a_heartbeat_with_no_news_is_one_plain_command(proxy, polling):
    cache, _, polls = polling
    scripts = []
    proxy.hold_request(lambda request: scripts.append(request.endswith(b"beat\r\n")))
    polls(5)
    assert sum(scripts) <= 2  # Someone has to give the sign of life.
    assert cache.namespace("items").lookup(1).source == "local"


def test_a_poll_does_not_hide_an_event_that_was_not_heard(proxy, polling):
    cache, other, _ = polling
    proxy.mute(only="subscribers")
    assert other.namespace("items").invalidate(1)
    eventually(lambda: other.catch_up() and not probe.holds_locally(cache.namespace("items"), 1), 2)


def test_a_heartbeat_that_is_behind_fetches_no_floors(server, proxy, node):
    cache, writer = subscribed(node(proxy.url)), subscribed(node(server.url))
    proxy.mute(only="subscribers")
    floors = proxy.hold_reply(b"floor:")
    assert writer.namespace("items").clear() and cache.catch_up()
    assert not floors.held


@pytest.mark.parametrize("field", ["floor:2tenant-%d", "follow:{tenant-%d}"])
def test_floors_are_pruned_and_nothing_cleared_comes_back(server, node, field):
    running = subscribed(node(server.url, redis_timeout=5))
    fill(running.namespace("cleared"), [1])
    assert running.namespace("cleared").clear() and running.namespace("items").invalidate(0)
    assert running.catch_up()
    _, position, _ = probe.log_cursor(running)
    many = dict.fromkeys((field % n for n in range(protocol.MAX_GROUP_FLOORS)), position)
    server.client().hset(META, mapping=many)
    fill(running.namespace("items"), [1])
    newcomer = node(server.url, redis_timeout=5)
    for cache in newcomer, running:
        assert cache.catch_up() and cache.health().state == "ok"
        assert cache.namespace("cleared").get(1) is None
        assert cache.namespace("items").get(1) == "old"
    assert server.call("HLEN", META) < protocol.MAX_GROUP_FLOORS / 2 + 100
    assert not server.call("HEXISTS", META, "floor:2cleared")
