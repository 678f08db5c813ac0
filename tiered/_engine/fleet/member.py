"""A node as one of a fleet: it reports how it is doing, and obeys an operator's timed orders.

None of this is a verdict on Redis. What fails is tried again later, and never opens the breaker.
"""

import math

from tiered._base.call import Busy, Call
from tiered._engine.fleet import messages
from tiered._engine.fleet.bypasses import Bypasses
from tiered._engine.fleet.messages import Drill, Orders
from tiered._engine.fleet.rehearsal import Rehearsal
from tiered._engine.fleet.reporter import INTERVAL, Reporter
from tiered._engine.hooks import Observer
from tiered._engine.node import Node
from tiered._engine.space import Space
from tiered._shared.events import Change, Kind


class Member(Observer):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._reporter = Reporter(node)
        self._bypasses = Bypasses(node)
        self._rehearsal: Rehearsal | None = None
        self._last_drill = ""
        # When to read the orders. The log says when they change, so they are not polled.
        self._read_at = -math.inf

    def opened(self, space: Space) -> None:
        self._bypasses.cover(space)

    def changed(self, change: Change, position: int | None) -> None:
        if change.kind is Kind.NOTICE and not change.namespace and messages.ORDERS in change.names:
            self._read_at = -math.inf
            self._node.keeper.nudge()

    def rejoined(self) -> None:
        self._read_at = -math.inf
        self._reporter.repeat()

    async def before_trust(self, call: Call) -> None:
        """So that a node which starts during a bypass serves nothing from the cache first."""
        if self._node.clock() >= self._read_at:
            await self._read_orders(call)

    async def tend(self, call: Call) -> None:
        node = self._node
        self._keep_time()
        rehearsal = self._rehearsal
        cut_by = rehearsal.id if rehearsal and rehearsal.isolated else None
        if cut_by:
            # It hears no notices now, and the drill may be called off.
            await self._read_orders(call)
            await self._reporter.post(call, cut_by)
        elif node.isolation is not None or (node.breaker.down and not node.listener.refusal):
            return
        elif node.clock() >= self._read_at:
            await self._read_orders(call)
        elif rehearsal and rehearsal.unposted:
            await rehearsal.post(call)
        else:
            await self._reporter.post(call, None)

    async def close(self, call: Call) -> None:
        rehearsal = self._rehearsal
        reachable = not self._node.breaker.down or (rehearsal and rehearsal.isolated)
        if rehearsal:
            rehearsal.advance(last=True)
        if reachable:
            await self._reporter.withdraw(call)
            if rehearsal and rehearsal.unposted:
                await rehearsal.post(call)

    def after_fork(self) -> None:
        self._reporter = Reporter(self._node)
        self._read_at = -math.inf
        if rehearsal := self._rehearsal:
            self._rehearsal = None
            rehearsal.forsake()

    def _keep_time(self) -> None:
        self._bypasses.enforce()
        if rehearsal := self._rehearsal:
            rehearsal.advance()
            if rehearsal.over:
                self._rehearsal = None

    async def _read_orders(self, call: Call) -> None:
        node = self._node
        self._read_at = math.inf  # Before the read: a notice that comes during it still counts.
        try:
            data = await node.store.get_blob(call, messages.ORDERS)
        except Busy:
            self._read_at = min(self._read_at, node.clock() + INTERVAL)
            return
        if orders := messages.unpack(data, Orders):
            self._bypasses.obey(orders.bypasses)
            if orders.drill:
                self._consider(orders.drill)
            self._keep_time()
            if node.isolation is None:
                self._reporter.hurry()

    def _consider(self, drill: Drill) -> None:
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
