"""A two-tier cache for services that run on many instances."""

from tiered._api.blocks import BypassedBlock, ConsistentBlock, TransactionBlock
from tiered._api.bloom import BloomControl, BloomInfo
from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._api.result import Result
from tiered._base.errors import ConfigError, EncodeError, Overloaded, TieredError, Unreachable
from tiered._base.event import Event
from tiered._bloom.filter import BloomFilter
from tiered._config.settings import Bloom, CacheSettings, NamespaceSettings
from tiered._core.health import Health
from tiered._core.stats import CacheStats, Stats
from tiered._values.codecs import Codec, SignedPickle
from tiered._values.custom import register_type

__all__ = [
    "Bloom",
    "BloomControl",
    "BloomFilter",
    "BloomInfo",
    "BypassedBlock",
    "Cache",
    "CacheSettings",
    "CacheStats",
    "Codec",
    "ConfigError",
    "ConsistentBlock",
    "EncodeError",
    "Event",
    "Health",
    "Namespace",
    "NamespaceSettings",
    "Overloaded",
    "Result",
    "SignedPickle",
    "Stats",
    "TieredError",
    "TransactionBlock",
    "Unreachable",
    "register_type",
]
