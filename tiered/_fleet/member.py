"""A node as one of a fleet: it reports how it is doing, and obeys an operator's timed orders.

A command that fails here is tried again later, and never starts an outage.
"""

import math

from tiered._base.budget import Budget, NoReply
from tiered._core.hooks import Observer
from tiered._core.node import Node
from tiered._fleet import messages
from tiered._fleet.answers import Answers
from tiered._fleet.audit import Auditor
from tiered._fleet.messages import Audit, Bypass, Drill, Orders
from tiered._fleet.orders import TimedOrders
from tiered._fleet.rehearsal import Rehearsal
from tiered._fleet.reporter import INTERVAL, Reporter
from tiered._store.events import Change, Kind


class Member(Observer):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._auditor = Auditor(node)
        node.observe(self._auditor)
        self._reporter = Reporter(node, self._auditor)
        self._answers = Answers(node, self._reporter)
        self._bypasses = TimedOrders[Bypass](node, "bypass", lambda s, on: s.bypass(on is not None))
        self._audits = TimedOrders[Audit](node, "audit", self._auditor.obey)
        self._rehearsal: Rehearsal | None = None
        self._last_drill = ""
        # When to read the orders. The log says when they change, so they are not polled.
        self._read_at = -math.inf

    def opened(self, namespace: str) -> None:
        if space := self._node.spaces.get(namespace):
            self._bypasses.apply_to(space)
            self._audits.apply_to(space)

    def changed(self, change: Change, position: int | None) -> None:
        if position is None:
            self._reporter.wrote = True
        elif change.kind is Kind.NOTICE and not change.namespace:
            for name in change.names:
                if name == messages.ORDERS:
                    self._read_at = -math.inf
                    self._node.pulse.nudge()
                elif name.startswith(messages.QUESTION):
                    self._answers.expect(name)

    def rejoined(self) -> None:
        self._read_at = -math.inf
        self._reporter.repeat()

    async def before_trust(self, budget: Budget) -> None:
        """So that a node which starts during a bypass serves nothing from the cache first."""
        if self._node.clock.now() >= self._read_at:
            await self._read_orders(budget)

    async def tend(self, budget: Budget) -> None:
        node = self._node
        self._advance()
        rehearsal = self._rehearsal
        cut_by = rehearsal.id if rehearsal and rehearsal.isolated else None
        if cut_by:
            # It hears no notices now, and the drill may be called off.
            await self._read_orders(budget)
            await self._reporter.post(budget, cut_by)
        elif node.health.isolation is not None or (node.health.down and not node.listener.refusal):
            return
        elif node.clock.now() >= self._read_at:
            await self._read_orders(budget)
        elif rehearsal and rehearsal.unposted:
            await rehearsal.post(budget)
        else:
            await self._reporter.post(budget, None)

    async def close(self, budget: Budget) -> None:
        rehearsal = self._rehearsal
        reachable = not self._node.health.down or (rehearsal and rehearsal.isolated)
        if rehearsal:
            rehearsal.advance(last=True)
        if reachable:
            await self._reporter.leave(budget)
            if rehearsal and rehearsal.unposted:
                await rehearsal.post(budget)

    async def exiting(self, budget: Budget) -> None:
        """Or else the node would count as lost."""
        if self._node.pulse.started:
            await self._reporter.leave(budget)

    def after_fork(self) -> None:
        self._reporter = Reporter(self._node, self._auditor)
        self._answers = Answers(self._node, self._reporter)
        self._read_at = -math.inf
        if rehearsal := self._rehearsal:
            self._rehearsal = None
            rehearsal.abandon()

    def _advance(self) -> None:
        self._bypasses.enforce()
        self._audits.enforce()
        if rehearsal := self._rehearsal:
            rehearsal.advance()
            if rehearsal.over:
                self._rehearsal = None

    async def _read_orders(self, budget: Budget) -> None:
        node = self._node
        self._read_at = math.inf  # Before the read: a notice that comes during it still counts.
        try:
            data = await node.remote.store.get_blob(budget, messages.ORDERS)
        except NoReply:
            self._read_at = min(self._read_at, node.clock.now() + INTERVAL)
            return
        if orders := messages.unpack(data, Orders):
            self._bypasses.obey(orders.bypasses)
            self._audits.obey(orders.audits)
            self._reporter.listing.watch([*orders.bypasses, *orders.audits])
            if orders.drill:
                self._join_drill(orders.drill)
            self._advance()
            if node.health.isolation is None:
                self._reporter.hurry()

    def _join_drill(self, drill: Drill) -> None:
        node, rehearsal = self._node, self._rehearsal
        if rehearsal and (drill.called_off or drill.id != rehearsal.id):
            rehearsal.call_off()
        if drill.id == self._last_drill:
            return
        self._last_drill = drill.id
        if node.settings.allow_drills and self._reporter.id in drill.nodes and not drill.called_off:
            if rehearsal:
                rehearsal.advance(last=True)
            self._rehearsal = Rehearsal(node, drill, self._reporter.name)
