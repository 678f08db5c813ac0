"""Prevents caching a call that changes a response among its arguments, since a hit would not.

A route sets a status or a cookie on FastAPI's `Response`, or queues `BackgroundTasks`, and returns
only the body. Other ignored arguments, such as sessions, always change, and are not watched.
"""

import functools
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import compress, islice, product
from typing import Any

from tiered._base.interrupts import suppress_failure
from tiered._base.runtime import Runtime
from tiered._core.space import Space

# Not `content`, which would use up the stream of an HTTP client's response.
_STATE = (
    *("status_code", "status", "headers", "cookies"),
    *("body", "_container", "background", "tasks"),
)
_MOST_HELD = 64

Unless = Callable[[Any], object]


@functools.lru_cache(maxsize=256)
def _is_response(kind: type) -> bool:
    return any(base.__name__.endswith(("Response", "BackgroundTasks")) for base in kind.__mro__)


def responses_in(call: partial[Any]) -> list[Any]:
    """Among the arguments, and what those hold, as a view or a request's context does."""
    given = [*call.args, *call.keywords.values()]
    for each in tuple(given):
        if type(each) is dict:
            given += islice(each.values(), _MOST_HELD)
        elif type(each).__dictoffset__:
            with suppress_failure():  # A proxy may stand for nothing yet.
                given += islice(vars(each).values(), _MOST_HELD)
    return list(compress(given, map(_is_response, map(type, given))))


def _state(responses: list[Any]) -> str:
    state = []
    for each, name in product(responses, _STATE):
        with suppress_failure():  # Each library lacks some, and may raise anything for those.
            state.append(getattr(each, name, None))
    return repr(state)


class _Noticed(partial[Any]):
    ran = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.ran = True
        return super().__call__()


class ResponseWatch:
    def __init__(self, space: Space, runtime: Runtime, label: str, unless: Unless | None) -> None:
        self._space = space
        self._runtime = runtime
        self._label = label
        self._unless = unless
        self._changes = 0

    async def read(
        self, responses: list[Any], call: partial[Any], start: Callable[..., Awaitable[Any]]
    ) -> Any:
        """`start` begins the read, given its loader and `unless=`."""
        changes, loader = self._changes, _Noticed(call)
        before = _state(responses)

        def unless(value: Any) -> object:
            if _state(responses) == before:
                return self._unless and self._unless(value)
            self._changes += 1
            self._space.counters.uncacheable += 1
            message = f"{self._label} changed a response that it was given, which no hit would do"
            self._space.report_once("uncacheable", f"a loaded value was not cached: {message}")
            return True

        value = await start(loader, unless=unless)
        # A caller that only waited for such a load makes the call itself, for its own response.
        return value if loader.ran or changes == self._changes else await self._runtime.run(call)
