"""The fleet's status, taken once a second, so that no page waits for a Redis that is down."""

import threading
import time

from tiered._fleet import reporter
from tiered._tools.operator.operator import Operator
from tiered._tools.operator.overview import Overview

# A mounted console that no one looks at leaves Redis alone.
_IDLE_AFTER = 600.0


class Watch:
    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wanted_at = 0.0
        self._tried, self._closed = threading.Event(), threading.Event()
        self.overview = Overview(operator)
        self.status = self.overview.status()
        # When Redis last answered.
        self.answered_at = time.time()

    def start(self) -> None:
        with self._lock:
            self._wanted_at = time.monotonic()
            if not (self._thread and self._thread.is_alive()):
                self._tried.clear()
                self._thread = threading.Thread(
                    target=self._run, name="tiered-console", daemon=True
                )
                self._thread.start()

    def look(self) -> None:
        """Before a page reads the attributes."""
        self.start()
        self._tried.wait(self._operator.settings.redis_timeout * 2)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(1)

    def _run(self) -> None:
        self.overview = overview = Overview(self._operator)
        while time.monotonic() < self._wanted_at + _IDLE_AFTER:
            began = time.thread_time()
            overview.update()
            self.status = overview.status()
            if not overview.failure:
                self.answered_at = time.time()
            self._tried.set()
            # However large the fleet, this takes a fifth of a core at most.
            if self._closed.wait(max(reporter.INTERVAL, 4 * (time.thread_time() - began))):
                return
