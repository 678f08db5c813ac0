"""Calls on values that have no loader behind them, through the public interface alone."""

from contextlib import suppress
from math import inf

from tiered._tools.drill.linearizability import Call

from .history import Attempt
from .plan import STORED

CALLS = {
    "session": ("set",) * 4 + ("delete", "delete", "invalidate", "touch", "add"),
    "lock": ("add",) * 3 + ("delete", "delete", "touch"),
    "counter": ("incr",) * 6 + ("delete", "touch", "add"),
    "mixed": ("set", "set", "incr", "incr", "incr", "add", "touch", "delete"),
}
LONG = 3600


class StoredClient:
    def __init__(self, world, member, space, key):
        self._world = world
        self._chance = world.chance
        self._member = member
        self._namespace = member.cache.namespace(STORED, **world.plan.stored_settings)
        self._key = key % len(world.plan.roles)

    async def act(self):
        for _ in range(self._chance.choice((1, 1, 2, 3))):
            await (self.write() if self._chance.random() < 0.75 else self.read())

    async def read(self):
        if self._chance.random() < 0.5:
            await self._call("get", self._namespace.aget)
        else:
            async with self._member.cache.consistent():
                await self._call("get", self._namespace.aget, consistent=True)

    async def write(self):
        world = self._world
        kind = self._chance.choice(CALLS[world.plan.roles[self._key]])
        method = getattr(self._namespace, f"a{kind}")
        ttl = world.plan.window if self._chance.random() < 0.1 else LONG
        if kind in ("set", "add"):
            # Far enough apart that no count reaches another call's value.
            value = 1000 * (len(world.history.attempts) + 1)
            await self._call(kind, lambda key: method(key, value, ttl=ttl), value, ttl)
        elif kind in ("incr", "touch"):
            await self._call(kind, lambda key: method(key, ttl=ttl), ttl=ttl)
        else:
            await self._call(kind, method)

    async def _call(self, kind, method, value=None, ttl=inf, consistent=False):
        world, now = self._world, self._world.scheduler.stamp
        call = Call(kind, self._key, now(), inf, self._member.index, value, ttl)
        attempt = Attempt(call, consistent)
        world.history.attempts.append(attempt)
        if world.tracing:
            world.say(f"{attempt} begins{f', with {value}' * bool(value)}, ttl {ttl}")
        with suppress(Exception):  # The checker judges it.
            try:
                call.answer = await method(self._key)
            except BaseException as error:
                attempt.error = error
                raise
            finally:
                call.ended = now()
                if world.tracing:
                    world.say(f"{attempt} ends: {attempt.error or call.answer!r}")
