"""An object in a process of its own, as another node of the fleet would be."""

import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self

_PATIENCE = 180


class Remote:
    """Runs `make(*arguments)` in a new process, and calls its methods there."""

    def __init__(self, make: Callable[..., object], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def begin(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, arguments))

    def result(self) -> Any:
        if not self._pipe.poll(_PATIENCE):
            raise TimeoutError(f"a node did not answer in {_PATIENCE} s")
        failure, result = self._pipe.recv()
        if failure:
            raise RuntimeError(f"a node failed:\n{failure}")
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.result()


def call_all(remotes: Sequence[Remote], method: str, *arguments: Any) -> list[Any]:
    """Call the method in all of them at once."""
    for remote in remotes:
        remote.begin(method, *arguments)
    return [remote.result() for remote in remotes]


def _serve(pipe: Connection, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    try:
        target = make(*arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(target, method)(*arguments)))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception:
        pipe.send((traceback.format_exc(), None))
        pipe.poll(_PATIENCE)  # The pipe stays open for the call that will read the failure.
