"""The shared tier as Redis commands and scripts.

An entry or a lease is the string `PREFIX:NAMESPACE:KEY`, and a variant's name goes on with `%@`. It
expires with its ttl, plus `stale_ttl` where a setting serves expired values; with no ttl, after 30
days. The other names follow `PREFIX::{PREFIX}`:

    meta        hash: `format` (1), the epoch and how it began, the log's head and size, the
                primaries' ids, and these fields:
                  floor:GROUP         a clear's floor; `floors.note_clear` has those of late clears
                  floor:HGROUP        the horizon of one group of tags
                  horizon, general    the horizons of all tags: see `floors.lua`
                  follow:{NAMESPACE}  the horizon of a namespace whose keys are inputs
                  intact              the position since which no clear's floor was lost
                  tagged              the position of the last event of a value with tags
                  room                Redis's `maxmemory`
                  old                 when a node of release 0.2 was last seen
                  recheckedAGE        when the entries of events of that age were last read again
    log         stream: the newest events, with ids `POSITION-0` and their times; and for each
                epoch's start an event's header, with `S` in place of `E`
    tags        sorted set: the newest floors of tags; a forgotten one counts as its horizon
    inputs      the same for keys that are inputs
    late        hash: by tag or input, its whole `Floor` as four doubles, after a late change
    ID          string: the receipt of a write, for as long as a copy of it could still arrive
    blob:NAME   string that expires: Bloom snapshots, orders, nodes' settings and drill records;
                `question:ID` and `answer:ID:NODE` of `tiered why`, for 15 s; and `name:NODE`, a
                writer's name, for 6 hours; and `waits:STAMP`, the leases that a loader waits for
    reports     hash, with the sorted set `deadlines`: what `tiered status` shows
    probe       string: written and deleted by a node that checks whether an outage is over

`protocol.py` limits the sizes of `log`, `tags` and `inputs`. `late` is trimmed with those two.

`PREFIX::{N}bookmark`, on each shard of a Cluster, holds the log's head when it was written.
`PREFIX::{ENTRY}ID` is the receipt of a write on a shard. The channel is `PREFIX::DATABASE`.
"""

import contextlib
import math
import os
from collections.abc import Sequence

from tiered._base.budget import Budget, Held, NoReply, TooLarge, Unavailable
from tiered._store import protocol
from tiered._store.events import EPOCH_BYTES, POSITIONS_A_SECOND
from tiered._store.floors import Floor
from tiered._store.link.base import Link
from tiered._store.link.cluster import ClusterLink
from tiered._store.link.protocol import Argument, Subscription
from tiered._store.protocol import NOWHERE, Bookmark, Cursor, Era, Full, Page, Poll, Testimony
from tiered._store.redis import pages, scripts
from tiered._store.redis.bookmarks import Bookmarks
from tiered._store.redis.calls import CrossSlot
from tiered._store.redis.commits import Commits
from tiered._store.redis.entries import KEYS_A_COMMAND


