"""What a function is made of, and whether two functions are one."""

import contextlib
import dis
import functools
from types import CodeType, FunctionType, MethodType
from typing import Any

from tiered._keys.exact import ExactKeys


def constant_text(value: object) -> str | None:
    try:
        hash(value)  # What can change, such as a list of calls made, is no constant.
        return ExactKeys().text(value)
    except TypeError:
        return None


def captured(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values


def defaults(function: FunctionType) -> dict[Any, Any]:
    return dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})


def rebound(code: CodeType) -> set[str]:
    """The captured names that the code assigns to, with `nonlocal`."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    for each in code.co_consts:
        if isinstance(each, CodeType):
            names |= rebound(each)
    return names.intersection(code.co_freevars)


def bytecode(code: CodeType) -> list[Any]:
    constants = [
        bytecode(each) if isinstance(each, CodeType) else constant_text(each)
        for each in code.co_consts
    ]
    return [code.co_code, code.co_names, code.co_varnames, constants]


def same(one: Any, other: Any, *, retyped: bool = False) -> bool:
    """Whether they are one object, equal constants, or the same code around the same things.

    With `retyped`, code that was written twice in one module, or reloaded, is the same too.
    """
    seen: set[tuple[int, int]] = set()

    def alike(one: Any, other: Any) -> bool:
        if one is other or (id(one), id(other)) in seen:
            return True
        if type(one) is not type(other) or isinstance(one, type):
            return False
        mine, theirs = _parts(one), _parts(other)
        if mine is None or theirs is None:
            text = constant_text(one)
            return text is not None and text == constant_text(other)
        if isinstance(one, FunctionType) and not _same_code(one, other, retyped):
            return False
        seen.add((id(one), id(other)))
        return mine.keys() == theirs.keys() and all(alike(mine[at], theirs[at]) for at in mine)

    return alike(one, other)


def _same_code(one: FunctionType, other: FunctionType, retyped: bool) -> bool:
    if one.__code__ is other.__code__:
        return True
    return (
        retyped
        and one.__globals__ is other.__globals__
        and bytecode(one.__code__) == bytecode(other.__code__)
    )


def _parts(function: Any) -> dict[Any, Any] | None:
    """What a callable holds beside its code, by place. None for anything else."""
    if isinstance(function, MethodType):
        return dict(enumerate((function.__func__, function.__self__)))
    if type(function) is functools.partial:
        return dict(enumerate((function.func, *function.args))) | function.keywords
    if isinstance(function, FunctionType):
        return defaults(function) | captured(function)
    return None
