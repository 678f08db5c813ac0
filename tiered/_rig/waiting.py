"""Waiting for servers to reach a state."""

import time
from collections.abc import Callable
from typing import TypeVar

import redis

from tiered._base.errors import TieredError

T = TypeVar("T")

PATIENCE = 30.0  # Seconds. Only a broken rig waits this long, even on a loaded machine.


def wait_until(check: Callable[[], T | None], what: str) -> T:
    """Poll `check` until it gives a true value. An error from Redis counts as "not yet"."""
    deadline = time.monotonic() + PATIENCE
    pause = 0.002
    while True:
        error = None
        try:
            if result := check():
                return result
        except redis.RedisError as caught:
            error = caught
        if time.monotonic() > deadline:
            raise TieredError(f"Waited {PATIENCE:g} s in vain for {what}") from error
        time.sleep(pause)
        pause = min(pause * 1.3, 0.05)
