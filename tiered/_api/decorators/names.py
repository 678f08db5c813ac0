"""What a function is called in every process, and whether two functions are one."""

import ast
import functools
import inspect
import itertools
import linecache
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from xxhash import xxh3_64_hexdigest

from tiered._base.errors import ConfigError
from tiered._keys.functions import bytecode, captured, constant_text, defaults, rebound, same
from tiered._keys.spelling import module_name

_serials = itertools.count()


def label_of(function: Any) -> str:
    """For messages. A repr could show arguments or addresses."""
    if isinstance(function, functools.partial):
        return label_of(function.func)
    return getattr(function, "__qualname__", None) or type(function).__qualname__


def default_name(function: Any) -> str:
    """`module.qualname`, and a digest of what sets the function apart from others of that name."""
    if not hasattr(function, "__qualname__") or not getattr(function, "__module__", None):
        raise ConfigError(
            f"a {type(function).__qualname__} has no name of its own to give its namespace: "
            'use @cache.cached(name="...")'
        )
    name = _full_name(function).replace(".<locals>", "").replace("<lambda>", "lambda")
    marks = _marks(function, set())
    return f"{name}-{xxh3_64_hexdigest(repr(marks).encode())}" if marks else name


def _full_name(function: Any) -> str:
    return f"{module_name(function.__module__ or '')}.{function.__qualname__}"


def _marks(function: Any, seen: set[int]) -> list[Any]:
    if isinstance(function, MethodType):
        return _marks(function.__func__, seen) + _constants({"self": function.__self__}, seen)
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType) or id(inner) in seen:
        return []
    seen.add(id(inner))
    code = inner.__code__
    marks: list[Any] = []
    if code.co_name == "<lambda>" or _is_interactive(inner):
        marks.append(_lambda_source(code) or bytecode(code))
    if code.co_name == "<lambda>":  # As in `lambda x, k=k:`, made in a loop.
        marks += _constants(defaults(inner), seen)
    if "<locals>" in code.co_qualname:
        variables = rebound(code)  # Such as a count of calls, which differs from node to node.
        fixed = {name: value for name, value in captured(inner).items() if name not in variables}
        marks += _constants(fixed, seen)
    return marks


def _constants(values: dict[str, Any], seen: set[int]) -> list[Any]:
    """The captured values that any process can spell. The rest is scenery, as globals are."""
    marks: list[Any] = []
    for name, value in values.items():
        if isinstance(value, FunctionType | MethodType):
            marks.append((name, _full_name(value), _marks(value, seen)))
        elif (text := constant_text(value)) is not None:
            marks.append((name, text))
    return marks


def _is_interactive(function: FunctionType) -> bool:
    """Whether it comes from a prompt, a notebook or `python -c`, all of which are `__main__`."""
    return module_name(function.__module__ or "") == "__main__"


def _lambda_source(code: CodeType) -> str | None:
    """Source is the same under every Python and wherever the lambda moves in its file."""
    source = "".join(linecache.getlines(code.co_filename))
    if code.co_name != "<lambda>" or code.co_filename.startswith("<") or not source:
        return None
    spans = {
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    }
    found = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and any(
            (node.body.lineno, node.body.col_offset) <= start
            and end <= (node.body.end_lineno, node.body.end_col_offset)
            for start, end in spans
        )
    ]
    # The walk goes from the outside in, and the last one holds none of the others.
    return ast.get_source_segment(source, found[-1]) if found else None


class Origin:
    """Where a decorated function came from, to know it when it is decorated again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.serial = next(_serials)
        self.inner = inspect.unwrap(function)
        self.scope: dict[str, Any] = getattr(self.inner, "__globals__", {})
        self.spec = self.scope.get("__spec__")  # A reload keeps the globals and replaces this.

    def repeats(self, earlier: "Origin") -> bool:
        return same(self.function, earlier.function)

    def reloads(self, earlier: "Origin") -> bool:
        new, old = self.inner, earlier.inner
        if self.serial <= earlier.serial:
            return False
        if not isinstance(new, FunctionType) or not isinstance(old, FunctionType):
            return False
        reloaded = self.scope is not earlier.scope or self.spec is not earlier.spec
        retyped = _is_interactive(new) and "<" not in new.__qualname__
        return (reloaded or retyped) and _full_name(new) == _full_name(old)
