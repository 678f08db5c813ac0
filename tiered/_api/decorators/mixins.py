"""The `cached` methods of `Namespace` and `Cache`."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Never, Unpack, overload

from tiered._api.decorators.decorate import Decorate
from tiered._api.decorators.many import decorate_many
from tiered._api.decorators.parameters import OPTIONS, Options
from tiered._api.decorators.protocols import (
    Awaited,
    Cached,
    CachedMany,
    Decorator,
    DecoratorOptions,
    Items,
    ManyDecorator,
    MemoizerOptions,
    P,
    R,
)
from tiered._api.decorators.registry import Registry
from tiered._base.errors import ConfigError


class NamespaceDecorator:
    _registry: Registry | None = None

    @overload
    def cached(
        self, function: Callable[P, Never], /, **options: Unpack[DecoratorOptions]
    ) -> Cached[P, Any, Any]: ...
    @overload
    def cached(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[DecoratorOptions]
    ) -> Cached[P, Awaited[R], Awaited[bool]]: ...
    @overload
    def cached(
        self, function: Callable[P, Items], /, **options: Unpack[DecoratorOptions]
    ) -> Cached[P, Items, Awaited[bool]]: ...
    @overload
    def cached(
        self, function: Callable[P, R], /, **options: Unpack[DecoratorOptions]
    ) -> Cached[P, R, bool]: ...
    @overload
    def cached(self, /, **options: Unpack[DecoratorOptions]) -> Decorator: ...
    def cached(self, function: Any = None, /, **options: Any) -> Any:
        """Cache a function's results in this namespace, with its arguments as the key.

        `ignore` names parameters that are left out of the key. `key`, `tags` and `condition` get
        the arguments, and give the key, the entry's tags and whether to use the cache at all.
        `unless` gets the result, and says whether to keep it out of the cache.

        For `f(id, *more)`, the call `f(7, 8, 9)` has the key `(7, 8, 9)`. For `f(id, **options)`,
        the call `f(7, a=1)` has the key `(7, (("a", 1),))`.

        A default that cannot be a key, such as a sentinel, counts as an argument that is not given.
        The namespace's own calls refuse a key that fits no call of the function, unless it has
        `key`. A process that has not imported the function may invalidate the required arguments
        alone, which drops their calls with any optional arguments.

        Equal arguments that the function can tell apart, such as 7 and 7.0, have separate entries
        and are invalidated together. The namespace's `get` and `set` use the entry of the annotated
        type, or else of the simplest, here 7.

        If a call changes a `Response` or `BackgroundTasks` argument, its result is not stored.

        The `tags` also apply to `set` and `warm`. If they cannot be worked out from the key alone,
        the invalidation of any tag drops such an entry.

        Other decorators may go above or below. If one below supplies an argument, name that in
        `ignore`. A positional call may then fit the signature in two ways, and its key covers both,
        so calls with keywords get more hits. If a method is assigned to its class after the class
        was made, pass the instance to its `invalidate`, `refresh` and `key` yourself.

        A generator's entry is the list of its items, and is stored if it is read to its end.
        """
        decorator = Decorate(self, Options.of(options))
        return decorator if function is None else decorator(function)

    @overload
    def cached_many(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> CachedMany[P, Awaited[R], Awaited[bool]]: ...
    @overload
    def cached_many(self, function: Callable[P, R], /) -> CachedMany[P, R, bool]: ...
    @overload
    def cached_many(self, /, *, ignore: Iterable[str] = ()) -> ManyDecorator: ...
    def cached_many(self, function: Any = None, /, *, ignore: Iterable[str] = ()) -> Any:
        """Cache a function from a list of keys to a dict, with one entry a key.

        It is called once, for the missing keys. `ignore` names its other parameters.
        """
        decorator = partial(decorate_many, self, Options.of({"ignore": ignore}))
        return decorator if function is None else decorator(function)


class CacheDecorator:
    __slots__ = ()

    @overload
    def cached(
        self, function: Callable[P, Never], /, **options: Unpack[MemoizerOptions]
    ) -> Cached[P, Any, Any]: ...
    @overload
    def cached(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[MemoizerOptions]
    ) -> Cached[P, Awaited[R], Awaited[bool]]: ...
    @overload
    def cached(
        self, function: Callable[P, Items], /, **options: Unpack[MemoizerOptions]
    ) -> Cached[P, Items, Awaited[bool]]: ...
    @overload
    def cached(
        self, function: Callable[P, R], /, **options: Unpack[MemoizerOptions]
    ) -> Cached[P, R, bool]: ...
    @overload
    def cached(self, /, **options: Unpack[MemoizerOptions]) -> Decorator: ...
    def cached(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        follow_code: bool = True,
        **settings: Any,
    ) -> Any:
        """Memoize a function in a namespace of its own, by default named after it.

        Arguments count by exact type and value, and may be lists, dicts, floats, dataclasses and
        the like. Takes the options of `Namespace.cached` and any namespace setting.

        Invalidations go by the namespace's name alone. Values are shared only by functions that
        agree in their bytecode, in the source of what they use from their own module, and in what
        they hold at a miss: captured variables, a bound `self`, and decorators below. So another
        Python version starts afresh, and two programs whose modules have the same names need a
        `prefix` each. With `name`, only the code counts. With `follow_code=False` the code does
        not, so entries outlast edits until you change `version`.
        """
        if not isinstance(follow_code, bool):
            raise ConfigError(f"follow_code= takes True or False, not {follow_code!r}")
        options = Options.of({each: settings.pop(each) for each in OPTIONS if each in settings})
        decorator = Decorate(self, options._replace(follow_code=follow_code), settings, name)
        return decorator if function is None else decorator(function)
