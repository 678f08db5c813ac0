"""The log, the floors and the entries, under one lock."""

import math
import os
import queue
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from cachetools import TLRUCache
from msgspec.structs import replace

from tiered._base import forks
from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.locks import new_lock
from tiered._store import events, protocol, record
from tiered._store.events import POSITIONS_A_SECOND, Change, Kind
from tiered._store.floors import Floor, group_of, group_of_tag, note_clear
from tiered._store.link.protocol import Counters
from tiered._store.memory.clock import wall_time
from tiered._store.memory.edits import Call, effect_of
from tiered._store.protocol import (
    FIRST_TIMED_POSITION,
    NOWHERE,
    Action,
    Bookmark,
    Cursor,
    Era,
    Found,
    Loss,
    Page,
    Poll,
    Swap,
    Testimony,
)
from tiered._store.writes import Commit, Edit, Receipt, Reply, logged_changes

MAX_BYTES = 256 << 20
_Positions = OrderedDict[str, int]


def _group(input_tag: str) -> str:
    return input_tag[1:].rpartition("}")[0]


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

    def drain(self) -> list[bytes]:
        return []

    def close(self) -> None:
        self.messages.put(None)


def _position(message: bytes) -> int:
    return int(message[9:25])


class MemoryStore:
    """Does under one lock what the Lua scripts do. Nodes share one by holding the same object."""

    sharded = hides_shards = False
    # What Redis's `maxmemory` would be.
    room = math.inf
    identity = b"memory"

    def __init__(
        self,
        prefix: str,
        clock: Callable[[], float] = wall_time,
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.prefix = prefix.encode()
        self.counters = Counters()
        self.clock = clock
        self.random_bytes = random_bytes
        self.lock = new_lock()
        self.items: TLRUCache[bytes, _Item] = TLRUCache(
            MAX_BYTES, lambda _name, item, _now: item.expires, clock, lambda i: len(i.data) + 500
        )
        self.posted: dict[str, _Item] = {}
        self.subscriptions: weakref.WeakSet[_Subscription] = weakref.WeakSet()
        self.head, self.era = NOWHERE, Era(0, 0)
        self.alive = 0.0
        self.on_oversize: Callable[[bytes], None] = lambda name: None
        self.new_epoch(Loss.ALL)
        _STORES.add(self)

    def new_epoch(self, loss: Loss = Loss.NONE, known: int = 0, *, head_kept: bool = False) -> None:
        now = FIRST_TIMED_POSITION + int(self.clock() * POSITIONS_A_SECOND)
        epoch, start = self.random_bytes(events.EPOCH_BYTES), max(now, known + 1)
        if head_kept or not loss:
            start, horizon = max(start, self.head.position + 1), self.era.horizon
            self.era = Era(start, start, b"", self.era.intact, loss, self.head, self.alive)
            self.era = self.era._replace(horizon=horizon)
        else:
            self.era = Era(start, start, b"", start, loss)
            self.log: deque[bytes] = deque()
            self.log_bytes = self.tagged = 0
            self.floors: dict[str, int] = {}
            self.followed: dict[str, int] = {}
        if loss:
            self.tags: OrderedDict[str, int] = OrderedDict()
            self.horizon, self.era = start, self.era._replace(horizon=start)
            self.is_trimmed = False
            self.inputs: OrderedDict[str, int] = OrderedDict()
            self.inputs_horizon = start
            self.late: dict[str, Floor] = {}
        self.head = Cursor(epoch, start, epoch * 2)
        self.publish(events.NEW_EPOCH)

    def publish(self, message: bytes) -> None:
        for subscription in self.subscriptions:
            subscription.messages.put(message)

    def announce(self, event: bytes) -> None:
        """Where a publish is costly, this is what waits for its turn."""
        self.publish(event)

    async def read(self, budget: Budget, names: Sequence[bytes]) -> list[Found]:
        with self.lock:
            return [self._get(name) for name in names]

    async def peek(self, budget: Budget, names: Sequence[bytes]) -> Sequence[bytes | None]:
        with self.lock:
            return [self._get(name) for name in names]

    async def scan(self, budget: Budget, prefix: bytes, place: None) -> tuple[list[bytes], None]:
        with self.lock:
            return [name for name in self.items if name.startswith(prefix)], None

    async def claim(self, budget: Budget, names: Sequence[bytes], lease: bytes) -> list[Found]:
        with self.lock:
            found: list[Found] = [self._get(name) for name in names]
            for name, raw in zip(names, found, strict=True):
                if raw is None:
                    self._put(name, lease, record.LEASE_MILLISECONDS)
            return found

    async def swap(self, budget: Budget, swaps: Sequence[Swap]) -> list[bool | NoReply]:
        with self.lock:
            return [self._swap(swap) for swap in swaps]

    async def write(self, budget: Budget, commit: Commit) -> Receipt:
        """No request comes twice here, so none leaves a receipt."""
        with self.lock:
            now, stale = self.clock(), self.is_stale(commit)
            behind = self.head.position != commit.known
            if now > commit.prompt and any(self._may_end_newer(commit, c) for c in commit.changes):
                commit = replace(commit, deadline=commit.prompt)
            call = Call(commit, now, False, stale, behind, self.is_full(), False, self._floor_of)
            replies = [self.apply(call, edit) for edit in commit.edits]
            changes = [] if now > commit.deadline else logged_changes(commit, replies)
            if changes:
                self.append(commit.id, changes)
                if commit.tags:
                    self.tagged = self.head.position
            expired = now > commit.deadline
            return Receipt(*self.head[:2], now, bool(changes), stale, expired, replies)

    def is_full(self) -> bool:
        """It evicts instead."""
        return False

    def is_stale(self, commit: Commit) -> bool:
        floors = [self.floors.get(group, 0) for group in commit.groups]
        highest = max([0, *floors, *map(self._floor, commit.tags)])
        return commit.epoch != self.head.epoch or not highest <= commit.known <= self.head.position

    def apply(self, call: Call, edit: Edit) -> Reply:
        entry, expires = self.items.get(edit.name) or _Item(b"", 0.0)
        reply, data, milliseconds = effect_of(call, edit, entry)
        if data is not None:
            self._put(edit.name, data, milliseconds or (expires - self.clock()) * 1000)
        return reply

    def append(self, event_id: bytes, changes: list[Change]) -> None:
        epoch, position, previous = self.head
        position += 1
        self.head = Cursor(epoch, position, event_id)
        for change in changes:
            self._raise_floors(change, position)
        payload = events.pack_changes(changes)
        message = events.pack_event(events.Event(epoch, position, previous, event_id, payload))
        self.log.append(message)
        self.log_bytes += len(message) + protocol.EVENT_OVERHEAD
        while self.log_bytes > protocol.LOG_SPAN_BYTES:
            self.log_bytes -= len(self.log.popleft()) + protocol.EVENT_OVERHEAD
        self.announce(message)

    async def follow(
        self,
        budget: Budget,
        cursor: Cursor,
        retire: bytes = b"",
        base: int = 0,
        ages: Sequence[int] = (),
    ) -> Page:
        with self.lock:
            if retire == self.head.epoch:
                self.new_epoch(known=cursor.position)
            with_floors = cursor.epoch != self.head.epoch or self.era.base < base
            if with_floors and len(self.floors) + len(self.followed) > protocol.MAX_GROUP_FLOORS:
                self._prune()
            self.alive = self.clock()
            unread = takewhile(lambda each: _position(each) > cursor.position, reversed(self.log))
            messages = [message for message in unread if message[1:9] == cursor.epoch][::-1]
            page = messages[: protocol.PAGE_EVENTS]
            floors = {**self.floors} if with_floors else {}
            return Page(self.head, self.alive, page, floors, self.era, self.identity)

    async def poll(self, budget: Budget) -> Poll | None:
        """A page costs no more here."""
        return None

    async def flush(self, budget: Budget) -> None:
        """Nothing is held back here."""

    async def news(self, budget: Budget, cursor: Cursor) -> tuple[Cursor, list[bytes]]:
        page = await self.follow(budget, cursor)
        return page.head, page.messages

    async def bookmarks(self, budget: Budget, era: Era) -> list[Bookmark] | None:
        return []

    async def vouch(self, budget: Budget, testimony: Testimony) -> None:
        epoch, base, root, groups, horizon, tags = testimony
        with self.lock:
            if epoch == self.head.epoch:
                self.floors.update({g: max(at, self.floors.get(g, 0)) for g, at in groups.items()})
                if horizon is not None and horizon < self.horizon and not self.is_trimmed:
                    merged = sorted({**tags, **self.tags}.items(), key=lambda pair: pair[1])
                    self.tags, self.horizon = OrderedDict(merged), horizon
                    self.era = self.era._replace(horizon=horizon)
                if self.era.base == self.era.start:
                    self.era = self.era._replace(base=base, root=root)
                self.era = self.era._replace(intact=min(base, self.era.intact))

    async def read_log(self, budget: Budget, cursor: Cursor) -> Page:
        return await self.follow(budget, cursor)

    async def tag_floors(
        self, budget: Budget, epoch: bytes, tags: Sequence[str]
    ) -> list[Floor] | None:
        with self.lock:
            if epoch != self.head.epoch:
                return None
            return list(map(self._whole_floor, tags))

    async def follow_keys(self, budget: Budget, epoch: bytes, namespaces: Sequence[str]) -> bool:
        with self.lock:
            if epoch == self.head.epoch:
                self.followed = dict.fromkeys(namespaces, self.head.position) | self.followed
            return epoch == self.head.epoch

    async def put_blob(
        self, budget: Budget, name: str, data: bytes, seconds: float, *, expect: bytes | None = None
    ) -> bool:
        key = b"::" + name.encode()
        with self.lock:
            if expect is not None and (self._get(key) or b"") != expect:
                return False
            self._put(key, data, seconds * 1000)
            return True

    async def get_blob(self, budget: Budget, name: str) -> bytes | None:
        with self.lock:
            return self._get(b"::" + name.encode())

    async def put_report(self, budget: Budget, node: str, data: bytes, seconds: float) -> None:
        with self.lock:
            now = self.clock()
            posted = {**self.posted, node: _Item(data, now + seconds)}
            self.posted = {
                k: item for k, item in posted.items() if item.data and item.expires > now
            }

    async def reports(self, budget: Budget) -> dict[str, bytes]:
        now = self.clock()
        return {node: item.data for node, item in self.posted.items() if item.expires > now}

    def subscribe(self, budget: Budget) -> _Subscription:
        subscription = _Subscription()
        with self.lock:
            self.subscriptions.add(subscription)
        return subscription

    def after_fork(self) -> None:
        """Done once for all the nodes of a store, by the fork hooks below."""

    def close(self) -> None:
        """Other nodes may still use the store, which goes with the last of them."""

    def _may_end_newer(self, commit: Commit, change: Change) -> bool:
        """Whether its floor may end a value that was stored after the commit was made."""
        if change.kind is Kind.CLEAR or self.tagged <= commit.known:
            return change.kind is Kind.CLEAR
        if change.kind is Kind.KEY and not commit.late:
            tags = (f"{{{change.namespace}}}{name}" for name in change.names)
            return any(self.inputs.get(tag, 0) > commit.known for tag in tags)
        return change.kind in (Kind.TAG, Kind.ALL_TAGS)

    def _prune(self) -> None:
        positions = sorted([*self.floors.values(), *self.followed.values()])
        last = positions[-1 - protocol.MAX_GROUP_FLOORS // 2]
        base = max([self.era.base, *(at for at in self.floors.values() if at <= last)])
        self.new_epoch()
        self.era = self.era._replace(base=base, intact=base)
        self.floors = {group: at for group, at in self.floors.items() if at > last}
        self.followed = {name: at for name, at in self.followed.items() if at > last}

    def _floor_of(self, tags: Sequence[str]) -> int:
        return max(self.floors.get(group_of(Kind.ALL_TAGS, ""), 0), *map(self._floor, tags))

    def _floor(self, tag: str) -> int:
        if tag == "{}":
            return max(next(reversed(self.tags.values()), 0), self.horizon)
        if not tag.startswith("{"):
            horizon = max(self.horizon, self.floors.get("H" + group_of_tag(tag), 0))
            return self.tags.get(tag, horizon)
        floor = self.inputs.get(tag, self.inputs_horizon)
        return max(floor, self.followed.get(_group(tag), self.head.position))

    def _whole_floor(self, tag: str) -> Floor:
        position, floor = self._floor(tag), self.late.get(tag)
        return floor if floor and floor.position == position else Floor(position, position)

    def _raise(self, floors: _Positions, names: list[str], change: Change, position: int) -> None:
        for name in sorted(names):
            if change.late and not name.endswith("}"):
                self.late[name] = self._whole_floor(name).raised(change, position)
            floors[name] = position
            floors.move_to_end(name)

    def _trim(
        self, floors: _Positions, group_of: Callable[[str], str]
    ) -> tuple[str | None, dict[str, int]]:
        """As in `trim.lua`."""
        names, counts, largest = list(floors), Counter[str | None](), None
        stride = math.ceil(len(names) / protocol.SAMPLES)
        sample = list(map(group_of, names[::stride]))
        for group in sample:
            counts[group] += 1
            if counts[group] > (counts[largest] or protocol.FEWEST_TO_STAND_OUT - 1):
                largest = group
        middle = 0 if largest is None else sample.index(largest) * stride
        horizons = {}
        for name in names[max(middle - stride + 1, 0) : middle + stride]:
            if largest in (None, group_of(name)):
                horizons[group_of(name)] = floors.pop(name)
                self.late.pop(name, None)
        return largest, horizons

    def _raise_floors(self, change: Change, position: int) -> None:
        most = min(protocol.MAX_TAG_FLOORS, self.room / protocol.FLOORS_SHARE)
        if change.kind is Kind.TAG:
            self._raise(self.tags, change.names, change, position)
            while len(self.tags) > most:
                largest, horizons = self._trim(self.tags, group_of_tag)
                self.is_trimmed, highest = True, max(horizons.values())
                self.era = self.era._replace(horizon=max(highest, self.era.horizon))
                if largest is None:
                    self.horizon = max(self.horizon, highest)
                else:
                    self.floors["H" + largest] = max(self.floors.get("H" + largest, 0), highest)
        elif change.kind is Kind.KEY and change.namespace in self.followed:
            names = [f"{{{change.namespace}}}{text}" for text in ("", *change.names)]
            self._raise(self.inputs, names, change, position)
            while len(self.inputs) > most:
                for name, horizon in self._trim(self.inputs, _group)[1].items():
                    if name in self.followed:
                        self.followed[name] = max(horizon, self.followed[name])
        elif change.kind not in (Kind.KEY, Kind.NOTICE):
            note_clear(self.floors, change, position)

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
_NAMING = threading.RLock()
_LOCKED: list[MemoryStore] = []


def memory_store(name: str, prefix: str) -> MemoryStore:
    """The store that this process knows by the name, or a private one for no name."""
    forks.check()
    with _NAMING:
        store = MemoryStore(prefix)
        return _NAMED.setdefault((name, prefix), store) if name else store


def empty_all() -> None:
    with _NAMING:
        for store in _STORES:
            with store.lock:
                store.items.clear()


def _before_fork() -> None:
    forks.check()
    _NAMING.acquire()
    _LOCKED.extend(_STORES)
    for store in _LOCKED:
        store.lock.acquire()


def _in_parent() -> None:
    while _LOCKED:
        _LOCKED.pop().lock.release()
    _NAMING.release()


def _in_child(prepared: bool) -> None:
    forks.reset(_NAMING)
    _LOCKED.clear()
    for store in _STORES:
        store.subscriptions.clear()
        if forks.reset(store.lock) and not prepared:
            store.new_epoch(Loss.ALL)


forks.register(_before_fork, _in_parent, _in_child)
