"""What goes wrong: one method for each name in `plan.FAULTS`, given how long it lasts."""

from tiered._tools.drill.linearizability import Call

from .history import Span
from .member import Member
from .server import Server


class Faults:
    def __init__(self, world):
        self._world = world
        self._chance = world.chance
        self._scheduler = world.scheduler
        self.take_snapshot()
        self._split_until = 0.0

    def strike(self, kind, member=None):
        """Returns when it ends."""
        world, now = self._world, self._scheduler.stamp()
        member = member or self._chance.choice(world.living())
        until = now + world.plan.window * self._chance.choice((0.1, 1, 2.5)) * self._chance.uniform(
            0.5, 1
        )
        (world.history.deafness if kind == "deaf" else world.history.troubles).append(
            Span(now, until)
        )
        world.say(f"FAULT {kind} ({member}, until {until:.4f})")
        if kind in ("lossy", "twice", "slow", "partition", "refuse", "deaf"):
            for each in world.living() if self._chance.random() < 0.3 else [member]:
                setattr(each.network, kind, max(until, getattr(each.network, kind)))
        else:
            getattr(self, kind)(member, until)
        return until

    def take_snapshot(self):
        self._snapshot = self._world.primary.snapshot()
        self._note("snapshot")
        self._world.say("redis takes a snapshot")

    def pause(self, member, until):
        member.paused_until = max(member.paused_until, until)
        self._world.history.pauses.append(Span(self._scheduler.now, until))
        if self._chance.random() < 0.3:  # Again, just as the calls that piled up have begun.
            self._scheduler.at(until + 0.0015 * self._chance.random(), self.strike, "pause", member)

    def kill(self, member, until):
        self.join(member, until)
        member.life.ended = self._scheduler.stamp()
        member.network.close()
        self._scheduler.destroy(member)

    def close(self, member, until):
        self.join(member, until)
        member.life.ended = self._scheduler.stamp()
        self._scheduler.spawn(member, member.cache.aclose())

    def join(self, member, until):
        Member(self._world)

    def freeze(self, member, until):
        self._world.primary.frozen_until = until

    def hold_writes(self, member, until):
        self._world.primary.holding_until = until

    def full(self, member, until):
        self._world.primary.full_until = until

    def dead_shard(self, member, until):
        self._world.primary.shard_down_until = until

    def shard_rollback(self, member, until):
        """The shard without the log restarts from the snapshot, or its replica takes over."""
        world = self._world
        world.primary.restore_shard(self._snapshot)
        if self._chance.random() < 0.5:
            self.dead_shard(member, until)
        world.history.breaks.append(self._scheduler.now)
        self._note("rollback", key=1)

    def flush(self, member, until):
        self._world.primary.items.clear()
        self._world.primary.damaged.add("all")
        self._note("loss")

    def evict_log(self, member, until):
        server, gone = self._world.primary, self._chance.choice(("meta", "tags", "log", "meta log"))
        self._world.history.breaks.append(self._scheduler.now)
        if "log" in gone:
            server.log.clear()
            server.log_bytes = 0
        if gone != "log":  # No script misses that alone.
            server.damaged.update(gone.split())

    def evict(self, member, until):
        items = self._world.primary.items
        for name in sorted(items):
            if self._chance.random() < 0.6:
                del items[name]
        self._note("loss")

    def restart(self, member, until):
        server = self._world.primary
        server.boot += 1
        server.down_until = until if self._chance.random() < 0.6 else 0.0
        self._roll_back(server)
        if self._chance.random() < 0.3:
            self.join(member, until)

    def failover(self, member, until):
        """A replica that lags takes over. The old primary serves each node until it finds out."""
        world, now = self._world, self._scheduler.now
        if now <= self._split_until:
            return
        self._split_until = until
        old, new = world.primary, Server(self._scheduler, world.broadcast, world.plan.blind)
        old.demoted = True
        new.replication_id = old.replication_id
        self._roll_back(new)
        world.primary = new
        for each in world.living():
            moves = self._chance.choice((now, until, self._chance.uniform(now, until)))
            each.life.misled.append(Span(now, moves))
            self._scheduler.at(moves, self._move, each, new)

    def _move(self, member, server):
        member.network.server = server
        self._world.say(f"{member} finds the new primary")

    def _note(self, kind, key=None):
        stamp = self._scheduler.stamp
        self._world.history.setbacks.append(Call(kind, key, stamp(), stamp()))

    def _roll_back(self, server):
        world = self._world
        self._note("rollback")
        world.history.breaks.append(self._scheduler.now)
        server.restore(self._snapshot)
        server.replication_id += not world.plan.blind
        for event in world.history.events:
            if event.landed > self._snapshot[0]:
                event.rolled_back = True
                if world.plan.blind:
                    event.forgotten = min(event.forgotten, self._scheduler.now)
