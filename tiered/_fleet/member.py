"""A node's duties in a fleet: it reports its state, and obeys an operator's timed orders.

A Redis command that fails here is tried again later, and never starts an outage.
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
        """Read the orders before the first read, so that a new node obeys a bypass at once."""
        if self._node.clock.now() >= self._read_at:
            await self._read_orders(budget)

    async def tend(self, budget: Budget) -> None:
        node = self._node
        self._advance()
        drill = self._live_drill
        if drill and drill.isolated:
            # An isolated node gets no notices, so it polls in case the drill is called off.
            await self._read_orders(budget)
            if drill.isolated:
                await self._reporter.post(budget, drill)
        elif node.health.isolation is not None or (node.health.down and not node.listener.refusal):
            return
        elif node.clock.now() >= self._read_at:
            await self._read_orders(budget)
        else:
            await self._reporter.post(budget, drill)

    async def close(self, budget: Budget) -> None:
        drill = self._live_drill
        reachable = not self._node.health.down or (drill and drill.isolated)
        self._leave_drill()
        if reachable:
            await self._reporter.leave(budget)

    async def exiting(self, budget: Budget) -> None:
        """Post a last report, or the node would count as lost."""
        if self._node.pulse.started:
            await self._reporter.leave(budget)

    def after_fork(self) -> None:
        self._reporter = Reporter(self._node, self._auditor)
        self._answers = Answers(self._node, self._reporter)
        self._read_at = -math.inf
        if self._live_drill:  # The child is another node, which was not asked to take part.
            self._live_drill.abandon()
            self._live_drill = None

    def _advance(self) -> None:
        self._bypasses.enforce()
        self._audits.enforce()
        if drill := self._live_drill:
            if drill.advance():
                self._reporter.hurry()  # So that no report spans two phases of the drill.
            if drill.over:
                self._leave_drill()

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
            self._leave_drill()
            self._live_drill = LiveDrill(node, drill)

    def _leave_drill(self) -> None:
        if drill := self._live_drill:
            self._live_drill = None
            drill.call_off()
            drill.advance()
            drill.abandon()
