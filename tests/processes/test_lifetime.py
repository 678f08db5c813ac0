"""Threads, sockets, memory and the bookkeeping in Redis stay bounded."""

from support import eventually

from tiered._store import protocol
from tiered._tools.operator.operator import Operator

USAGE = """
        import gc, tiered
        def usage():
            return threading.active_count(), len(os.listdir("/dev/fd"))
        def settle(idle):
            deadline = time.monotonic() + 15
            while usage() != idle and time.monotonic() < deadline:
                gc.collect()
                time.sleep(0.02)
            gc.collect()
            return usage() == idle
"""


def test_a_thousand_caches_made_and_dropped(server, program):
    """No collection is asked for while they are made: a program would not."""
    said, log = program(f"""
        {USAGE}
        def use(number):
            cache = tiered.Cache(URL, redis_timeout=5)
            if number % 4 == 0:
                with cache:
                    return cache.namespace("items").get_or_load(1, str)
            if number % 4 == 1:
                return cache.namespace("items").get_or_load(1, str)
            decorate = cache.cached(name="f") if number % 4 == 2 else cache.namespace("g").cached
            @decorate
            def function(key: int) -> str:
                return str(key)
            return function(1)
        idle, peak, blocks = usage(), 0, []
        for count in (100, 900):
            for number in range(count):
                assert use(number) == "1"
                peak = max(peak, threading.active_count())
            assert settle(idle), usage()
            blocks.append(sys.getallocatedblocks())
        say(peak, blocks[1] - blocks[0])
    """).end(within=100)
    peak_threads, blocks_gained = map(int, said[0].split())
    assert peak_threads < 200
    assert blocks_gained < 3000
    assert log == ""
    eventually(lambda: server.info()["connected_clients"] == "1")
    assert server.call("DBSIZE") < 15
    assert server.call("TTL", "tiered::{tiered}reports") <= 180  # Their last reports soon go.
    with Operator(server.url, "tiered") as operator:
        assert (operator.nodes(), operator.lost()) == ([], [])


def test_a_cache_lives_as_long_as_any_of_its_parts_and_its_debts(server, proxy, node, program):
    other = node(server.url).namespace("items")
    other.set(1, "old")
    running = program(
        f"""
        {USAGE}
        idle = usage()
        function = tiered.Cache(URL).namespace("items").cached(lambda key: "new")
        gc.collect()
        say(function(2))
        wait()
        say(function.invalidate(1))
        del function
        gc.collect()
        say("dropped")
        say(settle(idle))
        """,
        proxy.url,
    )
    assert running.hear() == "new"
    proxy.refuse()
    running.go()
    assert (running.hear(), running.hear()) == ("False", "dropped")
    proxy.heal()
    assert running.hear() == "True"
    eventually(lambda: other.get(1) is None)


def test_closing_frees_everything_while_redis_is_frozen(server, program):
    running = program(f"""
        {USAGE}
        idle = usage()
        cache = tiered.Cache(URL)
        say(cache.catch_up())
        wait()
        cache.close()
        say(settle(idle))
    """)
    running.hear()
    server.freeze()
    assert running.end()[0] == ["True"]


def test_a_million_keys_and_tags(server, program):
    said, _ = program("""
        import gc, probe
        CACHE
        items = cache.namespace("churned", local_size=500, ttl=1, tags=lambda key, value: [key])
        blocks = []
        for step in range(100):
            keys = range(step * 5000, step * 5000 + 5000)
            items.invalidate_many(keys)
            cache.invalidate_tags(*keys)
            items.get_many(keys[:50], lambda keys: dict.fromkeys(keys, "value"))
            blocks.append(sys.getallocatedblocks())
        say(max(blocks[25:50]), max(blocks[75:]), probe.tags_tracked(cache))
    """).end(within=100)
    half_way, at_the_end, tag_cells = map(int, said[0].split())
    assert at_the_end < 1.1 * half_way
    assert tag_cells <= 501
    assert server.call("ZCARD", "tiered::{tiered}tags") <= protocol.MAX_TAG_FLOORS + 1
    assert server.call("MEMORY", "USAGE", "tiered::{tiered}log") < 3 * protocol.LOG_SPAN_BYTES
    keyspace = dict(each.split("=") for each in server.info()["db0"].split(","))
    assert int(keyspace["keys"]) - int(keyspace["expires"]) == 4
