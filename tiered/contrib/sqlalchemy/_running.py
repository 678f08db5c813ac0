"""Runs the engine's flows from SQLAlchemy's events, which are blocking code even under asyncio."""

from collections.abc import Callable, Coroutine
from typing import Any

from sqlalchemy import util
from sqlalchemy.util.concurrency import in_greenlet

from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive

await_ = getattr(util, "await_", None) or util.await_only  # The name before SQLAlchemy 2.1.


def run(flow: Callable[[Runtime], Coroutine[Any, Any, None]]) -> None:
    """Under an async engine the loop goes on while the flow waits for Redis."""
    if in_greenlet():
        await_(flow(ASYNC))
    else:
        drive(flow(BLOCKING))


def may_wait() -> bool:
    """False in what async code calls without `await`, such as `session.add`."""
    return in_greenlet() or not BLOCKING.stalls_a_loop()
