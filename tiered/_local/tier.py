"""A namespace's LRU, bounded in entries and bytes.

Writers hold the node's lock. Hits take none: they read the plain dict `index` and flag the entry
as used, and eviction applies the flags by moving such entries to the young end of the LRU.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from cachetools import LRUCache

from tiered._local.entry import Entry

MISS: Any = object()
# The entry, its times, its key's header and its places in the index and the LRU.
ENTRY_OVERHEAD = 470
TAG_OVERHEAD = 250
# Bounds the time for which one eviction holds the lock.
_SECOND_CHANCES = 128
_MOST_LITTER = 20
_FREED_A_SWEEP = 20_000


class _Shelf:
    __slots__ = ("bytes", "entries", "lru")

    def __init__(self) -> None:
        # `_trim` applies the limits, since they depend on the other shelf.
        self.lru: LRUCache[str, Entry] = LRUCache(math.inf)
        # The same entries: a dict is safe to read without the lock, and an LRUCache is not.
        self.entries: dict[str, Entry] = {}
        self.bytes = 0


class LocalTier:
    __slots__ = (
        "_absents",
        "_litter",
        "_values",
        "clock",
        "evictions",
        "hits",
        "index",
        "max_bytes",
        "max_entries",
        "open_until",
    )

    def __init__(self, max_entries: int, max_bytes: int, clock: Callable[[], float]) -> None:
        self.max_entries = max_entries
        self.max_bytes = max_bytes
        self.clock = clock
        # Entries by the caller's own form of the key, so that a hit builds no text.
        self.index: dict[Hashable, Entry] = {}
        # The node's trust deadline, or earlier while hits need a closer look.
        self.open_until = -math.inf
        # A float, exact to 2**53, because a new int would add a tenth to the cost of a hit.
        self.hits = 0.0
        self.evictions = 0
        # Apart, so that a flood of absent keys cannot push real values out.
        self._values = _Shelf()
        self._absents = _Shelf()
        self._litter: list[Any] = []

    def hit(self, alias: Hashable) -> Any:
        """The value of a fresh entry, or MISS."""
        entry = self.index.get(alias)
        if entry is not None:
            now = self.clock()
            fresh = now < entry.fresh_until and now < self.open_until
            if fresh and (entry.tags is None or not entry.gone()):
                entry.used = True
                self.hits += 1.0
                return entry.value if entry.thaw is None else entry.thaw(entry.value)
        return MISS

    def peek(self, text: str) -> Entry | None:
        return self._values.entries.get(text) or self._absents.entries.get(text)

    def __len__(self) -> int:
        return len(self._values.entries) + len(self._absents.entries)

    def __iter__(self) -> Iterator[tuple[str, Entry]]:
        return iter([*self._values.entries.items(), *self._absents.entries.items()])

    @property
    def bytes(self) -> int:
        return self._values.bytes + self._absents.bytes

    def put(self, text: str, alias: Hashable, entry: Entry) -> None:
        values, absents = self._values, self._absents
        if text in values.entries or text in absents.entries:
            self.drop(text)
        size = entry.size + ENTRY_OVERHEAD + len(text)
        if entry.tags:
            size += TAG_OVERHEAD * (len(entry.tags) - 1)
        if size > self.max_bytes:
            return
        shelf = absents if entry.value is None else values
        # Room is made first: the newcomer has had no chance to be used.
        if shelf is values and (
            len(values.entries) >= self.max_entries or values.bytes + size > self.max_bytes
        ):
            self._trim(values, self.max_entries - 1, self.max_bytes - size)
        shelf.lru[text] = shelf.entries[text] = entry
        shelf.bytes += size
        entry.size = size
        if alias is not None:
            entry.alias = alias
            self.index[alias] = entry
        if absents.bytes:
            # Absents get the room that values leave, and always a tenth of the limits.
            entries = max(self.max_entries - len(values.entries), self.max_entries // 10, 1)
            self._trim(absents, entries, max(self.max_bytes - values.bytes, self.max_bytes // 10))

    def link(self, alias: Hashable, entry: Entry) -> None:
        """Make an entry of this tier reachable by `hit` under another form of its key."""
        self.index.pop(entry.alias, None)
        entry.alias = alias
        self.index[alias] = entry

    def drop(self, text: str) -> None:
        if entry := self.peek(text):
            shelf = self._absents if entry.value is None else self._values
            del shelf.lru[text], shelf.entries[text]
            shelf.bytes -= entry.size
            self.index.pop(entry.alias, None)

    def clear(self, *, absent_only: bool = False, at_once: bool = False) -> None:
        """Takes constant time: `sweep` frees a large tier later."""
        litter: list[Any] = [self.index, self._absents.entries, self._absents.lru]
        large = len(self) > 1000
        self.index, self._absents = {}, _Shelf()
        if not absent_only:
            litter += self._values.entries, self._values.lru
            self._values = _Shelf()
        if large or at_once:
            # Clears that outrun the sweep pay for the oldest, so that memory stays bounded.
            self._litter = [] if at_once else (self._litter + litter)[-_MOST_LITTER:]

    def sweep(self) -> None:
        """Free some of what `clear` left. Needs no lock."""
        litter = self._litter
        for _ in range(_FREED_A_SWEEP):
            if not litter:
                break
            if litter[-1]:
                litter[-1].popitem()
            else:
                litter.pop()

    def _trim(self, shelf: _Shelf, entries: int, size: int) -> None:
        chances = _SECOND_CHANCES
        while shelf.bytes > size or len(shelf.entries) > entries:
            text, entry = shelf.lru.popitem()
            if entry.used and chances:
                chances -= 1
                entry.used = False
                shelf.lru[text] = entry
            else:
                del shelf.entries[text]
                shelf.bytes -= entry.size
                self.index.pop(entry.alias, None)
                self.evictions += 1
