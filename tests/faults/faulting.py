"""What the fault tests share."""

import time
from contextlib import ExitStack, contextmanager

import anyio.from_thread
from harness import Caller
from support import eventually

from tiered import testing
from tiered._shared import record

# `node` gives a long timeout unless told otherwise. With this, every setting has its default.
DEFAULTS = {"redis_timeout": 0.5}


@contextmanager
def every_runtime():
    """A caller for each runtime, to share one cache and one fault."""
    with ExitStack() as stack:
        portals = [
            stack.enter_context(anyio.from_thread.start_blocking_portal(backend))
            for backend in ("asyncio", "trio")
        ]
        yield [Caller(), *map(Caller, portals)]


def fill(namespace, keys, value="old"):
    namespace.get_many(keys, lambda missing: dict.fromkeys(missing, value))


def epoch(cache):
    return cache._node.follower.floors.epoch


def wait_for_new_epoch(cache, old):
    eventually(lambda: cache.catch_up() and epoch(cache) not in (old, b""))


def leased(client, name):
    """Whether a lease that has not lapsed is in, or beside, the entry."""
    raw = client.get(name)
    return raw is not None and record.unpack(raw).leased_until > time.time()


def is_idle(namespace):
    """Whether no flight, permit, lease or reload is left over."""
    space = namespace._space
    leases, limits = space.node.leases, space.limits
    return not (space.flights or limits.running or limits._queue or leases.held or leases.watched)


def wait_for_queue(namespace, length):
    eventually(lambda: len(namespace._space.limits._queue) == length)


def kinds(events):
    return [event.kind for event in events]


def pass_time(seconds, *caches):
    """Age the nodes and what they see in Redis, with no waiting."""
    for cache in caches:
        testing.advance(cache, seconds)
