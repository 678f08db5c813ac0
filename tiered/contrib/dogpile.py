"""The dogpile.cache backend named "tiered"."""

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

if not find_spec("dogpile"):
    raise ImportError("tiered.contrib.dogpile needs an extra: pip install 'tiered[dogpile]'")

from dogpile.cache.api import NO_VALUE, BytesBackend, CacheMutex, CantDeserializeException

from tiered._base.errors import ConfigError, Unreachable
from tiered._base.runtime import BLOCKING, drive
from tiered._config.units import flag, seconds
from tiered._integration import KeyValues
from tiered.contrib._backends.nodes import open_values
from tiered.contrib._backends.options import NAMES, BackendOptions
from tiered.contrib._backends.sealing import MISSING, thaw
from tiered.contrib._backends.unsigned import UnsignedPickles

__all__ = ["CacheBackend"]

_UNSIGNED = UnsignedPickles("give the backend the argument `secret`, the same on every node")


class CacheBackend(BytesBackend):
    """A dogpile backend. It takes the Redis backends' arguments, `secret` and tiered's settings."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        given = dict(arguments)
        secret = given.pop("secret", None) or []

        def duration(name: str, default: float) -> float:
            return seconds(given.pop(name, None) or default, name)

        self._ttl = duration("redis_expiration_time", 0) or None
        self._lock_times = duration("lock_timeout", 60), duration("lock_sleep", 0.1)
        self._distributed = flag(given.pop("distributed_lock", False), "distributed_lock")
        self._lock_prefix = given.pop("lock_prefix", None) or "_lock"
        given.pop("thread_local_lock", None)  # Any thread may release these.
        for name in "connection_pool", "startup_nodes":
            if given.pop(name, None):
                raise ConfigError(f"tiered's backend cannot use {name}: give a url in its place")
        # dogpile wants its backends to pass over the arguments of others.
        if unknown := [name for name in given if name.lower() not in NAMES]:
            logging.getLogger("tiered").warning("the dogpile backend ignores %s", unknown)
        options = BackendOptions("arguments['url']")
        options.add_all("arguments", {name: given[name] for name in given if name not in unknown})
        secrets = list(filter(None, secret if isinstance(secret, list | tuple) else [secret]))
        self._values = open_values(options, "dogpile", secrets)
        self.deserializer = partial(_load, pickle.loads if secrets else _UNSIGNED.loads)
        if not secrets:
            self.serializer = _UNSIGNED.dumps
        # The node, for `consistent()`, `health()`, `stats()` and metrics.
        self.tiered = self._values.cache

    def get_serialized(self, key: str) -> Any:
        if (frozen := self._values.at_hand(key)) is None:
            frozen = drive(self._values.get(BLOCKING, key))
        return NO_VALUE if frozen is None else frozen

    def get_serialized_multi(self, keys: Iterable[str]) -> Sequence[Any]:
        keys = list(keys)
        found = drive(self._values.get_many(BLOCKING, keys))
        return [found.get(key, NO_VALUE) for key in keys]

    def set_serialized(self, key: str, value: bytes) -> None:
        self.set_serialized_multi({key: value})

    def set_serialized_multi(self, mapping: Mapping[str, bytes]) -> None:
        drive(self._values.set_many(BLOCKING, mapping, self._ttl))

    def delete(self, key: str) -> None:
        self.delete_multi([key])

    def delete_multi(self, keys: Iterable[str]) -> None:
        drive(self._values.delete_many(BLOCKING, keys))

    def get_mutex(self, key: str) -> CacheMutex | None:
        if not self._distributed:
            return None
        return _Mutex(self._values, self._lock_prefix + key, *self._lock_times)

    def has_lock_timeout(self) -> bool:
        return self._distributed


def _load(loads: Callable[[bytes], Any], data: bytes) -> Any:
    if (value := thaw(data, MISSING, loads)) is MISSING:
        raise CantDeserializeException  # A miss.
    return value


class _Mutex(CacheMutex):
    """A lock for the whole fleet. In an outage it only excludes this process's threads."""

    def __init__(self, values: KeyValues, key: str, timeout: float, pause: float) -> None:
        self._values, self._key, self._timeout, self._pause = values, key, timeout, pause
        self._here = threading.Lock()
        self._token = b""

    def acquire(self, wait: bool = True) -> bool:
        if not self._here.acquire(wait):
            return False
        held, self._token = False, os.urandom(16)
        try:
            while not (held := self._try()) and wait:
                time.sleep(self._pause)
        finally:
            if not held:
                self._here.release()
        return held

    def release(self) -> None:
        try:  # After its timeout, the lock may be another's.
            drive(self._values.delete(BLOCKING, self._key, only=self._token))
        finally:
            self._here.release()

    def locked(self) -> bool:
        return self._here.locked() or drive(self._values.get(BLOCKING, self._key)) is not None

    def _try(self) -> bool:
        try:
            return drive(
                self._values.add(BLOCKING, self._key, self._token, self._timeout, raises=True)
            )
        except Unreachable:
            return True
