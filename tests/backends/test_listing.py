"""`keys`, `ttl` and `delete_pattern` of a namespace."""

import threading

import anyio
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import eventually

import tiered
from tiered import testing
from tiered._keys.patterns import Pattern
from tiered._keys.text import key_text

_LETTERS = st.sampled_from("ab:%(#!^-*?[]\\\n")
_PARTS = st.one_of(
    st.sampled_from(["a", "b", ":", "%", "(", "#", "!", "-", "\n", "*", "?"]),
    st.sampled_from(["[ab]", "[^a]", "[a-b]", "[!]", "[!a]", "[^!]", "[\\]]", "[*?]"]),
    _LETTERS.map("\\".__add__),
)


@given(
    keys=st.lists(st.text(_LETTERS, min_size=1, max_size=3), min_size=20, max_size=40),
    patterns=st.lists(st.lists(_PARTS, min_size=1, max_size=3).map("".join), min_size=5),
)
@example(keys=["a" * 150], patterns=["*a" * 12 + "*b"])
def test_a_pattern_matches_what_it_does_in_redis(lasting_server, keys, patterns):
    with lasting_server.client() as client:
        client.mset({f"glob/{key}": 1 for key in keys})
        for pattern in patterns:
            parsed, texts = Pattern(pattern), {key_text(key): key for key in keys}
            ours = {
                texts[t] for t in parsed.among([*texts]) if t.encode().startswith(parsed.prefix)
            }
            theirs = {
                name if isinstance(name, str) else name.decode()
                for name in client.keys(f"glob/{pattern}")
            }
            assert {f"glob/{key}" for key in ours} == theirs, pattern
        client.delete(*(f"glob/{key}" for key in keys))


def test_each_listed_key_finds_its_value(pair):
    a, b = pair()
    keys = [7, "a,{b}:c%41", "é", "", ("eu", 7), "(eu,7)", None, "x" * 300, "x" * 300 + "y"]
    a.set_many({key: index for index, key in enumerate(keys)})
    pair("items2")[0].set("elsewhere", 1)
    assert sorted(map(b.get, b.keys())) == list(range(len(keys)))
    assert (b.keys("a,*"), b.keys("?"), b.keys("nothing")) in [
        (["a,{b}:c%41"], each, []) for each in (["7", "é"], ["é", "7"])
    ]


def test_only_live_values_are_listed(pair, node):
    a, b = pair()
    a.set("cleared", 1)
    a.clear()
    a.set("tagged", 1, tags=["t" * 100])
    a.set("kept", "x" * 1000, tags=["u" * 100])
    a.set("short", 1, ttl=5)
    a.get_or_load("absent", lambda key: None)
    a.incr("count")
    pair.caches[0].invalidate_tags("t" * 100)
    pair.sync()
    node.advance(6)
    assert a.get_or_load("loading", lambda key: sorted(b.keys())) == ["count", "kept"]
    assert [b.ttl(key) for key in ("cleared", "tagged", "short", "absent", "none")] == [0] * 5
    assert b.stats().reads == b.stats().local_entries == 0


def test_the_remaining_ttl(pair, node):
    a, b = pair()
    a.set("k", 1, ttl=100)
    node.advance(40)
    assert 50 < b.ttl("k") <= 60.1
    a.touch("k", 500)
    assert 490 < b.ttl("k") <= 500.1
    a.touch("k", None)
    assert b.ttl("k") is None


def test_many_keys_and_the_async_calls(pair):
    a, b = pair()
    a.set_many({f"{kind}:{number}": number for kind in "ab" for number in range(1500)})

    async def main():
        assert len([key async for key in b.aiter_keys("a:*")]) == 1500
        assert await b.adelete_pattern("*:1???") == 1000
        assert (len(await b.akeys()), await b.attl("a:1000")) == (2000, 0)

    anyio.run(main)
    assert next(a.iter_keys("b*")).startswith("b:")


def test_deleting_reaches_loads_dependents_and_copies_that_redis_has_lost(server, node):
    caches = node(server.url), node(server.url)
    a, b = (cache.namespace("items") for cache in caches)
    pages, loading, deleted = caches[1].namespace("pages"), threading.Event(), threading.Event()
    b.set_many({"user:1": "old", "user:2": "old", "other": "kept"})
    assert pages.get_or_load("page", lambda key: b.get("user:1")) == "old"
    assert a.get("user:1") == "old"
    [evicted] = server.call("KEYS", "*:items:user:1")
    server.call("DEL", evicted)
    slow = threading.Thread(
        target=b.get_or_load, args=("user:3", lambda key: loading.set() or deleted.wait(10))
    )
    slow.start()
    loading.wait(10)
    assert a.delete_pattern("user:*") == 1
    deleted.set()
    slow.join()
    assert caches[1].catch_up()
    assert b.get_many(["user:1", "user:2", "user:3", "other"]) == {"other": "kept"}
    assert pages.get("page") is a.get("user:1") is None


def test_a_long_key_goes_if_it_may_match_unless_it_is_a_lock(pair):
    a, _ = pair()
    tail = "x" * 300 + ":draft"
    a.set_many({f"a:{tail}": 1, f"b:{tail}": 2})
    a.add(f"a:lock{tail}", 3)
    assert (a.keys("a:*:draft"), a.delete_pattern("a:*:draft")) == ([], 1)
    assert sorted(map(a.get, a.keys())) == [2, 3]


def test_all_variants_go(pair):
    tenant = ["a"]
    a, _ = pair(vary_by=lambda: tenant[0])
    for tenant[0] in "ab":
        a.set("k", tenant[0])
    a.delete_pattern("k*")
    assert [a.get("k") for tenant[0] in "ab"] == [None, None]
    with pytest.raises(tiered.ConfigError, match="varies"):
        a.keys()


def test_what_cannot_be_answered_is_refused(join):
    cache = join()
    with pytest.raises(tiered.ConfigError, match="out of Redis"):
        cache.namespace("own", tiers="local").delete_pattern("*")
    items = cache.namespace("items")
    with pytest.raises(TypeError, match="not a bytes"):
        items.keys(b"*")
    items.set("k", 1)
    with testing.outage(cache):
        for call in items.keys, items.ttl, items.delete_pattern:
            with pytest.raises(tiered.Unreachable):
                call("k")
    eventually(lambda: cache.catch_up() and items.keys() == ["k"])


def test_a_user_that_may_not_scan_is_told_and_has_no_outage(server, node):
    server.call("ACL", "SETUSER", "shop", "on", ">pw", "~*", "&*", "+@all", "-scan")
    cache = node(f"redis://shop:pw@{server.address}")
    with pytest.raises(tiered.Unreachable, match="scan"):
        cache.namespace("items").keys()
    assert cache.namespace("items").set("k", 1)
    assert cache.health().state == "ok"
