"""A WSGI application with both kinds of metrics, for gunicorn to run."""

import os
from pathlib import Path

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry, generate_latest, multiprocess

from tiered import Cache
from tiered.contrib import opentelemetry, prometheus

cache = Cache(os.environ["APP_REDIS"], redis_timeout=5, coherence_window=0.4, recovery=0)
products = cache.namespace("products")
prometheus.instrument(cache)
opentelemetry.instrument(cache)  # Before the provider is set, as a library module would.

exports = Path(os.environ["APP_EXPORTS"]).open("a", buffering=1 << 20)  # noqa: SIM115
exporter = ConsoleMetricExporter(out=exports, formatter=lambda data: data.to_json(None) + "\n")
metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(exporter, 200)]))

# With --preload this is the master's one read, which its workers must not count again.
products.get("warm-up")


def app(environ, start_response):
    start_response("200 OK", [])
    if environ["PATH_INFO"] == "/metrics":
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return [generate_latest(registry)]
    products.get_or_load(1, str)
    return [str(os.getpid()).encode()]
