"""A plain redis-py client for a backend's server, for data of the application's own."""

import inspect
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import redis
from redis.cluster import ClusterNode

from tiered._api.cache import Cache
from tiered._integration import deployment

# Each has a pool of its own, which all threads share.
_CLIENTS: weakref.WeakKeyDictionary[Cache, Any] = weakref.WeakKeyDictionary()


def client_of(cache: Cache) -> Any:
    if cache not in _CLIENTS:
        _CLIENTS.setdefault(cache, _connect(cache.settings.url, cache.settings.redis))
    return _CLIENTS[cache]


def _connect(url: str, given: Mapping[str, Any]) -> Any:
    if url.startswith("memory://"):
        raise NotImplementedError("memory:// has no Redis to connect to")
    server = deployment.parse(url, given)
    # Timeouts, retries and decoding mean nothing to tiered's connections, but do to this client.
    options = {name: given[name] for name in deployment.OVERRULED & given.keys()} | server.options
    if "max_connections" not in given and "max_connections=" not in url:
        del options["max_connections"]
    if options["ssl"]:
        options = deployment.verification(options) | options
    waits = {"timeout": options.pop("timeout")} if "timeout" in options else {}
    if server.kind == "cluster":
        del options["db"]
        nodes = [ClusterNode(*address) for address in server.addresses]  # type: ignore[no-untyped-call]
        return redis.RedisCluster(startup_nodes=nodes, **options)
    if server.kind == "sentinel":
        return _through_sentinels(server, options)
    (host, port), scheme = server.addresses[0], "rediss" if options.pop("ssl") else "redis"
    address = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    address = f"unix://{quote(host)}" if server.kind == "unix" else address
    if "max_connections" in options:  # Past it a caller waits, and does not fail.
        pool = redis.BlockingConnectionPool.from_url(address, **options, **waits)
        return redis.Redis(connection_pool=pool)
    return redis.Redis.from_url(address, **options)


def _through_sentinels(server: deployment.Deployment, options: dict[str, Any]) -> Any:
    accepted = inspect.signature(redis.Redis).parameters
    own = {k: v for k, v in server.for_sentinels().options.items() if k in accepted}
    own |= {k: v for k, v in options.items() if k.startswith("socket_") and k in accepted}
    own["protocol"] = 2  # redis-py 5 cannot read a Sentinel's replies in RESP3.
    if own["ssl"]:
        own = deployment.verification(own) | own
    # This goes to the Sentinel object, and the other options of Sentinels are in `own` by now.
    forced = {name: options[name] for name in {"force_master_ip"} & options.keys()}
    sentinel = redis.Sentinel(server.addresses, sentinel_kwargs=own, **forced)
    common = {k: v for k, v in options.items() if k in accepted}
    return sentinel.master_for(server.service, **common)
