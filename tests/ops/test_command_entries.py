import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from servers import ClusterGroup, SentinelGroup
from support import eventually

from tiered import SignedPickle


@dataclass
class Product:
    name: str
    price: Decimal


def states(tiered, namespace="products"):
    listed = tiered("keys", namespace, "--all", "--json").json["keys"]
    return {each["key"]: each["state"] for each in listed}


def test_inspect_shows_an_entry(make_node, tiered):
    products = make_node().namespace("products", ttl="1h", jitter=0)
    value = {"name": "kettle", "since": date(2020, 1, 2), "sizes": (1, float("nan"))}
    products.set(("eu", 7), value, tags=["kitchen"])
    ran = tiered("inspect", "products", "(eu,7)", "--json")
    found = ran.json
    assert (ran.status, found["version"], found["state"]) == (0, 1, "live")
    assert (found["redis_key"], found["tags"]) == ("shop:products:(eu,7)", ["kitchen"])
    assert found["age"] + found["expires_in"] == pytest.approx(3600, abs=1)
    assert found["value"] == {"name": "kettle", "since": repr(value["since"]), "sizes": [1, "nan"]}
    assert repr(value) in tiered("inspect", "products", "('eu', 7)").out


@pytest.mark.parametrize(
    ("settings", "value", "shown"),
    [
        ({"type": Product}, Product("kettle", Decimal("9.50")), "'kettle'"),
        ({"codec": "json"}, {"a": [1]}, "{'a': [1]}"),
        ({"ttl": None}, 10**5000, "too long to print"),
        ({"compress": True}, "compressed " * 10_000, "... (see --full)"),
    ],
    ids=["model", "json", "huge", "long"],
)
def test_inspect_needs_none_of_the_programs_code(make_node, tiered, settings, value, shown):
    make_node().namespace("products", **settings).set(1, value)
    assert shown in tiered("inspect", "products", 1).out
    assert "value" in tiered("inspect", "products", 1, "--json").json


def test_inspect_never_unpickles(make_node, tiered, monkeypatch):
    make_node().namespace("products", codec=SignedPickle("secret")).set(1, [1])
    opened = []
    monkeypatch.setattr(pickle, "loads", opened.append)
    found = tiered("inspect", "products", 1, "--json").json
    assert (found["state"], found["codec"], opened) == ("live", "SignedPickle", [])
    assert "value" not in found


def test_gone_entries_are_told_from_live_ones(make_node, tiered, server):
    cache = make_node()
    products = cache.namespace("products", rebuild="background")
    products.set("cleared", 1)
    products.clear()
    products.set("was absent", None)
    products.set("live", 1, tags=["kept"])
    products.clear(absent_only=True)
    products.set("tagged", 1, tags=["kept", "sale"])
    cache.invalidate_tags("sale")
    products.set("tagged since", 1, tags=["sale"])
    products.set("absent", None)
    products.set("expired", 1, ttl=0.001)
    server.call("SET", "shop:products:junk", "junk")
    assert states(tiered) == {
        "cleared": "gone",
        "was absent": "gone",
        "tagged": "gone",
        "live": "live",
        "tagged since": "live",
        "absent": "absent",
        "expired": "expired",
        "junk": "unreadable",
    }
    assert sorted(tiered("keys", "products").out.splitlines()) == ["live", "tagged since"]
    assert tiered("keys", "products", "--absent").out == "absent\n"
    fresh = make_node().namespace("products")
    for key, state in states(tiered).items():
        served = fresh.lookup(key, fresh=True).source == "redis"
        assert served == (state in ("live", "absent"))
        assert tiered("inspect", "products", key).status == (0 if served else 1)
    assert "the tag sale was invalidated" in tiered("inspect", "products", "tagged").out
    assert tiered("inspect", "products", "never", "--json").json["state"] == "missing"


def test_inputs_are_judged_as_a_node_judges_them(make_node, tiered):
    cache = make_node()
    pages = cache.namespace("pages")
    prices, stock, users, many = map(cache.namespace, ("prices", "stock", "users", "many"))
    loaders = {
        "kept": lambda _: prices.get_or_load(1, str),
        "key": lambda _: prices.get_or_load(2, str),
        "clear": lambda _: stock.get_or_load(1, str),
        "absents": lambda _: [users.get_or_load(1, lambda _: None)],
        "tag": lambda _: prices.get(3),
        "wide": lambda _: len(many.get_many(range(300), lambda keys: dict.fromkeys(keys, 1))),
    }
    prices.set(3, 1, tags=["sale"])
    for key, loader in loaders.items():
        pages.get_or_load(key, loader)
    assert set(states(tiered, "pages").values()) == {"live"}
    prices.invalidate(2)
    stock.clear()
    users.clear(absent_only=True)
    cache.invalidate_tags("sale")
    many.invalidate("another")
    found = {key: tiered("inspect", "pages", key, "--json").json for key in loaders}
    assert {key: each["cause"] for key, each in found.items()} == {
        "kept": None,
        "key": "its input prices 2 was invalidated",
        "clear": "its input stock was cleared",
        "absents": "its input users's absents were cleared",
        "tag": "the tag sale was invalidated",
        "wide": "its input many (any) was invalidated",
    }
    assert (found["tag"]["tags"], found["tag"]["inputs"]) == (
        ["sale"],
        [{"namespace": "prices", "key": "3"}],
    )
    fresh = make_node().namespace("pages")
    assert [key for key in loaders if fresh.get(key) is not None] == ["kept"]


