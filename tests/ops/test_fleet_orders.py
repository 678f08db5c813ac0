import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import msgspec
import probe
import pytest
from support import eventually

from tiered import ConfigError, TieredError, testing
from tiered._fleet import messages
from tiered._fleet.messages import Bypass, Orders
from tiered._tools.drill.live.drill import choose
from tiered._tools.operator.operator import Operator

pytestmark = pytest.mark.usefixtures("quick_reports")


def source(namespace):
    return namespace.lookup(1, str).source


def bypassed(namespace):
    return source(namespace) == source(namespace) == "origin"


def listed(operator, count):
    return eventually(lambda: len(nodes := operator.nodes()) == count and nodes)


def test_a_bypass_sends_one_namespace_to_its_loader_until_lifted(make_node, operator):
    events = []
    cache = make_node(on_event=events.append)
    products, users = cache.namespace("products"), cache.namespace("users")
    source(products), source(users)
    operator.bypass("products", 600)
    assert cache.catch_up()
    assert (source(products), products.get(1), source(users)) == ("origin", None, "local")
    operator.bypass("products", 0)
    assert cache.catch_up()
    assert source(products) == "local"
    eventually(lambda: [event.kind for event in events] == ["bypass", "bypass_ended"])


def test_what_changes_during_a_bypass_is_not_served_after_it(make_node, operator):
    reader, writer = make_node(), make_node()
    reader.namespace("products").set(1, "old")
    operator.bypass("products", 600)
    assert writer.catch_up()
    assert writer.namespace("products").set(1, "new")
    operator.bypass("products", 0)
    assert reader.catch_up()
    assert reader.namespace("products").get(1) is None


def test_a_node_that_starts_during_a_bypass_obeys_from_its_first_read(make_node, operator):
    make_node().namespace("products").set(1, "poison")
    operator.bypass("products", 600)
    assert make_node(started=False).namespace("products").get_or_load(1, str) == "1"


def test_a_namespace_that_is_opened_during_a_bypass_obeys_at_once(make_node, operator):
    make_node().namespace("products").set(1, "poison")
    operator.bypass("products", 600)
    assert make_node(coherence_window=5).namespace("products").get(1) is None


def test_a_bypass_ends_by_the_nodes_own_clock_in_an_outage(make_node, operator, server):
    products = (cache := make_node()).namespace("products")
    operator.bypass("products", 600)
    assert cache.catch_up() and bypassed(products)
    server.kill()
    eventually(lambda: cache.health().state == "outage")
    assert bypassed(products)
    testing.advance(cache, "10m")
    eventually(lambda: not bypassed(products))


def test_a_bypass_outlives_its_order_and_can_still_be_lifted(make_node, operator, server):
    products = (cache := make_node()).namespace("products")
    operator.bypass("products", 600)
    assert cache.catch_up()
    server.call("FLUSHALL")
    assert cache.catch_up() and bypassed(products)
    operator.bypass("products", 0)
    assert cache.catch_up() and not bypassed(products)


def test_a_node_that_was_cut_off_learns_of_orders_when_it_is_back(make_node, operator, proxy):
    products = (cache := make_node(proxy.url)).namespace("products")
    proxy.refuse()
    eventually(lambda: cache.health().state == "outage")
    operator.bypass("products", 600)
    proxy.heal()
    eventually(cache.catch_up)
    assert bypassed(products)


def test_a_late_node_gets_only_what_is_left_of_a_bypass(make_node, operator):
    now = operator.now()
    orders = {"over": Bypass("a", now - 601, 600), "on": Bypass("b", now - 500, 600)}
    probe.send_orders(operator, messages.pack(Orders(orders)))
    cache = make_node()
    assert (bypassed(cache.namespace("over")), bypassed(cache.namespace("on"))) == (False, True)


def test_an_order_from_a_clock_that_is_ahead_lasts_no_longer(make_node, operator):
    products = (cache := make_node()).namespace("products")
    probe.send_orders(
        operator, messages.pack(Orders({"products": Bypass("a", operator.now() + 9999, 600)}))
    )
    assert cache.catch_up() and bypassed(products)
    testing.advance(cache, "10m")
    eventually(lambda: not bypassed(products))


def test_junk_orders_are_ignored_and_can_be_replaced(make_node, operator):
    products = (cache := make_node()).namespace("products")
    good = {"id": "a", "issued": operator.now(), "seconds": 600}
    for junk in (
        b"\xff\x00",
        msgspec.msgpack.encode((2, {"bypasses": {"products": good}})),
        msgspec.msgpack.encode((1, {"bypasses": {"products": good | {"seconds": float("inf")}}})),
        msgspec.msgpack.encode((1, {"bypasses": {"products": good | {"issued": float("nan")}}})),
    ):
        probe.send_orders(operator, junk)
        assert cache.catch_up() and not bypassed(products)
    operator.bypass("products", 600)
    assert cache.catch_up() and bypassed(products)


def test_two_operators_do_not_undo_each_other(operator, proxy):
    with Operator(proxy.url, "shop") as slow, ThreadPoolExecutor() as pool:
        slow.bypass("first", 60)
        hold = proxy.hold_request(b"second")
        ordering = pool.submit(slow.bypass, "second", 60)
        hold.wait()
        operator.bypass("third", 60)
        hold.release()
        ordering.result()
    assert operator.orders().bypasses.keys() == {"first", "second", "third"}


