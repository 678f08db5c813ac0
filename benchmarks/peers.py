"""The peers, each on the fastest settings that do the job. They are imported where used."""

import pickle
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from cachetools import TTLCache, cached

from benchmarks.harness.bench import Bench, Origin
from benchmarks.harness.timing import Read
from benchmarks.workload import LOCAL_SIZE, TTL
from tiered._rig import RedisServer

_NO_TIMEOUT = {"socket_timeout": None}


def own_function(origin: Origin, asynchronous: bool = False) -> Read:
    """A plain function of one argument, as a user would decorate."""

    def load(key):
        return origin.load(key)

    async def aload(key):
        return origin.load(key)

    return aload if asynchronous else load


def cachetools(function: Read, size: int) -> Read:
    return cached(TTLCache(size, TTL), lock=threading.Lock())(function)


def cachebox(function: Read, size: int = LOCAL_SIZE) -> Read:
    import cachebox

    # No copy, and no lock against stampedes.
    return cachebox.cached(cachebox.TTLCache(size, TTL), postprocess=None, lock=False)(function)


def moka(function: Read) -> Read:
    import moka_py

    return moka_py.cached(LOCAL_SIZE, ttl=TTL)(function)


def async_lru(function: Read) -> Read:
    from async_lru import alru_cache

    return alru_cache(LOCAL_SIZE, ttl=TTL)(function)


def cachekit(bench: Bench, function: Read) -> Read:
    from cachekit import cache
    from cachekit.backends.redis import RedisBackend

    # Without a backend it shares one object between callers.
    backend = RedisBackend(bench.server.url)
    return cache.minimal(ttl=TTL, namespace=bench.name(), backend=backend)(function)


async def open_cashews(url: str, *, local: bool = False, **options: Any) -> Any:
    from cashews import Cache

    cache = Cache()
    # Its local tier hears of invalidations only over RESP2. Its default pool has 10 connections.
    options |= {"protocol": 2, "max_connections": 64, **_NO_TIMEOUT}
    cache.setup(url, client_side=local, suppress=False, **options)
    await cache.init()
    return cache


def cashews(bench: Bench, **options: Any) -> Any:
    cache = bench.run(open_cashews(bench.server.url, **options))
    bench.resources.callback(lambda: bench.run(cache.close()))
    return cache


def aiocache(bench: Bench) -> Any:
    from aiocache import RedisCache
    from aiocache.serializers import PickleSerializer

    where = {"endpoint": bench.server.host, "port": bench.server.port}
    cache = RedisCache(
        serializer=PickleSerializer(), timeout=None, connection_pool_kwargs=_NO_TIMEOUT, **where
    )
    bench.resources.callback(lambda: bench.run(cache.close()))
    return cache


def dogpile(url: str, *, lock: bool = False) -> Any:
    from dogpile.cache import make_region

    arguments = {"url": url, "redis_expiration_time": 2 * TTL, "connection_kwargs": _NO_TIMEOUT}
    if lock:
        arguments |= {"distributed_lock": True, "thread_local_lock": False, "lock_timeout": 30}
        arguments["lock_sleep"] = 0.002  # Its waiters poll, by default ten times a second.
    return make_region().configure("dogpile.cache.redis", TTL, arguments)


def plain_client(bench: Bench) -> Any:
    return bench.server.client(**_NO_TIMEOUT)


def store_pickles(client: Any, prefix: str, keys: Iterable[Any], origin: Origin) -> None:
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.set(f"{prefix}:{key}", pickle.dumps(origin.value_of(key)), ex=TTL)
    pipeline.execute()


def redis_py(client: Any, prefix: str) -> Read:
    return lambda key: pickle.loads(client.get(f"{prefix}:{key}"))


def has_client_side_cache(server: RedisServer) -> bool:
    """redis-py refuses it for Valkey, and for Redis before 7.4."""
    info = server.info("INFO", "server")
    version = tuple(map(int, info["redis_version"].split(".")))
    return version >= (7, 4) and "valkey_version" not in info


def client_side_cache(server: RedisServer) -> Any:
    from redis.cache import CacheConfig

    return server.client(protocol=3, cache_config=CacheConfig(max_size=LOCAL_SIZE), **_NO_TIMEOUT)


def bare_socket(bench: Bench, prefix: str) -> Callable[[int], Any]:
    """The floor: one GET on a blocking socket, for a reply that comes in one piece."""
    connection = socket.create_connection((bench.server.host, bench.server.port))
    bench.resources.enter_context(connection)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(key):
        name = f"{prefix}:{key}".encode()
        connection.sendall(b"*2\r\n$3\r\nGET\r\n$%d\r\n%b\r\n" % (len(name), name))
        return pickle.loads(connection.recv(65536).partition(b"\n")[2])

    return read
