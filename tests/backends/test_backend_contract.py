"""What every framework's backend owes: nothing weaker than plain Redis, and local hits."""

from concurrent.futures import ThreadPoolExecutor, wait

import probe
import pytest
from harness import wait_for_state

import tiered
from tiered import testing

but_dogpile = pytest.mark.parametrize("kind", ["django", "flask"])


class Plain:
    """It has no `__eq__`, and no codec but pickle knows it."""

    def __init__(self, items):
        self.items = items


def test_a_value_comes_back_the_same_from_both_tiers(backend):
    a, b = backend(), backend()
    for value in 0, -(10**5000), True, "", "\ud800é", b"", b"\x80\x05", [None]:
        a.set("k", value)
        for found in a.get("k"), b.get("k"), b.get("k"):
            assert found == value and type(found) is type(value)


def test_each_reader_has_its_own_copy_of_any_object(backend):
    a, value = backend(), Plain([1])
    a.set("k", value)
    value.items.append(2)
    a.get("k").items.append(3)
    assert a.get("k").items == [1]


@pytest.mark.filterwarnings("ignore:Cache key")
def test_any_text_is_a_key(backend):
    a, b = backend(), backend()
    values = {key: n for n, key in enumerate(["", "a b\n", "{é}*", "%@", "x" * 999, "x" * 1000])}
    a.set_many(values)
    assert b.get_many([*values, "other"]) == b.get_many(list(values)) == values
    a.delete_many(list(values)[1:])
    assert b.get_many(list(values)) == {"": 0}


def test_a_read_outside_a_request_sees_every_earlier_write(backend):
    a, b = backend(), backend()
    probe.deafen_unless_asked(b.node)
    for value in range(3):
        a.set("k", value)
        assert b.get("k") == value
    a.delete("k")
    assert b.get("k") is None


def test_a_request_sees_every_earlier_write_for_one_round_trip(backend):
    a, b = backend(), backend()
    keys = [f"k{n}" for n in range(20)]
    a.set_many(dict.fromkeys(keys, "old"))
    b.get_many(keys)
    probe.deafen_unless_asked(b.node)
    a.set("k7", "new")
    checks, before = probe.record_log_checks(b.node), b.node.stats()
    with b.request():
        assert [key for key in keys if b.get(key) == "new"] == ["k7"]
    assert len(checks) == 1
    assert b.node.stats().local_hits - before.local_hits == 19
    a.set("k7", "newer")
    assert b.get("k7") == "newer"


def test_writes_take_no_part_in_a_transaction(backend):
    a, b = backend(), backend()
    a.set("old", 1)
    with a.node.transaction():
        a.set("new", 1)
        a.delete("old")
        assert a.get_many(["old", "new"]) == b.get_many(["old", "new"]) == {"new": 1}


def test_only_what_a_known_secret_signed_is_opened(backend):
    old, rotated, new = backend(secrets=["1"]), backend(secrets=["2", "1"]), backend(secrets=["2"])
    old.set("k", Plain("old"))
    assert rotated.get("k").items == "old" and new.get("k") is None
    rotated.set("k", Plain("new"))
    assert new.get("k").items == "new" and old.get("k") is None


def test_in_an_outage_values_stand_in_until_their_timeout(backend):
    a = backend(ttl=10_000)
    a.set("k", "before")
    with testing.outage(a.node):
        a.set("set", "during")
        testing.advance(a.node, 9_000)
        with a.request():
            assert (a.get("k"), a.get("set")) == ("before", "during")
        testing.advance(a.node, 1_001)
        assert a.get("k") is None


def test_values_stand_in_when_redis_dies_and_end_with_its_data(backend, server):
    a = backend(server.url)
    a.set("k", "value")
    with a.request():
        assert a.get("k") == "value"
        server.kill()
        wait_for_state(a.node, "outage")
        assert a.get("k") == "value"
    server.start()
    wait_for_state(a.node, "recovering", "ok")
    assert a.get("k") is None


def test_a_value_with_no_timeout_stays(backend, server):
    backend(server.url, ttl=None).set("k", 1)
    [name] = server.call("KEYS", "*k")
    assert server.call("TTL", name) > 50 * 365 * 86_400


