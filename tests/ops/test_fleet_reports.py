import os
import socket

import msgspec
import pytest
from support import eventually

from tiered import SignedPickle
from tiered._engine.fleet import messages, reporter
from tiered._engine.fleet.messages import Report
from tiered._engine.fleet.operator import Operator
from tiered._rig import RedisServer


def names(operator):
    return [node.name for node in operator.nodes()]


def test_a_node_reports_itself_until_it_closes(make_node, operator, quick_reports):
    cache = make_node()
    products = cache.namespace("products", ttl="1m")
    for _ in range(3):
        products.get_or_load(1, str)
    [node] = eventually(
        lambda: [n for n in operator.nodes() if n.stats.get("products", {}).get("misses")]
    )
    assert node.name == f"{socket.gethostname()}:{os.getpid()}"
    assert (node.state, node.cause, node.pending, node.lag) == ("ok", None, 0, 0)
    eventually(lambda: operator.nodes()[0].stats["products"].get("local_hits") == 2)
    profiles = lambda: operator.profiles(operator.nodes()).values()  # noqa: E731
    assert eventually(lambda: [p.namespaces["products"]["ttl"] for p in profiles() if p.namespaces])
    cache.close()
    assert operator.nodes() == []


def test_a_node_that_falls_silent_drops_off_the_list(make_node, operator, proxy, monkeypatch):
    monkeypatch.setattr(reporter, "IDLE_INTERVAL", 0.01)
    monkeypatch.setattr(reporter, "INTERVAL", 0.01)
    monkeypatch.setattr(reporter, "LIFETIME", 0.3)
    make_node(node_name="stays")
    make_node(proxy.url, node_name="goes")
    eventually(lambda: names(operator) == ["goes", "stays"])
    proxy.refuse()
    eventually(lambda: names(operator) == ["stays"])


def test_reports_and_settings_return_after_redis_is_emptied(make_node, operator, server):
    make_node(node_name="a")
    eventually(operator.nodes)
    server.call("FLUSHALL")
    assert operator.profiles(eventually(operator.nodes))


def test_an_idle_node_reports_rarely_and_briefly(make_node, operator, monkeypatch):
    cache = make_node(started=False)
    node = cache._node
    for number in range(20):
        cache.namespace(f"space{number}")
    now, posts = [node.clock()], []
    monkeypatch.setattr(node, "clock", lambda: now[0])
    monkeypatch.setattr(node, "started", True)

    async def put(call, name, data, seconds):
        posts.append(len(data))

    monkeypatch.setattr(node.store, "put_report", put)
    monkeypatch.setattr(node.store, "put_blob", put)
    idle = reporter.Reporter(node)
    for _ in range(4 * 30):
        operator.run(idle.post, None)
        now[0] += 0.25
    monkeypatch.undo()
    settings, *reports = posts
    assert len(reports) == 10
    assert max(reports) < 500 < settings


def test_nodes_with_equal_settings_store_them_once(make_node, operator, server):
    for name in "abc":
        cache = make_node(node_name=name, started=False)
        cache.namespace("products")
        cache.catch_up()
    eventually(lambda: len(operator.nodes()) == 3)
    assert len(server.call("KEYS", "*profile*")) == 1


def test_no_secret_reaches_redis(make_node):
    with RedisServer(password="hunter2") as server, Operator(server.url, "shop") as operator:
        cache = make_node(server.url, started=False, redis={"password": "hunter2"})
        cache.namespace("sessions", codec=SignedPickle("hunter2"))
        cache.catch_up()
        nodes = eventually(operator.nodes)
        stored = msgspec.json.encode([nodes, operator.profiles(nodes)])
        cache.close()
    assert b"SignedPickle" in stored
    assert b"hunter2" not in stored


def test_a_report_that_redis_refuses_is_no_outage(make_node, server, quick_reports, caplog):
    server.call("SET", "shop::{shop}deadlines", "of another type")
    cache = make_node()
    eventually(lambda: "errorstat_WRONGTYPE" in server.info("INFO", "errorstats"))
    assert cache.catch_up()
    assert (cache.health().state, caplog.records) == ("ok", [])


def test_a_node_that_may_not_subscribe_says_so(make_node, operator, server, quick_reports):
    server.call("ACL", "SETUSER", "deaf", "on", ">secret", "~*", "+@all", "resetchannels")
    make_node(server.url.replace("//", "//deaf:secret@"), started=False).health()
    [node] = eventually(lambda: [each for each in operator.nodes() if each.state == "outage"])
    assert "channel" in node.cause.lower()


@pytest.mark.parametrize(
    "junk", [b"\xc1", b"text", msgspec.msgpack.encode((1, {"id": 7})), b"\x92\x01" + b"\x91" * 9999]
)
def test_junk_is_not_a_node(make_node, operator, junk):
    make_node(node_name="real")
    operator.run(operator.store.put_report, "junk", junk, 60)
    assert eventually(lambda: names(operator)) == ["real"]


def test_a_report_of_another_format_is_left_out(make_node, operator):
    make_node()
    [report] = eventually(operator.nodes)
    assert messages.unpack(msgspec.msgpack.encode((1, report)), Report) == report
    assert messages.unpack(msgspec.msgpack.encode((2, report)), Report) is None