class RedisStore(Commits):
    def __init__(self, link: Link, prefix: str) -> None:
        super().__init__(link, prefix)
        self._report_keys = (self._own + b"reports", self._own + b"deadlines")
        # The primaries' ids: now, and when this node last found its own epoch.
        self._shard_ids = self._former_ids = b""
        self._bookmarks = Bookmarks(link, self.prefix) if isinstance(link, ClusterLink) else None

    @property
    def hides_shards(self) -> bool:
        return self.sharded and (not self._bookmarks or self._bookmarks.has_blind_spots())

    async def follow(
        self,
        budget: Budget,
        cursor: Cursor,
        retire: bytes = b"",
        base: int = 0,
        ages: Sequence[int] = (),
    ) -> Page:
        self._shard_ids = b" ".join(self.link.survey(budget))
        try:
            page = await self._page(budget, cursor, b"beat", retire, base, ages)
        except Unavailable as error:
            raise await self._calls.explain(budget, error) from None
        era, self.counters.server = page.era, page.server
        if cursor.epoch in (b"", page.head.epoch):
            self._former_ids = self._shard_ids
            if self._bookmarks:
                self._bookmarks.choose_keys()
        awaits_a_witness = (
            era.prior.epoch
            and era.base == era.start > (page.time - protocol.WITNESS_SECONDS) * POSITIONS_A_SECOND
        )
        if self._bookmarks and page.first_this_second and not awaits_a_witness:
            brief = Budget(budget.runtime, budget.timeout)
            brief.left /= 8
            with contextlib.suppress(NoReply):  # An older bookmark does as well.
                await self._send(brief, self._bookmarks.writes(page.head, self._shard_ids))
        return page

    async def poll(self, budget: Budget) -> Poll | None:
        if b" ".join(self.link.survey(budget)) != self._shard_ids:
            return None
        meta = self.log_keys[0]
        [reply] = await self.link.send(budget, ((meta, (b"HMGET", meta, *pages.POLL_FIELDS)),))
        return pages.poll_of(reply)

    async def flush(self, budget: Budget) -> None:
        if self._held:
            self._held = False
            await self._page(budget, NOWHERE, b"flush")

    async def read_log(self, budget: Budget, cursor: Cursor) -> Page:
        return await self._page(budget, cursor, b"read")

    async def news(self, budget: Budget, cursor: Cursor) -> tuple[Cursor, list[bytes]]:
        meta, log, *_ = self.log_keys
        start = str(cursor.position + 1)
        commands = (
            (meta, (b"HMGET", meta, b"epoch", b"head", b"mark")),
            (log, (b"XRANGE", log, start, b"+", b"COUNT", str(protocol.NEWS_EVENTS))),
        )
        head, found = await self.link.send(budget, commands)
        if isinstance(head, Held):
            raise head
        if type(head) is not list or type(found) is not list or not (head[1] or b"").isdigit():
            return NOWHERE, []
        return Cursor(head[0], int(head[1][:18]), head[2]), [fields[1] for _, fields in found]

    async def bookmarks(self, budget: Budget, era: Era) -> list[Bookmark] | None:
        return (
            await self._bookmarks.read(budget, era.lineage or self._former_ids)
            if self._bookmarks
            else []
        )

    async def vouch(self, budget: Budget, testimony: Testimony) -> None:
        epoch, base, root, groups, horizon, tags = testimony
        arguments: list[Argument] = [epoch, str(base), root]
        arguments += "" if horizon is None else str(horizon), str(len(groups))
        for name, floor in (*groups.items(), *tags.items()):
            arguments += str(floor), name
        await self._one(budget, scripts.call(scripts.VOUCH, self.log_keys[:3:2], *arguments))

    async def has_log(self, budget: Budget) -> bool:
        """Whether any node has used the prefix since Redis was last emptied. Creates nothing."""
        meta = self.log_keys[0]
        return bool(await self._one(budget, (meta, (b"EXISTS", meta))))

    async def tag_floors(
        self, budget: Budget, epoch: bytes, tags: Sequence[str]
    ) -> list[Floor] | None:
        keys = (self.log_keys[0], *self.log_keys[2:])
        floors: list[Floor] = []
        for start in range(0, len(tags), KEYS_A_COMMAND):
            some = tags[start : start + KEYS_A_COMMAND]
            reply = await self._one(budget, scripts.call(scripts.TAG_FLOORS, keys, epoch, *some))
            if not reply:
                return None
            floors += (Floor(*each) for each in reply)
        return floors

    async def follow_keys(self, budget: Budget, epoch: bytes, namespaces: Sequence[str]) -> bool:
        groups = [f"{{{namespace}}}" for namespace in namespaces]
        command = scripts.call(scripts.FOLLOW_KEYS, self.log_keys[::3], epoch, *groups)
        return bool(await self._one(budget, command))

    async def put_blob(
        self, budget: Budget, name: str, data: bytes, seconds: float, *, expect: bytes | None = None
    ) -> bool:
        arguments = (
            data,
            str(math.ceil(seconds * 1000)),
            b"%d" % (expect is not None),
            expect or b"",
        )
        try:
            command = scripts.call(scripts.PUT_BLOB, (self._blob(name),), *arguments)
            return bool(await self._one(budget, command, len(data)))
        except (Full, TooLarge):
            return False

    async def get_blob(self, budget: Budget, name: str) -> bytes | None:
        [blob] = await self.read(budget, (self._blob(name),))
        if isinstance(blob, NoReply):
            raise blob
        return blob

    async def put_report(self, budget: Budget, node: str, data: bytes, seconds: float) -> None:
        arguments = (node, data, str(math.ceil(seconds * 1000)))
        await self._calls.informed(budget, scripts.REPORTS, self._report_keys, arguments)

    async def reports(self, budget: Budget) -> dict[str, bytes]:
        return pages.pairs(
            await self._calls.informed(budget, scripts.REPORTS, self._report_keys, ())
        )

    def subscribe(self, budget: Budget) -> Subscription:
        return self.link.subscribe(budget, self._channel)

    def after_fork(self) -> None:
        self.link.after_fork()

    def close(self) -> None:
        self.link.close()

    def _blob(self, name: str) -> bytes:
        return b"%bblob:%b" % (self._own, name.encode())

    async def _page(
        self,
        budget: Budget,
        cursor: Cursor,
        role: bytes,
        retire: bytes = b"",
        base: int = 0,
        ages: Sequence[int] = (),
    ) -> Page:
        beats = role == b"beat"
        arguments: list[Argument] = [self._channel, os.urandom(EPOCH_BYTES)]
        arguments += b"%d" % self.link.sharded, cursor.epoch, str(cursor.position), retire
        arguments += self._shard_ids * beats, str(base), role, *map(str, ages)
        # A key of another slot finds a proxy out, which a node that only deletes never would.
        keys = self.log_keys if self.sharded else (*self.log_keys, self.prefix + b"::elsewhere")
        try:
            reply = await self._calls.informed(
                budget, scripts.FOLLOW, keys, arguments, afresh=beats
            )
        except CrossSlot:
            if keys is self.log_keys:
                raise
            self.sharded = True
            return await self._page(budget, cursor, role, retire, base, ages)
        return pages.page_of(reply)
