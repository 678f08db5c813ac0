"""A cached function's annotations, evaluated in the scopes that it is defined in."""

import functools
import inspect
import operator
import re
import sys
import typing
from collections import abc
from collections.abc import Callable, Hashable
from types import FrameType, GenericAlias, NoneType, SimpleNamespace, UnionType
from typing import Any
from uuid import UUID

from tiered._api.decorators.callables import label_of
from tiered._base.errors import ConfigError
from tiered._base.interrupts import reraise_interrupt
from tiered._values.frames import enclosing_frames

_STREAMS = (
    *(abc.Iterable, abc.Iterator, abc.Generator),
    *(abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator),
)


class ReturnType:
    """Passes a return annotation to `declare`, as soon as the names in it are defined."""

    def __init__(self, function: Callable[..., Any], declare: Callable[[Any], None]) -> None:
        self._function = function
        self._declare = declare
        self._streams = False
        # The annotation and the scopes to look in, until it has been resolved.
        self.pending: tuple[Any, list[FrameType]] | None = None

    def begin(self, annotation: Any, *, streams: bool) -> None:
        """If the function `streams`, what is stored is the list of its items."""
        self._streams = streams
        self.pending = annotation, (frames := _defining_frames(self._function))
        self.resolve()
        # Until a reloaded module has run to its end, a later name means the old class.
        if all(map(_is_class_body, frames)):
            self.pending = annotation, frames

    def resolve(self) -> None:
        if pending := self.pending:
            try:
                kind = _resolve(pending[0], self._function, pending[1])
            except (NameError, AttributeError):  # Defined later, or in a module still loading.
                return
            except (SyntaxError, TypeError) as error:
                raise ConfigError(
                    f"the return annotation of {label_of(self._function)} is not a type ({error}): "
                    "correct it, or give the namespace type="
                ) from error
            origin = typing.get_origin(kind) or kind
            if self._streams and origin in _STREAMS:
                kind = GenericAlias(list, typing.get_args(kind)[:1] or Any)
            self._declare(kind)
            self.pending = None

    def settle(self) -> None:
        """At the first call. A name that is still missing exists only for type checkers."""
        self.resolve()
        self.pending = None


def _defining_frames(function: Callable[..., Any]) -> list[FrameType]:
    """The running scopes that enclose the function's definition, innermost first."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return []
    return enclosing_frames(inner.__code__.co_qualname, inner.__globals__)


def _is_class_body(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED


def _resolve(annotation: Any, function: Callable[..., Any], frames: list[FrameType]) -> Any:
    """One annotation with its strings evaluated. Raises NameError while a name is undefined.

    The function's other annotations are left alone: their names may exist only for type checkers.
    """
    inner = inspect.unwrap(getattr(function, "func", function))
    scope = getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
    names = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
    mentioned = set(re.findall(r"\w+", repr(annotation)))
    for frame in reversed(frames):
        code = frame.f_code
        if _is_class_body(frame):
            # A method called `list` or `date` does not hide the type.
            names |= {k: v for k, v in frame.f_locals.items() if isinstance(v, type)}
        elif wanted := mentioned.intersection(code.co_varnames + code.co_cellvars):
            names |= {k: v for k, v in frame.f_locals.items() if k in wanted}
    holder = SimpleNamespace(__annotations__={"return": annotation})
    hint = typing.get_type_hints(holder, scope, names, include_extras=True)["return"]
    owner = getattr(inner, "__qualname__", "").rpartition("<locals>.")[2].rpartition(".")[0]
    return _replace_self(hint, lambda: _resolve(owner, function, frames)) if owner else hint


def usual_type(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """The one class that its annotation admits beside None, or a tuple of its items'. Else None."""
    if parameter.annotation is parameter.empty:
        return None
    try:
        return _usual(_resolve(parameter.annotation, function, _defining_frames(function)))
    except Exception as error:  # Any expression may stand there, with names only checkers know.
        reraise_interrupt(error)
        return UUID if parameter.annotation in ("UUID", "uuid.UUID") else None


def _usual(hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if type(hint).__name__ == "TypeAliasType":
        return _usual(hint.__value__)
    if isinstance(hint, typing.NewType):
        return _usual(hint.__supertype__)
    if origin is typing.Annotated:
        return _usual(arguments[0])
    if origin in (typing.Literal, typing.Union, UnionType):
        kinds = set(map(type if origin is typing.Literal else _usual, arguments)) - {NoneType}
        return kinds.pop() if len(kinds) == 1 else None
    if origin:
        return tuple(_usual(each) for each in arguments if each is not ...)
    return hint if isinstance(hint, type) and hint not in (Any, object, Hashable) else None


def _replace_self(hint: Any, owner: Callable[[], Any]) -> Any:
    if hint is typing.Self:
        return owner()
    given = typing.get_args(hint)
    arguments = tuple(_replace_self(each, owner) for each in given)
    if all(map(operator.is_, arguments, given)):
        return hint
    origin = typing.get_origin(hint)
    return functools.reduce(operator.or_, arguments) if origin is UnionType else origin[arguments]
