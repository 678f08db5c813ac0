"""A cache's stats and health as Prometheus metrics.

One process is read when it is scraped. With PROMETHEUS_MULTIPROC_DIR a scrape reads files and
reaches only one of the workers, so each node writes what is new about once a second, and at exit.
"""

import atexit
import contextlib
import logging
import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

try:
    import prometheus_client
    from prometheus_client import multiprocess
    from prometheus_client import registry as registries
except ImportError as error:
    raise ImportError(
        "tiered.contrib.prometheus needs an extra: pip install 'tiered[prometheus]'"
    ) from error

from tiered._api.cache import Cache
from tiered._base.call import Call
from tiered._engine.hooks import Observer
from tiered._engine.node import Node
from tiered.contrib._metrics import METRICS, Metric, measure

__all__ = ["instrument"]

_INTERVAL = 1.0
# Also held across a fork, so that no child inherits one of the client's locks from our threads.
_LOCK = threading.RLock()

Series = tuple[Metric, tuple[str, ...]]


def instrument(
    cache: Cache, *, registry: prometheus_client.CollectorRegistry | None = None
) -> None:
    """Export the cache's metrics, by default in the global registry.

    With PROMETHEUS_MULTIPROC_DIR they go to its files, which `MultiProcessCollector` reads.
    """
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    node = cache._node
    with _LOCK:
        if registry is None or directory:
            registry = prometheus_client.REGISTRY
        if (exporter := _EXPORTERS.get(registry)) is None:
            exporter = _Exporter()
            if not directory:
                registry.register(exporter)
            _EXPORTERS[registry] = exporter
        if node in exporter.written or node.closed:
            return
        exporter.written[node] = {}
    node.observe(_Feeder(node, exporter, directory))


class _Exporter(registries.Collector):
    """Adds differences to the client's own metrics, so caches with one prefix add up."""

    def __init__(self) -> None:
        # What each node has contributed so far.
        self.written: dict[Node, dict[Series, float]] = {}
        self._begin()

    def _begin(self) -> None:
        self._families: dict[Metric, Any] = {}
        for metric in METRICS:
            naming = (f"tiered_{metric.name}", metric.description, ("prefix", *metric.labels))
            self._families[metric] = (
                prometheus_client.Gauge(
                    *naming, unit=metric.unit, registry=None, multiprocess_mode="livesum"
                )
                if metric.level
                else prometheus_client.Counter(*naming, unit=metric.unit, registry=None)
            )

    def update(self, node: Node) -> None:
        with _LOCK:
            if (written := self.written.get(node)) is None:
                return
            closed = node.closed
            for metric, labels, value in measure(node):
                if value != (before := written.get((metric, labels))):
                    series = self._families[metric].labels(node.settings.prefix, *labels)
                    series.inc(value - (before or 0))
                    written[metric, labels] = value
            if closed:
                del self.written[node]

    def collect(self) -> Iterator[prometheus_client.Metric]:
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

    async def tend(self, call: Call) -> None:
        if self._directory and (now := self._node.clock()) >= self._due:
            self._due = now + _INTERVAL
            self._write()

    async def close(self, call: Call) -> None:
        self._write()

    def _write(self) -> None:
        try:
            self._exporter.update(self._node)
            if self._directory and os.name == "posix":
                _forget_the_dead(self._directory)
        except Exception as error:  # A full or missing directory is no outage of the cache.
            if not self._failed:
                self._failed = True
                message = f"Prometheus metrics could not be written: {error}"
                self._node.alerts.emit("metrics_failed", logging.ERROR, message)


def _forget_the_dead(directory: str) -> None:
    """Without a `child_exit` hook, a worker that was killed in an outage would stay in one."""
    for file in Path(directory).glob("gauge_livesum_*.db"):
        pid = file.stem.rpartition("_")[2]
        if pid.isdecimal() and not _is_running(int(pid)):
            with contextlib.suppress(FileNotFoundError):  # Another worker was quicker.
                multiprocess.mark_process_dead(pid, directory)  # type: ignore[no-untyped-call]


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, ProcessLookupError)
    return True


_EXPORTERS: weakref.WeakKeyDictionary[prometheus_client.CollectorRegistry, _Exporter] = (
    weakref.WeakKeyDictionary()
)


@atexit.register
def _write_at_exit() -> None:
    for exporter in list(_EXPORTERS.values()):
        for node in list(exporter.written):
            if node.started:
                with contextlib.suppress(OSError):
                    exporter.update(node)


def _in_child() -> None:
    _LOCK.release()
    for exporter in _EXPORTERS.values():
        exporter.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_in_child
    )
