"""Which namespaces a report lists, so that ten thousand cost about as much as a few hundred.

A report lists the 256 most read, and for 10 minutes any that a command has named. The others are
summed in one entry. Each report reads the counts of 500 of those, in turn.
"""

import heapq
from collections import Counter
from collections.abc import Iterable

from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.stats import Stats
from tiered._fleet.messages import NOT_STORED, UNLISTED

Figures = dict[str, int | float]

MOST_LISTED = 256
# How many of the others each report brings up to date.
_BATCH = 500
WATCHED_FOR = 600.0


def _nonzero(stats: Stats) -> Figures:
    reasons = {NOT_STORED + reason: count for reason, count in stats.not_stored.items()}
    return {name: value for name in Stats.__slots__ if (value := getattr(stats, name))} | reasons


class Listing:
    """Lists the namespaces that an operator watches, then the most read, and sums the rest."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._listed: list[Space] = []
        self._turn = 0
        self._watched: dict[str, float] = {}
        # The counts of each unlisted namespace when they were last read, and their sum.
        self._seen: dict[str, Figures] = {}
        self._rest: Counter[str] = Counter()

    def watch(self, names: Iterable[str]) -> None:
        """List these namespaces for a while. Any thread may call it."""
        self._watched.update(dict.fromkeys(names, self._spaces.clock.now() + WATCHED_FOR))

    def take(self) -> tuple[list[Space], dict[str, Figures], int]:
        """The listed namespaces, a report's stats, and how many are not listed."""
        spaces, now, watched = self._spaces.all(), self._spaces.clock.now(), self._watched
        for name, until in list(watched.items()):
            if until < now:
                del watched[name]
        if len(spaces) <= MOST_LISTED:
            self._listed = spaces
            return spaces, {space.name: _nonzero(space.stats()) for space in spaces}, 0
        turn = spaces[self._turn : self._turn + _BATCH]
        self._turn = self._turn + _BATCH if self._turn + _BATCH < len(spaces) else 0
        wanted = filter(None, map(self._spaces.get, list(watched)))
        stats = {space: space.stats() for space in dict.fromkeys((*self._listed, *wanted, *turn))}
        self._listed = heapq.nlargest(
            MOST_LISTED, stats, lambda s: (s.name in watched or s.bypassed, stats[s].reads)
        )
        listed = {space.name: _nonzero(stats.pop(space)) for space in self._listed}
        for name in listed:
            self._note(name, {})
        for space, each in stats.items():
            self._note(space.name, _nonzero(each))
        return self._listed, {**listed, UNLISTED: dict(+self._rest)}, len(spaces) - MOST_LISTED

    def _note(self, name: str, figures: Figures) -> None:
        if figures != (old := self._seen.get(name, {})):
            self._seen[name] = figures
            self._rest.subtract(old)
            self._rest.update(figures)
