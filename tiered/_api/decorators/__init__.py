"""`@namespace.cached` and `@cache.cached`."""
