"""Throwaway servers and faulty networks for drills, the demo and `tiered.testing`."""

from tiered._rig.cluster import ClusterGroup
from tiered._rig.proxy import Proxy
from tiered._rig.sentinel import SentinelGroup
from tiered._rig.server import RedisServer, find_server

__all__ = ["ClusterGroup", "Proxy", "RedisServer", "SentinelGroup", "find_server"]
