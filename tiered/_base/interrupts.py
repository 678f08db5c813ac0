"""Tells a failure of the code that ran from an exception that only interrupted it.

A time limit, such as Celery's or RQ's, is a signal handler that raises an ordinary `Exception` in
whatever code is running. Its class proves nothing, since it may be a `TimeoutError` or a
`ValueError`. Its traceback does: the handler is in it. Every `except Exception` that does not
raise the same error again calls `reraise_interrupt` first.
"""

import dis
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = signal.valid_signals()


def reraise_interrupt(error: BaseException) -> None:
    """Raise the error if it is an interrupt, or the interrupt that a library wrapped in it."""
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in _SIGNALS}
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if link is not error and frames[0] in running:
            return  # The caller was handling this one before the failed code began.
        ended = (frame for frame in frames if frame not in running)
        if _was_injected(link) or any(
            frame.f_code in handlers or _was_given_its_caller(frame) for frame in ended
        ):
            raise link
        link = link.__context__


@contextmanager
def suppress_failure() -> Iterator[None]:
    """Like `contextlib.suppress(Exception)`, but an interrupt passes."""
    try:
        yield
    except Exception as error:
        reraise_interrupt(error)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Whether the frame is a signal handler's, to which Python passes the interrupted frame.

    This also finds a handler that is a `partial`, or that has uninstalled itself.
    """
    code, caller = frame.f_code, frame.f_back
    given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    if given and type(given[-1]) is tuple:  # *args
        given += given[-1][:3]
    return caller is not None and any(each is caller for each in given)


def _was_injected(error: BaseException) -> bool:
    """By another thread's `PyThreadState_SetAsyncExc`: a bare class that no statement raised."""
    if error.args or type(error).__module__ == "builtins":
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and last.tb_frame.f_code.co_code[last.tb_lasti] != dis.opmap["RAISE_VARARGS"])
