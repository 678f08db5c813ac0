"""A function's parameters as source text: which make the key, and how they are passed on."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from inspect import Parameter
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Self

from tiered._base.errors import ConfigError
from tiered._base.signatures import signature
from tiered._config.spelling import suggestion
from tiered._core.space import MAX_TAGS
from tiered._keys.exact import ExactKeys
from tiered._keys.text import argument_text

# The function with the arguments that it is to get, which is also the loader of that call.
Call = functools.partial[Any]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
OPTIONS = ("key", "ignore", "tags", "condition", "unless")
_MOST_LAYERS = 100  # A mock has a `__wrapped__` at any depth.


class _Fixed(NamedTuple):
    tags: tuple[Any, ...]

    def __call__(self) -> tuple[Any, ...]:
        return self.tags


class Options(NamedTuple):
    """What the decorator was given."""

    key: Callable[..., Any] | None = None
    ignore: tuple[str, ...] = ()
    tags: Callable[..., Any] | None = None
    condition: Callable[..., object] | None = None
    unless: Callable[[Any], object] | None = None
    follow_code: bool = True
    # Under `method_decorator`: the first argument is no part of the key, but tells calls apart.
    by_receiver: bool = False

    @property
    def has_fixed_tags(self) -> bool:
        return isinstance(self.tags, _Fixed)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - OPTIONS:
            raise ConfigError(
                f"cached() has no option {name!r} (settings go to cache.namespace): "
                f"{suggestion(name, OPTIONS)}"
            )
        options = {name: value for name, value in given.items() if value is not None}
        ignore = several(options.pop("ignore", ()))
        if not all(isinstance(name, str) for name in ignore):
            raise ConfigError('ignore= takes the names of parameters, such as ignore=["db"]')
        if "tags" in options and not callable(options["tags"]):
            options["tags"] = _Fixed(several(options["tags"], MAX_TAGS + 1))
        for name, hook in options.items():
            if not callable(hook):
                raise ConfigError(f"{name}= takes a function, not a {type(hook).__qualname__}")
            if kind_of(hook).is_async:
                raise ConfigError(f"{name}= is never awaited, so it cannot be an `async def`")
        return cls(ignore=ignore, **options)


def several(given: Any, most: int | None = None) -> tuple[Any, ...]:
    """A collection's items. A string is one item, not its letters."""
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Enum)
    return tuple(islice(given, most)) if many else (given,)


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


def _is_relayed(function: Any) -> bool:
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


