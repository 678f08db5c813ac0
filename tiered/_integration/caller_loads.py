"""A namespace whose callers run each load themselves, since it cannot be passed as a loader."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from tiered._api.namespace import Namespace
from tiered._api.paused import PausedRead
from tiered._base.runtime import ASYNC
from tiered._core import context, loads
from tiered._core.local.tier import MISS
from tiered._core.reading.freshness import ANY, UNEXPIRED, Verdict, judge
from tiered._core.reading.request import Query
from tiered._core.targets import input_tag
from tiered._keys.alias import alias_of


class Copy(NamedTuple):
    """A value in the local tier that has not been invalidated, though it may have expired."""

    value: Any
    # On the fleet's clock.
    expires: float
    # Whether the node may have missed its invalidation.
    is_doubted: bool
    tags: tuple[str, ...]


class CallerLoads:
    def __init__(self, namespace: Namespace) -> None:
        self._node, self._reader, self._space = namespace._node, namespace._reader, namespace._space
        self._space.outermost = True
        # The fleet's clock.
        self.now = self._node.clock.log_time

    def local_hit(self, key: Any) -> Any:
        """The value, or MISS."""
        return self._space.local.hit(alias_of(key))

    def local_copy(self, key: Any) -> Copy | None:
        space, node = self._space, self._node
        text = space.key_text(key) + context.suffix_for(space, node.spaces, None)
        entry, now = space.local.peek(text), node.clock.now()
        while entry and (suffix := context.current(node.spaces, entry.context)) != entry.context:
            entry = space.local.peek(text := text + suffix) if suffix else None
        if entry is None or entry.value is None or entry.gone():
            return None
        if not space.in_use or loads.is_bypassed(node.spaces):
            return None
        trusted = node.health.is_trusted()
        if judge(text, entry, node.health, trusted, ANY, space.stale_ttl, now) is Verdict.MISS:
            return None
        is_doubted, tags = entry.generation is not space.local.generation, entry.tags
        expires = entry.expires + node.clock.offset
        return Copy(entry.copy(), expires, is_doubted, tags.names if tags else ())

    def tag_of(self, key: Any) -> str:
        """The tag that is invalidated whenever the key is."""
        return input_tag(self._space.name, self._space.key_text(key))

    def depend_on(self, tags: Iterable[str]) -> None:
        """Give inputs to the load that the caller is inside."""
        loads.depends_on(self._node.spaces, tags)

    def is_loading(self) -> bool:
        """Whether the caller is inside one of these loads, which must not wait for itself."""
        return any(load.space is self._space for load in loads.running())


class CallerRead:
    """A read of one key, in a `with` block. It finds the value, or leaves the caller to load it."""

    def __init__(self, of: CallerLoads, key: Any, *, may_load: bool) -> None:
        self.must_load = False
        self._longest_ttl, text = of._space.longest_ttl, of._space.key_text(key)
        # An outage allows a value that may have missed its invalidation, but never an expired one.
        # `bytes` is a placeholder for the loader, so no setting of the namespace may call one.
        query = Query({text: key}, {text: alias_of(key)}, bytes if may_load else None, UNEXPIRED)
        self._read = PausedRead(of._reader, ASYNC, query)

    def __enter__(self) -> Self:
        # The load may end in a task of the application's, which cannot reset this context.
        self._token = loads.LOADING.set(loads.LOADING.get())
        return self

    def __exit__(self, *exception: object) -> None:
        self._read.close()
        del self._read
        loads.LOADING.reset(self._token)

    async def value(self) -> Any:
        """None if there is none. Then `must_load` tells whether this caller's load has begun."""
        value = await self._read.begin()
        self.must_load = value is MISS
        if self.must_load:
            self._read.__enter__()
        return None if self.must_load else value

    async def store(self, value: Any, ttl: float) -> None:
        """End the load: store the value, and give it to those who wait."""
        if self.must_load:
            self.must_load = False
            await self._read.finish(value, min(ttl, self._longest_ttl))

    async def raise_in_waiters(self, error: Exception) -> None:
        """End the load with this error, which the caller gets too."""
        if self.must_load:
            self.must_load = False
            await self._read.fail(error)
