"""What one release stored, the other opens once the first is gone."""

import pytest
from support import eventually


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    return request.param


def test_values_of_every_codec(old, new, server):
    old.start(server.url)("store_samples()")
    old("stop()")
    assert new.start(server.url)("lost_samples()") == []


def test_entries_under_every_kind_of_key(both, server):
    first, second = both
    reads = (
        "[[items.get_or_load(key, load) for key in KEYS], product(7), Shop().price(7),"
        " run(awaited(None, 7)), untyped('a', b=1), pages.get_or_load(7, load)]"
    )
    stored = first.start(server.url)(reads)
    first("items.get_or_load('absent', lambda key: None)")
    first("stop()")
    second.start(server.url)("origin.update(row='reloaded')")
    assert second(reads) == stored
    assert second("items.get_or_load('absent', load)") is None


def test_the_log_still_ends_what_it_ended(both, server):
    first, second = both
    first.start(server.url)
    first("[ns.get_or_load(key, load) for ns in (items, pages) for key in (1, 2)]")
    assert first("cache.invalidate_tags(('page', 1)) and items.clear()")
    first("items.set(2, 'later')")
    first("stop()")
    left = second.start(server.url)("items.get_many([1, 2]), pages.get_many([1, 2])")
    assert left == ({2: "later"}, {2: "old"})


def test_a_bloom_snapshot_and_the_log_behind_it(both, server):
    first, second = both
    first.start(server.url)("table.extend(KEYS)")
    assert first("guarded.bloom.wait_ready(30) and guarded.invalidate(5000)")
    first("stop()")
    assert second.start(server.url)("guarded.bloom.wait_ready(30), scans") == (True, [])
    assert second("{guarded.get_or_load(key, load) for key in [*table, *KEYS, 5000]}") == {"old"}
    assert second("guarded.lookup(6000, load).source") == "bloom"


def test_a_saved_bloom_filter(both, server):
    first, second = both
    empty = "tiered.BloomFilter(1000, 0.001)"
    saved = first.start(server.url)(f"(bloom := {empty}).update(KEYS) or bloom.to_bytes()")
    opened = f"tiered.BloomFilter.from_bytes({saved!r})"
    *added, other = second.start(server.url)(f"{opened}.contains_many([*KEYS, 'other'])")
    assert all(added) and not other


@pytest.mark.parametrize("site", ["sqlalchemy_site", "django_site"])
def test_outbox_rows_of_a_writer_that_never_reached_redis(site, both, server, proxy, tmp_path):
    writer, relay = both
    database = str(tmp_path / "shop.db")
    relay.start(server.url)
    relay("[cache.namespace(n).set(k, 'old') for n in ('items', 'pages', 'lists') for k in (1, 2)]")
    proxy.refuse()
    writer.start(proxy.url, site, database=database)("insert(1)")
    writer("stop()")
    left = "[list(cache.namespace(n).get_many([1, 2])) for n in ('items', 'pages', 'lists')]"
    assert relay.start(server.url)(left) == [[1, 2]] * 3
    relay.start(server.url, site, database=database)
    eventually(lambda: relay(left) == [[2], [2], []])
