"""Helpers for every test."""

import time


def eventually(predicate, timeout=10.0):
    """Poll `predicate` and return its first true value. Fail if none comes within `timeout` s."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        expired = time.monotonic() > deadline
        if result := predicate():
            return result
        assert not expired, f"still {result!r} after {timeout} s"
        time.sleep(0.005)
