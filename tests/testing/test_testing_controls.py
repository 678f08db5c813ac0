import asyncio
import subprocess
import sys
import textwrap
import threading
from datetime import UTC, datetime, timedelta

import freezegun
import probe
import pytest
import time_machine

from tiered import Bloom, Cache, testing


@pytest.fixture(params=["memory", "redis"])
def url(request):
    return (
        "memory://controls" if request.param == "memory" else request.getfixturevalue("server").url
    )


def test_reset_forgets_entries_stats_and_the_recovery(url, node):
    cache = node(url)
    items = cache.namespace("items", invalidate_again_after=60)
    cached = items.cached(lambda id: id)
    cached(1)
    cached.invalidate(2)
    with testing.outage(cache):
        pass
    testing.reset(cache)
    assert (cache.stats().reads, cache.health().state) == (0, "ok")
    assert probe.owed_invalidations(cache) == 0
    assert items.get(1) is None
    assert cached(1) == cached(1) == 1
    assert (items.stats().loads, items.stats().local_hits) == (1, 1)


def test_after_a_reset_a_filter_waits_for_the_next_tests_rows(node):
    cache, rows, built = node("memory://filter"), [1], threading.Event()
    items = cache.namespace("items", bloom=Bloom(lambda: built.set() or list(rows), capacity=100))
    assert items.bloom.wait_ready(20)
    built.clear()
    testing.reset(cache)
    assert not built.wait(0.1)
    rows.append(2)
    assert items.bloom.wait_ready(20)
    assert [items.lookup(key, str).source for key in (2, 3)] == ["origin", "bloom"]


def test_a_reset_does_not_start_a_build_over(node):
    cache, began, go = node("memory://building"), threading.Event(), threading.Event()
    bloom = Bloom(lambda: began.set() or (go.wait(20) and [1]), capacity=100)
    items = cache.namespace("items", bloom=bloom)
    assert not items.bloom.wait_ready(0)
    assert began.wait(20)
    began.clear()
    threading.Timer(0.05, go.set).start()
    testing.reset(cache)
    assert not began.wait(0.2)


def test_advance_ages_both_tiers(url, node):
    cache = node(url)
    both = cache.namespace("both", ttl="10m", jitter=0)
    shared = cache.namespace("shared", ttl="10m", jitter=0, tiers="redis")
    for _ in range(2):
        for items in (both, shared):
            items.set(1, "value")
        testing.advance(cache, "9m")
        assert [round(items.lookup(1).age / 60) for items in (both, shared)] == [9, 9]
        testing.advance(cache, "2m")
        assert both.get(1) is shared.get(1) is None


def test_advance_sends_the_second_delete(url, node):
    cache = node(url)
    items = cache.namespace("items", invalidate_again_after="1m")
    items.invalidate(1)
    items.get_or_load(1, lambda key: "lagging")
    testing.advance(cache, "61s")
    assert items.get(1) is None


def frozen(moment):
    return freezegun.freeze_time(moment)


def travelling(moment):
    return time_machine.travel(moment, tick=False)


@pytest.mark.parametrize("faked", [frozen, travelling])
@pytest.mark.parametrize("tiers", ["both", "local", "redis"])
def test_memory_follows_a_faked_clock(faked, tiers):
    past = datetime(2001, 1, 1, tzinfo=UTC)
    with faked(past) as clock:
        cache = Cache("memory://")
        items = cache.namespace("items", ttl="1m", jitter=0, tiers=tiers)
        assert items.set(1, "stored")
        assert items.get_or_load(2, lambda key: "loaded") == "loaded"
        clock.move_to(past + timedelta(seconds=55))
        assert items.get_many([1, 2]) == {1: "stored", 2: "loaded"}
        clock.move_to(past + timedelta(seconds=61))
        assert items.get_many([1, 2]) == {}
        items.set(3, "of the past")
    with cache:
        assert items.get(3) is None
        items.set(4, "of the present")
        with faked(past):
            assert items.get(4) == "of the present"
        assert tiers == "local" or items.get(4) == "of the present"
        assert cache.health().state == "ok"


def test_outage(url, node):
    cache, other = node(url), node(url)
    items = cache.namespace("items", outage_refresh_rate=0, stale_ttl="1h")
    items.set(1, "kept")
    other.namespace("items").set(2, "old")
    with testing.outage(cache):
        with testing.outage(cache):
            pass
        assert cache.health().state == "outage"
        assert items.invalidate(2) is False
        testing.advance(cache, "30m")
        assert items.lookup(1, str).stale
        testing.advance(cache, "31m")
        assert items.lookup(1, str).source == "origin"
    assert (cache.health().state, cache.health().pending) == ("recovering", 0)
    assert other.catch_up()
    assert other.namespace("items").get(2) is None


def test_wait_idle_waits_for_a_background_reload(url, node):
    cache = node(url)
    items = cache.namespace("items", rebuild="background", ttl="1h")
    items.set(1, "old")
    testing.advance(cache, "1h")
    go = threading.Event()
    assert items.get_or_load(1, lambda key: go.wait(20) and "new") == "old"
    with pytest.raises(TimeoutError, match="background reload in namespace 'items'"):
        testing.wait_idle(cache, 0.05)
    go.set()
    testing.wait_idle(cache)
    assert items.get(1) == "new"

    async def load(key):
        await asyncio.sleep(0.05)
        return "newer"

    async def main():
        testing.advance(cache, "1h")
        assert await items.aget_or_load(1, load) == "new"
        await testing.await_idle(cache)

    asyncio.run(main())
    assert items.get(1) == "newer"


def test_a_cache_whose_server_is_gone_resets_and_moves_to_memory(server, node):
    cache = node(server.url)
    items = cache.namespace("items")
    items.set(1, "old")
    server.kill()
    testing.reset(cache)
    assert items.get(1) is None
    testing.use_memory(cache)
    assert (cache.health().state, cache.health().pending) == ("ok", 0)
    assert items.set(1, "new") is True


def test_the_plugin(tmp_path, server):
    (tmp_path / "pytest.ini").write_text("[pytest]\ntiered_memory = true\n")
    source = f"""
        import pytest, redis
        from tiered import Cache

        cache = Cache("{server.url}")
        items = cache.namespace("items")

        items.set(0, "at import")

        def test_a_later_cache_is_of_the_same_fleet():
            later = Cache("{server.url}").namespace("items")
            assert later.set(1, "later") and items.get(1) == "later"

        @pytest.fixture(scope="session", autouse=True)
        def seed():
            items.set(1, "seed")

        @pytest.mark.parametrize("value", "ab")
        def test_each_starts_empty(value):
            assert items.get_or_load(1, lambda key: value) == value
            assert items.invalidate(2)
            with Cache("{server.url}") as own:
                assert own.namespace("own").get_or_load(1, lambda key: value) == value

        def test_fixtures(tiered_cache, tiered_redis_url):
            assert tiered_cache.catch_up()
            with Cache(tiered_redis_url, redis_timeout=10) as real:
                assert real.namespace("items").set(1, "real")
            assert redis.from_url(tiered_redis_url).keys("*items*")
    """
    (tmp_path / "test_user.py").write_text(textwrap.dedent(source))
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "4 passed" in run.stdout, run.stdout
    assert server.call("KEYS", "*") == []
