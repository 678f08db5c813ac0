"""Tells operators how this node is doing."""

import math
import os
import socket

import msgspec

from tiered._base.budget import Budget
from tiered._core.node import Node
from tiered._fleet import messages
from tiered._fleet.audit import Auditor
from tiered._fleet.listing import Listing
from tiered._fleet.live_drill import LiveDrill
from tiered._fleet.messages import Report
from tiered._fleet.profiles import Profiler
from tiered._guard.guard import BloomGuard

# Seconds between reports: while the figures change, and while they do not.
INTERVAL = 1.0
IDLE_INTERVAL = 3.0
# A node whose report is older than this counts as lost.
LIFETIME = 8.0
# How long the last report stays in Redis: of a node that fell silent, and of one that closed.
# In a node's first minute it is less, down to a tenth, so that short-lived ones do not pile up.
KEPT_IF_LOST, KEPT_IF_LEFT = 1800.0, 300.0
PROFILE_INTERVAL = 60.0
# The log has only a node's id. A writer also stores its name, for longer than its reports last.
NAME_LIFETIME = 6 * 3600.0
_NAME_INTERVAL = 600.0


class Reporter:
    """One for each process. A post that fails is not retried before the next is due."""

    def __init__(self, node: Node, auditor: Auditor) -> None:
        self._node = node
        self._auditor = auditor
        self._host, self._pid = socket.gethostname(), os.getpid()
        self.id = node.remote.node_id.hex()
        self.name = node.settings.node_name or f"{self._host}:{self._pid}"
        self._started = node.clock.now()
        self._left = False
        self._last: Report | None = None
        self._looked_at = self._posted_at = self._profile_at = -math.inf
        self._named_at = -math.inf
        # Whether it has written to the log since it last stored its name.
        self.wrote = False
        self.listing = Listing(node.spaces)
        self._profiler = Profiler(node.settings)
        self._posted_digest = ""

    def hurry(self) -> None:
        """An operator is waiting for the next report."""
        self._looked_at = self._posted_at = -math.inf

    def repeat(self) -> None:
        """Post everything again, since Redis may have lost it."""
        self._looked_at = self._posted_at = self._profile_at = self._named_at = -math.inf

    async def post(self, budget: Budget, drill: LiveDrill | None) -> None:
        """Post what is due."""
        node, profiler = self._node, self._profiler
        now, store = node.clock.now(), node.remote.store
        await self._store_name(budget)
        if self._left or now < self._looked_at + INTERVAL:
            return
        self._looked_at = now
        report = self._report(drill)
        pause = PROFILE_INTERVAL if profiler.digest == self._posted_digest else 0
        if now >= self._profile_at + pause:
            name = messages.profile_blob(profiler.digest)
            self._profile_at, self._posted_digest = now, profiler.digest
            await store.put_blob(budget, name, profiler.packed, 3 * PROFILE_INTERVAL)
        if report != self._last or now >= self._posted_at + IDLE_INTERVAL:
            self._last, self._posted_at = report, now
            await self._put(budget, report, KEPT_IF_LOST)

    async def leave(self, budget: Budget) -> None:
        """Post the last report."""
        self._left = True
        await self._store_name(budget)
        if self._last is not None:
            last = msgspec.structs.replace(self._report(None), state=messages.LEFT, cause=None)
            await self._put(budget, last, KEPT_IF_LEFT)

    async def _put(self, budget: Budget, report: Report, kept: float) -> None:
        clock = self._node.clock
        kept *= min(max((clock.now() - self._started) / 60, 0.1), 1)
        dated = msgspec.structs.replace(report, time=clock.now() + clock.offset, kept=kept)
        await self._node.remote.store.put_report(budget, self.id, messages.pack(dated), kept)

    async def _store_name(self, budget: Budget) -> None:
        now = self._node.clock.now()
        if self.wrote and now > self._named_at + _NAME_INTERVAL:
            self._named_at, self.wrote = now, False
            blob, name = messages.name_blob(self.id), self.name.encode(errors="replace")
            await self._node.remote.store.put_blob(budget, blob, name, NAME_LIFETIME)

    def _report(self, drill: LiveDrill | None) -> Report:
        node, health = self._node, self._node.report()
        spaces, stats, unlisted = self.listing.take()
        alike = self._profiler.describe(spaces)
        shares, findings = self._auditor.shares, self._auditor.findings
        stale = {name: list(findings[name]) for name in stats if name in findings}
        return Report(
            id=self.id,
            name=self.name,
            host=self._host,
            pid=self._pid,
            state=health.state,
            cause=health.cause,
            lag=max(node.log.head - node.log.cursor.position, 0),
            pending=health.pending,
            allow_drills=node.settings.allow_drills,
            drill=drill.id if drill and drill.isolated else None,
            latency=drill.take_latency() if drill else None,
            bypassed=[space.name for space in spaces if space.bypassed],
            guarded=[
                space.name
                for space in spaces
                if isinstance(space.guard, BloomGuard) and space.guard.replicas.current
            ],
            profile=self._profiler.digest,
            stats=stats,
            unlisted=unlisted,
            alike=alike,
            auditing={name: share for name in stats if (share := shares.get(name))},
            stale_keys={name: [text for text, _ in each] for name, each in stale.items()},
            stale_times={name: [time for _, time in each] for name, each in stale.items()},
        )
