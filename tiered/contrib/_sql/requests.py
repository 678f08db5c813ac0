"""Runs each request and task in a `consistent()` block, to see all that was committed before."""

import contextlib
import sys
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from tiered.contrib._sql.core import Node

# By framework: the module with its signals, and those for the start and the end.
_SIGNALS = {
    "django": ("django.core.signals", "request_started", "request_finished"),
    "flask": ("flask", "request_started", "request_tearing_down"),
    "celery": ("celery.signals", "task_prerun", "task_postrun"),
}


def follow_requests(node: Node, closing: contextlib.ExitStack) -> None:
    """For the frameworks that the program has imported."""
    for framework, (module, *names) in _SIGNALS.items():
        if sys.modules.get(framework):
            requests = _Requests(node)
            for name, receiver in zip(names, (requests.begin, requests.end), strict=True):
                signal = getattr(import_module(module), name)
                signal.connect(receiver, weak=False)
                closing.callback(signal.disconnect, receiver)


class _Requests:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._block: ContextVar[Any] = ContextVar("tiered.request", default=None)

    def begin(self, sender: object = None, **_: object) -> None:
        self.end()  # A server may have dropped this thread's last request without a word.
        if not self._node.closed:
            self._block.set(self._node.consistent())

    def end(self, sender: object = None, **_: object) -> None:
        if block := self._block.get():
            self._block.set(None)
            block.close()
