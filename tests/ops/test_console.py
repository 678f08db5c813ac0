"""The console as a mounted app. Its own server and its pages' scripts are tested in a browser."""

import html
import importlib
import re
import sys
from urllib.parse import unquote_plus

import probe
import pytest
from servers import ClusterGroup, SentinelGroup
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from support import eventually, fill

from tiered import Bloom, testing
from tiered._rig import RedisServer
from tiered._tools.cli.main import main
from tiered.console import create_app

KEY_LINK = r'"row"[^>]*><a href="[^"]*key=(.*?)"'


@pytest.fixture
def cache(make_node, quick_reports):
    return make_node(node_name="web")


@pytest.fixture
def mount(cache):
    consoles = []

    def make(cache=cache, **options):
        consoles.append(create_app(cache, **options))
        return TestClient(Starlette(routes=[Mount("/ops/cache", consoles[-1])]))

    yield make
    for console in consoles:
        console.close()


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def act(client, action, **query):
    return client.post(
        "/ops/cache/action", params={"action": action, "namespace": "items", **query}
    )


def listed(client, **query):
    """The keys on each page."""
    pages, response = [], client.get("/ops/cache/keys", params={"namespace": "items", **query})
    while True:
        pages.append(list(map(unquote_plus, re.findall(KEY_LINK, response.text))))
        if not (following := re.search(r'rel="next" href="(.*?)"', response.text)):
            return pages
        response = client.get(html.unescape(following[1]))


def test_every_link_leads_to_a_page_under_the_mount(cache, mount):
    items = cache.namespace("a/b?c&d", tags=lambda key, value: ["x y"])
    items.set(("eu", "é/%"), cache.namespace("rates").get_or_load(1, str))
    client = mount(allow_writes=True)
    eventually(lambda: "a/b?c&d" in text_of(client.get("/ops/cache/")))
    seen, waiting = set(), ["/ops/cache/"]
    while waiting:
        response = client.get(waiting.pop())
        assert response.status_code == 200, response.url
        links = set(
            map(html.unescape, re.findall(r'(?:href|src)="(?!#|data:)(.*?)"', response.text))
        )
        links -= {"${CSS.escape(focused)}"}  # A selector in the script.
        waiting += links - seen
        seen |= links
    assert {link.split("?")[0].removeprefix("/ops/cache/") for link in seen} == {
        *("", "namespace", "keys", "key", "log", "console.css", "console.js")
    }


def test_keys_are_paged_searched_and_filtered(cache, mount):
    items = cache.namespace("items", tags=lambda key, value: ["sale"] if key in (5, 1005) else [])
    fill(items, [*range(1200), "a,b*", ("a", "b*")])
    fill(items, ["ghost"], None)
    client = mount()
    pages = listed(client, search="1")
    assert {len(page) for page in pages[:-1]} == {50}
    assert sorted(int(key) for page in pages for key in page) == [
        key for key in range(1200) if "1" in str(key)
    ]
    assert listed(client, state="absent") == [["ghost"]]
    assert sorted(*listed(client, tag="sale")) == ["1005", "5"]
    assert sorted(*listed(client, search="a,b*")) == ["(a,b*)", "a%2Cb*"]
    assert listed(client, search="items") == [[]]


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("acme, 4242", ["(acme,4242)", "(acme,42421)"]),
        ("('acme', 4242)", ["(acme,4242)", "(acme,42421)"]),
        ("ACME 4242", ["(acme,4242)", "(acme,42421)"]),
        ("4242", ["4242", "(acme,4242)", "(acme,42421)"]),
        ("STRASSE", ["Straße"]),
        ("東京\u3000駅", ["東京%E3%80%80駅"]),
        ("東京 駅 ", ["東京%E3%80%80駅"]),
        ("\uff21\uff23me 42421", ["(acme,42421)"]),
    ],
    ids=ascii,
)
def test_search_takes_keys_as_people_write_them_with_the_exact_one_first(
    cache, mount, search, found
):
    fill(
        cache.namespace("items"), [("acme", 42421), ("acme", 4242), 4242, "Straße", "東京\u3000駅"]
    )
    assert listed(mount(), search=search) == [found]


