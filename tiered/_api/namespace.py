"""`Namespace`: each call tries the local hit, and otherwise runs one flow, blocking or async."""

# mypy: disable-error-code="no-any-return"

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial
from itertools import islice
from typing import Any, Generic

from msgspec.structs import replace

from tiered._api.batch import BatchLoader, items_of, read_many, texts_of
from tiered._api.bloom import BloomControl
from tiered._api.decorators.mixins import NamespaceDecorator
from tiered._api.generics import Absent, Default, Value
from tiered._api.listing import Listing
from tiered._api.result import Result
from tiered._base.budget import Budget
from tiered._base.errors import Unreachable
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, at_once, drive
from tiered._config.settings import NamespaceSettings
from tiered._config.units import Duration, count, positive_seconds
from tiered._core import context
from tiered._core.local.tier import MISS
from tiered._core.node import Node
from tiered._core.reading.freshness import ANY, FRESH, UNEXPIRED, WARMING, Mode
from tiered._core.reading.request import Answer, Query, Request
from tiered._core.space import OWN_TTL, Update, tag_texts
from tiered._core.stats import Stats
from tiered._core.targets import input_tag
from tiered._core.writing.edits import Key
from tiered._keys.alias import alias_of
from tiered._keys.patterns import Pattern
from tiered._keys.text import each_key
from tiered._store.events import Kind

Loader = Callable[[Any], Any]
Progress = Callable[[int], object]
Unless = Callable[[Any], object]

_UNCOUNTED = Mode(stale=False, counted=False, bypassable=False)


def _seconds(ttl: Duration | None) -> Any:
    return ttl if ttl is OWN_TTL or ttl is None else positive_seconds(ttl, "ttl")


