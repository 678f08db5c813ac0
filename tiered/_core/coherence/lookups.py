"""Asks Redis for the floors of tags and inputs that the node does not know itself."""

from collections.abc import Iterable, Sequence

from tiered._base.budget import Budget, NoReply
from tiered._core.coherence.floors import Floors
from tiered._core.coherence.log import Log
from tiered._core.remote import Remote
from tiered._core.spaces import Spaces
from tiered._store.floors import Floor
from tiered._store.record import Record


class FloorLookups:
    """Each call raises `NoReply` if the epoch is over."""

    def __init__(self, remote: Remote, spaces: Spaces, log: Log) -> None:
        self._remote = remote
        self._lock = spaces.lock
        self._log = log

    async def follow_keys(self, budget: Budget, namespaces: Iterable[str]) -> bool:
        """Have Redis keep floors for these namespaces' keys. False if it already does."""
        floors = self._log.floors
        if new := [name for name in namespaces if name not in floors.followed]:
            if not await self._remote.store.follow_keys(budget, floors.epoch, new):
                raise NoReply("the epoch is over")
            floors.followed.update(new)
        return bool(new)

    async def is_above_floors(self, budget: Budget, entry: Record, tags: Sequence[str]) -> bool:
        """Whether no invalidation of these tags has ended the entry."""
        floors, told = self._log.floors, dict[str, Floor]()
        while True:
            with self._lock:
                unknown = floors.judge(tags, entry.position, entry.stored_at, entry.durable, told)
            if not unknown:
                return unknown is not None
            told |= await self.ask(budget, floors, unknown)

    async def ask(self, budget: Budget, floors: Floors, tags: Sequence[str]) -> dict[str, Floor]:
        heard = [floors.heard(tag) for tag in tags]
        if (told := await self._remote.store.tag_floors(budget, floors.epoch, tags)) is None:
            raise NoReply("the epoch is over")
        # If Redis lacks a floor that the node has heard of, the node's own holds.
        return {
            tag: Floor(at, at) if floor.position < at else floor
            for tag, at, floor in zip(tags, heard, told, strict=True)
        }
