"""A cache's stats and health as Prometheus metrics.

One process is read when it is scraped. With PROMETHEUS_MULTIPROC_DIR a scrape reads files and
reaches only one of the workers, so each node writes what is new about once a second, and at exit.
"""

import atexit
import contextlib
import logging
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

try:
    import prometheus_client
    from prometheus_client import multiprocess, values
    from prometheus_client import registry as registries
except ImportError as error:
    raise ImportError(
        "tiered.contrib.prometheus needs an extra: pip install 'tiered[prometheus]'"
    ) from error

from tiered._api.cache import Cache
from tiered._base import forks
from tiered._base.budget import Budget
from tiered._base.errors import ConfigError
from tiered._integration import Node, Observer
from tiered.contrib._metrics import METRICS, Metric, measure

__all__ = ["instrument"]

_INTERVAL = 1.0
_UNITS = {"s": "seconds", "By": "bytes"}
# Also held across a fork, so that no child inherits one of the client's locks from our threads.
_LOCK = threading.RLock()

Series = tuple[Metric, tuple[str, ...]]


def instrument(
    cache: Cache,
    *,
    registry: prometheus_client.CollectorRegistry | None = None,
    namespace_label: str = "namespace",
) -> None:
    """Export the cache's metrics, by default in the global registry.

    With PROMETHEUS_MULTIPROC_DIR they go to its files, which `MultiProcessCollector` reads.
    Under Kubernetes, whose own label is `namespace`, give a `namespace_label` such as "cache".
    """
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    node = Node(cache)
    forks.check()
    with _LOCK:
        if registry is None or directory:
            registry = prometheus_client.REGISTRY
        if (exporter := _EXPORTERS.get(registry)) is None:
            exporter = _Exporter(directory, namespace_label)
            if not directory:
                registry.register(exporter)
            _EXPORTERS[registry] = exporter
        if exporter.namespace_label != namespace_label:
            raise ConfigError("all caches in one registry must have the same namespace_label")
        if node in exporter.written or node.closed:
            return
        exporter.written[node] = {}
    node.observe(_Feeder(node, exporter, directory))


class _Exporter(registries.Collector):
    """Adds each node's changes to prometheus_client's metrics, so caches of one prefix add up."""

    def __init__(self, directory: str | None, namespace_label: str) -> None:
        taken = {"prefix", *(label for metric in METRICS for label in metric.labels)}
        if namespace_label in taken - {"namespace"}:
            raise ConfigError(f"namespace_label cannot be {namespace_label!r}, which is in use")
        self._directory, self.namespace_label = directory, namespace_label
        # What each node has contributed so far.
        self.written: dict[Node, dict[Series, float]] = {}
        self._begin()

    def _begin(self) -> None:
        directory = self._directory
        self.gauges = _GaugeFile(Path(directory)) if directory and os.name == "posix" else None
        self._families: dict[Metric, Any] = {}
        for metric in METRICS:
            naming = (f"tiered_{metric.name}", metric.description, self._label_names(metric))
            unit = _UNITS.get(metric.unit, "")
            self._families[metric] = (
                prometheus_client.Gauge(
                    *naming, unit=unit, registry=None, multiprocess_mode="livesum"
                )
                if metric.level
                else prometheus_client.Counter(*naming, unit=unit, registry=None)
            )

    def _label_names(self, metric: Metric) -> tuple[str, ...]:
        own = (self.namespace_label if name == "namespace" else name for name in metric.labels)
        return ("prefix", *own)

    def update(self, node: Node) -> None:
        with _LOCK:
            if (written := self.written.get(node)) is None:
                return
            closed = node.closed
            for metric, labels, value in measure(node):
                if value != (before := written.get((metric, labels))):
                    # A count that has shrunk was zeroed by `testing.reset`.
                    if before is None or (value < before and not metric.level):
                        before = 0
                    self._add(metric, (node.prefix, *labels), value - before)
                    written[metric, labels] = value
            if closed:
                del self.written[node]

    def _add(self, metric: Metric, labels: tuple[str, ...], amount: float) -> None:
        family = self._families[metric]
        if metric.level and self.gauges:
            self.gauges.series(family, self._label_names(metric), labels).inc(amount)
        else:
            family.labels(*labels).inc(amount)

    def collect(self) -> Iterator[prometheus_client.Metric]:
        forks.check()
        with _LOCK:
            for node in list(self.written):
                self.update(node)
            return iter([each for family in self._families.values() for each in family.collect()])

    def after_fork(self) -> None:
        """The child's counters start from zero, as its stats do."""
        self.written = {node: {} for node in self.written if not node.closed}
        self._begin()


