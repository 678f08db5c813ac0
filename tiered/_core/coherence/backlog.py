"""Bounded records of invalidations that a node may have to send again."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from tiered._store.events import EVERY_TAG, Cause, Change, Kind, Target

# The limit for each of three records: undelivered, waiting to be repeated, and recently delivered.
MAX_TARGETS = 100_000
# Far longer than a demoted primary goes on acknowledging writes.
RECENT_SECONDS = 60.0


def wider(target: Target) -> Target:
    """The one target that covers this and all like it."""
    kind, namespace, _ = target
    return (Kind.CLEAR, namespace, "") if namespace else EVERY_TAG if kind is Kind.TAG else target


def collapse(targets: Collection[Target], excess: int) -> tuple[list[Target], set[Target]]:
    """Choose groups of targets to replace with one wider target each, largest group first."""
    chosen = set()
    for group, size in Counter(map(wider, targets)).most_common():
        if excess <= 0:
            break
        chosen.add(group)
        excess -= size
    return [target for target in targets if wider(target) in chosen], chosen


def changes_of(targets: Iterable[Target]) -> Iterable[Change]:
    changes: dict[tuple[Kind, str], Change] = {}
    for kind, namespace, name in targets:
        if change := changes.get((kind, namespace)):
            change.names.append(name)
        else:
            changes[kind, namespace] = Change(kind, namespace, [name])
    return changes.values()


def repeated(change: Change, event_id: bytes, latest: float) -> Change:
    """The change as it is sent again. `latest` dates one from release 0.2, which has no time."""
    cause = change.cause if change.latest or change.ends_entries else Cause.TOUCH
    again = change.again or event_id
    return replace(change, again=again, cause=cause, latest=change.latest or latest)


class Delivery(msgspec.Struct, gc=False):
    # When it was sent. Replies may come in another order.
    time: float
    event_id: bytes
    position: int
    changes: list[Change]


class Recent:
    """What was delivered lately, to send again should Redis turn out to have forgotten it."""

    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self._size = 0
        # One clear for each namespace whose deliveries did not fit.
        self._overflow: dict[Target, Delivery] = {}

    def add(self, delivery: Delivery) -> None:
        self.deliveries.append(delivery)
        for change in delivery.changes:
            self._size += len(change.names)
        while self._size > MAX_TARGETS:
            oldest = self._pop()
            for change in oldest.changes:
                self._overflow[wider((change.kind, change.namespace, ""))] = oldest

    def prune(self, now: float) -> None:
        while self.deliveries and self.deliveries[0].time < now - RECENT_SECONDS:
            self._pop()
        self._overflow = {t: d for t, d in self._overflow.items() if d.time >= now - RECENT_SECONDS}

    def after(self, position: int) -> Iterator[Change]:
        """The changes that were logged after the position, ready to be sent again."""
        later = [each for each in self.deliveries if each.position > position]
        sent = [(delivery, change) for delivery in later for change in delivery.changes]
        # A change that was already a resend belongs to an earlier epoch.
        sent.sort(key=lambda pair: (not (pair[1].late and pair[1].again), pair[0].time))
        for delivery, change in sent:
            yield repeated(change, delivery.event_id, 0)
        for (kind, namespace, _), last in self._overflow.items():
            if last.position > position:
                latest = max(change.latest for change in last.changes)
                yield Change(kind, namespace, [""], b"", Cause.OVERFLOW, 0.0, latest)

    def _pop(self) -> Delivery:
        delivery = self.deliveries.popleft()
        for change in delivery.changes:
            self._size -= len(change.names)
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
