"""The part of the Redis store that reads and changes entries, with no regard to the log."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, cast

from tiered._base.budget import Budget, NoReply, TooLarge
from tiered._store.link.base import Link
from tiered._store.link.protocol import Command
from tiered._store.link.refusals import LARGE
from tiered._store.link.resp import Bulky
from tiered._store.protocol import (
    Action,
    Found,
    Full,
    Swap,
)
from tiered._store.record import LEASE_MILLISECONDS
from tiered._store.redis import scanning, scripts
from tiered._store.redis.calls import Calls, CrossSlot, Refused, refusal_of

# Far below what Lua's unpack and managed services accept in one command.
KEYS_A_COMMAND = 1000
_WORTH_STAGING = 64 << 10  # bytes
_STAGING_PAUSE = 300.0  # seconds, after it has failed
_LEASE_MILLISECONDS = b"%d" % LEASE_MILLISECONDS


class Entries:
    def __init__(self, link: Link, prefix: str) -> None:
        self.link = link
        self.counters, self.sharded = link.counters, link.sharded
        self.prefix = prefix.encode()
        # No namespace has an empty name, so no entry is spelled like these. The braces keep
        # them in one slot of a Cluster.
        self._own = b"%b::{%b}" % (self.prefix, self.prefix)
        self.log_keys = tuple(self._own + name for name in b"meta log tags inputs late".split())
        # Channels are shared by all the databases of a server.
        self._channel = b"%b::%d" % (self.prefix, link.database)
        self._calls = calls = Calls(link, self.log_keys[0])
        self._send, self._one = calls.send, calls.one
        self.on_oversize: Callable[[bytes], None] = lambda name: None
        # Redis 6.2 has no SET with both NX and GET.
        self._claims_by_set = True
        self._stage_from = -math.inf

    async def read(self, budget: Budget, names: Sequence[bytes]) -> list[Found]:
        if len(names) == 1:
            [name] = names
            [reply] = await self.link.send(budget, ((name, (b"MGET", name)),))
            return reply if type(reply) is list else [refusal_of(reply)]
        return await self._by_groups(budget, names, lambda keys: (keys[0], (b"MGET", *keys)))

    async def peek(self, budget: Budget, names: Sequence[bytes]) -> Sequence[bytes | None]:
        replies = await self._by_groups(budget, names, partial(scripts.call, scripts.PEEK))
        for reply in replies:
            if isinstance(reply, NoReply):  # From one shard, so no verdict on all of Redis.
                raise NoReply(str(reply))
        return cast(list[bytes], replies)

    async def scan(self, budget: Budget, prefix: bytes, place: Any) -> tuple[list[bytes], Any]:
        primaries, cursor = place or (await scanning.primaries(budget, self.link), 0)
        cursor, names = await scanning.scan(budget, self.link, primaries[0], prefix, cursor)
        primaries = primaries if cursor else primaries[1:]
        return names, (primaries, cursor) if primaries else None

    async def claim(self, budget: Budget, names: Sequence[bytes], lease: bytes) -> list[Found]:
        if len(names) > 1 or not self._claims_by_set:
            found = await self._by_groups(
                budget,
                names,
                lambda keys: scripts.call(scripts.CLAIM, keys, lease, _LEASE_MILLISECONDS),
            )
            return [Full() if isinstance(raw, int) else raw for raw in found]
        # For one key Redis has the script's work as a command, at the price of a GET.
        name = names[0]
        words = (b"SET", name, lease, b"NX", b"GET", b"PX", _LEASE_MILLISECONDS)
        replies = await self.link.send(budget, ((name, words),))
        if not isinstance(replies[0], Exception):
            return replies
        if "WRONGTYPE" in str(replies[0]):
            return [b""]  # A key of another type reads as a damaged entry.
        if "syntax error" in str(replies[0]):
            self._claims_by_set = False
            return await self.claim(budget, names, lease)
        refusal = refusal_of(replies[0])
        if isinstance(refusal, Full):  # It refuses the command even for an entry that it has.
            return [refusal if raw is None else raw for raw in await self.read(budget, names)]
        return [refusal]

    async def swap(self, budget: Budget, swaps: Sequence[Swap]) -> list[bool | NoReply]:
        # A batch keeps to one round trip as far as it can.
        channel, most = self._channel, _WORTH_STAGING if len(swaps) == 1 else LARGE
        commands = [
            scripts.call(
                scripts.SWAP,
                (name,),
                stamp,
                b"%d" % action,
                data,
                b"%d" % ms,
                b"%d" % at,
                channel * wake,
            )
            for name, stamp, action, data, ms, at, wake in swaps
            if len(data) <= most
        ]
        replies = await self._send(budget, commands)
        if len(commands) < len(swaps):
            for index, swap in enumerate(swaps):
                if len(swap.data) > most:
                    replies.insert(index, await self._swap_large(budget, swap))
        return [
            refusal_of(reply) if isinstance(reply, Exception) else reply == 1 for reply in replies
        ]

    async def _swap_large(self, budget: Budget, swap: Swap) -> Any:
        """A value that the server will not take is like one that it has no memory for."""
        name, stamp, action, data, ms, at, wake = swap
        arguments = (stamp, b"%d" % action, data, b"%d" % ms, b"%d" % at, self._channel * wake)
        try:
            may_stage = action is Action.PUT and not self.sharded and monotonic() > self._stage_from
            if may_stage and (reply := await self._swap_staged(budget, swap)) is not None:
                return reply
            return await self._one(
                budget, scripts.call(scripts.SWAP, (name,), *arguments), len(data)
            )
        except TooLarge:
            self.on_oversize(name)
        except NoReply as error:
            return error
        budget.left = budget.timeout
        return (await self.swap(budget, [Swap(name, stamp, Action.DELETE, wake=wake)]))[0]

    async def _swap_staged(self, budget: Budget, swap: Swap) -> Any:
        """Lua takes longer over a large argument than Redis does to store it. So a plain SET puts
        the value under a name of its own, and the script renames it.

        None if that did not work: the ACL lacks RENAME, Redis is full, or a proxy hides shards.
        """
        name, stamp, action, data, ms, at, wake = swap
        staged = b"%b::{%b}%b" % (self.prefix, name, stamp.hex().encode())
        put = (name, Bulky((b"SET", staged, data, b"PX", _LEASE_MILLISECONDS)))
        arguments = (stamp, b"%d" % action, b"", b"%d" % ms, b"%d" % at, self._channel * wake)
        rename = scripts.call(scripts.SWAP, (name, staged), *arguments)
        with contextlib.suppress(Refused):
            if (reply := await self._one(budget, rename, len(data), alone=True, after=[put])) >= 0:
                return reply
        self._stage_from = monotonic() + _STAGING_PAUSE
        return None

    async def _by_groups(
        self, budget: Budget, names: Sequence[bytes], command: Callable[[Sequence[bytes]], Command]
    ) -> list[Found]:
        was_sharded, groups = self.sharded, self._groups(names)
        found = self._in_order(names, groups, await self._send(budget, list(map(command, groups))))
        if was_sharded or not any(
            type(found[i]) is CrossSlot for i in range(0, len(found), KEYS_A_COMMAND)
        ):
            return found
        self.sharded = True
        return await self._by_groups(budget, names, command)

    def _groups(self, names: Sequence[bytes]) -> list[Sequence[bytes]]:
        if len(names) <= KEYS_A_COMMAND and not self.sharded:
            return [names]
        if self.sharded and not self.link.sharded:  # A proxy's slots need not be a Cluster's.
            return [(name,) for name in names]
        return [
            [names[index] for index in indexes[start : start + KEYS_A_COMMAND]]
            for indexes in self.link.group(names)
            for start in range(0, len(indexes), KEYS_A_COMMAND)
        ]

    @staticmethod
    def _in_order(
        names: Sequence[bytes], groups: list[Sequence[bytes]], replies: list[Any]
    ) -> list[Found]:
        rows: list[list[Found]] = [
            [refusal_of(reply)] * len(group) if isinstance(reply, Exception) else reply
            for group, reply in zip(groups, replies, strict=True)
        ]
        if len(rows) == 1:
            return rows[0]
        found: dict[bytes, Found] = {}
        for group, row in zip(groups, rows, strict=True):
            found.update(zip(group, row, strict=True))
        return [found[name] for name in names]
