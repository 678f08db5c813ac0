"""A read of one key or many, after the local tier's own hit has missed.

`get` takes the hits that Redis has, with no more than their keys. What is left becomes a `Request`,
which `read` takes through rounds: the local tier, Redis, and one load for all who want the key. A
key whose circumstances changed on the way (an invalidation, a new epoch, an outage, a leader that
was cancelled) is left without an answer, and starts over.
"""

from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from os import getpid
from typing import Any

import msgspec
from msgspec.structs import replace

from tiered._base import forks
from tiered._base.budget import Budget, NoReply
from tiered._base.gatherer import Gatherer
from tiered._base.interrupts import reraise_interrupt
from tiered._base.runtime import Runtime
from tiered._core import consistency, context, loads, stats, transactions
from tiered._core.local.tier import MISS
from tiered._core.parts import Part, Services
from tiered._core.reading.background import Reloads
from tiered._core.reading.freshness import ANY, UNEXPIRED
from tiered._core.reading.judge import TOP_SCORE, Fetched, Judge
from tiered._core.reading.local_miss import LocalMiss
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.origin_stage import OriginStage
from tiered._core.reading.redis_stage import Misses, RedisStage
from tiered._core.reading.request import Query, Request
from tiered._core.reading.sharing import Sharing
from tiered._core.reading.storing import Storer
from tiered._core.space import Space
from tiered._core.targets import ANY_TAG, covering_keys
from tiered._store.protocol import Found

_loading, _open, _block = loads.LOADING.get, transactions.OPEN.get, consistency.BLOCK.get


class _Ask(msgspec.Struct, gc=False):
    """A call for one key. It gets a plain hit's value, or else Redis's reply if it was asked."""

    text: str
    value: Any = MISS
    fetched: Fetched | None = None
    # Whether the local tier has room for the value.
    admitted: bool = False


