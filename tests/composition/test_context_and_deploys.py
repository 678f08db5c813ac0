"""An entry belongs to its caller's context, and obeys its reader's settings."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial, wraps

import probe
import pytest
from harness import wait_for_waiters
from support import fill

from tiered import Bloom, ConfigError, testing

LANGUAGE = ContextVar("language", default="en")


def speaking(language, call, *arguments):
    token = LANGUAGE.set(language)
    try:
        return call(*arguments)
    finally:
        LANGUAGE.reset(token)


def translate(key):
    return f"{key} in {LANGUAGE.get()}"


@pytest.mark.parametrize("call", ["decorator", "get_or_load", "get_many"])
def test_each_context_has_entries_of_its_own_and_any_node_ends_them_all(pair, join, call):
    spaces = pair(vary_by=LANGUAGE.get)
    reads = [
        {
            "decorator": space.cached(translate),
            "get_or_load": lambda key, space=space: space.get_or_load(key, translate),
            "get_many": lambda key, space=space: space.get_many([key], lambda _: {1: translate(1)})[
                1
            ],
        }[call]
        for space in spaces
    ]
    for read in reads * 2:
        assert [speaking(each, read, 1) for each in ("de", "fr")] == ["1 in de", "1 in fr"]
    assert [(s.stats().loads, s.stats().local_hits) for s in spaces] == [(2, 2), (0, 2)]
    assert join().namespace("items").invalidate(1)
    pair.sync()
    for space in *spaces, join().namespace("items", vary_by=LANGUAGE.get):
        assert [speaking(each, space.get, 1) for each in ("de", "fr")] == [None, None]


def test_a_set_stores_its_own_variant_and_ends_the_others(pair, join):
    here, there = pair(vary_by=LANGUAGE.get)
    speaking("de", there.get_or_load, 1, translate)
    assert speaking("fr", here.set, 1, "thé")
    pair.sync()
    for space in here, there, join().namespace("items", vary_by=LANGUAGE.get):
        assert [speaking(each, space.get, 1) for each in ("de", "fr")] == [None, "thé"]


def test_variants_pass_the_bloom_filter_of_their_key(join):
    items = join().namespace("items", vary_by=LANGUAGE.get, bloom=Bloom(lambda: [1], 100))
    assert items.bloom.wait_ready(20)
    assert items.get_many([1, 2], lambda keys: dict.fromkeys(keys, "found")) == {1: "found"}


def test_a_context_that_a_worker_lacks_is_not_reloaded_there(join):
    cache, tenant = join(), threading.local()
    items = cache.namespace("items", vary_by=lambda: vars(tenant).get("name"), rebuild="background")
    tenant.name = "north"

    def load(key):
        return vars(tenant).get("name", "nobody")

    items.get_or_load(1, load)
    testing.advance(cache, "6m")
    assert items.lookup(1, load).stale
    testing.wait_idle(cache)
    found = items.lookup(1, load)
    assert (found.value, found.stale) == ("north", False)


@pytest.mark.parametrize("settings", [{"rebuild": "background"}, {"soft_timeout": "1m"}])
def test_an_entry_that_read_a_context_that_a_worker_lacks_is_reloaded_by_its_caller(join, settings):
    cache, tenant, loads = join(), threading.local(), []
    names = cache.namespace("names", vary_by=lambda: vars(tenant).get("name"))
    items = cache.namespace("items", **settings)
    tenant.name = "north"

    def load(key):
        loads.append(names.get_or_load(1, lambda _: vars(tenant).get("name", "nobody")))
        return len(loads)

    items.get_or_load(1, load)
    testing.advance(cache, "6m")
    items.get_or_load(1, load)
    testing.wait_idle(cache)
    assert (items.get_or_load(1, load), loads) == (2, ["north", "north"])


@pytest.mark.parametrize("kind", ["function", "generator", "wrapper"])
def test_an_uncached_call_of_a_function_with_vary_by_passes_its_context_on(join, kind):
    def stream():
        yield LANGUAGE.get()

    function = {
        "function": lambda: [LANGUAGE.get()],
        "generator": stream,
        "wrapper": wraps(stream)(lambda: list(stream())),
    }[kind]
    cache = join()
    inner = cache.cached(function, vary_by=LANGUAGE.get, condition=lambda: False)
    outer = cache.namespace("outer").cached(lambda: list(inner()))
    assert [speaking(each, outer) for each in ("de", "fr")] == [["de"], ["fr"]]


def test_a_context_that_cannot_be_a_key_is_named(join):
    with pytest.raises(TypeError, match="vary_by of namespace 'items' gave no key"):
        join().namespace("items", vary_by=object).get(1)


@pytest.mark.parametrize("value", ["old", None])
@pytest.mark.parametrize(("first", "second"), [(None, 2), (1, 2), ("a", None)])
def test_an_entry_of_another_version_is_a_miss_and_invalidations_reach_all(
    join, first, second, value
):
    old, new = (join().namespace("items", version=each) for each in (first, second))
    fill(old, [1], value)
    assert join().namespace("items", version=first).lookup(1).source == "redis"
    assert new.get_or_load(1, lambda key: "new") == "new"
    assert old.invalidate(1)
    assert join().namespace("items", version=second).get(1) is None


def test_a_version_that_reads_as_a_fraction_is_refused(join):
    with pytest.raises(ConfigError, match="version"):
        join().namespace("items", version=1.10)


@pytest.mark.parametrize("where", ["namespace", "decorator"])
@pytest.mark.parametrize("read_before", [False, True])
def test_an_entry_gets_the_tags_of_a_later_release(join, where, read_before):
    fill(join().namespace("items"), [1, 2])
    cache = join()
    tags = {"tags": lambda key, value: [f"item:{key}"]} if where == "namespace" else {}
    items = cache.namespace("items", **tags)
    item = items.cached(lambda id: "new", tags=None if tags else lambda id: f"item:{id}")
    if read_before:
        assert items.get(1) == "old"
    cache.invalidate_tags("item:1")
    assert (item(1), item(2)) == ("new", "old")


@pytest.mark.parametrize("ttl", ["1m", lambda value: "1m"])
@pytest.mark.parametrize("before", ["1d", None])
def test_an_entry_obeys_a_shorter_ttl_unless_its_call_gave_one(join, node, ttl, before):
    old = join().namespace("items", ttl=before, absent_ttl="1h")
    fill(old, [1]), fill(old, [2], None), old.set(3, "old"), old.set(4, "session", ttl="1h")
    assert len(join().namespace("items", ttl=ttl).get_many(range(5))) == 3
    node.advance(61)
    new = join().namespace("items", ttl=ttl)
    assert [new.lookup(key, fresh=True).source for key in range(1, 5)] == [None] * 3 + ["redis"]


def test_a_ttl_that_counts_down_is_not_cut_short(join, node):
    left = [100]
    settings = {"ttl": lambda value: left[0], "jitter": 0}
    fill(join().namespace("items", **settings), [1])
    node.advance(90)
    left[0] -= 90
    assert join().namespace("items", **settings).get(1) == "old"


@pytest.mark.parametrize("depth", [1, 2])
def test_a_value_made_from_a_variant_varies_too(join, depth):
    def reader(cache):
        read = cache.cached(name="names", vary_by=LANGUAGE.get)(translate)
        for level in range(depth):
            space = cache.namespace(f"level{level}")
            read = partial(space.get_or_load, loader=read)
        return read, space

    for read, space in reader(join()), reader(join()):
        for _ in range(3):
            assert [speaking(each, read, 1) for each in ("de", "fr")] == ["1 in de", "1 in fr"]
        assert space.stats().local_hits == 4
    assert space.stats().loads == 0


def test_a_value_made_from_a_variant_leaves_the_other_keys_of_its_namespace_alone(join):
    cache = join()
    texts, misc = cache.namespace("texts", vary_by=LANGUAGE.get), cache.namespace("misc")
    misc.set("flag", "on"), misc.incr("visits")
    misc.get_or_load("banner", lambda key: texts.get_or_load(key, translate))
    assert speaking("de", misc.get_many, ["flag", "banner"]) == {"flag": "on"}
    assert misc.incr("visits") == 2
    assert misc.touch("banner", "1h")
    assert (speaking("de", misc.get, "banner"), misc.get("banner")) == (None, "banner in en")
    assert misc.delete("banner")


def test_any_node_ends_a_value_in_all_the_contexts_that_it_was_made_in(pair, join):
    def reader(cache):
        texts = cache.namespace("texts", vary_by=LANGUAGE.get)
        pages = cache.namespace("pages")
        return lambda: pages.get_many(
            [1], lambda _: {1: texts.get_or_load(1, translate) + suffix[0]}
        )[1]

    suffix, reads = ["."], list(map(reader, pair.caches))
    for mark in ".!":
        suffix[0] = mark
        for read in reads * 2:
            found = [speaking(each, read) for each in ("de", "fr")]
            assert found == [f"1 in de{mark}", f"1 in fr{mark}"]
        assert join().namespace("pages").invalidate(1)
        pair.sync()


def test_a_node_that_cannot_tell_a_values_context_does_not_serve_it(join):
    cache = join()
    texts = cache.namespace("texts", vary_by=LANGUAGE.get)
    cache.namespace("pages").get_or_load(1, lambda key: texts.get_or_load(key, translate))
    assert join().namespace("pages").get(1) is None


@pytest.mark.parametrize("fails", [False, True])
def test_a_caller_in_another_context_does_not_get_the_result_that_it_waited_for(join, fails):
    cache, began, go = join(), threading.Event(), threading.Event()
    texts, pages = cache.namespace("texts", vary_by=LANGUAGE.get), cache.namespace("pages")

    def page(key):
        text = texts.get_or_load(key, translate)
        began.set()
        go.wait(20)
        if fails and LANGUAGE.get() == "de":
            raise PermissionError
        return text

    with ThreadPoolExecutor() as pool:
        pool.submit(speaking, "de", pages.get_or_load, 1, page)
        began.wait(20)
        waiter = pool.submit(speaking, "fr", pages.get_or_load, 1, page)
        wait_for_waiters(pages, 1, 1)
        go.set()
    assert waiter.result() == "1 in fr"


def test_djangos_language_and_time_zone_are_contexts_with_no_setting(lasting_server):
    program = f"""if True:
        import django.conf, tiered
        django.conf.settings.configure(TIME_ZONE="UTC")
        django.setup()
        from django.test import override_settings
        from django.utils import timezone, translation

        for node in range(2):
            cache = tiered.Cache({lasting_server.url!r}, prefix="django-contexts", redis_timeout=5)
            spaces = [cache.namespace(name) for name in ("words", "zones", "plain")]
            loaders = translation.gettext, lambda _: str(timezone.localtime().tzinfo), str
            with override_settings(LANGUAGE_CODE="en"):
                for language, zone in [("de", "Asia/Tokyo"), ("fr", "UTC")] * 2:
                    with translation.override(language), timezone.override(zone):
                        print(*map(tiered.Namespace.get_or_load, spaces, ["Yes"] * 3, loaders))
            print(*(each.stats().loads for each in spaces))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    reads = ["Ja Asia/Tokyo Yes", "Oui UTC Yes"] * 2
    assert done.stdout.splitlines() == [*reads, "2 2 1", *reads, "0 0 0"], done.stderr


