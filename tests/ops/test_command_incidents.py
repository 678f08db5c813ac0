"""Actions do what they say and report what happened. The status says what it does not know."""

import datetime
import pickle
import sys
from collections import Counter

import msgspec
import probe
import pytest
from flask import Flask
from flask_caching import Cache as FlaskCache
from hypothesis import given, settings
from hypothesis import strategies as st
from support import eventually

from tiered._fleet import messages
from tiered._tools.operator import search, values
from tiered._tools.operator.entries import Examiner
from tiered._tools.operator.overview import Overview
from tiered._tools.operator.traffic import Traffic


@pytest.fixture
def cache(make_node, quick_reports):
    return make_node(node_name="web")


def listed(tiered, namespace):
    eventually(lambda: namespace in tiered("status", "--json").json["namespaces"])
    return tiered("keys", namespace).out.splitlines()


@pytest.mark.parametrize("store", ["paris", "a,b (c)", "x" * 300], ids=["plain", "marks", "long"])
@pytest.mark.parametrize("varies", [{}, {"vary_by": lambda: "EUR"}], ids=["", "variant"])
def test_a_listed_key_takes_no_other_with_it(cache, tiered, store, varies):
    loads = []

    @cache.namespace("prices", **varies).cached
    def price(store: str, id: int) -> int:
        loads.append(id)
        return id

    assert [price(store, id) for id in range(3)] == loads
    [key] = [each for each in listed(tiered, "prices") if ",1)" in each]
    assert "was held in Redis" in tiered("invalidate", "prices", key).out
    assert cache.catch_up()
    assert [price(store, id) for id in range(3)] + [1] == loads


def test_a_key_that_the_function_cannot_have_is_refused(cache, tiered):
    loads = []

    @cache.namespace("prices").cached
    def price(store: str, id: int, currency: str = "EUR") -> int:
        loads.append(id)
        return id

    price("paris", 7), price("paris", 8), listed(tiered, "prices")
    ran = tiered("invalidate", "prices", "(paris,8,EUR)", 7)
    assert (ran.status, "names no call" in ran.err) == (2, True)
    assert "did you mean (paris,7,EUR)?" in ran.err
    assert "the key 7 does not fit" in ran.err  # The console capitalises the first word.
    assert "as ('paris', 7, 'EUR')" in tiered("invalidate", "prices", "(paris, 7)").out
    assert cache.catch_up()
    assert (price("paris", 7), price("paris", 8), loads) == (7, 8, [7, 8, 7])


def test_a_node_that_could_not_be_asked_takes_no_key_for_a_clear(
    make_node, proxy, tiered, monkeypatch
):
    monkeypatch.setattr("tiered._tools.operator.operator.ANSWER_PATIENCE", 0.05)
    cache, loads = make_node(proxy.url, coherence_window=60), []

    @cache.namespace("prices").cached
    def price(store: str, id: int) -> int:
        loads.append(id)
        return id

    price("paris", 8), listed(tiered, "prices")
    proxy.stall()
    assert tiered("invalidate", "prices", 7).status == 0
    proxy.heal()
    assert (cache.catch_up(), price("paris", 8), loads) == (True, 8, [8])


@pytest.mark.parametrize("live", [True, False])
def test_a_typed_secret_never_reaches_redis(cache, server, tiered, live):
    @cache.cached(name="users")
    def user(id, token):
        return id

    user(1, "hunter2"), user(2, None)
    plain, hashed = eventually(lambda: sorted(listed(tiered, "users"), key=len))
    if not live:
        cache.close()
    with server.client(socket_timeout=10) as client, client.monitor() as monitor:
        for words in ("invalidate", "why", "inspect"):
            ran = tiered(words, "users", "(1,hunter2)")
            assert (ran.status, "was not sent" in ran.err) == (2, True)
        server.call("ECHO", "the end")
        for command in iter(lambda: monitor.next_command()["command"], "ECHO the end"):
            assert "hunter2" not in command
    assert tiered("invalidate", "users", plain, hashed, "--json").json["held"] == [plain, hashed]


