"""Two reads of a loader that no cache call shows: through a thread pool, and of Django's context.

Neither library has a hook for this, so each gets a thin wrapper that does nothing outside a loader.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tiered._core import context, loads
from tiered._core.loads import LOADING, Gate


def watch_thread_pools() -> None:
    """A job that a loader submits is inside that loader, as a task that it starts is."""
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_inside(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A pool of interpreters pickles its jobs.
        if (
            LOADING.get()
            and not _is_of_interpreters(pool)
            and (scope := next(loads.scopes(), None))
        ):
            job = functools.partial(_run_inside, Gate(scope), job)
        return submit(pool, job, *args, **kwargs)

    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign]


def _is_of_interpreters(pool: ThreadPoolExecutor) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _run_inside(gate: Gate, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = LOADING.set(gate)
    try:
        return job(*args, **kwargs)
    finally:
        LOADING.reset(token)


def _language() -> str | None:
    return sys.modules["django.utils.translation"].get_language()  # type: ignore[no-any-return]


def _time_zone() -> str:
    zone = sys.modules["django.utils.timezone"].get_current_timezone()
    return getattr(zone, "key", None) or repr(zone)


# Each of these modules keeps what is active in an `asgiref.local.Local` called `_active`.
DJANGO = {"django.utils.translation.trans_real": _language, "django.utils.timezone": _time_zone}
context.AMBIENT |= {context.label_of(name.encode()): getter for name, getter in DJANGO.items()}


def watch_django() -> None:
    """Before each load in a process with Django, since `override_settings` makes new Locals."""
    for name in DJANGO:
        active = getattr(sys.modules.get(name) or importlib.import_module(name), "_active", None)
        if active is not None and type(active).__module__ != __name__:
            object.__setattr__(active, "__class__", _watched(active.__class__, name))


@functools.cache
def _watched(base: Any, name: str) -> type:
    label, getter, read = context.label_of(name.encode()), DJANGO[name], base.__getattr__

    class Local(base):  # type: ignore[misc]
        def __getattr__(self, key: str) -> Any:
            if LOADING.get():
                loads.varies_by(label, getter)
            return read(self, key)

    return Local


watch_thread_pools()
