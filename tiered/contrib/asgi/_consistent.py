"""`Consistent`: each request in a `consistent()` block."""

from tiered import Cache, ConfigError
from tiered.contrib.asgi._protocol import Application, Receive, Scope, Send


class Consistent:
    """ASGI middleware: a request sees every invalidation that was delivered before it arrived.

    It runs each HTTP request in `cache.consistent()`, which costs one round trip at the request's
    first read of the cache, and nothing without one. Add it after `HttpCache`, so that it covers
    stored pages too. WebSockets and the lifespan pass through.
    """

    __module__ = "tiered.contrib.asgi"

    def __init__(self, app: Application, cache: Cache) -> None:
        if not isinstance(cache, Cache):
            raise ConfigError(f"Consistent takes a tiered.Cache, not a {type(cache).__name__}")
        self.app = app
        self._cache = cache

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        async with self._cache.consistent():
            return await self.app(scope, receive, send)
