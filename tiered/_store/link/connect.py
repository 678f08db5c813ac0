"""From a URL to a link."""

from collections.abc import Mapping
from typing import Any

from tiered._store.link.base import Link
from tiered._store.link.cluster import ClusterLink
from tiered._store.link.sentinel import SentinelLink
from tiered._store.link.single import SingleLink
from tiered._store.link.target import parse


def connect(url: str, options: Mapping[str, Any]) -> Link:
    """Does no I/O. Raises `ConfigError` for a bad URL or option."""
    target = parse(url, options)
    if target.kind == "cluster":
        return ClusterLink(target)
    return SentinelLink(target) if target.kind == "sentinel" else SingleLink(target)
