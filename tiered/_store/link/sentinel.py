"""A link to whichever server the Sentinels call the primary.

Before each heartbeat it asks the Sentinels in the URL, and believes the highest configuration
epoch. If a majority answers and all agree, they are believed whatever their epoch, as after
SENTINEL REMOVE and MONITOR. Dead Sentinels are no outage while the known primary answers. When the
primary changes, every connection to the old one is closed, since it may go on acknowledging writes
that are then lost.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tiered._base.budget import Budget, Unavailable
from tiered._base.runtime import drive
from tiered._store.link.background import BackgroundQuery, find, run_all
from tiered._store.link.base import Link
from tiered._store.link.deployment import Address, Deployment
from tiered._store.link.pool import Closed
from tiered._store.link.protocol import Command
from tiered._store.link.refusals import quote
from tiered._store.link.resp import fields, pack_all
from tiered._store.link.server import Server, Shared
from tiered._store.link.wire import DOUBT


class SentinelLink(Link):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self.deployment = deployment
        self.for_sentinels = Shared(deployment.for_sentinels(), self.parts)
        self.sentinels = [Server(self.for_sentinels, address) for address in deployment.addresses]
        self.queries = [BackgroundQuery(self.parts, partial(self.ask, s)) for s in self.sentinels]
        # The configuration epoch and the primary, according to each Sentinel that answers.
        self.views: dict[Server, tuple[int, Address]] = {}
        self.epoch = -1
        self.primary: Server | None = None
        self.failing = False

    async def deliver(self, budget: Budget, commands: Sequence[Command]) -> list[Any]:
        payload = pack_all(commands)
        while True:
            if not (primary := self.primary):
                await self.locate(budget)
                continue
            try:
                replies = await primary.send(budget, payload, len(commands))
            except Closed:
                if self.parts.closed:
                    raise
            except Unavailable:
                if primary is self.primary:
                    self.failing = True
                    raise
            else:
                self.failing = False
                return replies

    def primaries(self) -> list[Server]:
        return [self.primary] if self.primary else []

    async def locate(self, budget: Budget) -> None:
        await find(budget, "the primary", self.queries, lambda: self.primary)

    def survey(self, budget: Budget) -> list[bytes]:
        self.for_sentinels.before_heartbeat(budget, self.sentinels)
        if not self.primary:
            return super().survey(budget)
        # A node that was paused must hear of a failover before it trusts the old primary's log.
        healthy = [query for query in self.queries if query.healthy]

        def majority() -> bool:
            return sum(query.healthy for query in healthy) > len(self.queries) / 2

        # The wait allows for new connections, in case a NAT dropped the old ones during the pause.
        drive(run_all(budget, self.queries, healthy, majority, budget.timeout * 3 * DOUBT))
        return super().survey(budget)

    def ask(self, sentinel: Server, budget: Budget) -> None:
        service = self.deployment.service
        # In mid-failover, MASTER has the new epoch beside the old address.
        words = [("SENTINEL", verb, service) for verb in ("MASTER", "GET-MASTER-ADDR-BY-NAME")]
        try:
            state, place = drive(sentinel.send(budget, pack_all([(b"", w) for w in words]), 2))
            if not isinstance(place, list) or isinstance(state, Exception):
                raise sentinel.dialer.misconfigured(f"knows no service '{quote(service)}'")
        except BaseException:
            with self.parts.lock:
                self.views.pop(sentinel, None)
            raise
        address = self.deployment.remap(place[0].decode(), int(place[1]))
        with self.parts.lock:
            self.views[sentinel] = int(fields(state)[b"config-epoch"]), address
            self.follow()

    def follow(self) -> None:
        old = self.primary
        current = old and old.address
        epoch, address = max(self.views.values(), key=lambda view: (view[0], view[1] == current))
        # An older view is that of a Sentinel that lags, unless the Sentinels were set up anew,
        # which starts their epochs again. That shows when a majority answers and all of them
        # agree, or when our primary is gone as well.
        named = [view[1] for view in self.views.values()]
        agreed = named.count(address) == len(named) > len(self.sentinels) / 2
        if address == current:
            self.epoch = epoch if agreed else max(epoch, self.epoch)
            return
        if not (epoch > self.epoch or agreed or self.failing):
            return
        self.epoch, self.failing = epoch, False
        self.primary = Server(self.shared, address)
        if old:
            old.close()  # It may live on for seconds, and acknowledge writes that will be lost.
