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
}
