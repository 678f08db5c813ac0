"""Stand-ins for the nodes of a fleet that is too large to run.

Each has a node's two connections and sends a node's commands by a node's rules, but caches nothing.
"""

import heapq
import os
import random
import re
import selectors
import socket
import time
from collections import deque
from typing import Any

import hiredis

from benchmarks.harness.bench import Invalid
from benchmarks.scale_nodes import PREFIX
from tiered._core.coherence import log
from tiered._store.events import Change, Kind
from tiered._store.open import open_store
from tiered._store.redis import scripts
from tiered._store.redis.pages import POLL_FIELDS, poll_of
from tiered._store.writes import Commit, Edit, Verb

_OWN = f"{PREFIX}::{{{PREFIX}}}".encode()
_LOG_KEYS = [_OWN + name for name in (b"meta", b"log", b"tags", b"inputs")]
_REPORT_KEYS = [_OWN + name for name in (b"reports", b"deadlines")]
_STORE: Any = open_store("redis://", PREFIX, {})  # Only to spell requests: it never connects.
_CHANNEL = f"{PREFIX}::0"
_INTERVAL = 0.25
_KEY = re.compile(rb"\x91[\xa0-\xbf](\d{10,})")


class _Node:
    def __init__(self, address: tuple[str, int]) -> None:
        self.commands, self.channel = (socket.create_connection(address) for _ in range(2))
        self.commands.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.channel.sendall(hiredis.pack_command(("SUBSCRIBE", _CHANNEL)))
        self.reader, self.awaited = hiredis.Reader(), deque()
        self.id, self.polls_until = os.urandom(8).hex(), 0.0

    def send(self, what: str, words: tuple[Any, ...]) -> None:
        self.awaited.append((what, time.time()))
        self.commands.sendall(hiredis.pack_command(words))


class LightNodes:
    """The scripts must be loaded, as they are once a real node has written and reported."""

    def __init__(self, host: str, port: int, count: int) -> None:
        self._nodes = [_Node((host, port)) for _ in range(count)]
        self._selector = selectors.DefaultSelector()
        for node in self._nodes:
            self._selector.register(node.commands, selectors.EVENT_READ, node)
            self._selector.register(node.channel, selectors.EVENT_READ)
        self._epoch, self._position = b"", 0

    def run(self, seconds: float, rate: float) -> tuple[int, list[float]]:
        """Returns how many invalidations Redis took, and the age of each message's oldest."""
        start, nodes = time.monotonic(), self._nodes
        # A node whose counters move reports each second, and an idle one every third.
        chores = [(self._beat, 1 / 3), (self._report, 1 if rate else 3)]
        chores += [(self._invalidate, len(nodes) / rate)] if rate else []
        due = [
            (start + random.random() * pause, index, kind)
            for index in range(len(nodes))
            for kind, (_, pause) in enumerate(chores)
        ]
        heapq.heapify(due)
        self._began, self._delivered, lags = time.time(), 0, []
        while (now := time.monotonic()) < start + seconds:
            while due[0][0] <= now:
                at, index, kind = due[0]
                heapq.heapreplace(due, (at + chores[kind][1], index, kind))
                chores[kind][0](nodes[index])
            for key, _ in self._selector.select(due[0][0] - now):
                data = key.fileobj.recv(1 << 16)
                if node := key.data:
                    node.reader.feed(data)
                    while (reply := node.reader.gets()) is not False:
                        self._take(node, *node.awaited.popleft(), reply)
                elif found := _KEY.search(data):
                    lags.append(time.monotonic() - int(found[1]) / 1e9)
        return self._delivered, lags

    def _beat(self, node: _Node) -> None:
        if time.monotonic() < node.polls_until:
            node.send("poll", ("HMGET", _LOG_KEYS[0], *POLL_FIELDS))
        else:
            self._follow(node)

    def _follow(self, node: _Node) -> None:
        arguments = (self._epoch, self._position, "", "", 0, "beat")
        node.send("follow", self._script(scripts.FOLLOW, (), *arguments))

    def _report(self, node: _Node) -> None:
        call = scripts.call(scripts.REPORTS, _REPORT_KEYS, "", node.id, bytes(400), 8000)
        node.send("report", call[1])

    def _invalidate(self, node: _Node) -> None:
        key = str(time.monotonic_ns())
        edit = Edit(f"{PREFIX}:n:{key}".encode(), Verb.DROP, 0)
        commit = Commit(os.urandom(16), [Change(Kind.KEY, "n", [key])], [edit])
        keys, arguments, _ = _STORE.request(commit, commit.changes, commit.edits)
        node.send("append", scripts.call(scripts.WRITE, keys, "", *arguments)[1])

    def _script(self, digest: bytes, keys: Any, *arguments: Any) -> tuple[Any, ...]:
        start = ("", _CHANNEL, os.urandom(8), 0)
        return scripts.call(digest, [*_LOG_KEYS, *keys], *start, *arguments)[1]

    def _take(self, node: _Node, what: str, sent: float, reply: Any) -> None:
        if isinstance(reply, Exception):
            raise Invalid(f"Redis refused a light node's {what}: {reply}")
        if what == "append":
            self._delivered += sent >= self._began  # Not one of the run before.
        elif what == "poll":
            seen = poll_of(reply)
            if seen:
                self._position = seen.shown.position
            if not (seen and seen.is_recent(sent, _INTERVAL)):
                self._follow(node)
        elif what == "follow":
            self._epoch, self._position = reply[0], max(self._position, reply[1])
            shown_at = int(reply[13].partition(b" ")[0] or 0) / 1e5
            crowded = int(reply[3]) + int(reply[4]) / 1e6 - shown_at < log.CROWDED
            node.polls_until = time.monotonic() + crowded * log.POLLING * random.uniform(0.5, 1)
