"""A link's servers and background threads, which fork and close together."""

import weakref
from typing import Protocol

from tiered._base.locks import new_lock
from tiered._store.link.pool import Closed


class Part(Protocol):
    def after_fork(self) -> None: ...

    def close(self) -> None: ...


class Parts:
    def __init__(self) -> None:
        # Held while the link changes which servers it uses.
        self.lock = new_lock()
        self.closed = False
        self._all = weakref.WeakSet[Part]()

    def add(self, part: Part) -> None:
        with self.lock:
            self.check_open()
            self._all.add(part)

    def check_open(self) -> None:
        if self.closed:
            raise Closed("the link is closed")

    def after_fork(self) -> None:
        self.lock = new_lock()
        for part in list(self._all):
            part.after_fork()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for part in list(self._all):
                part.close()