def test_a_long_key_is_found_by_all_of_it_and_the_page_says_why_not_by_its_end(cache, mount):
    key, client = "/search?q=" + "tea+" * 60 + "page=2", mount()
    fill(cache.namespace("items"), [key, 7])
    [[stored]] = listed(client, search=key)
    assert listed(client, search="/search?q=tea") == listed(client, search="#") == [[stored]]
    assert "only the first 48" in client.get("/ops/cache/keys?namespace=items&search=page%3D2").text


def test_the_absents_are_counted_past_the_first_page_and_can_be_purged(cache, mount):
    fill(cache.namespace("items"), range(130), None)
    client = mount(allow_writes=True)
    first = client.get("/ops/cache/keys?namespace=items&state=absent")
    assert "At least 50 absent" in text_of(first) and "Purge all absents" in first.text
    onward = html.unescape(re.search(r'href="([^"]*)" data-onward', first.text)[1])
    assert "130 absent in all" in text_of(client.get(onward))
    back = act(client, "purge-absents", back="keys?namespace=items&state=absent")
    assert "Done. Cleared the absents" in text_of(back) and "0 absent in all" in text_of(back)


def test_the_log_is_searched_and_paged_as_far_back_as_it_goes(cache, make_node, mount, server):
    def rows(**query):
        found, response = [], client.get("/ops/cache/log", params=query)
        while True:
            cells = re.findall(r'scope="row"[^>]*>(.*?)</th>', response.text)
            found += (html.unescape(re.sub("<.*?>", "", cell)) for cell in cells)
            if not (older := re.search(r'rel="next" href="(.*?)"', response.text)):
                assert "Redis holds the log back to" in response.text
                return ["restart" if "new log" in row else row for row in found]
            response = client.get(html.unescape(older[1]))

    with make_node(node_name="cron") as cron:
        cron.namespace("items").invalidate(("Acme", 4242))
        cron.invalidate_tags("sale")
        cron.namespace("users").invalidate_many(range(250))
    server.restart(server.snapshot())
    eventually(cache.catch_up)
    cache.namespace("noise").invalidate_many(range(11_000))
    client = mount()
    found = rows(key="acme, 4242")
    assert (found[0], set(found)) == ("restart", {"restart", "items ('Acme', 4242)"})
    assert set(rows(tag="SALE")) == {"restart", "tag sale"}
    users = [row for row in rows(namespace="users", node="cron") if row != "restart"]
    assert users == [*map(str, reversed(range(250))), "tag sale"]


def test_the_namespace_that_misses_now_comes_first_and_columns_sort(cache, mount):
    def order(query=""):
        return re.findall(r'namespace=(\w+)">', client.get(f"/ops/cache/{query}").text)

    client = mount()
    for name in "abc":
        cache.namespace(name).get_many(range(1000 if name == "b" else 1))
    eventually(lambda: "1,002" in client.get("/ops/cache/?totals=1").text)
    client = mount()
    eventually(lambda: cache.namespace("c").get(1) or order() == ["c", "b", "a"])
    assert order("?totals=1")[0] == "b"
    assert (order("?sort=Namespace"), order("?sort=Reads/s&reverse=1")[-1]) == (list("abc"), "c")


def test_a_setting_is_shown_with_each_of_its_values(cache, make_node, mount):
    cache.namespace("items", ttl="5m"), make_node(node_name="other").namespace("items", ttl="1h")
    client = mount()
    page = lambda: text_of(client.get("/ops/cache/namespace?namespace=items"))  # noqa: E731
    eventually(lambda: page().count("ttl 1h on other; 5m on web") == 2)


