"""Promise 3: a load that began before an invalidation never answers a read after it."""

import probe
import pytest
from support import eventually

from tiered._store.redis import scripts

WAYS = {
    "invalidate": lambda cache: cache.namespace("items").invalidate(1),
    "clear": lambda cache: cache.namespace("items").clear(),
    "tag": lambda cache: cache.invalidate_tags("t"),
}


def open_items(cache, **settings):
    return cache.namespace("items", tags=lambda key, value: ["t"], **settings)


@pytest.mark.parametrize("way", WAYS)
def test_a_node_that_has_not_heard_cannot_fill_redis(server, proxy, node, caller, origin, way):
    slow, writer = node(proxy.url), node(server.url)
    items = open_items(slow)
    items.get_or_load(0, str)  # So that Redis knows the script.
    fill = proxy.hold_request(lambda request: scripts.SWAP in request and b"old" in request)
    early = caller.start(items.get_or_load, 1, origin.load)
    fill.wait()
    origin.rows[1] = "new"
    assert WAYS[way](writer)
    fill.release()
    assert early.result(20) == "old"
    for reader in (writer, node(server.url)):
        assert caller(reader.namespace("items").get, 1) is None


@pytest.mark.parametrize("tiers", ["both", "local"])
@pytest.mark.parametrize("way", WAYS)
def test_a_node_that_has_heard_does_not_keep_the_result(server, node, caller, origin, way, tiers):
    slow, writer = node(server.url), node(server.url)
    items = open_items(slow, tiers=tiers)
    pause = origin.pause()
    early = caller.start(items.get_or_load, 1, origin.load)
    pause.wait()
    origin.rows[1] = "new"
    assert WAYS[way](writer)
    assert slow.catch_up()
    pause.release()
    assert early.result(20) == "old"
    assert caller(items.get_or_load, 1, origin.load) == "new"


def test_a_refused_fill_is_not_kept_by_a_node_that_has_not_heard(server, node, caller, origin):
    slow, writer = node(server.url), node(server.url)
    items = open_items(slow)
    probe.deafen(slow)
    pause = origin.pause()
    early = caller.start(items.get_or_load, 1, origin.load)
    pause.wait()
    assert writer.namespace("items").invalidate(1)
    pause.release()
    assert early.result(20) == "old"
    assert caller(items.get, 1) is None


def test_a_late_fill_does_not_replace_the_newer_value(server, node, caller, origin):
    slow, quick = (node(server.url).namespace("items") for _ in range(2))
    pause = origin.pause()
    early = caller.start(slow.get_or_load, 1, origin.load)
    pause.wait()
    origin.rows[1] = "new"
    quick.invalidate(1)
    assert caller(quick.get_or_load, 1, origin.load) == "new"
    pause.release()
    early.result(20)
    assert caller(node(server.url).namespace("items").get, 1) == "new"


def test_a_delayed_set_cannot_land_after_a_later_invalidation(server, proxy, node, caller):
    delayed, other = node(proxy.url).namespace("items"), node(server.url).namespace("items")
    fill = proxy.hold_request(b"delayed value")
    write = caller.start(delayed.set, 1, "delayed value")
    fill.wait()
    node.advance(0.3)  # More than a busy machine leaves the node in doubt of the server's time.
    other.invalidate(1)
    fill.release()
    write.result(20)
    assert other.get(1) is None
    eventually(lambda: delayed.get(1) is None)
