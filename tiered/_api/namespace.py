"""`Namespace`: each call tries the local hit, and otherwise runs one flow, blocking or async."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from tiered._api.batch import BatchLoader, read_many, texts_of
from tiered._api.bloom import BloomControl
from tiered._api.decorators.mixins import NamespaceDecorator
from tiered._api.result import Result
from tiered._base.call import Call
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._config.settings import NamespaceSettings
from tiered._config.units import Duration, count, positive_seconds
from tiered._engine.flows import write
from tiered._engine.flows.read import read
from tiered._engine.flows.request import Request, Want
from tiered._engine.space import OWN_TTL, Space, tag_texts
from tiered._engine.stats import Stats
from tiered._keys.alias import alias_of
from tiered._keys.text import each_key
from tiered._local.tier import MISS
from tiered._shared.events import Kind

Loader = Callable[[Any], Any]
Progress = Callable[[int], object]


class Namespace(NamespaceDecorator):
    """Keys that share settings. Made by `Cache.namespace`.

    Each call that may touch Redis has an async twin, whose loader may be async or not.
    """

    __module__ = "tiered"

    def __init__(self, space: Space, owner: object) -> None:
        self._space = space
        # Keeps the node open for as long as this namespace can be reached.
        self._owner = owner

    def __repr__(self) -> str:
        return f"<tiered.Namespace {self.name!r}>"

    @property
    def name(self) -> str:
        return self._space.name

    @property
    def settings(self) -> NamespaceSettings:
        return self._space.settings

    @property
    def bloom(self) -> BloomControl:
        return BloomControl(self)

    def stats(self) -> Stats:
        return self._space.stats()

    def get(self, key: Any, default: Any = None) -> Any:
        """Read both tiers. Never loads, and never returns an expired value."""
        alias = alias_of(key)
        value = self._space.local.hit(alias)
        return drive(self._get(BLOCKING, key, alias, default)) if value is MISS else value

    async def aget(self, key: Any, default: Any = None) -> Any:
        alias = alias_of(key)
        value = self._space.local.hit(alias)
        return await self._get(ASYNC, key, alias, default) if value is MISS else value

    def get_or_load(self, key: Any, loader: Loader) -> Any:
        """Read both tiers, and on a miss call `loader(key)`, once for the whole fleet."""
        space = self._space
        alias = alias_of(key)
        if (value := space.local.hit(alias)) is not MISS:
            return value
        return drive(self._load(BLOCKING, space.key_text(key), alias, key, partial(loader, key)))

    async def aget_or_load(self, key: Any, loader: Loader) -> Any:
        space = self._space
        alias = alias_of(key)
        if (value := space.local.hit(alias)) is not MISS:
            return value
        return await self._load(ASYNC, space.key_text(key), alias, key, partial(loader, key))

    def get_many(self, keys: Iterable[Any], loader: BatchLoader | None = None) -> dict[Any, Any]:
        """Read many keys in one round trip and one load. Absent keys are left out."""
        return drive(read_many(self._space, BLOCKING, keys, loader))

    async def aget_many(
        self, keys: Iterable[Any], loader: BatchLoader | None = None
    ) -> dict[Any, Any]:
        return await read_many(self._space, ASYNC, keys, loader)

    def lookup(self, key: Any, loader: Loader | None = None, *, fresh: bool = False) -> Result:
        """Read, and tell where the value came from. `fresh=True` refuses stale values."""
        return drive(self._lookup(BLOCKING, key, loader, fresh))

    async def alookup(
        self, key: Any, loader: Loader | None = None, *, fresh: bool = False
    ) -> Result:
        return await self._lookup(ASYNC, key, loader, fresh)

    def warm(
        self,
        keys: Iterable[Any],
        loader: BatchLoader,
        *,
        batch_size: int = 500,
        progress: Progress | None = None,
    ) -> int:
        """Load what is missing, in batches, within the origin limits.

        `progress` gets the number of keys done so far. Returns how many of them exist.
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
        return await self._warm(ASYNC, keys, loader, batch_size, progress)

    def set(
        self, key: Any, value: Any, *, ttl: Duration | None = OWN_TTL, tags: Iterable[Any] = ()
    ) -> bool:
        """Write through both tiers. Returns what `invalidate` would.

        Concurrent sets may land out of commit order: `invalidate` and `.refresh` cannot.
        """
        return drive(self._set(BLOCKING, key, value, ttl, tags))

    async def aset(
        self, key: Any, value: Any, *, ttl: Duration | None = OWN_TTL, tags: Iterable[Any] = ()
    ) -> bool:
        return await self._set(ASYNC, key, value, ttl, tags)

    def invalidate(self, key: Any) -> bool:
        """Call after any insert, update or delete. True: delivered. False: queued."""
        return drive(self._invalidate(BLOCKING, [self._space.key_text(key)]))

    async def ainvalidate(self, key: Any) -> bool:
        return await self._invalidate(ASYNC, [self._space.key_text(key)])

    def invalidate_many(self, keys: Iterable[Any]) -> bool:
        return drive(self._invalidate(BLOCKING, texts_of(self._space, keys)))

    async def ainvalidate_many(self, keys: Iterable[Any]) -> bool:
        return await self._invalidate(ASYNC, texts_of(self._space, keys))

    def clear(self, *, absent_only: bool = False) -> bool:
        """Invalidate every entry, or every cached absent, in constant time."""
        return drive(self._clear(BLOCKING, absent_only))

    async def aclear(self, *, absent_only: bool = False) -> bool:
        return await self._clear(ASYNC, absent_only)

    async def _get(self, runtime: Runtime, key: Any, alias: Hashable, default: Any) -> Any:
        space = self._space
        text = space.key_text(key)
        if space.guard and space.rejects(text):
            return default
        request = Request(space, space.node.call(runtime), None)
        request.unexpired = True
        want = Want(text, alias, key)
        await read(request, [want])
        return default if want.source in (None, "bloom") else want.value

    async def _load(
        self,
        runtime: Runtime,
        text: str,
        alias: Hashable,
        key: Any,
        loader: Callable[[], Any],
        tags: tuple[str, ...] = (),
        unless: Callable[[Any], object] | None = None,
        *,
        refreshing: Call | None = None,
    ) -> Any:
        space = self._space
        if space.guard and space.rejects(text):
            return None
        request = Request(space, refreshing or space.node.call(runtime), loader)
        if tags or unless or refreshing:
            request.tags, request.unless, request.fresh = tags, unless, refreshing is not None
        want = Want(text, alias, key)
        await read(request, [want])
        return want.value

    async def _refresh(self, runtime: Runtime, text: str, *how_to_load: Any) -> Any:
        # Whatever load answers now began after the invalidation, so no order of calls is wrong.
        node = self._space.node
        call = node.call(runtime)
        await write.invalidate(node, call, [(Kind.KEY, self.name, text)])
        return await self._load(runtime, text, *how_to_load, refreshing=call)

    async def _lookup(
        self, runtime: Runtime, key: Any, loader: Loader | None, fresh: bool
    ) -> Result:
        space = self._space
        alias = alias_of(key)
        if (entry := space.local.index.get(alias)) and (
            value := space.local.hit(alias)
        ) is not MISS:
            return Result(value, "local", False, max(space.node.clock() - entry.born, 0.0))
        request = Request(
            space, space.node.call(runtime), None if loader is None else partial(loader, key)
        )
        request.fresh = fresh
        want = Want(space.key_text(key), alias, key)
        await read(request, [want])
        age = max(space.node.clock() - want.born, 0.0)
        return Result(want.value, want.source, want.stale, age)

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
            present += len(await read_many(self._space, runtime, batch, loader, warming=True))
            done += len(batch)
            if progress:
                await runtime.run(progress, done)
        return present

    async def _set(
        self, runtime: Runtime, key: Any, value: Any, ttl: Duration | None, tags: Iterable[Any]
    ) -> bool:
        space = self._space
        want = Want(space.key_text(key), alias_of(key), key)
        if ttl is not OWN_TTL and ttl is not None:
            ttl = positive_seconds(ttl, "ttl")
        return await write.write(space, runtime, want, space.wrap(key, value, tag_texts(tags), ttl))

    async def _invalidate(self, runtime: Runtime, texts: Iterable[str]) -> bool:
        node, name = self._space.node, self._space.name
        targets = [(Kind.KEY, name, text) for text in dict.fromkeys(texts)]
        return await write.invalidate(node, node.call(runtime), targets)

    async def _clear(self, runtime: Runtime, absent_only: bool) -> bool:
        node = self._space.node
        target = (Kind.CLEAR_ABSENT if absent_only else Kind.CLEAR, self.name, "")
        return await write.invalidate(node, node.call(runtime), [target])
