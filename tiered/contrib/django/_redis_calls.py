"""The calls that django-redis adds to Django's cache, with its signatures and return values."""

import logging
import pickle
import time
from collections.abc import Coroutine, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Self, TypeVar

from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache, get_key_func

from tiered._base.errors import Unreachable
from tiered._base.runtime import BLOCKING, drive
from tiered._config.units import flag
from tiered._integration import KeyValues, session_key
from tiered._keys.patterns import literal
from tiered.contrib.django._redis_client import client_of
from tiered.contrib.django._redis_lock import Lock, RedisUnreachable

T = TypeVar("T")
Version = int | None

_ON_THE_CONNECTION = """
    sadd scard sdiff sdiffstore sinter sinterstore sismember smembers smismember smove spop
    srandmember srem sscan sscan_iter sunion sunionstore hset hdel hlen hkeys hexists zadd zcard
    zcount zincrby zpopmax zpopmin zrange zrangebyscore zrank zrem zremrangebyscore zrevrange
    zrevrangebyscore zscore
""".split()  # noqa: SIM905


class ListedKey(str):
    """A shortened key from `keys`. `made` names its entry, so that other calls find it."""

    made: str


class RedisCalls(BaseCache):  # type: ignore[misc]
    """A base of `CacheBackend`, which supplies the attributes."""

    _values: KeyValues
    _location: str | list[str]
    _params: Mapping[str, Any]
    _sessions: tuple[str, ...]
    # Tests that were written for django-redis look at this to learn which values it can hold.
    _serializer = pickle

    def _key(self, key: Any, version: Version) -> str:
        if type(key) is ListedKey:
            return key.made
        made: str = self.make_and_validate_key(key, version)
        secret = isinstance(key, str) and key.startswith(self._sessions)
        return session_key(made) if secret else made

    @property
    def client(self) -> Self:
        """The backend itself, for code that calls django-redis's `cache.client`."""
        return self

    def get_client(self, write: bool = True) -> Any:
        """A redis-py client for the same server. It knows nothing of the backend's entries."""
        return client_of(self._values.cache)

    get_master_client = get_client  # What django-rq asks for if django-redis is not installed.

    def lock(
        self,
        key: Any,
        version: Version = None,
        timeout: float | None = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: float | None = None,
        *,
        thread_local: bool = True,
    ) -> Lock:
        """A lock for the whole fleet, with the calls of redis-py's `Lock`."""
        waiting = {"sleep": sleep, "blocking": blocking, "blocking_timeout": blocking_timeout}
        name = self._key(key, version)
        return Lock(self._values, name, timeout=timeout, thread_local=thread_local, **waiting)

    def ttl(self, key: Any, version: Version = None) -> int | None:
        """The seconds until the value expires: None if never, and 0 if there is no value."""
        left = drive(self._or_none(self._values.ttl(BLOCKING, self._key(key, version))))
        return None if left is None else round(left)

    def pttl(self, key: Any, version: Version = None) -> int | None:
        """As `ttl`, in milliseconds."""
        left = drive(self._or_none(self._values.ttl(BLOCKING, self._key(key, version))))
        return None if left is None else round(left * 1000)

    def expire(self, key: Any, timeout: Any, version: Version = None) -> bool:
        """Give the value a new timeout, in seconds. Returns False if there is no value."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        return bool(self.touch(key, seconds, version))

    def pexpire(self, key: Any, timeout: Any, version: Version = None) -> bool:
        """As `expire`, in milliseconds."""
        is_number = isinstance(timeout, int | float)
        return self.expire(key, timeout / 1000 if is_number else timeout, version)

    def expire_at(self, key: Any, when: float | datetime, version: Version = None) -> bool:
        """As `expire`, at a `datetime` or a Unix time."""
        moment = when.timestamp() if isinstance(when, datetime) else when
        return self.expire(key, moment - time.time(), version)

    def pexpire_at(self, key: Any, when: float | datetime, version: Version = None) -> bool:
        """As `expire_at`, with a Unix time in milliseconds."""
        return self.expire_at(key, when if isinstance(when, datetime) else when / 1000, version)

    def persist(self, key: Any, version: Version = None) -> bool:
        """Remove the value's timeout. Returns False if there is no value, or it had none."""
        return bool(self.pttl(key, version)) and self.expire(key, None, version)

    def keys(self, search: str, version: Version = None) -> list[str] | None:
        """The keys that match Redis's glob pattern. Sessions are not listed."""
        made = drive(self._or_none(self._values.keys(BLOCKING, self._pattern(search, version))))
        return None if made is None else list(self._given_keys(iter(made), version))

    def iter_keys(
        self, search: str, itersize: int | None = None, *, version: Version = None
    ) -> Iterator[str]:
        """As `keys`, but it scans only as far as it is consumed. `itersize` has no effect."""
        try:
            yield from self._given_keys(
                self._values.each_key(self._pattern(search, version)), version
            )
        except Unreachable as error:
            self._raise_unless_ignored(error)

    def delete_pattern(
        self,
        pattern: str,
        version: Version = None,
        prefix: str | None = None,
        *,
        itersize: int | None = None,
    ) -> int | None:
        """Delete the keys that match Redis's glob pattern, and return how many had a value."""
        if prefix not in (None, self.key_prefix):
            return self._with_prefix(prefix).delete_pattern(pattern, version)
        sessions = map(self.make_key, self._sessions)  # Sessions have the default version.
        flow = self._values.delete_pattern(BLOCKING, self._pattern(pattern, version), sessions)
        return drive(self._or_none(flow))

    def incr_version(self, key: Any, delta: int = 1, version: Version = None) -> int:
        """Unlike Django's own, it keeps the timeout."""
        old: int = self.version if version is None else version
        if (value := self.get(key, self._missing_key, old)) is self._missing_key:
            raise ValueError(f"Key '{key}' not found")
        try:
            timeout = drive(self._values.ttl(BLOCKING, self._key(key, old)))
        except Unreachable:
            timeout = DEFAULT_TIMEOUT
        self.set(key, value, timeout, old + delta)
        self.delete(key, old)
        return old + delta

    def _with_prefix(self, prefix: str | None) -> Self:
        """Each `KEY_PREFIX` has a namespace of its own."""
        return type(self)(self._location, {**self._params, "KEY_PREFIX": prefix})

    def _pattern(self, pattern: str, version: Version) -> str:
        version = self.version if version is None else version
        return str(self.key_func(pattern, literal(self.key_prefix), literal(str(version))))

    def _given_keys(self, made_keys: Iterator[str], version: Version) -> Iterator[str]:
        reverse, start = self._params.get("REVERSE_KEY_FUNCTION"), self.make_key("", version)
        reverse = reverse and get_key_func(reverse)
        for made in made_keys:
            key = reverse(made) if reverse else made.removeprefix(start)
            if type(made) is not str:
                key = ListedKey(key)
                key.made = made
            yield key

    async def _or_none(self, flow: Coroutine[Any, Any, T]) -> T | None:
        try:
            return await flow
        except Unreachable as error:
            self._raise_unless_ignored(error)
            return None

    def _raise_unless_ignored(self, error: Unreachable) -> None:
        options = {k.upper(): v for k, v in (self._params.get("OPTIONS") or {}).items()}
        default = getattr(settings, "DJANGO_REDIS_IGNORE_EXCEPTIONS", False)
        if not flag(options.get("IGNORE_EXCEPTIONS", default) or False, "IGNORE_EXCEPTIONS"):
            raise RedisUnreachable(str(error)) from None
        if getattr(settings, "DJANGO_REDIS_LOG_IGNORED_EXCEPTIONS", False):
            logger = getattr(settings, "DJANGO_REDIS_LOGGER", "django_redis.cache")
            logging.getLogger(logger).error("Exception ignored", exc_info=error)


def _elsewhere(name: str) -> property:
    def refuse(self: object) -> None:
        raise AttributeError(
            f"tiered's backend has no sets or hashes: use get_redis_connection().{name}(...), "
            "from tiered.contrib.django"
        )

    return property(refuse)


for _name in _ON_THE_CONNECTION:
    setattr(RedisCalls, _name, _elsewhere(_name))


def get_redis_connection(alias: str = "default", write: bool = True) -> Any:
    """A redis-py client for the server of that cache, as django-redis's function gives."""
    if not hasattr(caches[alias], "client"):
        raise NotImplementedError(f"the cache {alias!r} has no Redis connection")
    return caches[alias].client.get_client(write)
