"""All the differences between threads and tasks.

Each flow is one `async def` over a `Runtime`. Under `BLOCKING` it suspends only to hand a `Job`
back to `drive`, so that a user's function runs with none of the flow's frames beneath it.
"""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, Protocol, Self, TypeVar

from tiered._base.locks import release_leaked

T = TypeVar("T")
# As `spawn_task`.
Spawn = Callable[
    [Callable[[], Coroutine[Any, Any, None]], Context, Callable[[], None] | None], None
]


class Signal:
    """A one-shot event that threads and the tasks of any loop can wait for together."""

    __slots__ = ("fired", "wakers")

    def __init__(self) -> None:
        self.fired = False
        self.wakers: list[Callable[[], object]] = []

    def fire(self) -> None:
        # A waiter adds its waker and then reads `fired`, so one of the two sees the other.
        self.fired = True
        while self.wakers:
            try:
                wake = self.wakers.pop()
            except IndexError:
                return
            with contextlib.suppress(RuntimeError):  # The waiter's loop has closed.
                wake()

    def forget(self, waker: Callable[[], object]) -> None:
        if not self.fired:
            with contextlib.suppress(ValueError):
                self.wakers.remove(waker)


class Job:
    """A call of the user's function, made inside `with job:`, which catches what it raises."""

    __slots__ = ("error", "function", "result")

    function: Callable[[], Any]
    result: Any
    error: BaseException | None

    def __await__(self) -> Generator[Self, None, None]:
        yield self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.error = error
        return True


class Carried(Exception):
    """Takes a StopIteration out to `drive`: a coroutine would turn it into a RuntimeError."""


def fit_to_raise(error: BaseException, runtime: "Runtime") -> BaseException:
    return Carried(error) if isinstance(error, StopIteration) and runtime.blocking else error


def refuse_coroutine(result: Coroutine[Any, Any, Any]) -> TypeError:
    result.close()
    return TypeError(
        "the loader returned a coroutine that was never awaited: use the async call "
        "(aget_or_load, aget_many, alookup), or decorate an `async def`"
    )


class Runtime(Protocol):
    blocking: bool

    async def wait(self, signal: Signal, timeout: float) -> bool:
        """Whether the signal fired in time."""

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the user's function here and now."""

    def stalls_a_loop(self) -> bool:
        """Whether waiting here would stop the tasks of an event loop."""


class Blocking:
    blocking = True

    async def wait(self, signal: Signal, timeout: float) -> bool:
        gate = threading.Lock()
        gate.acquire()
        wake = gate.release
        signal.wakers.append(wake)
        try:
            if not signal.fired:
                gate.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))
        finally:
            signal.forget(wake)
        return signal.fired

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        if inspect.iscoroutine(result):
            raise refuse_coroutine(result)
        return result

    def stalls_a_loop(self) -> bool:
        return loop_scheduler() is not None


class Async:
    blocking = False

    async def wait(self, signal: Signal, timeout: float) -> bool:
        import anyio  # Programs without a loop never pay for the import.

        event = anyio.Event()
        schedule = loop_scheduler()
        assert schedule is not None
        home = threading.get_ident()

        def wake() -> None:
            if threading.get_ident() == home and loop_scheduler() == schedule:
                event.set()
            else:
                schedule(event.set)

        signal.wakers.append(wake)
        try:
            if not signal.fired:
                with anyio.move_on_after(timeout):
                    await event.wait()
        finally:
            signal.forget(wake)
        return signal.fired

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        return await result if inspect.isawaitable(result) else result

    def stalls_a_loop(self) -> bool:
        return False


BLOCKING = Blocking()
ASYNC = Async()


def loop_scheduler() -> Callable[[Callable[[], object]], object] | None:
    """How any thread can run a callback on this thread's event loop, if it has one.

    anyio's own way in from a thread blocks until the loop answers, which a waker must not do.
    """
    if trio := sys.modules.get("trio"):
        with contextlib.suppress(RuntimeError, AttributeError):
            return trio.lowlevel.current_trio_token().run_sync_soon  # type: ignore[no-any-return]
    loop = asyncio._get_running_loop()
    return loop.call_soon_threadsafe if loop else None


def current_task() -> int:
    import anyio

    return anyio.get_current_task().id


_TASKS: dict[asyncio.AbstractEventLoop, set[asyncio.Task[None]]] = {}


def spawn_task(
    flow: Callable[[], Coroutine[Any, Any, None]],
    context: Context,
    ended: Callable[[], None] | None = None,
) -> None:
    """Run a flow on this thread's loop, outliving the caller, which anyio has no call for.

    It begins at the next turn. asyncio can cancel it before that, and calls `ended` in any case.
    """
    if loop := asyncio._get_running_loop():
        task = asyncio.Task(flow(), loop=loop, context=context)  # A factory might start it at once.
        if ended:
            task.add_done_callback(lambda _: ended())
        _TASKS.setdefault(loop, set()).add(task)  # The loop holds its tasks weakly.
        task.add_done_callback(_forget_task)
    else:
        sys.modules["trio"].lowlevel.spawn_system_task(flow, context=context)


def _forget_task(task: asyncio.Task[None]) -> None:
    tasks = _TASKS[task.get_loop()]
    tasks.remove(task)
    if not tasks:
        del _TASKS[task.get_loop()]


def close_lost_tasks() -> None:
    """Unwind the spawned flows whose loop was closed under them, so they free what they hold."""
    for loop in tuple(_TASKS):
        for task in _TASKS.pop(loop, ()) if loop.is_closed() else ():
            with contextlib.suppress(Exception):  # Their loaders may still try to await.
                if flow := task.get_coro():  # An eager task that ended at once has none.
                    flow.close()


async def at_once(value: T) -> T:
    """A flow for an answer that is at hand."""
    return value


def drive(flow: Coroutine[Any, Any, T]) -> T:
    """Run a flow under `BLOCKING`."""
    try:
        while True:
            with flow.send(None) as job:
                job.result = job.function()
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    except Carried as carried:
        [error] = carried.args
    except BaseException as failure:
        release_leaked(failure)
        raise
    raise error