class Reader(Part):
    """All reads of one namespace."""

    def __init__(self, node: Services, space: Space) -> None:
        super().__init__(node)
        self.space = space
        # While the namespace is audited: told of each read, it may return what to do after it.
        self.audit: Callable[[Request], Callable[[], Awaitable[None]] | None] | None = None
        self._node = node
        self.restage()

    def restage(self) -> None:
        """New stages, so that a forked child or the next test inherits nothing that they hold."""
        node, space = self._node, self.space
        self.reloads = Reloads(node, space)
        self.local = local = LocalStage(node, space, self.reloads)
        self.judge = Judge(node, space)
        self.redis = RedisStage(node, space, local, self.judge)
        storer = Storer(node, space, local)
        self.origin = OriginStage(node, space, local, storer)
        self.sharing = Sharing(node, space, local, self.redis, self.origin, storer)
        self.local_miss = LocalMiss(node, space, local, self.origin, self._is_calm, self.get)
        self._asks = Gatherer(self._host.spawn, self._answer_asks)

    async def get_one(
        self,
        runtime: Runtime,
        text: str,
        alias: Hashable,
        key: Any,
        loader: Callable[[], Any] | None,
        default: Any = None,
    ) -> Any:
        """`get`, for a call with no options. A plain hit that is not kept needs no query."""
        space, ask = self.space, _Ask(text)
        if (
            space.shared
            and (loader is None or self.judge.hit_score > 0)
            and not (
                space.varies
                or space.taggers
                or self._spaces.read_hooks
                or _loading()
                or space.local.peek(text)
                or self._health.down
            )
        ):
            budget = Budget(runtime, self._remote.timeout)
            if runtime.blocking:
                await self._answer_asks(budget, [ask])
            else:
                await self._asks.serve(budget, ask)
            if ask.value is not MISS:
                return ask.value
        query = Query({text: key}, {text: alias}, loader, ANY if loader else UNEXPIRED)
        query.default = query.if_unsure = default
        if ask.fetched:
            return await self._take_hits(
                budget, query, ask.fetched, query.keys if ask.admitted else ()
            )
        return await self.get(runtime, query)

    async def _answer_asks(self, budget: Budget, asks: list[_Ask]) -> None:
        """Answer one caller's read, or those of all tasks of a loop turn, in one round trip."""
        space, judge, store, floors = self.space, self.judge, self._remote.store, self._log.floors
        texts, tick = [ask.text for ask in asks], self._history.tick
        if not self._is_calm(texts):
            return
        try:
            found: Sequence[Found] = await store.read(budget, space.names(texts))
        except NoReply as error:
            found = [judge.failure(error)] * len(asks)
        admitted, hits = space.local.admit(texts), {}
        if store.counters.opened == self._pulse.checked and self._log.floors is floors:
            hits = judge.plain_hits(floors, texts, found, admitted)
            space.counters.reads[stats.REDIS_HIT] += len(hits)
            if judge.hit_score < TOP_SCORE:
                judge.hit_score = min(judge.hit_score + len(hits), TOP_SCORE)
        for ask, raw in zip(asks, found):  # noqa: B905 - a keyword makes it slower.
            if ask.text in hits:  # A second caller of one key makes its own copy.
                ask.value = hits.pop(ask.text)
            else:
                ask.fetched = Fetched(floors, tick, (raw,))
                ask.admitted = admitted is texts or ask.text in admitted

    async def get(self, runtime: Runtime, query: Query, left: float | None = None) -> Any:
        """One key's value, or a batch's values by text. `left`: of the call's time for Redis."""
        space = self.space
        if space.varies or space.taggers or self._spaces.read_hooks:
            self._enter_context(query)
        held = space.local.has_any(query.keys)
        if (held or query.varies) and (value := self._local_variant(query)) is not MISS:
            return value
        floors, tick = self._log.floors, self._history.tick
        # The Bloom filter has yet to see the keys of a batch.
        is_plain = space.shared and not (held or (space.guard and query.batch) or _loading())
        expects_hits = query.loader is None or self.judge.hit_score > 0
        if is_plain and expects_hits and self._is_calm(query.keys):
            budget, wanted = Budget(runtime, self._remote.timeout), space.local.admit(query.keys)
            if left is not None:
                budget.left = left
            return await self._take_hits(budget, query, Fetched(floors, tick), wanted)
        request = self.request(runtime, query)
        if left is not None:
            request.left = left
        await self.read(request)
        return request.result()

    async def _take_hits(
        self, budget: Budget, query: Query, fetched: Fetched, wanted: Collection[str]
    ) -> Any:
        await self.judge.fetch(budget, fetched, query, query.keys, wanted)
        keys, hits = query.keys, fetched.hits
        self.space.counters.reads[stats.REDIS_HIT] += len(hits)
        if entries := fetched.entries:
            self.local.keep(query, None, entries, entries, "redis", fetched.tick)
            entries.clear()
        if query.batch and query.suffix:
            hits = {context.plain(text): value for text, value in hits.items()}
        if len(hits) == len(keys):
            return hits if query.batch else query.result(hits.popitem()[1])
        for text in fetched.hits:
            del keys[text]
        request = self.request(budget.runtime, query)
        request.left = budget.left
        await self.read(request, fetched if fetched.others else None)
        return request.result() | hits if query.batch else request.result()

    def request(self, runtime: Runtime, query: Query) -> Request:
        return Request(runtime, self._remote.timeout, self._spaces, self.space, query)

    async def read(self, request: Request, fetched: Fetched | None = None) -> None:
        """Answer each key. `fetched`: what Redis had for them a moment ago."""
        if getpid() != forks.pid:
            forks.check()
        space, spaces, query, began = self.space, self._spaces, request.query, self._clock.now()
        if space.varies or space.taggers or spaces.read_hooks:
            self._enter_context(query)
        try:
            in_use = not (_loading() or _block()) or await self._enter_scopes(request)
            if began >= self._health.trusted_until and request.trusted and space.enabled:
                request.trusted = bool(fetched) or await self._pulse.regain_trust(request)
            if transactions.FINDERS or _open():
                request.transactions = transactions.around(spaces, query.loader)
            in_use &= space.in_use  # Only now: a new node has just heard of an operator's bypass.
            audit = self.audit and in_use and self.audit(request)
            texts = [*query.keys]
            if not in_use:
                self._health.check_open()
                await self.origin.load(request, texts)
            while len(request.answers) < len(query.keys):
                puts = space.local.puts
                if space.guard or request.transactions or space.local.has_any(texts):
                    texts = self.local.answer(request, texts)
                if texts and (fetched or self._asks_first(request, began)):
                    texts, fetched = await self._ask_first(request, texts, fetched), None
                if texts:
                    await self.sharing.load_once(request, texts, puts)
                if request.deferred:
                    for text, error in (await self.reloads.settle(request, self.read)).items():
                        self.local.answer_or_raise(request, [text], error)
                if len(request.answers) < len(query.keys):
                    texts = request.start_over()
            if request.due and query.mode.due:
                self.reloads.start(request, request.due, self.read)
        finally:
            self._account(request, began)
        if audit:
            await audit()

    def _enter_context(self, query: Query) -> None:
        """Turn to the caller's variants, and take the tags that decorators give these keys."""
        space = self.space
        if query.suffix is not None:
            return
        query.suffix = context.suffix_for(space, self._spaces, query.loader)
        if space.taggers and not query.tags:
            query.tags = {text: space.decorators_tags(key) for text, key in query.keys.items()}
        if space.varies:
            query.varies = True
            for text in list(query.keys):
                query.turn_to(space.name, text, query.suffix)
        context.note_read(space)

    def _local_variant(self, query: Query) -> Any:
        """The local hit of one key that depends on the caller's context, or MISS."""
        if query.batch:
            return MISS
        [text] = query.keys
        local, alias = self.space.local, query.aliases[text]
        entry = local.peek(text)
        if entry and entry.context and (suffix := context.current(self._spaces, entry.context)):
            alias = context.alias_in(suffix, alias)
        return local.hit(alias)

    def _is_calm(self, texts: Iterable[str]) -> bool:
        """Whether the node has nothing to check or to note beside the entries themselves."""
        space, health, local = self.space, self._health, self.space.local
        return (
            self._clock.now() < health.trusted_until
            and space.in_use
            # Transactions, audits and an operator's bypass all put a hold on the local tier.
            and not (health.down or local.held or local.tags.held or self._spaces.stopwatch)
            and getpid() == forks.pid
            and not (self._queue.pending and self._queue.blocking(covering_keys(space.name, texts)))
        )

    async def _enter_scopes(self, request: Request) -> bool:
        """Apply the rules of the blocks and loaders around the call. False if it is bypassed."""
        query = request.query
        if outer := next(loads.running(), None):
            request.is_input = True
            if outer.fresh and query.mode.stale:
                query.mode = replace(query.mode, stale=False)
        if query.mode.bypassable and loads.is_bypassed(self._spaces):
            return False
        if self.space.enabled:
            request.trusted = await consistency.before_read(self._check, request)
        return True

    def _asks_first(self, request: Request, now: float) -> bool:
        """Whether any key may be answered with no flight, and no lease that makes it a write."""
        return bool(
            request.query.loader is None
            or self.judge.hit_score > 0
            or request.transactions
            or self._health.writes_held
            or self.reloads.busy
            or self.local.failures.recent
            or now < self._health.recovering_until
        )

    async def _ask_first(
        self, request: Request, texts: list[str], fetched: Fetched | None
    ) -> list[str]:
        """Returns the keys that need a flight."""
        local, others = self.local, list[str]()
        # With no loader, or one that may see uncommitted rows, there is no load to share.
        alone = request.query.loader is None or request.writing()
        if fetched and fetched.floors is self._log.floors and fetched.others.keys() >= {*texts}:
            misses = self.redis.take(request, texts, fetched, Misses())
        else:
            if not (alone or self.judge.hit_score > 0 or self._health.writes_held):
                texts, others = local.split_excused(request, texts)
            misses = await self.redis.ask(request, texts) if texts else Misses()
        missing = [
            text
            for text in (*misses.to_load, *misses.occupied)
            if not (local.carries(request, text) or local.answers_failure(request, text))
        ]
        if alone and missing:
            await self.origin.load(request, missing)
        return [] if alone else others + missing

    def _account(self, request: Request, began: float) -> None:
        query, answers = request.query, request.answers
        if query.mode.counted:
            reads = self.space.counters.reads
            reads[stats.MISS] += len(query.keys) - len(answers)
            for answer in answers.values():
                reads[answer.how] += 1
            if stopwatch := self._spaces.stopwatch:
                stopwatch(self._clock.now() - began)
        if request.is_input:
            self._note_inputs(request)

    def _note_inputs(self, request: Request) -> None:
        """The loader that made this read depends on its keys, and is no fresher than they are."""
        space, query, answers = self.space, request.query, request.answers
        tags = space.as_inputs(map(context.plain, query.keys))
        # These hold even where the load made no entry.
        if query.loader and (query.tags or space.settings.tags):
            for text, key in query.keys.items():
                tags += query.tags.get(text, ())
                try:
                    tags += space.tags_of(key, answers[text].value if text in answers else None)
                # The load has already raised the same error, if it matters.
                except Exception as error:
                    reraise_interrupt(error)
                    tags.append(ANY_TAG)
        request.inherit(tags)
        # A node that is cut off may not have heard of an invalidation, even of a value just loaded.
        unheard = not request.trusted and any(each.source == "local" for each in answers.values())
        stale = any(each.stale or each.source == "fallback" for each in answers.values())
        if stale or (unheard and query.mode.stale):
            loads.veto("stand_in")
        # The input is fresh only for the rest of its window, and a new entry would extend that.
        elif unheard:
            loads.veto("unstorable_input")
