"""Recent traffic, worked out from the growth of the counts in the nodes' reports."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tiered._fleet import reporter
from tiered._fleet.messages import Report

# Recent figures cover this many seconds, and the history this many.
RECENT, HISTORY = 10, 300
_RATED = (
    *("local_hits", "redis_hits", "stale_served", "bloom_rejections", "shared", "misses"),
    *("loads", "load_errors", "overloaded"),
)

Rates = dict[str, float]
_Second = defaultdict[str | None, Counter[str]]
_IDLE = _Second()


def report_delay() -> float:
    """The longest that a node takes to report a change in its counts."""
    return reporter.INTERVAL * 1.5


class Traffic:
    """Times are on Redis's clock. A namespace of None stands for all of them."""

    def __init__(self) -> None:
        # By live node, its reports of the recent seconds and the last one before those.
        self._reports: dict[str, deque[Report]] = {}
        self._seconds: dict[int, _Second] = {}
        self._known: deque[int] = deque(maxlen=HISTORY)
        self._known_until = self._now = math.inf

    def add(self, nodes: Sequence[Report], now: float) -> None:
        """With no nodes, as when Redis is down, the time until the next report is a gap."""
        self._now = now
        self._reports = {node.id: self._reports.get(node.id) or deque([node]) for node in nodes}
        for node in nodes:
            if (reports := self._reports[node.id])[-1].time < node.time:
                self._spread(reports[-1], node)
                reports.append(node)
            while len(reports) > 1 and reports[1].time <= now - RECENT:
                reports.popleft()
        if nodes and self._known_until < math.inf:
            until = math.floor(min(now - report_delay(), max(node.time for node in nodes)))
            self._known.extend(range(max(int(self._known_until), until - HISTORY), until))
            self._known_until = max(self._known_until, until)
        else:
            self._known_until = math.ceil(now) if nodes else math.inf
        self._seconds = {at: each for at, each in self._seconds.items() if at > now - HISTORY}

    def recent(self, nodes: Iterable[Report], namespace: str | None) -> Rates | None:
        """Counts a second, summed over the nodes. None until one has been watched long enough."""
        known = []
        for reports in filter(None, (self._reports.get(node.id) for node in nodes)):
            # A node that posts nothing new is idle.
            seconds = max(reports[-1].time, self._now - report_delay()) - reports[0].time
            if seconds > 0:
                known.append((_growth(reports[0], reports[-1], namespace), seconds))
        rates = {name: sum(grown[name] / seconds for grown, seconds in known) for name in _RATED}
        return rates if known else None

    def history(self, namespace: str | None) -> dict[int, Mapping[str, float]]:
        """The counts in each second for which there is data."""
        known = (at for at in list(self._known) if at > self._now - HISTORY)
        return {at: dict(self._seconds.get(at, _IDLE).get(namespace, ())) for at in known}

    def _spread(self, old: Report, new: Report) -> None:
        """Shares out what was counted between two reports over the seconds between them."""
        growths = {name: +_growth(old, new, name) for name in (None, *new.stats)}
        for at in range(int(max(old.time, new.time - HISTORY)), math.ceil(new.time)):
            share = (min(at + 1, new.time) - max(at, old.time)) / (new.time - old.time)
            second: Any = self._seconds.setdefault(at, defaultdict(Counter))
            for name, grown in growths.items():
                for count, amount in grown.items():
                    second[name][count] += amount * share


def _growth(old: Report, new: Report, namespace: str | None) -> Counter[str]:
    if namespace is not None and old.unlisted and namespace not in old.stats:
        return Counter()  # Its earlier counts are not known.
    grown: Counter[str] = Counter()
    for report, add in (new, grown.update), (old, grown.subtract):
        for name in report.stats if namespace is None else [namespace]:
            add({count: n for count, n in report.stats.get(name, {}).items() if count in _RATED})
    return +grown
