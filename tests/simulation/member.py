"""One node of the fleet: a real `Cache`, and what the history notes of its state."""

from math import inf

from tiered import Bloom, Cache
from tiered._core import lifetime
from tiered._core.hooks import Observer
from tiered._core.loops.recheck import Recheck
from tiered._core.writing import sender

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
        # It is in no real process. A later test's fork would fail on it, and skip the real nodes.
        lifetime._NODES.discard(self.node)
        self.node.alerts.emit = self._alerted
        # Not the reports to operators, which name the real process and its clock.
        self.node.observers.all = (self.node.leases, Recheck(self.node, self.node.writer), self)
        self._namespaces = {}
        self._epoch = b""
        self._remember, self.node.log.witness.note = self.node.log.witness.note, self._advanced
        self._draw, self.node.remote.new_event_id = self.node.remote.new_event_id, self._drawn
        # When each event was put together. On a Cluster, a `set` has more to do before it is sent.
        self.composed = {}
        self._down = False
        self._send, self.node.sender._send = self.node.sender._send, self._sending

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
        self._epoch = node.log.cursor.epoch
        if world.over:
            return
        if node.health.down != self._down:
            self._down = node.health.down
            # The step that changed the state may have begun or ended calls on either side of it.
            now, outages = world.scheduler.stamp(), self.life.outages
            outages.append(Span(now - 1e-7, inf) if self._down else Span(outages.pop().start, now))

    def _sending(self, budget, commit, items, *more, **options):
        if caller := self._world.scheduler.task.call:
            caller.budgets += len(items) == sender.TARGETS_AN_EVENT
        return self._send(budget, commit, items, *more, **options)

    def _drawn(self):
        event_id = self._draw()
        self.composed[event_id] = self._world.scheduler.stamp()
        return event_id

    def _advanced(self, cursor, payload):
        self._remember(cursor, payload)
        world, now = self._world, self._world.scheduler.stamp()
        if payload:
            world.events_by_cursor[cursor].applied.setdefault(self.index, now)
            return
        world.say(f"{self} goes on in {cursor.epoch[:2].hex()} as a witness")
        for event in world.history.events:
            lost = event.rolled_back or event.on_demoted
            if lost and self.index not in event.applied:
                event.forgotten = min(event.forgotten, now)

    def changed(self, change, position):
        scheduler = self._world.scheduler
        if position is None and (call := scheduler.task and scheduler.task.call):
            call.queued = min(call.queued, scheduler.stamp())

    def rejoined(self):
        cursor, now = self.node.log.cursor, self._world.scheduler.stamp()
        self.life.jumps.append(now)
        if self._epoch not in (b"", cursor.epoch):
            self.life.new_epochs.append(now)
        self._epoch = cursor.epoch
        self._world.say(f"{self} jumps to {cursor.epoch[:2].hex()}/{cursor.position}")

    def leftovers(self):
        """What a node at rest must not have."""
        node = self.node
        found = {
            "an outage": node.health.down,
            "undelivered invalidations": node.queue.outstanding,
            "a cursor off the head": node.log.cursor != self._world.primary.head,
            "no trust": not node.health.is_trusted(),
            "leases": node.leases.held or node.leases._leftovers,
            "watchers": node.leases._watchers,
            "a hold": node.spaces._tags.held or node.spaces._early,
        }
        for name, reader in node.readers.items():
            space, guard, permits = reader.space, reader.space.guard, reader.origin.permits
            found[f"flights in {name}"] = space.flights.open
            found[f"a hold in {name}"] = space.local.held
            found[f"permits in {name}"] = permits.running or permits._queue
            reloading_until = max(reader.reloads.busy.values(), default=0)
            found[f"reloads in {name}"] = reloading_until > node.clock.now()
            found[f"no filter in {name}"] = guard and guard._used and not guard.replicas.current
        return [f"{self} has {what}" for what, present in found.items() if present]

    def _alerted(self, kind, level, message, namespace=None):
        self._world.say(f"{self} reports {kind}: {message}")
        swallowed = kind in ("bloom_failed", "reload_failed") or "raised" in message
        if swallowed and "OriginError" not in message and "Overloaded" not in message:
            self._world.history.leftovers.append(f"{self} swallowed an error: {message}")
