"""What a callable shows of itself, through any stack of decorators."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from tiered._base.signatures import signature

_MOST_LAYERS = 100  # A mock has a `__wrapped__` at any depth.


class Kind(NamedTuple):
    """What calling a function gives."""

    is_async: bool
    is_generator: bool


PLAIN = Kind(False, False)


def kind_of(function: Any) -> Kind:
    for each in function, type(function).__call__:
        if inspect.iscoroutinefunction(each):
            return Kind(True, False)
        if (is_async := inspect.isasyncgenfunction(each)) or inspect.isgeneratorfunction(each):
            return Kind(is_async, True)
    return PLAIN


def layers(function: Any) -> Iterator[Any]:
    """The callable, and each that it stands for or wraps, from the outside in."""
    for _ in range(_MOST_LAYERS):
        yield function
        if isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif isinstance(type(function).__call__, FunctionType):
            function = type(function).__call__
        else:
            return


def is_relayed(function: Any) -> bool:
    """Whether the signature that it shows is that of another function, further in."""
    for layer in layers(function):
        if not isinstance(layer, MethodType | functools.partial):
            if "__signature__" in getattr(layer, "__dict__", ()):
                return True
            if hasattr(layer, "__wrapped__"):
                return layer is not function or is_variadic(layer)
    return False


def is_variadic(function: Any) -> bool:
    flags = function.__code__.co_flags if inspect.isfunction(function) else ~0
    return bool(flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    # Another decorator's wrapper takes what it says it takes, unless that is `*args, **kwargs`.
    return signature(function, follow_wrapped=is_variadic(function))


def label_of(function: Any) -> str:
    """For messages. A repr could show arguments or addresses."""
    if isinstance(function, functools.partial):
        return label_of(function.func)
    return getattr(function, "__qualname__", None) or type(function).__qualname__
