"""What protects the origin, and what a caller gets when it is held back."""

import asyncio
import threading
import time

import probe
import pytest
from faulting import DEFAULTS, kinds, wait_for_queue
from harness import WAIT, Caller, Origin, wait_for_state, wait_for_waiters
from support import eventually, fill

from tiered import Overloaded


@pytest.fixture
def saturated(server, node, caller, origin):
    """Opens a namespace whose one permit is taken, and gives the pause that returns it."""

    def make(cache=None, **settings):
        items = (cache or node(server.url)).namespace("items", max_loads=1, **settings)
        pause = origin.pause()
        caller.start(items.get_or_load, 0, origin.load)
        pause.wait()
        return items, pause

    return make


def expire(node, items, key):
    items.set(key, "stale", ttl=0.01)
    node.advance(0.01)


def test_max_loads_admits_callers_in_order_of_arrival(saturated, caller, origin):
    items, pause = saturated()
    calls = []
    for key in range(1, 6):
        calls.append(caller.start(items.get_or_load, key, origin.load))
        wait_for_queue(items, key)
    assert origin.loads == [0]
    pause.release()
    assert {call.result(WAIT) for call in calls} == {"old"}
    assert origin.loads == list(range(6))
    eventually(lambda: probe.is_idle(items))


def test_hits_and_other_namespaces_are_not_held_back(server, node, saturated, caller, origin):
    cache = node(server.url)
    fill(node(server.url).namespace("items"), [1])
    items, _ = saturated(cache, queue_timeout=0)
    assert caller(items.lookup, 1, origin.load).source == "redis"
    assert caller(cache.namespace("others").lookup, 1, origin.load).source == "origin"


def test_load_rate_spreads_the_loads(server, node, caller, origin):
    items = node(server.url).namespace("items", load_rate=40)
    began, starts = time.monotonic(), []
    calls = [
        caller.start(items.get_or_load, key, lambda key: starts.append(time.monotonic()))
        for key in range(20)
    ]
    assert {call.result(WAIT) for call in calls} == {None}
    for count, start in enumerate(sorted(starts), 1):
        assert count <= 40 * (0.25 + start - began)


def test_a_caller_with_a_stale_value_does_not_queue(node, saturated, caller, origin):
    items, pause = saturated(queue_timeout="1h")
    expire(node, items, 1)
    result = caller(items.lookup, 1, origin.load)
    assert (result.value, result.stale) == ("stale", True)
    pause.release()
    eventually(lambda: caller(items.get_or_load, 1, origin.load) == "old")


def test_overloaded_reaches_every_waiter_and_leaves_nothing(
    server, node, saturated, caller, origin
):
    events = []
    items, pause = saturated(node(server.url, on_event=events.append), queue_timeout=0.1)
    began = time.monotonic()
    for call in [caller.start(items.get_or_load, key, origin.load) for key in (1, 1, 1, 2)]:
        with pytest.raises(Overloaded, match=r"'items'.* 0\.1 s .*max_loads"):
            call.result(WAIT)
    assert time.monotonic() - began >= 0.1
    assert (items.stats().overloaded, origin.loads) == (4, [0])
    assert server.call("EXISTS", "tiered:items:1", "tiered:items:2") == 0
    assert eventually(lambda: kinds(events)) == ["overloaded"]
    pause.release()
    eventually(lambda: probe.is_idle(items))
    assert caller(items.get_or_load, 1, origin.load) == "old"


def test_the_fallback_answers_instead_and_is_not_cached(node, saturated, caller, origin):
    async def later(key):
        return f"no {key}"

    fallback = (lambda key: f"no {key}") if caller.blocking else later
    items, _ = saturated(queue_timeout=0, fallback=fallback)
    assert caller(items.lookup, 1, origin.load).source == "fallback"
    assert caller(items.get_or_load, 1, origin.load) == "no 1"
    expire(node, items, 3)
    assert caller(items.get_many, [1, 2, 3], dict.fromkeys) == {1: "no 1", 2: "no 2", 3: "stale"}
    assert items.get_many([1, 2]) == {}
    with pytest.raises(Overloaded):
        caller(items.warm, [1], dict.fromkeys)


