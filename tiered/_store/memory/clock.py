"""The clock of `memory://`: the wall clock, as in Redis, so that a test can freeze or move it."""

import contextlib
import datetime
import sys


def wall_time() -> float:
    """Not `time.time()`, which freezegun shows to some threads as real and to others as frozen."""
    while True:
        with contextlib.suppress(IndexError):  # freezegun is half-way through a start or a stop.
            return max(datetime.datetime.now(datetime.UTC).timestamp(), 0.0)


def may_be_faked() -> bool:
    return "freezegun" in sys.modules or "time_machine" in sys.modules