class Parameters:
    def __init__(
        self, function: Callable[..., Any], label: str, options: Options, *, exact: bool
    ) -> None:
        try:
            self.signature = signature_of(function)
        except ValueError:
            raise ConfigError(f"{label} has no signature: wrap it in a `def`") from None
        self.label = label
        self.exact = exact
        self.all = list(self.signature.parameters.values())
        names = self.signature.parameters
        ignore = (*options.ignore, *list(names)[: options.by_receiver])
        for name in ignore:
            if name not in names:
                hint = suggestion(name, names) if names else "it takes none"
                raise ConfigError(f"ignore=: {label} has no parameter {name!r}: {hint}")
        self.keyed = [each for each in self.all if each.name not in ignore]
        self.variadic = any(each.kind in _VARIADIC for each in self.keyed)
        # `f(1, 2)` and `f((1, 2))` differ, so a variadic function's key is always a tuple.
        self.single = len(self.keyed) == 1 and not self.variadic
        # Whether another decorator lies between, which may change the arguments.
        self.relayed = _is_relayed(function)
        # Defaults that have no text: the key only says that the default was taken.
        spell = ExactKeys().text if exact else argument_text
        self.sentinels = {
            each.name: each.default
            for each in self.keyed
            if each.default is not each.empty and not _is_spelled(each.default, spell)
        }
        # Those that the key may not depend on.
        wanted = self._named_by(options.key) if options.key else None
        in_key = {each.name for each in ([] if options.key else self.keyed) or wanted or []}
        self.left_out = [each for each in self.all if each.name not in in_key]
        # Whether a helper's call would also fit if its `self` or `cls` were missing.
        self.may_lack_receiver = (
            bool(self.all)
            and self.all[0].name in ("self", "cls")
            and any(
                each.kind is each.VAR_POSITIONAL or each.default is not each.empty
                for each in self.all
                if each.kind <= each.VAR_POSITIONAL
            )
        )

    def declaration(self) -> str:
        """The parameter list, without defaults and annotations."""
        bare = [Parameter(each.name, each.kind) for each in self.all]
        return str(inspect.Signature(bare))[1:-1]

    def give_defaults(self, function: Any) -> None:
        optional = [each for each in self.all if each.default is not each.empty]
        named = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
        function.__defaults__ = tuple(each.default for each in optional if each.name not in named)
        function.__kwdefaults__ = named

    def arguments(self) -> str:
        """Every argument, passed on as the function takes it."""
        return _passed(self.all)

    def key(self) -> str:
        """The key of a call."""
        forms: dict[object, str] = {
            Parameter.VAR_POSITIONAL: "*{0}",
            Parameter.VAR_KEYWORD: "((*$our.sorted({0}.items()),) if {0} else ())",
        }
        sentinel = "($our.default if {0} is $our.sentinels['{0}'] else {0})"
        items = [
            (sentinel if each.name in self.sentinels else forms.get(each.kind, "{0}")).format(
                each.name
            )
            for each in self.keyed
        ]
        return items[0] if self.single else f"({''.join(f'{item}, ' for item in items)})"

    def _named_by(self, hook: Callable[..., Any]) -> list[Parameter] | None:
        """The hook's parameters, if all are named as in the function."""
        try:
            wanted = list(signature_of(hook).parameters.values())
        except ValueError:
            return None
        fixed = {each.name for each in self.all if each.kind not in _VARIADIC}
        named = all(each.name in fixed and each.kind not in _VARIADIC for each in wanted)
        return wanted if named else None

    def arguments_for(self, option: str, hook: Callable[..., Any]) -> str:
        """What `key`, `tags` or `condition` is called with: what it names, or else everything."""
        if (named := self._named_by(hook)) is not None:
            return _passed(named)
        try:
            takes = signature_of(hook)
        except ValueError:  # Such as `str`.
            return self.arguments()
        wanted = list(takes.parameters.values())
        fixed = {each.name for each in self.all if each.kind not in _VARIADIC}
        by_name = [each.replace(kind=each.KEYWORD_ONLY) for each in self.all if each.name in fixed]
        ways = [self.all]
        if not any(each.kind is each.VAR_POSITIONAL for each in self.all):
            ways.append(by_name + [each for each in self.all if each.kind is each.VAR_KEYWORD])
            # In `lambda id, **rest`, the first parameter is `id` wherever the function has it.
            if all(each.name in fixed or each.kind is each.VAR_KEYWORD for each in wanted):
                ways.reverse()
        for way in ways:
            if _accepts(takes, way):
                return _passed(way)
        raise ConfigError(
            f"{option}= cannot take the arguments of {self.label}({self.declaration()}): "
            "let it take them all, or only some under the same names"
        )


def _is_spelled(value: Any, spell: Callable[[Any], str]) -> bool:
    try:
        return bool(spell(value))
    except TypeError:
        return False


def _passed(parameters: list[Parameter]) -> str:
    forms: dict[object, str] = {
        Parameter.VAR_POSITIONAL: "*{0}",
        Parameter.KEYWORD_ONLY: "{0}={0}",
        Parameter.VAR_KEYWORD: "**{0}",
    }
    return ", ".join(forms.get(each.kind, "{0}").format(each.name) for each in parameters)


def _accepts(signature: inspect.Signature, passed: list[Parameter]) -> bool:
    open_ended = any(each.kind in _VARIADIC for each in passed)
    bind = signature.bind_partial if open_ended else signature.bind
    positional = [each for each in passed if each.kind < Parameter.VAR_POSITIONAL]
    try:
        bind(*positional, **{each.name: each for each in passed if each.kind is each.KEYWORD_ONLY})
    except TypeError:
        return False
    return True
