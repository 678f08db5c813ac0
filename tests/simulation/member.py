"""One node of the fleet: a real `Cache`, and what the history notes of its state."""

from math import inf

from tiered import Bloom, Cache
from tiered._engine.hooks import Observer

from .history import FALLBACK, Life, Span
from .network import Network
from .scheduler import Process, SimulatedHost


class Member(Process, Observer):
    def __init__(self, world):
        self._world = world
        self.index = len(world.members)
        self.life = Life()
        world.members.append(self)
        world.history.lives.append(self.life)
        self.network = Network(world, self)
        self.cache = Cache.__new__(Cache)
        host = SimulatedHost(world.scheduler, self, self.network.listen)
        self.cache._open(world.config, self.network, host)
        self.node = self.cache._node
        self.node.alerts.emit = self._alerted
        self.node.observers = ()  # Reports to operators name the real process and its clock.
        self.node.observe(self)
        self._namespaces = {}
        self._cursor = self.node.follower.cursor
        self._down = False

    def __str__(self):
        return f"n{self.index}"

    @property
    def alive(self):
        return self.life.ended == inf

    def namespace(self, name):
        """Opened on first use, which may be long after the node's start."""
        if name not in self._namespaces:
            self._namespaces[name] = self._open(name)
        return self._namespaces[name]

    def _open(self, name):
        world = self._world
        settings = dict(world.plan.spaces[name])
        if name in world.plan.tagged:
            settings["tags"] = world.origin.tags_of
        if "queue_timeout" in settings and self.index % 2:
            settings["fallback"] = lambda key: FALLBACK
        # The third node writes with no filter configured.
        if name in world.plan.filtered and self.index != 2:
            settings["bloom"] = Bloom(lambda: world.origin.keys(name), 50)
        return self.cache.namespace(name, **settings)

    def stepped(self):
        node, world = self.node, self._world
        if world.over:
            return
        cursor = node.follower.cursor
        if cursor is not self._cursor:
            now = world.scheduler.stamp()
            while cursor != self._cursor:
                event = world.events_by_cursor[cursor]
                event.applied.setdefault(self.index, now)
                cursor = event.previous
            self._cursor = node.follower.cursor
        if node.breaker.down != self._down:
            self._down = node.breaker.down
            # The step that changed the state may have begun or ended calls on either side of it.
            now, outages = world.scheduler.stamp(), self.life.outages
            outages.append(Span(now - 1e-7, inf) if self._down else Span(outages.pop().start, now))

    def rejoined(self):
        cursor, now = self.node.follower.cursor, self._world.scheduler.stamp()
        self.life.jumps.append(now)
        if self._cursor.epoch not in (b"", cursor.epoch):
            self.life.new_epochs.append(now)
        self._cursor = cursor
        self._world.say(f"{self} jumps to {cursor.epoch[:2].hex()}/{cursor.position}")

    def leftovers(self):
        """What a node at rest must not have."""
        node = self.node
        found = {
            "an outage": node.breaker.down,
            "undelivered invalidations": node.outbox.outstanding,
            "a cursor off the head": node.follower.cursor != self._world.primary.head,
            "no trust": not node.is_trusted(),
            "leases": node.leases.held or node.leases._leftovers,
            "watchers": node.leases.watched,
            "a gate": any(node._gates.values()),
        }
        for name, space in node.spaces.items():
            guard = space.guard
            found[f"flights in {name}"] = space.flights
            found[f"permits in {name}"] = space.limits.running or space.limits._queue
            found[f"reloads in {name}"] = max(space.reloading.values(), default=0) > node.clock()
            found[f"no filter in {name}"] = guard and guard._used and guard.current is None
        return [f"{self} has {what}" for what, present in found.items() if present]

    def _alerted(self, kind, level, message, namespace=None):
        self._world.say(f"{self} reports {kind}: {message}")
        swallowed = kind in ("bloom_failed", "reload_failed") or "raised" in message
        if swallowed and "OriginError" not in message and "Overloaded" not in message:
            self._world.history.leftovers.append(f"{self} swallowed an error: {message}")
