"""The two caches that a drill compares. They have the same methods."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError
from redis.retry import Retry

import tiered
from tiered._tools.drill.fleet.lifetimes import Lifetimes
from tiered._tools.drill.fleet.shop import DatabaseError, Product, Shop
from tiered._tools.drill.tuning import Tuning

Loader = Callable[[int], Product | None]
BulkLoader = Callable[[Sequence[int]], dict[int, Product]]
Reply = tuple[Product | None, str, bool]
"""The value, where it came from, and whether it is marked as stale."""

PREFIX, NAMESPACE, STORED = "drill", "products", "stored"
RELAY_EVERY = 0.25
_PATIENCE = 30.0
_STORED_TTL = 86_400
_TROUBLE = (RedisError, RedisClusterException, OSError)


class Tiered:
    """Uses nothing but the public interface."""

    unreachable = (tiered.Unreachable,)
    """What the calls on `stored` raise when Redis gives no answer."""

    def __init__(self, url: str, tuning: Tuning, lifetimes: Lifetimes, shop: Shop) -> None:
        settings = tuning.namespace
        if lifetimes.expiry:
            settings["ttl"] = lambda product: lifetimes.of(product["id"])
        if tuning.switched_on("stale_on"):
            settings["stale_on"] = DatabaseError
        if tuning.switched_on("bloom"):
            settings["bloom"] = tiered.Bloom(keys=shop.keys, capacity=2 * len(shop.keys()) + 100)
        self.isolates_values = settings.get("copy", True)  # A caller may change what it got.
        self._cache = tiered.Cache(url, prefix=PREFIX, **tuning.cache)
        self._products = self._cache.namespace(NAMESPACE, **settings)
        self.stored = self._cache.namespace(STORED, tiers="redis", ttl=_STORED_TTL)
        deadline = time.monotonic() + _PATIENCE
        while not self._cache.catch_up():
            if time.monotonic() > deadline:
                raise tiered.TieredError(f"Redis is out of reach: {self._cache.health().cause}")
            time.sleep(0.05)
        if tuning.switched_on("bloom") and not self._products.bloom.wait_ready(_PATIENCE):
            raise tiered.TieredError(f"The Bloom filter was not ready in {_PATIENCE:g} s")

    def warm(self, keys: Sequence[int], loader: BulkLoader) -> None:
        self._products.get_many(keys, loader)

    def read(self, key: int, loader: Loader) -> Reply:
        result = self._products.lookup(key, loader)
        return result.value, str(result.source), result.stale

    def invalidate(self, key: int) -> bool:
        """Whether Redis has the invalidation."""
        return self._products.invalidate(key)

    def health(self) -> tuple[str, int]:
        """The state, and how many invalidations wait to be delivered."""
        health = self._cache.health()
        return health.state, health.pending


class TieredWithOutbox(Tiered):
    """Announces each changed row through the SQL outbox, in the shop's database."""

    def __init__(self, url: str, tuning: Tuning, lifetimes: Lifetimes, shop: Shop) -> None:
        import sqlalchemy as sql

        from tiered.contrib.sqlalchemy import Invalidator

        super().__init__(url, tuning, lifetimes, shop)
        tables = sql.MetaData()
        self._table = sql.Table("products", tables, sql.Column("id", sql.Integer, primary_key=True))
        self._engine = sql.create_engine(f"sqlite:///{shop.path}", creator=shop.connect)
        self._sql = Invalidator(self._cache, self._engine, outbox=tables, relay_every=RELAY_EVERY)
        self._sql.track(self._table, self._products, key="id")
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # The other nodes are doing the same.
            tables.create_all(connection)

    def invalidate(self, key: int) -> bool:
        with self._engine.begin() as connection:
            self._sql.announce(connection, self._table, {"id": key})
        return self.health() == ("ok", 0)


class CacheAside:
    """What a careful team writes by hand: GET, or else query and SET, and DEL after a write.

    It has the same ttl and timeout as tiered, caches absent rows, and turns to the database
    whenever Redis fails.
    """

    prefix = "plain"
    unreachable = _TROUBLE
    isolates_values = True

    def __init__(self, url: str, tuning: Tuning, lifetimes: Lifetimes, shop: Shop) -> None:
        cache, namespace = tuning.effective()
        self._redis = _client(url, cache.redis_timeout)
        self.stored = _PlainValues(self._redis, self.prefix)
        self._lifetimes, self._absent_ttl = lifetimes, namespace.absent_ttl

    def warm(self, keys: Sequence[int], loader: BulkLoader) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key, product in loader(keys).items():
            self._store(pipeline, key, product)
        with suppress(*_TROUBLE):
            pipeline.execute()

    def read(self, key: int, loader: Loader) -> Reply:
        try:
            stored = self._redis.get(f"{self.prefix}:{key}")
        except _TROUBLE:
            return loader(key), "origin", False
        if stored is not None:
            return json.loads(stored), "redis", False
        product = loader(key)
        with suppress(*_TROUBLE):
            self._store(self._redis, key, product)
        return product, "origin", False

    def invalidate(self, key: int) -> bool:
        try:
            self._redis.delete(f"{self.prefix}:{key}")
        except _TROUBLE:
            return False
        return True

    def health(self) -> tuple[str, int]:
        return "ok", 0

    def _store(self, client: Any, key: int, product: Product | None) -> None:
        ttl = self._absent_ttl if product is None else self._lifetimes.of(key)
        if milliseconds := int(ttl * 1000):
            client.set(f"{self.prefix}:{key}", json.dumps(product), px=milliseconds)


class _PlainValues:
    def __init__(self, client: Any, prefix: str) -> None:
        self._redis, self._prefix = client, prefix

    def get(self, key: str) -> Any:
        return json.loads(self._redis.get(self._name(key)) or "null")

    def set(self, key: str, value: str) -> Any:
        return self._redis.set(self._name(key), json.dumps(value), ex=_STORED_TTL)

    def add(self, key: str, value: str, ttl: int) -> bool:
        return bool(self._redis.set(self._name(key), json.dumps(value), ex=ttl, nx=True))

    def incr(self, key: str) -> Any:
        return self._redis.incr(self._name(key))

    def touch(self, key: str, ttl: int) -> Any:
        return self._redis.expire(self._name(key), ttl)

    def delete(self, key: str) -> bool:
        return bool(self._redis.delete(self._name(key)))

    def _name(self, key: str) -> str:
        """In a Cluster, the braces put it on the same shard as tiered's."""
        return f"{self._prefix}:{{{PREFIX}:{STORED}:{key}}}"


Subject = Tiered | CacheAside


def _client(url: str, timeout: float) -> Any:
    """A client for one of the rig's URLs, with no retries: they would only add to its waits."""
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "max_connections": 10_000,
    }
    parts = urlsplit(url)
    servers = [urlsplit(f"//{address}") for address in parts.netloc.split(",")]
    addresses = [(str(server.hostname), server.port or 0) for server in servers]
    if parts.scheme == "redis+sentinel":
        sentinel: Any = redis.Sentinel
        return sentinel(addresses, sentinel_kwargs=options, **options).master_for(
            parts.path.split("/")[1]
        )
    if parts.scheme == "redis+cluster":
        node: Any = redis.cluster.ClusterNode
        # In a cluster, a retry is how the client follows a slot to its new shard.
        options["retry"] = Retry(NoBackoff(), 1)
        return redis.RedisCluster(
            startup_nodes=[node(*address) for address in addresses],
            require_full_coverage=False,
            **options,
        )
    return redis.Redis.from_url(url, **options)
