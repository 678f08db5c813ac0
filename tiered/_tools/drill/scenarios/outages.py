"""Scenarios in which one Redis is out of reach, or loses data."""

import time

from tiered._rig import Proxy, RedisServer
from tiered._rig.server import answers_ping
from tiered._tools.drill.conductor import Conductor, scenario
from tiered._tools.drill.fleet.lifetimes import Expiry
from tiered._tools.drill.fleet.subjects import RELAY_EVERY, TieredWithOutbox
from tiered._tools.drill.spans import grouped

_OUTBOX_DELAY = 4 * RELAY_EVERY
"""A relay's interval, and time to spare for a node to notice the outage."""


@scenario(
    "Redis dead",
    "Redis is killed, every entry expires, and Redis comes back empty.",
    expiry=Expiry((0.3,)),
)
def redis_kill(drill: Conductor) -> None:
    server = drill.begin()
    server.call("SET", "marker", 1)
    with drill.cutting(forgets=True), drill.causing("loss"):
        server.kill()
        drill.prove(not answers_ping(server.url), "Redis was killed and refused connections")
        drill.hold()
        server.start()
    drill.prove(not server.call("EXISTS", "marker"), "it came back empty")


@scenario(
    "Redis dead",
    "Redis is killed, and the nodes learn of each other's writes from the SQL outbox.",
    plan={"writes": 0.05},
    # With reloads, a node would come by the new rows without the outbox too.
    remedy=lambda plan: {"outage_refresh_rate": 0},
    subject=TieredWithOutbox,
)
def outbox(drill: Conductor) -> None:
    redis_kill.script(drill)
    history, window = drill.finish(), drill.window
    history.has_outbox = True
    writes = grouped((w for w in history.writes if w.committed > window.began), lambda w: w.key)
    are_current = []
    for read in history.reads:
        others = (write for write in writes[read.key] if write.node != read.node)
        due = [write.version for write in others if write.invalidated + _OUTBOX_DELAY < read.began]
        if due and read.began < window.ended and not read.failure:
            are_current.append(read.version >= max(due))
    drill.prove(
        are_current and all(are_current),
        f"with Redis dead, every read saw other nodes' writes after {_OUTBOX_DELAY:g} s "
        f"({sum(are_current):,} of {len(are_current):,})",
    )


@scenario("Redis frozen", "Redis keeps its connections open and answers nothing, then goes on.")
def redis_freeze(drill: Conductor) -> None:
    server = drill.begin()
    with drill.cutting():
        server.freeze()
        drill.prove(not answers_ping(server.url), "Redis was stopped and answered no PING")
        drill.hold()
        server.thaw()


@scenario("Redis slow", "Every round trip to Redis takes far longer.")
def redis_slow(drill: Conductor) -> None:
    proxy = drill.begin(Proxy(drill.own(RedisServer())))
    delay, began = drill.plan.redis_delay, time.monotonic()
    proxy.delay(delay / 2)
    slow = not answers_ping(proxy.url, timeout=delay / 2)
    drill.prove(slow, f"each round trip was delayed by {delay * 1000:.0f} ms")
    drill.hold()
    proxy.heal()
    drill.history.slowdowns.append((began, time.monotonic() + delay))


@scenario("node cut off", "One node is cut off from Redis while the others go on writing.")
def partition(drill: Conductor) -> None:
    proxy = drill.own(Proxy(server := drill.own(RedisServer())))
    drill.start(server.url, first_url=proxy.url)
    drill.await_fault()
    with drill.cutting(0):
        proxy.mute()
        alone = not answers_ping(proxy.url) and server.call("PING")
        drill.prove(alone, "a PING was lost on node 0's path and answered on the others'")
        drill.hold()
        # Bytes are missing from their streams. TCP would have given these connections up.
        proxy.cut()
        proxy.heal()


@scenario("no pub/sub", "Subscriptions go silent, and then Redis keeps closing them.")
def subscriber_drop(drill: Conductor) -> None:
    proxy = drill.begin(Proxy(server := drill.own(RedisServer())))
    muted, closed = proxy.subscribers, 0
    proxy.mute(only="subscribers", direction="replies")
    for share in 0.5, 0.6, 0.7, 0.8, 0.9:
        drill.hold(share)
        closed += server.call("CLIENT", "KILL", "TYPE", "pubsub")
        proxy.heal()
    drill.prove(muted >= drill.plan.nodes, f"{muted} subscriptions were muted")
    drill.prove(closed, f"Redis closed a subscription {closed} times")


@scenario("flushed", "Someone runs FLUSHALL.")
def flush(drill: Conductor) -> None:
    server = drill.begin()
    with drill.cutting(forgets=True), drill.causing("loss"), server.client() as client:
        before, _, after = client.pipeline().dbsize().flushall().dbsize().execute()
    drill.prove(before and not after, f"FLUSHALL removed {before:,} keys")


@scenario(
    "rolled back",
    "Redis restarts from a snapshot that is older than recent invalidations.",
    plan={"writes": 0.05},
)
def rollback(drill: Conductor) -> None:
    server, lead = drill.own(RedisServer()), drill.plan.into_fault(0)
    drill.start(server.url)
    drill.until(drill.history.start + lead * 0.2)
    server.call("SET", "marker", "old")
    with drill.causing("snapshot"):
        snapshot, taken = server.snapshot(), time.monotonic()
    # However late a busy machine took it, there must be time for writes to forget.
    drill.until(taken + lead * 0.7)
    drill.await_fault()
    server.call("SET", "marker", "new")
    with drill.cutting(forgets=True, witnessed=True), drill.causing("rollback"):
        server.restart(snapshot)
    undone, history = server.call("GET", "marker") == "old", drill.finish()
    drill.prove(undone, f"Redis restarted from a snapshot {drill.window.began - taken:.1f} s old")
    lost = sum(taken < write.committed < drill.window.began for write in history.writes)
    drill.prove(lost, f"it forgot {lost} invalidations")
