"""A framework's cache settings, as people write them, turned into tiered's.

An option that selects data or credentials is used or refused, and never dropped.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tiered._base.errors import ConfigError
from tiered._config import urls
from tiered._config.settings import CacheSettings, settings_of
from tiered._config.spelling import nearest
from tiered._integration import deployment

_CACHE = settings_of(CacheSettings).keys() - {"url", "secret", "redis"}
# The other namespace settings are about loaders, types and ttls, which the framework sees to.
_NAMESPACE = {"local_size", "local_bytes", "local_ttl", "stale_ttl", "compress"}
_ADDRESS = {"url", "host", "port", "sentinels", "service_name", "cluster"}
# Each holds more of redis-py's options.
_TABLES = {"redis", "connection_kwargs", "connection_pool_kwargs", "redis_client_kwargs"}
NAMES = _CACHE | _NAMESPACE | _ADDRESS | _TABLES | deployment.KNOWN | {"connection_class"}
# Settings files often leave these defaults beside a URL, so the URL overrides them.
_DEFAULTS = {
    "host": ("localhost", "127.0.0.1"),
    "port": ("6379",),
    "db": ("0",),
    "service_name": ("mymaster",),
}


class BackendOptions:
    """Collects options, and remembers how the user wrote each, for error messages."""

    def __init__(self, url_setting: str) -> None:
        self._values: dict[str, Any] = {}
        self._written = {"url": url_setting}

    def add(self, written: str, name: str, value: object) -> None:
        """`name` may be in any letter case."""
        name = name.lower()
        if name not in NAMES:
            match = nearest(name, NAMES)
            raise ConfigError(
                f"{written} is not an option of tiered's backend. "
                + (f"Did you mean {match!r}? " if match else "")
                + "It takes the settings of a Cache but `secret`, redis-py's options, and "
                + ", ".join(sorted(_NAMESPACE))
            )
        if value in (None, "") and name in _ADDRESS | _TABLES | deployment.LOGIN | {"db"}:
            return
        if name in _TABLES:
            self.add_all(written, value)
        elif name == "connection_class":
            self._add_connection_class(written, value)
        elif name in self._values and str(self._values[name]) != str(value):
            raise ConfigError(f"{self._written[name]} and {written} differ: remove one")
        else:
            self._values[name], self._written[name] = value, written

    def add_all(self, written: str, table: object) -> None:
        if not isinstance(table, Mapping):
            raise ConfigError(f"{written} must be a dict of options")
        for name, value in table.items():
            self.add(f"{written}[{name!r}]", str(name), value)

    def add_default(self, written: str, name: str, value: object) -> None:
        if name not in self._values:
            self.add(written, name, value)

    def _add_connection_class(self, written: str, kind: object) -> None:
        if not getattr(kind, "__module__", "").startswith(("redis.", "valkey.")):
            raise ConfigError(f"{written} must be one of redis-py's own: tiered makes connections")
        if "SSL" in getattr(kind, "__name__", ""):
            self.add(written, "ssl", True)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Prefixes a `ConfigError` with the setting's name as the user wrote it."""
        try:
            yield
        except ConfigError as error:
            subject = re.match(r"(?:namespace '.*?': )?(?:redis[:.] ?)?(\w*)", str(error))
            name = subject[1] if subject else "url"
            names = [name] if name in self._values.keys() - _ADDRESS else self._address_names()
            written = " and ".join(self._written[each] for each in names)
            raise ConfigError(f"{written}: {error}") from None

    def _address_names(self) -> list[str]:
        return [name for name in self._values if name in _ADDRESS] or ["url"]

    def split(self) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """The URL, the settings of the `Cache`, and those of its namespace."""
        values = dict(self._values)
        url = _url_of(values)
        cache = {name: value for name, value in values.items() if name in _CACHE}
        cache["redis"] = {name: value for name, value in values.items() if name in deployment.KNOWN}
        return url, cache, {name: value for name, value in values.items() if name in _NAMESPACE}


def _url_of(values: dict[str, Any]) -> str:
    """One URL from all the options that name a server. Removes `_DEFAULTS` from `values`."""
    # Kubernetes sets REDIS_PORT to "tcp://10.0.0.7:6379" for a service named redis.
    if found := re.fullmatch(r"tcp://\[?(.+?)\]?:(\d+)", str(values.get("port")).strip()):
        values["port"] = found[2]
        if not values.keys() & {"url", "sentinels", "cluster"}:
            values.setdefault("host", found[1])
    if "cluster" in values:
        if values.keys() & {"url", "sentinels"}:
            raise ConfigError("they name different servers: remove one")
        url = f"redis+cluster://{values['cluster']}"
    elif "sentinels" in values:
        url = _sentinel_url(values)
    elif "url" not in values and "host" in values:
        url = f"redis://{_address(values['host'], values.get('port', 6379))}"
    else:
        url = urls.url(values.get("url"), "url")
    for name, defaults in _DEFAULTS.items():
        if str(values.get(name)).strip() in defaults:
            del values[name]
    if values.keys() & {"host", "port", "service_name"} and not url.startswith("memory://"):
        server = deployment.parse(url, {})
        used = (*server.addresses[0], server.service)
        for name, part in zip(("host", "port", "service_name"), map(str, used), strict=True):
            if str(values.get(name, part)).strip().strip("[]").lower() != part.lower():
                raise ConfigError("they name different servers: remove one")
    return url


def _sentinel_url(values: dict[str, Any]) -> str:
    """django-redis names the service as the host of a URL, and the others by an option."""
    try:
        hosts = ",".join(_address(host, port) for host, port in values["sentinels"])
    except (TypeError, ValueError):
        raise ConfigError("the Sentinels must be a list of (host, port) pairs") from None
    if "url" not in values:
        return f"redis+sentinel://{hosts}/{values.get('service_name', 'mymaster')}"
    if "service_name" in values:
        raise ConfigError("give the Sentinels and their service, or a URL, not both")
    form = r"(rediss?)://(.*@)?([^/?:]+)(?::\d+)?([^?]*)(.*)"
    if not (found := re.fullmatch(form, urls.url(values["url"], "url"))):
        raise ConfigError("beside a list of Sentinels, the URL is redis://SERVICE/DB")
    scheme, login, service, path, query = found.groups("")
    query = re.sub(r"\bis_master=\w*&?", "", query)
    return f"{scheme}+sentinel://{login}{hosts}/{service.lower()}{path}{query}"


def _address(host: object, port: object) -> str:
    name = str(host).strip()
    if not isinstance(host, str) or "/" in name or "@" in name:
        raise ConfigError("a host is a name or an address, and not a URL or a client")
    return f"[{name.strip('[]')}]:{port}" if ":" in name else f"{name}:{port}"
