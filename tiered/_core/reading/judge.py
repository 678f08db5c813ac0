"""One round trip to Redis, and the one judge of the entries that come back.

An entry counts if it is whole, of this epoch and this version, and above the floors of its
namespace and its tags. It is a *hit* if it is fresh too, and right for every caller.
"""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.interrupts import reraise_interrupt
from tiered._core import inputs
from tiered._core.coherence.floors import Floors
from tiered._core.leases import Lease
from tiered._core.local.entry import Entry
from tiered._core.local.tags import Tags
from tiered._core.parts import Part, Services
from tiered._core.reading.request import Query
from tiered._core.space import Space
from tiered._core.targets import ANY_TAG
from tiered._store.floors import Floor
from tiered._store.protocol import Found
from tiered._store.record import (
    COUNTER,
    ORDINARY_ABSENT,
    ORDINARY_VALUE,
    RAISED,
    TOUCHED,
    Record,
    event_of_fence,
    plain_values,
    unpack,
)
from tiered._values.coder import Unreadable

# A reply with only hits adds one to `hit_score` and any other takes four, so it is positive above
# 80% hits.
_MISS_PENALTY = 4
TOP_SCORE = 16
FIRST_HIT_SCORE = -TOP_SCORE

# Whether one of the caller's transactions will invalidate a key or one of its tags.
Touched = Callable[[str, tuple[str, ...]], bool]


class Reply(msgspec.Struct, gc=False):
    """What Redis has for a key."""

    raw: Found
    # None unless it is a lease or a value that counts. A value has an entry, and a copy of it.
    record: Record | None
    entry: Entry | None = None
    value: Any = None


class Fetched(msgspec.Struct, gc=False):
    """The result of one round trip. It stays empty if a new epoch begins meanwhile.

    Make it before checking for pending writes: any later write then changes the floors or the tick.
    """

    floors: Floors
    tick: int
    # The replies, if the caller has them already.
    found: Sequence[Found] = ()
    hits: dict[str, Any] = {}
    # The local entries of the hits that the caller wanted one for.
    entries: dict[str, Entry] = {}
    others: dict[str, Reply] = {}


