"""From a URL to a store."""

from collections.abc import Callable, Mapping
from typing import Any

from tiered._store.memory.store import memory_store
from tiered._store.protocol import Store

# A test run replaces it. Says whether a new cache gets `memory://` in place of the server at a URL.
is_replaced: Callable[[str], bool] = lambda url: False  # noqa: E731


def open_store(url: str, prefix: str, options: Mapping[str, Any]) -> Store:
    """Does no I/O."""
    scheme, _, name = url.partition("://")
    if scheme.lower() == "memory":
        return memory_store(name, prefix)
    if is_replaced(url):
        return memory_store(url, prefix)
    # redis-py takes longer to import than all the rest.
    from tiered._store.link.connect import connect
    from tiered._store.redis.store import RedisStore

    return RedisStore(connect(url, options), prefix)
