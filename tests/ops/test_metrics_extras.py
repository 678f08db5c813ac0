import gc
import importlib
import sys

import probe
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import eventually

from tiered import Cache, ConfigError, testing
from tiered.contrib import opentelemetry, prometheus


class Prometheus:
    def __init__(self):
        self.registry = CollectorRegistry()

    def instrument(self, cache):
        prometheus.instrument(cache, registry=self.registry)

    def points(self, name):
        for family in text_string_to_metric_families(generate_latest(self.registry).decode()):
            if family.name == f"tiered_{name}":
                yield from ((sample.labels, sample.value) for sample in family.samples)


class OpenTelemetry:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def instrument(self, cache):
        opentelemetry.instrument(cache, meter_provider=self.provider)

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        for metric in scope.metrics:
            for point in metric.data.data_points if metric.name == f"tiered.{name}" else ():
                labels = point.attributes.items()
                yield {key.removeprefix("tiered."): value for key, value in labels}, point.value


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def sdk(request):
    return request.param()


def total(sdk, name, **labels):
    values = [value for has, value in sdk.points(name) if labels.items() <= has.items()]
    assert values, f"no {name} with {labels}"
    return sum(values)


def test_the_namespaces_label_can_have_another_name(make_node):
    sdk, cache = Prometheus(), make_node("memory://")
    prometheus.instrument(cache, registry=sdk.registry, namespace_label="cache")
    cache.namespace("n").get_or_load(1, str)
    assert total(sdk, "loads", cache="n") == total(sdk, "local_entries", cache="n") == 1
    assert b'namespace="' not in generate_latest(sdk.registry)
    with pytest.raises(ConfigError, match="the same namespace_label"):
        sdk.instrument(make_node("memory://"))


def test_each_of_opentelemetrys_metrics_has_a_unit(make_node):
    sdk, cache = OpenTelemetry(), make_node("memory://")
    sdk.instrument(cache)
    cache.namespace("n").get_or_load(1, str)
    [scope] = sdk.reader.get_metrics_data().resource_metrics[0].scope_metrics
    units = {metric.name: metric.unit for metric in scope.metrics}
    assert all(units.values())
    assert (units["tiered.loads"], units["tiered.load_time"]) == ("{load}", "s")


def test_the_metrics_are_the_stats_and_the_health(sdk, make_node, proxy):
    cache = make_node(proxy.url)
    sdk.instrument(cache)
    sdk.instrument(cache)
    name = 'opened "later"\\'
    products = cache.namespace(name)
    for key in (1, 1, 1, 2):
        products.get_or_load(key, str)
    for _ in range(2):
        assert total(sdk, "reads", prefix="shop", namespace=name, result="local_hit") == 2
        assert [total(sdk, each) for each in ("reads", "loads", "local_entries")] == [4, 2, 2]
    assert (total(sdk, "nodes", state="ok"), total(sdk, "nodes")) == (1, 1)
    proxy.refuse()
    products.invalidate(1)
    eventually(lambda: total(sdk, "nodes", state="outage") == 1)
    assert [total(sdk, each) for each in ("nodes", "pending_invalidations")] == [1, 1]
    assert total(sdk, "local_entries") == 1


def test_audits_and_the_reasons_for_not_storing(sdk, make_node):
    sdk.instrument(cache := make_node())
    products = cache.namespace("products", audit=1)
    for key in (1, 1, 2, 2, 2):
        products.get_or_load(key, str, unless=lambda value: value == "2")
    assert (total(sdk, "not_stored", reason="unless"), total(sdk, "audits")) == (3, 1)


def test_several_caches_add_up_and_a_closed_one_keeps_only_its_counts(sdk, make_node):
    caches = [make_node("memory://", prefix=prefix) for prefix in ("shop", "shop", "blog")]
    for cache in caches:
        sdk.instrument(cache)
        cache.namespace("pages").get_or_load(1, str)
    assert [total(sdk, "loads", prefix=prefix) for prefix in ("shop", "blog")] == [2, 1]
    caches[0].close()
    assert [total(sdk, name) for name in ("loads", "local_entries", "nodes")] == [3, 2, 2]


def test_prometheus_counts_go_on_after_a_reset(make_node):
    sdk, cache = Prometheus(), make_node("memory://")
    sdk.instrument(cache)
    pages = cache.namespace("pages")
    pages.get_many(range(3), lambda keys: dict.fromkeys(keys, "page"))
    assert [total(sdk, name) for name in ("reads", "local_entries")] == [3, 3]
    testing.reset(cache)
    pages.get_or_load(1, str)
    assert [total(sdk, name) for name in ("reads", "local_entries")] == [4, 1]


def test_a_local_hit_runs_the_same_code_with_metrics(sdk, make_node):
    def calls_of_a_hit():
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append((frame.f_code, event)))
        products.get(1)
        sys.setprofile(None)
        return calls

    cache = make_node("memory://", coherence_window=60)
    products = cache.namespace("products")
    products.set(1, "one")
    gc.disable()
    try:
        plain = calls_of_a_hit()
        sdk.instrument(cache)
        assert calls_of_a_hit() == plain
    finally:
        gc.enable()
    assert total(sdk, "reads", result="local_hit") == 2


def test_metrics_neither_start_a_cache_nor_keep_it_alive(sdk):
    cache = Cache("memory://")
    sdk.instrument(cache)
    assert total(sdk, "nodes") == 0
    assert not probe.is_started(cache)
    cache.catch_up()
    is_in_memory = probe.watch_engine(cache)
    del cache
    eventually(lambda: gc.collect() >= 0 and not is_in_memory())


@pytest.mark.parametrize(
    ("extra", "package"), [("prometheus", "prometheus_client"), ("opentelemetry", "opentelemetry")]
)
def test_a_missing_extra_says_how_to_install_it(extra, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"tiered.contrib.{extra}")
    with pytest.raises(ImportError, match=rf"pip install 'tiered\[{extra}\]'"):
        importlib.import_module(f"tiered.contrib.{extra}")


def test_files_that_cannot_be_written_are_no_outage(make_node, monkeypatch, tmp_path, caplog):
    def refuse(self, node):
        attempts.append(node)
        raise OSError("No space left on device")

    attempts = []
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setattr(prometheus, "_INTERVAL", 0)
    monkeypatch.setattr(prometheus, "_EXPORTERS", {})
    monkeypatch.setattr(prometheus._Exporter, "update", refuse)
    prometheus.instrument(cache := make_node("memory://"))
    eventually(lambda: len(attempts) > 2)
    assert cache.health().state == "ok"
    assert ["No space left" in record.message for record in caplog.records] == [True]
