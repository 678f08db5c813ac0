"""Recent traffic, worked out from the growth of the counts in the nodes' reports."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tiered._fleet import reporter
from tiered._fleet.messages import Report

# Recent figures cover this many seconds, and the history this many.
RECENT, HISTORY = 10, 300
_HITS = ("local_hits", "redis_hits", "stale_served", "bloom_rejections")
_RATED = {*_HITS, "shared", "misses", "loads", "load_errors", "overloaded"}

Rates = dict[str, float]
_Second = defaultdict[str | None, defaultdict[str, float]]


def report_delay() -> float:
    """The longest that a node takes to report a change in its counts."""
    return reporter.INTERVAL * 1.5


class Traffic:
    """Times are on Redis's clock. A namespace of None stands for all of them."""

    def __init__(self) -> None:
        # By live node, its reports of the recent seconds and the last one before those.
        self._reports: dict[str, deque[Report]] = {}
        self._grown: dict[str, tuple[dict[str | None, Rates], float]] = {}
        self._seconds: dict[int, _Second] = {}
        # Since when there has been no gap, and until when the nodes have reported.
        self._since = self._until = math.inf

    def add(self, nodes: Sequence[Report], now: float) -> None:
        """With no nodes, as when Redis is down, the time until the next report is a gap."""
        self._since = min(self._since, math.ceil(now)) if nodes else math.inf
        self._until = min(now - report_delay(), max((node.time for node in nodes), default=now))
        self._reports = {node.id: self._reports.get(node.id) or deque([node]) for node in nodes}
        grown = {}
        for node in nodes:
            if (reports := self._reports[node.id])[-1].time < node.time:
                self._spread(reports[-1], node)
                reports.append(node)
            while len(reports) > 1 and reports[1].time <= now - RECENT:
                reports.popleft()
            # A node that posts nothing new is idle.
            if (seconds := max(node.time, now - report_delay()) - reports[0].time) > 0:
                grown[node.id] = growth(reports[0], node), seconds
        self._grown = grown
        self._seconds = {at: each for at, each in self._seconds.items() if at > now - HISTORY}

    def recent(self, nodes: Iterable[Report], namespace: str | None) -> Rates | None:
        """Counts a second, summed over the nodes. None until one has been watched long enough."""
        if not (known := [each for node in nodes if (each := self._grown.get(node.id))]):
            return None
        rates: Rates = dict.fromkeys(_RATED, 0.0)
        for counts, seconds in known:
            for name, count in counts.get(namespace, {}).items():
                rates[name] += count / seconds
        hits = sum(rates[name] for name in _HITS)
        return rates | {"hits": hits, "reads": hits + rates["shared"] + rates["misses"]}

    def history(self, namespace: str | None) -> dict[int, Mapping[str, float]]:
        """The counts in each second for which there is data."""
        known = ((at, each) for at, each in list(self._seconds.items()) if at + 1 <= self._until)
        return {at: dict(each.get(namespace, ())) for at, each in known}

    def _spread(self, old: Report, new: Report) -> None:
        """Shares out what was counted between two reports over the seconds between them."""
        grown = growth(old, new)
        for at, part in spread(old.time, new.time):
            if at < self._since:
                continue
            second = self._seconds.setdefault(at, _Second(lambda: defaultdict(float)))
            for namespace, counts in grown.items():
                for name, count in counts.items():
                    second[namespace][name] += count * part


def spread(began: float, ended: float) -> Iterator[tuple[int, float]]:
    """The whole seconds that a span touches, each with its part of the span."""
    for at in range(int(began), math.ceil(ended) if ended > began else 0):
        yield at, (min(at + 1, ended) - max(at, began)) / (ended - began)


def growth(old: Report, new: Report) -> dict[str | None, Rates]:
    """By namespace, how much each count has grown, if it has."""

    def between(before: Mapping[str, float], after: Mapping[str, float]) -> Rates:
        grown = ((name, after[name] - before.get(name, 0)) for name in _RATED & after.keys())
        return {name: amount for name, amount in grown if amount > 0}

    def total(report: Report) -> Rates:
        return {name: sum(each.get(name, 0) for each in report.stats.values()) for name in _RATED}

    grown: dict[str | None, Rates] = {None: between(total(old), total(new))}
    for namespace, after in new.stats.items():
        if namespace in old.stats or not old.unlisted:  # Or its earlier counts are not known.
            grown[namespace] = between(old.stats.get(namespace, {}), after)
    return grown
