"""Checks that the calls on stored values are linearizable. The drills and the simulation share it.

Each key is compared with one variable, on which every call takes effect at a single moment between
its start and its end. The search looks for an order that explains every answer, and puts off each
call's effect until some call ends ("just-in-time linearization"). It allows for faults:

- A call whose outcome is unknown may take effect at any later time, or never. An `incr` counts
  once at most, and an `add` may be undone. A `set` or `delete` never overrides a write that began
  after it had ended.
- Redis's own faults are calls too. A `rollback` returns to the last `snapshot`, and during a
  `loss` any value may vanish.
- At a `rollback` or a `replay`, any earlier `set` or `delete` may be sent again, which may remove
  older values only. Once it is `settled`, they must be gone.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import accumulate, count
from typing import Any, Literal, NamedTuple

from tiered._tools.drill.spans import grouped

Setback = Literal["snapshot", "rollback", "loss", "replay"]
Store = Literal["set", "save", "add", "replace"]
Kind = Literal["get", Store, "incr", "touch", "delete", "release", "invalidate", Setback]
_REMOVALS = ("set", "delete", "invalidate")
_MOST_STEPS, _STEPS_A_CALL = 2_000_000, 100
"""A search that has found no order by then gives up, and reports the call that it is stuck at."""
_FAULT_COST = 8
"""To assume a fault sets the search back as far as so many calls."""


@dataclass(eq=False, slots=True)
class Call:
    kind: Kind
    """A `save` is a `set` that is never queued or sent again, as that of a framework's session."""
    key: Hashable
    """None for a fault that strikes every key."""
    began: float
    ended: float
    node: int = -1
    value: Any = None
    """What a `set` or `add` stores. An `incr` adds 1."""
    ttl: float = math.inf
    answer: Any = None
    known: bool = True
    """Whether the answer says what happened. After a timeout, it does not."""
    settled: float = math.inf
    """When a `set` or `delete` holds for good, even if it was queued or Redis forgot it."""
    only: Any = None
    """A `release`, or a `touch` with this, leaves any other value alone."""

    def __str__(self) -> str:
        argument = "" if self.value is None else f" of {self.value!r}"
        return f"{self.kind}{argument} answered {self.answer!r}"


class Violation(NamedTuple):
    call: Call
    what: str


class _Entry(NamedTuple):
    value: Any
    written: Call
    """A counter's first call, since an `incr` keeps no queued `delete` from ending it."""
    timed: Call
    """The call that gave it its ttl."""


_NEVER = Call("delete", None, -math.inf, -math.inf)
_EMPTY = _Entry(None, _NEVER, _NEVER)


class _State(NamedTuple):
    entry: _Entry = _EMPTY
    snapshot: _Entry | None = None
    done: frozenset[Call] = frozenset()
    """The calls in progress that have already taken effect."""
    counted: int = 0
    """How many of the unknown increments have."""


def violations(calls: Iterable[Call], slack: float) -> Iterator[Violation]:
    """For each key, the first answer that no order explains.

    `slack` is how far a node may be wrong about Redis's clock, in seconds.
    """
    by_key = grouped(calls, lambda call: call.key)
    faults = by_key.pop(None, [])
    for own in by_key.values():
        if violation := _Search([*own, *faults], slack).run():
            yield violation


class _Moment(NamedTuple):
    """The end of a call, with all that may have taken effect by then."""

    ending: Call
    running: list[Call]
    unknown: list[Call]
    unknown_increments: list[Call]


