import itertools
import os
import threading
import uuid
from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import numpy
import pandas
import probe
import pydantic
import pytest
from support import eventually

from tiered import Bloom, ConfigError, SignedPickle, testing

URL = "memory://audit"


@pytest.fixture
def events():
    return []


@pytest.fixture
def cache(node, events):
    return node(URL, prefix=uuid.uuid4().hex, on_event=events.append, recovery=0)


@pytest.fixture
def found(node, cache, events):
    """Lets the grace pass, and gives the messages of all that has been found stale."""

    def judge():
        node.advance(3.1)
        testing.wait_idle(cache)
        return [event.message for event in events if event.kind == "stale_found"]

    return judge


def test_a_forgotten_invalidation_is_found_once_and_mended(cache, caller, origin, found, node):
    prices = cache.namespace("prices", audit=1)
    for _ in range(3):
        assert caller(prices.get_or_load, 7, origin.load) == "old"
    assert (prices.stats().audits, len(origin.loads), found()) == (2, 3, [])
    origin.rows[7] = "secret"
    for _ in range(3):
        assert caller(prices.get_or_load, 7, origin.load) == "old"
    node.advance(1)
    assert prices.stats().audit_mismatches == 0
    [message] = found()
    assert ("key 7, 3." in message, "secret" in message) == (True, False)
    assert caller(prices.get_or_load, 7, origin.load) == "secret"
    assert (len(found()), prices.stats().audit_mismatches) == (1, 1)


def test_redis_hits_and_batches_are_audited(cache, node, found):
    rows, asked = dict.fromkeys(range(4), "old"), []

    def load(keys):
        asked.append(keys)
        return {key: rows[key] for key in keys if key in rows}

    other = node(URL, prefix=cache.settings.prefix).namespace("prices")
    other.get_many([0, 1, 2, 9], load)
    rows |= {1: "new", 9: "inserted"}
    prices = cache.namespace("prices", audit=1, tiers="redis")
    prices.get_many([0, 1, 2, 3, 9], load)
    assert asked[1:] == [[3], [0, 1, 2, 9], [1, 9]]
    assert (len(found()), prices.stats().audits) == (2, 4)
    assert other.get_many([0, 1, 9], load) == {0: "old", 1: "new", 9: "inserted"}


@pytest.mark.parametrize("ending", ["key", "set", "tag", "input", "clear"])
def test_a_write_in_flight_is_no_alarm(cache, node, found, ending):
    writer, row = node(URL, prefix=cache.settings.prefix), ["old"]
    prices, rates = cache.namespace("prices", audit=1), cache.namespace("rates")

    def read():
        return prices.get_or_load(7, lambda _: rates.get_or_load(1, str) + row[0], tags=["tea"])

    read()
    row[0] = "new"
    assert read() == "1old"
    node.advance(1)
    {
        "key": lambda: writer.namespace("prices").invalidate(7),
        "set": lambda: writer.namespace("prices").set(7, "1new"),
        "tag": lambda: writer.invalidate_tags("tea"),
        "input": lambda: writer.namespace("rates").invalidate(1),
        "clear": lambda: writer.namespace("prices").clear(),
    }[ending]()
    assert (found(), prices.stats().audits) == ([], 1)


def test_an_invalidation_that_is_heard_late_is_no_alarm(cache, node, found):
    prices = cache.namespace("prices", audit=1)
    writer = node(URL, prefix=cache.settings.prefix).namespace("prices")
    prices.get_or_load(7, lambda _: "old")
    prices.get_or_load(7, lambda _: "new")
    with testing.outage(cache):
        writer.invalidate(7)
        node.advance(4)
    assert found() == []


def test_a_write_during_the_audit_is_no_alarm(cache, found):
    prices = cache.namespace("prices", audit=1)

    def load(key):
        if prices.stats().loads == 1:
            writer = threading.Thread(target=prices.invalidate, args=(key,))
            writer.start()
            writer.join()
        return "new"

    prices.set(7, "old")
    assert prices.get_or_load(7, load) == "old"
    assert (found(), prices.stats().audits) == ([], 1)


def test_uncommitted_rows_are_not_compared(cache, found):
    prices = cache.namespace("prices", audit=1)
    prices.set(7, "old")
    with cache.transaction():
        prices.invalidate(8)
        assert prices.get_or_load(7, lambda _: "uncommitted") == "old"
    assert (found(), prices.stats().audits) == ([], 0)


def test_a_loader_that_never_repeats_itself_is_told_apart(cache, found, events):
    tokens, numbers = cache.namespace("tokens", audit=1), itertools.count()
    assert [tokens.get_or_load(1, lambda _: next(numbers)) for _ in range(3)] == [0, 0, 0]
    assert (found(), [event.kind for event in events]) == ([], ["audit_unsteady"])
    assert (tokens.stats().audit_unsteady, tokens.get(1)) == (1, 0)


class Model(pydantic.BaseModel):
    price: Decimal
    sizes: set[str]


