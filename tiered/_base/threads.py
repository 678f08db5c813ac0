"""Starts the library's threads, where it is safe to have any."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any


def start(name: str, work: Callable[[], object]) -> threading.Thread | None:
    """None if no thread is to be had. The caller then does the work itself, or leaves it."""
    # uWSGI forks its workers without telling the interpreter. Should a thread hold the GIL at that
    # moment, or have asked for it, the worker hangs for ever.
    uwsgi: Any = sys.modules.get("uwsgi")
    if hasattr(uwsgi, "worker_id") and not (uwsgi.worker_id() or uwsgi.mule_id()):
        return None
    thread = threading.Thread(target=work, name=f"tiered-{name}", daemon=True)
    tried = threading.Lock()
    tried.acquire()

    def launch() -> None:
        with contextlib.suppress(RuntimeError):
            thread.start()
        tried.release()

    # A signal's exception inside `Thread.start` can leave the `threading` module locked for good.
    # Signals reach only the main thread, and this call has no Python code to interrupt.
    if threading.current_thread() is threading.main_thread():
        with contextlib.suppress(RuntimeError):  # From Python 3.12 on, in an exit handler.
            _thread.start_new_thread(launch, ())
            tried.acquire()
    else:
        launch()
    return thread if thread.ident else None
