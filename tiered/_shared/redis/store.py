"""The shared tier as Redis commands and scripts."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tiered._base.call import Busy, Call, Unavailable
from tiered._shared import protocol
from tiered._shared.events import EPOCH_BYTES
from tiered._shared.link.protocol import Argument, Command, Link, Subscription
from tiered._shared.protocol import Append, Cursor, Found, Full, Page, Receipt, Swap
from tiered._shared.record import LEASE_MILLISECONDS
from tiered._shared.redis import scripts

# Far below what Lua's unpack and managed services accept in one command.
_KEYS_A_COMMAND = 1000
_COMMANDS_A_PIPELINE = 2000
# An operator's order has to get through to a full server too.
_SMALL_BLOB = 4096
_LEASE_MILLISECONDS = b"%d" % LEASE_MILLISECONDS
_LIMITS = f"{protocol.EVENT_OVERHEAD} {protocol.LOG_SPAN_BYTES} {protocol.MAX_TAG_FLOORS}"


def _script(digest: bytes, keys: Sequence[bytes], *arguments: Argument) -> Command:
    return keys[0], (b"EVALSHA", digest, len(keys), *keys, *arguments)


def _refusal(reply: Exception) -> Busy:
    if isinstance(reply, Busy):
        return reply
    if "OOM" in str(reply) or "maxmemory" in str(reply):
        return Full("Redis is out of memory")
    return Unavailable(f"Redis refused a command: {reply}", misconfigured=True)


def _pairs(flat: list[bytes]) -> dict[str, bytes]:
    fields = (field.decode(errors="replace") for field in flat[::2])
    return dict(zip(fields, flat[1::2], strict=True))


class RedisStore:
    def __init__(self, link: Link, prefix: str) -> None:
        self.link = link
        self.prefix = prefix.encode()
        # No namespace has an empty name, so no entry is spelled like these. The braces keep
        # them in one slot of a Cluster.
        self._own = b"%b::{%b}" % (self.prefix, self.prefix)
        self._log_keys = (self._own + b"meta", self._own + b"log", self._own + b"tags")
        self._report_keys = (self._own + b"reports", self._own + b"deadlines")
        # Channels are shared by all the databases of a server.
        self._channel = b"%b::%d" % (self.prefix, link.database)
        self._shard_ids = b""

    @property
    def opened(self) -> int:
        return self.link.opened

    @property
    def resent(self) -> int:
        return self.link.resent

    async def read(self, call: Call, names: Sequence[bytes]) -> list[Found]:
        if len(names) == 1:
            [reply] = await self.link.send(call, ((names[0], (b"MGET", names[0])),))
            return reply if type(reply) is list else [_refusal(reply)]
        groups = self._groups(names)
        commands: list[Command] = [(group[0], (b"MGET", *group)) for group in groups]
        return self._in_order(names, groups, await self._send(call, commands))

    async def claim(self, call: Call, names: Sequence[bytes], lease: bytes) -> list[Found]:
        if len(names) > 1:
            groups = self._groups(names)
            commands = [_script(scripts.CLAIM, keys, lease, LEASE_MILLISECONDS) for keys in groups]
            found = self._in_order(names, groups, await self._send(call, commands))
            return [Full() if isinstance(raw, int) else raw for raw in found]
        # For one key Redis has the script's work as a command, at the price of a GET.
        name = names[0]
        words = (b"SET", name, lease, b"NX", b"GET", b"PX", _LEASE_MILLISECONDS)
        replies = await self.link.send(call, ((name, words),))
        if not isinstance(replies[0], Exception):
            return replies
        if "WRONGTYPE" in str(replies[0]):
            return [b""]  # A key of another type reads as a damaged entry.
        refusal = _refusal(replies[0])
        if isinstance(refusal, Full):  # It refuses the command even for an entry that it has.
            return [refusal if raw is None else raw for raw in await self.read(call, names)]
        return [refusal]

    async def swap(self, call: Call, swaps: Sequence[Swap]) -> list[bool | Busy]:
        channel = self._channel
        commands = [
            _script(scripts.SWAP, (name,), stamp, int(action), data, ms, at, channel * wake)
            for name, stamp, action, data, ms, at, wake in swaps
        ]
        replies = await self._send(call, commands)
        return [
            _refusal(reply) if isinstance(reply, Exception) else reply == 1 for reply in replies
        ]

    async def append(self, call: Call, append: Append) -> Receipt:
        if not self.link.sharded:
            return await self._log(call, append, append.entries)
        # A script cannot reach other slots. The entries go before the event, so that a node which
        # hears it cannot read them back, and again after it, so that a lease taken in between by
        # a node that could not yet know of the event is void.
        missed = await self._replace(call, dict.fromkeys(append.entries, b""))
        receipt = await self._log(call, append, {})
        missed |= await self._replace(call, append.entries)
        return receipt._replace(missed=missed)

    async def follow(self, call: Call, cursor: Cursor, retire: bytes = b"") -> Page:
        self._shard_ids = b" ".join(self.link.survey(call))
        return await self._page(call, cursor, retire, self._shard_ids)

    async def read_log(self, call: Call, cursor: Cursor) -> Page:
        return await self._page(call, cursor, b"", b"")

    async def has_log(self, call: Call) -> bool:
        """Whether any node has used the prefix since Redis was last emptied. Creates nothing."""
        meta = self._log_keys[0]
        return bool(await self._one(call, (meta, (b"EXISTS", meta))))

    async def tag_floors(self, call: Call, epoch: bytes, tags: Sequence[str]) -> list[int] | None:
        keys = self._log_keys[::2]
        floors: list[int] = []
        for start in range(0, len(tags), _KEYS_A_COMMAND):
            some = tags[start : start + _KEYS_A_COMMAND]
            reply = await self._one(call, _script(scripts.TAG_FLOORS, keys, epoch, *some))
            if not reply:
                return None
            floors += reply
        return floors

    async def put_blob(
        self, call: Call, name: str, data: bytes, seconds: float, *, expect: bytes | None = None
    ) -> bool:
        arguments = (data, math.ceil(seconds * 1000), int(expect is not None), expect or b"")
        try:
            digest = scripts.PUT_SMALL_BLOB if len(data) <= _SMALL_BLOB else scripts.PUT_BLOB
            command = _script(digest, (self._blob(name),), *arguments)
            return bool(await self._one(call, command))
        except Full:
            return False

    async def get_blob(self, call: Call, name: str) -> bytes | None:
        [blob] = await self.read(call, (self._blob(name),))
        if isinstance(blob, Busy):
            raise blob
        return blob

    async def put_report(self, call: Call, node: str, data: bytes, seconds: float) -> None:
        arguments = (node, data, math.ceil(seconds * 1000))
        await self._one(call, _script(scripts.REPORTS, self._report_keys, *arguments))

    async def reports(self, call: Call) -> dict[str, bytes]:
        return _pairs(await self._one(call, _script(scripts.REPORTS, self._report_keys)))

    def subscribe(self, call: Call) -> Subscription:
        return self.link.subscribe(call, self._channel)

    def after_fork(self) -> None:
        self.link.after_fork()

    def close(self) -> None:
        self.link.close()

    def _blob(self, name: str) -> bytes:
        return b"%bblob:%b" % (self._own, name.encode())

    def _log_script(self, digest: bytes, keys: Sequence[bytes], *arguments: Argument) -> Command:
        start = (self._channel, os.urandom(EPOCH_BYTES), self._shard_ids)
        return _script(digest, (*self._log_keys, *keys), *start, *arguments)

    async def _log(self, call: Call, append: Append, entries: Mapping[bytes, bytes]) -> Receipt:
        fixed = (append.mark, append.payload, len(append.groups), LEASE_MILLISECONDS, _LIMITS)
        listed: tuple[Argument, ...] = (*entries.values(), *append.groups, *append.tags)
        command = self._log_script(scripts.APPEND, tuple(entries), *fixed, *listed)
        epoch, position = await self._one(call, command)
        return Receipt(epoch, position)

    async def _page(self, call: Call, cursor: Cursor, retire: bytes, surveyed: bytes) -> Page:
        limits = (protocol.PAGE_EVENTS, protocol.PAGE_BYTES)
        arguments = (cursor.epoch, cursor.position, retire, *limits, surveyed)
        reply = await self._one(call, self._log_script(scripts.FOLLOW, (), *arguments))
        epoch, position, mark, seconds, microseconds, messages, meta = reply
        floors = {
            # A floor that cannot be read may be anywhere up to the head.
            field.removeprefix("floor:"): int(floor[:18]) if floor.isdigit() else position
            for field, floor in _pairs(meta).items()
            if field.startswith("floor:")
        }
        time = int(seconds) + int(microseconds) / 1e6
        return Page(Cursor(epoch, position, mark), time, messages, floors)

    async def _replace(self, call: Call, entries: Mapping[bytes, bytes]) -> frozenset[bytes]:
        """Delete entries or put leases in their place. Returns those out of reach."""
        commands: list[Command] = [(name, (b"UNLINK", name)) for name in entries]
        commands += [
            (name, (b"SET", name, lease, b"NX", b"PX", LEASE_MILLISECONDS))
            for name, lease in entries.items()
            if lease
        ]
        replies = zip(entries, await self._send(call, commands), strict=False)
        return frozenset(name for name, reply in replies if isinstance(reply, Exception))

    def _groups(self, names: Sequence[bytes]) -> list[Sequence[bytes]]:
        if len(names) <= _KEYS_A_COMMAND and not self.link.sharded:
            return [names]
        return [
            [names[index] for index in indexes[start : start + _KEYS_A_COMMAND]]
            for indexes in self.link.group(names)
            for start in range(0, len(indexes), _KEYS_A_COMMAND)
        ]

    @staticmethod
    def _in_order(
        names: Sequence[bytes], groups: list[Sequence[bytes]], replies: list[Any]
    ) -> list[Found]:
        rows: list[list[Found]] = [
            [_refusal(reply)] * len(group) if isinstance(reply, Exception) else reply
            for group, reply in zip(groups, replies, strict=True)
        ]
        if len(rows) == 1:
            return rows[0]
        found: dict[bytes, Found] = {}
        for group, row in zip(groups, rows, strict=True):
            found.update(zip(group, row, strict=True))
        return [found[name] for name in names]

    async def _one(self, call: Call, command: Command) -> Any:
        [reply] = await self._send(call, [command])
        if isinstance(reply, Exception):
            raise _refusal(reply)
        return reply

    async def _send(self, call: Call, commands: list[Command]) -> list[Any]:
        replies: list[Any] = []
        for start in range(0, len(commands), _COMMANDS_A_PIPELINE):
            if start:
                call.left = call.timeout  # A long job is not an unresponsive Redis.
            replies += await self.link.send(call, commands[start : start + _COMMANDS_A_PIPELINE])
        unknown = [
            index
            for index, reply in enumerate(replies)
            if isinstance(reply, Exception) and str(reply).startswith("NOSCRIPT")
        ]
        if unknown:
            again = [commands[index] for index in unknown]
            again = [(key, (b"EVAL", scripts.SOURCES[w[1]], *w[2:])) for key, w in again]  # type: ignore[index]
            for index, reply in zip(unknown, await self._send(call, again), strict=True):
                replies[index] = reply
        return replies
