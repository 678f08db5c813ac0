"""The backend for `CACHES`, and the invalidator that follows the ORM's writes."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if not find_spec("django"):
    raise ImportError("tiered.contrib.django needs an extra: pip install 'tiered[django]'")

from tiered.contrib.django._backend import CacheBackend
from tiered.contrib.django._redis_calls import get_redis_connection

if TYPE_CHECKING:
    from tiered.contrib.django._invalidator import Invalidator
else:

    def __getattr__(name: str) -> type:
        """A site that only uses the backend needs no SQL parser."""
        if name != "Invalidator":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if not all(map(find_spec, ["sqlglot", "anyascii"])):
            raise ImportError("Invalidator needs an extra: pip install 'tiered[django]'")
        from tiered.contrib.django._invalidator import Invalidator

        return Invalidator


__all__ = ["CacheBackend", "Invalidator", "get_redis_connection"]