def test_fresh_refuses_the_stale_value_under_overload(node, saturated, caller, origin):
    items, _ = saturated(queue_timeout=0)
    expire(node, items, 1)
    with pytest.raises(Overloaded):
        caller(items.lookup, 1, origin.load, fresh=True)


def test_a_caller_with_a_stale_value_does_not_queue_behind_one_without(
    node, saturated, caller, origin
):
    items, pause = saturated(queue_timeout="1h")
    expire(node, items, 1)
    strict = caller.start(items.lookup, 1, origin.load, fresh=True)
    wait_for_queue(items, 1)
    assert caller.start(items.get_or_load, 1, origin.load).result(3) == "stale"
    pause.release()
    assert strict.result(WAIT).value == "old"


def test_warm_queues_for_its_permit(saturated, caller):
    items, pause = saturated()
    progress = []
    warming = caller.start(
        items.warm, range(1, 6), lambda keys: {1: "a"}, batch_size=2, progress=progress.append
    )
    wait_for_queue(items, 1)
    assert progress == []
    pause.release()
    assert (warming.result(WAIT), progress) == (1, [2, 4, 5])


def test_a_queued_caller_leaves_the_key_to_a_node_that_has_room(
    server, node, saturated, caller, origin
):
    items, pause = saturated(queue_timeout="1h")
    queued = caller.start(items.get_or_load, 1, origin.load)
    wait_for_queue(items, 1)
    assert server.call("EXISTS", "tiered:items:1") == 0
    assert node(server.url).namespace("items").get_or_load(1, lambda key: "theirs") == "theirs"
    pause.release()
    assert (queued.result(WAIT), origin.loads) == ("theirs", [0])
    eventually(lambda: probe.is_idle(items))


def test_a_caller_whose_connection_the_loads_wait_for_leaves_the_queue(
    server, node, saturated, caller, monkeypatch
):
    cache, starving = node(server.url), threading.Event()
    probe.starve_loads_when(monkeypatch, starving.is_set)
    items, _ = saturated(cache, queue_timeout="1h")

    def read_in_a_transaction():
        with cache.transaction():
            return items.get_or_load(1, str)

    call = Caller().start(read_in_a_transaction)
    wait_for_queue(items, 1)
    starving.set()
    assert call.result(WAIT) == "1"


def test_a_loader_needs_no_second_permit(server, node, caller):
    items = node(server.url).namespace("items", max_loads=1, queue_timeout=0)
    get = items.get_or_load if caller.blocking else items.aget_or_load
    assert caller(items.get_or_load, 1, lambda key: get(2, str)) == "2"


def test_a_loader_does_not_wait_for_a_queued_caller(server, node, saturated, caller, origin):
    cache = node(server.url)
    items, _ = saturated(cache, queue_timeout=20, fallback=lambda key: "busy")
    read = items.get_or_load if caller.blocking else items.aget_or_load
    queued = caller.start(items.get_or_load, 1, origin.load)
    wait_for_queue(items, 1)
    outer = cache.namespace("outer")
    nested = caller.start(outer.lookup, 1, lambda key: read(1, origin.load), fresh=True)
    assert (nested.result(WAIT).value, nested.result().stale) == ("old", False)
    assert not queued.done()


def test_a_failed_load_returns_its_permit(saturated, caller, origin):
    origin.rows[0] = OSError()
    items, pause = saturated()
    queued = caller.start(items.get_or_load, 1, origin.load)
    wait_for_queue(items, 1)
    pause.release()
    assert queued.result(WAIT) == "old"


def test_a_waiter_whose_loop_has_stopped_does_not_block_the_queue(server, node):
    items = node(server.url).namespace("items", load_rate=4, queue_timeout=5, tiers="local")
    items.get_or_load(0, str)

    async def queue_up():
        task = asyncio.ensure_future(items.aget_or_load(1, str))
        await asyncio.sleep(0)
        return task

    with asyncio.Runner() as runner:
        task = runner.run(queue_up())
        assert [items.get_or_load(key, str) for key in (2, 3)] == ["2", "3"]
        assert runner.get_loop().run_until_complete(task) == "1"