class _Feeder(Observer):
    def __init__(self, node: Node, exporter: _Exporter, directory: str | None) -> None:
        self._node = node
        self._exporter = exporter
        self._directory = directory
        self._due = -math.inf
        self._failed = False

    async def tend(self, budget: Budget) -> None:
        if self._directory and (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            self._write()

    async def close(self, budget: Budget) -> None:
        self._write()

    def _write(self) -> None:
        try:
            self._exporter.update(self._node)
            if gauges := self._exporter.gauges:
                gauges.forget_the_dead()
        except Exception as error:  # A full or missing directory is no outage of the cache.
            if not self._failed:
                self._failed = True
                message = f"Prometheus metrics could not be written: {error}"
                self._node.emit("metrics_failed", logging.ERROR, message)


class _GaugeFile:
    """This process's gauges. They must end with it, or a killed worker would report for ever.

    The client's own files do not tell which process is alive. So these gauges have a file of their
    own, and a lock file that the process holds while it lives. The lock is on a separate file
    because a scrape closes the gauges' file, which would release it.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._name = name = f"tiered-{secrets.token_hex(8)}"
        self._value: Any = values.MultiProcessValue(lambda: name)  # type: ignore[no-untyped-call]
        self._series: dict[object, Any] = {}
        self._locked = False

    def series(self, gauge: Any, names: tuple[str, ...], labels: tuple[str, ...]) -> Any:
        if (gauge, labels) not in self._series:
            if not self._locked:
                self._lock()
            [about] = gauge.describe()
            self._series[gauge, labels] = self._value(
                "gauge", about.name, about.name, names, labels, about.documentation, "livesum"
            )
        return self._series[gauge, labels]

    def _lock(self) -> None:
        import fcntl

        # Under another name first, or another worker might find it unlocked and remove it.
        draft = self._directory / f"{self._name}.new"
        # Unlike flock's, this lock is not passed on to a forked child.
        fcntl.lockf(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX)
        draft.rename(draft.with_suffix(".lock"))
        self._locked = True

    def forget_the_dead(self) -> None:
        import fcntl

        for path in self._directory.glob("tiered-*.lock"):
            if path.stem != self._name:
                # Its owner lives, or another worker was quicker.
                with (
                    contextlib.suppress(BlockingIOError, PermissionError, FileNotFoundError),
                    path.open("rb") as file,
                ):
                    fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    self._remove(path.stem)

    def close(self) -> None:
        self._remove(self._name)

    def _remove(self, name: str) -> None:
        multiprocess.mark_process_dead(name, str(self._directory))  # type: ignore[no-untyped-call]
        (self._directory / f"{name}.lock").unlink(missing_ok=True)


_EXPORTERS: weakref.WeakKeyDictionary[prometheus_client.CollectorRegistry, _Exporter] = (
    weakref.WeakKeyDictionary()
)


@atexit.register
def _write_at_exit() -> None:
    forks.check()
    for exporter in list(_EXPORTERS.values()):
        for node in list(exporter.written):
            if node.started:
                with contextlib.suppress(OSError):
                    exporter.update(node)
        if exporter.gauges:
            with contextlib.suppress(OSError):
                exporter.gauges.close()


def _before_fork() -> None:
    _LOCK.acquire()


def _in_child(prepared: bool) -> None:
    forks.reset(_LOCK)
    for exporter in _EXPORTERS.values():
        exporter.after_fork()


forks.register(_before_fork, _LOCK.release, _in_child)
