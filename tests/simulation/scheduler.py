"""Virtual time, and the engine's `Runtime` and `Host` on it."""

import itertools
import random
import sys
import types
from contextvars import Context
from heapq import heappop, heappush

from tiered._base.runtime import ASYNC
from tiered._core.host import Host

# Far more than any history needs: past it, something spins.
MAX_STEPS = 200_000
# The engine's waits for a flight, a lease's holder and a permit. Any other wait is for Redis.
WAITS_FOR_A_LOAD = {"_follow", "_await_landing", "_detach", "await_holders", "enter"}


class Cancelled(BaseException):
    pass


class Livelock(Exception):
    pass


class Process:
    """What a pause stops."""

    paused_until = 0.0

    def stepped(self):
        """After each step of one of its tasks."""


class Task:
    # The call that is charged for this task's waits.
    call = None
    done = False
    # As under anyio: once cancelled, every later await is cancelled too.
    doomed = False
    # Counts its suspensions, so that what would end an earlier one is ignored.
    turn = 0

    def __init__(self, process, flow, context):
        self.process = process
        self.flow = flow
        self.context = context


@types.coroutine
def suspend():
    """Returns the time at which the task became runnable."""
    return (yield)


class Scheduler:
    """`wait` takes the place of the async runtime's, so callers use the public async calls."""

    def __init__(self, chance):
        self.chance = chance
        self.now = 0.0
        self.task = None
        self.tasks = {}
        self._queue = []
        self._order = itertools.count()
        self._steps = 0

    def stamp(self):
        """A time that no other record has, so that times alone give the order."""
        self.now += 1e-9
        return self.now

    def at(self, time, action, *arguments):
        heappush(self._queue, (time, next(self._order), action, arguments))

    def advance(self, until):
        queue = self._queue
        while queue and queue[0][0] <= until:
            time, _, action, arguments = heappop(queue)
            if time > self.now:
                self.now = time
            action(*arguments)
            self._steps += 1
            if self._steps > MAX_STEPS:
                raise Livelock(f"{MAX_STEPS} steps by {self.now:.3f} s")
        self.now = max(self.now, until)

    def spawn(self, process, flow, context=None):
        task = Task(process, flow, Context() if context is None else context)
        self.tasks[task] = None
        self.wake(task, 0, self.now)
        return task

    def wake(self, task, turn, time):
        """Most tasks run within microseconds of their time, and some milliseconds late."""
        lag = 1e-6 + 0.002 * self.chance.random() ** 12
        heappush(self._queue, (time + lag, next(self._order), self._resume, (task, turn, time)))

    def cancel(self, task, *, for_good):
        if task.turn and not task.done and task.process.paused_until <= self.now:
            task.doomed = for_good
            self._step(task, task.flow.throw, Cancelled())

    def destroy(self, process):
        """Unwind its tasks, which can no longer wait for anything."""
        for task in [task for task in self.tasks if task.process is process]:
            task.doomed = True
            self._step(task, task.flow.throw, Cancelled())

    async def sleep(self, seconds):
        self.wake(self.task, self.task.turn, self.now + seconds)
        await suspend()

    async def wait(self, signal, timeout):
        task, began = self.task, self.now
        turn, call, waiter = task.turn, task.call, sys._getframe(1).f_code.co_name
        if signal.fired:
            return True

        def waker():
            self.wake(task, turn, self.now)

        signal.wakers.append(waker)
        self.wake(task, turn, began + max(timeout, 0))
        try:
            woken = await suspend()
        finally:
            signal.forget(waker)
        if call and waiter not in WAITS_FOR_A_LOAD:
            call.waited += min(woken - began, max(timeout, 0))
        return signal.fired

    def _resume(self, task, turn, time):
        if task.turn != turn:
            return
        if task.process.paused_until > self.now:
            later = task.process.paused_until + 0.001 * self.chance.random()
            self.at(later, self._resume, task, turn, time)
        else:
            self._step(task, task.flow.send, time if turn else None)

    def _step(self, task, method, argument):
        self.task = task
        task.turn += 1
        try:
            task.context.run(method, argument)
            while task.doomed:
                task.turn += 1
                task.context.run(task.flow.throw, Cancelled())
        except (StopIteration, Cancelled):
            task.done = True
            task.turn = -1
            del self.tasks[task]
        task.process.stepped()


class SimulatedHost(Host):
    def __init__(self, scheduler, process, listen):
        # No two machines' clocks agree.
        ahead = scheduler.chance.uniform(0, 5000)
        self.clock = lambda: scheduler.now + ahead
        self.random = random.Random(scheduler.chance.getrandbits(64))
        self._scheduler = scheduler
        self._process = process
        self._listen = listen

    def start(self, name, flow):
        if name == "listener":  # Its loop blocks on a socket.
            self._listen()
        else:
            self._scheduler.spawn(self._process, flow(ASYNC))
        return True

    def spawn(self, flow, context, ended=None):
        task = self._scheduler.spawn(self._process, flow(), context)
        if sys._getframe(1).f_code.co_name == "_detach":  # It goes on with its caller's read.
            task.call = self._scheduler.task.call
