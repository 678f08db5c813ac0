from concurrent.futures import ThreadPoolExecutor

import probe
import pytest
from support import eventually

from tiered import Bloom
from tiered._rig import RedisServer
from tiered._store.events import Kind
from tiered._tools.operator import actions
from tiered._tools.operator.operator import Operator


@pytest.fixture
def cache(make_node, tiered):
    cache = make_node(node_name="web")
    products = cache.namespace("products")
    products.set(1, "one", tags=["sale", ("eu", 7)])
    products.set(2, "two")
    products.set(3, None)
    cache.namespace("users").set(1, "ann", tags=["sale"])
    eventually(lambda: "users" in tiered("status").out)
    return cache


def held(cache):
    assert cache.catch_up()
    entries = [("products", 1), ("products", 2), ("products", 3), ("users", 1)]
    return [(name, key) for name, key in entries if cache.namespace(name).lookup(key).source]


@pytest.mark.parametrize(
    ("arguments", "gone"),
    [
        (["invalidate", "products", 1], [("products", 1)]),
        (["invalidate", "products", 1, 3], [("products", 1), ("products", 3)]),
        (["invalidate", "--tag", "sale"], [("products", 1), ("users", 1)]),
        (["invalidate", "--tag", "x", "--tag", "(eu,7)"], [("products", 1)]),
        (["invalidate", "--tag", "(eu,7)", "--string"], []),
        (["clear", "products"], [("products", 1), ("products", 2), ("products", 3)]),
        (["clear", "products", "--absent-only"], [("products", 3)]),
    ],
    ids=str,
)
def test_exactly_what_is_named_goes_from_the_nodes(cache, tiered, arguments, gone):
    before = held(cache)
    ran = tiered(*arguments, "--json")
    assert (ran.status, ran.json["delivered"], ran.json["notes"], ran.err) == (0, True, [], "")
    assert held(cache) == [entry for entry in before if entry not in gone]
    assert [node["name"] for node in tiered("status", "--json").json["nodes"]] == ["web"]


@pytest.mark.parametrize("fault", ["dead", "frozen", "read-only", "denied", "reply lost"])
def test_an_undelivered_invalidation_is_a_failure(make_node, command, server, proxy, fault):
    make_node().close()
    if fault == "dead":
        server.kill()
    elif fault == "frozen":
        server.freeze()
    elif fault == "read-only":
        server.call("REPLICAOF", "127.0.0.1", server.reserve_port())
    elif fault == "denied":
        server.call("ACL", "SETUSER", "default", "-xadd")
    else:
        for _ in "on the old connection", "and on a new one":
            proxy.hold_reply(to=b"shop:products:1")
    fleet = ("--url", proxy.url, "--prefix", "shop", "--timeout", "0.3")
    ran = command("invalidate", "products", 1, "--json", *fleet)
    assert (ran.status, ran.json["delivered"]) == (1, False)
    assert ran.err.startswith(("tiered: not delivered", "tiered: not confirmed"))
    assert ran.json["error"] in ran.err


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_clear_that_got_no_answer_says_so_and_is_never_done_later(cache, proxy, lost):
    before, clear = held(cache), b"\x02\xa8products"
    hold = proxy.hold_request(clear) if lost == "request" else proxy.hold_reply(to=clear)
    with Operator(proxy.url, "shop", timeout=0.5) as operator, ThreadPoolExecutor() as pool:
        sending = pool.submit(actions.clear(operator, "products").perform)
        hold.wait()
        proxy.refuse() if lost == "reply" else proxy.stall()
        assert actions.failure(sending.exception()).result == "unknown"
        if lost == "reply":
            cache.namespace("products").set(2, "since")
        proxy.heal()
        hold.release()
        operator.invalidate([(Kind.KEY, "users", "1")])  # Nothing is left over from the outage.
    assert held(cache) == (before[:3] if lost == "request" else [("products", 2)])


def test_a_full_redis_takes_an_invalidation_and_a_bypass(cache, tiered, server):
    server.call("CONFIG", "SET", "maxmemory", 1)
    assert tiered("invalidate", "products", 1).status == 0
    assert ("products", 1) not in held(cache)
    assert tiered("bypass", "products", "--for", "1m").status == 0
    eventually(lambda: probe.is_bypassed(cache.namespace("products")))


def test_a_wrong_prefix_or_database_is_refused_and_leaves_nothing(cache, command, server):
    other_database = server.url.removesuffix("0") + "3"
    eventually(lambda: server.call("PUBSUB", "CHANNELS"))  # A fleet is known by its channel.
    for words in (["clear", "products"], ["bypass", "products", "--for", "1m"]):
        ran = command(*words, "--url", server.url)
        assert (ran.status, ran.out, "--prefix shop" in ran.err) == (1, "", True)
        ran = command(*words, "--url", other_database, "--prefix", "shop")
        assert (ran.status, "--prefix shop in database 0" in ran.err) == (1, True)
    for words in (["status"], ["keys", "a"], ["inspect", "a", 1], ["tail", "--for", "10ms"]):
        assert "--prefix shop" in command(*words, "--url", server.url).err
    assert server.call("KEYS", "tiered*") == []


def test_only_a_denial_lets_the_search_for_other_fleets_pass(cache, command, server, proxy):
    with proxy.hold_request(b"PUBSUB"):
        ran = command("clear", "products", "--url", proxy.url, "--timeout", "200ms")
    assert (ran.status, server.call("KEYS", "tiered*")) == (1, [])
    server.call("ACL", "SETUSER", "default", "-pubsub")
    assert command("clear", "products", "--url", server.url).status == 0


