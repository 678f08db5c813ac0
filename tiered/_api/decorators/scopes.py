"""The class bodies and functions that a function is being defined in, and its return type."""

import functools
import inspect
import operator
import re
import sys
import typing
from collections.abc import Callable
from types import FrameType, SimpleNamespace, UnionType
from typing import Any

from tiered._values.frames import enclosing_frames


def defining_frames(function: Callable[..., Any]) -> list[FrameType]:
    """The running scopes that enclose the function's definition, innermost first."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return []
    return enclosing_frames(inner.__code__.co_qualname, inner.__globals__)


def is_class_body(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED


def resolve(annotation: Any, function: Callable[..., Any], frames: list[FrameType]) -> Any:
    """One annotation with its strings evaluated. Raises NameError while a name is undefined.

    The function's other annotations are left alone: their names may exist only for type checkers.
    """
    inner = inspect.unwrap(getattr(function, "func", function))
    scope = getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
    names = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
    mentioned = set(re.findall(r"\w+", repr(annotation)))
    for frame in reversed(frames):
        code = frame.f_code
        if is_class_body(frame):
            # A method called `list` or `date` does not hide the type.
            names |= {k: v for k, v in frame.f_locals.items() if isinstance(v, type)}
        elif wanted := mentioned.intersection(code.co_varnames + code.co_cellvars):
            names |= {k: v for k, v in frame.f_locals.items() if k in wanted}
    holder = SimpleNamespace(__annotations__={"return": annotation})
    hint = typing.get_type_hints(holder, scope, names, include_extras=True)["return"]
    owner = getattr(inner, "__qualname__", "").rpartition("<locals>.")[2].rpartition(".")[0]
    return _replace_self(hint, lambda: resolve(owner, function, frames)) if owner else hint


def _replace_self(hint: Any, owner: Callable[[], Any]) -> Any:
    if hint is typing.Self:
        return owner()
    given = typing.get_args(hint)
    arguments = tuple(_replace_self(each, owner) for each in given)
    if all(map(operator.is_, arguments, given)):
        return hint
    origin = typing.get_origin(hint)
    return functools.reduce(operator.or_, arguments) if origin is UnionType else origin[arguments]
