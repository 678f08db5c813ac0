"""Time, chance and concurrency: all that a simulation replaces to run the real engine."""

import random
import time
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from tiered._base import threads
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive, spawn_task

Flow = Callable[[Runtime], Coroutine[Any, Any, None]]


class Host:
    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self.random = random.Random()

    def start(self, name: str, flow: Flow) -> bool:
        """Run one of the node's own loops. False if no thread is to be had."""
        return threads.start(name, lambda: drive(flow(BLOCKING))) is not None

    def spawn(self, flow: Flow, context: Context, ended: Callable[[], None] | None = None) -> None:
        """Run it as a task of the caller's loop, from the next turn on.

        asyncio can cancel a task before it begins, so only `ended` is sure to be called there.
        """
        spawn_task(lambda: flow(ASYNC), context, ended)

    def after_fork(self) -> None:
        self.random.seed()
