"""A link to a Redis Cluster: commands go to their key's shard, and follow its redirects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redis.crc import key_slot
from redis.exceptions import ResponseError

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.runtime import Signal, drive
from tiered._store.link.background import find, run_all
from tiered._store.link.base import Link
from tiered._store.link.deployment import Deployment
from tiered._store.link.pool import Closed
from tiered._store.link.protocol import Command
from tiered._store.link.resp import pack
from tiered._store.link.server import Begun
from tiered._store.link.shard import Shard
from tiered._store.link.slots import SlotMap, unserved
from tiered._store.link.waiting import again, wait_for

ASKING = pack(("ASKING",))
# Between attempts while a slot's keys are split over two shards, or two nodes disagree.
PAUSE_SECONDS = 0.01


@dataclass(slots=True)
class ShardBatch:
    """One shard's share of a batch."""

    shard: Shard
    packed: list[bytes]
    indexes: list[int]  # Each command's place in the batch; -1 for an ASKING.
    begun: Begun | None = None


class ClusterLink(Link):
    sharded = True

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self.slots = SlotMap(self.shared)

    def group(self, keys: Sequence[bytes]) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for index, key in enumerate(keys):
            groups.setdefault(key_slot(key), []).append(index)
        return list(groups.values())

    async def deliver(self, budget: Budget, commands: Sequence[Command]) -> list[Any]:
        if not self.slots.owners:
            await self.locate(budget)
        replies: list[Any] = [None] * len(commands)
        commands = list(commands)
        # The commands still to send, each with the shard that an ASK named, if any.
        pending: dict[int, Shard | None] = dict.fromkeys(range(len(commands)))
        rounds = 0
        while pending:
            if (rounds := rounds + 1) > 3:
                await wait_for(budget, Signal(), PAUSE_SECONDS)
            parts = self.split(commands, pending, replies)
            pending = {}
            try:
                if len(parts) > 1:
                    for part in parts:
                        part.begun = await part.shard.begin(budget, b"".join(part.packed))
                    # Those that are written can be read even if another has used up the time.
                    parts.sort(key=lambda part: part.begun is not None)
                for part in parts:
                    await self.finish(budget, part, replies, pending)
                for index in pending:
                    if str(replies[index]).startswith("TRYAGAIN "):
                        commands[index] = commands[index][0], self.while_split(commands[index][1])
            finally:
                for part in parts:
                    if part.begun:
                        pool, wire = part.begun
                        pool.discard(wire)
        return replies

    def split(
        self, commands: Sequence[Command], pending: dict[int, Shard | None], replies: list[Any]
    ) -> list[ShardBatch]:
        owners = self.slots.owners
        parts: dict[Shard, ShardBatch] = {}
        for index, asked in pending.items():
            key, words = commands[index]
            shard = asked or owners[key_slot(key)]
            if shard is None:
                replies[index] = unserved(key_slot(key))
            elif down := shard.down:
                replies[index] = for_its_keys(down)
            else:
                part = parts.get(shard) or parts.setdefault(shard, ShardBatch(shard, [], []))
                if asked:
                    part.packed.append(ASKING)
                    part.indexes.append(-1)
                part.packed.append(pack(words))
                part.indexes.append(index)
        return list(parts.values())

    async def finish(
        self, budget: Budget, part: ShardBatch, replies: list[Any], pending: dict[int, Shard | None]
    ) -> None:
        shard, count = part.shard, len(part.indexes)
        begun, part.begun = part.begun, None
        try:
            answers = await shard.send(budget, b"".join(part.packed), count, begun)
        except Closed:
            if self.parts.closed:
                raise
            pending.update(dict.fromkeys(index for index in part.indexes if index >= 0))
            return
        except NoReply as error:
            if isinstance(error, Unavailable):
                shard.fail(error)
                self.slots.doubt()
            answers = [for_its_keys(error)] * count
        for index, answer in zip(part.indexes, answers, strict=True):
            if index < 0:
                continue
            replies[index] = answer
            if isinstance(answer, ResponseError):
                text = str(answer)
                if text.startswith("TRYAGAIN "):
                    pending[index] = None
                elif text.startswith(("MOVED ", "ASK ")):
                    if named := self.slots.redirected(shard, text):
                        pending[index] = named if text.startswith("ASK ") else None
                    else:
                        replies[index] = unserved(int(text.split()[1]))

    def primaries(self) -> list[Shard]:
        return self.slots.live()

    async def locate(self, budget: Budget) -> None:
        queries = [each.query for each in self.slots.sources.values()]
        await find(budget, "the Cluster", queries, lambda: self.slots.owners)

    def survey(self, budget: Budget) -> list[bytes]:
        super().survey(budget)
        self.slots.watch(budget.timeout)
        shards = self.slots.shards.values()
        probes = [shard.probe for shard in shards]
        healthy = [shard.probe for shard in shards if shard.probe.healthy and not shard.down]
        # A shard that has just frozen delays one heartbeat. For a slow one, its last ids are used.
        drive(run_all(budget, probes, healthy, lambda: False, budget.timeout / 4))
        return sorted({each for shard in self.slots.shards.values() for each in shard.ids})


def for_its_keys(error: NoReply) -> NoReply:
    """A shard's trouble is the reply to its own commands. A wrong setting concerns the node."""
    if isinstance(error, Unavailable) and error.misconfigured:
        raise again(error) from None
    return again(error)
