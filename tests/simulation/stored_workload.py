"""Calls on values that have no loader behind them, through a namespace or a framework's backend."""

from contextlib import suppress
from math import inf

from tiered import TieredError
from tiered._base.runtime import ASYNC
from tiered._integration import KeyValues
from tiered._tools.drill.linearizability import Call

from .history import Attempt
from .plan import STORED

CALLS = {
    "session": ("set",) * 4 + ("delete", "delete", "invalidate", "touch", "add"),
    "lock": ("add",) * 3 + ("delete", "delete", "touch"),
    "counter": ("incr",) * 6 + ("delete", "touch", "add"),
    "mixed": ("set", "set", "incr", "incr", "incr", "add", "touch", "delete"),
}
# What a backend may call in their place.
CONDITIONAL = {"set": "replace", "delete": "release", "touch": "touch"}
TAG = "stored"
LONG = 3600
# On one key. The search for an order grows exponentially with this.
MOST_AT_ONCE = 8


class Backend:
    """What all the frameworks' backends call, under the names of a namespace's methods."""

    def __init__(self, cache, namespace, role):
        self._values = KeyValues(cache, namespace)
        self._name = ("session#{}" if role == "session" else "k{}").format

    def aget(self, key):
        return self._values.get(ASYNC, self._name(key))

    def aset(self, key, value, ttl):
        return self.aset_many({key: value}, ttl)

    def aset_many(self, values, ttl):
        return self._values.set_many(ASYNC, {self._name(k): v for k, v in values.items()}, ttl)

    def aadd(self, key, value, ttl):
        return self._values.add(ASYNC, self._name(key), value, ttl)

    def aincr(self, key, ttl):
        return self._values.incr(ASYNC, self._name(key), 1, 0)

    def areplace(self, key, value, ttl):
        return self._values.replace(ASYNC, self._name(key), value, ttl)

    def atouch(self, key, ttl, only=None):
        return self._values.touch(ASYNC, self._name(key), ttl, only)

    def arelease(self, key, only):
        return self._values.delete(ASYNC, self._name(key), only)

    def adelete(self, key):
        return self._values.delete(ASYNC, self._name(key))

    def ainvalidate(self, key):
        return self._values.delete_many(ASYNC, [self._name(key)])


def _tags(key, value):
    return [TAG]


class StoredClient:
    def __init__(self, world, member, space, key):
        self._world = world
        self._chance = world.chance
        self._member = member
        settings = world.plan.stored_settings | {"tags": _tags if world.plan.tags_stored else None}
        self._namespace = self._whole = member.cache.namespace(STORED, **settings)
        self._key = key % len(world.plan.roles)
        self._role = world.plan.roles[self._key]
        if world.plan.backend:
            self._namespace = Backend(member.cache, self._namespace, self._role)

    async def act(self):
        for _ in range(self._chance.choice((1, 1, 2, 3))):
            await (self.write() if self._chance.random() < 0.75 else self.read())

    async def read(self):
        if self._chance.random() < 0.5:
            await self._call("get", self._namespace.aget, consistent=self._world.plan.backend)
        else:
            async with self._member.cache.consistent():
                await self._call("get", self._namespace.aget, consistent=True)

    async def write(self):
        world = self._world
        if "MAX_TARGETS" in world.plan.shrunk and self._chance.random() < 0.3:
            with suppress(TieredError):  # Its node may be closing.
                await self._whole.ainvalidate_many(range(100, 105))  # To overflow a queue.
        if world.plan.tags_stored and self._chance.random() < 0.07:
            await self._call("clear", lambda _: self._member.cache.ainvalidate_tags(TAG))
            return
        if self._chance.random() < 0.03:
            await self._call("clear", lambda _: self._whole.aclear())
            return
        kind, only = self._chance.choice(CALLS[self._role]), None
        if world.plan.backend and kind in CONDITIONAL and self._chance.random() < 0.25:
            kind, only = CONDITIONAL[kind], self._recent_value()
        method = getattr(self._namespace, f"a{kind}")
        ttl = world.plan.window if self._chance.random() < 0.1 else LONG
        if world.plan.backend and kind == "incr":
            ttl = inf
        elif world.plan.backend and (kind, self._role) == ("set", "session"):
            kind = "save"
        if kind == "set" and self._chance.random() < 0.25:
            method = self._set_among_others
        if kind in ("set", "save", "add", "replace"):
            # Far enough apart that no count reaches another call's value.
            value = 1000 * (len(world.history.attempts) + 1)
            await self._call(kind, lambda key: method(key, value, ttl=ttl), value, ttl)
        elif kind == "release":
            await self._call(kind, lambda key: method(key, only), only=only)
        elif only:
            await self._call(kind, lambda key: method(key, ttl, only), ttl=ttl, only=only)
        elif kind in ("incr", "touch"):
            await self._call(kind, lambda key: method(key, ttl=ttl), ttl=ttl)
        else:
            await self._call(kind, method)

    def _recent_value(self):
        calls = [each.call for each in self._world.history.attempts]
        values = [each.value for each in calls if each.key == self._key and each.value]
        return self._chance.choice(values[-3:] or [-1])

    def _set_among_others(self, key, value, ttl):
        return self._namespace.aset_many({50: 1, key: value, 51: 1}, ttl=ttl)

    async def _call(self, kind, method, value=None, ttl=inf, consistent=False, only=None):
        world, now = self._world, self._world.scheduler.stamp
        running = (each.call for each in world.history.attempts if each.call.ended == inf)
        if sum(each.key == self._key for each in running) >= MOST_AT_ONCE:
            return
        call = Call(kind, self._key, now(), inf, self._member.index, value, ttl, only=only)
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
