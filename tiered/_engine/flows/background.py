"""Reloads that no caller waits for: `rebuild="background"` and `refresh_ahead`.

The loader runs in a copy of its caller's context variables, outside the caller's transactions:
on a worker thread after a blocking call, and as a task of the caller's loop after an async one.
"""

import contextvars
from collections.abc import Awaitable, Callable

from tiered._base.runtime import Runtime
from tiered._engine import transactions
from tiered._engine.flows.load import report_once
from tiered._engine.flows.request import RUNNING, Request, Want

# For a namespace. Past this a stale read starts no reload, and a later one will.
MAX_RELOADING = 1024
_BACKOFF = 1.0


def reload(
    origin: Request, due: list[Want], read: Callable[[Request, list[Want]], Awaitable[None]]
) -> None:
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
        request = Request(space, space.node.call(runtime), origin.loader)
        request.batch, request.tags, request.unless = origin.batch, origin.tags, origin.unless
        request.reloading = request.fresh = request.no_fallback = True
        pause = 0.0
        try:
            if not node.closed:
                await read(request, wants)
            space.reported.discard("reload_failed")
        except Exception as error:
            pause = _BACKOFF
            # Only the type: the text of a database's error may hold a password.
            message = f"a background reload raised {type(error).__name__}; the old value stands in"
            report_once(space, "reload_failed", message)
        finally:
            finish(pause)

    context = contextvars.copy_context()
    context.run(transactions.OPEN.set, ())
    context.run(RUNNING.set, ())
    if not node.host.detach(origin.call.runtime, run, context):
        finish(_BACKOFF)
