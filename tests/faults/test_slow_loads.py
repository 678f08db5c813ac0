"""A slow load is paid for once: inside other loaders, and when its callers give up."""

import threading

import anyio
import probe
import pytest
from harness import WAIT
from support import eventually


@pytest.mark.parametrize("nodes", [1, 3])
def test_loaders_wait_for_a_slow_load_that_does_not_wait_for_them(
    server, node, caller, origin, monkeypatch, nodes
):
    probe.tune(monkeypatch, deadlock_patience=0.01)
    checks = probe.count_deadlock_checks(monkeypatch)
    caches = [node(server.url) for _ in range(nodes)]

    def reader(cache, name, loader):
        space = cache.namespace(name)
        read = space.get_or_load if caller.blocking else space.aget_or_load
        return lambda key: read(0, loader)

    pause, calls = origin.pause(), []
    for number in range(3):
        # The second waits for the first inside a load, which the third waits for in turn.
        cache, load = caches[number % nodes], origin.load
        for name in ["slow", "middle"][: number + 1]:
            load = reader(cache, name, load)
        calls.append(caller.start(cache.namespace("outer").get_or_load, number, load))
        pause.wait()
        eventually(lambda number=number: sum(n > 3 for n in [*checks.values()]) >= number)
    pause.release()
    assert [each.result(WAIT) for each in calls] == ["old"] * 3
    assert origin.loads == [0]
    assert sum(cache.namespace("middle").stats().loads for cache in caches) == 1


@pytest.mark.parametrize("places", [(0, 0, 0), (0, 1, 2), (0, 0, 1)])
def test_a_cycle_of_three_loads_is_found_on_any_nodes(server, node, monkeypatch, places):
    probe.tune(monkeypatch, deadlock_patience=0.1)
    fleet = [node(server.url).namespace("items", max_load_time="5m") for _ in range(3)]
    begun, results = threading.Barrier(3), []

    def load(key):
        begun.wait(WAIT)
        return fleet[places[key]].get_or_load((key + 1) % 3, lambda key: "made")

    def call(key):
        results.append(fleet[places[key]].get_or_load(key, load))

    for key in range(3):
        threading.Thread(target=call, args=[key], daemon=True).start()
    eventually(lambda: results == ["made"] * 3)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("tiers", ["both", "local"])
def test_a_first_load_that_may_be_detached_outlives_its_caller(server, node, backend, tiers):
    items = node(server.url).namespace("items", soft_timeout=0.01, tiers=tiers)

    async def main():
        go = anyio.Event()

        async def load(key):
            scope.cancel()
            await go.wait()
            return "paid for"

        with anyio.CancelScope() as scope:
            await items.aget_or_load(1, load)
        go.set()
        assert scope.cancelled_caught
        assert await items.aget_or_load(1, load) == "paid for"

    anyio.run(main, backend=backend)
    assert items.stats().loads == 1
    eventually(lambda: probe.is_idle(items))


def test_nodes_do_not_wait_for_each_others_values_that_cannot_be_shared(
    server, node, caller, origin
):
    here, there = (node(server.url).namespace("items") for _ in range(2))
    origin.rows = dict.fromkeys([0, 1], Private())
    caller(there.get_or_load, 0, origin.load)
    pause = origin.pause()
    caller.start(here.get_or_load, 1, origin.load)
    pause.wait()
    assert type(caller.start(there.get_or_load, 1, origin.load).result(WAIT / 2)) is Private


class Private:
    """Only pickle can hold it, and with no secret that stays in the node."""

    def __reduce__(self):
        return Private, ()


@pytest.mark.parametrize("survives", [False, True])
def test_entries_can_survive_a_restart_that_no_node_saw(server, node, survives):
    with node(server.url) as cache:
        cache.namespace("paid", survive_restarts=survives).get_or_load(1, str)
    server.restart(server.snapshot())
    paid = node(server.url).namespace("paid", survive_restarts=survives)
    assert paid.lookup(1, str).source == ("redis" if survives else "origin")
