"""What a function is called in every process, and whether two functions are one."""

import ast
import functools
import inspect
import itertools
import os
from types import CodeType, FunctionType, MethodType
from typing import Any

from xxhash import xxh3_64_hexdigest

from tiered._api.decorators.callables import layers
from tiered._base.errors import ConfigError
from tiered._keys.code import code_digest, context_digest, parsed
from tiered._keys.functions import Makeup, cells, constant_text, content, defaults, rebound, same
from tiered._keys.spelling import digest_of, module_name, quick

_serials = itertools.count()


def default_name(function: Any) -> str:
    """`module.qualname`, and a digest for a lambda or a closure.

    Invalidations go by this name, so it has to outlast edits and releases. It lets closures have
    settings of their own, but it is `Definition.digest` that keeps their values apart.
    """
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
        marks.append(_lambda_source(code) or _bytecode(code))
    if code.co_name == "<lambda>":  # As in `lambda x, k=k:`, made in a loop.
        marks += _constants(defaults(inner), seen)
    if "<locals>" in code.co_qualname:
        # Not what it assigns to, such as a count of calls, which differs from node to node.
        fixed = {at: content(cell) for at, cell in cells(inner).items() if at not in rebound(code)}
        marks += _constants(fixed, seen)
    return marks


def _constants(values: dict[str, Any], seen: set[int]) -> list[Any]:
    """The captured values that any process can spell. Others are left out, as globals are."""
    marks: list[Any] = []
    for name, value in values.items():
        if isinstance(value, FunctionType | MethodType):
            marks.append((name, _full_name(value), _marks(value, seen)))
        elif (text := constant_text(value, {}, quick)) is not None:
            marks.append((name, text))
    return marks


def _bytecode(code: CodeType) -> list[Any]:
    constants = [
        _bytecode(each) if isinstance(each, CodeType) else constant_text(each, {}, quick)
        for each in code.co_consts
    ]
    return [code.co_code, code.co_names, code.co_varnames, constants]


def _is_interactive(function: FunctionType) -> bool:
    """Whether it comes from a prompt, a notebook or `python -c`, all of which are `__main__`."""
    return module_name(function.__module__ or "") == "__main__"


def _lambda_source(code: CodeType) -> str | None:
    """Source is the same under every Python and wherever the lambda moves in its file."""
    if code.co_name != "<lambda>" or code.co_filename.startswith("<"):
        return None
    source, module = parsed(code)
    spans = {
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    }
    found = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and any(
            (node.body.lineno, node.body.col_offset) <= start
            and end <= (node.body.end_lineno, node.body.end_col_offset)
            for start, end in spans
        )
    ]
    # The walk goes from the outside in, so the last match is the innermost.
    return ast.get_source_segment(source, found[-1]) if found else None


class Definition:
    """A decorated function: what it is made of, and whether it is an earlier one over again."""

    def __init__(self, function: Any, *, unnamed: bool = False, follow_code: bool = True) -> None:
        self.function = function
        # Whether its namespace is named after it, a name that other functions may have too.
        self.unnamed = unnamed
        self.serial = next(_serials)
        self.inner = inspect.unwrap(function)
        self.scope: dict[str, Any] = getattr(self.inner, "__globals__", {})
        self.spec = self.scope.get("__spec__")  # A reload keeps the globals and replaces this.
        # Whether each miss has to compare it with the first function of its name.
        self.may_differ = unnamed
        # Whether a reload has replaced it with other code.
        self.replaced = False
        self.makeup = Makeup(function if unnamed else None)
        self._follow_code = follow_code
        self._nonce = os.urandom(16)

    @functools.cached_property
    def code(self) -> str:
        codes = [each.__code__ for each in layers(self.function) if type(each) is FunctionType]
        return digest_of(*map(code_digest, codes), *map(context_digest, codes[-1:]))

    def digest(self, *, unique: bool = False) -> str:
        """The same in every process, unless it is to be `unique` and the texts leave a doubt."""
        return digest_of(
            self.code, self.makeup.texts, unique and bool(self.makeup.objects) and self._nonce
        )

    def version(self) -> str:
        """What functions have to agree in, to share values through Redis."""
        if self._follow_code:
            return self.digest()
        return digest_of(Makeup(self.function if self.unnamed else None, with_code=False).texts)

    def update_captured(self) -> bool:
        """Returns whether a variable that it has captured was assigned since the last look."""
        if outdated := self.makeup.is_outdated():
            self.makeup, self._nonce = Makeup(self.function), os.urandom(16)
        return outdated

    def repeats(self, earlier: "Definition") -> bool:
        return same(self.function, earlier.function)

    def reloads(self, earlier: "Definition") -> bool:
        new, old = self.inner, earlier.inner
        if self.serial <= earlier.serial:
            return False
        if not isinstance(new, FunctionType) or not isinstance(old, FunctionType):
            return False
        reloaded = self.scope is not earlier.scope or self.spec is not earlier.spec
        retyped = _is_interactive(new) and "<" not in new.__qualname__
        return (reloaded or retyped) and _full_name(new) == _full_name(old)
