"""What a function is made of, and whether two functions are one."""

import dis
import functools
import logging
import operator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tiered._keys.code import code_digest, nested
from tiered._keys.exact import Exact, LocalClasses
from tiered._keys.spelling import Digest, module_name, secure

WRAPPER_FILE = "<tiered.cached>"  # Of the code that the decorators write.
_contents = operator.attrgetter("cell_contents")  # `content`, with no Python call.
_UNSET = object()  # In a cell that has not been assigned yet.


def constant_text(value: object, classes: LocalClasses, digest: Digest = secure) -> str | None:
    try:
        hash(value)  # What can change, such as a list of calls made, is no constant.
        return Exact(value, classes, digest).text
    except (TypeError, ValueError):
        return None


def content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def defaults(function: FunctionType) -> dict[Any, Any]:
    return dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})


@functools.lru_cache(maxsize=256)
def rebound(code: CodeType) -> set[str]:
    """The variables that the code assigns to, with `nonlocal`."""
    steps = (step for each in nested(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname == "STORE_DEREF"}


class Makeup:
    """A callable's code, and all that it has captured or is bound to, at any depth."""

    def __init__(self, function: Any, *, with_code: bool = True) -> None:
        self._with_code = with_code
        # What every process spells alike.
        self.texts: list[object] = []
        # What has no text: it is the same only as itself.
        self.objects: list[Any] = []
        # Whether the texts alone identify the function.
        self.portable = True
        self.functions: list[FunctionType] = []
        self.cells: list[CellType] = []
        self._add(function)
        self._contents = list(map(content, self.cells))

    def equals(self, other: "Makeup") -> bool:
        return self.texts == other.texts and all(map(operator.is_, self.objects, other.objects))

    def is_outdated(self) -> bool:
        """Whether a captured variable has been assigned since."""
        try:
            return any(map(operator.is_not, map(_contents, self.cells), self._contents))
        except ValueError:
            return any(map(operator.is_not, map(content, self.cells), self._contents))

    def _add(self, value: Any, *, harmless: bool = False) -> None:
        classes: LocalClasses = {}
        if type(value) is FunctionType:
            self._add_function(value)
        elif type(value) is MethodType:
            self._add_all({"function": value.__func__, "self": value.__self__})
        elif isinstance(value, functools.partial):
            self._add_all(dict(enumerate((value.func, *value.args))) | value.keywords)
        elif value is _UNSET:
            self.texts.append(())
        elif isinstance(value, ModuleType | logging.Logger):
            self.texts.append([value.name if isinstance(value, logging.Logger) else value.__name__])
        elif (text := constant_text(value, classes)) and not classes:
            self.texts.append(text)
        else:
            self.texts.append(None)
            self.objects.append(value)
            self.portable &= harmless

    def _add_all(self, values: dict[Any, Any]) -> None:
        self.texts.append(tuple(values))
        for value in values.values():
            self._add(value)

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if code.co_filename == WRAPPER_FILE and hasattr(function, "__wrapped__"):
            return self._add(function.__wrapped__)
        if function in self.functions:
            return self.texts.append(self.functions.index(function))
        self.functions.append(function)
        module = module_name(function.__globals__.get("__name__", ""))
        label = code_digest(code) if self._with_code else code.co_qualname
        self.texts.append((module, label, *defaults(function)))
        for value in defaults(function).values():
            # A sentinel holds nothing, and a top-level function's defaults are as its globals are.
            self._add(value, harmless=type(value) is object or "<" not in code.co_qualname)
        for name, cell in cells(function).items():
            if name in rebound(code):
                self._add(cell)
            else:
                self.cells.append(cell)
                self._add(content(cell))
        return None


def same(one: Any, other: Any, *, retyped: bool = False) -> bool:
    """Whether they are one object, equal constants, or the same code around the same things.

    With `retyped`, code that was written twice in one module, or reloaded, is the same too.
    """
    mine, theirs = Makeup(one), Makeup(other)
    pairs = zip(mine.functions, theirs.functions, strict=False)
    return mine.equals(theirs) and all(retyped or a.__code__ is b.__code__ for a, b in pairs)
