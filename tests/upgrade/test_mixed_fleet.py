"""Nodes of the last release and of today share one Redis, as during a rolling deploy."""

from functools import partial

import pytest
from support import eventually

ITEM, PAGE = "items.get_or_load(7, load)", "pages.get_or_load(7, load)"
# A read, and a write that must end its entry.
CROSSINGS = [
    (ITEM, "items.invalidate(7)"),
    (ITEM, "items.invalidate_many(range(2000))"),
    (ITEM, "items.set(7, origin['row'])"),
    (ITEM, "items.clear()"),
    (PAGE, "cache.invalidate_tags('pages')"),
    (PAGE, "cache.invalidate_tags(('page', 7))"),
    ("product(7)", "product.invalidate(id=7)"),
    ("product(7)", "product.refresh(7)"),
    ("product(7)", "cache.invalidate_tags('product:7')"),
    ("Shop().price(7)", "Shop().price.invalidate(7)"),
    ("run(awaited(object(), 7))", "run(awaited.invalidate(None, 7))"),
    ("untyped(7, b=2, a=1)", "untyped.invalidate(7, a=1, b=2)"),
    ("report(7)", "cache.invalidate_tags('reports')"),
    ("named(7)", "named.invalidate(7)"),
    ("closure(7)", "closure.invalidate(7)"),
    ("anonymous(7)", "anonymous.invalidate(7)"),
]
# The same for each `key` of a list.
FOR_EACH = [
    ("KEYS", "items.get_or_load(key, load)", "items.invalidate(key)"),
    ("KEYS", "pages.get_or_load(key, load)", "cache.invalidate_tags(('page', key))"),
    ("KEYS", "untyped(key)", "untyped.invalidate(key)"),
    ("ARGUMENTS", "report(key)", "report.invalidate(key)"),
]


@pytest.fixture
def fleet(both, server):
    """Either may be the one that begins the log."""
    for node in both:
        assert node.start(server.url)("cache.catch_up()")
    return both


def catch_up(fleet):
    assert all(node("cache.catch_up()") for node in fleet)


def commit(fleet, row):
    for node in fleet:
        node(f"origin.update(row={row!r})")


def crosses(fleet, writer, reader, read, write):
    """Whether the reader keeps its entry up to the write, and no node does after it."""
    before = reader(read)
    writer(read)
    row = writer("origin['row']") + "+"
    commit(fleet, row)
    kept = reader(read) == before
    writer(write)
    catch_up(fleet)
    return kept and reader(read) == writer(read) == row


def test_invalidations_cross_both_ways(fleet):
    cases = list(CROSSINGS)
    for keys, *calls in FOR_EACH:
        for index in range(fleet[0](f"len({keys})")):
            cases.append([call.replace("key", f"{keys}[{index}]") for call in calls])
    bystander = "bystanders.get_or_load(7, load), bystanders.lookup(7).source"
    for node in fleet:
        node(bystander)
    for writer, reader in (fleet, fleet[::-1]):
        assert [case for case in cases if not crosses(fleet, writer, reader, *case)] == []
    assert [node(bystander) for node in fleet] == [("old", "local")] * 2


def test_they_arrive_unasked_and_after_redis_lost_its_data(fleet, server):
    writer, reader = fleet
    for row in ("before", "after"):
        reader(ITEM)
        commit(fleet, row)
        writer("items.invalidate(7)")
        eventually(lambda row=row: reader(ITEM) == row)
        server.call("FLUSHALL")
        for node in fleet:
            eventually(lambda node=node: node("cache.catch_up()"))


@pytest.mark.parametrize(
    "write", ["pages.invalidate(7)", "cache.invalidate_tags('pages')", "pages.clear()"]
)
def test_a_write_wins_against_the_other_releases_load(write, fleet):
    writer, reader = fleet
    assert reader("begin_a_load(pages, 7)")
    commit(fleet, "new")
    assert writer(write)
    reader("end_the_load()")
    catch_up(fleet)
    assert [node("pages.get(7)") for node in fleet] == [None, None]