def test_the_outage_limit_lasts_through_the_recovery_and_then_lifts(proxy, node, caller, origin):
    cache = node(proxy.url, recovery="1h")
    items = cache.namespace("items", outage_max_loads=2)
    proxy.refuse()
    wait_for_state(cache, "outage")
    node.advance(3600)
    proxy.heal()
    wait_for_state(cache, "recovering")
    pauses = [origin.pause() for _ in range(5)]
    for key in range(5):
        caller.start(items.get_or_load, key, origin.load)
    wait_for_queue(items, 3)
    pauses[1].wait()
    assert len(origin.loads) == 2
    probe.end_recovery(cache)
    pauses[4].wait()


@pytest.mark.parametrize("why", ["no memory", "no connection"])
def test_the_outage_limit_covers_calls_that_do_without_redis(
    server, node, caller, origin, why, request
):
    cache = node(server.url, redis={"max_connections": 1}, **DEFAULTS)
    items = cache.namespace("items", outage_max_loads=2)
    if why == "no memory":
        server.call("CONFIG", "SET", "maxmemory", 1)
    else:
        request.addfinalizer(probe.take_connection(cache))
    pauses = [origin.pause() for _ in range(5)]
    for key in range(5):
        caller.start(items.get_or_load, key, origin.load)
    pauses[1].wait()
    eventually(lambda: len(origin.loads) + probe.queued_loads(items) == 5)
    assert len(origin.loads) == 2


def test_stale_on_answers_only_its_errors_and_only_with_a_stale_value(server, node, caller, origin):
    items, other = (node(server.url).namespace("items", stale_on=OSError) for _ in range(2))
    for key in (1, 2, 3):
        expire(node, items, key)
    items.invalidate(3)
    origin.rows = {1: TimeoutError(), 2: KeyError(), 3: TimeoutError(), 4: TimeoutError()}
    for each in (items, other):
        result = caller(each.lookup, 1, origin.load)
        assert (result.value, result.stale) == ("stale", True)
        for key in (2, 3, 4):
            with pytest.raises(type(origin.rows[key])):
                caller(each.get_or_load, key, origin.load)
        with pytest.raises(TimeoutError):
            caller(each.lookup, 1, origin.load, fresh=True)
    origin.rows[1] = "new"
    node.advance(1)
    assert caller(items.get_or_load, 1, origin.load) == "new"


def test_stale_on_answers_the_waiters_too(server, node, caller, origin):
    items = node(server.url).namespace("items", stale_on=OSError)
    expire(node, items, 1)
    origin.rows[1] = OSError()
    pause = origin.pause()
    calls = [caller.start(items.get_or_load, 1, origin.load) for _ in range(4)]
    wait_for_waiters(items, 1, 3)
    pause.release()
    assert {call.result(WAIT) for call in calls} == {"stale"}
    assert origin.loads == [1]


@pytest.mark.parametrize("why", ["stale_on", "outage"])
@pytest.mark.parametrize("way", ["invalidate", "tag", "clear"])
def test_an_invalidated_value_does_not_answer_for_a_failed_load(server, node, way, why):
    cache = node(server.url)
    items = cache.namespace("items", stale_on=OSError, tags=lambda key, value: ["red"])
    expire(node, items, 1)
    if why == "outage":
        server.kill()
        wait_for_state(cache, "outage")
    caller, origin = Caller(), Origin(blocking=True)
    origin.rows[1] = OSError()
    pause = origin.pause()
    caller.start(items.get_or_load, 1, origin.load)
    pause.wait()
    {
        "invalidate": lambda: items.invalidate(1),
        "tag": lambda: cache.invalidate_tags("red"),
        "clear": items.clear,
    }[way]()
    later = caller.start(items.get_or_load, 1, origin.load)
    pause.release()
    with pytest.raises(OSError):
        later.result(WAIT)
