"""A replica is one node's copy of a Bloom filter. It is void, and unused, if it may lack a key."""

import math

import msgspec

from tiered._bloom.filter import BloomFilter
from tiered._keys.text import unsealed
from tiered._store.events import Change, Kind

# The notice by which a node that found no usable snapshot asks the others for one.
WANTED = "bloom wanted"
_BUILT = "bloom built "
CLEARS = (Kind.CLEAR, Kind.CLEAR_ABSENT)


class Build(msgspec.Struct, frozen=True):
    """One run of the user's `keys()` function, which fills a filter."""

    id: str
    # The log position that the builder had reached before it called `keys()`.
    began: int
    # When it ended, on the log server's clock, and with how many keys.
    ended: float = 0.0
    keys: int = 0

    @property
    def notice(self) -> str:
        return f"{_BUILT}{self.began} {self.id}"


class Replica:
    """Changed only under the node's lock, except while `keys()` or a snapshot fills it."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.filter: BloomFilter | None = None
        # Whether keys may exist that it does not have.
        self.void = False
        self._added_since_check, self._saturated = math.inf, False
        # The keys that were invalidated while the snapshot was still being fetched.
        self._early: list[str] = []

    def attach(self, bloom: BloomFilter) -> None:
        self.filter = bloom
        early, self._early = self._early, []
        self.add(early)

    def add(self, texts: list[str]) -> None:
        if self.filter is None:
            self._early += texts
            return
        self._added_since_check += len(texts)
        for text in texts:  # `update` would give up the GIL while the node's lock is held.
            self.filter.add(unsealed(text))

    def is_saturated(self, error_rate: float) -> bool:
        """Whether more keys get through than that. The bits are counted only after many adds."""
        if self.filter and self._added_since_check > self.filter.capacity // 500:
            self._added_since_check = 0
            self._saturated = self.filter.estimated_error_rate > error_rate
        return self._saturated

    def absorb(self, change: Change, position: int | None) -> None:
        """Apply a change. It has no position if it is this node's own, not yet in the log."""
        if change.kind is Kind.KEY:
            self.add(change.names)
        elif change.kind in CLEARS:
            self.void |= position is None or position > self.build.began
        elif change.kind is Kind.NOTICE:
            self.void |= any(map(self._outdated_by, change.names))

    def _outdated_by(self, notice: str) -> bool:
        """Whether it announces another build, which may have found keys that this one did not."""
        if not notice.startswith(_BUILT) or notice == self.build.notice:
            return False
        began = notice.removeprefix(_BUILT).partition(" ")[0]
        return not (began.isdecimal() and int(began[:20]) < self.build.began)
