"""What a namespace holds in Redis: its keys, their remaining ttl, and deleting them by pattern.

Redis also holds leases, and entries that a clear or a tag has ended. So each name that SCAN finds
is judged by its entry's header. No value is fetched, and the local tier is left as it is.
Values that stay in this node, for want of a secret, count too.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse, repeat
from typing import Any

from tiered._base.budget import Budget, NoReply
from tiered._base.errors import Unreachable
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._core import consistency, context
from tiered._core.node import Node
from tiered._core.space import Space
from tiered._keys.patterns import Pattern, keys_of
from tiered._store import record
from tiered._store.events import Cause, Change, Kind
from tiered._store.record import DURABLE, Record

CheckLog = Callable[[Budget], Awaitable[object]]


class Listing:
    """For one call. It raises `Unreachable` if Redis gives no answer.

    `check_log` brings the node up to date. It is only needed once an entry has been found.
    """

    def __init__(
        self, node: Node, space: Space, runtime: Runtime, check_log: CheckLog | None = None
    ) -> None:
        self._node, self._space, self._runtime = node, space, runtime
        self._check_log = check_log
        # Where the scan goes on, and the texts that have matched, since one may come twice.
        self._place: Any = None
        self._seen: set[str] = set()
        self._is_done = False

    async def ttl(self, key: Any) -> float | None:
        self._node.edits.refuse_unshared(self._space, "ttl")
        text = self._space.key_text(key)
        if entry := (await self.live([text])).get(text):
            left = entry.expires - self._node.clock.log_time()
        elif held := self._space.local.peek_local_only(text):
            left = held.expires - self._node.clock.now()
        else:
            return 0.0
        return None if left == math.inf else max(left, 0.001)

    async def keys(self, pattern: Pattern) -> list[str]:
        keys: list[str] = []
        while not self._is_done:
            keys += await self._next_keys(pattern)
        return keys

    def each_key(self, pattern: Pattern) -> Iterator[str]:
        assert self._runtime is BLOCKING
        while not self._is_done:
            yield from drive(self._next_keys(pattern))

    async def aeach_key(self, pattern: Pattern) -> AsyncIterator[str]:
        assert self._runtime is ASYNC
        while not self._is_done:
            for key in await self._next_keys(pattern):
                yield key

    async def delete(self, pattern: Pattern) -> int:
        space, count = self._space, 0
        if not space.shared:
            self._node.edits.refuse_unshared(space, "delete_pattern")
        while not self._is_done:
            texts = await self._next_texts(pattern)
            matching = self._unseen(pattern.among(texts))
            doubted = self._unseen([t for t in texts if "#" in t and pattern.may_match(t)])
            live = await self.live(matching + doubted)
            # A shortened key that may match is deleted, unless it is a lock or a counter.
            matching += [t for t in doubted if t not in live or not live[t].marks & DURABLE]
            count += len(live.keys() & matching)
            await self._send([(Kind.KEY, space.name, text) for text in matching])
        count += len(self._local_only(pattern))
        # Redis may have evicted a key that a node still holds, or that another value was made from.
        await self._send([(Kind.CLEAR_ABSENT, space.name, "")])
        with self._node.spaces.lock:  # A node's own changes are applied without their cause.
            self._node.queue.apply(Change(Kind.CLEAR_ABSENT, space.name, [""], cause=Cause.DELETE))
        return count

    async def live(self, texts: Sequence[str]) -> dict[str, Record]:
        """The entries that hold a value, without their payloads."""
        if not texts:
            return {}
        node, space, found = self._node, self._space, {}
        with self._asking() as budget:
            await self._catch_up(budget)
            names = [space.prefix + text.encode() for text in texts]
            heads, now = await node.remote.store.peek(budget, names), node.clock.log_time()
            if not any(heads):
                return {}
            if check_log := self._check_log:
                self._check_log = None
                await check_log(budget)
            floors = node.log.floors
            epoch, floor = floors.epoch, floors.groups.get(space.cleared, 0)
            for text, entry in zip(texts, map(record.unpack, heads, repeat(False)), strict=True):
                if not (entry and entry.kind & 1 and now < entry.expires):
                    continue
                if entry.tags or entry.epoch != epoch or entry.position < floor:
                    budget.left = budget.timeout  # The floors of tags may take a round trip.
                    if await node.edits.is_live(budget, space, text, entry):
                        found[text] = entry
                elif record.version_of(entry.payload) == space.version:
                    found[text] = entry
        return found

    async def _next_keys(self, pattern: Pattern) -> list[str]:
        self._node.edits.refuse_unshared(self._space, "keys")
        texts = self._unseen(pattern.among(await self._next_texts(pattern)))
        texts = list(await self.live(texts))
        if self._is_done:
            texts += self._local_only(pattern)
        return keys_of(texts)

    def _local_only(self, pattern: Pattern) -> list[str]:
        """The matching keys whose values are in this node and not in Redis."""
        with self._node.spaces.lock:
            texts = self._space.local.local_only_texts()
        return self._unseen(pattern.among(texts))

    def _unseen(self, texts: list[str]) -> list[str]:
        texts = list(filterfalse(self._seen.__contains__, dict.fromkeys(texts)))
        self._seen.update(texts)
        return texts

    async def _next_texts(self, pattern: Pattern) -> list[str]:
        prefix, store = self._space.prefix, self._node.remote.store
        with self._asking(may_be_refused=True) as budget:
            await self._catch_up(budget)
            names, self._place = await store.scan(budget, prefix + pattern.prefix, self._place)
        self._is_done = self._place is None
        skip = len(prefix)
        texts = [name[skip:].decode(errors="replace") for name in names]
        # A variant stands for its plain key, whose invalidation ends it.
        return list(map(context.plain, texts)) if context.SEPARATOR in "".join(texts) else texts

    async def _catch_up(self, budget: Budget) -> None:
        node = self._node
        is_consistent = await consistency.before_read(node.check, budget)
        if not (is_consistent and await node.pulse.regain_trust(budget)):
            raise NoReply(node.health.cause or "no reply in time")

    async def _send(self, targets: list[tuple[Kind, str, str]]) -> None:
        """If Redis fails now they are queued, and the next step raises."""
        await self._node.writer.send(self._node.remote.budget(self._runtime), targets, Cause.DELETE)

    @contextmanager
    def _asking(self, *, may_be_refused: bool = False) -> Iterator[Budget]:
        """Each step has its own deadline. A refusal of SCAN is no reason to begin an outage."""
        try:
            yield self._node.remote.budget(self._runtime)
        except NoReply as error:
            if not may_be_refused:
                self._node.health.fail(error)
            raise Unreachable(f"Redis is needed for this call: {error}") from None
