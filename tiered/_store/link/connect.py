"""From a URL to a link."""

from collections.abc import Mapping
from typing import Any

from tiered._store.link.base import Link
from tiered._store.link.cluster import ClusterLink
from tiered._store.link.deployment import parse
from tiered._store.link.sentinel import SentinelLink
from tiered._store.link.single import SingleLink


def connect(url: str, options: Mapping[str, Any]) -> Link:
    """Does no I/O. Raises `ConfigError` for a bad URL or option."""
    deployment = parse(url, options)
    if deployment.kind == "cluster":
        return ClusterLink(deployment)
    return SentinelLink(deployment) if deployment.kind == "sentinel" else SingleLink(deployment)
