"""Tells operators how this node is doing."""

import math
import os
import socket
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from tiered._base.call import Call
from tiered._config.naming import name_of
from tiered._config.settings import describe
from tiered._engine.fleet import messages
from tiered._engine.fleet.messages import Profile, Report
from tiered._engine.guard.guard import BloomGuard
from tiered._engine.node import Node
from tiered._engine.space import Space
from tiered._engine.stats import Stats

# Between reports that bring news, and between those that only show that the node is alive.
INTERVAL = 1.0
IDLE_INTERVAL = 3.0
LIFETIME = 8.0
PROFILE_INTERVAL = 60.0
# The other cache settings are the node's own: its name, its hook and its way to Redis.
_SHARED_SETTINGS = ("redis_timeout", "coherence_window", "recovery", "enabled")


def nonzero(stats: Stats) -> dict[str, int | float]:
    return {name: value for name in Stats.__slots__ if (value := getattr(stats, name))}


def _settings(space: Space) -> dict[str, Any]:
    """With the type in force. A node that has none, as a mere writer, is not compared on it."""
    settings, declared = describe(space.settings), space.coder.declared
    del settings["type"]
    if declared.hint is not Any:
        fields = f" (fields {declared.fingerprint[:4].hex()})" if declared.models else ""
        settings["type"] = name_of(declared.hint) + fields
    return settings


class Reporter:
    """One for each process. A failed attempt waits its turn like any other."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._host, self._pid = socket.gethostname(), os.getpid()
        self.id = node.id.hex()
        self.name = node.settings.node_name or f"{self._host}:{self._pid}"
        self._last: Report | None = None
        self._looked_at = self._posted_at = self._profile_at = -math.inf
        self._described: list[object] | None = None
        self._profile = b""
        self._digest = self._posted_digest = ""

    def hurry(self) -> None:
        """An operator is waiting for the next report."""
        self._looked_at = -math.inf

    def repeat(self) -> None:
        """Redis may have lost all that was posted."""
        self._looked_at = self._posted_at = self._profile_at = -math.inf

    async def post(self, call: Call, drill: str | None) -> None:
        """Post what is due, in one round trip at most."""
        node = self._node
        now = node.clock()
        self._describe()
        # Even a new profile waits a little, or opening namespaces could crowd out the reports.
        pause = PROFILE_INTERVAL if self._digest == self._posted_digest else INTERVAL
        if now >= self._profile_at + pause:
            self._profile_at, self._posted_digest = now, self._digest
            name = messages.profile_blob(self._digest)
            await node.store.put_blob(call, name, self._profile, 3 * PROFILE_INTERVAL)
            if self._last is None:
                node.keeper.nudge()  # So that the node is listed without delay.
        elif now >= self._looked_at + INTERVAL:
            self._looked_at = now
            report = self._report(drill)
            if report != self._last or now >= self._posted_at + IDLE_INTERVAL:
                self._last, self._posted_at = report, now
                dated = msgspec.structs.replace(report, time=now + node.follower.clock_offset)
                await node.store.put_report(call, self.id, messages.pack(dated), LIFETIME)

    async def withdraw(self, call: Call) -> None:
        if self._last is not None:
            await self._node.store.put_report(call, self.id, b"", 0)

    def _describe(self) -> None:
        spaces = self._node.spaces
        # Each namespace has its own, and gets a new one with a function's return annotation.
        coders: list[object] = [space.coder for space in spaces.values()]
        if coders != self._described:
            self._described = coders
            cache = {name: getattr(self._node.settings, name) for name in _SHARED_SETTINGS}
            namespaces = {name: _settings(space) for name, space in spaces.items()}
            self._profile = messages.pack(Profile(cache, namespaces))
            self._digest = xxh3_128_hexdigest(self._profile)

    def _report(self, drill: str | None) -> Report:
        node = self._node
        health, spaces = node.health(), node.spaces
        return Report(
            id=self.id,
            name=self.name,
            host=self._host,
            pid=self._pid,
            state=health.state,
            cause=health.cause,
            lag=max(node.follower.head - node.follower.cursor.position, 0),
            pending=health.pending,
            allow_drills=node.settings.allow_drills,
            drill=drill,
            bypassed=[name for name, space in spaces.items() if space.bypassed],
            guarded=[
                name
                for name, space in spaces.items()
                if isinstance(space.guard, BloomGuard) and space.guard.current
            ],
            profile=self._posted_digest,
            stats={name: nonzero(space.stats()) for name, space in spaces.items()},
        )
