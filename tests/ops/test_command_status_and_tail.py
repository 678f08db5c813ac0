import dataclasses
import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime

import probe
import pytest
from support import eventually

from tiered._store.events import Kind
from tiered._tools.operator import invalidations


@contextmanager
def running(url, *arguments):
    words = [sys.executable, "-m", "tiered", *arguments, "--url", url, "--prefix", "shop"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A test run in the background of a shell ignores SIGINT, and so would its children.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(words, text=True, **pipes) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            yield process
        finally:
            process.kill()


def test_status_adds_up_the_nodes(make_node, tiered):
    first, second = (make_node(node_name=name).namespace("products") for name in "ab")
    for products in (first, first, first, second):
        products.get_or_load(1, str)

    def reads():
        return tiered("status", "--json").json["namespaces"].get("products", {}).get("reads")

    eventually(lambda: reads() == 4)
    ran = tiered("status", "--json", "--check")
    nodes, products = ran.json["nodes"], ran.json["namespaces"]["products"]
    assert (ran.status, ran.json["version"], ran.json["differences"]) == (0, 1, [])
    assert [(n["name"], n["state"], n["lag"], n["pending"], n["reads"]) for n in nodes] == [
        ("a", "ok", 0, 0, 3),
        ("b", "ok", 0, 0, 1),
    ]
    assert (products["nodes"], products["hit_ratio"], products["loads"]) == (2, 0.75, 1)
    [row] = [line for line in tiered("status", "--totals").out.splitlines() if "products" in line]
    assert " ".join(row.split()) == "products 4 1 75.0% 0 50.0% 25.0% 0.0% 0.0% 1 -"


def test_status_names_the_settings_that_differ(make_node, tiered):
    for name, ttl in (("a", "30m"), ("b", "5m"), ("c", 1800)):
        cache = make_node(node_name=name, recovery=7 if name == "c" else 0, started=False)
        cache.namespace("products", ttl=ttl)
        cache.namespace("users", tags=lambda key, value: ())
        cache.namespace(f"only on {name}", ttl=ttl)
        cache.catch_up()
    eventually(lambda: "3 nodes" in tiered("status").out)
    found = tiered("status", "--json").json["differences"]
    assert [(each["namespace"], each["setting"]) for each in found] == [
        (None, "recovery"),
        ("products", "ttl"),
    ]
    assert "products ttl: 30m on a, c; 5m on b\n" in tiered("status").out
    assert (tiered("status").status, tiered("status", "--check").status) == (0, 1)


def test_status_compares_the_types_that_annotations_give(make_node, tiered):
    spaces = {name: make_node(node_name=name).namespace("products") for name in "abc"}
    eventually(lambda: tiered("status", "--json").json["namespaces"].get("products"))
    for name, fields in (("a", [("id", int)]), ("b", [("id", int), ("price", int)])):

        def product(id):
            return None

        product.__annotations__["return"] = dataclasses.make_dataclass("Product", fields)
        spaces[name].cached(product)
    [found] = eventually(lambda: tiered("status", "--json").json["differences"])
    assert found["setting"] == "type"
    assert sorted(each["nodes"] for each in found["values"]) == [["a"], ["b"]]
    assert all("Product (fields " in each["value"] for each in found["values"])


def test_status_shows_trouble_in_text_that_is_safe(make_node, tiered, operator):
    assert (tiered("status").status, tiered("status", "--check").status) == (0, 1)
    cache = make_node(allow_drills=True, node_name="web")
    operator.start_drill(eventually(operator.nodes), 600)
    eventually(lambda: cache.health().state == "outage")
    probe.cut_off(cache, "\x1b[2J")
    cache.namespace("products").invalidate_many([1, 2])
    eventually(lambda: tiered("status", "--json").json["nodes"][0]["pending"] == 2)
    ran = tiered("status", "--check")
    assert (ran.status, "outage" in ran.out, "\\x1b[2J" in ran.out) == (1, True, True)


def test_status_says_when_it_cannot_compare_settings(make_node, tiered, server):
    make_node(node_name="web")
    eventually(lambda: "1 node" in tiered("status").out)
    server.call("DEL", *server.call("KEYS", "*profile*"))
    assert "settings of web" in tiered("status").err


def test_watch_gives_rates_and_outlasts_an_outage(make_node, proxy, quick_reports):
    products = make_node().namespace("products")
    with running(proxy.url, "status", "--watch", "50ms", "--json") as watch:
        frames = map(json.loads, watch.stdout)
        for frame in frames:
            products.get(1)
            if frame["namespaces"].get("products", {}).get("reads_per_second"):
                break
        proxy.refuse()
        assert any("error" in frame for frame in frames)
        proxy.heal()
        assert any(frame.get("nodes") for frame in frames)
        watch.send_signal(signal.SIGINT)
        assert (watch.communicate()[1], watch.returncode) == ("", 130)


def test_tail_shows_each_invalidation_through_an_outage(make_node, operator, proxy, server):
    cache = make_node(node_name="web")
    products = cache.namespace("products")
    products.invalidate("before")
    eventually(operator.nodes)
    with running(proxy.url, "tail", "products", "--json", "--limit", "5") as process:
        assert any("following" in line for line in process.stderr)
        products.invalidate_many([1, ("eu", 7)])
        cache.namespace("users").invalidate(1)
        operator.bypass("users", 60)
        lines = [process.stdout.readline() for _ in range(2)]
        proxy.refuse()
        assert "waiting for Redis" in process.stderr.readline()
        cache.invalidate_tags("sale")
        products.clear(absent_only=True)
        products.clear()
        proxy.heal()
        lines += process.stdout
        assert process.wait() == 0
    assert [(e["kind"], e["namespace"], e["name"]) for e in map(json.loads, lines)] == [
        ("key", "products", "1"),
        ("key", "products", "(eu,7)"),
        ("tag", None, "sale"),
        ("clear_absent", "products", None),
        ("clear", "products", None),
    ]
    assert json.loads(lines[0])["node"] == "web"


def test_tail_says_what_it_missed(operator, server):
    def invalidate(key):
        operator.invalidate([(Kind.KEY, "products", key)])

    invalidate("before")
    told = []
    followed = invalidations.follow(operator, operator.page().head, float("inf"), told.append)
    for key in "abc":
        invalidate(key)
    server.call("XTRIM", "shop::{shop}log", "MAXLEN", 1)
    assert next(followed).target[2] == "c"
    assert "2 events left the log" in told[-1]
    server.call("FLUSHALL")
    invalidate("after")
    assert any(each.target[2] == "after" for each in followed)
    assert "a new log began" in told[-1]


def test_tail_shows_the_past_with_its_times_and_its_nodes(make_node, tiered, server):
    def past(*options):
        lines = tiered("tail", "--no-follow", "--json", *options).out.splitlines()
        return list(map(json.loads, lines))

    with make_node(node_name="cron") as cache:
        products = cache.namespace("products")
        for key in range(1200):
            products.invalidate(key)
        cache.namespace("users").invalidate("ann")
    assert [each["name"] for each in past()] == [*map(str, range(1200)), "ann"]
    [before, last] = past("products", "--last", 2)
    assert (before["name"], last["name"], last["node"]) == ("1198", "1199", "cron")
    assert datetime.fromisoformat(last["time"]).timestamp() == pytest.approx(time.time(), abs=60)

    # As if the first two were an hour old, and 0.1.0 had written the third.
    log = "shop::{shop}log"
    with server.client() as client:
        events = client.xrange(log, "1")[1:5]  # After the epoch's start.
        client.delete(log)
        for (position, fields), age in zip(events, (3600, 3600, None, 0), strict=True):
            timed = {} if age is None else {b"t": f"{time.time() - age:.6f}"}
            client.xadd(log, {b"e": fields[b"e"], **timed}, position)
        client.hset("shop::{shop}meta", "head", position.partition(b"-")[0])
    assert [(e["name"], bool(e["time"])) for e in past("--since", "10m")] == [
        ("2", False),
        ("3", True),
    ]
    assert "(no time)" in tiered("tail", "--last", 2, "--for", "1ms").out
