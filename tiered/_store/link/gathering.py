"""What all links share: the sends of one loop turn go out as one pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tiered._base.budget import Budget, NoReply
from tiered._base.gatherer import Gatherer
from tiered._base.runtime import spawn_task
from tiered._store.link.protocol import Command, Words
from tiered._store.link.server import Shared
from tiered._store.link.target import Target

# One caller's commands, and the list that gets their replies.
_Send = tuple[Sequence[Command], list[Any]]


class GatheringLink(ABC):
    sharded = False

    def __init__(self, target: Target) -> None:
        self.database: int = target.options["db"]
        self.shared = Shared(target)
        self.counters = self.shared.counters
        self._gatherer = Gatherer(spawn_task, self._deliver_all)
        self.while_split: Callable[[Words], Words] = lambda words: words

    @abstractmethod
    def deliver(
        self, budget: Budget, commands: Sequence[Command]
    ) -> Coroutine[Any, Any, list[Any]]:
        """`send`, for one caller and at least one command."""

    def send(self, budget: Budget, commands: Sequence[Command]) -> Coroutine[Any, Any, list[Any]]:
        if budget.runtime.blocking and commands:
            return self.deliver(budget, commands)
        return self._gather(budget, commands)

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        return [list(range(len(keys)))] if keys else []

    def after_fork(self) -> None:
        self._gatherer.after_fork()
        self.shared.after_fork()

    async def _gather(self, budget: Budget, commands: Sequence[Command]) -> list[Any]:
        replies: list[Any] = []
        if commands:
            await self._gatherer.serve(budget, (commands, replies))
            if not replies:
                raise NoReply("the event loop cancelled the request")
        return replies

    async def _deliver_all(self, budget: Budget, sends: list[_Send]) -> None:
        found, at = await self.deliver(budget, [c for commands, _ in sends for c in commands]), 0
        for commands, replies in sends:
            replies += found[at : at + len(commands)]
            at += len(commands)
