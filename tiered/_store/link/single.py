"""A link to one server."""

from collections.abc import Coroutine, Sequence
from typing import Any

from tiered._base.budget import Budget
from tiered._store.link.base import Link
from tiered._store.link.deployment import Deployment
from tiered._store.link.protocol import Command
from tiered._store.link.resp import pack, pack_all
from tiered._store.link.server import Server


class SingleLink(Link):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self.server = Server(self.shared, deployment.addresses[0])

    def deliver(
        self, budget: Budget, commands: Sequence[Command]
    ) -> Coroutine[Any, Any, list[Any]]:
        count = len(commands)
        payload = pack(commands[0][1]) if count == 1 else pack_all(commands)
        return self.server.send(budget, payload, count)

    def primaries(self) -> list[Server]:
        return [self.server]
