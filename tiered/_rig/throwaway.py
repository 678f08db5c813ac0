"""The life cycle that servers and groups of servers share."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Self


class Throwaway(ABC):
    """Runs from `start()` to `close()`, or for the length of a `with` block."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def start(self) -> Self:
        """Start, and wait until clients can be served."""

    def close(self) -> None:
        """End every process and remove every file."""
        self._resources.close()