def test_a_wrong_password_or_prefix_is_named(cache, make_node, mount):
    with RedisServer(password="hunter2") as server:
        wrong = make_node(server.url.replace("hunter2", "hunter3"), started=False)
        page = text_of(mount(wrong).get("/ops/cache/"))
    assert "password" in page and "unreachable" not in page and "hunter" not in page
    client = mount(make_node(prefix="shpo", started=False))
    eventually(lambda: "--prefix shop" in client.get("/ops/cache/").text)


@pytest.mark.parametrize("group", [SentinelGroup, ClusterGroup])
def test_search_and_actions_on_a_group_of_servers(group, make_node, mount):
    with group() as servers, make_node(servers.url, node_name="web") as cache:
        items, client = cache.namespace("items"), mount(cache, allow_writes=True)
        fill(items, keys := [("Acme", id) for id in range(120)])
        eventually(lambda: "items" in client.get("/ops/cache/").text)
        assert len({key for page in listed(client, search="acme") for key in page}) == 120
        assert listed(client, search="Acme, 7")[0][0] == "(Acme,7)"
        asked = client.get("/ops/cache/action?action=invalidate&namespace=items&key=(acme,77)")
        assert "Did you mean ('Acme', 77)" in text_of(asked)
        assert "Done." in act(client, "invalidate", key="('Acme', 77)").text
        assert (cache.catch_up(), len(items.get_many(keys))) == (True, 119)
        assert "operator@" in client.get("/ops/cache/log?key=77").text
        assert "1 node confirmed" in act(client, "bypass", **{"for": "1m"}).text
        assert "Done." in act(client, "clear").text
        assert listed(client, state="live") == [[]]


def test_a_value_is_shown_only_when_asked(cache, mount, server):
    cache.namespace("items").set(7, "hunter2")
    client, query = mount(), {"namespace": "items", "key": 7}
    eventually(lambda: "agrees with Redis" in client.get("/ops/cache/key", params=query).text)
    for lost in False, True:
        if lost:
            server.call("DEL", "shop:items:7")
        for page in "keys", "key", "log":
            assert "hunter2" not in client.get(f"/ops/cache/{page}", params=query).text
        assert "hunter2" in client.get("/ops/cache/key", params=query | {"value": 1}).text


def test_a_listed_variant_opens_and_is_invalidated(cache, mount):
    names, items = cache.namespace("names", vary_by=lambda: "<b>"), cache.namespace("items")
    for _ in range(2):
        items.get_or_load(7, lambda _: names.get_or_load(1, str))
    client = mount(allow_writes=True)
    [[key]] = listed(client)
    page = lambda: client.get("/ops/cache/key", params={"namespace": "items", "key": key})  # noqa: E731
    eventually(lambda: "Context <b> (vary_by of names) Redis live" in text_of(page()))
    assert act(client, "invalidate", key=key).status_code == 200
    assert (cache.catch_up(), items.get(7)) == (True, None)


