"""`MemoryStore` with the ways in which a real Redis forgets, and what the scripts then do."""

from copy import copy
from math import inf

from msgspec.structs import replace

from tiered._store import events, protocol
from tiered._store.memory.edits import Call
from tiered._store.memory.store import MemoryStore
from tiered._store.protocol import NOWHERE, Action, Bookmark, Full, Loss, Poll

PREFIX = "sim"
# Of the scheduler's clock.
SERVER_AHEAD = 9000
_BOOKKEEPING = (
    *("head", "era", "alive", "log", "log_bytes", "floors", "tags", "horizon", "followed"),
    *(
        "inputs",
        "inputs_horizon",
        "lineage",
        "damaged",
        "held",
        "due",
        "shown",
        "receipts",
        "is_trimmed",
        "late",
        "tagged",
        "bookmark",
    ),
)


def is_on_second_shard(name):
    """Odd keys are on the shard that does not hold the log."""
    return name[-1:] in b"13579" and b"::" not in name


class Server(MemoryStore):
    # Grows with each restart, which ends every connection.
    boot = 0
    # Of the second shard: it grows with each rollback, and an epoch records it.
    shard_id = shard_lineage = former_shard_id = 0
    bookmark = None
    replication_id = 0
    demoted = False
    down_until = frozen_until = holding_until = full_until = shard_down_until = due = 0.0
    held = ()

    def __init__(self, scheduler, broadcast, blind):
        self._scheduler = scheduler
        self._broadcast = broadcast
        self._blind = blind
        # By request: its answer, and until when that is kept.
        self.receipts = {}
        self._rechecked = {}
        # Subscribers beyond the nodes that are simulated.
        self.audience = scheduler.chance.choice([0, 0, 1000, 10_000])
        super().__init__(PREFIX, lambda: scheduler.now + SERVER_AHEAD, scheduler.chance.randbytes)

    @property
    def identity(self):
        return b"" if self._blind else b"%d" % self.replication_id

    def new_epoch(self, *arguments, **options):
        self.lineage = self.replication_id
        self.former_shard_id, self.shard_lineage = self.shard_lineage, self.shard_id
        # Which of the keys "meta", "tags" and "log" are missing, or "all".
        self.damaged = set()
        super().new_epoch(*arguments, **options)
        if self.held and self.era.prior.epoch:
            self.era = self.era._replace(withheld=events.unpack_event(self.held[0]).position)
        self.held, self.shown = (), (NOWHERE, 0.0)

    def announce(self, event):
        self.last_event = event
        self.held += (event,)
        self.publish_held(alone=len(self.held) == 1)

    def publish_held(self, *, alone=False, forced=False):
        now = self.clock()
        if self.held and (now >= self.due or forced):
            bundle = events.BUNDLE + b"".join(b"%d %b" % (len(each), each) for each in self.held)
            self.publish(self.held[0] if alone else bundle)
            self.held = ()
            if self.audience >= protocol.LARGE_FLEET:
                gap = self.audience * protocol.GAP_A_SUBSCRIBER
                self.due = min(
                    max(self.due, now - protocol.BURST) + gap, now + protocol.LONGEST_GAP
                )
                self.shown = self.head, now

    def publish(self, message):
        self._broadcast(self, message)

    def snapshot(self):
        books = {name: copy(getattr(self, name)) for name in _BOOKKEEPING}
        return self._scheduler.stamp(), books, dict(self.items)

    def restore(self, snapshot):
        _, books, items = snapshot
        for name, value in books.items():
            setattr(self, name, copy(value))
        self.items.clear()
        self.items.update(items)

    def restore_shard(self, snapshot):
        _, books, items = snapshot
        self.shard_id, self.bookmark = self.shard_id + 1, books["bookmark"]
        for name in filter(is_on_second_shard, {**self.items, **items}):
            self.items.pop(name, None)
            if name in items:
                self.items[name] = items[name]

    def repair(self, known=0):
        if gone := self.damaged:
            loss = Loss.ALL if "all" in gone else Loss.FLOORS
            self.new_epoch(loss, known, head_kept=not ("all" in gone or "log" in gone))
            if "meta" in gone:
                self.floors, self.followed, self.tagged, start = {}, {}, 0, self.era.start
                self.era = self.era._replace(intact=start, alive=self.clock(), withheld=0)
        elif self.lineage != self.replication_id:
            self.new_epoch(known=known)

    async def follow(self, call, cursor, retire=b"", base=0, ages=()):
        self.repair(cursor.position)
        if self.shard_lineage != self.shard_id and self.shard_is_up():
            self.new_epoch(known=cursor.position)
        page = await super().follow(call, cursor, retire, base)
        shown_at = self.shown[1]
        self.publish_held()
        if not self.held:
            self.shown = self.head, page.time
        second, last = int(page.time), self._rechecked
        turns = {age: last.get(age, 0) for age in ages if last.get(age) != second}
        last.update(dict.fromkeys(turns, second))
        # In a crowd, someone has always just been here.
        return page._replace(shown_at=page.time if self.audience else shown_at, turns=turns)

    async def news(self, call, cursor):
        """Plain reads, which repair nothing."""
        if self.damaged & {"meta", "all"}:
            return NOWHERE, []
        later = [each for each in self.log if events.unpack_event(each).position > cursor[1]]
        return self.head, later[: protocol.NEWS_EVENTS]

    async def poll(self, call):
        if self.damaged & {"meta", "all"} or self.shard_lineage != self.shard_id:
            return None
        return Poll(self.head, self.era.base, self.alive, *self.shown, self.due)

    async def flush(self, call):
        self.repair()
        self.publish_held(forced=True)

    async def vouch(self, call, testimony):
        if not self.damaged:
            await super().vouch(call, testimony)

    async def tag_floors(self, call, epoch, tags):
        return None if self.damaged else await super().tag_floors(call, epoch, tags)

    async def follow_keys(self, call, epoch, namespaces):
        return not self.damaged and await super().follow_keys(call, epoch, namespaces)

    async def claim(self, call, names, lease):
        if self.is_full():
            return [Full() if raw is None else raw for raw in await self.read(call, names)]
        return await super().claim(call, names, lease)

    async def swap(self, call, swaps):
        if self.is_full():
            swaps = [
                swap._replace(action=Action.DELETE, data=b"")
                if swap.action is Action.PUT
                else swap._replace(data=b"")
                for swap in swaps
            ]
        return await super().swap(call, swaps)

    async def put_blob(self, call, name, data, seconds, *, expect=None):
        if data and self.is_full():
            return False
        return await super().put_blob(call, name, data, seconds, expect=expect)

    async def write(self, call, commit):
        if earlier := self._receipt(commit.id):
            return copy(earlier)
        receipt = await super().write(call, commit)
        if not commit.late:
            self.receipts[commit.id] = copy(receipt), self.clock() + commit.deadline - commit.sent
        return receipt

    async def edit(self, commit, edits):
        """As on a shard, which cannot see the log."""
        replies, now = [], self.clock()
        for edit in edits:
            id = edit.name, edit.attempt if commit.late else commit.id + edit.change.to_bytes(2)
            reply = self._receipt(id) if commit.late or edit.verb or edit.terms else None
            if commit.late or not reply:
                applied = bool(reply and reply.ends_copies)
                reply = self.apply(
                    Call(commit, now, True, full=self.is_full(), applied=applied), edit
                )
            if not commit.late and (edit.verb or edit.terms):
                longer = 1 if edit.verb else 5
                self.receipts[id] = reply, now + commit.deadline - commit.sent + longer
            replies.append(reply)
        return replies

    async def log_only(self, commit, logged):
        return await self.write(None, replace(commit, changes=list(logged), edits=[]))

    def _receipt(self, id):
        answer, until = self.receipts.get(id, (None, inf))
        return answer if self.clock() <= until else None

    async def bookmarks(self):
        if self.former_shard_id == self.shard_id:
            return []
        return self.bookmark and [Bookmark(self.bookmark, is_on_second_shard)]

    def shard_is_up(self):
        return self._scheduler.now >= self.shard_down_until

    def is_full(self):
        return self._scheduler.now < self.full_until