def test_the_live_nodes_version_and_ttl_count(make_node, tiered):
    with make_node() as old:
        old.namespace("products", version=1).set(1, "old")
        old.namespace("users", ttl="1h").get_or_load(1, str)
    assert (states(tiered), states(tiered, "users")) == ({"1": "live"}, {"1": "live"})
    new = make_node()
    products, users = new.namespace("products", version=2), new.namespace("users", ttl="1ms")
    products.set(2, "new")
    eventually(lambda: states(tiered) == {"1": "gone", "2": "live"})
    assert states(tiered, "users") == {"1": "expired"}
    assert (products.get(1), users.get(1)) == (None, None)


def test_entries_of_an_ended_epoch_are_gone(make_node, tiered, server):
    with make_node() as cache:
        cache.namespace("products").set(1, "old")
    server.call("DEL", "shop::{shop}meta")
    assert states(tiered) == {"1": "gone"}
    make_node()
    assert states(tiered) == {"1": "gone"}


def test_stored_values_that_nodes_still_serve_are_live(make_node, tiered, server, proxy):
    with make_node() as cache:
        cache.namespace("products").get_or_load("loaded", str)
        cache.namespace("products").incr("count")
    server.restart(server.snapshot())
    late, products = make_node(proxy.url), make_node().namespace("products")
    assert states(tiered) == {"loaded": "gone", "count": "live"}
    proxy.refuse()
    assert not late.namespace("products").clear()
    time.sleep(0.05)  # More than a node can be wrong about Redis's clock.
    products.set("since", 1)
    proxy.heal()
    eventually(lambda: not late.health().pending)
    assert states(tiered) == {"loaded": "gone", "count": "gone", "since": "live"}
    assert make_node().namespace("products").get_many(["count", "since"]) == {"since": 1}


def test_a_key_that_is_being_loaded_is_not_live(make_node, tiered):
    products, finish = make_node().namespace("products"), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(products.get_or_load, 1, lambda _: finish.wait(30))
        try:
            eventually(lambda: states(tiered) == {"1": "loading"})
            assert tiered("keys", "products").out == ""
        finally:
            finish.set()


def test_what_keys_prints_can_be_pasted_and_is_safe_in_a_terminal(make_node, tiered):
    products = (cache := make_node()).namespace("products")
    keys = [7, -7, "a,b", ("it's", " x", None), "", "\x1b[2J\n\u200b", "é" * 500, "{x}*", "%2C"]
    for key in keys:
        products.set(key, "\x1b]0;title\x07", tags=["\x9b"])
    printed = tiered("keys", "products").out.splitlines()
    assert len(printed) == len(keys)
    for line in printed:
        ran = tiered("inspect", "products", line)
        assert ran.status == 0
        assert (line + ran.out).replace("\n", "").isprintable()
    assert tiered("invalidate", "products", *printed).status == 0
    assert cache.catch_up()
    assert products.get_many(keys) == {}


def test_a_namespaces_name_is_no_pattern(make_node, tiered, server):
    cache = make_node()
    names = ["a*", "ab", "a?", "a[b]", "a\\", "a", "a:b"]
    for number, name in enumerate(names):
        cache.namespace(name).set(number, "value")
    assert [tiered("keys", name).out for name in names] == [f"{n}\n" for n in range(len(names))]
    assert "cmdstat_keys" not in server.info("INFO", "commandstats")


def test_foreign_names_do_no_harm(make_node, tiered, server):
    make_node()
    server.call("SET", b"shop:products:\xff\x1b", "junk")
    server.call("RPUSH", "shop:products:list", "junk")
    assert tiered("keys", "products", "--all").out.split() == ["unreadable", "%FF%1B"]


def test_many_keys_are_listed_once_each_or_up_to_a_limit(make_node, tiered):
    products = make_node().namespace("products")
    products.warm(range(2500), lambda keys: dict.fromkeys(keys, 1))
    assert sorted(map(int, tiered("keys", "products").out.split())) == list(range(2500))
    few = tiered("keys", "products", "--limit", 3, "--json").json
    assert (len(few["keys"]), few["complete"]) == (3, False)


def test_a_namespace_that_keeps_nothing_in_redis_is_pointed_out(make_node, tiered):
    make_node().namespace("products", tiers="local").set(1, 1)
    eventually(lambda: 'tiers = "local"' in tiered("inspect", "products", 1).err)


@pytest.mark.parametrize("group", [SentinelGroup, ClusterGroup])
def test_the_commands_work_on_a_group_of_servers(group, make_node, command, quick_reports):
    with group() as servers, make_node(servers.url, node_name="web") as cache:
        fleet = ("--url", servers.url, "--prefix", "shop")
        products = cache.namespace("products")
        products.warm(range(50), lambda keys: dict.fromkeys(keys, 1))
        eventually(lambda: "products" in command("status", *fleet).out)
        assert command("invalidate", "products", 0, *fleet).status == 0
        listed = command("keys", "products", *fleet).out.split()
        assert sorted(map(int, listed)) == list(range(1, 50))
        assert command("inspect", "products", 1, *fleet).status == 0
        assert "1 node confirmed" in command("bypass", "products", "--for", "1m", *fleet).out
        eventually(lambda: "--prefix shop" in command("status", "--url", servers.url).err)
        if group is ClusterGroup:
            dead = next(s for s in servers.shards if s is not servers.shard_of("{shop}"))
            key = next(k for k in range(1, 50) if servers.shard_of(f"shop:products:{k}") is dead)
            cache.close()
            dead.kill()
            assert command("keys", "products", *fleet).status == 1
            assert command("invalidate", "products", key, *fleet).status == 1
