"""Stored pages: all that the middleware needs of the engine beyond the public calls.

A render is a load, but it cannot be passed to the engine as a loader. An application goes on after
its response, with background tasks, and must stay in its caller's task for the sake of outer
middleware's context variables. So it runs inside a `PausedRead`, which the complete page finishes.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from msgspec import msgpack, structs

from tiered import ConfigError, Namespace, SignedPickle
from tiered._api.paused import PausedRead
from tiered._base.runtime import ASYNC
from tiered._config.settings import NamespaceSettings
from tiered._core import context, loads
from tiered._core.local.tier import MISS
from tiered._core.reading.freshness import ANY, UNEXPIRED, Verdict, judge
from tiered._core.reading.request import Query
from tiered._core.targets import input_tag
from tiered._keys.alias import alias_of
from tiered.contrib.asgi._rules import Page

# The other settings run a loader without a request, inspect values, or replace them.
_USABLE_SETTINGS = frozenset(
    {"enabled", "tiers", "ttl", "jitter", "absent_ttl", "stale_ttl", "version", "vary_by", "copy"}
    | {"local_size", "local_bytes", "local_ttl", "invalidate_again_after", "max_load_time"}
    | {"max_loads", "load_rate", "outage_max_loads", "outage_refresh_rate", "queue_timeout"}
)
# For a page that is stale from the start: it is only kept as an expired copy.
_SHORTEST_TTL = 1e-6
_read_head = msgpack.Decoder(Page).decode


class RenderFailed(Exception):
    """The render that a read waited for ended in an error, and the expired copy was kept."""


class Expired(NamedTuple):
    """This node's copy of a page that has expired, but has not been invalidated."""

    page: Page
    # The ends of stale-while-revalidate and stale-if-error, on the fleet's clock.
    while_revalidating_until: float
    if_error_until: float
    # The tags of what its render read.
    inputs: tuple[str, ...]


def _packed(page: Page) -> tuple[bytes, bytes]:
    """Flat, which is quickest from Redis, and with the body apart, which a hit need not copy."""
    return msgpack.encode(structs.replace(page, body=b"")), page.body


def _unpacked(value: tuple[bytes, bytes]) -> Page:
    page = _read_head(value[0])
    page.body = value[1]
    return page


class Pages:
    """The pages in one namespace."""

    def __init__(self, namespace: Namespace) -> None:
        if not isinstance(namespace, Namespace):
            kind = type(namespace).__name__
            raise ConfigError(f'HttpCache takes a cache.namespace("pages"), not a {kind}')
        settings = namespace.settings
        unusable = set(settings.differences(NamespaceSettings())) - _USABLE_SETTINGS
        if isinstance(settings.codec, SignedPickle):
            unusable.remove("codec")
        if callable(settings.ttl):
            unusable.add("ttl function")
        if unusable:
            raise ConfigError(
                f"HttpCache cannot use the {', '.join(sorted(unusable))} of namespace "
                f"{namespace.name!r}: give it a namespace of its own, without that"
            )
        self.namespace = namespace
        namespace._space.outermost = True
        self.now = namespace._node.clock.log_time
        self._space = namespace._space

    def local_hit(self, key: Any) -> Page | None:
        value = self._space.local.hit(alias_of(key))
        return None if value is MISS else self.if_fresh(value)

    def if_fresh(self, value: tuple[bytes, bytes]) -> Page | None:
        page = _unpacked(value)
        return page if self.now() < page.born + page.lifetime else None

    def age_of(self, page: Page) -> float:
        return max(self.now() - page.born, 0)

    def expired(self, key: Any) -> Expired | None:
        """None too if the copy can be neither revalidated nor served stale."""
        space, node = self._space, self.namespace._node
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
        page = _unpacked(entry.copy())
        if entry.generation is not space.local.generation:  # It may have missed an invalidation.
            page.conditions = ()
        if not (page.conditions or page.while_revalidating or page.if_error):
            return None
        since = min(entry.expires + node.clock.offset, page.born + page.lifetime)
        ends = [since + s if s else -math.inf for s in (page.while_revalidating, page.if_error)]
        return Expired(page, ends[0], ends[1], entry.tags.names if entry.tags else ())

    def tag_of(self, key: Any) -> str:
        """The tag that is invalidated whenever the key is."""
        return input_tag(self._space.name, self._space.key_text(key))

    def depend_on(self, tags: Iterable[str]) -> None:
        """Give inputs to the render that the caller is inside."""
        loads.depends_on(self.namespace._node.spaces, tags)

    def are_rendering(self) -> bool:
        """Whether the caller is inside a render, which must not wait for itself."""
        return any(load.space is self._space for load in loads.running())


class Read:
    """A read of one page, in a `with` block. It finds the page, or leaves the caller to render."""

    def __init__(self, pages: Pages, key: Any, *, may_render: bool) -> None:
        self._pages = pages
        self.must_render = False
        text = pages.namespace._space.key_text(key)
        # An outage allows a page that may have missed its invalidation, but never an expired one.
        # `bytes` is a placeholder for the loader: `_USABLE_SETTINGS` rules out all that calls one.
        query = Query({text: key}, {text: alias_of(key)}, bytes if may_render else None, UNEXPIRED)
        self._read = PausedRead(pages.namespace._reader, ASYNC, query)

    def __enter__(self) -> Self:
        # The load may end in a task of the application's, which cannot reset this context.
        self._token = loads.LOADING.set(loads.LOADING.get())
        return self

    def __exit__(self, *exception: object) -> None:
        self._read.close()
        del self._read
        loads.LOADING.reset(self._token)

    async def find(self) -> Page | None:
        """None also if the render that it waited for left no page."""
        value = await self._read.begin()
        self.must_render = value is MISS
        if self.must_render:
            self._read.__enter__()
        return None if value is None or self.must_render else self._pages.if_fresh(value)

    async def finish(self, page: Page | None) -> None:
        """End the load: store the page, and give it to those who wait."""
        if self.must_render:
            self.must_render = False
            left = max(page.born + page.lifetime - self._pages.now(), _SHORTEST_TTL) if page else 0
            ttl = min(left, self._pages.namespace._space.longest_ttl)
            await self._read.finish(_packed(page) if page else None, ttl)

    async def fail(self) -> None:
        """End the load, and keep the expired copy. Those who wait get `RenderFailed`."""
        if self.must_render:
            self.must_render = False
            with suppress(RenderFailed):
                await self._read.fail(RenderFailed())
