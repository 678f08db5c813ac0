"""Throwaway servers and faulty networks for tests, drills and benchmarks."""

from tiered._rig.faults import Hold
from tiered._rig.proxy import Proxy
from tiered._rig.server import RedisServer, Tls, find_server

__all__ = ["Hold", "Proxy", "RedisServer", "Tls", "find_server"]
