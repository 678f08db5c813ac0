"""The conductor's side of the node processes."""

import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import tiered
from tiered._base.errors import TieredError
from tiered._rig.sandbox import Sandbox

_MAIN = "from tiered._tools.drill.fleet.node import main; main()"
_GIVE_UP = 120.0
"""Seconds that a node may be late with an answer."""


class NodeProcesses:
    """One new interpreter forks them all, to import only once. They end with `resources`."""

    def __init__(self, count: int, resources: ExitStack, meanwhile: Callable[[], None]) -> None:
        self._sandbox = resources.enter_context(closing(Sandbox(signal.SIGTERM)))
        self.directory, self._meanwhile = self._sandbox.directory, meanwhile
        ours, theirs = zip(*(Pipe() for _ in range(count)), strict=True)
        self._pipes = [resources.enter_context(pipe) for pipe in ours]
        with ExitStack() as handed_over:
            descriptors = [handed_over.enter_context(pipe).fileno() for pipe in theirs]
            self._sandbox.spawn(
                [sys.executable, "-c", _MAIN, *map(str, descriptors)],
                cwd=Path(tiered.__file__).parents[1],  # It imports this very copy of tiered.
                pass_fds=descriptors,
            )

    def tell(self, messages: Iterable[object]) -> None:
        """One message to each node."""
        try:
            for pipe, message in zip(self._pipes, messages, strict=True):
                pipe.send(message)
        except OSError:
            raise self._death() from None

    def gather(self, patience: float = 0) -> list[Any]:
        deadline, answers = time.monotonic() + patience + _GIVE_UP, []
        for pipe in self._pipes:
            while not pipe.poll(0.1):
                self._meanwhile()
                if time.monotonic() > deadline:
                    raise TieredError(f"A node of the drill has hung for {_GIVE_UP:g} s")
            try:
                answers.append(pipe.recv())
            except (EOFError, OSError):
                raise self._death() from None
        return answers

    def _death(self) -> TieredError:
        last_lines = self._sandbox.log().strip().splitlines()[-12:]
        return TieredError("\n".join(["A node of the drill ended too early.", *last_lines]))