@but_dogpile
def test_a_timeout_that_redis_would_refuse_is_none(backend):
    a, b = backend(), backend()
    a.set("set", 1, 2**63)
    assert a.add("added", 2, 2**63)
    assert b.get_many(["set", "added"]) == {"set": 1, "added": 2}


@but_dogpile
def test_a_session_never_stands_in(backend):
    a = backend()
    a.set(a.session, {"user": 1})
    with a.request():
        assert a.get(a.session) == {"user": 1}
        with testing.outage(a.node):
            assert a.get(a.session) is None
            a.set(a.session, {"user": 2})
            assert a.get(a.session) is None and a.get_many([a.session]) == {}
    # As with plain Redis, the save that failed has logged nobody out.
    assert a.get(a.session) == {"user": 1}


@but_dogpile
def test_a_sessions_key_stays_out_of_the_log(backend):
    a = backend()
    heard = probe.record_invalidations(a.node)
    a.set(a.session, {"user": 1})
    assert a.delete(a.session) and a.node.catch_up()
    assert len(heard) == 2 and not any(a.session in name for name in heard)


@but_dogpile
def test_a_session_does_not_stand_in_for_a_slow_redis(backend, proxy):
    a = backend(proxy.url, options={"redis_timeout": 0.1, "coherence_window": 60})
    a.set_many({a.session: "user", "k": "value"})
    proxy.stall()
    assert (a.get(a.session), a.get("k")) == (None, "value")


@but_dogpile
@pytest.mark.parametrize("call", ["get", "set", "add"])
def test_a_session_waits_out_a_stall(backend, server, call):
    """A miss, or a write that is dropped, would log its user out for good."""
    a = backend(server.url, options={"redis_timeout": 0.2})
    a.set_many({f"{a.session}{n}": "old" for n in range(2 if call != "add" else 0)})
    arguments, stored = ((), "old") if call == "get" else (("new",), "new")
    with ThreadPoolExecutor() as pool:
        server.freeze()
        early = pool.submit(getattr(a, call), f"{a.session}0", *arguments)
        wait_for_state(a.node, "outage")
        late = pool.submit(getattr(a, call), f"{a.session}1", *arguments)
        assert not wait([early, late], 0.05).done
        server.thaw()
    assert call != "get" or early.result() == late.result() == "old"
    assert [backend(server.url).get(f"{a.session}{n}") for n in range(2)] == [stored] * 2


@but_dogpile
def test_but_not_a_redis_that_is_gone(backend, server):
    a = backend(server.url)  # It would wait for 50 s.
    a.set(a.session, "user")
    server.kill()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(a.get, a.session).result(20) is None


@but_dogpile
def test_counters_and_locks_are_atomic_and_honest(backend):
    nodes = [backend(), backend()]
    a = nodes[0]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda n: nodes[n % 2].add("n", 0), range(8))) == 1
        list(pool.map(lambda n: nodes[n % 2].incr("n", True), range(200)))
        assert a.get("n") == 200
        assert sum(pool.map(lambda n: nodes[n % 2].delete("n"), range(8))) == 1
    with testing.outage(a.node):
        assert a.add("n", 0) is False
        with pytest.raises(tiered.Unreachable):
            a.incr("n")


@but_dogpile
def test_who_takes_a_lock_sees_what_its_last_holder_wrote(backend, proxy, server):
    a, b = backend(server.url), backend(proxy.url)
    b.set("k", "old")
    probe.deafen_unless_asked(b.node)

    def request():
        with b.request():
            return b.get("k"), b.add("lock", 1), b.get("k")

    with ThreadPoolExecutor() as pool, proxy.hold_request(b"lock") as hold:
        answers = pool.submit(request)
        hold.wait()
        a.set("k", "new")
    assert answers.result() == ("old", True, "new")


@but_dogpile
def test_clear_touches_only_its_own_entries(backend, lasting_server):
    a, b, other = backend(), backend(), backend(key_prefix="other")
    lasting_server.call("SET", "foreign", "kept")
    a.set_many({"k": 1, "n": 1}), other.set("k", 2)
    assert b.get("k") == 1 and b.incr("n") == 2
    probe.deafen_unless_asked(b.node)
    assert a.clear()
    assert b.delete("n") is False and b.get("k") is None
    assert other.get("k") == 2 and lasting_server.call("EXISTS", "foreign")
