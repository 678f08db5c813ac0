"""Waiting on a call's budget.

A wait is cut into slices, and none costs more than a whole slice. So time that the process
lost (a busy loop, a starved GIL, SIGSTOP) costs one slice at most and is not held against Redis.
"""

import asyncio
import copy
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


async def socket_ready(descriptor: int, writing: bool, seconds: float) -> None:
    """Suspend until the socket is ready or the time has passed, leaving nothing on the loop."""
    loop = asyncio._get_running_loop()
    if loop is None:
        import anyio

        with anyio.move_on_after(seconds):
            await (anyio.wait_writable if writing else anyio.wait_readable)(descriptor)
        return

    # anyio's cancel scope would double the cost of a round trip.
    woken = loop.create_future()
    (loop.add_writer if writing else loop.add_reader)(descriptor, wake, woken)
    timer = loop.call_later(seconds, wake, woken)
    try:
        await woken
    finally:
        timer.cancel()
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


def wake(woken: asyncio.Future[Any]) -> None:
    if not woken.done():
        woken.set_result(None)
