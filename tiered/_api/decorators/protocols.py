"""What type checkers see of a cached function."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, Never, ParamSpec, Protocol, Self, TypedDict, TypeVar, overload

from tiered._config.settings import MemoOptions

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Items = TypeVar("Items", bound=AsyncIterable[Any])
Owner = TypeVar("Owner")
First = TypeVar("First", contravariant=True)
R_co = TypeVar("R_co", covariant=True)
Done_co = TypeVar("Done_co", covariant=True)

# Without Any, which makes mypy give up on the overloads of `__get__`.
Awaited = Coroutine[object, None, R]


class DecoratorOptions(TypedDict, total=False):
    key: Callable[..., Any] | None
    ignore: Iterable[str]
    tags: Callable[..., Any] | Iterable[Any] | None
    condition: Callable[..., object] | None
    unless: Callable[[Any], object] | None


class MemoizerOptions(DecoratorOptions, MemoOptions, total=False):
    name: str | None
    follow_code: bool


class _Takes(Protocol[First, Rest]):
    def __call__(self, first: First, /, *args: Rest.args, **kwargs: Rest.kwargs) -> object: ...


class Cached(Protocol[P, R_co, Done_co]):
    """A function with the cache in front of it. Its helpers take the function's own arguments."""

    __name__: str
    __qualname__: str

    @property
    def __wrapped__(self) -> Callable[P, R_co]:
        """The function without the cache."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def invalidate(self, /, *args: P.args, **kwargs: P.kwargs) -> Done_co:
        """Drop this call's entry on every node. Returns False if the invalidation is queued."""

    def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Drop this call's entry, run the function and store what it returns."""

    def clear(self, *, absent_only: bool = False) -> Done_co:
        """Drop every entry of the function's namespace, on every node."""

    def key(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """This call's key, as the namespace's own methods take it."""

    # A checker does not say which kind of method this is, so the first parameter has to.
    @overload
    def __get__(
        self: _Takes[type[Owner], Rest],
        instance: Owner | None,
        owner: type[Owner],
        /,
    ) -> "Cached[Rest, R_co, Done_co]": ...
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(
        self: _Takes[Owner, Rest],
        instance: Owner,
        owner: type[Any] | None = None,
        /,
    ) -> "Cached[Rest, R_co, Done_co]": ...
    # Static methods. mypy gives up where overloads with different `self`s match, hence two.
    @overload
    def __get__(
        self: _Takes[Owner, Rest], instance: object, owner: type[Any] | None = None, /
    ) -> "Cached[P, R_co, Done_co]": ...
    @overload
    def __get__(
        self: "Cached[[], R_co, Done_co]", instance: object, owner: type[Any] | None = None, /
    ) -> "Cached[P, R_co, Done_co]": ...


class CachedMany(Protocol[P, R_co, Done_co]):
    """A cached function from a list of keys to a dict."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def invalidate(self, /, *args: P.args, **kwargs: P.kwargs) -> Done_co:
        """Drop the entries of this call's keys on every node."""

    def clear(self, *, absent_only: bool = False) -> Done_co:
        """Drop every entry of the function's namespace, on every node."""

    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(
        self: _Takes[Owner, Rest], instance: Owner, owner: type[Any] | None = None, /
    ) -> "CachedMany[Rest, R_co, Done_co]": ...


class ManyDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> CachedMany[P, Awaited[R], Awaited[bool]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> CachedMany[P, R, bool]: ...


class Decorator(Protocol):
    # Only a function that returns Any fits the first, and it would otherwise pass for async.
    @overload
    def __call__(self, function: Callable[P, Never], /) -> Cached[P, Any, Any]: ...
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Cached[P, Awaited[R], Awaited[bool]]: ...
    @overload
    def __call__(self, function: Callable[P, Items], /) -> Cached[P, Items, Awaited[bool]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R, bool]: ...
