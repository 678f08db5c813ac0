"""Checks what the cache did besides answering: its loads, its errors, its waits, its deliveries."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from tiered._tools.drill.history import ABSENT, History, Load
from tiered._tools.drill.judge.nodes import NodeConditions
from tiered._tools.drill.judge.promises import SLACK, Bounds, Breach
from tiered._tools.drill.spans import Span, grouped, merged

_LEASE = 1.0
"""A lease surely holds this long. After that, a holder that was starved may have lost it."""


class Conduct:
    def __init__(self, history: History, nodes: dict[int, NodeConditions], bounds: Bounds) -> None:
        self._history, self._nodes, self._bounds = history, nodes, bounds
        loads = (load for load in history.loads if load.began >= history.start)
        self._loads = sorted(loads, key=lambda load: load.began)
        self._node_loads = grouped(self._loads, lambda load: load.node)
        by_commit = sorted(history.writes, key=lambda write: write.committed)
        self._writes = grouped(by_commit, lambda write: write.key)

    def __iter__(self) -> Iterator[Breach]:
        yield from self._errors()
        yield from self._undelivered()
        yield from self._detached_loads()
        if self._bounds.enabled:
            yield from self._double_loads()
            yield from self._long_waits()
            for number in self._nodes:
                yield from self._over_the_limits(number)

    def _errors(self) -> Iterator[Breach]:
        calls = [(read.began, read.node, read.key, read.failure) for read in self._history.reads]
        calls += [(w.committed, w.node, w.key, w.failure) for w in self._history.writes]
        for at, node, key, failure in calls:
            if failure and not failure.from_origin:
                yield Breach(5, at, node, key, f"a call raised {failure.name}: {failure.message}")

    def _undelivered(self) -> Iterator[Breach]:
        """A node that is still cut off at the end has failed to recover, but has lost nothing."""
        for number, node in self._nodes.items():
            last = node.samples[-1]
            if last.pending and last.state != "outage":
                what = f"{last.pending} invalidations were never delivered, though Redis was back"
                yield Breach(6, last.began, number, None, what)

    def _detached_loads(self) -> Iterator[Breach]:
        for load in self._loads:
            if load.asked is None and not self._bounds.detaches_loads:
                yield Breach(9, load.began, load.node, load.key, "a load outside its caller")

    def _double_loads(self) -> Iterator[Breach]:
        for loads in grouped(self._loads, lambda load: load.key).values():
            running: list[Load] = []
            for load in loads:
                running = [other for other in running if other.ended > load.began]
                for other in running:
                    if not self._may_overlap(other, load):
                        what = f"a second load while node {other.node} was loading the key"
                        yield Breach(4, load.began, load.node, load.key, what)
                        break
                running.append(load)

    def _may_overlap(self, first: Load, second: Load) -> bool:
        window = self._bounds.coherence_window
        asked = min(
            load.began - SLACK if load.asked is None else load.asked for load in (first, second)
        )
        same_node = first.node == second.node
        if not same_node and (not self._bounds.shares_loads or second.began - asked > _LEASE):
            return True
        if not same_node and any(map(self._ran_out_of_time, (first, second))):
            return True
        one, other = self._nodes[first.node], self._nodes[second.node]
        for span in one.without_lease(first.key) + other.without_lease(first.key):
            # Even in an outage a node loads once. Only its start and its end, which may bring a
            # new epoch, void a flight, and the node's health shows either a little later.
            voids = [Span(edge, edge) for edge in span] if same_node else [span]
            if any(void.meets(asked - window, second.began + SLACK) for void in voids):
                return True
        for write in reversed(self._writes[first.key]):
            # The invalidation voids a lease when Redis has it, and a flight when the node hears.
            voided = self._nodes[write.node].delivery(write)
            if again := self._bounds.invalidate_again_after:
                voided = self._nodes[write.node].deadline(voided + again, window)
            if same_node:
                voided = self._nodes[first.node].deadline(voided, window)
            if write.committed <= second.began and (asked <= voided or self._history.has_outbox):
                return True
        return False

    def _ran_out_of_time(self, load: Load) -> bool:
        """A slow Redis or a stall used up the call's `redis_timeout`, so it loads with no lease."""
        timeout = self._bounds.redis_timeout
        asked = load.began - timeout if load.asked is None else load.asked
        return asked <= load.began - timeout and (
            self._nodes[load.node].stalled(asked, load.began) > 0
            or any(Span(*slow).meets(asked, load.began) for slow in self._history.slowdowns)
        )

    def _long_waits(self) -> Iterator[Breach]:
        """Reads on a cut-off node that took long with no load and no stall to account for it."""
        loading = {
            number: merged(Span(load.began, load.ended) for load in loads)
            for number, loads in self._node_loads.items()
        }
        for read in self._history.reads:
            took = read.ended - read.began
            if took <= SLACK or read.source != "local":
                continue
            node = self._nodes[read.node]
            if not any(
                read.node in cut.nodes and cut.began <= read.began and read.ended <= cut.ended
                for cut in self._history.cuts
            ):
                continue
            known = any(span.began <= read.began <= span.ended for span in node.surely_out)
            allowed = 0 if known else self._bounds.redis_timeout
            took -= node.stalled(read.began, read.ended)
            took -= sum(span.overlap(read.began, read.ended) for span in loading.get(read.node, ()))
            if took > allowed + SLACK:
                what = f"a read waited {took:.3f} s for Redis, where {allowed:g} s is allowed"
                yield Breach(5, read.began, read.node, read.key, what)

    def _over_the_limits(self, number: int) -> Iterator[Breach]:
        bounds, node, loads = self._bounds, self._nodes[number], self._node_loads[number]
        yield from _too_many(loads, bounds.max_loads, "max_loads")
        yield from _too_fast(loads, node, bounds.load_rate, "load_rate")
        for span in node.surely_out:
            # A read that began earlier may have been admitted before the outage was known.
            inside = [
                load
                for load in loads
                if span.began <= (load.asked or load.began - SLACK) and load.began <= span.ended
            ]
            yield from _too_many(inside, bounds.outage_max_loads, "outage_max_loads")
            if bounds.keeps_all:
                reloads = list(self._reloads(number, inside))
                yield from _too_fast(
                    reloads, node, bounds.outage_refresh_rate, "outage_refresh_rate"
                )

    def _reloads(self, number: int, loads: Iterable[Load]) -> Iterator[Load]:
        """The loads of keys for which the node surely held a value that could stand in."""
        held: dict[int, float] = {}
        for read in self._history.reads:
            if read.node == number and read.version != ABSENT and read.source == "local":
                held[read.key] = min(read.ended, held.get(read.key, math.inf))
        for load in loads:
            writes = self._writes[load.key]
            written = bisect_right(writes, load.began, key=lambda write: write.committed)
            since = held.get(load.key, math.inf)
            if not written and since < (load.asked or load.began) < since + self._bounds.stale_ttl:
                yield load


def _too_many(loads: list[Load], limit: float, setting: str) -> Iterator[Breach]:
    ends: list[float] = []
    for load in loads:
        while ends and ends[0] <= load.began:
            heapq.heappop(ends)
        heapq.heappush(ends, load.ended)
        if len(ends) > limit:
            what = f"{len(ends)} loads at once, where {setting} is {limit:g}"
            yield Breach(5, load.began, load.node, None, what)
            return


def _too_fast(
    loads: list[Load], node: NodeConditions, rate: float, setting: str
) -> Iterator[Breach]:
    """A rate allows a burst of one second's worth, and a stall may bunch up some more."""
    starts = [load.began for load in loads]
    for index, began in enumerate(starts):
        for length in (1, 3, 10):
            count = bisect_left(starts, began + length) - index
            seconds = length + 1 + SLACK
            if count <= rate * seconds + 1:
                continue
            if count > rate * (seconds + node.stalled(began - length, began + length)) + 1:
                what = f"{count} loads in {length} s, where {setting} is {rate:g} a second"
                yield Breach(5, began, loads[index].node, None, what)
                return