def test_a_drill_cuts_off_the_chosen_node_which_goes_on_reporting(make_node, operator):
    chosen, other = (make_node(allow_drills=True, node_name=name) for name in "ab")
    products = chosen.namespace("products")
    products.get_or_load(1, str)
    drill = operator.start_drill(choose(listed(operator, 2), ["a"]), 600, before=0.1, after=0.2)
    eventually(lambda: chosen.health().state == "outage")
    assert "drill" in chosen.health().cause
    assert other.catch_up()
    assert [products.get(1) for _ in range(5)] == ["1"] * 5
    assert products.get_or_load(2, str) == "2"
    assert not products.invalidate(3)
    eventually(
        lambda: [(n.drill, n.pending) for n in operator.nodes()] == [(drill.id, 1), (None, 0)]
    )

    during = operator.nodes()[0]
    counts = during.stats["products"]
    assert (during.state, counts["stale_served"], counts["loads"]) == ("outage", 5, 2)

    assert operator.end_drill(drill) == drill
    eventually(
        lambda: {(n.state, n.drill, n.pending) for n in operator.nodes()} == {("ok", None, 0)}
    )


def test_a_drill_ends_by_the_nodes_own_clock_without_redis(make_node, operator, proxy):
    events = []
    cache = make_node(proxy.url, allow_drills=True, on_event=events.append)
    operator.start_drill(listed(operator, 1), 600)
    eventually(lambda: cache.health().state == "outage")
    proxy.refuse()
    testing.advance(cache, "10m")
    eventually(lambda: "drill_ended" in [event.kind for event in events])
    proxy.heal()
    eventually(lambda: cache.health().state == "ok")


def test_a_node_without_allow_drills_ignores_the_order(make_node, operator):
    willing, unwilling = make_node(allow_drills=True), make_node()
    operator.start_drill(listed(operator, 2), 600)
    eventually(lambda: willing.health().state == "outage")
    assert unwilling.catch_up() and unwilling.catch_up()


def test_one_drill_at_a_time(make_node, operator):
    make_node(allow_drills=True)
    nodes = listed(operator, 1)
    first = operator.start_drill(nodes, 600)
    with pytest.raises(TieredError, match="another drill has"):
        operator.start_drill(nodes, 600)
    assert (operator.end_drill(), operator.end_drill()) == (first, None)
    second = operator.start_drill(nodes, 600)
    assert operator.end_drill(first) is None
    eventually(lambda: operator.nodes()[0].drill == second.id)


def test_a_node_that_closes_during_a_drill_loses_no_invalidation(make_node, operator):
    leaving = make_node(allow_drills=True)
    operator.start_drill(listed(operator, 1), 600)
    staying = make_node(node_name="staying")
    staying.namespace("products").set(1, "old")
    eventually(lambda: leaving.health().state == "outage")
    assert not leaving.namespace("products").invalidate(1)
    leaving.close()
    assert staying.catch_up()
    assert staying.namespace("products").get(1) is None
    assert [node.name for node in listed(operator, 1)] == ["staying"]
    assert [node.drill for node in operator.reports()] == [None, None]


def test_a_forked_child_is_its_own_node_with_the_bypass_and_without_the_drill(server):
    program = """
        import os, sys, time
        from tiered import Cache
        from tiered._tools.operator.operator import Operator

        def wait(condition):
            while not (result := condition()):
                time.sleep(0.01)
            return result

        cache = Cache(sys.argv[1], allow_drills=True, redis_timeout=5)
        products = cache.namespace("products")
        products.set(1, "cached")
        with Operator(sys.argv[1], "tiered") as operator:
            operator.bypass("products", 600)
            operator.start_drill(wait(operator.nodes), 600)
        wait(lambda: cache.health().state == "outage")
        if os.fork() == 0:
            wait(cache.catch_up)
            with Operator(sys.argv[1], "tiered") as operator:
                wait(lambda: {n.pid for n in operator.nodes()} == {os.getpid(), os.getppid()})
            print(products.get(1), flush=True)
            os._exit(0)
        os.wait()
        print(cache.health().state)
    """
    arguments = [sys.executable, "-c", textwrap.dedent(program), server.url]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["None", "outage"], done.stderr


def test_nodes_are_chosen_by_id_name_or_share(make_node, operator):
    for name in ("web-1", "web-2", "web-3", "web-4"):
        make_node(allow_drills=True, node_name=name)
    make_node(node_name="worker")
    nodes = listed(operator, 5)
    assert choose(nodes, ["web-1", nodes[2].id]) == [nodes[0], nodes[2]]
    assert [len(choose(nodes, share=share)) for share in (0.01, 0.5, 1)] == [1, 2, 4]
    with pytest.raises(ConfigError, match="did you mean 'worker'"):
        choose(nodes, ["wroker"])
    with pytest.raises(ConfigError, match="allow_drills"):
        choose(nodes, ["worker"])
    with pytest.raises(TieredError, match="allow_drills"):
        choose(nodes[4:])