class Namespace(NamespaceDecorator, Generic[Value]):
    """Keys that share settings. Made by `Cache.namespace`.

    For type checkers it is a `Namespace[Product]` if it has `type=Product`, or is so annotated.

    Each call that may touch Redis has an async form with an `a` in front. An async form's loader
    may be async.

    A `ttl` is a number of seconds, a `timedelta`, text such as `"30m"`, or None for no expiry. The
    default, `OWN_TTL`, is the namespace's `ttl` setting.
    """

    __module__ = "tiered"

    def __init__(self, node: Node, name: str, owner: object) -> None:
        self._node = node
        self._reader = node.readers[name]
        self._space = self._reader.space
        self._timeout = node.remote.timeout
        # Keeps the node open for as long as this namespace can be reached.
        self._owner = owner

    def __repr__(self) -> str:
        return f"<tiered.Namespace {self.name!r}>"

    @property
    def name(self) -> str:
        """Its name, which is part of its keys in Redis."""
        return self._space.name

    @property
    def settings(self) -> NamespaceSettings:
        """Its settings, as attributes that cannot be changed."""
        return self._space.settings

    @property
    def bloom(self) -> BloomControl:
        """The controls of its Bloom filter. They raise `ConfigError` if it has none."""
        return BloomControl(self)

    def stats(self) -> Stats:
        """A snapshot of its counts in this process. A forked child starts from zero."""
        return self._space.stats()

    def get(self, key: Any, default: Default | None = None) -> Value | Default | None:
        """The cached value, or `default`. It never loads, and never returns an expired value.

        If a loader's None is cached for the key, it returns None and not the default.
        """
        alias = alias_of(key)
        value = self._space.local.hit(alias)
        return drive(self._get(BLOCKING, key, alias, default)) if value is MISS else value

    async def aget(self, key: Any, default: Default | None = None) -> Value | Default | None:
        """The async form of `get`."""
        alias = alias_of(key)
        value = self._space.local.hit(alias)
        return await self._get(ASYNC, key, alias, default) if value is MISS else value

    def get_or_load(
        self,
        key: Any,
        loader: Callable[[Any], Value | Absent],
        *,
        ttl: Duration | None = OWN_TTL,
        tags: Iterable[Any] = (),
        unless: Unless | None = None,
    ) -> Value | Absent:
        """The cached value, or on a miss that of `loader(key)`, called once for the whole fleet.

        What this call loads gets the `ttl` and `tags`, and is not stored if `unless(value)`.

        If the loader raises, the callers that wait for it on this node get the error, and the next
        caller loads again. If it is cancelled, one of them runs its own loader. A loader that asks
        for its own key gets a `TieredError`. Loaders that wait for each other in a cycle, on any
        nodes, notice that within seconds, and load the keys themselves.
        """
        alias = alias_of(key)
        if (value := self._space.local.hit(alias)) is not MISS:
            return value
        text, load = self._space.key_text(key), partial(loader, key)
        texts = self._tags(key, tags) if tags else None
        return drive(self._load(BLOCKING, text, alias, key, load, texts, unless, ttl))

    async def aget_or_load(
        self,
        key: Any,
        loader: Callable[[Any], Awaitable[Value | Absent] | Value | Absent],
        *,
        ttl: Duration | None = OWN_TTL,
        tags: Iterable[Any] = (),
        unless: Unless | None = None,
    ) -> Value | Absent:
        """The async form of `get_or_load`. A loader that is not async runs on the event loop."""
        alias = alias_of(key)
        if (value := self._space.local.hit(alias)) is not MISS:
            return value
        text, load = self._space.key_text(key), partial(loader, key)
        texts = self._tags(key, tags) if tags else None
        return await self._load(ASYNC, text, alias, key, load, texts, unless, ttl)

    def get_many(self, keys: Iterable[Any], loader: BatchLoader | None = None) -> dict[Any, Value]:
        """Read many keys in one round trip and one load. Keys with no value are left out.

        `loader(missing_keys)` returns a dict. It runs again only for keys whose load by another
        caller failed.
        """
        return drive(self._get_many(BLOCKING, keys, loader))

    async def aget_many(
        self, keys: Iterable[Any], loader: BatchLoader | None = None
    ) -> dict[Any, Value]:
        """The async form of `get_many`."""
        return await self._get_many(ASYNC, keys, loader)

    def lookup(
        self, key: Any, loader: Loader | None = None, *, fresh: bool = False
    ) -> Result[Value]:
        """Read the key, loading it if there is a loader, and tell where the value came from.

        With `fresh=True`, a stale value counts as a miss.
        """
        return drive(self._lookup(BLOCKING, key, loader, fresh))

    async def alookup(
        self, key: Any, loader: Loader | None = None, *, fresh: bool = False
    ) -> Result[Value]:
        """The async form of `lookup`."""
        return await self._lookup(ASYNC, key, loader, fresh)

    def warm(
        self,
        keys: Iterable[Any],
        loader: BatchLoader,
        *,
        batch_size: int = 500,
        progress: Progress | None = None,
    ) -> int:
        """Load the keys that are missing, in batches, within `max_loads` and `load_rate`.

        `progress` gets the number of keys done so far. Returns how many keys have a value.
        """
        return drive(self._warm(BLOCKING, keys, loader, batch_size, progress))

    async def awarm(
        self,
        keys: Iterable[Any],
        loader: BatchLoader,
        *,
        batch_size: int = 500,
        progress: Progress | None = None,
    ) -> int:
        """The async form of `warm`."""
        return await self._warm(ASYNC, keys, loader, batch_size, progress)

    def set(
        self,
        key: Any,
        value: Value | None,
        *,
        ttl: Duration | None = OWN_TTL,
        tags: Iterable[Any] = (),
    ) -> bool:
        """Store the value in both tiers, in one round trip, or two in a Cluster.

        Returns True once Redis has it. Returns False in an outage or a transaction, where the other
        nodes only lose the old value, and if Redis is full or the value is too large for it.

        Readers get the old value or the new, never a miss. If a `set` is delayed, a later
        write of the key wins, unless that began within about 2 ms plus four round trips. Two
        writers can still reach Redis in another order than they committed, so where a key has
        several, use `invalidate`.

        A `ttl` given here is not jittered. If it raises `EncodeError`, nothing has changed.
        """
        return drive(self._set(BLOCKING, [(key, value)], ttl, tags))

    async def aset(
        self,
        key: Any,
        value: Value | None,
        *,
        ttl: Duration | None = OWN_TTL,
        tags: Iterable[Any] = (),
    ) -> bool:
        """The async form of `set`."""
        return await self._set(ASYNC, [(key, value)], ttl, tags)

    def set_many(
        self,
        values: Mapping[Any, Value | None],
        *,
        ttl: Duration | None = OWN_TTL,
        tags: Iterable[Any] = (),
    ) -> bool:
        """`set` each, in one round trip for every 500. If one cannot be encoded, none is set."""
        return drive(self._set(BLOCKING, items_of(values), ttl, tags))

    async def aset_many(
        self,
        values: Mapping[Any, Value | None],
        *,
        ttl: Duration | None = OWN_TTL,
        tags: Iterable[Any] = (),
    ) -> bool:
        """The async form of `set_many`."""
        return await self._set(ASYNC, items_of(values), ttl, tags)

    def add(self, key: Any, value: Value, *, ttl: Duration | None = OWN_TTL) -> bool:
        """Store the value only if the key has none. Returns True for one caller in the fleet.

        A cached None counts as no value. If Redis is full or does not answer, it returns False, and
        a value that Redis stored all the same is removed again.

        Like `incr` and `touch`, it acts at once even in a transaction, and raises `ConfigError` in
        a namespace with `tiers="local"` or `vary_by`.
        """
        return drive(self._add(BLOCKING, key, value, ttl))

    async def aadd(self, key: Any, value: Value, *, ttl: Duration | None = OWN_TTL) -> bool:
        """The async form of `add`."""
        return await self._add(ASYNC, key, value, ttl)

    def incr(
        self, key: Any, by: int = 1, *, initial: int | None = 0, ttl: Duration | None = OWN_TTL
    ) -> int:
        """Add to an int, atomically for the fleet, and return the sum.

        A missing key begins at `initial` and gets the `ttl`; with `initial=None` it is a KeyError.
        Raises `Unreachable` if Redis does not answer, or has no room for a new counter. The message
        says whether the call may have counted.

        No node keeps a copy of a counter, so each read of one asks Redis. The result of a loader
        that reads one is not stored, unless its namespace has `follow_reads=False`.
        """
        return drive(self._incr(BLOCKING, key, by, initial, ttl))

    async def aincr(
        self, key: Any, by: int = 1, *, initial: int | None = 0, ttl: Duration | None = OWN_TTL
    ) -> int:
        """The async form of `incr`."""
        return await self._incr(ASYNC, key, by, initial, ttl)

    def touch(self, key: Any, ttl: Duration | None = OWN_TTL) -> bool:
        """Give the key's value a new ttl. Returns False if it has none, and in an outage."""
        return drive(self._touch(BLOCKING, key, ttl))

    async def atouch(self, key: Any, ttl: Duration | None = OWN_TTL) -> bool:
        """The async form of `touch`."""
        return await self._touch(ASYNC, key, ttl)

    def delete(self, key: Any) -> bool:
        """Invalidate the key. Returns True for the one caller in the fleet that removed a value.

        In an outage the invalidation is queued, and the answer is False.
        """
        return drive(self._delete(BLOCKING, key))

    async def adelete(self, key: Any) -> bool:
        """The async form of `delete`."""
        return await self._delete(ASYNC, key)

    def ttl(self, key: Any) -> float | None:
        """The seconds until the key's value expires: None if never, and 0 if there is no value.

        Like `keys`, it asks Redis, and raises `Unreachable` if that gives no answer. Both refuse a
        namespace with `tiers="local"` or `vary_by`.
        """
        return drive(Listing(self._node, self._space, BLOCKING).ttl(key))

    async def attl(self, key: Any) -> float | None:
        """The async form of `ttl`."""
        return await Listing(self._node, self._space, ASYNC).ttl(key)

    def keys(self, pattern: str = "*") -> list[str]:
        """The keys that have a value and match Redis's glob pattern, as strings, in no order.

        Every call accepts these very objects as keys: "7" for 7, and "(eu,7)" for ("eu", 7). A copy
        of a tuple's string, as from JSON, is another key. A key of over 200 bytes is matched by its
        first 48. The call scans the whole Redis database.
        """
        return drive(Listing(self._node, self._space, BLOCKING).keys(Pattern(pattern)))

    async def akeys(self, pattern: str = "*") -> list[str]:
        """The async form of `keys`."""
        return await Listing(self._node, self._space, ASYNC).keys(Pattern(pattern))

    def iter_keys(self, pattern: str = "*") -> Iterator[str]:
        """As `keys`, but it scans only as far as it is consumed."""
        return Listing(self._node, self._space, BLOCKING).each_key(Pattern(pattern))

    def aiter_keys(self, pattern: str = "*") -> AsyncIterator[str]:
        """The async form of `iter_keys`."""
        return Listing(self._node, self._space, ASYNC).aeach_key(Pattern(pattern))

    def delete_pattern(self, pattern: str) -> int:
        """Delete the keys that match, and return how many had a value. A tag is much cheaper.

        It acts at once in a transaction too, and raises `Unreachable` if Redis gives no answer. A
        key of over 200 bytes is deleted if its first 48 could match, unless it is a lock or a
        counter. It also drops the namespace's local copies, every cached None in it, and the values
        made from its keys.
        """
        return drive(Listing(self._node, self._space, BLOCKING).delete(Pattern(pattern)))

    async def adelete_pattern(self, pattern: str) -> int:
        """The async form of `delete_pattern`."""
        return await Listing(self._node, self._space, ASYNC).delete(Pattern(pattern))

    def invalidate(self, key: Any) -> bool:
        """Drop the key on every node. Call it after any insert, update or delete has committed.

        Returns True once Redis has the invalidation, or False if it is queued.
        """
        return drive(self._invalidate(BLOCKING, [self._space.key_text(key)]))

    async def ainvalidate(self, key: Any) -> bool:
        """The async form of `invalidate`."""
        return await self._invalidate(ASYNC, [self._space.key_text(key)])

    def invalidate_many(self, keys: Iterable[Any]) -> bool:
        """`invalidate` each, in one round trip for every 500."""
        return drive(self._invalidate(BLOCKING, texts_of(self._space, keys)))

    async def ainvalidate_many(self, keys: Iterable[Any]) -> bool:
        """The async form of `invalidate_many`."""
        return await self._invalidate(ASYNC, texts_of(self._space, keys))

    def clear(self, *, absent_only: bool = False) -> bool:
        """Invalidate every entry, or only every cached None, in constant time.

        Past 65,536 cleared namespaces Redis forgets the older half. Entries of any namespace from
        before the last forgotten clear are then misses, and Bloom filters are built anew.
        """
        return drive(self._clear(BLOCKING, absent_only))

    async def aclear(self, *, absent_only: bool = False) -> bool:
        """The async form of `clear`."""
        return await self._clear(ASYNC, absent_only)

    def _get(
        self, runtime: Runtime, key: Any, alias: Hashable, default: Any
    ) -> Coroutine[Any, Any, Any]:
        space = self._space
        text = space.key_text(key)
        if space.guard and space.rejects(text):
            return at_once(default)
        return self._reader.get_one(runtime, text, alias, key, None, default)

    def _load(
        self,
        runtime: Runtime,
        text: str,
        alias: Hashable,
        key: Any,
        loader: Callable[[], Any],
        tags: tuple[str, ...] | None = None,
        unless: Unless | None = None,
        ttl: Duration | None = OWN_TTL,
    ) -> Coroutine[Any, Any, Any]:
        if self._space.guard and self._space.rejects(context.plain(text)):
            return at_once(None)
        known = {} if tags is None else {text: tags}
        if unless is None and ttl is OWN_TTL:
            if not (self._space.shared or self._space.detaches_loads):
                return self._reader.local_miss.load(runtime, text, alias, key, loader, known)
            if tags is None:
                return self._reader.get_one(runtime, text, alias, key, loader)
        query = Query({text: key}, {text: alias}, loader, ANY, False, known, unless)
        if ttl is not OWN_TTL:
            query.ttl = _seconds(ttl)
        return self._reader.get(runtime, query)

    async def _refresh(
        self,
        runtime: Runtime,
        text: str,
        alias: Hashable,
        key: Any,
        loader: Callable[[], Any],
        tags: tuple[str, ...] | None = None,
        unless: Unless | None = None,
    ) -> Any:
        # Whatever load answers now began after the invalidation, so no order of calls is wrong.
        known = {} if tags is None else {text: tags}
        query = Query({text: key}, {text: alias}, loader, FRESH, False, known, unless)
        request = self._reader.request(runtime, query)
        await self._node.writer.invalidate(request, [(Kind.KEY, self.name, text)])
        return (await self._answer(request)).value

    async def _answer(self, request: Request) -> Answer:
        await self._reader.read(request)
        [answer] = request.answers.values()
        return replace(answer, value=request.query.result(answer.value))

    def _get_many(
        self,
        runtime: Runtime,
        keys: Iterable[Any],
        loader: BatchLoader | None,
        mode: Mode | None = None,
    ) -> Coroutine[Any, Any, dict[Any, Any]]:
        mode = mode or (UNEXPIRED if loader is None else ANY)
        return read_many(self._reader, runtime, keys, loader, mode)

    async def _lookup(
        self, runtime: Runtime, key: Any, loader: Loader | None, fresh: bool
    ) -> Result:
        space, clock, alias = self._space, self._node.clock, alias_of(key)
        entry = space.local.index.get(alias)
        if entry and (value := space.local.hit(alias)) is not MISS:
            return Result(value, "local", False, max(clock.now() - entry.born, 0.0))
        text, load = space.key_text(key), None if loader is None else partial(loader, key)
        query = Query({text: key}, {text: alias}, load, FRESH if fresh else ANY)
        answer = await self._answer(self._reader.request(runtime, query))
        return Result(
            answer.value, answer.source, answer.stale, max(clock.now() - answer.born, 0.0)
        )

    async def _warm(
        self,
        runtime: Runtime,
        keys: Iterable[Any],
        loader: BatchLoader,
        batch_size: int,
        progress: Progress | None,
    ) -> int:
        size, remaining = count(batch_size, "batch_size"), each_key(keys)
        done = present = 0
        while batch := list(islice(remaining, size)):
            present += len(await self._get_many(runtime, batch, loader, WARMING))
            done += len(batch)
            if progress:
                await runtime.run(progress, done)
        return present

    def _tags(self, key: Any, tags: Iterable[Any]) -> tuple[str, ...]:
        return tag_texts(tags) + self._space.decorators_tags(key)

    def _set(
        self,
        runtime: Runtime,
        items: Iterable[tuple[Any, Any]],
        ttl: Duration | None,
        tags: Iterable[Any],
    ) -> Coroutine[Any, Any, bool]:
        node, space = self._node, self._space
        ttl, given, began = _seconds(ttl), tag_texts(tags) if tags else (), node.clock.now()
        suffix = context.suffix_for(space, node.spaces, None)
        updates = {}
        for key, value in items:
            text, alias, texts = space.key_text(key), alias_of(key), given
            if space.taggers:
                texts += space.decorators_tags(key)
            if texts or space.settings.tags:
                texts += node.spaces.tags_of_sets
            if suffix:
                texts += (input_tag(space.name, text),)
            if space.varies:
                alias = context.alias_in(suffix, alias)
            parcel = space.wrap(key, value, texts, ttl)
            updates[text] = Update(space, text, alias, parcel, began, suffix)
        return node.writer.set(Budget(runtime, self._timeout), list(updates.values()))

    def _key(self, runtime: Runtime, key: Any, call: str) -> Key:
        self._node.edits.refuse_unshared(self._space, call)
        return Key(Budget(runtime, self._timeout), self._space, key)

    async def _add(self, runtime: Runtime, key: Any, value: Any, ttl: Duration | None) -> bool:
        try:
            put = self._node.edits.put
            return await put(self._key(runtime, key, "add"), value, _seconds(ttl), if_live=False)
        except Unreachable:
            return False

    async def _incr(
        self, runtime: Runtime, key: Any, by: int, initial: int | None, ttl: Duration | None
    ) -> int:
        for name, number in ("by", by), ("initial", 0 if initial is None else initial):
            if type(number) is not int:
                raise TypeError(f"{name} must be an int, not a {type(number).__qualname__}")
        return await self._node.edits.incr(
            self._key(runtime, key, "incr"), by, initial, _seconds(ttl)
        )

    async def _touch(self, runtime: Runtime, key: Any, ttl: Duration | None) -> bool:
        try:
            return await self._node.edits.touch(self._key(runtime, key, "touch"), _seconds(ttl))
        except Unreachable:
            return False

    async def _delete(self, runtime: Runtime, key: Any) -> bool:
        space, edits = self._space, self._node.edits
        if edits.is_plain(space):
            return await edits.delete(Key(Budget(runtime, self._timeout), space, key))
        text = space.key_text(key)
        query = Query({text: key}, {text: None}, None, _UNCOUNTED)
        request = self._reader.request(runtime, query)
        try:
            return (await self._answer(request)).value is not None
        finally:
            await self._node.writer.invalidate(request, [(Kind.KEY, space.name, text)])

    async def _invalidate(self, runtime: Runtime, texts: Iterable[str]) -> bool:
        node, name = self._node, self._space.name
        targets = [(Kind.KEY, name, text) for text in dict.fromkeys(texts)]
        return await node.writer.invalidate(node.remote.budget(runtime), targets)

    async def _clear(self, runtime: Runtime, absent_only: bool) -> bool:
        target = (Kind.CLEAR_ABSENT if absent_only else Kind.CLEAR, self.name, "")
        return await self._node.writer.invalidate(self._node.remote.budget(runtime), [target])
