"""From a framework's settings to a node. All backends of a process with equal ones share it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tiered._api.cache import Cache
from tiered._base.errors import ConfigError
from tiered._config.settings import CacheSettings, settings_of
from tiered._config.spelling import nearest
from tiered._store.link.target import KNOWN as REDIS_OPTIONS
from tiered.contrib._backends.sealing import Sealed
from tiered.contrib._backends.values import KeyValues

_CACHE = settings_of(CacheSettings).keys() - {"url", "secret"}
# The other namespace settings are about loaders, types and ttls, which the framework sees to.
_NAMESPACE = {"local_size", "local_bytes", "local_ttl", "stale_ttl", "compress"}
OPTIONS = _CACHE | _NAMESPACE | REDIS_OPTIONS
# django-redis's, whose nearest spelling would mislead: `socket_timeout`, for one, has no effect.
_ADVICE = {
    "SOCKET_TIMEOUT": "Use 'redis_timeout'.",
    "SOCKET_CONNECT_TIMEOUT": "Use 'redis_timeout'.",
    "CONNECTION_POOL_KWARGS": "Give its entries directly as options.",
    "REDIS_CLIENT_KWARGS": "Give its entries directly as options.",
    "SENTINELS": "Name them in a redis+sentinel:// URL.",
    "IGNORE_EXCEPTIONS": "Remove it: tiered rides out an outage.",
    "SERIALIZER": "Remove it: values are pickled.",
    "COMPRESSOR": "Use 'compress': True.",
    "secret": "Remove it: the backend signs with SECRET_KEY.",
}

_OPEN: list[tuple[object, Cache, Sealed]] = []


def open_values(
    url: str,
    options: Mapping[str, Any],
    name: str,
    secrets: Sequence[str | bytes],
) -> KeyValues:
    """`options` are tiered's settings and redis-py's.

    With no `secrets` anyone can sign, so the caller must keep to `UnsignedPickles`.
    """
    identity = (url, dict(options), list(secrets))
    while not (found := _find(identity)):
        # Threads that come at once may each add one. All use the first, and the rest never start.
        _OPEN.append((identity, _cache(url, options, secrets), Sealed(secrets or [b""])))
    _, cache, codec = found
    settings: Any = {"stale_ttl": None, **{at: options[at] for at in _NAMESPACE & options.keys()}}
    namespace = cache._namespaces.get(name) or cache.namespace(name, codec=codec, **settings)
    return KeyValues(cache, namespace)


def _find(identity: object) -> tuple[object, Cache, Sealed] | None:
    return next((e for e in _OPEN if e[0] == identity and not e[1]._node.health.closed), None)


def _cache(url: str, options: Mapping[str, Any], secrets: Sequence[str | bytes]) -> Cache:
    for unknown in sorted(options.keys() - OPTIONS):
        hint = f"Did you mean {match!r}? " if (match := nearest(unknown, OPTIONS)) else ""
        if unknown in _ADVICE:
            hint = f"{_ADVICE[unknown]} "
        raise ConfigError(
            f"a tiered backend has no option {unknown!r}. {hint}It takes the settings of a Cache, "
            f"redis-py's options and {', '.join(sorted(_NAMESPACE))}"
        )
    settings = {at: options[at] for at in _CACHE & options.keys()}
    if given := {at: options[at] for at in REDIS_OPTIONS & options.keys()}:
        settings["redis"] = {**given, **settings.get("redis", {})}
    # For the namespaces that a program opens on the backend's node. Django's may be lazy text.
    texts = [each if isinstance(each, bytes) else str(each) for each in secrets]
    return Cache(url, secret=[each for each in texts if each.strip()], **settings)
