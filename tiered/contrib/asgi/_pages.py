"""Stored pages.

A render is a load, but it cannot be passed to the engine as a loader. An application goes on after
its response, with background tasks, and must stay in its caller's task for the sake of outer
middleware's context variables. So it runs inside a `Read`, which the complete page finishes.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import msgpack, structs

from tiered import ConfigError, Namespace, SignedPickle
from tiered._config.settings import NamespaceSettings
from tiered._integration import MISS, CallerLoads, CallerRead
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


class Pages(CallerLoads):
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
        super().__init__(namespace)
        self.namespace = namespace

    def local_page(self, key: Any) -> Page | None:
        value = self.local_hit(key)
        return None if value is MISS else self.if_fresh(value)

    def if_fresh(self, value: tuple[bytes, bytes]) -> Page | None:
        page = _unpacked(value)
        return page if self.now() < page.born + page.lifetime else None

    def age_of(self, page: Page) -> float:
        return max(self.now() - page.born, 0)

    def expired(self, key: Any) -> Expired | None:
        """None too if the copy can be neither revalidated nor served stale."""
        if (copy := self.local_copy(key)) is None:
            return None
        page = _unpacked(copy.value)
        if copy.is_doubted:
            page.conditions = ()
        if not (page.conditions or page.while_revalidating or page.if_error):
            return None
        since = min(copy.expires, page.born + page.lifetime)
        ends = [since + s if s else -math.inf for s in (page.while_revalidating, page.if_error)]
        return Expired(page, ends[0], ends[1], copy.tags)


class Read(CallerRead):
    """A read of one page, in a `with` block. It finds the page, or leaves the caller to render."""

    def __init__(self, pages: Pages, key: Any, *, may_render: bool) -> None:
        super().__init__(pages, key, may_load=may_render)
        self._pages = pages

    async def find(self) -> Page | None:
        """None also if the render that it waited for left no page."""
        value = await self.value()
        return None if value is None else self._pages.if_fresh(value)

    async def finish(self, page: Page | None) -> None:
        left = max(page.born + page.lifetime - self._pages.now(), _SHORTEST_TTL) if page else 0
        await self.store(_packed(page) if page else None, left)

    async def fail(self) -> None:
        """End the load, and keep the expired copy. Those who wait get `RenderFailed`."""
        with suppress(RenderFailed):
            await self.raise_in_waiters(RenderFailed())
