"""A process that ends without closing its caches says so, or its nodes would count as lost."""

import atexit
import os
import sys
from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

from tiered._base.budget import NoReply

# By reporter: the process that it posts from, its Redis, and what posts its last report.
_OPEN: WeakKeyDictionary[object, tuple[int, str, Callable[..., None]]] = WeakKeyDictionary()


def at_exit(reporter: object, url: str, leave: Callable[..., None]) -> None:
    """Call `leave(reporter)` when this process ends, if the reporter is still in use."""
    _OPEN[reporter] = os.getpid(), url, leave
    _arrange(os.getpid())


@cache
def _arrange(pid: int) -> None:
    atexit.register(_leave)
    # Their workers end with `os._exit`, which runs no `atexit` handler.
    if celery := sys.modules.get("celery.signals"):
        celery.worker_process_shutdown.connect(_leave, weak=False)
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _leave, exitpriority=0)


def _leave(**_: object) -> None:
    unresponsive = set()
    while _OPEN:
        reporter, (pid, url, leave) = _OPEN.popitem()
        try:
            if pid == os.getpid() and url not in unresponsive:
                leave(reporter)
        except NoReply:
            unresponsive.add(url)
