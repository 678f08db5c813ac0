"""The backend for `CACHES`."""

from collections.abc import Coroutine, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib import import_module
from numbers import Number
from typing import Any

from django.conf import settings
from django.core.cache.backends.base import DEFAULT_TIMEOUT, MEMCACHE_MAX_KEY_LENGTH
from django.core.exceptions import ImproperlyConfigured

from tiered._api.cache import Cache
from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._integration import Frozen, follow_requests, is_session
from tiered.contrib._backends.nodes import open_values
from tiered.contrib._backends.sealing import MISSING, freeze, thaw
from tiered.contrib.django._options import options_of, refuse_own_part
from tiered.contrib.django._redis_calls import RedisCalls, Version

_FACTORY = "DJANGO_REDIS_CONNECTION_FACTORY"


class CacheBackend(RedisCalls):
    """The backend for `CACHES`, with Django's calls, their async forms, and django-redis's calls.

    Django makes one for each thread and each ASGI request. They all share one node.
    """

    __module__ = "tiered.contrib.django"

    def __init__(self, location: str | list[str], params: dict[str, Any]) -> None:
        super().__init__(params)
        self._location, self._params = location, params
        # Now, because `manage.py check` makes each backend and so finds a wrong block.
        given = params.get("OPTIONS") or {}
        name = f"django.{self.key_prefix}" if self.key_prefix else "django"
        secrets = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
        try:
            refuse_own_part(_FACTORY, getattr(settings, _FACTORY, None))
            self._values = open_values(options_of(location, given), name, secrets)
        except ConfigError as error:
            raise ImproperlyConfigured(f"{_block_name(location, given)}: {error}") from None
        self._values.waits_for_sessions = not settings.SESSION_ENGINE.endswith("db")  # cached_db

    @cached_property
    def _sessions(self) -> tuple[str, ...]:  # type: ignore[override]
        return _session_prefixes(settings.SESSION_ENGINE)

    @property
    def tiered(self) -> Cache:
        """The node, for `consistent()`, `health()`, `stats()` and metrics."""
        return self._values.cache

    def get(self, key: Any, default: Any = None, version: Version = None) -> Any:
        made = self._key(key, version)
        frozen = self._values.at_hand(made)
        return thaw(drive(self._values.get(BLOCKING, made)) if frozen is None else frozen, default)

    async def aget(self, key: Any, default: Any = None, version: Version = None) -> Any:
        made = self._key(key, version)
        frozen = self._values.at_hand(made)
        return thaw(await self._values.get(ASYNC, made) if frozen is None else frozen, default)

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        if (value := self.get(key, MISSING, version)) is not MISSING:
            return value
        return drive(self._set_default(BLOCKING, key, default, timeout, version))

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        if (value := await self.aget(key, MISSING, version)) is not MISSING:
            return value
        return await self._set_default(ASYNC, key, default, timeout, version)

    def get_many(self, keys: Iterable[Any], version: Version = None) -> dict[Any, Any]:
        return drive(self._get_many(BLOCKING, keys, version))

    async def aget_many(self, keys: Iterable[Any], version: Version = None) -> dict[Any, Any]:
        return await self._get_many(ASYNC, keys, version)

    def has_key(self, key: Any, version: Version = None) -> bool:
        return drive(self._has_key(BLOCKING, key, version))

    async def ahas_key(self, key: Any, version: Version = None) -> bool:
        return await self._has_key(ASYNC, key, version)

    def set(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        *,
        nx: bool = False,
        xx: bool = False,
    ) -> bool:
        """Returns whether Redis has it. `nx` stores only a new key, `xx` only an existing one."""
        return drive(self._set(BLOCKING, key, value, timeout, version, nx, xx))

    async def aset(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        *,
        nx: bool = False,
        xx: bool = False,
    ) -> bool:
        return await self._set(ASYNC, key, value, timeout, version, nx, xx)

    def set_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> list[Any]:
        """Returns the keys that did not reach Redis."""
        return [] if drive(self._set_many(BLOCKING, data, timeout, version)) else list(data)

    async def aset_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> list[Any]:
        return [] if await self._set_many(ASYNC, data, timeout, version) else list(data)

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> bool:
        return drive(self._add(BLOCKING, key, value, timeout, version))

    async def aadd(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> bool:
        return await self._add(ASYNC, key, value, timeout, version)

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None) -> bool:
        made = self._key(key, version)
        return drive(self._values.touch(BLOCKING, made, self.get_backend_timeout(timeout)))

    async def atouch(
        self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> bool:
        made = self._key(key, version)
        return await self._values.touch(ASYNC, made, self.get_backend_timeout(timeout))

    def incr(
        self, key: Any, delta: Any = 1, version: Version = None, *, ignore_key_check: bool = False
    ) -> Any:
        """With `ignore_key_check` a missing key counts as 0, and gets no timeout."""
        return drive(self._or_none(self._incr(BLOCKING, key, delta, version, ignore_key_check)))

    async def aincr(
        self, key: Any, delta: Any = 1, version: Version = None, *, ignore_key_check: bool = False
    ) -> Any:
        return await self._or_none(self._incr(ASYNC, key, delta, version, ignore_key_check))

    def delete(self, key: Any, version: Version = None, prefix: str | None = None) -> bool:
        if prefix not in (None, self.key_prefix):
            return self._with_prefix(prefix).delete(key, version)
        return drive(self._values.delete(BLOCKING, self._key(key, version)))

    async def adelete(self, key: Any, version: Version = None) -> bool:
        return await self._values.delete(ASYNC, self._key(key, version))

    def delete_many(self, keys: Iterable[Any], version: Version = None) -> int | None:
        """Returns how many had a value, as django-redis does, or None if given no keys."""
        return drive(self._values.count_and_delete(BLOCKING, self._made(keys, version)))

    async def adelete_many(self, keys: Iterable[Any], version: Version = None) -> int | None:
        return await self._values.count_and_delete(ASYNC, self._made(keys, version))

    def clear(self) -> bool:
        """Drops the entries that have this `KEY_PREFIX`, and touches nothing else in Redis."""
        return drive(self._values.clear(BLOCKING))

    async def aclear(self) -> bool:
        return await self._values.clear(ASYNC)

    def get_backend_timeout(self, timeout: Any = DEFAULT_TIMEOUT) -> float | None:
        """The timeout in seconds from now, where Django's own gives a Unix time."""
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return None if timeout is None else float(timeout)

    def validate_key(self, key: str) -> None:
        if len(key) > MEMCACHE_MAX_KEY_LENGTH or " " in key or not key.isprintable():
            super().validate_key(key)  # Only when needed: it is slower than a hit.

    def _made(self, keys: Iterable[Any], version: Version) -> dict[str, Any]:
        return {self._key(key, version): key for key in keys}

    async def _get_many(
        self, runtime: Runtime, keys: Iterable[Any], version: Version
    ) -> dict[Any, Any]:
        made = self._made(keys, version)
        found = await self._values.get_many(runtime, made)
        values = ((key, thaw(found.get(each), MISSING)) for each, key in made.items())
        return {key: value for key, value in values if value is not MISSING}

    async def _has_key(self, runtime: Runtime, key: Any, version: Version) -> bool:
        made = self._key(key, version)
        return thaw(await self._values.get(runtime, made), MISSING) is not MISSING

    async def _set_default(
        self, runtime: Runtime, key: Any, default: Any, timeout: Any, version: Version
    ) -> Any:
        """`get_or_set` after a miss. It replaces an entry that no longer loads."""
        made, values, ttl = self._key(key, version), self._values, self.get_backend_timeout(timeout)
        own: list[Any] = []

        def make() -> Frozen:
            own.append(default() if callable(default) else default)
            return freeze(own[0])

        if callable(default):
            frozen = await values.load(runtime, made, make, ttl)
        else:  # There is nothing to wait for.
            frozen = await values.add_or_get(runtime, made, make(), ttl)
        if (value := thaw(frozen, MISSING)) is MISSING:
            await values.set_many(runtime, {made: freeze(own[0]) if own else make()}, ttl)
            return own[0]
        return value

    def _set(
        self,
        runtime: Runtime,
        key: Any,
        value: Any,
        timeout: Any,
        version: Version,
        nx: bool,
        xx: bool,
    ) -> Coroutine[Any, Any, bool]:
        if nx and xx:
            raise ValueError("nx and xx exclude each other")
        if nx:
            return self._add(runtime, key, value, timeout, version)
        made, ttl = self._key(key, version), self.get_backend_timeout(timeout)
        if xx:
            return self._values.replace(runtime, made, freeze(value), ttl)
        return self._values.set_many(runtime, {made: freeze(value)}, ttl)

    def _set_many(
        self, runtime: Runtime, data: Mapping[Any, Any], timeout: Any, version: Version
    ) -> Coroutine[Any, Any, bool]:
        frozen = {self._key(k, version): freeze(v) for k, v in data.items()}
        return self._values.set_many(runtime, frozen, self.get_backend_timeout(timeout))

    def _add(
        self, runtime: Runtime, key: Any, value: Any, timeout: Any, version: Version
    ) -> Coroutine[Any, Any, bool]:
        made, values = self._key(key, version), self._values
        # In an outage, False would tell Django that the session key is taken, and it would retry.
        raises = is_session(made)
        return values.add(
            runtime, made, freeze(value), self.get_backend_timeout(timeout), raises=raises
        )

    async def _incr(
        self, runtime: Runtime, key: Any, delta: Any, version: Version, creates: bool
    ) -> Any:
        made, values = self._key(key, version), self._values
        if not isinstance(delta, Number):
            raise TypeError(f"incr adds a number, not a {type(delta).__qualname__}")
        while True:
            try:
                if isinstance(delta, int):
                    with suppress(TypeError):  # The value is no int, so Redis cannot add to it.
                        return await values.incr(runtime, made, delta, 0 if creates else None)
                return thaw(await values.update(runtime, made, partial(_plus, delta)), None)
            except KeyError:
                if not creates:
                    raise ValueError(f"Key '{made}' not found.") from None
            if await values.add(runtime, made, freeze(delta), None, raises=True):
                return delta


def _plus(delta: Any, frozen: Frozen) -> Frozen:
    if not isinstance(value := thaw(frozen, None), Number):
        raise TypeError(f"incr needs a number, and the key holds a {type(value).__qualname__}")
    return freeze(value + delta)


def _block_name(location: object, options: object) -> str:
    """Django does not tell a backend its alias."""
    for alias, block in settings.CACHES.items():
        if (block.get("LOCATION", ""), block.get("OPTIONS") or {}) == (location, options):
            return f"CACHES[{alias!r}]"
    return "CACHES"


@lru_cache
def _session_prefixes(engine: str) -> tuple[str, ...]:
    """Django's own, and that of a subclass which has another."""
    prefixes = ["django.contrib.sessions."]
    if engine.startswith(prefixes[0]):
        prefixes.append(engine.replace(".backends", ""))  # For patterns, which need all of it.
    else:
        store = import_module(engine).SessionStore
        if isinstance(prefix := getattr(store, "cache_key_prefix", None), str):
            prefixes.append(prefix)
    return tuple(prefixes)


follow_requests()  # Now, since Django makes a backend in the middle of its first request.
