import random

import pytest
from cachetools import LRUCache

from tiered import Cache


@pytest.fixture
def open_items():
    with Cache("memory://") as cache:
        yield lambda **settings: cache.namespace("items", tiers="local", **settings)


def test_the_least_recently_used_entry_goes_first(open_items):
    items = open_items(local_size=3)
    for key in "abc":
        items.set(key, key)
    items.get("a")
    items.set("d", "d")
    assert list(items.get_many(list("abcd"))) == ["a", "c", "d"]
    assert items.stats().evictions == 1


def test_bytes_are_bounded_and_an_oversized_value_evicts_nothing(open_items):
    items = open_items(local_bytes="100kB")
    for key in range(50):
        items.set(key, random.Random(key).randbytes(10_000))
    kept = items.get_many(range(50))
    assert 8 <= len(kept) <= 10
    assert items.stats().local_bytes <= 100_000
    items.set("huge", bytes(200_000))
    assert items.get("huge") is None
    assert items.get_many(range(50)) == kept


def test_a_flood_of_absents_leaves_the_values_and_stays_bounded(open_items):
    items = open_items(local_size=100)
    items.get_many(range(100), lambda keys: dict.fromkeys(keys, "value"))
    items.get_many(range(100, 5000), lambda keys: {})
    assert len(items.get_many(range(100))) == 100
    assert items.stats().local_entries == 110
    assert len(items._space.local.index) == 110


@pytest.mark.parametrize("trace", ["zipf", "scan"])
def test_the_hit_ratio_is_no_worse_than_an_exact_lru(open_items, trace):
    rng = random.Random(1)
    keys = rng.choices(range(5000), [1 / rank for rank in range(1, 5001)], k=20_000)
    if trace == "scan":
        for start in range(0, 20_000, 4000):
            keys[start : start + 800] = range(10_000 + start, 10_800 + start)
    items, exact, exact_hits = open_items(local_size=500), LRUCache(500), 0
    for key in keys:
        items.get_or_load(key, str)
        exact_hits += exact.get(key, False)
        exact[key] = True
    assert items.stats().hit_ratio > exact_hits / len(keys) - 0.01


def test_a_hit_takes_no_lock_and_starts_no_flow(open_items, monkeypatch):
    items = open_items()
    cached = items.cached(lambda id: "value")
    cached(1)
    items._space.local.open_until = float("inf")
    monkeypatch.setattr("tiered._api.namespace.Request", None)
    assert cached(1) == items.get(1) == items.get_or_load(1, None) == "value"
    assert items.stats().local_hits == 3
