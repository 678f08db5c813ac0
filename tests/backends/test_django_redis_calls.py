"""What Django's backend has from django-redis, and its `get_or_set`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import probe
import pytest
import redis
from redis.exceptions import LockError, LockNotOwnedError
from support import eventually

import tiered
from tiered import testing
from tiered._keys.text import key_text
from tiered.contrib.django import CacheBackend, get_redis_connection


@pytest.fixture
def kind():
    return "django"


@pytest.fixture
def two(backend):
    return backend().native, backend().native


def test_nx_xx_and_the_return_values(two):
    a, b = two
    assert [a.set("k", 1, xx=True), a.set("k", 2, nx=True), b.set("k", 3, nx=True)] == [0, 1, 0]
    assert (b.get("k"), a.set("k", 4, xx=True), b.get("k"), a.set("l", 5)) == (2, True, 4, True)
    assert [a.delete_many(iter("klm")), b.delete_many("kl"), b.get("k")] == [2, 0, None]


def test_delete_takes_another_prefix_and_a_lock_a_token_as_text(backend):
    own, other = backend().native, backend(key_prefix="other").native
    own.set("k", 1), other.set("k", 2)
    assert (own.delete("k", prefix="other"), own.get("k"), other.get("k")) == (True, 1, None)
    assert own.lock("job").acquire(token="é")
    own.lock("job").do_release("é")  # As a task does with a token from its arguments.
    assert not own.lock("job").locked()


def test_get_or_set_returns_a_value_that_was_set_meanwhile(two):
    for key, setter in enumerate(two):
        made = two[0].get_or_set(key, lambda: setter.set(key, "set") and "made")  # noqa: B023
        assert (made, two[0].get(key)) == ("set", "set")


def test_timeouts_are_read_and_changed(two):
    a, b = two
    a.set("k", "v", 100)
    assert (b.ttl("k"), b.ttl("none"), b.expire("none", 5)) == (pytest.approx(100, abs=5), 0, False)
    later = datetime.now(UTC) + timedelta(seconds=600)
    for change, argument, expected in [
        (a.expire, timedelta(seconds=200), 200),
        (a.pexpire, 300_000, 300),
        (a.expire_at, later, 600),
        (a.pexpire_at, int(time.time() * 1000) + 400_000, 400),
    ]:
        assert change("k", argument) is True
        assert b.pttl("k") / 1000 == pytest.approx(expected, abs=5)
    assert (a.incr_version("k"), b.ttl("k", version=2)) == (2, pytest.approx(400, abs=5))
    assert [a.persist("k", 2), a.persist("k", 2), b.ttl("k", 2)] == [True, False, None]


def test_keys_and_patterns_keep_to_the_prefix_and_version(backend):
    a, other = backend(key_prefix="s[h]op:*").native, backend(key_prefix="other").native
    for cache in a, other:
        cache.set_many({"user:1": 1, "user:2": 2, "item:1": 3})
    a.set("user:3", 4, version=2)
    assert sorted(a.keys("user:*")) == sorted(a.iter_keys("u*")) == ["user:1", "user:2"]
    assert (a.delete_pattern("*:1"), a.keys("*"), a.keys("*", 2)) == (2, ["user:2"], ["user:3"])
    assert (a.delete_pattern("user:*", prefix="other"), other.keys("*")) == (2, ["item:1"])


@pytest.mark.filterwarnings("ignore::django.core.cache.CacheKeyWarning")
def test_a_listed_key_can_be_deleted_however_long(two):
    a, b = two
    a.set("url:" + "x" * 300, 1)
    assert (b.delete_many(b.keys("url:*")), a.get("url:" + "x" * 300)) == (1, None)


@pytest.mark.parametrize("bare_keys", [False, True])
def test_sessions_are_not_listed_and_go_only_when_all_are_meant(backend, bare_keys):
    a = backend()
    a.set(a.session, {"user": 1})
    assert (a.native.delete_pattern("*", version=7), a.native.delete(a.session)) == (0, True)
    if bare_keys:
        a.native.key_func = lambda key, prefix, version: key
    a.set(a.session, {"user": 1})
    assert (a.native.keys("*"), list(a.native.iter_keys("*"))) == ([], [])
    assert [a.native.delete_pattern(each) for each in ("*cart*", "s*", "*[0-9]*")] == [0, 0, 0]
    assert (a.native.delete_pattern("django.contrib.sessions.cache*"), a.get(a.session)) == (
        1,
        None,
    )


def test_incr_takes_any_number_and_keeps_the_timeout(two):
    a, b = two
    a.set_many({"count": 1, "spend": 1.5, "money": Decimal("0.10"), "name": "tea"}, 100)
    assert [a.incr("count"), b.incr("count", 0.5), a.incr("count"), b.get("count")] == [
        2,
        2.5,
        3.5,
        3.5,
    ]
    assert (a.decr("spend"), b.incr("money", Decimal("0.2"))) == (0.5, Decimal("0.30"))
    assert [b.ttl("count"), b.ttl("spend")] == pytest.approx([100, 100], abs=5)
    assert [a.incr(key, by, ignore_key_check=True) for key, by in (("n", 2), ("f", 0.5))] == [
        2,
        0.5,
    ]
    with pytest.raises(TypeError, match="holds a str"):
        a.incr("name")
    a.clear()
    with pytest.raises(ValueError, match="not found"):
        a.incr("spend", 0.5)


@pytest.mark.parametrize("store", ["redis", "memory"])
def test_no_increment_is_lost_while_a_count_becomes_a_float(backend, lasting_server, store):
    cache = backend(lasting_server.url if store == "redis" else "memory://").native
    cache.set("n", 0)
    cache.incr("n")

    class Half(float):
        steps = iter([lambda: cache.incr("n", 10), lambda: cache.incr("n", 100.0)])

        def __radd__(self, old):
            meanwhile = threading.Thread(target=next(self.steps, None))
            meanwhile.start()
            meanwhile.join()
            return old + 0.5

    assert cache.incr("n", Half()) == cache.get("n") == 111.5


def test_a_lock_has_one_holder_and_is_an_entry(two):
    a, b = two
    with a.lock("job", timeout=100) as lock:
        rival = b.lock("job", blocking_timeout=0.01, sleep=0.001)
        assert (rival.acquire(blocking=False), rival.locked(), rival.owned()) == (0, 1, 0)
        assert lock.owned() and b.has_key("job")
        with pytest.raises(LockError), rival:
            pass
        assert lock.extend(50) and b.ttl("job") == pytest.approx(150, abs=5)
        assert lock.reacquire() and b.ttl("job") == pytest.approx(100, abs=5)
    assert lock.acquire(token="mine") and b.delete("job") and rival.acquire()
    for call in lock.reacquire, lock.release:
        with pytest.raises(LockNotOwnedError):
            call()
    assert rival.owned()


def test_a_locks_holder_reads_what_the_last_one_wrote(backend):
    a, b = backend(), backend(options={"coherence_window": 60})
    a.set("total", 1)
    with b.request():
        assert b.get("total") == 1
        probe.deafen_unless_asked(b.node)
        with a.native.lock("job"):
            a.set("total", 2)
        with b.native.lock("job"):
            assert b.get("total") == 2


@pytest.mark.parametrize("ignores", [None, "block", "setting"])
def test_in_an_outage_errors_are_redis_pys_unless_ignored(backend, monkeypatch, caplog, ignores):
    cache = backend(options={"IGNORE_EXCEPTIONS": "true"} if ignores == "block" else {}).native
    site = SimpleNamespace(DJANGO_REDIS_LOG_IGNORED_EXCEPTIONS=True)
    site.DJANGO_REDIS_IGNORE_EXCEPTIONS = ignores == "setting"
    monkeypatch.setattr("tiered.contrib.django._redis_calls.settings", site)
    lock = cache.lock("job")
    lock.acquire()
    with testing.outage(cache.tiered):
        for call in cache.incr, cache.decr, cache.ttl, cache.keys, cache.delete_pattern:
            if ignores:
                assert call("k") is None
            else:
                with pytest.raises(redis.ConnectionError) as raised:
                    call("k")
                assert isinstance(raised.value, tiered.Unreachable)
        for call in cache.lock("other").acquire, lock.owned, lock.release:
            with pytest.raises(redis.ConnectionError):
                call()
    assert caplog.text.count("Exception ignored") == (5 if ignores else 0)


def test_get_or_set_loads_once_for_the_fleet(two):
    a, b = two
    waiting = [cache.tiered.namespace("django") for cache in two]

    def make():
        eventually(lambda: probe.waiting_callers(waiting[0], key_text(":1:k")) == 2)
        eventually(lambda: probe.waits_for_another_node(waiting[1]))
        return ["made"]

    with ThreadPoolExecutor(4) as pool:
        began = threading.Event()
        first = pool.submit(a.get_or_set, "k", lambda: began.set() or make(), 100)
        began.wait(10)
        others = [pool.submit(cache.get_or_set, "k", pytest.fail) for cache in (a, a, b)]
        assert [each.result() for each in (first, *others)] == [["made"]] * 4
    assert b.ttl("k") == pytest.approx(100, abs=5)


def test_get_or_set_keeps_its_value_whatever_it_read_or_wrote(two):
    a, b = two
    a.set("input", 1)
    assert a.get_or_set("read", lambda: [a.get("input"), a.incr("input"), a.get("input")]) == [
        1,
        2,
        2,
    ]
    with a.tiered.transaction():
        assert a.get_or_set("in-transaction", lambda: None) is None
    a.set("input", 9)
    assert b.get_many(["read", "in-transaction"]) == {"read": [1, 2, 2], "in-transaction": None}


def test_get_or_set_keeps_its_value_through_an_outage_and_then_yields_to_rediss(two):
    a, b = two
    a.get_or_set("before", lambda: "before", 100)
    b.set("held", "in Redis", None)
    assert a.tiered.catch_up()
    with testing.outage(a.tiered):
        for key in "during", "held":
            assert [a.get_or_set(key, make, 100) for make in (lambda: 1, pytest.fail)] == [1, 1]
        assert a.get_or_set("before", pytest.fail) == "before"
        testing.advance(a.tiered, 101)
        assert [a.get_or_set(key, lambda: 2) for key in ("before", "held")] == [2, 2]
    eventually(a.tiered.catch_up)
    assert a.get("held") == "in Redis"


def test_an_overflowing_queue_ends_what_get_or_set_stored_but_no_lock(two):
    a, b = two
    assert b.get_or_set("row", "old") == "old" and b.add("lock", 1)
    assert a.tiered.catch_up()
    with testing.outage(a.tiered):
        a.tiered.namespace("django").invalidate_many(range(probe.constant("max_pending") + 1))
    eventually(lambda: not a.tiered.health().pending)
    assert b.get_many(["row", "lock"]) == {"lock": 1}


def test_the_plain_connection(django_settings, server, monkeypatch):
    options = {"CONNECTION_POOL_KWARGS": {"max_connections": 3, "decode_responses": True}}
    cache = CacheBackend(f"redis://{server.address}/4", {"OPTIONS": options})
    monkeypatch.setattr("tiered.contrib.django._redis_calls.caches", {"default": cache})
    with cache.tiered, get_redis_connection() as client:
        assert client is cache.client.get_client(write=False) is cache.get_master_client()
        assert (client.sadd("set", "a"), client.smembers("set")) == (1, {"a"})
        assert list(server.info("INFO", "keyspace")) == ["db4"]
        assert client.connection_pool.max_connections == 3
    with pytest.raises(AttributeError, match=r"get_redis_connection\(\)\.sadd"):
        cache.sadd("set", "b")
