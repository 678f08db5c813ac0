"""Where Redis is and how to log in, from a URL and the `redis` setting.

No error here repeats a value, which may be a password.
"""

import inspect
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.connection import SSLConnection, parse_url, to_bool

from tiered._base.errors import ConfigError
from tiered._config import urls
from tiered._config.spelling import nearest

# A host and port, or a unix socket's path and 0.
Address = tuple[str, int]

URL = re.compile(r"([^:/]*)://([^/?#]*)([^?#]*)\??([^#]*)(#.*)?", re.DOTALL)
TLS = {name for name in inspect.signature(SSLConnection).parameters if name.startswith("ssl_")}
SOCKET = {"socket_keepalive", "socket_keepalive_options", "socket_type"}
LOGIN = {"username", "password", "credential_provider"}
SENTINEL = {"sentinel_username", "sentinel_password", "sentinel_kwargs", "force_master_ip"}
GENERAL = {"ssl", "db", "protocol", "client_name", "max_connections", "address_remap"}
# Common in settings that other clients share. tiered has its own deadline, retries, encoding and
# map of the slots.
OVERRULED = {
    *("decode_responses", "encoding", "encoding_errors", "legacy_responses", "socket_read_size"),
    *("retry", "retry_on_error", "retry_on_timeout", "health_check_interval", "timeout"),
    *("socket_timeout", "socket_connect_timeout", "maint_notifications_config"),
    *("lib_name", "lib_version", "driver_info"),
    *("cluster_error_retry_attempts", "reinitialize_steps", "require_full_coverage"),
    "dynamic_startup_nodes",
}
KNOWN = TLS | SOCKET | LOGIN | SENTINEL | GENERAL | OVERRULED
ESCAPE = "write / ? # and @ in a user name or password as %2F %3F %23 and %40"


@dataclass(frozen=True)
class Deployment:
    kind: str
    addresses: list[Address]
    service: str
    options: dict[str, Any] = field(repr=False)

    def remap(self, host: str, port: int) -> Address:
        """Where to reach a server that a Sentinel or a Cluster announces."""
        remap: Callable[[Address], Address] | None = self.options.get("address_remap")
        host = self.options.get("force_master_ip") or host
        if remap:
            host, port = remap((host, port))
        return host, int(port)

    def for_sentinels(self) -> "Deployment":
        """Sentinels share the servers' TLS settings, but have their own credentials."""
        options = {k: v for k, v in self.options.items() if k not in LOGIN | SENTINEL}
        for name in ("username", "password"):
            if value := self.options.get(f"sentinel_{name}"):
                options[name] = value
        given = self.options.get("sentinel_kwargs", {})
        if not isinstance(given, Mapping):
            raise ConfigError("redis: sentinel_kwargs must be a mapping")
        own: dict[str, Any] = {}
        merge(own, given)
        if not own.get("ssl", True):
            options = {k: v for k, v in options.items() if k not in TLS}
        return Deployment(
            "sentinels", self.addresses, self.service, checked(options | {**own, "db": 0})
        )


def parse(url: str, options: Mapping[str, Any]) -> Deployment:
    parts = URL.fullmatch(urls.url(url, "url"))
    if not parts or parts[1] == "memory":
        raise ConfigError("url: memory:// names no server")
    scheme, authority, path, query, fragment = parts.groups()
    kind = "unix" if scheme == "unix" else scheme.partition("+")[2] or "single"
    login, _, hosts = authority.rpartition("@")
    if fragment or ("@" in path and (hosts or kind != "unix")):
        raise ConfigError(f"url: has a stray # or @; {ESCAPE}")

    found = from_query(query)
    user, _, password = login.partition(":")
    merge(found, {"username": unquote(user) or None, "password": unquote(password) or None})
    if scheme.startswith("rediss"):
        merge(found, {"ssl": True})

    service = ""
    if kind == "unix":
        if hosts or not path:
            raise ConfigError("url: a unix socket is written unix:///path/to/redis.sock")
        addresses = [(unquote(path), 0)]
    else:
        port = 26379 if kind == "sentinel" else 6379
        # A stray comma must not add localhost, which may belong to another Cluster.
        named = [host for host in hosts.split(",") if host.strip()] or [""]
        addresses = list(dict.fromkeys(address(host, port) for host in named))
        path = path.strip("/")
        if kind == "sentinel":
            service, _, path = path.partition("/")
            if not service:
                raise ConfigError("url: name the service, as in redis+sentinel://h1,h2/service/0")
        if path:
            merge(found, {"db": number("the database in the URL", path, 0)})

    merge(found, options)
    deployment = Deployment(kind, addresses, unquote(service), checked(found))
    check_kind(deployment)
    return deployment


