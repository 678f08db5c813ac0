"""Loads, builds and rebuilds the node's filter, on a thread that runs only while there is work.

A node that needs a filter first tries the snapshot in Redis. If that is unusable, it asks the nodes
that have a replica to upload a new one. Failing that, it waits for the node that holds the build
lease, or takes the lease and builds the filter itself.
"""

import contextlib
import logging
import math

from tiered._base.budget import NoReply
from tiered._base.runtime import Runtime
from tiered._bloom.filter import BloomFilter
from tiered._config.settings import Bloom
from tiered._config.urls import redact_text
from tiered._core.node import Node
from tiered._guard.build_lease import BuildLease
from tiered._guard.replica import WANTED, Build, Replica
from tiered._guard.replicas import Replicas
from tiered._guard.snapshots import Manifest, Snapshots
from tiered._guard.source import Source

# How long other nodes get to start on an upload, and how often a waiting node looks again.
_GRACE = 0.5
_POLL = 0.25
# Builds that fail, or that soon turn void, back off to spare the database.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 60.0
_SHORTEST_KEEP, _LONGEST_KEEP = 60.0, 86_400.0


class RebuildCall:
    """A call of `rebuild()`. The outcome says whether the fleet was told."""

    outcome: bool | Exception | None = None


class Upkeep:
    def __init__(
        self, node: Node, namespace: str, settings: Bloom, replicas: Replicas, source: Source
    ) -> None:
        self._node = node
        self._namespace = namespace
        self._settings = settings
        self._replicas = replicas
        self._source = source
        self._lifetime = float(settings.rebuild_every or math.inf)  # type: ignore[arg-type]
        keep = min(max(self._lifetime, _SHORTEST_KEEP), _LONGEST_KEEP)
        self._snapshots = Snapshots(node, namespace, keep)
        self.lease = BuildLease(node, namespace)
        self.orders: list[RebuildCall] = []
        # The log position at which a snapshot was asked for, or 0.
        self.wanted_at = 0
        self.builds = 0
        self.error: str | None = None
        self.running = False
        # When this node asked the others for a snapshot, and the one that it could not load.
        self._asked_at: float | None = None
        self._unusable: Manifest | None = None
        self._pause = 0.0
        self._tried_at = -math.inf
        self._capacity = self._settings.capacity

    def reset_backoff(self) -> None:
        """Let the next build begin without a pause."""
        self._pause = 0.0

    def order(self, order: RebuildCall) -> None:
        self._node.pulse.start()
        with self._node.spaces.lock:
            self.orders.append(order)
        self._replicas.wake_waiters()

    def start(self) -> None:
        node = self._node
        with node.spaces.lock:
            if self.running or not self._has_work():
                return
            self.running = True
        if not node.host.start("bloom", self._run):  # The next heartbeat tries again.
            self.running = False

    async def step_here(self, runtime: Runtime) -> None:
        """For a caller that waits for the filter in a process that can have no threads."""
        if not (self._node.pulse.started or self.running) and self._has_work():
            await self._step_safely(runtime, self.orders[:])

    def _has_work(self) -> bool:
        if self._node.health.closed:
            return False
        wanted = self.wanted_at or self._needs_another(self._replicas.current)
        return bool(self.orders or (wanted and not self._node.health.down))

    def _needs_another(self, replica: Replica | None) -> bool:
        if replica is None:
            return True
        return self._overdue(replica.build) or replica.is_saturated(self._settings.error_rate)

    def _overdue(self, build: Build) -> bool:
        return self.age(build) >= self._lifetime

    def age(self, build: Build) -> float:
        return max(self._node.clock.log_time() - build.ended, 0.0)

    async def _run(self, runtime: Runtime) -> None:
        replicas, node = self._replicas, self._node
        try:
            while True:
                with node.spaces.lock:
                    if not self._has_work():
                        return
                    news, orders = replicas.news, self.orders[:]
                if pause := await self._step_safely(runtime, orders):
                    await runtime.wait(news, pause)
        finally:
            self.running = False

    async def _step_safely(self, runtime: Runtime, orders: list[RebuildCall]) -> float:
        replicas, node = self._replicas, self._node
        try:
            try:
                return await self._step(runtime, orders)
            finally:
                replicas.close_draft()
                with contextlib.suppress(NoReply):
                    await self.lease.release(node.remote.budget(runtime))
        except NoReply:
            self._settle(orders, False)
        except Exception as error:
            # A database's error may quote its URL.
            self.error = redact_text(f"{type(error).__name__}: {error}")
            message = f"building the Bloom filter from keys() failed with {self.error}"
            node.alerts.emit("bloom_failed", logging.ERROR, message, self._namespace)
            self._settle(orders, error)
        return _POLL

    async def _step(self, runtime: Runtime, orders: list[RebuildCall]) -> float:
        """Returns the pause before the next step."""
        replicas, node = self._replicas, self._node
        if not await node.pulse.catch_up(node.remote.budget(runtime)):
            raise NoReply
        if replicas.has_queued_clear():
            return _POLL
        current = replicas.current
        if orders:
            await self.lease.take(node.remote.budget(runtime), by_force=True)
            await self._build(runtime, orders)
            return 0
        if current and self.wanted_at:
            await self._share(runtime, current)
            return 0
        self.wanted_at = 0
        manifest = await self._snapshots.manifest(runtime)
        if manifest and self._is_worth_loading(manifest):
            await self._load(runtime, manifest)
            return 0
        if pause := await self._delay_before_build(runtime, manifest):
            return pause
        if not await self.lease.take(node.remote.budget(runtime)):
            return _POLL
        # The last holder of the lease may have stored a snapshot since the manifest was read.
        if await self._snapshots.manifest(runtime) == manifest:
            await self._build(runtime, [])
        return 0

    def _is_worth_loading(self, manifest: Manifest) -> bool:
        current = self._replicas.current
        return (
            manifest != self._unusable
            and manifest.cursor.epoch == self._node.log.cursor.epoch
            and self._replicas.may_use(manifest.build)
            and (current is None or manifest.build.began > current.build.began)
        )

    async def _delay_before_build(self, runtime: Runtime, manifest: Manifest | None) -> float:
        """How long to wait before this node builds."""
        replicas, node = self._replicas, self._node
        # No other node has a replica if the log is empty (a build is announced there), or after a
        # clear, which voids them all.
        cleared = manifest and not replicas.may_use(manifest.build)
        logged = (
            node.log.cursor.position > node.log.floors.start
            or node.log.floors.base < node.log.floors.start
        )
        others_may_have = not replicas.current and logged and not cleared
        if others_may_have and self._asked_at is None:
            await node.writer.notify(node.remote.budget(runtime), self._namespace, WANTED)
            self._asked_at = node.clock.now()
        asked = -math.inf if self._asked_at is None else self._asked_at
        return max(max(asked + _GRACE, self._tried_at + self._pause) - node.clock.now(), 0)

    async def _load(self, runtime: Runtime, manifest: Manifest) -> None:
        replicas = self._replicas
        with self._node.spaces.lock:
            draft = replicas.open_draft(manifest.build)
            draft.void |= manifest.cursor.epoch != self._node.log.cursor.epoch
        if not (await self._snapshots.load(runtime, manifest, draft) and self._install(draft)):
            self._unusable = manifest

    async def _share(self, runtime: Runtime, replica: Replica) -> None:
        """Upload this node's replica for a node that asked, unless another already has."""
        node = self._node
        wanted_at = self.wanted_at
        if await self.lease.take(node.remote.budget(runtime)):
            manifest = await self._snapshots.manifest(runtime)
            answered = (
                manifest
                and manifest.build == replica.build
                and manifest.cursor.position >= wanted_at
            )
            if not answered and await self._snapshots.save(runtime, replica):
                await self._announce(runtime, replica)
        if self.wanted_at == wanted_at:
            self.wanted_at = 0

    async def _build(self, runtime: Runtime, orders: list[RebuildCall]) -> None:
        node, outdated = self._node, self._replicas.current
        if orders or node.clock.now() - self._tried_at > 2 * _LONGEST_PAUSE:
            self.reset_backoff()
        self._pause = min(self._pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
        try:
            draft = await self._fill(runtime, self._next_capacity(outdated))
        finally:
            self._tried_at = node.clock.now()
        if draft.void:
            return
        if outdated and self._overdue(outdated.build):
            self.reset_backoff()
        try:
            saved = await self._snapshots.save(runtime, draft)
        except NoReply:
            saved = None
        if not self._install(draft):
            return
        self.builds += 1
        try:
            # Announcing with no snapshot would make every other node build and announce in turn.
            if saved or orders:
                await self._announce(runtime, draft)
        except NoReply:
            saved = None
            raise
        finally:
            if saved is None:  # Redis did not answer, so the upload is repeated later.
                self.wanted_at = draft.build.began + 1
        self._settle(orders, True)

    async def _fill(self, runtime: Runtime, capacity: int) -> Replica:
        replicas, node = self._replicas, self._node
        while True:
            bloom = BloomFilter(capacity, self._settings.error_rate)
            with node.spaces.lock:
                build = Build(node.remote.new_event_id().hex(), node.log.cursor.position)
                draft = replicas.open_draft(build)
                draft.attach(bloom)
            keys = 0 if draft.void else await self._source.scan(runtime, draft)
            if draft.void or keys <= capacity:
                draft.build = Build(build.id, build.began, node.clock.log_time(), keys)
                return draft
            message = f"{keys:,} keys pass the Bloom capacity of {capacity:,}: reading them again"
            node.alerts.emit("bloom_grown", logging.WARNING, message, self._namespace)
            capacity = self._capacity = keys * 3 // 2

    def _next_capacity(self, outdated: Replica | None) -> int:
        """Doubles after saturation, up to four times the keys that the last build found."""
        least = self._settings.capacity
        if outdated is None:
            return max(least, self._capacity)
        wanted = self._capacity * (2 if outdated.is_saturated(self._settings.error_rate) else 1)
        return max(least, min(wanted, 4 * max(least, outdated.build.keys)))

    def _install(self, draft: Replica) -> bool:
        assert draft.filter is not None
        self._capacity, self._asked_at, self.error = draft.filter.capacity, None, None
        return self._replicas.install(draft)

    async def _announce(self, runtime: Runtime, replica: Replica) -> None:
        node = self._node
        await node.writer.notify(node.remote.budget(runtime), self._namespace, replica.build.notice)

    def _settle(self, orders: list[RebuildCall], outcome: bool | Exception) -> None:
        if orders:
            with self._node.spaces.lock:
                for order in orders:
                    order.outcome = outcome
                self.orders = [order for order in self.orders if order.outcome is None]
            self._replicas.wake_waiters()
