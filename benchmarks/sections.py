"""The sections, in the order that they run. Each is imported only if it is run."""

from typing import NamedTuple


class Section(NamedTuple):
    # A function from a `Bench` to figures and tables; or a `main`, which prints for itself.
    function: str
    about: str
    by_default: bool = True


SECTIONS = {
    "local": Section("local_hits:immutable", "local hit through a decorator"),
    "local-async": Section("local_hits:immutable_async", "the same, async"),
    "local-shapes": Section("local_hits:shapes", "local hit of a method, with tags, by **kwargs"),
    "local-dict": Section("local_hits:copied", "local hit with an isolated copy"),
    "local-audit": Section("local_hits:audited", "local hit while its namespace is audited"),
    "redis": Section("redis_hits:one_caller", "Redis hit, one blocking caller"),
    "redis-calls": Section("redis_hits:python_calls", "the Python calls in a Redis hit"),
    "redis-tasks": Section("redis_hits:many_tasks", "Redis hits, 64 tasks and one"),
    "get-many": Section("redis_hits:batches", "100 keys from Redis, with and without a loader"),
    "set": Section("sets:sets", "set, by one caller and by 64 tasks"),
    "write-costs": Section("sets:costs", "a write's round trips, and the other nodes' CPU"),
    "miss": Section("misses:misses", "miss, load and fill, and its round trips"),
    "miss-local": Section("misses:local_misses", "a miss in a full local tier, without Redis"),
    "invalidation": Section("propagation:propagation", "time to reach another node"),
    "memory": Section("memory:per_entry", "memory for a local entry"),
    "local-bytes": Section("memory:byte_limit", "local_bytes against real memory"),
    "hit-ratio": Section("hit_ratio:before_redis", "local hit ratio, beside an LRU and moka-py"),
    "lru": Section("hit_ratio:local_only", "the same without Redis, where all is admitted"),
    "calls": Section("calls:reads", "get, get_or_load and the other ways to read"),
    "nested": Section("calls:nested", "a value made from other cached values"),
    "writes": Section("calls:writes", "set, invalidate, invalidate_tags and clear"),
    "keys": Section("keys:keys", "string, tuple and keyword keys"),
    "values": Section("values:kinds", "dataclass, pydantic and tagged values"),
    "sizes": Section("values:sizes", "values of 100 B to 1 MB"),
    "large": Section(
        "values:large", "a miss and a Redis hit of dicts, an array, frames and a page"
    ),
    "frameworks": Section("frameworks:main", "Django instances, arrays and frames beside pickle"),
    "backends": Section("backends:main", "Django's CACHES beside django-redis and django-vcache"),
    "patterns": Section(
        "django_redis_calls:main", "Keys, ttl, locks and patterns beside django-redis"
    ),
    "pages": Section("pages:pages", "HTTP pages behind the ASGI middleware, beside hishel"),
    "orm": Section("orm:django", "a Django read and save(), beside cacheops and cachalot"),
    "orm-cost": Section("orm_cost:cost", "the CPU that tracking adds to Django's own work"),
    "eviction": Section("eviction:eviction", "1,000 to 1,000,000 local entries"),
    "threads": Section("threads:threads", "1 to 32 threads"),
    "trio": Section("platforms:on_trio", "trio beside asyncio"),
    "cluster": Section("platforms:on_cluster", "Redis Cluster beside one server"),
    "import": Section("footprint:import_time", "the time to import"),
    "idle": Section("footprint:idle", "an idle node's CPU"),
    "service": Section("service:service", "two nodes, Zipf reads and 1% writes, end to end"),
    "bloom": Section("bloom:filters", "the Bloom filter beside its peers"),
    "bloom-reject": Section("bloom:rejection", "a Bloom rejection through a decorator"),
    "outage": Section("outage:main", "32 threads while Redis is dead or frozen"),
    "oscar": Section(
        "orm_oscar:oscar", "django-oscar's pages, beside cacheops and cachalot", False
    ),
    "mlflow": Section("orm_mlflow:mlflow", "MLflow's tracking store, with queries cached", False),
    "bloom-scale": Section("bloom:scale", "a Bloom guard of 1 to 100 million keys", False),
    "scale": Section("scale:stream", "20,000 invalidations a second into 3 nodes", False),
    "scale-long": Section("scale:long_stream", "the same for 3 minutes, for memory", False),
    "fleet": Section("scale:fleet", "the cost to Redis and to a node, 2 to 200 nodes", False),
    "thousand": Section("scale:thousand", "the same for 1,000 nodes, most of them light", False),
}
