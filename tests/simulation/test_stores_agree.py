"""The simulation runs on `MemoryStore`, so Redis's scripts have to do just the same.

Each seed sends the same generated requests to both, and compares every answer and all that is kept.
"""

import math
import random
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import asdict, replace

from tiered._base.budget import Budget
from tiered._base.runtime import BLOCKING, drive
from tiered._store import events, protocol, record
from tiered._store.events import Cause, Change, Kind
from tiered._store.floors import group_of
from tiered._store.open import open_store
from tiered._store.protocol import NOWHERE, Action, Swap
from tiered._store.record import COUNTABLE, COUNTER, DURABLE, STORED, Record
from tiered._store.writes import Commit, Edit, Outcome, Terms, Verb, write_on_shards

from .server import PREFIX, Server

SPACES, TEXTS, TAGS = ("a", "b"), ("1", "2"), ("t:1", "t:2", "u:1")
NAMES = [f"{PREFIX}:{space}:{text}".encode() for space in SPACES for text in TEXTS]
INPUTS = [f"{{{space}}}{text}" for space in SPACES for text in ("", *TEXTS)]
# Far from the present, so that no verdict depends on how long the test takes.
TIMES = (1000.0, 1001.0, 4e9, 4e9 + 1)
NOW, HOUR = 2000.0, 3_600_000
# Small enough for a few hundred tags to fill their share.
MEMORY = 3 << 20


class Shadow(Server):
    """Takes each epoch's name and start from Redis, so that both can get the same bytes."""

    def __init__(self, head):
        self.next_epoch = head
        clock = SimpleNamespace(now=0, chance=random.Random(0), stamp=time.time)
        super().__init__(clock, lambda *_: None, blind=False)
        self.audience, self.room = 0, MEMORY

    def new_epoch(self, *arguments, **options):
        epoch, start, _ = self.next_epoch
        self.random_bytes = lambda _: epoch
        self.clock = lambda: (
            (start + 0.5 - protocol.FIRST_TIMED_POSITION) / events.POSITIONS_A_SECOND
        )
        super().new_epoch(*arguments, **options)
        self.clock = time.time


class OnShards:
    def __init__(self, shadow):
        self._shadow = shadow

    async def edit(self, budget, commit):
        return await self._shadow.edit(commit, commit.edits)

    async def log(self, budget, commit, logged):
        return await self._shadow.log_only(commit, logged)


def comparable(entry):
    """A stored value or a fence may be dated by the clock of the store that took it."""
    found = record.unpack(entry, whole=False)
    if found and not found.kind and abs(found.born - time.time()) < 1000:
        return record.pack(replace(found, born=1.0))
    if found and abs(found.leased_until + time.time()) < 1000:
        return record.pack_lock(found.stamp, -1) + entry[record.DEADLINE_AT + 8 :]
    return entry


def of_entries(entries):
    return [*map(comparable, entries)]


def of_receipt(receipt):
    replies = [(each.outcome, each.ends_copies, comparable(each.entry)) for each in receipt.replies]
    return asdict(receipt) | {"time": 0, "replies": replies}


def of_page(page):
    era = page.era._replace(alive=0, lineage=b"")._asdict()
    return {"head": page.head, "messages": page.messages, "floors": page.floors, **era}