def test_a_long_key_is_found_by_its_end(cache, operator, tiered):
    long = "https://shop.example/" + "tea/" * 100
    pages = cache.namespace("pages")
    pages.set_many({long + "Kettle": 1, long + "cup": 2, ("de", long + "Kettle"): 3, "kettle": 4})
    listed(tiered, "pages")
    examiner = Examiner(operator, "pages", operator.nodes())
    for query, count in ("kettle", 3), ("shop KETTLE", 2), ("de kettle https", 1), ("spoon", 0):
        assert len(search.page(examiner, search.START, 50, query, bool)[0]) == count


def test_it_does_not_claim_to_have_dropped_what_nothing_held(cache, tiered):
    @cache.cached(name="rates")
    def rate(base, day, source="ecb"):
        return 1

    rate("eur", 5)
    cache.namespace("texts").set_many({":1:greeting": 1, "Hello": 1, "hellos": 1, "bye ": 1})
    cache.namespace("own", tiers="local").set(1, 1)
    listed(tiered, "own")
    for words, hint in (
        (("invalidate", "texts", "greeting"), ":1:greeting"),
        (("invalidate", "texts", "hello "), "Hello"),
        (("invalidate", "texts", "bye"), "bye%20"),
        (("invalidate", "rates", "(eur,5)"), "(eur,5,ecb)"),
        (("invalidate", "text", "Hello"), "'texts'"),
        (("clear", "text"), "'texts'"),
    ):
        ran = tiered(*words)
        assert (ran.out.startswith("Nothing held"), f"did you mean {hint}?" in ran.err) == (
            True,
        ) * 2
    assert "did you mean :1:greeting?" in tiered("why", "texts", "greeting").err
    assert tiered("invalidate", "texts", "bye%20", "--json").json["held"] == ["bye%20"]
    assert tiered("invalidate", "own", 1, 2, "--json").json["held"] == ["1"]


class Explosive:
    def __reduce__(self):
        return sys.exit, ()


def test_a_backends_values_are_shown_but_not_its_sessions(server, tiered):
    app = Flask(__name__)
    app.secret_key = "k"
    config = {"CACHE_TYPE": "tiered.contrib.flask.CacheBackend", "CACHE_REDIS_URL": server.url}
    backend = FlaskCache(app, config=config | {"CACHE_OPTIONS": {"prefix": "shop"}}).cache
    stored = {"text": "hello", "count": 7, "row": {"tags": ["a", None]}, "bomb": Explosive()}
    stored["user"] = {"password": "private", "born": datetime.date(2000, 1, 2)}
    backend.set_many(stored | {"session:abc": "private", "large": ["tea"] * 9999})
    [name] = eventually(lambda: tiered("status", "--json").json["namespaces"])
    out = "".join(tiered("why", name, key).out for key in listed(tiered, name))
    for shown in "'hello'", "value    7", "{'tags': ['a', None]}", "<exit>", "['tea', 'tea'":
        assert shown in out
    assert "{'password': ***, 'born': <date 2000-01-02>}" in out
    assert "a user's session" in out and "private" not in out

    ran = tiered("bypass", name, "--for", "1m")
    assert (ran.status, "logged out" in ran.err, backend.get("count")) == (2, True, 7)
    assert "logged out" in tiered("clear", name).err
    assert tiered("bypass", name, "--for", "1m", "--force").status == 0
    backend.tiered.close()


@settings(max_examples=100)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False),
        lambda inner: (
            st.lists(inner, min_size=1)
            | st.dictionaries(st.text("ab'é"), inner)
            | st.tuples(inner, inner)
        ),
        max_leaves=8,
    )
)
def test_the_outline_of_plain_data_is_its_repr(value):
    assert repr(values._outline(pickle.dumps(value, 5))) == repr(value)


def test_the_outline_of_a_pickle_grows_no_faster_than_the_pickle():
    nested = [datetime.date(2020, 1, 2)]
    for _ in range(50):
        nested = [nested, nested]
    assert len(repr(values._outline(pickle.dumps(nested, 5)))) < 1000


