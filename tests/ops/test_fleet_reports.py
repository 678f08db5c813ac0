import os
import socket
import subprocess
import sys

import msgspec
import probe
import pytest
from support import eventually

from tiered import SignedPickle
from tiered._fleet import messages
from tiered._fleet.messages import Report
from tiered._rig import RedisServer
from tiered._tools.operator.operator import Operator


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


def test_a_node_that_falls_silent_is_no_longer_live(make_node, operator, proxy, monkeypatch):
    probe.tune(monkeypatch, idle_report_interval=0.01, report_interval=0.01)
    probe.tune(monkeypatch, report_lifetime=0.3)
    make_node(node_name="stays")
    make_node(proxy.url, node_name="goes")
    eventually(lambda: names(operator) == ["goes", "stays"])
    proxy.refuse()
    eventually(lambda: names(operator) == ["stays"])


EXITS = """
import multiprocessing, sys, time, tiered
from tiered._tools.operator.operator import Operator
def use(name):
    global cache
    (cache := tiered.Cache(sys.argv[1], prefix="shop", node_name=name)).namespace("items").get(1)
    with Operator(sys.argv[1], "shop") as operator:
        while name not in [node.name for node in operator.nodes()]:
            time.sleep(0.01)
worker = multiprocessing.get_context("fork").Process(target=use, args=["worker"])
worker.start(), worker.join(), use("main")
"""


def test_a_process_that_ends_without_closing_has_left_and_is_not_lost(server, operator):
    subprocess.run([sys.executable, "-c", EXITS, server.url], check=True, timeout=30)
    assert [node.state for node in operator.reports()] == ["left", "left"]


def test_reports_and_settings_return_after_redis_is_emptied(make_node, operator, server):
    make_node(node_name="a")
    eventually(operator.nodes)
    server.call("FLUSHALL")
    assert operator.profiles(eventually(operator.nodes))


def test_an_idle_node_reports_rarely_and_briefly(make_node, monkeypatch):
    cache = make_node(started=False)
    for number in range(20):
        cache.namespace(f"space{number}")
    settings, *reports = probe.sizes_posted(monkeypatch, cache, heartbeats=120, seconds_apart=0.25)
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


def test_thousands_of_namespaces_cost_no_more_than_hundreds(make_node, tiered, operator, server):
    def report():
        return next(iter(operator.nodes()), None)

    def open_tenants(numbers):
        for number in numbers:
            cache.namespace(f"tenant{number}").get(1)
        eventually(lambda: report() and report().unlisted == numbers.stop + 1 - 256)

    cache = make_node(node_name="web")
    cache.namespace("own", ttl="1h").get_many(range(5))
    open_tenants(range(1000))
    profile = report().profile
    open_tenants(range(1000, 1500))
    eventually(lambda: tiered("status", "--json").json["nodes"][0]["reads"] == 1505)
    assert report().profile == profile
    assert server.call("STRLEN", f"shop::{{shop}}blob:profile:{profile}") < 30_000
    assert server.call("HSTRLEN", "shop::{shop}reports", report().id) < 20_000
    assert "1,245 more are left out" in tiered("status").err

    cache.namespace("tenant1400").get_many(range(9))
    eventually(lambda: "tenant1400" in report().stats)
    assert "tenant1300" not in report().stats
    ran = tiered("bypass", "tenant1300", "--for", "1m")
    assert (ran.err, "1 node confirmed" in ran.out) == ("", True)
    eventually(lambda: tiered("status", "--json").json["nodes"][0]["reads"] == 1514)

    make_node(node_name="other").namespace("tenant1400", ttl="7m")
    [found] = eventually(lambda: tiered("status", "--json").json["differences"])
    assert (found["namespace"], found["setting"]) == ("tenant1400", "ttl")
