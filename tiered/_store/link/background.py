"""Queries that run in background threads, so that a dead server delays no caller."""

import queue
from collections.abc import Callable, Sequence

from tiered._base import threads
from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.locks import new_lock
from tiered._base.runtime import BLOCKING, Signal
from tiered._store.link.parts import Parts
from tiered._store.link.waiting import again, wait_for

IDLE_SECONDS = 2.0


class BackgroundQuery:
    """Runs `work` at each `nudge`, one run at a time, in a thread that ends when it is idle."""

    def __init__(self, parts: Parts, work: Callable[[Budget], None]) -> None:
        self.parts, self.work = parts, work
        self.error: NoReply | None = None  # Of the last run.
        self.after_fork()
        parts.add(self)

    def after_fork(self) -> None:
        self.lock = new_lock()
        self.orders: queue.SimpleQueue[Budget | None] = queue.SimpleQueue()
        self.has_thread = False
        self.done = Signal()
        self.done.fire()

    @property
    def healthy(self) -> bool:
        """Whether the last run has ended well, so that a new one is worth waiting for."""
        return self.done.fired and not self.error

    def nudge(self, timeout: float) -> Signal:
        """Start a run unless one is under way. The signal fires at its end."""
        with self.lock:
            if self.done.fired:
                done, budget = Signal(), Budget(BLOCKING, timeout)
                try:
                    self.done = done
                    self.has_thread = self.has_thread or bool(threads.start("ask", self.serve))
                    (self.orders.put if self.has_thread else self.run)(budget)
                except BaseException:  # An interrupt must not leave the run under way for good.
                    done.fire()
                    raise
            return self.done

    def close(self) -> None:
        self.orders.put(None)

    def serve(self) -> None:
        while True:
            try:
                budget = self.orders.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                budget = None
            if budget:
                self.run(budget)
                continue
            with self.lock:
                if self.orders.empty():
                    self.has_thread = False
                    return

    def run(self, budget: Budget) -> None:
        try:
            self.work(budget)
            self.error = None
        except NoReply as error:
            self.error = again(error)
        except Exception as error:  # From the user's address_remap, or a reply of unknown shape.
            self.error = Unavailable(f"cannot locate Redis: {error!r}", misconfigured=True)
        self.done.fire()


async def run_all(
    budget: Budget,
    queries: Sequence[BackgroundQuery],
    awaited: Sequence[BackgroundQuery],
    enough: Callable[[], object],
    most: float = float("inf"),
) -> None:
    """Start the queries. Wait until those `awaited` have ended, `enough()`, or `most` seconds."""
    started = {query: query.nudge(budget.timeout) for query in queries}
    runs = [started[query] for query in awaited]
    over = Signal()

    def check() -> None:
        if enough() or all(run.fired for run in runs):
            over.fire()

    for run in runs:
        run.wakers.append(check)
    try:
        check()
        await wait_for(budget, over, most)
    finally:
        for run in runs:
            run.forget(check)


async def find(
    budget: Budget, what: str, queries: Sequence[BackgroundQuery], found: Callable[[], object]
) -> None:
    """Run the queries until one of them has `found` it, or say why none did."""
    if found():
        return
    queries[0].parts.check_open()
    await run_all(budget, queries, queries, found)
    if found():
        return
    errors = [query.error for query in queries if isinstance(query.error, Unavailable)]
    if len(errors) < len(queries):
        raise NoReply(f"the call ran out of time looking for {what}")
    errors.sort(key=lambda error: not error.misconfigured)
    causes = "; ".join(map(str, errors[:3]))
    raise Unavailable(f"cannot find {what}: {causes}", misconfigured=errors[0].misconfigured)
