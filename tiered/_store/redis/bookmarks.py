"""How far back a Cluster's shards may have been set.

A key is deleted on its shard before its event is logged. So a bookmark of the log's head, written
to a shard afterwards, shows that the shard has every deletion up to there, in any copy that has it.
"""

import itertools
import re
from functools import partial

import msgspec
from redis.crc import key_slot

from tiered._base.budget import Budget, NoReply
from tiered._store.link.cluster import ClusterLink
from tiered._store.link.protocol import Command
from tiered._store.link.resp import pack
from tiered._store.link.shard import Shard
from tiered._store.protocol import Bookmark, Cursor
from tiered._store.redis import scripts

_KEPT_MILLISECONDS = 86_400_000
_NEVER_A_REPLICA = re.compile(rb"master_replid2:0+\s")
_INFO = pack((b"INFO", b"replication")) + pack((b"INFO", b"persistence"))
_LOADED_NOTHING = (b"rdb_last_load_keys_loaded:0\r", b"aof_enabled:0\r")


class Bookmarks:
    def __init__(self, link: ClusterLink, prefix: bytes) -> None:
        self._link = link
        self._prefix = prefix
        # The map that the keys, one on each shard, were chosen by.
        self._owners: list[Shard | None] = []
        self._keys: list[bytes] = []

    def choose_keys(self) -> None:
        """Choose one key on each shard, unless redirects have patched the slot map."""
        slots = self._link.slots
        if slots.owners is not self._owners and slots.last_reply is not None:
            self._owners, owners = slots.owners, list(slots.owners)
            numbers: dict[Shard | None, int] = {}
            shards, counting = len(set(owners)), itertools.count()
            while len(numbers) < shards:
                numbers.setdefault(owners[key_slot(b"%d" % (number := next(counting)))], number)
            self._keys = [b"%b::{%d}bookmark" % (self._prefix, n) for n in numbers.values()]

    def has_blind_spots(self) -> bool:
        """Whether a shard's INFO is denied, so that its restart would not show."""
        return any(len(shard.ids) == 1 for shard in self._link.slots.shards.values())

    def writes(self, head: Cursor, lineage: bytes) -> list[Command]:
        """A shard that hides INFO from scripts gets none."""
        arguments = (b"", lineage, msgspec.msgpack.encode(head), str(_KEPT_MILLISECONDS))
        return [scripts.call(scripts.BOOKMARK, (key,), *arguments) for key in self._keys]

    async def read(self, budget: Budget, lineage: bytes) -> list[Bookmark] | None:
        """Those of the primaries that are not in the lineage. None if one of them cannot tell.

        Raises NoReply for a shard that is down, which may have been up when the epoch began.
        """
        replies = await self._link.send(budget, [(key, (b"MGET", key)) for key in self._keys])
        for reply in replies:
            if isinstance(reply, NoReply):
                raise reply
        slots, found = self._link.slots, []
        stored = {
            slots.owners[key_slot(key)]: reply[0]
            for key, reply in zip(self._keys, replies, strict=True)
            if isinstance(reply, list) and reply[0]
        }
        for shard in slots.shards.values():
            if not shard.ids:
                raise NoReply("a shard has yet to say who it is")
            if all(each in lineage for each in shard.ids):
                continue
            if len(shard.ids) < 2:  # Its INFO is denied.
                return None
            info = b"".join(await shard.send(budget, _INFO, 2))
            # All that it has, it got as a primary: it came back empty, or is a new shard.
            is_new = shard not in stored and not any(each in lineage for each in shard.ids)
            if _NEVER_A_REPLICA.search(info) and (
                is_new or all(s in info for s in _LOADED_NOTHING)
            ):
                continue
            try:
                cursor = msgspec.msgpack.decode(stored[shard], type=Cursor)
            except (KeyError, ValueError):
                return None
            found.append(Bookmark(cursor, partial(self._is_on, shard)))
        return found

    def _is_on(self, shard: Shard, name: bytes) -> bool:
        return self._link.slots.owners[key_slot(name)] is shard
