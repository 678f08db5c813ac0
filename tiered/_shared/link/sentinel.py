"""A link to whichever server the Sentinels call the primary."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from tiered._base.call import Call, Unavailable
from tiered._base.runtime import drive
from tiered._shared.link.errand import Errand, all_failed, run_errands
from tiered._shared.link.gathering import GatheringLink
from tiered._shared.link.pool import Closed
from tiered._shared.link.protocol import Command, Subscription
from tiered._shared.link.refusals import quote
from tiered._shared.link.resp import fields, pack_all
from tiered._shared.link.server import Server, Shared
from tiered._shared.link.target import Address, Target


class SentinelLink(GatheringLink):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.target = target
        apart = Shared(target.for_sentinels())
        self.sentinels = [Server(apart, address) for address in target.addresses]
        self.errands = [Errand(partial(self.ask, sentinel)) for sentinel in self.sentinels]
        self.lock = threading.RLock()
        # The configuration epoch and the primary, according to each Sentinel that answers.
        self.views: dict[Server, tuple[int, Address]] = {}
        self.epoch = -1
        self.primary: Server | None = None
        self.failing = False
        self.closed = False

    async def deliver(self, call: Call, commands: Sequence[Command]) -> list[Any]:
        payload = pack_all(commands)
        while True:
            primary = self.primary or await self.find(call)
            try:
                replies = await primary.send(call, payload, len(commands))
            except Closed:
                if self.closed:
                    raise
            except Unavailable:
                if primary is self.primary:
                    self.failing = True
                    raise
            else:
                self.failing = False
                return replies

    def survey(self, call: Call) -> list[bytes]:
        self.shared.heartbeat_thread = threading.get_ident()
        if not self.primary:
            drive(self.find(call))
            return []
        # A node that was paused must hear of a failover before it trusts the old primary's log.
        prompt = [errand for errand in self.errands if errand.prompt]
        for errand in self.errands:
            if errand not in prompt:
                errand.nudge(call.timeout)

        def majority() -> bool:
            return sum(errand.prompt for errand in prompt) > len(self.errands) / 2

        drive(run_errands(call, prompt, majority, call.timeout / 4))
        return []

    def subscribe(self, call: Call, channel: bytes) -> Subscription:
        return (self.primary or drive(self.find(call))).subscribe(call, channel)

    def after_fork(self) -> None:
        super().after_fork()
        self.lock = threading.RLock()
        for part in self.parts():
            part.after_fork()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for part in self.parts():
                part.close()

    def parts(self) -> list[Server | Errand]:
        return [*self.sentinels, *self.errands, *([self.primary] if self.primary else [])]

    async def find(self, call: Call) -> Server:
        if self.closed:
            raise Closed("the link is closed")
        await run_errands(call, self.errands, lambda: self.primary)
        if not self.primary:
            raise all_failed("the primary", self.errands)
        return self.primary

    def ask(self, sentinel: Server, call: Call) -> None:
        service = self.target.service
        # In mid-failover, MASTER has the new epoch beside the old address.
        words = [("SENTINEL", verb, service) for verb in ("MASTER", "GET-MASTER-ADDR-BY-NAME")]
        try:
            state, place = drive(sentinel.send(call, pack_all([(b"", w) for w in words]), 2))
            if not isinstance(place, list) or isinstance(state, Exception):
                raise sentinel.dialer.misconfigured(f"knows no service '{quote(service)}'")
        except BaseException:
            with self.lock:
                self.views.pop(sentinel, None)
            raise
        address = self.target.remap(place[0].decode(), int(place[1]))
        with self.lock:
            self.views[sentinel] = int(fields(state)[b"config-epoch"]), address
            self.follow()

    def follow(self) -> None:
        old = self.primary
        current = old and old.address
        epoch, address = max(self.views.values(), key=lambda view: (view[0], view[1] == current))
        # An older view is that of a Sentinel that lags, unless our primary is gone as well: then
        # the Sentinels may have been set up anew, which starts their epochs again.
        if self.closed or (epoch <= self.epoch and address != current and not self.failing):
            return
        if address == current:
            self.epoch = max(epoch, self.epoch)
            return
        self.epoch, self.failing = epoch, False
        self.primary = Server(self.shared, address)
        if old:
            old.close()  # It may live on for seconds, and acknowledge writes that will be lost.
