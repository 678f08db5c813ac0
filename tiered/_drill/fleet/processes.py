"""The conductor's side of one fleet: its database and its node processes."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import tiered
from tiered._base.errors import TieredError
from tiered._drill.fleet.node import Brief
from tiered._drill.fleet.shop import Shop

_MAIN = "from tiered._drill.fleet.node import main; main()"


class NodeProcess:
    def __init__(self, brief: Brief, resources: ExitStack) -> None:
        self._name = f"{brief.subject} node {brief.number}"
        self._log = brief.directory / f"node-{brief.number}.log"
        # Nothing is sent on the lifeline. The kernel closes it however this process ends.
        (lifeline, its_lifeline), (self._pipe, its_pipe) = Pipe(), Pipe()
        resources.enter_context(lifeline)
        resources.enter_context(self._pipe)
        descriptors = [its_lifeline.fileno(), its_pipe.fileno()]
        with its_lifeline, its_pipe, self._log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, descriptors)],
                cwd=Path(tiered.__file__).parents[1],  # It imports this very copy of tiered.
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is the conductor's to handle.
            )
        resources.callback(process.wait)
        resources.callback(process.kill)
        self.tell(brief)

    def tell(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            raise self._death() from None

    def answer(self, meanwhile: Callable[[], None]) -> Any:
        try:
            while not self._pipe.poll(0.1):
                meanwhile()
            return self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None

    def _death(self) -> TieredError:
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-12:]
        return TieredError("\n".join([f"The drill's {self._name} ended too early.", *last_lines]))


class Fleet:
    """Ends with `resources`."""

    def __init__(self, briefs: Sequence[Brief], resources: ExitStack) -> None:
        directory, plan = briefs[0].directory, briefs[0].plan
        directory.mkdir()
        self.shop = resources.enter_context(closing(Shop(directory, plan)))
        self.shop.stock()
        self.nodes = [NodeProcess(brief, resources) for brief in briefs]
