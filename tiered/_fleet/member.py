"""A node's duties in a fleet: it reports its state, and obeys an operator's timed orders.

A command that fails here is tried again later, and never starts an outage.
"""

import math

from tiered._base.budget import Budget, NoReply
from tiered._core.hooks import Observer
from tiered._core.node import Node
from tiered._fleet import messages
from tiered._fleet.answers import Answers
from tiered._fleet.audit import Auditor
from tiered._fleet.live_drill import LiveDrill
from tiered._fleet.messages import Audit, Bypass, Drill, Orders
from tiered._fleet.orders import TimedOrders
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
        self._live_drill: LiveDrill | None = None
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
        live_drill = self._live_drill
        cut_by = live_drill.id if live_drill and live_drill.isolated else None
        if cut_by:
            # An isolated node gets no notices, so it polls in case the drill is called off.
            await self._read_orders(budget)
            await self._reporter.post(budget, cut_by)
        elif node.health.isolation is not None or (node.health.down and not node.listener.refusal):
            return
        elif node.clock.now() >= self._read_at:
            await self._read_orders(budget)
        elif live_drill and live_drill.unposted:
            await live_drill.post(budget)
        else:
            await self._reporter.post(budget, None)

    async def close(self, budget: Budget) -> None:
        live_drill = self._live_drill
        reachable = not self._node.health.down or (live_drill and live_drill.isolated)
        if live_drill:
            live_drill.advance(last=True)
        if reachable:
            await self._reporter.leave(budget)
            if live_drill and live_drill.unposted:
                await live_drill.post(budget)

    async def exiting(self, budget: Budget) -> None:
        """Or else the node would count as lost."""
        if self._node.pulse.started:
            await self._reporter.leave(budget)

    def after_fork(self) -> None:
        self._reporter = Reporter(self._node, self._auditor)
        self._answers = Answers(self._node, self._reporter)
        self._read_at = -math.inf
        if live_drill := self._live_drill:
            self._live_drill = None
            live_drill.abandon()

    def _advance(self) -> None:
        self._bypasses.enforce()
        self._audits.enforce()
        if live_drill := self._live_drill:
            live_drill.advance()
            if live_drill.over:
                self._live_drill = None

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
        node, live_drill = self._node, self._live_drill
        if live_drill and (drill.called_off or drill.id != live_drill.id):
            live_drill.call_off()
        if drill.id == self._last_drill:
            return
        self._last_drill = drill.id
        if node.settings.allow_drills and self._reporter.id in drill.nodes and not drill.called_off:
            if live_drill:
                live_drill.advance(last=True)
            self._live_drill = LiveDrill(node, drill, self._reporter.name)
