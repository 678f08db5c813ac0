"""What type checkers see of a cached function."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Owner = TypeVar("Owner")
R_co = TypeVar("R_co", covariant=True)
Done_co = TypeVar("Done_co", covariant=True)

Tags = Callable[..., Any] | Iterable[Any]


class Cached(Protocol[P, R_co, Done_co]):  # type: ignore[misc]  # mypy counts the `self` of `__get__`.
    """A cached function: its parameters, what it returns, and what `invalidate` returns."""

    __name__: str
    __qualname__: str

    @property
    def __wrapped__(self) -> Callable[P, R_co]:
        """The function without the cache."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def invalidate(self, /, *args: P.args, **kwargs: P.kwargs) -> Done_co:
        """Drop this call's entry on every node. False: queued until Redis is back."""

    def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Drop this call's entry, run the function and store what it returns."""

    def key(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """This call's key, as the namespace's own methods take it."""

    # A checker does not say which kind of method this is, so the first parameter has to.
    @overload
    def __get__(
        self: "Cached[Concatenate[type[Owner], Rest], R_co, Done_co]",
        instance: Owner | None,
        owner: type[Owner],
        /,
    ) -> "Cached[Rest, R_co, Done_co]": ...
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[Owner, Rest], R_co, Done_co]",
        instance: Owner,
        owner: type[Any] | None = None,
        /,
    ) -> "Cached[Rest, R_co, Done_co]": ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None, /) -> Self: ...


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Cached[P, Coroutine[Any, Any, R], Coroutine[Any, Any, bool]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R, bool]: ...
