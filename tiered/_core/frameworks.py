"""Runs each request of Django or Flask, and each Celery task, in a consistent block of all nodes.

tiered imports none of them. It connects to the signals of those that the program has imported.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from tiered._core.consistency import Block, open_blocks


class _Request(Block):
    __slots__ = ("signals",)

    def __init__(self, signals: ModuleType | None = None) -> None:
        super().__init__(None)
        # The module whose signal will end it.
        self.signals = signals


def _connect(signals: ModuleType, begins: Any, ends: Any, *, nests: bool) -> None:
    def begin(sender: object = None, **_: object) -> None:
        if not nests:
            end()  # A server may have dropped this thread's last request without a signal.
        _Request(signals)

    def end(sender: object = None, **_: object) -> None:
        for block in open_blocks():
            if type(block) is _Request and block.signals is signals:
                return block.close()
        return None

    ends.connect(end, weak=False)
    begins.connect(begin, weak=False)


def _wrap_asgi(module: ModuleType, handler: Any) -> None:
    """Under ASGI, Django 5.2 sends its signals from a copy of the request's context."""
    handle = handler.handle

    @functools.wraps(handle)
    async def handle_in_a_block(*arguments: Any, **options: Any) -> Any:
        block = _Request()
        try:
            return await handle(*arguments, **options)
        finally:
            block.close()

    handler.handle = handle_in_a_block


_in_turn, _nesting = (functools.partial(_connect, nests=nests) for nests in (False, True))
# By module, until it has been imported: what to call, and with which of its names.
_WAITING: dict[str, Any] = {
    "django.core.signals": (_in_turn, "request_started", "request_finished"),
    "django.core.handlers.asgi": (_wrap_asgi, "ASGIHandler"),
    "flask.signals": (_in_turn, "request_started", "request_tearing_down"),
    "celery.signals": (_nesting, "task_prerun", "task_postrun"),
}


def follow_requests() -> None:
    for name, (hook, *names) in _WAITING.copy().items():
        module = sys.modules.get(name)
        # Another thread may be half-way through importing it, or may be here too.
        if module and all(each in vars(module) for each in names) and _WAITING.pop(name, None):
            hook(module, *map(vars(module).get, names))