def test_a_local_value_is_shown_only_where_that_is_allowed(cache, tiered):
    for name, allowed in ("closed", False), ("open", True):
        cache.namespace(name, tiers="local", show_values=allowed).set(7, {"pin": 12345678})
    listed(tiered, "open")
    assert "web holds {'pin': 12345678}" in tiered("why", "open", 7).out
    out = tiered("why", "closed", 7).out
    assert "this dict is kept out of Redis" in out and "12345678" not in out


def test_a_lost_node_stays_listed_and_differs_from_one_that_left(
    make_node, tiered, proxy, monkeypatch
):
    def gone():
        return {node["name"]: node["state"] for node in tiered("status", "--json").json["gone"]}

    probe.tune(monkeypatch, idle_report_interval=0.01, report_lifetime=0.5)
    nodes = [
        make_node(node_name="stays"),
        make_node(node_name="closes"),
        make_node(proxy.url, node_name="cut"),
    ]
    for each in nodes:
        each.namespace("prices").get(1)
    eventually(lambda: tiered("status", "--json").json["total"]["reads"] == 3)
    nodes[1].close()
    proxy.refuse()
    eventually(lambda: gone() == {"closes": "left", "cut": "lost"})
    ran = tiered("status", "--check")
    assert (ran.status, "lost: killed, or cut off" in ran.out) == (1, True)
    assert tiered("status", "--json").json["namespaces"]["prices"]["reads"] == 3
    assert "will not hear of it until they are back: cut" in tiered("clear", "prices").err
    assert "an old copy: cut." in tiered("why", "prices", 1).out
    eventually(lambda: tiered("status", "--check", "--forget-lost").status == 0)
    proxy.heal()
    eventually(lambda: "cut" not in gone())


def test_a_node_that_is_lost_with_redis_data_is_remembered(
    make_node, operator, proxy, server, monkeypatch
):
    probe.tune(monkeypatch, report_lifetime=0.3)
    make_node(proxy.url, node_name="cut")
    overview = Overview(operator)
    eventually(lambda: overview.update() or overview.reports)
    proxy.refuse()
    server.call("FLUSHALL")
    [node] = eventually(lambda: overview.update() or overview.status()["gone"])
    assert (node["name"], node["state"]) == ("cut", "lost")


def test_each_read_is_drawn_once_and_a_time_with_no_data_is_a_gap(cache, operator):
    [report] = eventually(operator.nodes)
    traffic, reads, outage = Traffic(), 0, range(1020, 1030)
    for now in range(1000, 1045):
        if now % 3 == 0 or now == 1000:  # An idle node's reports.
            reads += 2213 if now == 1008 else 0
            stats = {"prices": {"local_hits": 10**6 + reads}}
            report = msgspec.structs.replace(report, time=now - 0.25, stats=stats)
        traffic.add([] if now in outage else [report], now)
        if now == 1010:
            assert traffic.recent([report], "prices")["local_hits"] == pytest.approx(
                2213 / 10, rel=0.1
            )
    history = traffic.history("prices")
    assert sum(map(Counter, history.values()), Counter()) == {"local_hits": pytest.approx(2213)}
    assert history.keys().isdisjoint(outage) and history[1035] == {}
    assert traffic.recent([report], None)["local_hits"] == 0


def test_a_report_of_the_last_release_is_live_while_redis_has_it(
    cache, operator, tiered, monkeypatch
):
    [report] = eventually(operator.nodes)
    old = msgspec.structs.replace(
        report, id="0" * 16, name="old", kept=0, time=1, stats={"a": {}}, stale_keys={"a": ["7"]}
    )
    operator.run(operator.store.put_report, old.id, messages.pack(old), 60)
    status = tiered("status", "--json").json
    assert [node["name"] for node in status["nodes"]] == ["old", "web"]
    assert status["namespaces"]["a"]["findings"] == [
        {"key": "7", "node": "old", "time": None, "age": None}
    ]
    monkeypatch.setattr("tiered._tools.operator.operator.ANSWER_PATIENCE", 0.05)
    assert "release 0.2.0 runs on old" in tiered("invalidate", "a", 7).err