def from_query(query: str) -> dict[str, Any]:
    try:
        found: dict[str, Any] = parse_url(f"redis://?{query}")  # type: ignore[no-untyped-call]
    except ValueError:
        raise ConfigError("url: a parameter after the ? has a value of the wrong kind") from None
    names = {pair.partition("=")[0] for pair in query.split("&") if pair}
    if "@" in query and not names <= KNOWN:  # The "names" may be pieces of a password.
        raise ConfigError(f"url: has a stray @ or an unknown parameter; {ESCAPE}")
    if "ssl" in found:
        found["ssl"] = to_bool(found["ssl"])  # type: ignore[no-untyped-call]
    return found


def address(text: str, default_port: int) -> Address:
    try:
        parts = urlsplit(f"//{text.strip()}")
        host, port = unquote(parts.hostname or "localhost"), parts.port
        host.encode("idna")
    except ValueError:
        port = 0
    if port == 0:
        raise ConfigError(
            "url: a server is written host:port or [IPv6]:port, with a port from 1 to 65535; "
            + ESCAPE
        )
    return host, port or default_port


def merge(found: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        # To redis-py, ssl_cert_reqs=None means "none". Elsewhere None means "not given".
        if (value is None and name != "ssl_cert_reqs") or name in OVERRULED:
            continue
        if str(found.setdefault(name, value)) != str(value):
            raise ConfigError(f"redis: {name} is given twice, with different values")


def number(name: str, value: object, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value)) or int(str(value)) < least:
        raise ConfigError(f"redis: {name} must be a whole number, {least} or more")
    return int(str(value))


def checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - KNOWN:
        close = nearest(str(name), KNOWN - OVERRULED)
        hint = f"; did you mean {close!r}?" if close else ""
        raise ConfigError(f"redis: unknown option {name!r}{hint}")
    options = {"ssl": False, "db": 0, "protocol": 2, "max_connections": 64} | options
    for name, least in (("db", 0), ("protocol", 2), ("max_connections", 1)):
        options[name] = number(name, options[name], least)
    if options["protocol"] > 3:
        raise ConfigError("redis: protocol must be 2 or 3")
    for name in ("username", "password", "client_name", "force_master_ip"):
        if type(options.get(name)) is int:  # Settings loaders turn digits into a number.
            options[name] = str(options[name])
        if not isinstance(options.get(name, ""), str | bytes):
            raise ConfigError(f"redis: {name} must be text")
    for name in ("ssl", "ssl_check_hostname", "socket_keepalive"):
        if isinstance(options.get(name), str):  # From the environment, where "false" is text.
            options[name] = to_bool(options[name]) is not False  # type: ignore[no-untyped-call]
    if isinstance(required := options.get("ssl_cert_reqs"), str):
        options["ssl_cert_reqs"] = required.lower().removeprefix("cert_")
        if options["ssl_cert_reqs"] not in ("required", "optional", "none"):
            raise ConfigError("redis: ssl_cert_reqs must be required, optional or none")
    if not options["ssl"] and (unused := sorted(options.keys() & TLS)):
        raise ConfigError(f"redis: {unused[0]} needs TLS: start the URL with rediss")
    if provider := options.get("credential_provider"):
        if not callable(getattr(provider, "get_credentials", None)):
            raise ConfigError("redis: credential_provider needs a get_credentials() method")
        if options.get("username") or options.get("password"):
            raise ConfigError("redis: give credential_provider or a user and password, not both")
    if not callable(options.get("address_remap", tuple)):
        raise ConfigError("redis: address_remap must be a function of a (host, port) pair")
    return options


def verification(options: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for TLS. redis-py 5 checks no host name unless told to, and fails if told to
    check one without a certificate."""
    required = options.get("ssl_cert_reqs", "required")
    verifies = required not in (None, "none", ssl.CERT_NONE)
    return {"ssl_cert_reqs": required, "ssl_check_hostname": verifies}


def check_kind(deployment: Deployment) -> None:
    kind, options = deployment.kind, deployment.options
    if kind == "single" and len(deployment.addresses) > 1:
        raise ConfigError("url: several servers need redis+sentinel:// or redis+cluster://")
    if kind == "cluster" and options["db"]:
        raise ConfigError("url: a Cluster has only database 0")
    if kind == "unix" and options["ssl"]:
        raise ConfigError("redis: Redis has no TLS on a unix socket")
    if kind != "sentinel" and (unused := sorted(options.keys() & SENTINEL)):
        raise ConfigError(f"redis: {unused[0]} needs a redis+sentinel:// URL")
    if kind in ("single", "unix") and "address_remap" in options:
        raise ConfigError("redis: address_remap needs a redis+sentinel:// or redis+cluster:// URL")
