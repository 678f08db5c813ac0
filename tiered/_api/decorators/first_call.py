"""An `async def` or a generator below a plain wrapper, which may hand it on or run it to its end.

Only a call can show which, so the first one chooses between two cached wrappers.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, NoReturn

from tiered._api.decorators.callables import PLAIN, Kind, is_variadic, kind_of, layers
from tiered._keys.functions import Makeup


def inner_kind(function: Callable[..., Any]) -> Kind:
    """The kind of the outermost wrapped function that is async or a generator."""
    *_, innermost = stack = list(layers(function))
    # A wrapper that lacks `functools.wraps` shows what it wraps only in its closure.
    stack += Makeup(innermost).functions if is_variadic(innermost) else []
    return next((kind for kind in map(kind_of, stack) if kind != PLAIN), PLAIN)


def _is_of(kind: Kind, result: Any) -> bool:
    if not kind.is_generator:
        return inspect.isawaitable(result)
    return inspect.isasyncgen(result) if kind.is_async else inspect.isgenerator(result)


class _Delivered(int):
    """What a blocking `invalidate` returned, for a caller who may take it for a coroutine."""

    def __await__(self) -> Generator[None, None, bool]:
        yield from ()
        return bool(self)

    def send(self, value: None) -> NoReturn:
        raise StopIteration(bool(self))

    def throw(self, error: BaseException) -> NoReturn:
        raise error

    def close(self) -> None:
        """It has run already."""


def wrap_until_first_call(function: Any, blocking: Any, cached: Any, inner: Any) -> Any:
    """`inner` is the wrapper for the inner function's kind, and `cached` lies behind that."""
    chosen: Any = None

    async def first(pending: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unused = [pending]

        def load(*args: Any, **kwargs: Any) -> Any:
            return unused.pop() if unused else function(*args, **kwargs)

        try:
            flow = cached.load_call(None, functools.partial(load, *args, **kwargs))
            return await (flow or load())
        finally:
            if unused:
                unused.pop().close()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal chosen
        if chosen:
            return chosen(*args, **kwargs)
        cached.note_read()
        result = function(*args, **kwargs)
        chosen = inner if _is_of(cached.kind, result) else blocking
        # Any other result was begun before a lease was taken, and may not be stored.
        return (
            first(result, args, kwargs)
            if chosen is inner and inspect.iscoroutine(result)
            else result
        )

    def deliver(helper: str, /, *args: Any, **kwargs: Any) -> Any:
        """Until the first call it blocks, since the caller may never await it."""
        if chosen:
            return getattr(chosen, helper)(*args, **kwargs)
        return _Delivered(getattr(blocking, helper)(*args, **kwargs))

    def refresh(*args: Any, **kwargs: Any) -> Any:
        if chosen:
            return chosen.refresh(*args, **kwargs)
        blocking.invalidate(*args, **kwargs)
        return call(*args, **kwargs)

    invalidate, clear = (functools.partial(deliver, name) for name in ("invalidate", "clear"))
    vars(call).update(invalidate=invalidate, refresh=refresh, clear=clear, key=blocking.key)
    return call
