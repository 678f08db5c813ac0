"""Sends the store's commands, and makes up for what a server hides, limits or lacks."""

import math
import re
from collections.abc import Sequence
from time import monotonic
from typing import Any

from tiered._base.budget import Budget, NoReply, TooLarge, Unavailable
from tiered._store.link.base import Link
from tiered._store.link.protocol import Argument, Command
from tiered._store.link.refusals import LARGE, quote
from tiered._store.protocol import Full
from tiered._store.redis import scripts

_COMMANDS_A_PIPELINE = 2000
# For so many seconds a size that was refused is not tried again.
_LIMIT_KEPT = 60.0
# How long the server's time is estimated from its last answer. The estimate runs slow, so that an
# event is never dated later than it happened.
_TIME_KEPT, _SLOW = 15.0, 0.9998
_IDENTITY = re.compile(rb"(master_replid2?|run_id):([0-9a-f]{40})")
_FEATURES = {
    "streams": ("XADD", "XLEN", "XRANGE", "XTRIM"),
    "pub/sub": ("PUBLISH",),
    "hashes": ("HSET", "HMGET", "HGETALL", "HDEL"),
    "sorted sets": ("ZADD", "ZCARD", "ZRANGE", "ZREM", "ZREMRANGEBYRANK", "ZSCORE"),
    "key commands": ("MGET", "SET", "GETRANGE", "SETRANGE", "UNLINK", "PEXPIRE", "PTTL"),
}


class Refused(Unavailable):
    """For a reason that no other error stands for."""


class CrossSlot(Refused):
    """The command's keys are not on one shard."""


class _Hidden(Refused):
    """The script needs TIME and INFO brought to it."""


def refusal_of(reply: Exception) -> NoReply:
    if isinstance(reply, NoReply):
        return reply
    text = str(reply)
    kind = CrossSlot if "CROSSSLOT" in text else _Hidden if "HIDDEN" in text else Refused
    # A proxy's CROSSSLOT quotes the keys, which may hold any word.
    if kind is not CrossSlot and ("OOM" in text or "maxmemory" in text):
        return Full("Redis is out of memory")
    return kind(f"Redis refused a command: {quote(text)}", misconfigured=True)


def _lacks_script(reply: object) -> bool:
    return isinstance(reply, Exception) and str(reply).startswith("NOSCRIPT")


