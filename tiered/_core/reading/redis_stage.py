"""One round trip to the shared tier, and which of the entries that come back count."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from tiered._base.budget import NoReply, Unavailable
from tiered._core import inputs, stats
from tiered._core.coherence.floors import Floors
from tiered._core.coherence.log import Log
from tiered._core.coherence.outbox import Outbox
from tiered._core.health import NodeHealth
from tiered._core.leases import Leases
from tiered._core.local.entry import Entry
from tiered._core.local.tags import Tags
from tiered._core.pulse import Pulse
from tiered._core.reading import freshness
from tiered._core.reading.freshness import Verdict
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.request import Request
from tiered._core.remote import Remote
from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.targets import ANY_TAG, covering, covering_tags
from tiered._store.protocol import Found, Full
from tiered._store.record import (
    COUNTER,
    ORDINARY_ABSENT,
    ORDINARY_VALUE,
    RAISED,
    TOUCHED,
    Record,
    event_of_fence,
    unpack,
)
from tiered._values.coder import Unreadable

_GONE = -1
# A reply with a miss costs this much luck, and any other earns one: even at 4 hits in 5 calls.
_UNLUCKY = 4
_MOST_LUCK = 16
FIRST_LUCK = -_MOST_LUCK


class Misses(msgspec.Struct, gc=False):
    """Keys that are in neither, and have no answer, start over."""

    # Redis lacks them and gave the request its lease, or was not asked: the origin is what is left.
    to_load: list[str] = []
    # Each with its entry's bytes, and the record if that is a valid lease or an expired value.
    occupied: dict[str, tuple[bytes, Record | None]] = {}


class RedisStage:
    def __init__(
        self,
        space: Space,
        spaces: Spaces,
        local: LocalStage,
        remote: Remote,
        health: NodeHealth,
        pulse: Pulse,
        log: Log,
        outbox: Outbox,
        leases: Leases,
    ) -> None:
        self._space = space
        self._spaces = spaces
        # Above zero, a call reads before it asks for a lease.
        self.luck = FIRST_LUCK
        self._local = local
        self._remote = remote
        self._health = health
        self._pulse = pulse
        self._log = log
        self._outbox = outbox
        self._leases = leases
        self._lock, self._clock, self._history = spaces.lock, spaces.clock, spaces.history

    async def ask(self, request: Request, texts: list[str]) -> Misses:
        """Answer the hits. For a flight, the missing entries get a lease in the same command."""
        space, store, misses = self._space, self._remote.store, Misses()
        if request.suffix and request.flight and space.shared and request.trusted:
            await self._follow_own_keys(request)
        # Before the look at the outbox: whatever enters that later changes the floors or the tick.
        floors, tick = self._log.floors, self._history.tick
        if self._health.down or not (space.shared and request.trusted and floors.epoch):
            return Misses(list(texts))
        if self._outbox.pending or request.transactions or request.cut_off:
            texts = await self._askable(request, texts, misses)
            if not texts:
                return misses
        names = []
        for text in texts:
            names.append(space.prefix + text.encode())
        found: Sequence[Found]
        try:
            if request.flight is None:
                found = await store.read(request, names)
            else:
                longest = space.settings.max_load_time
                lease = self._leases.new(len(names), longest, floors.epoch, floors.top)
                request.lease = lease
                try:
                    found = await store.claim(request, names, lease.claim)
                except BaseException:
                    lease.names = dict.fromkeys(names, False)  # Redis may have run it all the same.
                    raise
                # A command that was sent twice finds its own lease.
                if None in found or lease.claim in found:
                    found = [None if raw == lease.claim else raw for raw in found]
                    lease.names = {
                        n: False for n, raw in zip(names, found, strict=True) if raw is None
                    }
            if store.counters.opened != self._pulse.checked:
                await self._check_server(request)
            records = list(map(unpack, found))
            tagged = request.tags or space.settings.tags
            for record in records:
                if record is not None and (tagged or record.tags):
                    await self._void_tagged(request, floors, texts, records)
                    break
        except NoReply as error:
            self._health.fail(error)
            found = [Unavailable("") if self._health.down else error] * len(texts)
            records = [None] * len(texts)
            if request.lease:
                request.lease.secure = False
        if self._log.floors is floors:
            request.found = found
            self._sort(request, texts, found, records, misses, tick)
        return misses

    async def _check_server(self, request: Request) -> None:
        """A new connection may lead to a server that was rolled back since the last heartbeat."""
        if not await self._pulse.catch_up(request):
            raise NoReply

    async def _follow_own_keys(self, request: Request) -> None:
        """Until a variant's key leaves floors, any event at all would void its lease."""
        try:
            if not self._health.down and await self._log.follow_keys(request, [self._space.name]):
                await self._pulse.catch_up(request)
        except NoReply as error:
            self._health.fail(error)

    def _sort(
        self,
        request: Request,
        texts: list[str],
        found: Sequence[Found],
        records: list[Record | None],
        misses: Misses,
        tick: int,
    ) -> None:
        """Check each reply and make its entry, in one pass."""
        space, floors, values = self._space, self._log.floors, request.values
        clock, offset = self._clock.now, self._clock.offset
        now, epoch, generation = clock(), floors.epoch, space.local.generation
        open_payload, longest, plain = space.coder.unpack, space.longest_ttl, not space.version
        floor = absent_floor = 0
        if floors.groups:
            floor = floors.groups.get(space.cleared, 0)
            absent_floor = max(floor, floors.groups.get(space.absents_cleared, 0))
        hits: dict[str, Entry] = {}
        for index, record in enumerate(records):
            text = texts[index]
            if record is None:
                self._note_vacant(request, text, found[index], misses)
                continue
            kind = record.kind
            try:
                # A lease may yet turn out an absent.
                if (
                    record.position < (floor if kind & 1 else absent_floor) or record.epoch != epoch
                ) and (record.position == _GONE or not floors.keeps(space, text, record)):
                    record = None
                elif not kind:
                    if self._log.position_of(event_of_fence(record.stamp)):
                        record = None
                else:
                    if kind & 1 and plain:
                        value, held, thaw, size = open_payload(record.payload)
                    else:
                        value, held, thaw, size = self._open(record)
                    born, expires = record.born - offset, record.expires - offset
                    if (
                        kind == ORDINARY_VALUE
                        and not record.marks & TOUCHED
                        and (expires - born > longest or space.asks_ttl)
                    ):
                        expires = self._shortened(value, born, expires, now)
                    entry = Entry(held, thaw, size, born, expires, expires, generation)
                    if record.tags:
                        entry.tags = Tags(record.tags)
                        if request.inherited is not None:
                            request.inherited += record.tags
                    if space.retimes:
                        space.retime(entry, now)
                    if kind >= COUNTER:
                        if now < expires and type(value) is int:
                            self._answer_count(request, text, value + record.added, born)
                        record = None
                    elif now < entry.fresh_until or self._answers_late(request, text, entry, now):
                        values[text], hits[text] = value, entry
                        request.born = born
                    if text in values:
                        continue
            except Unreadable:
                space.counters.unreadable += 1
                record = None
            misses.occupied[text] = found[index], record  # type: ignore[assignment]
        if len(hits) < len(texts):
            self.luck = max(self.luck - _UNLUCKY, -_MOST_LUCK)
        elif self.luck < _MOST_LUCK:
            self.luck += 1
        if hits:
            request.source = "redis"
            request.counts[stats.REDIS_HIT] += len(hits)
            if request.hits is not None:
                request.hits |= hits
            worthy = space.local.admit(hits)
            if worthy or request.flight:
                self._local.keep(request, hits, worthy, "redis", tick)

    def _answer_count(self, request: Request, text: str, count: int, born: float) -> None:
        """A counter changes without an event, so it is not kept, nor is what is made from it."""
        request.answer(text, count, "redis", stats.REDIS_HIT, born)
        if request.inherited is not None:
            inputs.note_unfollowable()

    def _open(self, record: Record) -> tuple[Any, Any, Any, int]:
        space = self._space
        payload = record.payload.removeprefix(space.version)
        if len(payload) + len(space.version) != len(record.payload):
            raise Unreadable("another version")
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
        except Exception:  # The load that follows will raise it.
            return born
        # A function may count down to a time of the value's own. Then it agrees with the entry.
        return expires if ttl is None or now + ttl + 1 >= expires else born + ttl

    def _answers_late(self, request: Request, text: str, entry: Entry, now: float) -> bool:
        """For an entry past its freshness: whether it is a hit all the same."""
        grace = self._space.stale_ttl
        verdict = freshness.judge(text, entry, self._health, True, request.mode, grace, now)
        if verdict is Verdict.STALE:
            request.stand_ins[text] = entry, "redis"
            self._local.serves_while_reloading(request, text)
        elif verdict is Verdict.REFRESH and request.loader:
            request.reload_later(text)
        return verdict is Verdict.REFRESH

    def _note_vacant(self, request: Request, text: str, raw: Found, misses: Misses) -> None:
        if raw is None:
            misses.to_load.append(text)
        elif not isinstance(raw, NoReply):
            self._space.counters.unreadable += 1
            misses.occupied[text] = raw, None
        elif isinstance(raw, Unavailable):
            if raw.misconfigured:
                self._health.fail(raw)
            elif not self._health.down:
                self._space.report_once("shard_down", f"keys on one shard do without Redis: {raw}")
            request.strained = True
            request.lose_redis(text)
        else:
            # Slow or full: no outage, but every other caller may be on its way to the origin too.
            request.strained = True
            # A call may run out of time a moment before another's verdict begins the outage.
            if text in request.stand_ins and not isinstance(raw, Full):
                request.lose_redis(text)
            else:
                misses.to_load.append(text)

    async def _askable(self, request: Request, texts: list[str], misses: Misses) -> list[str]:
        """Set aside the keys for which Redis may hold a value that this node has invalidated."""
        askable, may_hurry = [], request.loader is None
        for text in texts:
            targets = covering(self._space.name, text, tags := request.tags.get(text, ()))
            ticket = self._outbox.blocking(targets)
            # It is on the wire. Waiting for it keeps the load to one for the fleet.
            while ticket and not (ticket.settled.fired or request.runtime.stalls_a_loop()):
                await self._clock.spend(request, ticket.settled, request.left)
                ticket = self._outbox.blocking(targets)
                if request.left <= 0:
                    break
            # With no loader a miss may be lost data, and what is queued spares newer values.
            if ticket and may_hurry:
                may_hurry = False
                await self._outbox.hurry(request)
                ticket = self._outbox.blocking(targets)
            if ticket or text in request.cut_off or request.touched(text, tags):
                misses.to_load.append(text)
            else:
                askable.append(text)
        return askable

    async def _void_tagged(
        self, request: Request, floors: Floors, texts: list[str], records: list[Record | None]
    ) -> None:
        """Give each record the tags that its reader would, and void it if one of them is gone."""
        tagged = {}
        for text, record in zip(texts, records, strict=True):
            if record is not None and floors.keeps(self._space, text, record):
                if inputs.is_of_another_version(self._spaces, self._space, record.tags):
                    record.position = _GONE
                    continue
                try:
                    record.tags = self._all_tags(request, text, record)
                    tagged[text] = record
                except Exception:  # The load that follows will raise it, if it is to be raised.
                    record.position = _GONE
        if not (unknown := self._void_gone(request, floors, tagged, {})):
            return
        positions = await self._remote.store.tag_floors(request, floors.epoch, unknown)
        if self._remote.store.counters.opened != self._pulse.checked:
            await self._check_server(request)
        if self._log.floors is not floors:  # The read starts over.
            return
        if positions is None:
            self._pulse.nudge()
            raise NoReply
        # There may be more of them than the node remembers.
        told = dict(zip(unknown, positions, strict=True))
        self._void_gone(request, floors, tagged, told)
        with self._lock:
            for tag, position in told.items():
                floors.learn(tag, position)

    def _void_gone(
        self, request: Request, floors: Floors, tagged: dict[str, Record], told: dict[str, int]
    ) -> list[str]:
        """Returns the tags whose floors Redis has yet to be asked for."""
        unknown: set[str] = set()
        for text, record in tagged.items():
            # In this order: an invalidation gets its floor before it stops being pending.
            pending = self._outbox.pending and self._outbox.blocking(covering_tags(record.tags))
            with self._lock:
                doubts = floors.judge(record.tags, record.position)
            if (
                pending
                or doubts is None
                or (told and any(record.position < told.get(tag, math.inf) for tag in doubts))
                or request.touched(text, record.tags)
            ):
                record.position = _GONE
            elif record.position != _GONE:
                unknown.update(doubts)
        return sorted(unknown)

    def _all_tags(self, request: Request, text: str, record: Record) -> tuple[str, ...]:
        tags = request.tags.get(text, ())
        if record.kind and self._space.settings.tags:
            tags += self._space.tags_of(request.keys[text], self._open(record)[0])
        # Where the reader cannot tell the tags, those that the writer knew will do.
        known = (tag for tag in tags if tag != ANY_TAG or not record.tags)
        return tuple(dict.fromkeys((*record.tags, *known)))
