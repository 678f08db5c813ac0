from contextvars import ContextVar
from dataclasses import dataclass

import probe
import pytest
from support import eventually

from tiered import Bloom, SignedPickle


@pytest.fixture
def fleet(make_node, operator, quick_reports):
    """Opens one namespace on nodes of those names, and waits until they are listed."""

    def open_on(*names, **settings):
        spaces = [make_node(node_name=name).namespace("prices", **settings) for name in names]
        listed = lambda: {node.name for node in operator.nodes() if node.stats}  # noqa: E731
        eventually(lambda: listed() >= set(names))
        return spaces

    return open_on


def copies(found):
    return {each["node"]: (each["state"], each.get("same")) for each in found["copies"]}


def test_copies_that_agree(fleet, tiered):
    a, b, _ = fleet("a", "b", "c", tags=lambda key, value: ["tea"])
    for prices in a, b:
        prices.get_or_load(7, lambda _: {"sizes": {"s", "m"}, "rate": float("nan")})
    ran = tiered("why", "prices", 7, "--json")
    found = ran.json
    assert (ran.status, found["agree"], found["redis"]["tags"]) == (0, True, ["tea"])
    assert copies(found) == {"a": ("live", True), "b": ("live", True), "c": ("none", None)}
    assert "All that is served agrees." in tiered("why", "prices", 7).out


def test_an_old_price_that_redis_no_longer_holds(fleet, tiered, server):
    a, b = fleet("a", "b")
    a.get_or_load(7, lambda _: 1200)
    server.call("DEL", "shop:prices:7")
    out = tiered("why", "prices", 7).out
    assert "Redis does not serve 7, but the local tier of a does." in out
    assert "a holds 1200" in out
    b.get_or_load(7, lambda _: 1000)
    found = tiered("why", "prices", 7, "--json").json
    assert copies(found) == {"a": ("live", False), "b": ("live", True)}
    assert (found["agree"], found["redis"]["value"]) == (False, 1000)
    assert found["verdict"][0] == "The copy of 7 on a differs from Redis's entry."


def test_local_values_are_compared_without_leaving_their_nodes(fleet, tiered, server):
    for prices, value in zip(fleet("a", "b", tiers="local"), ("secret", "other"), strict=True):
        prices.get_or_load(7, lambda _, value=value: value)
        prices.get_or_load(8, str)
    assert "The copies of 7 on a, b differ from each other." in tiered("why", "prices", 7).out
    assert tiered("why", "prices", 8, "--json").json["agree"]
    client = server.client()
    assert [name for name in client.keys("*answer*") if b"secret" in client.get(name)] == []


@dataclass
class Row:
    id: int
    price: int

    def __eq__(self, other):
        return self.id == other.id


def test_values_of_any_codec_are_compared_by_what_they_hold(fleet, tiered, server):
    a, b = fleet("a", "b", codec=SignedPickle("secret"))
    a.get_or_load(7, lambda _: Row(7, 12))
    server.call("DEL", "shop:prices:7")
    b.get_or_load(7, lambda _: Row(7, 10))
    found = tiered("why", "prices", 7, "--json").json
    assert copies(found) == {"a": ("live", False), "b": ("live", True)}


def test_the_invalidations_of_the_key_its_tags_and_its_inputs(fleet, make_node, tiered):
    [prices] = fleet("web")
    with make_node(node_name="cron") as cron:
        cron.namespace("prices").invalidate_many([7, 8])
        cron.invalidate_tags("tea", "coffee")
        cron.namespace("rates").invalidate_many(["eur", "usd"])
        cron.namespace("users").clear()
    assert tiered("clear", "prices").status == 0
    rates = (cache := make_node()).namespace("rates")
    tagged = cache.namespace("prices", tags=lambda key, value: ["tea"])
    tagged.get_or_load(7, lambda _: rates.get_or_load("eur", str))
    found = tiered("why", "prices", 7, "--json").json
    assert [(e["node"].split("@")[0], e["kind"], e["name"]) for e in found["invalidations"]] == [
        ("operator", "clear", None),
        ("cron", "key", "eur"),
        ("cron", "tag", "tea"),
        ("cron", "key", "7"),
    ]
    assert all(0 <= each["age"] < 60 for each in found["invalidations"])
    assert "inputs   rates eur" in tiered("why", "prices", 7).out
    assert prices.get(7) == "eur"


def test_variants_are_shown_and_can_be_pasted(fleet, tiered):
    language = ContextVar("language")
    [prices] = fleet("web", vary_by=language.get)
    for each in "de", "fr":
        language.set(each)
        prices.get_or_load(7, lambda _: language.get())
        prices.get_or_load(77, str)
    variants = tiered("why", "prices", 7, "--json").json["variants"]
    assert [(v["key"], v["redis"]["value"], copies(v)) for v in variants] == [
        ("7%@de", "de", {"web": ("live", True)}),
        ("7%@fr", "fr", {"web": ("live", True)}),
    ]
    assert tiered("inspect", "prices", "7%@de").status == 0
    assert tiered("invalidate", "prices", "7%@de").status == 0
    assert "its key was invalidated" in tiered("inspect", "prices", "7%@fr").out
    assert "the next read goes to the loader" in tiered("why", "prices", 7).out


