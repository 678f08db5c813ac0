"""The services that a node's read path, write path and background loops all build on."""

from collections.abc import Callable

from tiered._config.settings import CacheSettings
from tiered._core.alerts import Alerts
from tiered._core.clock import Clock
from tiered._core.coherence.log import Log
from tiered._core.coherence.lookups import FloorLookups
from tiered._core.coherence.write_queue import WriteQueue
from tiered._core.consistency import LogCheck
from tiered._core.health import NodeHealth
from tiered._core.hooks import Observers
from tiered._core.host import Host
from tiered._core.leases import Leases
from tiered._core.loads import LOADING
from tiered._core.pulse import Pulse
from tiered._core.remote import Remote
from tiered._core.spaces import Spaces
from tiered._store.protocol import Store


class Services:
    """Each depends only on those above it."""

    def __init__(
        self,
        settings: CacheSettings,
        store: Store,
        host: Host,
        launch: Callable[[], bool],
        step_here: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.host = host
        self.clock = clock = Clock(host.clock)
        self.alerts = alerts = Alerts(settings.on_event)
        self.observers = observers = Observers()
        self.remote = remote = Remote(store, settings.redis_timeout, host.random)
        window, recovery = settings.coherence_window, settings.recovery
        self.health = health = NodeHealth(clock, alerts, window, recovery)
        self.pulse = pulse = Pulse(clock, health, remote, launch, step_here)
        self.spaces = spaces = Spaces(clock, health, settings.total_local_bytes, LOADING.get)
        self.leases = Leases(remote, clock, health, pulse)
        self.queue = queue = WriteQueue(spaces, observers, pulse)
        self.log = log = Log(remote, spaces, queue, health, observers, alerts)
        self.lookups = FloorLookups(remote, spaces, log)
        self.check = LogCheck(spaces, remote, log, health, pulse)


class Part:
    """A part of a node, with the services as its own attributes."""

    def __init__(self, node: Services) -> None:
        self._host = node.host
        self._clock = node.clock
        self._remote = node.remote
        self._health = node.health
        self._pulse = node.pulse
        self._spaces = node.spaces
        self._lock = node.spaces.lock
        self._history = node.spaces.history
        self._leases = node.leases
        self._queue = node.queue
        self._log = node.log
        self._lookups = node.lookups
        self._check = node.check
