"""Reads a block of `CACHES`, as written for django-redis, for Django's RedisCache or for tiered."""

import re
from collections.abc import Mapping
from typing import Any

from tiered._base.errors import ConfigError
from tiered._config.units import flag
from tiered.contrib._backends.options import BackendOptions

# Options of Django's base class, and those that only tune another backend.
_WITHOUT_EFFECT = {
    *("max_entries", "cull_frequency", "parser_class"),
    *("pickle_version", "close_connection", "replica_read_only"),
}
# tiered replaces these parts. A class of the user's own may encrypt, log in or choose a tenant's
# keys, so it is refused rather than ignored.
_PARTS = {
    *("serializer", "compressor", "connection_factory", "connection_pool_class"),
    *("pool_class", "client_class", "redis_client_class"),
}
_STOCK_PARTS = ("django_redis.", "django_valkey.", "django.core.", "redis.", "valkey.")
# Separates the primary's URL from those of its replicas, which tiered does not use.
_NEXT_SERVER = re.compile(r"[;,]\s*(?=[\w+]+://)")


def options_of(location: str | list[str], given: Mapping[str, Any]) -> BackendOptions:
    options = BackendOptions("LOCATION")
    first = location if isinstance(location, str) else next(iter(location or ()), "")
    options.add("LOCATION", "url", _NEXT_SERVER.split(first)[0])
    implied = []
    for key, value in given.items():
        written, name = f"OPTIONS[{key!r}]", key.lower()
        if name in _PARTS:
            refuse_own_part(written, value)
            if name == "compressor" and value and "Identity" not in str(value):
                implied.append((written, "compress", True))
        elif name == "ignore_exceptions":  # The backend reads it in an outage.
            flag(value or False, written)
        elif name not in _WITHOUT_EFFECT:
            options.add(written, name, value)
            if key == "SOCKET_TIMEOUT" and value:
                implied.append((written, "redis_timeout", value))
    for each in implied:
        options.add_default(*each)
    return options


def refuse_own_part(written: str, part: object) -> None:
    """`part` is a class, or the dotted path of one."""
    if part and not f"{getattr(part, '__module__', part)}.".startswith(_STOCK_PARTS):
        raise ConfigError(f"{written} names a class that tiered cannot use: remove it")
