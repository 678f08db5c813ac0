"""A two-tier cache for services that run on many instances."""

from tiered._api.bloom import BloomInfo
from tiered._api.cache import Cache
from tiered._api.namespace import Namespace
from tiered._api.result import Result
from tiered._base.errors import ConfigError, EncodeError, Overloaded, TieredError
from tiered._bloom.filter import BloomFilter
from tiered._config.settings import Bloom
from tiered._engine.alerts import Event
from tiered._engine.coherence.breaker import Health
from tiered._engine.stats import CacheStats, Stats
from tiered._values.codecs import Codec, SignedPickle

__all__ = [
    "Bloom",
    "BloomFilter",
    "BloomInfo",
    "Cache",
    "CacheStats",
    "Codec",
    "ConfigError",
    "EncodeError",
    "Event",
    "Health",
    "Namespace",
    "Overloaded",
    "Result",
    "SignedPickle",
    "Stats",
    "TieredError",
]
