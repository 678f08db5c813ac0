"""Reports changes of state to the logger and to the user's `on_event` hook."""

import logging
from collections.abc import Callable

from tiered._base.event import Event
from tiered._base.text import printable
from tiered._base.workers import Workers

logger = logging.getLogger("tiered")

HOOK_BACKLOG = 1000


class Alerts:
    def __init__(self, hook: Callable[[Event], object] | None) -> None:
        self._hook = hook
        self._hook_failed = False
        self.after_fork()

    def after_fork(self) -> None:
        # A thread of its own, so that a slow hook loses events and delays nothing.
        self.worker = Workers("events", 1, HOOK_BACKLOG)

    def emit(self, kind: str, level: int, message: str, namespace: str | None = None) -> None:
        """Never under the node's lock: a log handler may block, or use the cache."""
        message = printable(f"namespace {namespace!r}: {message}" if namespace else message)
        logger.log(level, "%s", message)
        if hook := self._hook:
            event = Event(kind, message, level, namespace)
            self.worker.submit(lambda: self._tell(hook, event))

    def _tell(self, hook: Callable[[Event], object], event: Event) -> None:
        try:
            hook(event)
        except BaseException:
            if not self._hook_failed:
                self._hook_failed = True
                logger.exception("the on_event hook raised; its later errors are not logged")
