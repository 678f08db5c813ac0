"""A link to one server."""

from collections.abc import Coroutine, Sequence
from threading import get_ident
from typing import Any

from tiered._base.call import Call
from tiered._shared.link.gathering import GatheringLink
from tiered._shared.link.protocol import Command, Subscription
from tiered._shared.link.resp import pack_all
from tiered._shared.link.server import Server
from tiered._shared.link.target import Target


class SingleLink(GatheringLink):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.server = Server(self.shared, target.addresses[0])

    def deliver(self, call: Call, commands: Sequence[Command]) -> Coroutine[Any, Any, list[Any]]:
        return self.server.send(call, pack_all(commands), len(commands))

    def survey(self, call: Call) -> list[bytes]:
        self.shared.heartbeat_thread = get_ident()
        return []

    def subscribe(self, call: Call, channel: bytes) -> Subscription:
        return self.server.subscribe(call, channel)

    def after_fork(self) -> None:
        super().after_fork()
        self.server.after_fork()

    def close(self) -> None:
        self.server.close()