def test_the_context_that_a_loader_read_is_explained_and_can_be_pasted(make_node, tiered):
    cache, language = make_node(), ContextVar("language")
    names, pages = cache.namespace("names", vary_by=language.get), cache.namespace("pages")

    def render(_):
        token = language.set(language.get("en"))
        try:
            return names.get_or_load(1, lambda _: language.get())
        finally:
            language.reset(token)

    token = language.set("de")
    pages.get_or_load(7, render)
    language.reset(token)
    pages.get_or_load(7, render)
    eventually(lambda: "context  de (vary_by of names)" in tiered("why", "pages", 7).out)
    keys = tiered("keys", "pages").out.split()
    assert len(keys) == 2
    found = [tiered("why", "pages", key, "--json").json for key in keys]
    assert {(f["contexts"][0]["context"], f["redis"]["value"]) for f in found} == {
        ("de", "de"),
        (None, "en"),
    }
    assert tiered("invalidate", "pages", keys[0]).status == 0
    assert tiered("keys", "pages").out == ""


def test_an_input_of_another_version_ends_an_entry_once_no_node_reads_that(make_node, tiered):
    def release(version):
        cache = make_node(node_name=version)
        rates, prices = cache.namespace("rates", version=version), cache.namespace("prices")
        listed = lambda: tiered("status", "--json").json["nodes"]  # noqa: E731
        eventually(lambda: any(n["name"] == version and len(n["namespaces"]) > 1 for n in listed()))
        return cache, rates, prices

    old, rates, prices = release("1")
    prices.get_or_load(7, lambda _: rates.get_or_load("eur", str))
    _, _, prices = release("2")
    found = tiered("why", "prices", 7, "--json").json["redis"]
    assert (found["state"], found["inputs"]) == ("live", [{"namespace": "rates", "key": "eur"}])
    old.close()
    assert "gone: its input rates was of another version" in tiered("why", "prices", 7).out
    assert prices.get(7) is None


def test_a_counter_is_shown_with_all_its_increments(fleet, tiered):
    [prices] = fleet("web")
    assert [prices.incr("sold", 2) for _ in range(5)][-1] == 10
    found = tiered("why", "prices", "sold", "--json").json
    assert found["redis"]["value"] == tiered("inspect", "prices", "sold", "--json").json["value"]
    assert found["redis"]["value"] == 10
    assert [line.split(":")[0] for line in found["verdict"]] == ["sold is a counter"]


def test_the_log_names_each_kind_of_call_and_marks_a_delay(make_node, tiered, proxy):
    cache = make_node(proxy.url)
    prices = cache.namespace("prices")
    assert all((prices.set(1, 1), prices.add(2, 1), prices.touch(2, 60), prices.incr(3)))
    assert prices.delete(1) and prices.invalidate(4)
    proxy.refuse()
    assert not prices.invalidate(5)
    proxy.heal()
    eventually(lambda: not cache.health().pending)
    *prompt, late = (line.split("  ")[2] for line in tiered("tail", "--no-follow").out.splitlines())
    assert prompt == ["set", "add", "touch", "incr", "delete", "invalidate"]
    assert late.startswith("invalidate, delayed by ")


def test_what_could_not_be_compared_is_not_said_to_agree(fleet, make_node, tiered):
    [old], _ = fleet("old", version="1"), fleet("new", version="2")
    old.get_or_load(7, lambda _: 1200)
    with make_node() as writer:
        writer.namespace("prices", version="2").get_or_load(7, lambda _: 1000)
    out = tiered("why", "prices", 7).out
    assert "The copy of 7 on old could not be compared." in out
    assert "All that is served agrees" not in out


def test_a_bypass_comes_first_in_the_verdict(fleet, tiered):
    [prices] = fleet("web")
    prices.set(7, 1200)
    assert tiered("bypass", "prices", "--for", "1m").status == 0
    assert tiered("why", "prices", 7).out.startswith("The namespace is bypassed on web")


def test_a_filter_that_turns_the_key_away(fleet, tiered):
    [prices] = fleet("web", bloom=Bloom(lambda: [1], capacity=1000))
    assert prices.bloom.wait_ready(30)
    assert "The Bloom filter of web turns the key away" in tiered("why", "prices", 7).out


def test_nodes_that_cannot_answer_are_named(make_node, operator, tiered, monkeypatch):
    monkeypatch.setattr("tiered._tools.operator.operator.ANSWER_PATIENCE", 0.05)
    cache = make_node(node_name="cut off")
    cache.namespace("prices")
    eventually(lambda: [node for node in operator.nodes() if node.stats])
    probe.cut_off(cache)
    found = tiered("why", "prices", 7, "--json").json
    assert copies(found) == {"cut off": ("silent", None)}
    assert found["verdict"][-1] == "Nothing is known of 1 node: cut off."


def test_the_history_and_the_entry_outlast_a_restart(fleet, tiered, server):
    [prices] = fleet("web")
    prices.set(7, 1200)
    server.restart(server.snapshot())

    def told():
        found = tiered("why", "prices", 7, "--json").json
        return found.get("redis", {}).get("state") == "live" and found

    eventually(lambda: prices.invalidate(8))
    found = eventually(told)
    assert copies(found) == {"web": ("live", True)}
    assert ("web", False) in [(each["node"], each["again"]) for each in found["invalidations"]]


def test_a_look_at_an_unused_redis_leaves_nothing(tiered, server):
    assert tiered("why", "prices", 7).status == 0
    assert server.call("DBSIZE") == 0
