"""A signal's exception, such as a task's time limit, at each point of a write.

CPython runs a signal's handler when a function begins and when a call into C returns. A profile
function is called at those points too, so it can raise at each of them in turn.
"""

import dis
import gc
import itertools
import signal
import sys
import time
from contextlib import ExitStack, suppress
from math import inf

import pytest
from hosted.services import Shards
from servers import ClusterGroup, SentinelGroup
from support import eventually

from tiered._rig import RedisServer
from tiered._tools.drill.linearizability import Call, violations

CALLS = ["set", "add", "incr", "touch", "delete", "invalidate"]
# A node knows Redis's clock to within a round trip, which a busy machine draws out.
CLOCK_ERROR = 0.005


class TimeLimitExceeded(Exception):
    pass


class Signal:
    """Raises at the point with that number."""

    def __init__(self, point):
        self._left, self.raised = point, False

    def __call__(self, frame, event, argument):
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # There CPython 3.14 leaks any lock: python/cpython#148874.
        if event == "c_return" or (event == "call" and _checks_for_signals(frame)):
            self._left -= 1
            if self._left < 0:
                self.raised = True
                raise TimeLimitExceeded


def _checks_for_signals(frame):
    """Not when it goes on after an `await`, or is being closed."""
    opcode, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return opcode == dis.opmap["RESUME"] and where & 3 < 2


@pytest.fixture(scope="module", params=["single", "sentinel", "cluster", "hidden shards"])
def redis(request):
    """Its URL, and how many points to step at a time: most are the same on every kind."""
    with ExitStack() as stack:
        kind = {"sentinel": SentinelGroup, "cluster": ClusterGroup}.get(request.param, RedisServer)
        service = stack.enter_context(kind())
        if request.param == "hidden shards":
            service = stack.enter_context(Shards(service, stack.enter_context(RedisServer())))
        yield service.url, 1 if request.param == "single" else 5


def make(namespace, kind, key, value=None, interrupt=None):
    call = Call(kind, key, time.monotonic(), inf, value=value, known=False)
    method, arguments = getattr(namespace, kind), [key] if value is None else [key, value]
    try:
        gc.disable()  # Python ignores what a finalizer raises.
        sys.setprofile(interrupt)
        try:
            call.answer = method(*arguments)
        finally:
            sys.setprofile(None)
            gc.enable()
    except TimeLimitExceeded:
        pass
    else:
        assert not (interrupt and interrupt.raised), f"{kind} swallowed the exception at {key}"
        call.known = True
    call.ended = time.monotonic()
    return call


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("kind", CALLS)
def test_an_interrupted_call_harms_no_other(kind, redis, node):
    url, stride = redis
    caches = node(url), node(url)
    here, there = (cache.namespace(kind, ttl="1h") for cache in caches)
    calls = []
    for point in itertools.count(0, stride):
        # One key is left as it is. On the other, a second node's writes follow at once.
        left, raced, interrupt = ("left", point), ("raced", point), Signal(point)
        for key in left, raced:
            if kind != "add":
                calls.append(make(there, "set", key, 100))
            calls.append(make(here, "get", key))
            calls[-1].known = False  # It only gives the node a copy.
            value = 200 if kind in ("set", "add") else None
            calls.append(make(here, kind, key, value, interrupt if key is left else Signal(point)))
        calls += [make(there, "delete", raced), make(there, "add", raced, 300)]
        calls.append(make(here, "incr", "bystander"))
        if not interrupt.raised:
            break
    assert point > 20
    eventually(lambda: not caches[0].health().pending)
    assert [cache.health().state for cache in caches] == ["ok", "ok"]
    keys = [*{call.key: None for call in calls}]

    fresh = node(url).namespace(kind, tiers="redis")
    assert all(cache.catch_up() for cache in caches)
    held = fresh.get_many(keys)
    # As in an outage, a `set` that never reached Redis leaves its value in its own node.
    own = {key: value for key, value in here.get_many(keys).items() if key in held or value != 200}
    assert own == there.get_many(keys) == held
    calls += [make(there, "get", key) for key in keys]
    assert [f"{each.call.key}: {each.what}" for each in violations(calls, slack=CLOCK_ERROR)] == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_node_outlives_an_interrupted_first_call(redis, node):
    url, stride = redis
    for point in itertools.count(0, 4 * stride):
        cache, interrupt = node(url, connect=False), Signal(point)
        make(cache.namespace("first"), "set", "key", 1, interrupt)
        eventually(cache.catch_up)
        cache.close()
        if not interrupt.raised:
            break
    assert point > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_real_signal_leaves_no_lock_held(node, server):
    cache = node(server.url)
    items = cache.namespace("items")

    def interrupt(*_):
        raise TimeLimitExceeded

    former = signal.signal(signal.SIGALRM, interrupt)
    time_limit = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        for key in range(1000):
            with suppress(TimeLimitExceeded):
                signal.setitimer(signal.ITIMER_REAL, (key % 100 + 1) * 1e-6)
                items.invalidate(key)
                time.sleep(0.05)  # The signal ends it, unless it fell in a finalizer.
    finally:
        signal.signal(signal.SIGALRM, former)
        signal.setitimer(signal.ITIMER_REAL, *time_limit)
    eventually(lambda: cache.catch_up() and not cache.health().pending)
