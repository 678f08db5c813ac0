"""One cache in one process: the wiring of its parts, and its fork and close."""

import contextlib
import threading

from tiered._base import forks
from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import Runtime, Signal
from tiered._config.settings import CacheSettings, NamespaceSettings
from tiered._core import context, frameworks
from tiered._core.consistency import RUNNING
from tiered._core.health import Health
from tiered._core.hooks import Observer
from tiered._core.host import Host
from tiered._core.loops.heartbeat import Heartbeat
from tiered._core.loops.listener import Listener
from tiered._core.loops.recheck import Recheck
from tiered._core.parts import Services
from tiered._core.reading.read import Reader
from tiered._core.space import Space
from tiered._core.writing.edits import Edits
from tiered._core.writing.retries import Retries
from tiered._core.writing.sender import Sender
from tiered._core.writing.writer import Writer
from tiered._store.memory.clock import may_be_faked, wall_time
from tiered._store.protocol import Store


class Node(Services):
    def __init__(self, settings: CacheSettings, store: Store, host: Host) -> None:
        super().__init__(settings, store, host, self._launch, lambda: self.heartbeat.step_here())
        self.listener = Listener(self)
        self.sender = sender = Sender(self)
        self.retries = Retries(self, sender)
        self.writer = Writer(self, sender, self.retries)
        self.edits = Edits(self, sender, self.writer)
        self.heartbeat: Heartbeat = Heartbeat(self, self.listener, self.retries)
        self.readers: dict[str, Reader] = {}
        self.stopped = Signal()
        self._running = threading.Lock()
        self.observers.all = self.leases, _Imports(self), Recheck(self, self.writer)
        store.on_oversize = self._count_oversize

    def new_space(self, name: str, settings: NamespaceSettings) -> Space:
        """Make a namespace's state. The node does not use it until `add_space`."""
        entries = 0 if settings.tiers == "redis" else settings.local_size
        local = self.spaces.new_tier(entries, settings.local_bytes)
        prefix, chance = self.remote.entry_prefix(name), self.host.random
        enabled, secrets = self.settings.enabled, self.settings.secret or ()
        return Space(name, prefix, settings, local, self.alerts, chance, secrets, enabled=enabled)

    def add_space(self, space: Space) -> bool:
        """False if one of that name is there already."""
        forks.check()
        with self.spaces.lock:
            if space.name in self.readers:
                return False
            self.spaces.add(space)
            if vary_by := space.settings.vary_by:
                self.spaces.contexts[context.label_of(space.prefix)] = vary_by
            self.readers[space.name] = Reader(self, space)
            for observer in self.observers.all:
                observer.opened(space.name)
            if space.guard:
                self.observe(space.guard)
            return True

    def observe(self, observer: Observer) -> None:
        forks.check()
        with self.spaces.lock:
            self.observers.all += (observer,)

    def unobserve(self, observer: Observer) -> None:
        forks.check()
        with self.spaces.lock:
            self.observers.all = tuple(each for each in self.observers.all if each is not observer)

    def report(self) -> Health:
        self.pulse.start()
        state = self.health.state()
        cause = None if state == "ok" else self.health.cause
        return Health(state, cause, len(self.queue.pending))

    def isolate(self, cause: str | None) -> None:
        self.health.isolate(cause)
        self.pulse.nudge(even_in_outage=True)

    async def close(self, runtime: Runtime) -> None:
        forks.check()
        first = self.health.begin_closing()
        if not self.pulse.has_started():
            if first:
                await self._shut_down(runtime)
            return
        self.pulse.nudge(even_in_outage=True)
        # The heartbeat may be under way, and then makes the last attempt.
        timeout = self.settings.redis_timeout
        if await runtime.wait(self.stopped, timeout * (3 if self.queue.outstanding else 1)):
            await runtime.wait(self.listener.stopped, timeout / 5)

    def after_fork(self, *, prepared: bool) -> None:
        """The child keeps the parent's entries and cursor, and catches up on its first call.

        That is, unless the fork caught another thread half-way through changing them.
        """
        torn = forks.reset(self.spaces.lock) and not prepared
        self.stopped = Signal()
        self._running = threading.Lock()
        self.host.after_fork()
        self.clock.after_fork()
        self.remote.rename()
        self.remote.store.after_fork()
        for part in self.alerts, self.health, self.pulse, self.listener, self.sender.gatherer:
            part.after_fork()
        self.spaces.after_fork(torn=torn)
        self.queue.after_fork()
        if torn:
            self.log.lose_place()
        for reader in self.readers.values():
            reader.restage()
        for observer in self.observers.all:
            observer.after_fork()

    def notice_imports(self) -> None:
        """Work with the frameworks and the test clocks that the program has imported so far."""
        frameworks.follow_requests()
        if may_be_faked() and getattr(self.remote.store, "clock", None) is wall_time:
            self.clock.follow(wall_time)

    def _count_oversize(self, name: bytes) -> None:
        for space in self.spaces.all():
            if name.startswith(space.prefix):
                space.refuse_oversize()

    def _launch(self) -> bool:
        RUNNING.add(self.check)
        self.notice_imports()
        return self.host.start("heartbeat", self._run)

    async def _run(self, runtime: Runtime) -> None:
        if not self._running.acquire(blocking=False):
            return  # An interrupted launch has been made again.
        try:
            try:
                # If this fails, heartbeats still keep the promises.
                self.host.start("listener", self.listener.run)
                await self.heartbeat.run(runtime)
            finally:
                await self._shut_down(runtime)
        finally:
            self.stopped.fire()

    async def _shut_down(self, runtime: Runtime) -> None:
        self.health.begin_closing()
        RUNNING.discard(self.check)
        self.listener.stop()
        try:
            await self.retries.flush(runtime)
            self.retries.alert("when the cache was closed")
            budget = self.remote.budget(runtime)
            if not self.health.down:
                with contextlib.suppress(NoReply):
                    await self.leases.renew(budget)
                # Until an event is published, only its writer could resend it after a failover.
                with contextlib.suppress(NoReply):
                    await self.remote.store.flush(budget)
            for observer in self.observers.all:
                with contextlib.suppress(NoReply):
                    await observer.close(budget)
        finally:
            self.health.finish_closing()
            with self.spaces.lock:
                for space in self.spaces.all():
                    space.local.clear()
                    space.local.sweep(everything=True)
            self.remote.store.close()


class _Imports(Observer):
    """For what is imported after the node's first use."""

    def __init__(self, node: Node) -> None:
        self._node = node

    async def tend(self, budget: Budget) -> None:
        self._node.notice_imports()
