"""`cached_many`: a function of many keys, with one entry a key."""

import functools
import typing
from collections.abc import Mapping
from functools import partial
from typing import Any

from tiered._api.decorators import methods
from tiered._api.decorators.annotations import ReturnType
from tiered._api.decorators.callables import kind_of
from tiered._api.decorators.names import Definition
from tiered._api.decorators.parameters import Options, Parameters
from tiered._api.decorators.registry import Registry
from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, drive


def decorate_many(namespace: Any, options: Options, function: Any) -> Any:
    if not callable(function) or isinstance(function, type | classmethod | staticmethod):
        raise ConfigError(
            f"cached_many takes a function, not a {type(function).__qualname__}: put it below "
            "@classmethod or @staticmethod, and give options by keyword"
        )
    parameters = Parameters(function, options, exact=False)
    if not parameters.single:
        raise ConfigError(
            f"{parameters.label} must have one parameter, for the list of keys. Put in the keys "
            'what the result depends on, and name the rest, as in ignore=["self"]'
        )
    [keys] = parameters.keyed
    position = -1 if keys.kind is keys.KEYWORD_ONLY else parameters.all.index(keys)
    definition, registry = Definition(function), Registry.of(namespace, exact=False)
    registry.check_ignored(parameters.label, options.ignore)
    registry.add_batched(definition)
    namespace._registry = registry
    return_type = ReturnType(function, partial(_declare, registry, definition, parameters.label))
    registry.expect_type(return_type, parameters.signature)
    if return_type.pending:
        registry.spell_keys()

    def split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """A call's keys, and the loader that makes the same call for some of them."""
        if return_type.pending:
            return_type.settle()
        if 0 <= position < len(args):
            if len(args) == 1 and not kwargs:
                return args[0], function
            return args[position], partial(_call_with, function, position, *args, **kwargs)
        if keys.name not in kwargs:
            raise TypeError(f"{parameters.label}() needs its keys, the argument {keys.name!r}")
        return kwargs[keys.name], partial(_call_with, function, keys.name, *args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await namespace._get_many(ASYNC, *split(args, kwargs))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return drive(namespace._get_many(BLOCKING, *split(args, kwargs)))

    is_async = kind_of(function).is_async
    invalidate = namespace.ainvalidate_many if is_async else namespace.invalidate_many
    wrapper: Any = functools.update_wrapper(awaited if is_async else blocking, function)
    wrapper.invalidate = lambda *args, **kwargs: invalidate(split(args, kwargs)[0])
    wrapper.clear = namespace.aclear if is_async else namespace.clear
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


def _declare(registry: Registry, definition: Definition, label: str, hint: Any) -> None:
    """The namespace holds the values of the dict that the function returns."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(kind, type) and kind is not Any and not issubclass(kind, Mapping):
        if kind.__module__ == "builtins":
            raise ConfigError(f"{label} must return a dict by key, not {kind.__name__}")
    elif len(arguments) == 2:
        registry.declare(definition, arguments[1])
