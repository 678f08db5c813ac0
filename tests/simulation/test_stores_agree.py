"""The simulation runs on `MemoryStore`, so Redis's scripts have to do just the same."""

import random

import pytest

from tiered._base.budget import Budget
from tiered._base.runtime import BLOCKING, drive
from tiered._store import events, record
from tiered._store.events import Change, Kind
from tiered._store.open import open_store
from tiered._store.protocol import NOWHERE, Action, Swap
from tiered._store.writes import Commit, Edit, Verb

SPACES, TEXTS, TAGS = ("a", "b", "c"), ("1", "2", "3"), ("t1", "t2", "t3")
NAMES = [f"p:{space}:{text}".encode() for space in SPACES for text in TEXTS]
INPUTS = [f"{{{space}}}{text}" for space in SPACES for text in ("", *TEXTS)]


class Run:
    """Random steps on one store. Each returns what it saw, with positions from the log's start."""

    def __init__(self, url, seed):
        self.store, self.chance = open_store(url, "p", {}), random.Random(seed)
        self.start = self.head = self.call("follow", NOWHERE).head

    def call(self, method, *arguments):
        return drive(getattr(self.store, method)(Budget(BLOCKING, 5), *arguments))

    def some(self, choices):
        return self.chance.sample(choices, self.chance.randint(1, 3))

    def since_start(self, positions):
        return [max(position - self.start.position, 0) for position in positions]

    def value(self):
        return record.new_stamp(self.chance) + self.chance.randbytes(8), 60_000

    def write(self):
        chance = self.chance
        changes = [Change(Kind.KEY, space, self.some(TEXTS)) for space in self.some(SPACES)]
        edits = [
            Edit(f"p:{change.namespace}:{text}".encode(), Verb.DROP, index)
            for index, change in enumerate(changes)
            for text in change.names
        ]
        changes += [Change(Kind.TAG, "", self.some(TAGS))] * (chance.random() < 0.3)
        changes += [Change(Kind.CLEAR, chance.choice(SPACES), [""])] * (chance.random() < 0.2)
        receipt = self.call("write", Commit(chance.randbytes(16), changes, edits))
        return self.since_start([receipt.position]), receipt.replies

    def follow_keys(self):
        return self.call("follow_keys", self.start.epoch, [self.chance.choice(SPACES)])

    def claim(self):
        lease = record.pack_lease(record.new_stamp(self.chance), 1.0, bytes(8), 0)
        return self.call("claim", self.some(NAMES), lease)

    def swap(self):
        name, action = self.chance.choice(NAMES), self.chance.choice(list(Action))
        [found] = self.call("read", [name])
        stamp = found if found and self.chance.random() < 0.8 else self.value()[0]
        put = () if action is Action.DELETE else self.value()
        return self.call("swap", [Swap(name, stamp[: record.STAMP_BYTES], action, *put)])

    def state(self):
        page = self.call("follow", NOWHERE)
        log = map(events.unpack_event, self.call("follow", self.start).messages)
        return (
            self.call("read", NAMES),
            self.since_start(self.call("tag_floors", self.start.epoch, [*TAGS, "{}", *INPUTS])),
            dict(zip(page.floors, self.since_start(page.floors.values()), strict=True)),
            [(each.event_id, each.payload) for each in log],
        )


@pytest.mark.parametrize("seed", range(3))
def test_redis_and_memory_give_the_same_answers(server, seed):
    runs = Run(server.url, seed), Run(f"memory://agree{seed}", seed)
    steps = random.Random(seed).choices(
        ["write", "claim", "swap", "follow_keys"], [9, 4, 4, 1], k=120
    )
    try:
        for step in steps:
            in_redis, in_memory = ((getattr(run, step)(), run.state()) for run in runs)
            assert in_redis == in_memory, step
    finally:
        for run in runs:
            run.store.close()