class _Search:
    def __init__(self, calls: list[Call], slack: float) -> None:
        self._slack = slack
        removals = (call for call in calls if call.kind in _REMOVALS)
        self._removals = sorted(removals, key=lambda call: call.began)
        # For each of them: when the first of it and the later ones is settled.
        settled = (max(call.ended, call.settled) for call in reversed(self._removals))
        self._first_settled = [*accumulate(settled, min, initial=math.inf)][::-1]
        self._moments = list(self._moments_of(calls))

    def run(self) -> Violation | None:
        """Depth first, but a step that needs a fault waits until the last few choices are tried."""
        order, furthest, steps = count(0, -1), 0, 0
        # Each has its rank, its moment and state, and whether the steps to take there are faults.
        ahead = [(0, next(order), 0, _State(), False)]
        seen: set[tuple[int, _State]] = set()
        while ahead and steps < _MOST_STEPS + _STEPS_A_CALL * furthest:
            rank, _, index, state, by_fault = heappop(ahead)
            if index == len(self._moments):
                return None
            moment, onward = self._moments[index], []
            if moment.ending in state.done or (moment.ending.kind == "loss" and not by_fault):
                onward.append((index + 1, state._replace(done=state.done - {moment.ending})))
            if moment.ending not in state.done:
                if not by_fault:
                    heappush(ahead, (rank + _FAULT_COST, next(order), index, state, True))
                take = self._faults if by_fault else self._steps
                onward += ((index, step) for step in take(state, moment))
            steps += 1 + len(onward)
            for at, step in reversed(onward):
                if (at, step) not in seen:
                    seen.add((at, step))
                    furthest = max(furthest, at)
                    heappush(ahead, (rank + index - at, next(order), at, step, False))
        call = self._moments[min(furthest, len(self._moments) - 1)].ending
        held = sorted({repr(state.entry.value) for index, state in seen if index == furthest})
        what = f"{call}, while the key held {' or '.join(held[:4] or ['None'])}"
        return Violation(call, what + f" (in the first {len(seen):,} states tried)" * bool(ahead))

    def _moments_of(self, calls: list[Call]) -> Iterator[_Moment]:
        edges = [(call.began, False, call) for call in calls]
        edges += [(call.ended, True, call) for call in calls if call.known]
        running: list[Call] = []
        unknown: list[Call] = []
        increments: list[Call] = []
        for _, ends, call in sorted(edges, key=lambda edge: edge[:2]):
            if ends:
                running.remove(call)
                yield _Moment(call, [call, *running], unknown, increments)
            elif call.known:
                running.append(call)
            elif call.kind == "incr":
                increments = [*increments, call]
            elif call.kind != "get":
                unknown = [call, *unknown]
            if call.kind in ("rollback", "replay") and not ends:
                sent = (each for each in self._removals if each.known and each.began < call.ended)
                # The last one removes all that the others do, except its own value.
                last = sorted(sent, key=lambda each: each.ended)[-2:]
                unknown = unknown + [replace(each, kind="invalidate", known=False) for each in last]

    def _steps(self, state: _State, moment: _Moment) -> list[_State]:
        """The states that follow if one of the calls in progress takes effect."""
        entry, snapshot, done, counted = state
        steps = []
        for call in moment.running:
            if call in done or call.kind == "loss":
                continue
            if call.kind == "snapshot":
                steps.append(_State(entry, entry, done | {call}, counted))
            elif call.kind == "rollback":
                steps += [_State(snapshot, snapshot, done | {call}, counted)] if snapshot else []
            elif (outcome := _apply(call, self._seen_by(call, entry))) == (entry, call.answer):
                # A call that changes nothing loses nothing by going first.
                return [state._replace(done=done | {call})]
            elif outcome[1] == call.answer:
                steps.append(_State(outcome[0], snapshot, done | {call}, counted))
        return steps

    def _faults(self, state: _State, moment: _Moment) -> Iterator[_State]:
        """Those that follow from a loss, an expiry or a call whose outcome is unknown."""
        entry, snapshot, done, counted = state
        may_vanish = False
        if any(call.kind == "loss" for call in moment.running):
            yield state._replace(entry=_EMPTY)
        # They are all alike, so the earliest may go first.
        for call in moment.unknown_increments[counted : counted + 1]:
            yield _State(_apply(call, entry)[0], snapshot, done, counted + 1)
        for call in moment.unknown:
            is_overtaken = entry.written.began > call.ended + self._slack
            if is_overtaken and call.kind not in ("add", "touch", "release"):
                continue
            may_vanish |= call.kind in _REMOVALS and not _repeats(call, entry.written)
            may_vanish |= call.kind == "add" and call is entry.written
            if call.kind in ("set", "save", "add", "replace", "touch", "release"):
                yield state._replace(entry=_apply(call, entry)[0])
        if may_vanish or moment.ending.ended > entry.timed.began + entry.timed.ttl - self._slack:
            yield state._replace(entry=_emptied(entry))

    def _seen_by(self, call: Call, entry: _Entry) -> _Entry:
        """The entry, or none if it had to be gone before the call began."""
        if entry.value is None or not (entry.written.known and entry.timed.known):
            return entry
        changed = max(entry.written.ended, entry.timed.ended) + self._slack
        later = bisect_right(self._removals, changed, key=lambda each: each.began)
        expired = entry.timed.ended + entry.timed.ttl + self._slack
        return _emptied(entry) if call.began > min(expired, self._first_settled[later]) else entry


def _emptied(entry: _Entry) -> _Entry:
    return _Entry(None, entry.written, _NEVER)


def _repeats(call: Call, write: Call) -> bool:
    """Whether `call` is an acknowledged write, sent again. It must spare its own value."""
    return write.known and (call.node, call.began) == (write.node, write.began)


def _apply(call: Call, entry: _Entry) -> tuple[_Entry, Any]:
    """What a call does to an entry, and what it answers."""
    live = entry.value is not None and call.only in (None, entry.value)
    match call.kind:
        case "get":
            return entry, entry.value
        case "replay":
            return entry, None
        case "add" if live:
            return entry, False
        case "replace" | "release" if not live:
            return entry, False
        case "set" | "save" | "add" | "replace":
            return _Entry(call.value, call, call), True
        case "incr":
            total = (entry.value or 0) + 1
            return entry._replace(value=total) if live else _Entry(total, call, call), total
        case "touch":
            return entry._replace(timed=call) if live else entry, live
        case _:
            return _Entry(None, call, _NEVER), live or call.kind == "invalidate"
