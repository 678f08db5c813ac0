"""One seed's run: calls and faults, then calm, then a last look at every key on every node."""

import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from tiered._base.runtime import ASYNC
from tiered._config.sources import Config

from .faults import Faults
from .history import History
from .member import Member
from .origin import Origin
from .plan import SHRUNK, STORED, draw
from .scheduler import Livelock, Scheduler
from .server import PREFIX, Server
from .stored_workload import StoredClient
from .workload import Client

# After the last fault: time for the slowest loads to queue up, and for leases to lapse.
PATIENCE = 45.0


class SharedConfig(Config):
    """Checking settings costs as much as a whole run, so the nodes share the result."""

    def namespace(self, name, settings):
        known = vars(self).setdefault("known", {})
        shape = (name, *settings)
        if shape not in known:
            known[shape] = super().namespace(name, settings)
        return known[shape]


class World:
    def __init__(self, seed, tracing, plan=None):
        self.chance = random.Random(seed)
        self.tracing = tracing
        self.plan = plan = plan or draw(self.chance)
        self.history = History(plan, tracing)
        self.scheduler = Scheduler(self.chance)
        self.members = []
        self.events_by_cursor = {}
        self.primary = Server(self.scheduler, self.broadcast, plan.blind)
        self.origin = Origin(self)
        settings = {
            "prefix": PREFIX,
            "coherence_window": plan.window,
            "redis_timeout": plan.timeout,
            "recovery": plan.recovery,
        }
        self.config = SharedConfig({"url": "memory://", **settings})
        self.over = False
        self._clients = []

    def say(self, text):
        if self.tracing:
            self.history.trace.append(f"{self.scheduler.now:9.4f}  {text}")

    def living(self):
        return [member for member in self.members if member.alive]

    def broadcast(self, server, message):
        for member in self.members:
            if member.network.server is server:
                member.network.publish(message)

    @contextmanager
    def running(self):
        with ExitStack() as patches:
            patches.enter_context(patch.object(ASYNC, "wait", self.scheduler.wait))
            for module, name, small in SHRUNK:
                if name in self.plan.shrunk:
                    patches.enter_context(patch.object(module, name, small))
            try:
                for _ in range(self.plan.nodes):
                    Member(self)
                yield self
            finally:
                self.tracing, self.over = False, True
                for member in self.members:
                    self.scheduler.destroy(member)
                    member.node.health.closed = True

    def play(self):
        self._schedule()
        try:
            self.scheduler.advance(self.plan.duration)
            self.origin.healthy = True
            if self._settle():
                self.say("all is calm")
                self.history.calm = self.scheduler.stamp()
                self._clients = [self.scheduler.spawn(m, self._look(m)) for m in self.living()]
                self._settle()
        except Livelock as error:
            self.history.leftovers.append(f"a livelock: {error}")

    def _schedule(self):
        chance, plan, at = self.chance, self.plan, self.scheduler.at
        faults = Faults(self)

        def near(moment):
            spread = chance.choice((0.005, 0.005, 0.05, 0.05, 0.5, 1.5 * plan.window))
            return min(moment + spread * chance.random(), plan.duration)

        def strike(kind, target):
            # The first calls after a fault has begun, and after it has ended, are the telling ones.
            first = "act" if target[0] == STORED else "read"
            began = self.scheduler.now
            for time in began, faults.strike(kind):
                for _ in range(chance.randint(0, 3)):
                    at(time + 0.004 * chance.random() ** 2, self._begin, *target, first)
            # What is queued meanwhile has to spare what other nodes store meanwhile.
            for _ in range(chance.randint(0, 4) * (target[0] == STORED)):
                at(chance.uniform(began, time), self._begin, *target, "write")

        bursts = []
        for _ in range(plan.bursts):
            if not bursts or chance.random() < 0.6:
                stored = plan.roles and chance.random() < 0.85
                space = STORED if stored else chance.choice(list(plan.spaces))
                target = space, chance.randrange(plan.keys)
            moment = plan.duration * chance.random() * 0.9
            bursts.append((moment, target))
            for _ in range(chance.randint(3, 10)):
                at(near(moment), self._begin, *target, "act")
        for kind in plan.faults:
            for _ in range(chance.choice((1, 1, 2))):
                moment, target = chance.choice(bursts)
                time = max(near(moment) - 0.003, 0)
                at(time, strike, kind, target)
                if kind in ("restart", "failover", "shard_rollback"):
                    lost = chance.choice((0.02, 0.3, 1.0)) * time
                    at(time - lost, faults.take_snapshot)
                    at(time - lost * chance.random(), self._begin, *target, "write")

    def _begin(self, space, key, what):
        chance, scheduler = self.chance, self.scheduler
        if chance.random() < 0.15:
            key = chance.randrange(self.plan.keys)
        member = chance.choice(self.living())
        client = (StoredClient if space == STORED else Client)(self, member, space, key)
        task = scheduler.spawn(member, getattr(client, what)())
        self._clients.append(task)
        if chance.random() < 0.07:
            delay = chance.choice((0.002, 0.01, 0.3)) * chance.random()
            for_good = chance.random() < 0.5
            scheduler.at(scheduler.now + delay, lambda: scheduler.cancel(task, for_good=for_good))

    def _settle(self):
        scheduler, history = self.scheduler, self.history
        deadline = scheduler.now + PATIENCE
        while scheduler.now < deadline:
            faults = history.troubles + history.deafness
            scheduler.advance(max([scheduler.now + 0.05, *(span.end + 0.01 for span in faults)]))
            calm = all(span.end < scheduler.now for span in history.troubles)
            if calm and all(task.done for task in self._clients) and not self._leftovers():
                return True
        history.leftovers += self._leftovers()
        history.leftovers += [f"{task.call} never ended" for task in self._clients if not task.done]
        return False

    def _leftovers(self):
        started = [member for member in self.living() if member.node.pulse.started]
        return [text for member in started for text in member.leftovers()]

    async def _look(self, member):
        await Client(self, member, "a", 0).catch_up()
        for space in self.plan.spaces:
            for key in range(self.plan.keys):
                await Client(self, member, space, key).read("peek")
        for key in range(len(self.plan.roles)):
            client = StoredClient(self, member, STORED, key)
            await client.read()
            await client.act()


def simulate(seed, *, tracing=False):
    """The seed's history: the same in every process."""
    with World(seed, tracing).running() as world:
        world.play()
    return world.history
