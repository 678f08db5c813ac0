"""Gets the node a replica and keeps it young, in a flow that runs only while there is work.

A node prefers, in this order: the snapshot in Redis, a fresh one from a node that has a replica,
another node's build, its own.
"""

from __future__ import annotations

import contextlib
import logging
import math
from typing import TYPE_CHECKING

from tiered._base.call import Busy
from tiered._base.runtime import Runtime
from tiered._bloom.filter import BloomFilter
from tiered._config.urls import redact_text
from tiered._engine.flows.write import notify
from tiered._engine.guard.replica import WANTED, Build, Replica
from tiered._engine.guard.snapshots import Manifest, Snapshots
from tiered._engine.guard.turn import Turn

if TYPE_CHECKING:
    from tiered._engine.guard.guard import BloomGuard

# How long other nodes get to start on an upload, and how often a waiting node looks again.
_GRACE = 0.5
_POLL = 0.25
# Builds that fail, or whose result is soon lost, are spaced out to spare the origin.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 60.0
_SHORTEST_KEEP, _LONGEST_KEEP = 60.0, 86_400.0


class Order:
    """A call of `rebuild()`. The outcome says whether the fleet was told."""

    outcome: bool | Exception | None = None


class Upkeep:
    def __init__(self, guard: BloomGuard) -> None:
        self._guard = guard
        self._node = guard.node
        keep = guard.settings.rebuild_every or math.inf
        self._snapshots = Snapshots(guard.space, min(max(keep, _SHORTEST_KEEP), _LONGEST_KEEP))
        self.turn = Turn(guard.space)
        self.orders: list[Order] = []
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
        self._capacity = guard.settings.capacity
        # The last check for saturation: of which build, after how many adds, and its verdict.
        self._surveyed = ("", 0, False)

    def forgive(self) -> None:
        """Let the next build begin without a pause."""
        self._pause = 0.0

    def start(self) -> None:
        node = self._node
        with node.lock:
            if self.running or not self._has_work():
                return
            self.running = True
        try:
            node.host.start("bloom", self._run)
        except RuntimeError:  # No thread is to be had; the next heartbeat tries again.
            self.running = False

    def _has_work(self) -> bool:
        if self._node.closed:
            return False
        wanted = self.wanted_at or self._needs_another(self._guard.current)
        return bool(self.orders or (wanted and not self._node.breaker.down))

    def _needs_another(self, replica: Replica | None) -> bool:
        return replica is None or self._overdue(replica.build) or self._saturated(replica)

    def _overdue(self, build: Build) -> bool:
        return self.age(build) >= (self._guard.settings.rebuild_every or math.inf)

    def age(self, build: Build) -> float:
        return max(self._node.log_time() - build.ended, 0.0)

    def _saturated(self, replica: Replica) -> bool:
        bloom = replica.filter
        assert bloom is not None
        build, added, verdict = self._surveyed
        if build != replica.build.id or abs(replica.added - added) > bloom.capacity // 500:
            verdict = bloom.estimated_error_rate > self._guard.settings.error_rate
            self._surveyed = replica.build.id, replica.added, verdict
        return verdict

    async def _run(self, runtime: Runtime) -> None:
        guard, node = self._guard, self._node
        try:
            while True:
                with node.lock:
                    if not self._has_work():
                        return
                    news, orders = guard.news, self.orders[:]
                if pause := await self._step_safely(runtime, orders):
                    await runtime.wait(news, pause)
        finally:
            self.running = False

    async def _step_safely(self, runtime: Runtime, orders: list[Order]) -> float:
        guard, node = self._guard, self._node
        try:
            try:
                return await self._step(runtime, orders)
            finally:
                with node.lock:
                    if guard.draft:
                        guard.draft.void, guard.draft = True, None
                with contextlib.suppress(Busy):
                    await self.turn.release(node.call(runtime))
        except Busy:
            self._settle(orders, False)
        except Exception as error:
            # A database's error may quote its URL.
            self.error = redact_text(f"{type(error).__name__}: {error}")
            message = f"building the Bloom filter from keys() failed with {self.error}"
            node.alerts.emit("bloom_failed", logging.ERROR, message, guard.space.name)
            self._settle(orders, error)
        return _POLL

    async def _step(self, runtime: Runtime, orders: list[Order]) -> float:
        """Returns the pause before the next step."""
        guard, node = self._guard, self._node
        if not await node.keeper.catch_up(node.call(runtime)):
            raise Busy
        if guard.owes_a_clear():
            return _POLL
        current = guard.current
        if orders:
            await self.turn.take(node.call(runtime), by_force=True)
            await self._build(runtime, orders)
            return 0
        if current and self.wanted_at:
            await self._share(runtime, current)
            return 0
        self.wanted_at = 0
        manifest = await self._snapshots.manifest(runtime)
        if manifest and self._promising(manifest):
            await self._load(runtime, manifest)
            return 0
        if pause := await self._hold_back(runtime, manifest):
            return pause
        if not await self.turn.take(node.call(runtime)):
            return _POLL
        # Whoever had the turn may have finished just after the first look.
        if await self._snapshots.manifest(runtime) == manifest:
            await self._build(runtime, [])
        return 0

    def _promising(self, manifest: Manifest) -> bool:
        current = self._guard.current
        return (
            manifest != self._unusable
            and manifest.cursor.epoch == self._node.follower.cursor.epoch
            and self._guard.may_use(manifest.build)
            and (current is None or manifest.build.began > current.build.began)
        )

    async def _hold_back(self, runtime: Runtime, manifest: Manifest | None) -> float:
        """How long to wait before this node builds."""
        guard, node = self._guard, self._node
        # A node with a replica has announced it in the log, and a clear voids all replicas alike.
        cleared = manifest and not guard.may_use(manifest.build)
        others_may_have = not guard.current and node.follower.cursor.position and not cleared
        if others_may_have and self._asked_at is None:
            await notify(node, node.call(runtime), guard.space.name, WANTED)
            self._asked_at = node.clock()
        asked = -math.inf if self._asked_at is None else self._asked_at
        return max(max(asked + _GRACE, self._tried_at + self._pause) - node.clock(), 0)

    async def _load(self, runtime: Runtime, manifest: Manifest) -> None:
        guard = self._guard
        with self._node.lock:
            draft = guard.open_draft(manifest.build)
            draft.void |= manifest.cursor.epoch != self._node.follower.cursor.epoch
        if not (await self._snapshots.load(runtime, manifest, draft) and self._install(draft)):
            self._unusable = manifest

    async def _share(self, runtime: Runtime, replica: Replica) -> None:
        node = self._node
        wanted_at = self.wanted_at
        if await self.turn.take(node.call(runtime)):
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

    async def _build(self, runtime: Runtime, orders: list[Order]) -> None:
        node, outdated = self._node, self._guard.current
        if orders or node.clock() - self._tried_at > 2 * _LONGEST_PAUSE:
            self.forgive()
        self._pause = min(self._pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
        try:
            draft = await self._fill(runtime, self._next_capacity(outdated))
        finally:
            self._tried_at = node.clock()
        if draft.void:
            return
        if outdated and self._overdue(outdated.build):
            self.forgive()
        try:
            saved = await self._snapshots.save(runtime, draft)
        except Busy:
            saved = None
        if not self._install(draft):
            return
        self.builds += 1
        try:
            # Without a snapshot, an announcement has every other node build and announce in turn.
            if saved or orders:
                await self._announce(runtime, draft)
        except Busy:
            saved = None
            raise
        finally:
            if saved is None:  # Shared once Redis is back.
                self.wanted_at = draft.build.began + 1
        self._settle(orders, True)

    async def _fill(self, runtime: Runtime, capacity: int) -> Replica:
        guard, node = self._guard, self._node
        while True:
            bloom = BloomFilter(capacity, guard.settings.error_rate)
            with node.lock:
                build = Build(node.new_mark().hex(), node.follower.cursor.position)
                draft = guard.open_draft(build)
                draft.attach(bloom)
            keys = 0 if draft.void else await guard.source.scan(runtime, draft)
            if draft.void or keys <= capacity:
                draft.build = Build(build.id, build.began, node.log_time(), keys)
                return draft
            message = f"{keys:,} keys pass the Bloom capacity of {capacity:,}: reading them again"
            node.alerts.emit("bloom_grown", logging.WARNING, message, guard.space.name)
            capacity = self._capacity = keys * 3 // 2

    def _next_capacity(self, outdated: Replica | None) -> int:
        """Twice the room after saturation, but not without end for keys that come and go."""
        least = self._guard.settings.capacity
        if outdated is None:
            return max(least, self._capacity)
        wanted = self._capacity * (2 if self._saturated(outdated) else 1)
        return max(least, min(wanted, 4 * max(least, outdated.build.keys)))

    def _install(self, draft: Replica) -> bool:
        assert draft.filter is not None
        self._capacity, self._asked_at, self.error = draft.filter.capacity, None, None
        return self._guard.install(draft)

    async def _announce(self, runtime: Runtime, replica: Replica) -> None:
        node = self._node
        await notify(node, node.call(runtime), self._guard.space.name, replica.build.notice)

    def _settle(self, orders: list[Order], outcome: bool | Exception) -> None:
        if orders:
            with self._node.lock:
                for order in orders:
                    order.outcome = outcome
                self.orders = [order for order in self.orders if order.outcome is None]
            self._guard.tell()
