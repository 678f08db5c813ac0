"""Throwaway servers and faulty networks for tests, drills and benchmarks."""

from tiered._rig.cluster import ClusterGroup, Shard, SlotMove
from tiered._rig.faults import Hold
from tiered._rig.proxy import Proxy
from tiered._rig.sentinel import SentinelGroup
from tiered._rig.server import RedisServer, Tls, find_server

__all__ = [
    "ClusterGroup",
    "Hold",
    "Proxy",
    "RedisServer",
    "SentinelGroup",
    "Shard",
    "SlotMove",
    "Tls",
    "find_server",
]
