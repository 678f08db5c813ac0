"""Redis's part in a request: which keys it may be asked for, and what follows from each reply."""

import msgspec

from tiered._base.budget import NoReply, Unavailable
from tiered._core import loads, stats
from tiered._core.local.entry import Entry
from tiered._core.parts import Part, Services
from tiered._core.reading import freshness
from tiered._core.reading.freshness import Verdict
from tiered._core.reading.judge import Fetched, Judge, Reply
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.request import Answer, Request
from tiered._core.space import Space
from tiered._core.targets import covering
from tiered._store.protocol import Found, Full
from tiered._store.record import COUNTER, Record


class Misses(msgspec.Struct, gc=False):
    """The keys that Redis did not answer. An unanswered key in neither field starts over."""

    # Keys to load now: the request has their lease, or Redis was not asked.
    to_load: list[str] = []
    # Each with its entry's bytes, and the record if that is a valid lease or an expired value.
    occupied: dict[str, tuple[bytes, Record | None]] = {}


class RedisStage(Part):
    def __init__(self, node: Services, space: Space, local: LocalStage, judge: Judge) -> None:
        super().__init__(node)
        self._space = space
        self._local = local
        self._judge = judge

    async def ask(self, request: Request, texts: list[str]) -> Misses:
        """Answer the hits. For a flight, the missing entries get a lease in the same command."""
        space, query, misses = self._space, request.query, Misses()
        if request.flight and request.trusted and query.depends_on_own_keys(space.name):
            await self._follow_own_keys(request)
        fetched = Fetched(floors := self._log.floors, self._history.tick)
        if self._health.down or not (space.shared and request.trusted and floors.epoch):
            return Misses(list(texts))
        if self._queue.pending or request.transactions or request.cut_off:
            texts = await self._askable(request, texts, misses)
            if not texts:
                return misses
        if request.flight:
            longest = space.settings.max_load_time
            request.lease = self._leases.new(len(texts), longest, floors.epoch, floors.top)
        touched = request.touched if request.transactions else None
        every = dict.fromkeys(texts)
        await self._judge.fetch(request, fetched, query, every, every, request.lease, touched)
        for text, entry in fetched.entries.items():
            request.answer_from(text, entry, "redis", stats.REDIS_HIT, fetched.hits[text])
        return self.take(request, texts, fetched, misses)

    def take(self, request: Request, texts: list[str], fetched: Fetched, misses: Misses) -> Misses:
        """Handle the replies that were not plain hits, and keep values in the local tier."""
        for text in texts if fetched.others else ():
            if (reply := fetched.others.get(text)) is None:
                continue
            if not isinstance(reply.raw, bytes):
                self._note_vacant(request, text, reply.raw, misses)
            elif not (reply.entry and self._settles(request, text, reply, fetched.entries)):
                misses.occupied[text] = reply.raw, reply.record
        if entries := fetched.entries:
            # A copy that is here already is replaced, and takes no further room.
            worthy = {*self._space.local.admit(entries), *request.seen}
            if worthy or request.flight:
                query, flight = request.query, request.flight
                self._local.keep(query, flight, entries, worthy, "redis", fetched.tick)
        return misses

    def _settles(self, request: Request, text: str, reply: Reply, fresh: dict[str, Entry]) -> bool:
        """For a value that is no plain hit: whether the key needs no load all the same."""
        record, entry, now = reply.record, reply.entry, self._clock.now()
        assert record is not None
        assert entry is not None
        if record.kind >= COUNTER:
            reply.record = None
            return now < entry.expires and self._answer_count(request, text, reply.value, record)
        if entry.context and (variant := request.variant_for(text, entry)) != text:
            if variant is None:
                reply.record = None
            elif now < entry.fresh_until:  # It tells later readers where to go.
                fresh[text] = entry
            return variant is not None
        mode, grace = request.query.mode, self._space.stale_ttl
        verdict = freshness.judge(text, entry, self._health, True, mode, grace, now)
        if verdict is Verdict.STALE:
            request.stand_ins[text] = entry, "redis"
            return self._local.serves_while_reloading(request, text)
        if verdict is Verdict.MISS:
            return False
        if verdict is Verdict.REFRESH and request.query.loader:
            request.due.append(text)
        request.answer_from(text, entry, "redis", stats.REDIS_HIT, reply.value)
        fresh[text] = entry
        return True

    def _answer_count(self, request: Request, text: str, start: object, record: Record) -> bool:
        """A counter changes without an event, so it is not kept, nor is what is made from it."""
        if type(start) is not int:
            return False
        born = record.born - self._clock.offset
        request.answers[text] = Answer(start + record.added, stats.REDIS_HIT, "redis", born)
        request.inherit(record.tags)
        if request.is_input:
            loads.cannot_follow()
        return True

    async def _follow_own_keys(self, request: Request) -> None:
        """Have Redis keep floors for these keys, or any event would void a variant's lease."""
        try:
            if not self._health.down and await self._lookups.follow_keys(
                request, [self._space.name]
            ):
                await self._pulse.catch_up(request)
        except NoReply as error:
            self._health.fail(error)

    def _note_vacant(self, request: Request, text: str, raw: Found, misses: Misses) -> None:
        if raw is None:
            misses.to_load.append(text)
            return
        request.strained = True
        if isinstance(raw, Unavailable):
            if raw.misconfigured:
                self._health.fail(raw)
            elif not self._health.down:
                self._space.report_once("shard_down", f"keys on one shard do without Redis: {raw}")
            request.lose_redis(text)
        elif text in request.stand_ins and not isinstance(raw, Full):
            # A call may time out a moment before another call's failure begins the outage.
            request.lose_redis(text)
        else:
            misses.to_load.append(text)

    async def _askable(self, request: Request, texts: list[str], misses: Misses) -> list[str]:
        """Set aside the keys for which Redis may hold a value that this node has invalidated."""
        askable, may_hurry = [], request.query.loader is None
        for text in texts:
            targets = covering(self._space.name, text, tags := request.query.tags.get(text, ()))
            ticket = self._queue.blocking(targets)
            # It is on the wire. Waiting for it keeps the load to one for the fleet.
            while ticket and not (ticket.settled.fired or request.runtime.stalls_a_loop()):
                await self._clock.spend(request, ticket.settled, request.left)
                ticket = self._queue.blocking(targets)
                if request.left <= 0:
                    break
            # With no loader, a miss may mean lost data. So send the queued write, and then ask
            # Redis.
            while ticket and may_hurry and request.left > 0:
                await self._queue.hurry(request)
                ticket, hurried = self._queue.blocking(targets), ticket
                may_hurry = ticket is not hurried
            if ticket or text in request.cut_off or request.touched(text, tags):
                misses.to_load.append(text)
            else:
                askable.append(text)
        return askable
