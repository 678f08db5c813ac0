"""One node's way to the server: a `Store` whose requests and replies take time, or go astray."""

from collections import deque

from tiered._base.budget import Held, NoReply, Unavailable
from tiered._base.runtime import drive
from tiered._store import events, record
from tiered._store.link.protocol import Counters
from tiered._store.writes import Outcome, Receipt, Reply, write_on_shards

from .history import Event, Span
from .scheduler import suspend
from .server import PREFIX, is_on_second_shard

# All else is a write or a script.
_PLAIN_READS = ("read", "news", "poll", "get_blob")


class Network:
    prefix = PREFIX.encode()
    subscribed = False
    # Until when each fault lasts.
    lossy = twice = slow = partition = refuse = deaf = 0.0

    def __init__(self, world, member):
        self._world = world
        self._member = member
        self.counters, self.sharded = Counters(), world.plan.sharded
        self.hides_shards = world.plan.hidden
        self._scheduler = world.scheduler
        self._random = world.chance.random
        self.server = world.primary
        self._connection = None
        self._shard = 0
        self._inbox = deque()
        self._missed = {}

    async def read(self, call, names):
        return await self._by_shard(call, "read", names, names, lambda s, some: s.read(call, some))

    async def claim(self, call, names, lease):
        found = await self._by_shard(
            call, "claim", names, names, lambda server, some: server.claim(call, some, lease)
        )
        if caller := self._scheduler.task.call:
            caller.budgets += any(
                entry and entry.leased_until for entry in map(record.unpack, found)
            )
        return found

    async def swap(self, call, swaps):
        names = [swap.name for swap in swaps]
        return await self._by_shard(call, "swap", names, swaps, lambda s, some: s.swap(call, some))

    async def write(self, call, commit):
        if self.sharded:
            receipt = await write_on_shards(self, call, commit)
        else:
            receipt = await self._log(call, commit, frozenset(), lambda s: s.write(call, commit))
        self._world.history.acknowledged[commit.id] = self._scheduler.now
        return receipt

    async def edit(self, call, commit):
        names = [edit.name for edit in commit.edits]
        try:
            replies = await self._by_shard(
                call, "edit", names, commit.edits, lambda s, some: s.edit(commit, some)
            )
        except NoReply as error:
            replies = [error] * len(names)
        missed = {n for n, r in zip(names, replies, strict=True) if isinstance(r, NoReply)}
        self._missed[commit.id] = frozenset(missed)
        return [Reply(Outcome.UNKNOWN, True) if isinstance(r, NoReply) else r for r in replies]

    def log(self, call, commit, logged):
        missed = self._missed.pop(commit.id, frozenset())
        return self._log(call, commit, missed, lambda server: server.log_only(commit, logged))

    async def follow(self, call, cursor, retire=b"", base=0, ages=()):
        asked = cursor, retire, base, ages
        page = await self._trip(call, "follow", lambda server: server.follow(call, *asked))
        server, era = self.server, page.era
        awaits_a_witness = era.prior.epoch and era.base == era.start
        is_known = server.shard_is_up() and server.shard_lineage == server.shard_id
        if self.sharded and is_known and not awaits_a_witness and self._random() < 0.3:
            server.bookmark = page.head
        return page

    def news(self, call, cursor):
        return self._trip(call, "news", lambda server: server.news(call, cursor))

    def poll(self, call):
        return self._trip(call, "poll", lambda server: server.poll(call))

    async def flush(self, call):
        if self.server.held:
            await self._trip(call, "flush", lambda server: server.flush(call))

    async def bookmarks(self, call, era):
        if not self.sharded:
            return []
        if not self.server.shard_is_up():
            raise Unavailable("the shard is dead")
        return await self._trip(call, "bookmarks", lambda server: server.bookmarks())

    def vouch(self, call, testimony):
        return self._trip(call, "vouch", lambda server: server.vouch(call, testimony))

    def read_log(self, call, cursor):
        return self._trip(call, "read_log", lambda server: server.follow(call, cursor))

    def tag_floors(self, call, epoch, tags):
        return self._trip(call, "tag_floors", lambda server: server.tag_floors(call, epoch, tags))

    def follow_keys(self, call, epoch, names):
        return self._trip(call, "follow_keys", lambda s: s.follow_keys(call, epoch, names))

    def put_blob(self, call, name, data, seconds, *, expect=None):
        return self._trip(
            call, "put_blob", lambda s: s.put_blob(call, name, data, seconds, expect=expect)
        )

    def get_blob(self, call, name):
        return self._trip(call, "get_blob", lambda server: server.get_blob(call, name))

    def close(self):
        self.subscribed = False

    def listen(self):
        def subscribe():
            self.subscribed = self._member.node.log.witness.listening = True
            self._member.node.pulse.nudge()

        self._scheduler.at(self._scheduler.now + self._latency(), subscribe)

    def publish(self, message):
        """Messages may be late or lost, but one socket keeps their order."""
        now = self._scheduler.now
        delay = self._latency()
        if not self.subscribed or now < self.partition or now < self.refuse:
            return
        if now < self.deaf or now < self.lossy:
            if self._random() < 0.7:
                return
            delay += self._random() * (max(self.deaf, self.lossy) - now)
        self._inbox.append(message)
        if len(self._inbox) == 1:
            self._scheduler.at(now + delay, self._hear)

    def _hear(self):
        scheduler, member = self._scheduler, self._member
        if member.paused_until <= scheduler.now:
            message = self._inbox.popleft()
            if self.subscribed:
                if self._world.tracing:
                    self._world.say(f"{member} hears {_show(message)}")
                member.node.listener.hear([message])
                member.stepped()
        if self._inbox:
            scheduler.at(max(scheduler.now, member.paused_until) + self._latency() / 4, self._hear)

    def _latency(self):
        return 0.0001 + 0.002 * self._random() ** 3

    async def _log(self, call, commit, missed, work):
        world, sent = self._world, self._member.composed[commit.id]

        async def log(server):
            server.repair()
            previous = server.head
            receipt = await work(server)
            if server.head == previous:
                return receipt
            if server.held:  # The window holds all the same, but nobody hears it at once.
                world.history.deafness.append(Span(self._scheduler.now, self._scheduler.now))
            changes = events.unpack_changes(events.unpack_event(server.last_event).payload)
            facts = (commit.id, changes, previous, missed, server.demoted)
            event = Event(self._member.index, sent, self._scheduler.stamp(), *facts)
            world.history.events.append(event)
            world.events_by_cursor[server.head] = event
            if world.tracing:
                world.say(f"redis logs {_show(server.last_event)}")
            return receipt

        return await self._trip(call, "write", log)

    async def _by_shard(self, call, what, names, items, work):
        if self._world.tracing:
            what += " " + " ".join(name.decode()[len(PREFIX) + 1 :] for name in names)
        shard = self._shard_now()
        lost = [shard is None and is_on_second_shard(name) for name in names]
        some = [item for item, gone in zip(items, lost, strict=True) if not gone]
        # A shard that was away or has restarted takes a new connection.
        self.counters.opened += shard not in (None, self._shard)
        self._shard = shard
        replies = iter(await self._trip(call, what, lambda s: work(s, some)) if some else ())
        dead, broke = Unavailable("the shard is dead"), self._shard_now() != shard
        found = [dead if gone else next(replies) for gone in lost]
        return [
            dead if broke and is_on_second_shard(name) else reply
            for name, reply in zip(names, found, strict=True)
        ]

    def _shard_now(self):
        return self.server.shard_id if self.server.shard_is_up() else None

    async def _trip(self, call, what, work):
        scheduler, world, random = self._scheduler, self._world, self._random
        task, began, server = scheduler.task, scheduler.now, self.server
        if task.doomed:
            await suspend()
        if call.left <= 0:
            raise NoReply("the call ran out of time")
        boot, turn, budget = server.boot, task.turn, call.left
        up, down = self._latency(), self._latency()
        if self._connection != (server, boot) or random() < 0.01:  # Or the pool grows.
            self._connection = (server, boot)
            self.counters.opened += 1
        outcome = []

        def land(answer=True):
            if server.boot != boot or scheduler.now < server.down_until:
                reply = Unavailable("the connection was reset")
                world.history.troubles.append(Span(began, scheduler.now + min(down, budget)))
            else:
                reply = drive(work(server))
            if world.tracing and (what != "follow" or not answer):
                late = "" if answer else " (no one waits for the reply)"
                world.say(f"redis runs {self._member}'s {what}{late}: {_show(reply)}")
            if answer:
                outcome.append(reply)
                scheduler.wake(task, turn, scheduler.now + down)

        if began < self.slow:
            up += call.timeout * 0.7 * random() ** 2
            down += call.timeout * 0.7 * random() ** 2
        if began < self.partition:
            # TCP sends it again, and may get through afterwards.
            up += self.partition - began + random() if random() < 0.3 else 1e9
        elif began < self.lossy:
            fate = random()
            if fate < 0.1:
                up = 1e9
            elif fate < 0.2:
                down = 1e9
            elif fate < 0.3:
                up += call.timeout * (1 + 2 * random())
        if began < self.twice and up < 1e6 and random() < 0.5:
            # The connection breaks and the link sends again. A proxy may hold the first copy back.
            first = up + (call.timeout * random() ** 3 if random() < 0.6 else 0)
            scheduler.at(began + first, land, False)
            world.history.troubles.append(Span(began, began + first))
            up += down + self._latency()
            self.counters.opened += 1
            self.counters.resent += 1
        up = max(up, server.frozen_until - began + up / 1e3)
        held = (
            up < min(budget, server.holding_until - began) and what.split()[0] not in _PLAIN_READS
        )
        if held:
            up = server.holding_until - began + up / 1e3

        if began < self.refuse:
            outcome.append(Unavailable("the connection was refused"))
            scheduler.wake(task, turn, began + min(down, budget))
        elif up + down <= budget:
            scheduler.at(began + up, land)
        else:
            if up < 1e6:
                scheduler.at(began + up, land, False)
            world.history.troubles.append(
                Span(began, began + (up if budget < up < 1e6 else budget))
            )
            # What little time a call had left says nothing about Redis.
            verdict = Held if held else Unavailable if budget > call.timeout / 2 else NoReply
            outcome.append(verdict("Redis did not answer in time"))
            scheduler.wake(task, turn, began + budget)
        try:
            waited = await suspend() - began
        except BaseException:
            self._connection = None
            raise
        call.left -= waited
        if task.call:
            task.call.waited += waited
        if isinstance(outcome[0], NoReply):
            # A new connection to a server that names itself as before needs no new check.
            if world.plan.blind or not isinstance(outcome[0], Held):
                self._connection = None
            if world.tracing:
                world.say(f"{self._member}'s {what} fails: {outcome[0]}")
            raise outcome[0]
        return outcome[0]


def _show(reply):
    if isinstance(reply, list):
        return ", ".join(map(_show, reply))
    if isinstance(reply, Receipt):
        flags = [name for name in ("stale", "expired") if getattr(reply, name)]
        return " ".join([_show([*reply.replies]), *flags])
    if isinstance(reply, Reply):
        return reply.outcome.name
    if not isinstance(reply, bytes):
        return type(reply).__name__ if isinstance(reply, tuple) else repr(reply)
    if event := events.unpack_event(reply):
        changes = [
            f"{change.kind.name} {change.namespace}{change.names}{' again' * change.late}"
            for change in events.unpack_changes(event.payload)
        ]
        return f"{event.epoch[:2].hex()}/{event.position} {', '.join(changes)}"
    if entry := record.unpack(reply):
        kind = ("lease", f"value {entry.payload[-3:].hex()}", "absent")[
            entry.kind % 3 or entry.kind // 3
        ]
        return f"{kind} of {entry.epoch[:2].hex()}/{entry.position}"
    return repr(reply[:16])