def test_writes_need_leave_and_the_consoles_own_page(cache, mount):
    items = cache.namespace("items")
    items.set(7, "kept")
    reading, writing = mount(), mount(allow_writes=True)
    assert act(reading, "clear").status_code == 403
    assert "Clear" not in reading.get("/ops/cache/namespace?namespace=items").text
    address = "/ops/cache/action?action=clear&namespace=items"
    assert "Clear items?" in writing.get(address).text
    for headers in (
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Origin": "http://testserver:8000"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert writing.post(address, headers=headers).status_code == 403
    assert (cache.catch_up(), items.get(7)) == (True, "kept")
    assert writing.post(address, headers={"Origin": "http://testserver"}).status_code == 200
    assert (cache.catch_up(), items.get(7)) == (True, None)


def test_each_action_is_done_and_logged(cache, mount, caplog):
    rows = {1: "one", 2: "two", 3: "three"}
    items = cache.namespace("items", bloom=Bloom(lambda: [*rows, 4], capacity=1000))
    assert items.bloom.wait_ready(30)
    client = mount(allow_writes=True)
    page = lambda: text_of(client.get("/ops/cache/namespace?namespace=items"))  # noqa: E731
    eventually(lambda: "Ready on 1 of 1 node" in page())

    def sources_after(action, **query):
        for key in 1, 2, 3, 4:
            items.get_or_load(key, rows.get, tags=["sale"] if key == 2 else [])
        assert act(client, action, **query).status_code == 200
        testing.wait_idle(cache)
        return [key for key in (1, 2, 3, 4) if items.lookup(key).source is None]

    assert sources_after("invalidate", key="1") == [1]
    assert sources_after("invalidate-tag", tag="sale") == [2]
    assert sources_after("purge-absents") == [4]
    rows[5] = "inserted"
    assert sources_after("rebuild") == [4]
    assert items.get_or_load(5, rows.get) == "inserted"
    assert sources_after("bypass", **{"for": "1m"}) == [1, 2, 3, 4]
    eventually(lambda: "Bypassed on 1 node" in page())
    assert sources_after("lift-bypass") == []
    eventually(lambda: "bypass : the namespace was bypassed" in page())
    assert "1 node confirmed" in act(client, "audit", share="5%", **{"for": "1m"}).text
    eventually(lambda: "Audited at 5% on 1 node" in page())
    assert (act(client, "lift-audit").status_code, probe.hits_are_fast(items)) == (200, True)
    logged = [record.message for record in caplog.records if record.name == "tiered.console"]
    assert logged[0] == "testclient: done: Invalidated 1 in items: it was held in Redis and on web."
    assert (len(logged), "no longer audited" in client.get("/ops/cache/log").text) == (8, True)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("namespace", "The namespace must be"),
        ("keys?namespace=items&from=junk", "no place in a list"),
        ("keys?namespace=items&state=asleep", "state is one of"),
        ("key?namespace=items&key=('eu', x)", "(eu,7)"),
        ("action?namespace=items&action=drop", "no such action"),
        ("action?namespace=items&action=invalidate", "which key"),
        ("action?namespace=items&action=bypass&for=8d", "7d at most"),
        ("action?namespace=items&action=audit&for=1m&share=2", "share above 0"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make_node, mount, address, cause):
    response = mount(allow_writes=True).get(f"/ops/cache/{address}")
    assert (response.status_code, cause in text_of(response)) == (400, True)


def test_it_says_that_redis_is_down_and_does_nothing_later(cache, make_node, mount, proxy):
    items = cache.namespace("items")
    items.set(7, "kept")
    client = mount(make_node(proxy.url, started=False), allow_writes=True)
    eventually(lambda: "items" in client.get("/ops/cache/").text)
    proxy.refuse()
    eventually(lambda: "Redis is unreachable" in client.get("/ops/cache/").text)
    for page in "", "namespace", "keys", "key", "log":
        response = client.get(f"/ops/cache/{page}?namespace=items&key=7")
        assert (response.status_code, "Redis is unreachable" in response.text) == (200, True)
    fleet = client.get("/ops/cache/")
    assert "web unknown" in text_of(fleet) and '"pass"' not in fleet.text
    assert act(client, "clear").status_code == 503
    proxy.heal()
    eventually(lambda: "agrees" in client.get("/ops/cache/key?namespace=items&key=7").text)
    assert (cache.catch_up(), items.get(7)) == (True, "kept")


def test_the_command_names_what_is_wrong(command, server):
    assert "--port" in command("console", "--port", 70000, "--url", server.url).err
    assert "give no --url" in command("console", "--demo", "--url", server.url).err
    ran = command("console", "--port", server.port, "--url", server.url)
    assert (ran.status, f"cannot listen on port {server.port}" in ran.err) == (1, True)


def test_a_missing_extra_says_how_to_install_it(monkeypatch, capsys):
    hint = "pip install 'tiered[console]'"
    monkeypatch.setitem(sys.modules, "jinja2", None)
    for name in ("tiered.console", "tiered._tools.console", "tiered._tools.console.app"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=re.escape(hint)):
        importlib.import_module("tiered.console")
    assert main(["console", "--demo"]) == 1
    assert hint in capsys.readouterr().err