class Pair:
    def __init__(self, server, seed, sharded):
        self.server, self.chance, self.sharded = server, random.Random(seed), sharded
        server.call("CONFIG", "SET", "maxmemory", MEMORY)
        self.redis = open_store(server.url, PREFIX, {})
        self.redis.sharded = sharded
        self.cursor = self.first = self.ask(self.redis, "follow", NOWHERE).head
        self.memory = Shadow(self.cursor)
        self.story, self.seen, self.snapshot = [], set(), None
        # By entry, what names the receipt of its last `delete` on a shard, and when it was sent.
        self.deletes = {}

    def ask(self, store, method, *arguments):
        return drive(getattr(store, method)(Budget(BLOCKING, 5), *arguments))

    def both(self, method, *arguments, view=lambda answer: answer):
        answers = [self.ask(store, method, *arguments) for store in (self.redis, self.memory)]
        assert view(answers[0]) == view(answers[1]), (method, arguments)
        return answers[0]

    def pick(self, *choices):
        return self.chance.choice(choices)

    def rarely(self, share=0.1):
        return self.chance.random() < share

    def place(self):
        """Mostly the log's head."""
        epoch = self.first.epoch if self.rarely() else self.cursor.epoch
        return epoch, self.cursor.position - self.pick(0, 0, 0, 0, 1, 5)

    def entry(self, marks, kind=record.VALUE):
        pick = self.pick
        stamp = record.marked_stamp(marks, self.chance.randbytes(16))
        payload = pick(b"x", b"x", b"y", record.version_prefix("2") + b"x", b"long" * 300)
        tags = pick((), (), (), TAGS[:1], TAGS[:2], INPUTS[:1], TAGS[:1] * 300)
        expires = pick(*[NOW + 1] * 5, NOW)
        lease, facts = -pick(*TIMES) if marks else 0.0, (*self.place(), pick(*TIMES), expires)
        return record.pack(Record(stamp, lease, kind, *facts, tags, payload, marks))

    def terms(self, name, **conditions):
        pick, [found] = self.pick, self.ask(self.memory, "read", [name])
        seen = found[: record.STAMP_BYTES] if found and self.rarely(0.5) else b""
        floor = pick(0, 0, 0, self.cursor.position)
        tags, version = pick(b"", b"", TAGS[0].encode()), pick(b"", b"", record.version_prefix("2"))
        only = b"x" if self.rarely(0.2) and conditions.get("if_live") else b""
        return Terms(
            floor, tags, version, only=only, seen=seen, seen_live=not self.rarely(0.2), **conditions
        )

    def edit(self, name, index, late):
        """Each of the forms that the engine sends."""
        pick, entry = self.pick, self.entry
        marks = STORED | pick(0, DURABLE) | pick(0, COUNTABLE)
        fence = record.pack_lease(record.fence_stamp(bytes(16)), NOW, *self.place(), pick(*TIMES))
        drop = Edit(name, Verb.DROP, index, fence * self.sharded, HOUR, pick(*TIMES))
        [old] = map(record.unpack, self.ask(self.memory, "read", [name]))
        seen = (
            old.stamp if old and old.kind & 1 and not self.rarely() else bytes(record.STAMP_BYTES)
        )
        undo = Edit(name, Verb.REWRITE, index, terms=Terms(0, b"", b"", seen=seen, seen_live=True))
        if late:
            attempt, sent = self.deletes.get(name, (b"", 0))
            drop.attempt = attempt * (self.rarely(0.5) & (time.time() < sent + 10))
            return pick(replace(drop, own=pick(0, *TIMES), spares_durable=self.rarely(0.3)), undo)
        put, counter = Edit(name, Verb.PUT, index, entry(marks), HOUR), STORED | DURABLE
        step = pick(1, 1, -5, record.LARGEST_TOTAL - 1, 4 * record.LARGEST_TOTAL)
        count = Edit(name, Verb.COUNT, index, entry(counter, COUNTER), HOUR, step, self.terms(name))
        touch = Edit(name, Verb.TOUCH, index, b"", HOUR, NOW + pick(0, 5, 5))
        kind = COUNTER if (old and old.kind == COUNTER) or self.rarely(0.3) else record.VALUE
        return pick(
            drop,
            replace(drop, terms=self.terms(name)),
            replace(drop, terms=replace(self.terms(name, if_live=True), only=b"x")),
            put,
            put,
            replace(put, terms=self.terms(name, if_absent=True)),
            replace(put, terms=self.terms(name, if_live=True)),
            count,
            count,
            replace(count, data=b"", terms=self.terms(name, if_live=True)),
            replace(touch, terms=self.terms(name, if_live=True)),
            replace(undo, terms=Terms(math.inf, b"", b"", if_live=True)),
            replace(undo, data=entry(counter, kind), milliseconds=HOUR, number=pick(0, -1)),
        )

    def commit(self):
        chance, now, late = self.chance, time.time(), self.rarely(0.2)
        commit = Commit(chance.randbytes(16), [], [], *self.place(), now=NOW, late=late)
        for name in chance.sample(NAMES, self.pick(0, 1, 1, 1, 2, 3)):
            _, space, text = name.decode().split(":")
            commit.edits.append(self.edit(name, len(commit.changes), late))
            commit.changes.append(Change(Kind.KEY, space, [text]))
        if not commit.edits:
            flood = [f"{self.pick('t', 'u')}:{chance.random()}" for _ in range(200)]
            kind, space, names = self.pick(
                (Kind.TAG, "", chance.sample(TAGS, 2)),
                (Kind.TAG, "", flood),
                (Kind.KEY, self.pick(*SPACES), flood),
                (Kind.ALL_TAGS, "", [""]),
                *((kind, self.pick(*SPACES), [""]) for kind in (Kind.CLEAR, Kind.CLEAR_ABSENT)),
                (Kind.NOTICE, "a", ["news"]),
            )
            cause = self.pick(Cause.INVALIDATE, Cause.OVERFLOW)
            commit.changes.append(
                Change(kind, space, names, b"", cause, 1.0, self.pick(*TIMES[:2]), late)
            )
        if not late:
            commit.groups = [group_of(Kind.CLEAR, space) for space in SPACES]
            commit.tags = chance.sample([*TAGS, *INPUTS], self.pick(0, 0, 1))
            commit.sent = now - 120 * (self.rarely(0.03) and not self.sharded)
            commit.deadline = commit.sent + 60
            commit.prompt = commit.sent + (-1 if self.rarely(0.2) else 60)
        return commit

    def write(self):
        commit, full = self.commit(), self.rarely(0.05)
        self.story.append((commit, full))
        for edit in commit.edits if self.sharded and not (full or commit.late) else ():
            if edit.verb is Verb.DROP and edit.terms:
                self.deletes[edit.name] = commit.id + edit.change.to_bytes(2), commit.sent
        if full:
            self.server.call("CONFIG", "SET", "maxmemory", 1)
        self.memory.full_until = full
        # A request that comes twice runs once. One that is late or only invalidates need not.
        once = not (full or commit.late) and (
            not self.sharded or all(edit.verb or edit.terms for edit in commit.edits)
        )
        for _ in range(1 + (once and self.rarely())):
            in_redis = self.ask(self.redis, "write", commit)
            if self.sharded:
                in_memory = drive(write_on_shards(OnShards(self.memory), None, commit))
            else:
                in_memory = self.ask(self.memory, "write", commit)
            assert of_receipt(in_redis) == of_receipt(in_memory)
        self.seen |= {
            (e.verb, r.outcome) for e, r in zip(commit.edits, in_redis.replies, strict=True)
        }
        if full:
            self.server.call("CONFIG", "SET", "maxmemory", MEMORY)
        self.memory.full_until = 0

    def claim(self):
        lease = record.pack_lease(record.new_stamp(self.chance), 1.0, *self.place())
        self.both("claim", self.chance.sample(NAMES, 2), lease, view=of_entries)

    def swap(self):
        name, action = self.pick(*NAMES), self.pick(*Action)
        [found] = self.ask(self.memory, "read", [name])
        stamp = (found if found and not self.rarely() else self.entry(0))[: record.STAMP_BYTES]
        change = {
            Action.PUT: (self.entry(0, self.pick(record.ORDINARY_VALUE, record.ABSENT)), HOUR),
            Action.PATCH: (record.pack_lock(record.new_stamp(self.chance), NOW), HOUR),
        }
        self.both("swap", [Swap(name, stamp, action, *change.get(action, ()))])

    def follow_keys(self):
        self.both("follow_keys", self.place()[0], [self.pick(*SPACES)])

    def blob(self):
        data, expect = self.pick(b"", b"1", b"2"), self.pick(None, b"", b"1")
        stores, budget = (self.redis, self.memory), Budget(BLOCKING, 5)
        assert (
            len({drive(each.put_blob(budget, "b", data, 60, expect=expect)) for each in stores})
            == 1
        )
        self.both("get_blob", "b")

    def vouch(self):
        start, head = self.first.position, self.cursor.position  # No floor is above the head.
        tags = dict.fromkeys(TAGS[:2], min(start + 3, head))
        groups = {group_of(Kind.CLEAR, "a"): min(start + 2, head)}
        horizon = self.pick(None, min(start + 1, head))
        self.both("vouch", protocol.Testimony(self.place()[0], start, b"", groups, horizon, tags))

    def new_epoch(self):
        cause, retire = self.pick("retire", "restart", "all", "meta", "tags", "meta log"), b""
        self.story.append(cause)
        if cause == "retire":
            retire = self.cursor.epoch
        elif cause == "restart" and self.snapshot:
            self.server.restart(self.snapshot[0])
            self.server.call("CONFIG", "SET", "maxmemory", MEMORY)
            self.memory.restore(self.snapshot[1])
            self.memory.replication_id += 1
        elif cause == "restart":
            self.snapshot = self.server.snapshot(), self.memory.snapshot()
        elif cause == "all":
            self.server.call("FLUSHALL")
            self.memory.items.clear()
            self.memory.receipts.clear()
            self.memory.damaged.add("all")
        else:
            self.server.call("DEL", *(f"{PREFIX}::{{{PREFIX}}}{key}" for key in cause.split()))
            self.memory.damaged.update(cause.split())
        self.memory.next_epoch = self.ask(self.redis, "follow", self.cursor, retire).head
        self.ask(self.memory, "follow", self.cursor, retire)

    def compare_all(self):
        # A base above any other brings the floors.
        self.cursor = self.both("follow", self.cursor, b"", 1 << 52, view=of_page).head
        self.both("read", NAMES, view=of_entries)
        self.both("tag_floors", self.cursor.epoch, [*TAGS, "other", "{}", *INPUTS])


STEPS = {
    "write": 40,
    "claim": 2,
    "swap": 5,
    "follow_keys": 1,
    "blob": 1,
    "vouch": 1,
    "new_epoch": 1,
}


@pytest.mark.parametrize("seed", range(4))
def test_redis_and_memory_give_the_same_answers(server, seed):
    pair = Pair(server, seed, sharded=bool(seed % 2))
    try:
        for step in pair.chance.choices([*STEPS], STEPS.values(), k=800):
            pair.story.append(step)
            getattr(pair, step)()
            pair.compare_all()
    except AssertionError as error:
        error.add_note(f"After {pair.story[-3:]}")
        raise
    finally:
        pair.redis.close()
    usual = {(verb, outcome) for verb in Verb for outcome in (Outcome.DONE, Outcome.UNSURE)}
    assert usual <= pair.seen
