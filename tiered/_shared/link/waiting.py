"""Waiting on a call's budget.

A wait is cut into slices, and none costs more than a whole slice. So time that the process
lost (a busy loop, a starved GIL, SIGSTOP) costs one slice at most and is not held against Redis.
"""

import asyncio
import copy
import select
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from tiered._base.call import Busy, Call
from tiered._base.runtime import Signal

E = TypeVar("E", bound=Busy)
SLICES = 4


def next_slice(call: Call) -> float:
    most = call.timeout / SLICES
    return most if most < call.left else call.left  # min() would show in a round trip's time.


def charge(call: Call, started: float) -> float:
    """Take a slice's wait from the budget, and return what it cost."""
    spent, most = monotonic() - started, call.timeout / SLICES
    if spent > most:
        spent = most
    call.left -= spent
    return spent


def out_of_time(name: str) -> Busy:
    return Busy(f"the call ran out of time for {name}")


def again(error: E) -> E:
    """The error for one more caller: a raised instance would pile up their tracebacks."""
    return copy.copy(error)


async def wait_for(call: Call, signal: Signal, most: float = float("inf")) -> float:
    """Wait for the signal while the budget lasts. Returns the time that the process lost."""
    lost = 0.0
    while not signal.fired and (seconds := min(next_slice(call), most)) > 0:
        started = monotonic()
        await call.runtime.wait(signal, seconds)
        charge(call, started)
        passed = monotonic() - started
        most -= passed
        lost += max(passed - seconds, 0)
    return lost


def poller(sock: socket.socket, *, writing: bool) -> Callable[[float | None], object]:
    """A function that blocks until the socket is ready, for some milliseconds at most."""
    if hasattr(select, "poll"):
        watched = select.poll()
        watched.register(sock, select.POLLOUT if writing else select.POLLIN)
        return watched.poll
    # Windows. There a shutdown may not wake a reader, so none waits for ever.
    sets: tuple[list[socket.socket], ...] = ([], [sock]) if writing else ([sock], [])
    return lambda most: select.select(sets[0], sets[1], [], 1.0 if most is None else most / 1000)


async def socket_ready(descriptor: int, writing: bool, seconds: float) -> None:
    """Suspend until the socket is ready or the time has passed, leaving nothing on the loop."""
    # anyio's cancel scope would double the cost of a round trip, so asyncio does without.
    if loop := asyncio._get_running_loop():
        woken = loop.create_future()
        try:
            (loop.add_writer if writing else loop.add_reader)(descriptor, wake, woken)
        except NotImplementedError:  # The default loop on Windows.
            pass
        else:
            timer = loop.call_later(seconds, wake, woken)
            try:
                await woken
            finally:
                timer.cancel()
                (loop.remove_writer if writing else loop.remove_reader)(descriptor)
            return

    import anyio

    with anyio.move_on_after(seconds):
        await (anyio.wait_writable if writing else anyio.wait_readable)(descriptor)


def wake(woken: asyncio.Future[Any]) -> None:
    if not woken.done():
        woken.set_result(None)