@dataclass
class Row:
    """Compared as an ORM's, and part of a cycle."""

    id: int
    price: int

    def __post_init__(self):
        self.siblings = [self]

    def __eq__(self, other):
        return self.id == other.id


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({}, lambda n: {"rate": float("nan"), "at": datetime(2020, 1, n, tzinfo=UTC)}),
        ({}, lambda n: [1 if n == 1 else True]),
        ({}, lambda n: OrderedDict(a=(n, b"x"))),
        ({}, lambda n: numpy.arange(3) * n),
        ({}, lambda n: pandas.DataFrame({"name": ["a", "b"], "price": [1, n]})),
        ({"type": Model}, lambda n: Model(price=n, sizes={"s", "m"})),
        ({"codec": "json"}, lambda n: {"sizes": [n]}),
        ({"codec": SignedPickle("secret")}, lambda n: Row(7, n)),
        ({"tiers": "local"}, lambda n: {"n": n}),
        ({"tiers": "local", "copy": False}, lambda n: Row(7, n)),
    ],
)
def test_values_are_compared_by_what_they_hold(cache, found, settings, make):
    prices = cache.namespace("prices", audit=1, **settings)
    for _ in range(2):
        prices.get_or_load(7, lambda _: make(1))
    assert (found(), prices.stats().audits, prices.stats().audit_unsteady) == ([], 1, 0)
    prices.get_or_load(7, lambda _: make(2))
    assert len(found()) == 1


def test_the_order_of_a_set_or_a_dict_is_no_difference(cache, found):
    prices = cache.namespace("prices", audit=1)
    prices.get_or_load(7, lambda _: {"a": {0, 8}, "b": 1})
    prices.get_or_load(7, lambda _: {"b": 1, "a": {8, 0}})
    assert (found(), prices.stats().audits) == ([], 1)


def test_variants_and_the_bloom_filter(cache, found):
    language, rows = ContextVar("language", default="de"), {1: "old"}
    pages = cache.namespace("pages", audit=1, vary_by=language.get)
    users = cache.namespace("users", audit=1, bloom=Bloom(lambda: [1], capacity=1000))
    assert users.bloom.wait_ready(30)
    pages.get_or_load(1, rows.get)
    rows |= {1: "new", 2: "inserted"}
    assert (pages.get_or_load(1, rows.get), users.get_or_load(2, rows.get)) == ("old", None)
    variant, rejection = found()
    assert ("key 1%@de" in variant, "Bloom filter turned away key 2" in rejection) == (True, True)
    assert (pages.get_or_load(1, rows.get), users.get_or_load(2, rows.get)) == ("new", "inserted")


def test_a_hit_neither_waits_nor_fails_for_its_audit(cache, found):
    prices = cache.namespace("prices", audit=1, max_loads=1, outage_refresh_rate=0)
    prices.set(7, "old")
    assert prices.get_or_load(7, lambda _: 1 / 0) == "old"
    assert (
        prices.get_or_load(7, lambda _: "error page", unless=lambda page: "error" in page) == "old"
    )
    give_back = probe.take_load_place(prices)
    assert prices.get_or_load(7, lambda _: "new") == "old"
    give_back()
    with testing.outage(cache):
        assert prices.get_or_load(7, lambda _: "new") == "old"
    assert (found(), prices.stats().audits, prices.stats().load_errors) == ([], 0, 1)
    assert probe.is_idle(prices)


def test_a_recursive_function_is_audited_one_level_deep(cache):
    calls = []

    @cache.cached(audit=1)
    def fibonacci(n: int) -> int:
        calls.append(n)
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(30) == 832040
    calls.clear()
    assert (fibonacci(30), calls) == (832040, [30])


def test_a_share_of_the_hits(cache):
    prices = cache.namespace("prices", audit="10%")
    for _ in range(2001):
        prices.get_or_load(7, str)
    assert (100 < prices.stats().audits < 300, prices.stats().local_hits) == (True, 2000)
    for wrong in (-0.1, 1.5, "often", True):
        with pytest.raises(ConfigError, match="audit must be a share from 0 and up to 1"):
            cache.namespace("other", audit=wrong)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_goes_on_auditing(cache):
    prices = cache.namespace("prices", audit=1)
    if not (child := os.fork()):
        try:
            for _ in range(4):
                prices.get_or_load(7, str)
        finally:
            os._exit(prices.stats().audits)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_an_operator_switches_it_on_for_a_while(make_node, tiered, monkeypatch):
    probe.tune(monkeypatch, audit_grace=0.01)
    cache = make_node(node_name="web")
    prices = cache.namespace("prices")
    prices.get_or_load(7, lambda _: "old")
    prices.get_or_load(8, str, unless=bool)
    eventually(lambda: "prices" in tiered("status").out)
    assert probe.hits_are_fast(prices)
    ran = tiered("audit", "prices", "--for", "10m", "--share", "100%")
    assert (ran.status, ran.out) == (0, "prices is audited at 100% for 10m: 1 node confirmed.\n")
    prices.get_or_load(7, lambda _: "new")
    eventually(lambda: "prices: 1 found stale in 1 audit." in tiered("status").out)
    [found] = tiered("status", "--json").json["namespaces"]["prices"]["findings"]
    assert (found["key"], found["age"] < 60) == ("7", True)
    assert f"The audit on {found['node']} found it stale" in tiered("why", "prices", 7).out
    eventually(lambda: "dropped by the audit" in tiered("why", "prices", 7).out)
    assert "unless: unless= refused the value" in tiered("status").out
    assert tiered("status", "--json").json["namespaces"]["prices"]["not_stored"] == {"unless": 1}

    late = make_node().namespace("prices")
    assert not probe.hits_are_fast(late)
    testing.advance(cache, "11m")
    assert probe.hits_are_fast(prices)
    assert tiered("audit", "prices", "--lift").status == 0
    eventually(lambda: probe.hits_are_fast(late))
    assert tiered("audit", "prices", "--for", "1m", "--share", "0").status == 2
