"""Locks that a signal's exception does not leave held.

From 3.13 on, CPython may skip the exit of a `with` block if a signal's handler raises as the block
is entered, or at the end of a loop in it. The node's other threads would then wait for good.
"""

import contextlib
import sys
import threading
import weakref

from tiered._base.interrupts import reraise_interrupt

_LOCKS = weakref.WeakValueDictionary[int, "threading.RLock"]()


def new_lock() -> "threading.RLock":
    """Reentrant, since a signal's handler or the collector may call tiered while it is held."""
    lock = threading.RLock()
    _LOCKS[id(lock)] = lock
    return lock


def release_leaked(error: BaseException) -> None:
    """When the error ends a call, and its thread should hold no lock any more."""
    if sys.version_info < (3, 13):
        return
    try:
        reraise_interrupt(error)
    except BaseException:
        for reference in _LOCKS.valuerefs():
            with contextlib.suppress(RuntimeError):  # This thread does not hold it.
                while lock := reference():
                    lock.release()
