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
    "local-dict": Section("local_hits:copied", "local hit with an isolated copy"),
    "redis": Section("redis_hits:one_caller", "Redis hit, one blocking caller"),
    "redis-tasks": Section("redis_hits:many_tasks", "Redis hits, 64 tasks"),
    "get-many": Section("redis_hits:batches", "100 keys from Redis"),
    "miss": Section("misses:misses", "miss, load and fill, and its round trips"),
    "invalidation": Section("propagation:propagation", "time to reach another node"),
    "memory": Section("memory:per_entry", "memory for a local entry"),
    "local-bytes": Section("memory:byte_limit", "local_bytes against real memory"),
    "hit-ratio": Section("hit_ratio:hit_ratio", "the local tier against an exact LRU"),
    "calls": Section("calls:reads", "get, get_or_load and the other ways to read"),
    "writes": Section("calls:writes", "set, invalidate, invalidate_tags and clear"),
    "keys": Section("keys:keys", "string, tuple and keyword keys"),
    "values": Section("values:kinds", "dataclass, pydantic and tagged values"),
    "sizes": Section("values:sizes", "values of 100 B to 1 MB"),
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
    "bloom-scale": Section("bloom:scale", "a Bloom guard of 1 to 100 million keys", False),
    "scale": Section("scale:stream", "20,000 invalidations a second into 3 nodes", False),
    "scale-long": Section("scale:long_stream", "the same for 3 minutes, for memory", False),
    "fleet": Section("scale:fleet", "the cost to Redis and to a node, 2 to 200 nodes", False),
}
