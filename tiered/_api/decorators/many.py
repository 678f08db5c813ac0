"""`cached_many`: a function of many keys, with one entry a key."""

import functools
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tiered._api.decorators import methods
from tiered._api.decorators.annotations import ReturnType
from tiered._api.decorators.callables import kind_of, label_of
from tiered._api.decorators.names import Definition
from tiered._api.decorators.parameters import several
from tiered._api.decorators.registry import Registry
from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, drive
from tiered._base.signatures import signature


def decorate_many(function: Any, ignore: Any, namespace: Any) -> Any:
    batched = Batched(function, several(ignore), namespace)
    wrapper: Any
    if kind_of(function).is_async:

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await namespace._get_many(ASYNC, *batched.split(args, kwargs))

        wrapper, invalidate, clear = awaited, namespace.ainvalidate_many, namespace.aclear
    else:

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return drive(namespace._get_many(BLOCKING, *batched.split(args, kwargs)))

        wrapper, invalidate, clear = blocking, namespace.invalidate_many, namespace.clear
    functools.update_wrapper(wrapper, function)
    wrapper.invalidate = lambda *args, **kwargs: invalidate(batched.split(args, kwargs)[0])
    wrapper.clear = clear
    methods.install(wrapper)
    return wrapper


def _call_with(function: Any, position: int | str, /, *args: Any, **kwargs: Any) -> Any:
    """The loader. A `partial` of it shows the SQL integrations the sessions among the arguments."""
    *given, missing = args
    if isinstance(position, int):
        given[position] = missing
    else:
        kwargs[position] = missing
    return function(*given, **kwargs)


class Batched:
    def __init__(
        self, function: Callable[..., Any], ignore: tuple[str, ...], namespace: Any
    ) -> None:
        if not callable(function) or isinstance(function, type | classmethod | staticmethod):
            raise ConfigError(
                f"cached_many takes a function, not a {type(function).__qualname__}: put it below "
                "@classmethod or @staticmethod, and give options by keyword"
            )
        self._function, self._label = function, label_of(function)
        self._signature = signature(function)
        self._name, self._position = self._find_keys(ignore)
        self._definition = Definition(function)
        self._registry = registry = Registry.of(namespace, exact=False)
        registry.check_ignored(self._label, ignore)
        registry.add_batched(self._definition)
        namespace._registry = registry
        self._return_type = ReturnType(function, self._declare)
        registry.expect_type(self._return_type, self._signature)
        if self._return_type.pending:
            registry.spell_keys()

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """A call's keys, and the loader that makes the same call for some of them."""
        if self._return_type.pending:
            self._return_type.settle()
        position = self._position
        if 0 <= position < len(args):
            if len(args) == 1 and not kwargs:
                return args[0], self._function
            return args[position], partial(_call_with, self._function, position, *args, **kwargs)
        if self._name not in kwargs:
            raise TypeError(f"{self._label}() needs its keys, the argument {self._name!r}")
        return kwargs[self._name], partial(_call_with, self._function, self._name, *args, **kwargs)

    def _find_keys(self, ignore: tuple[str, ...]) -> tuple[str, int]:
        """The parameter's name, and its position or -1."""
        parameters = self._signature.parameters
        for name in ignore:
            if name not in parameters:
                raise ConfigError(f"ignore= names {name!r}, which {self._label} does not take")
        kept = [each for each in parameters.values() if each.name not in ignore]
        if len(kept) != 1 or kept[0].kind in (kept[0].VAR_POSITIONAL, kept[0].VAR_KEYWORD):
            raise ConfigError(
                f"{self._label} must have one parameter, for the list of keys. Put in the keys "
                'what the result depends on, and name the rest, as in ignore=["self"]'
            )
        [keys] = kept
        return keys.name, -1 if keys.kind is keys.KEYWORD_ONLY else [*parameters].index(keys.name)

    def _declare(self, hint: Any) -> None:
        """The namespace holds the values of the dict that the function returns."""
        kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if isinstance(kind, type) and kind is not Any and not issubclass(kind, Mapping):
            if kind.__module__ == "builtins":
                raise ConfigError(f"{self._label} must return a dict by key, not {kind.__name__}")
        elif len(arguments) == 2:
            self._registry.declare(self._definition, arguments[1])
