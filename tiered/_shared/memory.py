"""The shared tier without a server, for `memory://`."""

import os
import queue
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from cachetools import TLRUCache

from tiered._base.call import Busy, Call, Unavailable
from tiered._shared import events, protocol, record
from tiered._shared.protocol import Action, Append, Cursor, Found, Page, Receipt, Swap

MAX_BYTES = 256 << 20


class _Item(NamedTuple):
    data: bytes
    expires: float


class _Subscription:
    def __init__(self) -> None:
        self.messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def receive(self) -> bytes:
        message = self.messages.get()
        if message is None:
            raise Unavailable("the subscription was closed")
        return message

    def close(self) -> None:
        self.messages.put(None)


class MemoryStore:
    """Does under one lock what the Lua scripts do. Nodes share one by holding the same object."""

    opened = resent = 0

    def __init__(
        self,
        prefix: str,
        clock: Callable[[], float] = time.monotonic,
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.prefix = prefix.encode()
        self.clock = clock
        self.random_bytes = random_bytes
        self.lock = threading.RLock()
        self.items: TLRUCache[bytes, _Item] = TLRUCache(
            MAX_BYTES, lambda _name, item, _now: item.expires, clock, lambda i: len(i.data) + 500
        )
        self.posted: dict[str, _Item] = {}
        self.subscriptions: weakref.WeakSet[_Subscription] = weakref.WeakSet()
        self.new_epoch()
        _STORES.add(self)

    def new_epoch(self) -> None:
        epoch = self.random_bytes(events.EPOCH_BYTES)
        self.head = Cursor(epoch, 0, epoch * 2)
        self.log: deque[bytes] = deque()
        self.log_bytes = 0
        self.floors: dict[str, int] = {}
        self.tags: OrderedDict[str, int] = OrderedDict()
        self.horizon = 0
        self.publish(events.NEW_EPOCH)

    def publish(self, message: bytes) -> None:
        for subscription in self.subscriptions:
            subscription.messages.put(message)

    async def read(self, call: Call, names: Sequence[bytes]) -> list[Found]:
        with self.lock:
            return [self._get(name) for name in names]

    async def claim(self, call: Call, names: Sequence[bytes], lease: bytes) -> list[Found]:
        with self.lock:
            found: list[Found] = [self._get(name) for name in names]
            for name, raw in zip(names, found, strict=True):
                if raw is None:
                    self._put(name, lease, record.LEASE_MILLISECONDS)
            return found

    async def swap(self, call: Call, swaps: Sequence[Swap]) -> list[bool | Busy]:
        with self.lock:
            return [self._swap(swap) for swap in swaps]

    async def append(self, call: Call, append: Append) -> Receipt:
        with self.lock:
            epoch, position, previous = self.head
            position += 1
            self.head = Cursor(epoch, position, append.mark)
            for name, lease in append.entries.items():
                self._put(name, lease, record.LEASE_MILLISECONDS)
            self.floors.update(dict.fromkeys(append.groups, position))
            for tag in append.tags:
                self.tags[tag] = position
                self.tags.move_to_end(tag)
            while len(self.tags) > protocol.MAX_TAG_FLOORS:
                self.horizon = self.tags.popitem(last=False)[1]
            event = events.Event(epoch, position, previous, append.mark, append.payload)
            message = events.pack_event(event)
            self.log.append(message)
            self.log_bytes += len(message) + protocol.EVENT_OVERHEAD
            while self.log_bytes > protocol.LOG_SPAN_BYTES:
                self.log_bytes -= len(self.log.popleft()) + protocol.EVENT_OVERHEAD
            self.publish(message)
            return Receipt(epoch, position)

    async def follow(self, call: Call, cursor: Cursor, retire: bytes = b"") -> Page:
        with self.lock:
            if retire == self.head.epoch:
                self.new_epoch()
            behind = self.head.position - cursor.position if cursor.epoch == self.head.epoch else 0
            messages = list(islice(reversed(self.log), max(behind, 0)))[::-1]
            return Page(self.head, self.clock(), messages[: protocol.PAGE_EVENTS], {**self.floors})

    async def read_log(self, call: Call, cursor: Cursor) -> Page:
        return await self.follow(call, cursor)

    async def tag_floors(self, call: Call, epoch: bytes, tags: Sequence[str]) -> list[int] | None:
        with self.lock:
            if epoch != self.head.epoch:
                return None
            return [self.tags.get(tag, self.horizon) for tag in tags]

    async def put_blob(
        self, call: Call, name: str, data: bytes, seconds: float, *, expect: bytes | None = None
    ) -> bool:
        key = b"::" + name.encode()
        with self.lock:
            if expect is not None and (self._get(key) or b"") != expect:
                return False
            self._put(key, data, seconds * 1000)
            return True

    async def get_blob(self, call: Call, name: str) -> bytes | None:
        with self.lock:
            return self._get(b"::" + name.encode())

    async def put_report(self, call: Call, node: str, data: bytes, seconds: float) -> None:
        with self.lock:
            now = self.clock()
            posted = {**self.posted, node: _Item(data, now + seconds)}
            self.posted = {
                k: item for k, item in posted.items() if item.data and item.expires > now
            }

    async def reports(self, call: Call) -> dict[str, bytes]:
        now = self.clock()
        return {node: item.data for node, item in self.posted.items() if item.expires > now}

    def subscribe(self, call: Call) -> _Subscription:
        subscription = _Subscription()
        with self.lock:
            self.subscriptions.add(subscription)
        return subscription

    def after_fork(self) -> None:
        """Done once for all the nodes of a store, by the fork hooks below."""

    def close(self) -> None:
        """Other nodes may still use the store, which goes with the last of them."""

    def _get(self, name: bytes) -> bytes | None:
        item = self.items.get(name)
        return item.data if item else None

    def _put(self, name: bytes, data: bytes, milliseconds: float) -> None:
        self.items.pop(name, None)
        if data:
            self.items[name] = _Item(data, self.clock() + milliseconds / 1000)

    def _swap(self, swap: Swap) -> bool:
        old, expires = self.items.get(swap.name) or _Item(b"", 0.0)
        if old[: record.STAMP_BYTES] != swap.stamp:
            return False
        if swap.action is Action.PATCH:
            data = old[: swap.offset] + swap.data + old[swap.offset + len(swap.data) :]
            self._put(swap.name, data, max(swap.milliseconds, (expires - self.clock()) * 1000))
        else:
            self._put(swap.name, swap.data, swap.milliseconds)
        if swap.wake and old[record.WANTED_AT : record.DEADLINE_AT] == b"\x01":
            self.publish(events.WAKE + swap.name)
        return True


_STORES: weakref.WeakSet[MemoryStore] = weakref.WeakSet()
_NAMED: weakref.WeakValueDictionary[tuple[str, str], MemoryStore] = weakref.WeakValueDictionary()
_NAMING = threading.Lock()
_LOCKED: list[MemoryStore] = []


def memory_store(name: str, prefix: str) -> MemoryStore:
    """The store that this process knows by the name, or a private one for no name."""
    with _NAMING:
        store = MemoryStore(prefix)
        return _NAMED.setdefault((name, prefix), store) if name else store


def _before_fork() -> None:
    _NAMING.acquire()
    _LOCKED.extend(_STORES)
    for store in _LOCKED:
        store.lock.acquire()


def _after_fork(*, child: bool = False) -> None:
    while _LOCKED:
        store = _LOCKED.pop()
        if child:
            store.subscriptions.clear()
        store.lock.release()
    _NAMING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork,
        after_in_child=lambda: _after_fork(child=True),
    )
