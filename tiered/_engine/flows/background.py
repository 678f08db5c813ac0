"""Reloads that no caller waits for: `rebuild="background"` and `refresh_ahead`.

The loader runs in a copy of its caller's context variables, outside the caller's transactions:
on a worker thread after a blocking call, and as a task of the caller's loop after an async one.
"""

import contextvars
import threading
from collections.abc import Awaitable, Callable

from tiered._base.runtime import Runtime, close_lost_tasks
from tiered._engine import transactions
from tiered._engine.flows.request import RUNNING, Request, Want
from tiered._engine.space import Space

# For a namespace. Past this a stale read starts no reload, and a later one will.
MAX_RELOADING = 1024
_BACKOFF = 1.0

Read = Callable[[Request, list[Want]], Awaitable[None]]


def reload(origin: Request, due: list[Want], read: Read) -> None:
    close_lost_tasks()
    space = origin.space
    node = space.node
    now = node.clock()
    wants = [
        Want(want.text, want.alias, want.key)
        for want in due
        if space.reloading.get(want.text, now) <= now
    ]
    if not wants or origin.reloading or origin.writing():
        return
    with node.lock:
        if len(space.reloading) >= MAX_RELOADING:
            space.reloading = {text: end for text, end in space.reloading.items() if end > now}
        wants = [want for want in wants if space.reloading.get(want.text, now) <= now]
        if not wants or len(space.reloading) >= MAX_RELOADING:
            return
        # With a deadline, as a task is lost without a word when its loop is dropped.
        space.reloading.update((want.text, now + space.settings.max_load_time) for want in wants)

    def finish(pause: float) -> None:
        with node.lock:
            for want in wants:
                if pause:
                    space.reloading[want.text] = node.clock() + pause
                else:
                    space.reloading.pop(want.text, None)

    async def run(runtime: Runtime) -> None:
        pause = _BACKOFF
        try:
            await _reload_in_turn(origin, runtime, wants, read)
            space.reported.discard("reload_failed")
            pause = 0.0
        except BaseException as error:
            # Not even SystemExit may pass: it would end the caller's loop.
            if _is_interruption(error):
                _note_cut_short(space, wants)
                raise
            # Only the type: the text of a database's error may hold a password.
            message = f"a background reload raised {type(error).__name__}; the old value stands in"
            space.report_once("reload_failed", message)
        finally:
            finish(pause)

    context = contextvars.copy_context()
    context.run(transactions.OPEN.set, ())
    context.run(RUNNING.set, ())
    if not node.host.detach(origin.call.runtime, run, context):
        finish(_BACKOFF)


async def _reload_in_turn(origin: Request, runtime: Runtime, wants: list[Want], read: Read) -> None:
    space = origin.space
    turns, thread = space.limits.reloads, threading.get_ident()
    if await turns.enter(runtime, cut_off=False):
        try:
            request = Request(space, space.node.call(runtime), origin.loader)
            request.batch, request.tags, request.unless = origin.batch, origin.tags, origin.unless
            request.reloading = request.fresh = request.no_fallback = True
            if not space.node.closed:
                await read(request, wants)
        finally:
            turns.leave(thread)


def _note_cut_short(space: Space, wants: list[Want]) -> None:
    """Where each call has a loop of its own, no reload would ever finish."""
    with space.node.lock:
        space.cut_short.update(dict.fromkeys(want.text for want in wants))
        while len(space.cut_short) > space.settings.local_size:
            del space.cut_short[next(iter(space.cut_short))]


def _is_interruption(error: BaseException) -> bool:
    """A cancellation of any kind, or Ctrl-C."""
    return not isinstance(error, Exception | SystemExit)
