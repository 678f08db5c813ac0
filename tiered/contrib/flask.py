"""The backend for Flask-Caching's `CACHE_TYPE`."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Self

if not find_spec("flask_caching"):
    raise ImportError("tiered.contrib.flask needs an extra: pip install 'tiered[flask]'")

from flask import Flask, Response
from flask_caching import CachedResponse
from flask_caching.backends.base import BaseCache
from markupsafe import Markup
from werkzeug import Response as BaseResponse
from werkzeug.datastructures import Headers
from werkzeug.exceptions import HTTPException, default_exceptions

from tiered._api.cache import Cache
from tiered._base.errors import ConfigError
from tiered._base.runtime import BLOCKING, drive
from tiered._integration import Frozen, KeyValues, follow_requests, session_key
from tiered.contrib._backends.nodes import check, open_values
from tiered.contrib._backends.options import BackendOptions
from tiered.contrib._backends.sealing import MISSING, freeze, thaw
from tiered.contrib._backends.unsigned import UnsignedPickles

__all__ = ["CacheBackend"]

_SETTINGS = {
    "CACHE_REDIS_URL": "url",
    "CACHE_REDIS_HOST": "host",
    "CACHE_REDIS_PORT": "port",
    "CACHE_REDIS_DB": "db",
    "CACHE_REDIS_PASSWORD": "password",
    "CACHE_REDIS_SENTINELS": "sentinels",
    "CACHE_REDIS_SENTINEL_MASTER": "service_name",
    "CACHE_REDIS_SENTINEL_PASSWORD": "sentinel_password",
    "CACHE_REDIS_CLUSTER": "cluster",
}
# What views return or raise.
_PAGES = (Response, BaseResponse, CachedResponse, Headers, Markup, HTTPException)
_UNSIGNED = UnsignedPickles("set the app's SECRET_KEY", [*_PAGES, *default_exceptions.values()])


class CacheBackend(BaseCache):
    """A backend for Flask-Caching's `CACHE_TYPE`. tiered's settings go in `CACHE_OPTIONS`."""

    def __init__(
        self,
        app: Flask,
        options: BackendOptions,
        key_prefix: str | Callable[[], str],
        default_timeout: int,
    ) -> None:
        super().__init__(default_timeout)
        check(options)
        self._config, self._options = app.config, options
        self.key_prefix = key_prefix

    @classmethod
    def factory(
        cls, app: Flask, config: dict[str, Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Self:
        if args:
            raise ConfigError("tiered's backend takes no CACHE_ARGS: use CACHE_OPTIONS")
        given, options = dict(kwargs), BackendOptions("CACHE_REDIS_URL")
        key_prefix = given.pop("key_prefix", config.get("CACHE_KEY_PREFIX") or "")
        timeout = given.pop("default_timeout", 300)
        given.pop("ignore_delete_many_errors", None)  # A failed delete is queued, so none is lost.
        for setting, name in _SETTINGS.items():
            if config.get(setting):
                options.add(setting, name, config[setting])
        if config.get("CACHE_REDIS_SENTINELS"):
            options.add_default("CACHE_REDIS_SENTINEL_MASTER", "service_name", "mymaster")
        options.add_all("CACHE_OPTIONS", given)
        return cls(app, options, key_prefix, timeout)

    @cached_property
    def _secrets(self) -> list[str | bytes]:
        """At the first use, since an application may get its secret after its extensions."""
        secret, older = self._config.get("SECRET_KEY"), self._config.get("SECRET_KEY_FALLBACKS")
        return [secret, *(older or ())] if secret else []

    @cached_property
    def _values(self) -> KeyValues:
        prefix = self.key_prefix
        name = f"flask.{prefix}" if prefix and isinstance(prefix, str) else "flask"
        return open_values(self._options, name, self._secrets)

    @property
    def tiered(self) -> Cache:
        """The node, for `consistent()`, `health()`, `stats()` and metrics."""
        return self._values.cache

    def get(self, key: str) -> Any:
        values, made = self._values, self._key(key)
        if (frozen := values.at_hand(made)) is None:
            frozen = drive(values.get(BLOCKING, made))
        return self._thaw(frozen)

    def get_many(self, *keys: str) -> list[Any]:
        made = list(map(self._key, keys))
        found = drive(self._values.get_many(BLOCKING, made))
        return [self._thaw(found.get(each)) for each in made]

    def has(self, key: str) -> bool:
        return self._thaw(drive(self._values.get(BLOCKING, self._key(key))), MISSING) is not MISSING

    def set(self, key: str, value: Any, timeout: Any = None) -> bool:
        return bool(self.set_many({key: value}, timeout))

    def set_many(self, mapping: Mapping[str, Any], timeout: Any = None) -> list[Any]:
        """Returns the keys that reached Redis."""
        frozen = {self._key(key): self._freeze(value) for key, value in mapping.items()}
        stored = drive(self._values.set_many(BLOCKING, frozen, self._ttl(timeout)))
        return list(mapping) if stored else []

    def add(self, key: str, value: Any, timeout: Any = None) -> bool:
        made, frozen = self._key(key), self._freeze(value)
        return drive(self._values.add(BLOCKING, made, frozen, self._ttl(timeout)))

    def inc(self, key: str, delta: int = 1) -> int:
        return drive(self._values.incr(BLOCKING, self._key(key), delta, 0))

    def dec(self, key: str, delta: int = 1) -> int:
        return self.inc(key, -delta)

    def delete(self, key: str) -> bool:
        return drive(self._values.delete(BLOCKING, self._key(key)))

    def delete_many(self, *keys: str) -> list[Any]:
        """Returns the keys that are gone from Redis. The others go when it is back."""
        made: Iterable[str] = map(self._key, keys)
        return list(keys) if drive(self._values.delete_many(BLOCKING, made)) else []

    unlink = delete_many

    def clear(self) -> bool:
        return drive(self._values.clear(BLOCKING))

    def _key(self, key: str) -> str:
        text = f"{key}"
        made = self.key_prefix() + text if callable(self.key_prefix) else text
        sessions = self._config.get("SESSION_KEY_PREFIX") or "session:"  # Flask-Session's.
        return session_key(made) if text.startswith(sessions) else made

    def _freeze(self, value: Any) -> Frozen:
        return freeze(value) if self._secrets else freeze(value, _UNSIGNED.dumps)

    def _thaw(self, frozen: Frozen | None, default: Any = None) -> Any:
        return thaw(frozen, default, pickle.loads if self._secrets else _UNSIGNED.loads)

    def _ttl(self, timeout: Any) -> float | None:
        seconds = self._normalize_timeout(timeout)
        return None if seconds in (0, -1) else seconds  # Its Redis backend takes both for "never".


follow_requests()  # Now, since the node starts in the middle of the first request.
