"""Reads a block of `CACHES`, as written for django-redis, for Django's RedisCache or for tiered."""

import re
from collections.abc import Mapping
from typing import Any

from tiered._base.errors import ConfigError
from tiered._config.units import flag
from tiered.contrib._backends.options import BackendOptions

# Django's own, and those that only tune another backend's parts.
_NOT_FOR_THE_NODE = {
    *("max_entries", "cull_frequency", "client_class", "parser_class"),
    *("pool_class", "pickle_version", "close_connection", "replica_read_only"),
}
# tiered has its own of these. A user's class could encrypt or log in, so it is not passed over.
_PARTS = {
    *("serializer", "compressor", "connection_factory", "connection_pool_class"),
    "redis_client_class",
}
_STOCK_PARTS = ("django_redis.", "django_valkey.", "django.core.", "redis.", "valkey.")
# Before each replica's URL. Those are not needed: hits are local.
_NEXT_SERVER = re.compile(r"[;,]\s*(?=[\w+]+://)")


def options_of(location: str | list[str], given: Mapping[str, Any]) -> BackendOptions:
    options = BackendOptions("LOCATION")
    first = location if isinstance(location, str) else next(iter(location or ()), "")
    options.add("LOCATION", "url", _NEXT_SERVER.split(first)[0])
    implied = []
    for key, value in given.items():
        written, name = f"OPTIONS[{key!r}]", key.lower()
        if name in _PARTS:
            if not str(value).startswith(_STOCK_PARTS):
                raise ConfigError(f"{written} names a class that tiered cannot use: remove it")
            if name == "compressor" and "Identity" not in value:
                implied.append((written, "compress", True))
        elif name == "ignore_exceptions":  # The backend reads it in an outage.
            flag(value or False, written)
        elif name not in _NOT_FOR_THE_NODE:
            options.add(written, name, value)
            if key == "SOCKET_TIMEOUT" and value:
                implied.append((written, "redis_timeout", value))
    for each in implied:
        options.add_default(*each)
    return options