class Judge(Part):
    def __init__(self, node: Services, space: Space) -> None:
        super().__init__(node)
        # Above zero, a call sends GET first. Otherwise it reads and leases in one command.
        self.hit_score = FIRST_HIT_SCORE
        self._space = space
        # Whether no setting makes an entry less fresh than its header says.
        self._trusts_headers = not (space.retimes or space.asks_ttl or space.settings.tags)

    async def fetch(
        self,
        budget: Budget,
        fetched: Fetched,
        query: Query,
        texts: Collection[str],
        wanted: Collection[str],
        lease: Lease | None = None,
        touched: Touched | None = None,
    ) -> None:
        """Read and judge the keys. `wanted` hits get a local entry, and misses get the `lease`."""
        store, floors, hits = self._remote.store, fetched.floors, fetched.hits
        names = self._space.names(texts)
        try:
            if lease:
                found = await self._leases.claim(budget, lease, names)
            else:
                found = fetched.found or await store.read(budget, names)
            if store.counters.opened != self._pulse.checked:
                await self._check_server(budget)
            if self._log.floors is not floors:
                return
            hits = fetched.hits = self.plain_hits(floors, texts, found, wanted, query.tags)
            closer = {}
            if len(hits) < len(texts):
                pairs = zip(texts, found, strict=True)
                closer = {
                    t: Reply(raw, unpack(raw, view=True)) for t, raw in pairs if t not in hits
                }
                if unknown := self._void(floors, query, closer, touched):
                    await self._ask_floors(budget, floors, closer, unknown)
        except NoReply as error:
            failure = Reply(self.failure(error), None)
            closer = {text: failure for text in texts if text not in hits}
            if lease:
                lease.secure = False
        if closer and self._log.floors is floors:
            self._sort(fetched, closer, wanted)
        if fetched.others:
            self.hit_score = max(self.hit_score - _MISS_PENALTY, -TOP_SCORE)
        elif self.hit_score < TOP_SCORE:
            self.hit_score += 1

    def plain_hits(
        self,
        floors: Floors,
        texts: Collection[str],
        found: Sequence[Found],
        wanted: Collection[str],
        known: Mapping[str, tuple[str, ...]] = {},
    ) -> dict[str, Any]:
        """The values of those that are hits by their header alone, and need no local entry.

        `known`: by key, the tags that the reader gives it.
        """
        if wanted is texts or not self._trusts_headers:
            return {}
        if wanted:
            found = [None if t in wanted else raw for t, raw in zip(texts, found, strict=True)]
        space, now = self._space, self._clock.now() + self._clock.offset
        floor = floors.groups.get(space.cleared, 0) if floors.groups else 0
        oldest, readers = now - space.longest_ttl, space.coder.readers
        admits = partial(self._admits, floors, known)
        return plain_values(
            texts, found, floors.epoch, floor, now, oldest, space.version, readers, known, admits
        )

    def failure(self, error: NoReply) -> NoReply:
        """What stands for each key's reply when there was none."""
        self._health.fail(error)
        return Unavailable("") if self._health.down else error

    async def _check_server(self, budget: Budget) -> None:
        """A new connection may lead to a server that was rolled back since the last heartbeat."""
        if not await self._pulse.catch_up(budget):
            raise NoReply

    def _void(
        self, floors: Floors, query: Query, replies: dict[str, Reply], touched: Touched | None
    ) -> set[str]:
        """Take away the records that do not count. Returns the tags to ask Redis about."""
        space, doubts = self._space, set[str]()
        for text, reply in replies.items():
            if (record := reply.record) is None:
                space.counters.unreadable += type(reply.raw) is bytes
            elif not floors.keeps(space, text, record) or (
                not record.kind and self._log.position_of(event_of_fence(record.stamp))
            ):
                reply.record = None
            elif record.tags or query.tags or space.settings.tags:
                if (unknown := self._judge_tags(floors, query, text, record, touched)) is None:
                    reply.record = None
                else:
                    doubts.update(unknown)
        return doubts

    def _judge_tags(
        self, floors: Floors, query: Query, text: str, record: Record, touched: Touched | None
    ) -> list[str] | None:
        """As `Floors.judge`, once the record has the tags that its reader would give it."""
        space, tags = self._space, query.tags.get(text, ())
        try:
            if record.kind and space.settings.tags:
                tags += space.tags_of(query.keys[text], self._open(record)[0])
        # The load that follows will raise the same error, if it matters.
        except Exception as error:
            reraise_interrupt(error)
            return None
        if tags and tags != record.tags:
            # If the reader cannot work out the tags, the writer's tags are enough.
            known = (tag for tag in tags if tag != ANY_TAG or not record.tags)
            record.tags = tuple(dict.fromkeys((*record.tags, *known)))
        if touched and touched(text, record.tags):
            return None
        return self._judge_floors(
            floors, record.tags, record.position, record.stored_at, record.durable
        )

    def _admits(
        self,
        floors: Floors,
        known: Mapping[str, tuple[str, ...]],
        text: str,
        names: bytes,
        position: int,
    ) -> bool:
        """Whether the entry has all its reader's tags, and is known to be above their floors."""
        tags = names.decode().split("\n")
        return {*tags}.issuperset(known.get(text, ())) and (
            self._judge_floors(floors, tags, position) == []
        )

    def _judge_floors(
        self,
        floors: Floors,
        tags: Sequence[str],
        position: int,
        stored_at: float = 0.0,
        durable: bool = False,
        told: Mapping[str, Floor] = {},
    ) -> list[str] | None:
        if inputs.is_of_another_version(self._spaces, self._space, tags):
            return None
        # In this order: an invalidation gets its floor before it stops being pending.
        if self._queue.pending and self._queue.will_end(tags, stored_at, durable):
            return None
        with self._spaces.lock:
            return floors.judge(tags, position, stored_at, durable, told)

    async def _ask_floors(
        self, budget: Budget, floors: Floors, replies: dict[str, Reply], unknown: set[str]
    ) -> None:
        told: dict[str, Floor] = {}
        while unknown:
            try:
                told |= await self._lookups.ask(budget, floors, sorted(unknown))
            except NoReply:
                self._pulse.nudge()
                if self._log.floors is floors:
                    raise
            if self._remote.store.counters.opened != self._pulse.checked:
                await self._check_server(budget)
            if self._log.floors is not floors:
                return
            unknown = set()
            for reply in replies.values():
                if (record := reply.record) and record.tags:
                    age = record.position, record.stored_at, record.durable
                    if (left := self._judge_floors(floors, record.tags, *age, told)) is None:
                        reply.record = None
                    else:
                        unknown.update(left)
        # The node remembers only so many floors, so it judges first and learns them afterwards.
        with self._spaces.lock:
            floors.learn(told)

    def _sort(self, fetched: Fetched, replies: dict[str, Reply], wanted: Container[str]) -> None:
        """Open the values that count, and put each reply among the hits or the others."""
        now = self._clock.now()
        for text, reply in replies.items():
            if (record := reply.record) and record.kind:
                try:
                    reply.value, reply.entry = value, entry = self._entry(record, now)
                except Unreadable:
                    self._space.counters.unreadable += 1
                    reply.record = None
                else:
                    if now < entry.fresh_until and record.kind < COUNTER and not record.context:
                        fetched.hits[text] = value
                        if text in wanted:
                            fetched.entries[text] = entry
                        continue
            fetched.others[text] = reply

    def _entry(self, record: Record, now: float) -> tuple[Any, Entry]:
        space, offset = self._space, self._clock.offset
        value, held, thaw, size = self._open(record)
        born, expires = record.born - offset, record.expires - offset
        if (
            record.kind == ORDINARY_VALUE
            and (expires - born > space.longest_ttl or space.asks_ttl)
            and not record.marks & TOUCHED
        ):
            expires = self._shortened(value, born, expires, now)
        tags = Tags(record.tags) if record.tags else None
        generation = space.local.generation
        entry = Entry(held, thaw, size, born, expires, expires, generation, tags, record.context)
        if space.retimes:
            space.retime(entry, now)
        return value, entry

    def _open(self, record: Record) -> tuple[Any, Any, Any, int]:
        space = self._space
        if record.payload[: len(space.version)] != space.version:
            raise Unreadable("another version")
        payload = record.payload[len(space.version) :]
        if record.kind & 1:
            return space.coder.unpack(payload)
        if payload:
            record.expires = min(record.expires, record.born + space.settings.absent_ttl)
        if record.kind == RAISED:
            raised, _, _, size = space.coder.unpack(payload)
            return raised, raised, None, size
        if payload not in (b"", ORDINARY_ABSENT):
            raise Unreadable("another version")
        return None, None, None, 0

    def _shortened(self, value: Any, born: float, expires: float, now: float) -> float:
        """When an entry expires by its reader's ttl, which a release may have cut."""
        if not self._space.asks_ttl:
            return born + self._space.longest_ttl
        try:
            ttl = self._space.ttl_of(value)
        except Exception as error:  # The load that follows will raise it.
            reraise_interrupt(error)
            return born
        # A function may count down to a time of the value's own. Then it agrees with the entry.
        return expires if ttl is None or now + ttl + 1 >= expires else born + ttl
