"""A cache's stats and health as OpenTelemetry metrics."""

import weakref
from collections.abc import Iterator
from functools import partial

try:
    from opentelemetry import metrics
except ImportError as error:
    raise ImportError(
        "tiered.contrib.opentelemetry needs an extra: pip install 'tiered[opentelemetry]'"
    ) from error

from tiered._api.cache import Cache
from tiered._integration import Node
from tiered.contrib._metrics import METRICS, Metric, measure

__all__ = ["instrument"]

# A meter keeps only the first callbacks given for a name, so all caches share one set.
_WATCHED: weakref.WeakKeyDictionary[metrics.MeterProvider, list[weakref.ref[Cache]]] = (
    weakref.WeakKeyDictionary()
)
# The stand-in for a global provider that is not set yet hands its instruments on to the real one.
_GLOBAL: list[weakref.ref[Cache]] = []


def instrument(cache: Cache, *, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Export the cache's metrics, by default through the global provider, set now or later.

    Each series has the node's id in `tiered.node`, so forked workers never overwrite each other.
    """
    provider = meter_provider or metrics.get_meter_provider()
    is_global = provider is metrics.get_meter_provider()
    caches = _WATCHED.setdefault(provider, _GLOBAL if is_global else [])
    if not caches:
        meter = provider.get_meter("tiered")
        for metric in METRICS:
            name, callbacks = f"tiered.{metric.name}", [partial(_observe, caches, metric)]
            words = (metric.unit, metric.description)
            if metric.level:
                meter.create_observable_up_down_counter(name, callbacks, *words)
            else:
                meter.create_observable_counter(name, callbacks, *words)
    others = [each for each in caches if each() not in (None, cache)]
    caches[:] = [*others, weakref.ref(cache)]


def _observe(
    caches: list[weakref.ref[Cache]], wanted: Metric, _: metrics.CallbackOptions
) -> Iterator[metrics.Observation]:
    for node in map(Node, filter(None, [each() for each in caches])):
        identity = {"tiered.prefix": node.prefix, "tiered.node": node.id}
        for metric, labels, value in measure(node):
            if metric is wanted:
                own = zip(metric.labels, labels, strict=True)
                attributes = identity | {f"tiered.{name}": label for name, label in own}
                yield metrics.Observation(value, attributes)
