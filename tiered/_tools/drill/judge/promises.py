"""The promises, and the settings that give each its bound."""

import math

from msgspec import Struct

PROMISES = {
    1: "read your writes",
    2: "bounded staleness",
    3: "no stale fill",
    4: "one load per key",
    5: "an outage is not an error",
    6: "no lost invalidation",
    7: 'no false "absent"',
    8: "the same value from every tier",
    9: "a loader runs in its caller's thread",
    12: "stored values are kept",
}

SLACK = 0.4
"""Seconds allowed between two steps of one thread, beyond the stalls that its node recorded.

Only bounds on how long something took need it. Those on invalidations are exact.
"""


class Bounds(Struct, frozen=True, kw_only=True):
    """A namespace's settings, in seconds. No limit is infinity."""

    coherence_window: float
    redis_timeout: float
    recovery: float
    stale_ttl: float = math.inf
    max_loads: float = math.inf
    load_rate: float = math.inf
    outage_max_loads: float = math.inf
    outage_refresh_rate: float = math.inf
    invalidate_again_after: float | None = None
    shares_loads: bool = True
    """Nodes take a lease in Redis before they load."""
    keeps_all: bool = True
    """The local tier has room for every key of the workload."""
    detaches_loads: bool = False
    enabled: bool = True


class Breach(Struct, frozen=True):
    promise: int
    at: float
    node: int
    key: object
    what: str
