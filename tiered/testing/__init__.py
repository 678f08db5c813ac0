"""Control over a cache for the tests of programs that use one."""

from tiered.testing.controls import advance, await_idle, outage, reset, use_memory, wait_idle

__all__ = ["advance", "await_idle", "outage", "reset", "use_memory", "wait_idle"]
