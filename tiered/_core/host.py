"""Time, chance and concurrency: all that a simulation replaces to run the real engine."""

import random
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any

from tiered._base import threads
from tiered._base.runtime import BLOCKING, Runtime, Spawn, drive, spawn_task

Flow = Callable[[Runtime], Coroutine[Any, Any, None]]


class Host:
    def __init__(self) -> None:
        # Under freezegun, `time.monotonic` stands still, and raises once that has ended.
        freezegun = sys.modules.get("freezegun.api")
        self.clock: Callable[[], float] = freezegun.real_monotonic if freezegun else time.monotonic
        self.random = random.Random()
        self.spawn: Spawn = spawn_task

    def start(self, name: str, flow: Flow) -> bool:
        """Run one of the node's own loops. False if no thread is to be had."""
        return threads.start(name, lambda: drive(flow(BLOCKING))) is not None

    def after_fork(self) -> None:
        self.random.seed()