def test_a_misspelled_namespace_is_pointed_out(cache, tiered):
    for words in (["invalidate", "prodcts", 1], ["keys", "Products"], ["bloom", "product"]):
        assert "did you mean 'products'?" in tiered(*words).err
    assert "they have products, users" in tiered("clear", "zzz", "--json").json["notes"][0]


def test_a_fleet_that_is_down_can_be_cleared(cache, make_node, tiered):
    cache.close()
    ran = tiered("clear", "products")
    assert (ran.status, "no live node" in ran.err) == (0, True)
    assert held(make_node()) == [("users", 1)]


def test_bypass_returns_once_the_nodes_obey(cache, tiered):
    products = cache.namespace("products")
    ran = tiered("bypass", "products", "--for", "10 min", "--json")
    assert (ran.status, ran.json["seconds"], ran.json["confirmed"]) == (0, 600, ["web"])
    assert products.get(2) is None
    figures = tiered("status", "--json").json["namespaces"]["products"]
    assert figures["bypassed_on"] == 1
    assert 500 < figures["bypass_left"] <= 600
    assert "on 1 node" in tiered("status").out
    assert tiered("bypass", "products", "--lift").status == 0
    assert products.get(2) == "two"


def test_bypass_fails_if_a_node_does_not_obey(cache, tiered, monkeypatch):
    probe.ignore_bypasses(monkeypatch)
    monkeypatch.setattr("tiered._tools.operator.actions._PATIENCE", 0.1)
    ran = tiered("bypass", "products", "--for", "10m")
    assert (ran.status, "no confirmation from web" in ran.out) == (1, True)


def test_bloom_shows_the_filter_and_has_it_rebuilt(make_node, tiered):
    rows = {1: "one", 2: "two"}
    products = make_node().namespace("products", bloom=Bloom(lambda: list(rows), capacity=1000))
    assert products.bloom.wait_ready(30)
    rows[3] = "added behind the cache's back"
    assert products.lookup(3, rows.get).source == "bloom"

    def state():
        found = tiered("bloom", "products", "--json").json
        snapshot = found.get("snapshot") or {}
        return found.get("ready"), found.get("rejections"), snapshot.get("keys")

    eventually(lambda: state() == (1, 1, 2))
    assert "from 2 keys, with room for 1,000" in tiered("bloom", "products").out
    assert tiered("bloom", "products", "--rebuild").status == 0
    eventually(lambda: state() == (1, 1, 3))
    assert products.get_or_load(3, rows.get) == rows[3]


def test_bloom_fails_for_a_namespace_without_a_filter(cache, tiered):
    eventually(lambda: tiered("bloom", "products").status == 1)
    ran = tiered("bloom", "products", "--rebuild")
    assert (ran.status, "no Bloom filter" in ran.err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["invalidate"], "say what to invalidate"),
        (["invalidate", "products"], "tiered clear"),
        (["invalidate", "products", "--tag", "sale"], "--tag takes no namespace"),
        (["invalidate", "products", "('eu', x)"], "(eu,7)"),
        (["clear", ""], "NAMESPACE"),
        (["bypass", "products"], "--for"),
        (["bypass", "products", "--for", "soon"], "--for"),
        (["bypass", "products", "--for", "0"], "above zero"),
        (["bypass", "products", "--for", "8d"], "enabled = false"),
        (["keys", "products", "--limit", "0"], "--limit"),
        (["status", "--prefix", "a*"], "--prefix"),
        (["status", "--timeout", "never"], "--timeout"),
        (["status", "--url", "memory://"], "inside its process"),
        (["status", "--url", "localhost:6379"], "--url"),
        (["status", "--watch", "--check"], "never ends"),
    ],
    ids=str,
)
def test_wrong_use_exits_with_2_and_names_the_cause(tiered, arguments, cause):
    ran = tiered(*arguments)
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err


def test_options_win_over_variables_and_those_over_the_file(command, server, tmp_path, monkeypatch):
    def where(*options):
        found = command("status", "--json", *options).json
        return found.get("error") or (found["url"][-1], found["prefix"])

    assert "TIERED_URL" in where()
    file, database = tmp_path / "tiered.toml", server.url.removesuffix("0")
    file.write_text(f'url = "{database}1"\nprefix = "file"\non_event = "not.installed:hook"\n')
    assert where("--config", file) == ("1", "file")
    monkeypatch.setenv("TIERED_URL", f"{database}2")
    assert where() == ("2", "tiered")
    monkeypatch.setenv("TIERED_CONFIG", str(file))
    assert where() == ("2", "file")
    monkeypatch.setenv("TIERED_PREFIX", "variable")
    assert where() == ("2", "variable")
    assert where("--url", f"{database}3", "--prefix", "option") == ("3", "option")


def test_no_password_is_shown(command, monkeypatch):
    with RedisServer(password="hunter2") as server:
        wrong = server.url.replace("hunter2", "hunter22")
        runs = [
            command("status", "--url", server.url),
            command("status", "--url", server.url, "--json"),
            command("status", "--url", wrong, "--json"),
            command("clear", "products", "--url", wrong),
            command("status", "--url", server.url + "/x?y"),
            command("status", server.url),
            command("status", "--uri=" + server.url.replace("hunter2", "a hunter2")),
            command(server.url),
        ]
        monkeypatch.setenv("TIERED_REDIS__PASSWORD", "hunter2")
        runs.append(command("status", "--url", f"redis://{server.address}"))
    assert [ran.status for ran in runs] == [0, 0, 1, 1, 2, 2, 2, 2, 0]
    assert not [ran for ran in runs if "hunter" in ran.out + ran.err]