def test_a_loader_may_set_the_context_that_it_reads_in(join):
    cache, tenant = join(), ContextVar("tenant")
    name = cache.cached(name="names", vary_by=tenant.get)(lambda key: tenant.get())
    pages = cache.namespace("pages")

    def page(key):
        tenant.set(key)
        return name(1)

    for key in "ababab":
        assert Context().run(pages.get_or_load, key, page) == key
    assert pages.stats().loads == 2


@pytest.mark.parametrize(("old", "new"), [(None, 2), (1, 2), (1, None), (1, 1)])
def test_a_value_made_from_another_version_is_a_miss(join, old, new):
    def label(version, price):
        cache = join()
        prices = cache.namespace("prices", version=version)

        def make(_):
            return prices.get_many(range(300), lambda keys: dict.fromkeys(keys, price))[7]

        labels = cache.namespace("labels")
        return cache.namespace("pages").get_or_load(7, lambda key: labels.get_or_load(key, make))

    assert label(old, 10) == 10
    assert label(new, 9) == (10 if old == new else 9)


def test_a_batch_may_have_more_tags_than_a_node_remembers(join, monkeypatch):
    probe.tune(monkeypatch, tag_floors_a_generation=8)
    tagged = {"tags": lambda key, value: [f"tag:{key}"]}
    fill(join().namespace("items", **tagged), range(100))
    join().invalidate_tags("tag:0")
    assert sorted(join().namespace("items", **tagged).get_many(range(100))) == [*range(1, 100)]
