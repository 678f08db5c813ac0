"""A replica is one node's copy of a Bloom filter. It is void once it may lack a key."""

import msgspec

from tiered._bloom.filter import BloomFilter
from tiered._keys.text import unsealed
from tiered._store.events import Change, Kind

# The notice by which a node that found no usable snapshot asks the others for one.
WANTED = "bloom wanted"
_BUILT = "bloom built "
CLEARS = (Kind.CLEAR, Kind.CLEAR_ABSENT)


class Build(msgspec.Struct, frozen=True):
    """One reading of the user's `keys()`."""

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
        self.added = 0
        self._early: list[str] = []

    def attach(self, bloom: BloomFilter) -> None:
        self.filter = bloom
        early, self._early = self._early, []
        self.add(early)

    def add(self, texts: list[str]) -> None:
        if self.filter is None:
            self._early += texts
            return
        self.added += len(texts)
        for text in texts:  # `update` would give up the GIL while the node's lock is held.
            self.filter.add(unsealed(text))

    def absorb(self, change: Change, position: int | None) -> None:
        """Take a change of the namespace. No position: this node's own, not yet in the log."""
        if change.kind is Kind.KEY:
            self.add(change.names)
        elif change.kind in CLEARS:
            self.void |= position is None or position > self.build.began
        elif change.kind is Kind.NOTICE:
            self.void |= any(map(self._outdated_by, change.names))

    def _outdated_by(self, notice: str) -> bool:
        """Another build, unless it surely began earlier, may have found keys that this did not."""
        if not notice.startswith(_BUILT) or notice == self.build.notice:
            return False
        began = notice.removeprefix(_BUILT).partition(" ")[0]
        return not (began.isdecimal() and int(began[:20]) < self.build.began)
