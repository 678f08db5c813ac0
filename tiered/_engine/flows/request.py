"""One call that reads, and each key that it wants."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import msgspec

from tiered._base.call import Call
from tiered._engine import stats
from tiered._engine.loading.flights import Ending, Flight, Source
from tiered._engine.loading.leases import Lease
from tiered._engine.space import Space
from tiered._engine.transactions import Transaction
from tiered._local.entry import Entry

# How long a caller that may be part of a deadlock waits for another's load.
PATIENCE = 2.0


class Want(msgspec.Struct, eq=False, gc=False):
    text: str
    alias: Hashable
    key: Any

    # The answer. No source: there is none.
    value: Any = None
    source: Source | None = None
    stale: bool = False
    born: float = math.inf
    outcome: int = stats.MISS

    # The local entry that the read found, and what may answer if nothing better does.
    seen: Entry | None = None
    stand_in: Entry | None = None
    stand_in_source: Source = "local"
    # Redis is out of reach for this key.
    cut_off: bool = False
    # The flight that this call leads, and the lease that it holds.
    flight: Flight | None = None
    lease: Lease | None = None
    # Where in the log the load began.
    epoch: bytes = b""
    position: int = 0

    def answer(self, value: Any, source: Source, outcome: int, born: float) -> None:
        self.value = value
        self.source = source
        self.outcome = outcome
        self.born = born

    def answer_stale(self) -> bool:
        """Let the stand-in answer, if there is one."""
        if entry := self.stand_in:
            self.answer(entry.copy(), self.stand_in_source, stats.STALE_SERVED, entry.born)
            self.stale = True
        return entry is not None


class Running:
    """A loader that the current thread or task is inside."""

    def __init__(self, space: Space, wants: Sequence[Want]) -> None:
        self.space = space
        self.wants = wants
        # A task that the loader started may outlive it.
        self.over = False
        # The transactions that it has read from, on whichever thread.
        self.used: set[Transaction] = set()


RUNNING: ContextVar[tuple[Running, ...]] = ContextVar("tiered.loaders", default=())


class Request(msgspec.Struct, eq=False):
    space: Space
    call: Call
    loader: Callable[..., Any] | None
    # The loader takes the list of missing keys and returns a mapping, instead of taking nothing.
    batch: bool = False
    tags: tuple[str, ...] = ()
    unless: Callable[[Any], object] | None = None
    # What will not do as an answer: a stale value; an expired one; the fallback.
    fresh: bool = False
    unexpired: bool = False
    no_fallback: bool = False
    # A background reload: only what is not yet due for one counts as a hit.
    reloading: bool = False

    # Whether the node knew of all invalidations older than the window when the call began.
    trusted: bool = True
    # Redis failed it for some key, so its loads keep to the outage limits.
    cut_off: bool = False
    transactions: Sequence[Transaction] = ()
    # The keys to reload in the background once the call has its answers.
    due: list[Want] | None = None
    _patient_until: float | None = None

    def writing(self) -> bool:
        return any(each.writing for each in self.transactions)

    def touched(self, text: str, tags: Sequence[str]) -> bool:
        return any(each.touched(self.space.name, text, tags) for each in self.transactions)

    def reload_later(self, want: Want) -> None:
        if self.due is None:
            self.due = []
        self.due.append(want)

    def patience(self) -> float:
        """How much longer this call may wait for others' loads.

        A loader may be what the other load is waiting for, and so may a loop that this call blocks.
        """
        now = self.space.node.clock()
        if self._patient_until is None:
            risky = nested() or self.call.runtime.stalls_a_loop()
            self._patient_until = now + PATIENCE if risky else math.inf
        return self._patient_until - now

    def end_flights(self, wants: Sequence[Want], outcome: Exception | Ending) -> None:
        """End the flights that are still open without an entry."""
        for want in wants:
            if flight := want.flight:
                want.flight = None
                with self.space.node.lock:
                    self.space.end_flight(want.text, flight, outcome)


def nested() -> bool:
    return any(not running.over for running in RUNNING.get())
