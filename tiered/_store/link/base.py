"""What the links to a single server, to Sentinels and to a Cluster have in common."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.gatherer import Gatherer
from tiered._base.runtime import drive, spawn_task
from tiered._store.link.deployment import Deployment
from tiered._store.link.parts import Parts
from tiered._store.link.protocol import Command, Subscription, Words
from tiered._store.link.server import Server, Shared

# One caller's commands, and the list that gets their replies.
_Send = tuple[Sequence[Command], list[Any]]


class Link(ABC):
    """One node's connections. Making one does no I/O."""

    sharded = False

    def __init__(self, deployment: Deployment) -> None:
        self.database: int = deployment.options["db"]
        self.parts = Parts()
        self.shared = Shared(deployment, self.parts)
        self.counters = self.shared.counters
        self._gatherer = Gatherer(spawn_task, self._deliver_all)
        # Gives the words to send again while a command's keys are split between two shards.
        self.while_split: Callable[[Words], Words] = lambda words: words

    @abstractmethod
    def deliver(
        self, budget: Budget, commands: Sequence[Command]
    ) -> Coroutine[Any, Any, list[Any]]:
        """`send`, for at least one command, in a pipeline that no other caller shares."""

    @abstractmethod
    def primaries(self) -> Sequence[Server]:
        """Those that are known, and are not down."""

    async def locate(self, budget: Budget) -> None:  # noqa: B027
        """Ask where the primaries are, unless that is known."""

    def survey(self, budget: Budget) -> list[bytes]:
        """Before each heartbeat, blocking: follow a failover or a resharding.

        Returns the node ids and replication ids of a Cluster's reachable primaries, else nothing.
        """
        self.shared.before_heartbeat(budget, self.primaries())
        drive(self.locate(budget))
        return []

    def subscribe(self, budget: Budget, channel: bytes) -> Subscription:
        """Blocks until the server has confirmed the subscription."""
        drive(self.locate(budget))
        if not (primaries := self.primaries()):
            raise Unavailable("no primary answers")
        # Every node of a Cluster hears every message, so the listeners spread over them. The
        # children of a fork that ran no hook would all draw the same from `random`.
        return secrets.choice(primaries).subscribe(budget, channel)

    def send(self, budget: Budget, commands: Sequence[Command]) -> Coroutine[Any, Any, list[Any]]:
        """Return the commands' raw replies in order. The tasks of a loop turn share one pipeline.

        Never suspends if `budget.runtime.blocking`. A command that Redis refuses has a
        `redis.ResponseError` for its reply (NOSCRIPT, OOM, WRONGTYPE), and one for a dead shard
        has a `NoReply`. Commands may be sent twice, so they must be safe to repeat.
        Raises `Unavailable` or `NoReply`.
        """
        if budget.runtime.blocking and commands:
            return self.deliver(budget, commands)
        return self._gather(budget, commands)

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        """The keys' indexes, in groups that one command may name together."""
        return [list(range(len(keys)))] if keys else []

    def after_fork(self) -> None:
        """In the child, at any time: let go of the parent's sockets without disturbing them."""
        self._gatherer.after_fork()
        self.parts.after_fork()

    def close(self) -> None:
        self.parts.close()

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