class Calls:
    def __init__(self, link: Link, log_key: bytes) -> None:
        self._link = link
        self._log_key = log_key
        # Whether scripts lack TIME or INFO on this server, and whether the client lacks INFO too.
        self._hidden = self._blind = False
        self._time, self._timed_at = 0.0, -math.inf
        self._too_large, self._refused_at = 0, -math.inf

    async def send(
        self, budget: Budget, commands: list[Command], *, alone: bool = False
    ) -> list[Any]:
        send = self._link.deliver if alone else self._link.send
        replies: list[Any] = []
        for start in range(0, len(commands), _COMMANDS_A_PIPELINE):
            if start:
                budget.left = budget.timeout  # A long job is not an unresponsive Redis.
            replies += await send(budget, commands[start : start + _COMMANDS_A_PIPELINE])
        if unknown := [index for index, reply in enumerate(replies) if _lacks_script(reply)]:
            again = await self._with_sources(budget, [commands[i] for i in unknown], alone=alone)
            for index, reply in zip(unknown, again, strict=True):
                replies[index] = reply
        return replies

    async def one(
        self,
        budget: Budget,
        command: Command,
        largest: int = 0,
        *,
        alone: bool = False,
        after: Sequence[Command] = (),
    ) -> Any:
        """A command with a large value goes alone, since the server may hang up on it.

        It is sent `after` those commands, in the same request. Their replies are dropped.
        """
        if large := largest > LARGE:
            if largest >= self._too_large and monotonic() - self._refused_at < _LIMIT_KEPT:
                raise TooLarge("Redis has refused a value of that size")
            alone = True
        send = self._link.deliver if alone else self._link.send
        try:
            reply = (await send(budget, (*after, command)))[-1]
            if isinstance(reply, Exception):
                if _lacks_script(reply):
                    [reply] = await self._with_sources(budget, [command], alone=alone)
                if isinstance(reply, Exception):
                    raise refusal_of(reply)
        except TooLarge:
            if large:
                self._too_large, self._refused_at = largest, monotonic()
            raise
        return reply

    async def informed(
        self,
        budget: Budget,
        digest: bytes,
        keys: Sequence[bytes],
        arguments: Sequence[Argument],
        largest: int = 0,
        *,
        afresh: bool = False,
    ) -> Any:
        """Run a script that includes `clock.lua`. `afresh` asks again for TIME and INFO."""
        told, may_look = b"", True
        if self._hidden:
            afresh = afresh or monotonic() - self._timed_at > _TIME_KEPT
            told = await self._look(budget) if afresh else self._tell_time()
        while True:
            command = scripts.call(digest, keys, told, *arguments)
            try:
                return await self.one(budget, command, largest, alone=True)
            except _Hidden:
                if not may_look:
                    raise
            self._hidden, may_look = True, False
            told = await self._look(budget)

    async def explain(self, budget: Budget, error: Unavailable) -> Unavailable:
        """After a heartbeat has failed: the same error, or one that names what the server lacks."""
        if not isinstance(error, Refused):
            return error
        commands = [command for some in _FEATURES.values() for command in some]
        try:
            found = await self.one(budget, scripts.call(scripts.LACKS, (self._log_key,), *commands))
        except Refused:
            # A proxy whose backend is dead refuses every other command too.
            await self.one(budget, (self._log_key, (b"MGET", self._log_key)))
            return Refused(f"tiered needs Lua scripts (EVAL). {error}", misconfigured=True)
        lacks = [
            f"{feature} ({', '.join(missing)})"
            for feature, some in _FEATURES.items()
            if (missing := [command for command in some if command.encode() in found])
        ]
        cause = f"tiered needs {' and '.join(lacks)}, which this server's scripts lack"
        return Refused(cause, misconfigured=True) if lacks else error

    async def _with_sources(
        self, budget: Budget, commands: list[Command], *, alone: bool
    ) -> list[Any]:
        # Another shard may have used the time up, and would again at each retry.
        budget.left = max(budget.left, budget.timeout / 8)
        again = [(key, (b"EVAL", scripts.SOURCES[w[1]], *w[2:])) for key, w in commands]  # type: ignore[index]
        return await self.send(budget, again, alone=alone)

    async def _look(self, budget: Budget) -> bytes:
        key, seen = self._log_key, dict[bytes, bytes]()
        questions: list[Command] = [(key, (b"TIME",))]
        if not self._blind:
            questions += [(key, (b"INFO", section)) for section in (b"replication", b"server")]
        try:
            time, *texts = await self.send(budget, questions)
        except Unavailable as error:
            if self._blind or "'info" not in str(error):
                raise
            self._blind = True
            return await self._look(budget)
        if isinstance(time, Exception):
            if isinstance(time, NoReply):
                raise time
            raise Unavailable(f"tiered needs TIME: {quote(time)}", misconfigured=True)
        self._time, self._timed_at = int(time[0]) + int(time[1]) / 1e6, monotonic()
        for text in texts:
            seen.update(_IDENTITY.findall(text) if isinstance(text, bytes) else ())
        # A service that shows no replication id may still show each new process.
        if b"run_id" in seen:
            seen.setdefault(b"master_replid", seen[b"run_id"])
        seen.setdefault(b"run_id", b"")
        return b"%b %b " % tuple(time) + b"".join(b"%b:%b " % pair for pair in seen.items())

    def _tell_time(self) -> bytes:
        seconds, fraction = divmod(self._time + (monotonic() - self._timed_at) * _SLOW, 1)
        return b"%d %d " % (seconds, fraction * 1e6)