def test_an_insert_reaches_the_other_releases_bloom_filter(fleet):
    assert all(node("guarded.bloom.wait_ready(30)") for node in fleet)
    for key, (writer, reader) in enumerate([fleet, fleet[::-1]], 5000):
        assert reader(f"guarded.lookup({key}, load).source") == "bloom"
        assert writer(f"guarded.invalidate({key})")
        catch_up(fleet)
        assert reader(f"guarded.get_or_load({key}, load)") == "old"


def test_a_clear_of_absents_spares_the_values(fleet):
    writer, reader = fleet
    reader("items.get_many([1, 2], lambda keys: {1: 'old'})")
    assert writer("items.clear(absent_only=True)")
    catch_up(fleet)
    assert reader("items.get(1, 'gone'), items.get(2, 'gone')") == ("old", "gone")


def test_the_command_reaches_the_other_releases_node(fleet, server):
    operator, node = fleet
    assert node(ITEM) == "old"
    commit(fleet, "new")
    assert "items" in operator(f"command('status', '--url', {server.url!r})")
    operator(f"command('bypass', 'items', '--for', '1m', '--url', {server.url!r})")
    eventually(lambda: node(ITEM) == "new")


@pytest.mark.parametrize("setting", ["version='2'", "vary_by=lambda: 'tenant'"])
def test_an_old_node_ends_entries_that_it_does_not_share(setting, old, new, server):
    read = "cache.namespace('newer').get(7)"
    new.start(server.url)(f"cache.namespace('newer', {setting}).get_or_load(7, load)")
    assert (old.start(server.url)(read), new(read)) == (None, "old")
    assert old("cache.namespace('newer').invalidate(7)")
    assert new(f"cache.catch_up(), {read}") == (True, None)


def test_an_input_ends_a_value_that_the_other_release_composed(fleet):
    writer, reader = fleet
    composed = "items.get_or_load('outer', lambda key: product(7))"
    assert reader(composed) == "old"
    commit(fleet, "new")
    assert writer("product.invalidate(7)")
    catch_up(fleet)
    assert reader(composed) == writer(composed) == "new"


def test_an_invalidation_ends_the_other_releases_variants(fleet):
    for node in fleet:
        node("cache.namespace('texts', vary_by=lambda: 'fr').name")
    read = "cache.namespace('texts').get_or_load(7, load)"
    assert crosses(fleet, *fleet, read, "cache.namespace('texts').invalidate(7)")


def test_an_old_node_takes_no_entry_that_was_made_in_a_context(old, new, server):
    read = "items.get_or_load(7, lambda key: cache.namespace('texts').get_or_load(7, load))"
    for node, language in (new, "fr"), (old, "de"):
        node.start(server.url)(f"origin.update(row={language!r})")
        node(f"cache.namespace('texts', vary_by=lambda: {language!r}).name")
    assert new(read) == "fr"
    assert old("items.get(7)") is None
    assert [node(read) for node in (old, new)] == ["de", "fr"]


@pytest.mark.parametrize("site", ["sqlalchemy_site", "django_site"])
def test_a_tracked_write_ends_what_the_other_release_loaded(site, old, new, server, tmp_path):
    for node in old, new:
        node.start(server.url, site, database=str(tmp_path / "shop.db"))("invalidator.track(Note)")
    for id, (writer, reader) in enumerate([(old, new), (new, old)]):
        # One query by primary key and one of the whole table, which depend on different tags.
        read = f"note({id}), texts()[{id}:]"
        is_cached = f"({read}) and cache.namespace('texts').lookup(()).source"
        for text in "inserted", "updated":
            eventually(partial(reader, is_cached))
            writer(f"write_note({id}, {text!r})")
            eventually(partial(reader, f"({read}) == {text, [text]}"))
