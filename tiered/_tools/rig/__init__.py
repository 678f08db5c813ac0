"""Throwaway servers and faulty networks for drills, the demo and `tiered.testing`."""

from tiered._tools.rig.cluster import ClusterGroup
from tiered._tools.rig.proxy import Proxy
from tiered._tools.rig.sentinel import SentinelGroup
from tiered._tools.rig.server import RedisServer, find_server

__all__ = ["ClusterGroup", "Proxy", "RedisServer", "SentinelGroup", "find_server"]
