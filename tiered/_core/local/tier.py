"""A namespace's LRU, bounded in entries and bytes.

Writers hold the node's lock. Hits take none: they read the plain dict `index` and flag the entry
as used, and eviction applies the flags by moving such entries to the young end of the LRU.

Only an entry that needs no closer look is in `index`. So to doubt or to hold back all of them,
the index is replaced, and a read that misses it judges the entry and links it again.

Absents use the room that values leave, and always have a tenth of both limits on top, so a flood of
them evicts no value. Real memory was measured at 0.93 to 1.11 times `local_bytes`.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any, ClassVar

from tiered._core.clock import Clock
from tiered._core.health import NodeHealth
from tiered._core.local.entry import STAND_IN, Entry, Generation
from tiered._core.local.hit import MISS as MISS
from tiered._core.local.hit import hit as _hit
from tiered._core.local.room import Room
from tiered._core.local.tags import TagIndex
from tiered._values.coder import Raised

# The entry, its times, its key's header and its places in the index and the LRU.
ENTRY_OVERHEAD = 420
TAG_OVERHEAD = 300
# Bounds the time for which one eviction holds the lock.
_SECOND_CHANCES = 128
_FEWEST_SIGHTINGS = 64
_MOST_LITTER = 20
_FREED_A_SWEEP = 20_000


class _Shelf:
    __slots__ = ("bytes", "entries")

    def __init__(self) -> None:
        # Oldest first. Unlike an `LRUCache`, it can be read without the lock.
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        self.bytes = 0


def _weight(text: str, entry: Entry) -> int:
    size = entry.size + ENTRY_OVERHEAD + len(text)
    return size if entry.tags is None else size + TAG_OVERHEAD * len(entry.tags.names)


class LocalTier:
    __slots__ = (
        "_absents",
        "_carried",
        "_litter",
        "_room",
        "_sightings",
        "_values",
        "clock",
        "evictions",
        "generation",
        "health",
        "held",
        "hits",
        "index",
        "loading",
        "max_bytes",
        "max_entries",
        "puts",
        "tags",
    )

    def __init__(
        self,
        entries: int,
        size: int,
        room: Room,
        tags: TagIndex,
        clock: Clock,
        health: NodeHealth,
        loading: Callable[[], Any],
    ) -> None:
        self.max_entries = entries
        self.max_bytes = size
        self._room = room
        self.tags = tags
        self.clock = clock
        self.health = health
        # Inside a loader a read has to be noted as its input, so it is no plain hit.
        self.loading = loading
        # Entries by the caller's own form of the key, so that a hit builds no text.
        self.index: dict[Hashable, Entry] = {}
        # The keys that are kept out of the index; "" stands for all.
        self.held: Counter[str] = Counter()
        self.generation = Generation()
        self._carried: list[Generation] = []
        # A float, exact to 2**53, because a new int would add a tenth to the cost of a hit.
        self.hits = 0.0
        self.puts = self.evictions = 0
        # Apart, so that a flood of absent keys cannot push real values out.
        self._values = _Shelf()
        self._absents = _Shelf()
        self._sightings: set[str] = set()
        self._litter: list[Any] = []

    # `hit(alias)` gives the value of a fresh entry, or MISS.
    hit: ClassVar = _hit

    def peek(self, text: str) -> Entry | None:
        return self._values.entries.get(text) or self._absents.entries.get(text)

    def peek_local_only(self, text: str) -> Entry | None:
        """A live value of which Redis knows nothing."""
        entry = self._values.entries.get(text)
        if entry and entry.local_only and entry.generation is self.generation:
            return None if entry.gone() or self.clock.now() >= entry.expires else entry
        return None

    def local_only_texts(self) -> list[str]:
        entries = self._values.entries.items()
        return [text for text, each in entries if each.local_only and self.peek_local_only(text)]

    def texts(self) -> list[str]:
        return [*self._values.entries, *self._absents.entries]

    def has_any(self, texts: Collection[str]) -> bool:
        values, absents = self._values.entries, self._absents.entries
        return not (
            values.keys().isdisjoint(texts) and (not absents or absents.keys().isdisjoint(texts))
        )

    def __len__(self) -> int:
        return len(self._values.entries) + len(self._absents.entries)

    @property
    def bytes(self) -> int:
        return self._values.bytes + self._absents.bytes

    def admit(self, texts: Collection[str]) -> Collection[str]:
        """Which of these Redis hits to keep: all if there is room, or else those read twice lately.

        Needs no lock.
        """
        values, seen = self._values, self._sightings
        if not self.max_entries:
            return ()
        if (kept := len(values.entries)) < self.max_entries:
            space = min(self.max_bytes - values.bytes, self._room.free)
            if not kept or space * kept > values.bytes:
                return texts
        admitted = seen.intersection(texts)
        if len(seen) > _FEWEST_SIGHTINGS and len(seen) * 3 > kept * 2:
            seen.clear()
        seen.update(texts)
        return admitted

    def put(self, text: str, alias: Hashable, entry: Entry) -> None:
        if not self.max_entries:
            return
        values, absents, room = self._values, self._absents, self._room
        if text in values.entries or text in absents.entries:
            self.drop(text)
        size = _weight(text, entry)
        if size > self.max_bytes:
            return
        shelf = absents if entry.value is None else values
        if type(entry.value) is Raised:  # Whether it is raised depends on the call.
            shelf, alias = absents, None
        # Room is made first: the newcomer has had no chance to be used.
        if shelf is values:
            while len(values.entries) >= self.max_entries or values.bytes + size > self.max_bytes:
                self._evict(values)
        if room.free < size:
            room.make(size)
        if entry.tags is not None:
            self.tags.attach(entry.tags)
        if entry.generation is STAND_IN:
            alias = None
        else:
            entry.generation = self.generation
        shelf.entries[text] = entry
        shelf.bytes += size
        room.free -= size
        self.puts += 1
        if alias is not None and not (self.held and self.holds(text)):
            entry.alias = alias
            self.index[alias] = entry
        if absents.bytes:
            # Absents get the room that values leave, and always a tenth of the limits.
            entries = max(self.max_entries - len(values.entries), self.max_entries // 10, 1)
            size = max(self.max_bytes - values.bytes, self.max_bytes // 10)
            while len(absents.entries) > entries or absents.bytes > size:
                self._evict(absents)

    def link(self, text: str, alias: Hashable, entry: Entry) -> None:
        """Let `hit` find the entry under this form of its key, unless it needs a closer look."""
        current = entry.generation is self.generation and self.peek(text) is entry
        if current and not self.holds(text) and type(entry.value) is not Raised:
            self.index.pop(entry.alias, None)
            entry.alias = alias
            self.index[alias] = entry

    def holds(self, text: str) -> bool:
        return text in self.held or "" in self.held

    def hold(self, text: str, change: int) -> None:
        """Add or remove a hold on a key. Reads of a held key skip `hit` and take the full path."""
        self.held[text] += change
        if not self.held[text]:
            del self.held[text]
        elif not text:
            self.unlink_all()
        elif entry := self.peek(text):
            self.index.pop(entry.alias, None)

    def drop(self, text: str) -> None:
        for shelf in self._values, self._absents:
            if entry := shelf.entries.get(text):
                self.index.pop(entry.alias, None)  # First, so that an interrupt leaves no hit.
                del shelf.entries[text]
                self._forget(shelf, text, entry)

    def evict(self) -> None:
        values, absents = self._values, self._absents
        self._evict(absents if absents.bytes * 10 > values.bytes else values)

    def end_generation(self, vouched_until: float, carried_until: float) -> None:
        """Mark every entry as possibly stale. Older generations stand in no longer than these."""
        ended, self.generation = self.generation, Generation()
        ended.carried_until, ended.vouched_until = carried_until, vouched_until
        self._carried = [each for each in self._carried if each.carried_until > vouched_until]
        for each in self._carried:
            each.carried_until = min(each.carried_until, carried_until)
        self._carried.append(ended)
        self.unlink_all()

    def clear_generation(self) -> None:
        """Clear the current generation, and keep the possibly stale entries of earlier ones."""
        self.generation.cleared, self.generation = True, Generation()
        self.unlink_all()

    def clear(self, *, absent_only: bool = False) -> None:
        """Takes constant time: `sweep` frees a large tier later."""
        self.unlink_all()
        self._room.free += self.bytes
        self._discard(self._absents.entries)
        self._absents = _Shelf()
        if not absent_only:
            self._discard(self._values.entries)
            self._values = _Shelf()
        self._room.free -= self.bytes

    def sweep(self, *, everything: bool = False) -> None:
        """Free some of what was discarded. Needs no lock."""
        litter = self._litter
        if everything:
            litter.clear()
        for _ in range(_FREED_A_SWEEP):
            if not litter:
                break
            if litter[-1]:
                litter[-1].popitem()
            else:
                litter.pop()

    def unlink_all(self) -> None:
        index, self.index = self.index, {}
        self._discard(index)

    def _discard(self, mapping: Any) -> None:
        if len(mapping) > 1000:
            # Clears that outrun the sweep pay for the oldest, so that memory stays bounded.
            self._litter = [*self._litter, mapping][-_MOST_LITTER:]

    def _evict(self, shelf: _Shelf) -> None:
        entries, chances = shelf.entries, _SECOND_CHANCES
        text, entry = entries.popitem(False)
        while entry.used and chances:
            chances -= 1
            entry.used = False
            entries[text] = entry
            text, entry = entries.popitem(False)
        self._forget(shelf, text, entry)
        self.evictions += 1

    def _forget(self, shelf: _Shelf, text: str, entry: Entry) -> None:
        size = _weight(text, entry)
        shelf.bytes -= size
        self._room.free += size
        self.index.pop(entry.alias, None)
