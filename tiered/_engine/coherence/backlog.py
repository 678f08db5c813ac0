"""The invalidations that a node still owes the fleet, or may come to owe again."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tiered._shared.events import EVERY_TAG, Change, Kind, Target

# Of each: undelivered, waiting to be repeated, and recently delivered.
MAX_TARGETS = 100_000
# Far longer than a demoted primary goes on acknowledging writes.
RECENT_SECONDS = 60.0


def wider(target: Target) -> Target:
    """The one target that covers this and all like it."""
    kind, namespace, _ = target
    return (Kind.CLEAR, namespace, "") if namespace else EVERY_TAG if kind is Kind.TAG else target


def collapse(targets: Collection[Target], keep: int) -> tuple[list[Target], set[Target]]:
    """Which targets to trade for which wider ones, largest group first, to get down to `keep`."""
    excess = len(targets) - keep
    chosen = set()
    for group, size in Counter(map(wider, targets)).most_common():
        if excess <= 0:
            break
        chosen.add(group)
        excess -= size
    return [target for target in targets if wider(target) in chosen], chosen


def changes_of(targets: Iterable[tuple[Target, bytes]]) -> list[Change]:
    """Group targets, each with its `again`."""
    names: dict[tuple[Kind, str, bytes], list[str]] = {}
    for (kind, namespace, name), again in targets:
        names.setdefault((kind, namespace, again), []).append(name)
    return [Change(kind, space, some, again) for (kind, space, again), some in names.items()]


class Delivery(NamedTuple):
    # When it was sent. Replies may come in another order.
    time: float
    mark: bytes
    position: int
    changes: list[Change]


class Recent:
    """What was delivered lately, to send again should Redis turn out to have forgotten it."""

    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self._size = 0
        # What stands for the deliveries that did not fit, and when the last of them was made.
        self._overflow: dict[Target, float] = {}

    def add(self, delivery: Delivery) -> None:
        self.deliveries.append(delivery)
        self._size += sum(len(change.names) for change in delivery.changes)
        while self._size > MAX_TARGETS:
            oldest = self._pop()
            for change in oldest.changes:
                self._overflow[wider((change.kind, change.namespace, ""))] = oldest.time

    def prune(self, now: float) -> None:
        while self.deliveries and self.deliveries[0].time < now - RECENT_SECONDS:
            self._pop()
        self._overflow = {t: at for t, at in self._overflow.items() if at >= now - RECENT_SECONDS}

    def __iter__(self) -> Iterator[tuple[Target, bytes]]:
        """Each target with the mark that first carried it, newest first."""
        sent = [(delivery, change) for delivery in self.deliveries for change in delivery.changes]
        # What was itself sent again comes from an earlier epoch.
        sent.sort(key=lambda pair: (not pair[1].again, pair[0].time))
        for delivery, change in reversed(sent):
            for name in change.names:
                yield (change.kind, change.namespace, name), change.again or delivery.mark
        for target in self._overflow:
            yield target, b""

    def _pop(self) -> Delivery:
        delivery = self.deliveries.popleft()
        self._size -= sum(len(change.names) for change in delivery.changes)
        return delivery


class Repeats:
    """The second halves of delayed double deletes."""

    def __init__(self) -> None:
        # One queue a delay, so that each is in order of its deadlines.
        self._queues: dict[float, OrderedDict[Target, float]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, targets: Iterable[Target], delay: float, now: float) -> None:
        queue = self._queues.setdefault(delay, OrderedDict())
        for target in targets:
            if len(queue) >= MAX_TARGETS:
                target = wider(target)
            queue[target] = now + delay
            queue.move_to_end(target)

    def next_due(self) -> float:
        return min((next(iter(q.values())) for q in self._queues.values() if q), default=math.inf)

    def take_due(self, now: float) -> list[Target]:
        due = []
        for queue in self._queues.values():
            while queue and next(iter(queue.values())) <= now:
                due.append(queue.popitem(last=False)[0])
        return due
