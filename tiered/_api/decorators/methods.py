"""Makes `shop.price.invalidate(7)` pass `shop` on, as `shop.price(7)` does.

A bound method hands out its function's attributes unbound, so this takes a descriptor. But the
decorator has to return a true function: other decorators, pydantic and `inspect` expect one, and
`classmethod` binds no other descriptor since Python 3.13. So the decorator leaves an `Installer`
in the class body, which swaps the descriptor in when the class is made.
"""

import functools
import inspect
import sys
from collections.abc import Callable, MutableMapping
from types import FrameType, FunctionType, MethodType
from typing import Any

_HELPERS = ("invalidate", "refresh", "key")


class BoundMethod(functools.partial[Any]):
    """A `partial`, because those are called without a Python frame and `inspect` sees through."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name == "__self__":
            return self.args[0]
        if name == "__func__":
            return self.func
        if name == "__signature__":
            raise AttributeError(name)
        found = getattr(self.func, name)
        if name == "__wrapped__" and hasattr(found, "invalidate"):  # Below another decorator.
            return BoundMethod(found, self.args[0])
        return MethodType(found, self.args[0]) if name in (*_HELPERS, "__wrapped__") else found

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.func.__doc__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BoundMethod):
            return NotImplemented
        return self.func is other.func and self.args[0] is other.args[0]

    def __hash__(self) -> int:
        return hash((self.func, id(self.args[0])))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.args[0], self.func.__name__)

    def __repr__(self) -> str:
        return f"<cached method {self.func.__qualname__}>"


class Method(functools.partial[Any]):
    """What a class holds in place of the function. It passes for that, so that `mock`'s autospec
    still sees a method."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.func if instance is None else BoundMethod(self.func, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return FunctionType


class ClassMethod(classmethod):  # type: ignore[type-arg]
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return BoundMethod(self.__func__, owner or type(instance))


class Installer:
    def __init__(self, function: Callable[..., Any], body: MutableMapping[str, Any]) -> None:
        self.function = function
        body[f"__tiered_{id(self)}__"] = self  # Metaclasses leave such names alone.

    def __set_name__(self, owner: type, own_name: str) -> None:
        type.__delattr__(owner, own_name)
        for name, member in list(vars(owner).items()):
            if _carries(member, self.function):
                type.__setattr__(owner, name, Method(member))
            elif type(member) is classmethod and _carries(member.__func__, self.function):
                type.__setattr__(owner, name, ClassMethod(member.__func__))


def _carries(member: Any, function: Any) -> bool:
    """Whether it is the function, or wraps it: `functools.wraps` copies the helpers."""
    return type(member) is FunctionType and vars(member).get("invalidate") is function.invalidate


def install(function: Callable[..., Any]) -> None:
    """Have the helpers bound, if the function is being decorated for a class body."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame = frame.f_back
    if frame and frame.f_locals is not frame.f_globals and "__qualname__" in frame.f_locals:
        Installer(function, frame.f_locals)


def check_receiver(receiver: Any, function: Any, parameters: list[inspect.Parameter]) -> None:
    """Refuse a helper's call whose `self` is another argument, moved up by one place.

    Nothing binds the helpers of a method that was set on a finished class, or that lies below a
    decorator which is a descriptor of its own.
    """
    positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
    if not (positional and positional[0].name in ("self", "cls")) or all(
        each.kind < each.VAR_POSITIONAL and each.default is each.empty for each in positional
    ):
        return  # Python itself refuses a call that is one argument short.
    if receiver is None or inspect.getattr_static(receiver, function.__name__, None) is not None:
        return
    for base in (receiver if isinstance(receiver, type) else type(receiver)).__mro__:
        for member in vars(base).values():
            held = member.__func__ if isinstance(member, classmethod) else member
            if inspect.isfunction(held) and inspect.unwrap(held) is inspect.unwrap(function):
                return
    raise TypeError(
        f"the helpers of {function.__qualname__} are not bound here, and got a "
        f"{type(receiver).__qualname__} for its first parameter: pass the instance or class first"
    )
