"""A bounded pool of threads that exist only while there is work.

`ThreadPoolExecutor` has no bound on its queue, and joins its threads at exit, where one hung job
would keep the process alive.
"""

from collections import deque
from collections.abc import Callable

from tiered._base import threads
from tiered._base.locks import new_lock


class Workers:
    def __init__(self, name: str, most: int, backlog: int) -> None:
        self._name = name
        self._threads = most
        self._backlog = backlog
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = new_lock()
        self.running = 0

    def submit(self, job: Callable[[], object]) -> bool:
        """False if the backlog is full. A job handles its own errors."""
        with self._lock:
            if len(self._jobs) >= self._backlog:
                return False
            self._jobs.append(job)
            if self.running < self._threads:
                # With no thread to be had, as at exit, the job waits for the next one or `drain`.
                self.running += threads.start(self._name, self._work) is not None
            return True

    def drain(self) -> None:
        """Run here the jobs that no thread could be started for."""
        with self._lock:
            if self.running:
                return
            self.running = 1
        self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self.running -= 1
                    return
                job = self._jobs.popleft()
            try:
                job()
            except BaseException:
                with self._lock:
                    self.running -= 1
                raise
            del job
