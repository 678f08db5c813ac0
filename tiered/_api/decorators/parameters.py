"""A function's parameters as source text: which make the key, and how they are passed on."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from inspect import Parameter
from typing import Any, NamedTuple, Self

from tiered._base.errors import ConfigError
from tiered._config.spelling import suggestion

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Options(NamedTuple):
    """What the decorator was given."""

    key: Callable[..., Any] | None = None
    ignore: tuple[str, ...] = ()
    tags: Callable[..., Any] | None = None
    condition: Callable[..., object] | None = None
    unless: Callable[[Any], object] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - cls._fields:
            raise ConfigError(
                f"cached() has no option {name!r} (settings go to cache.namespace): "
                f"{suggestion(name, cls._fields)}"
            )
        options = {name: value for name, value in given.items() if value is not None}
        ignore = several(options.pop("ignore", ()))
        if not all(isinstance(name, str) for name in ignore):
            raise ConfigError('ignore= takes the names of parameters, such as ignore=["db"]')
        if "tags" in options and not callable(options["tags"]):
            tags = several(options["tags"])
            options["tags"] = lambda: tags
        for name, hook in options.items():
            if not callable(hook):
                raise ConfigError(f"{name}= takes a function, not a {type(hook).__qualname__}")
            if is_async(hook):
                raise ConfigError(f"{name}= is never awaited, so it cannot be an `async def`")
        return cls(ignore=ignore, **options)


def several(given: Any) -> tuple[Any, ...]:
    """A collection's items. A string is one item, not its letters."""
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Enum)
    return tuple(given) if many else (given,)


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    # Another decorator's wrapper takes what it says it takes, unless that is `*args, **kwargs`.
    flags = function.__code__.co_flags if inspect.isfunction(function) else ~0
    follow = bool(flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow)


class Parameters:
    def __init__(self, function: Callable[..., Any], label: str, ignore: tuple[str, ...]) -> None:
        try:
            self.signature = signature_of(function)
        except ValueError:
            raise ConfigError(f"{label} has no signature: wrap it in a `def`") from None
        self.label = label
        self.all = list(self.signature.parameters.values())
        names = self.signature.parameters
        for name in ignore:
            if name not in names:
                hint = suggestion(name, names) if names else "it takes none"
                raise ConfigError(f"ignore=: {label} has no parameter {name!r}: {hint}")
        self.keyed = [each for each in self.all if each.name not in ignore]
        self.variadic = any(each.kind in _VARIADIC for each in self.keyed)
        # `f(1, 2)` and `f((1, 2))` differ, so a variadic function's key is always a tuple.
        self.single = len(self.keyed) == 1 and not self.variadic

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

    def key(self, sort: str) -> str:
        """The key of a call. `sort` is a name for `sorted`, which no parameter hides."""
        if self.single:
            return self.keyed[0].name
        forms: dict[object, str] = {
            Parameter.VAR_POSITIONAL: "*{}",
            Parameter.VAR_KEYWORD: "((*" + sort + "({0}.items()),) if {0} else ())",
        }
        return self._tuple(forms)

    def key_values(self) -> str:
        """Every argument that is part of the key, in one flat tuple."""
        if [each.kind for each in self.keyed] == [Parameter.VAR_POSITIONAL]:
            return self.keyed[0].name
        return self._tuple({Parameter.VAR_POSITIONAL: "*{}", Parameter.VAR_KEYWORD: "*{}.values()"})

    def _tuple(self, forms: Mapping[object, str]) -> str:
        items = [forms.get(each.kind, "{}").format(each.name) for each in self.keyed]
        return f"({''.join(f'{item}, ' for item in items)})"

    def named_items(self, key: Any) -> Iterator[tuple[str, Any]]:
        """The parts of a call's key, each with the name of the parameter that it came from."""
        items = [key] if self.single else list(key)
        extra = len(items) - len(self.keyed) + 1
        for each in self.keyed:
            if each.kind is each.VAR_KEYWORD:
                yield from items.pop(0)
            else:
                count = extra if each.kind is each.VAR_POSITIONAL else 1
                yield from ((each.name, item) for item in items[:count])
                del items[:count]

    def arguments_for(self, option: str, hook: Callable[..., Any]) -> str:
        """What `key`, `tags` or `condition` is called with: what it names, or else everything."""
        try:
            signature = signature_of(hook)
        except ValueError:  # Such as `str`.
            return self.arguments()
        wanted = list(signature.parameters.values())
        fixed = {each.name for each in self.all if each.kind not in _VARIADIC}
        if all(each.name in fixed and each.kind not in _VARIADIC for each in wanted):
            return _passed(wanted)
        by_name = [each.replace(kind=each.KEYWORD_ONLY) for each in self.all if each.name in fixed]
        ways = [self.all]
        if not any(each.kind is each.VAR_POSITIONAL for each in self.all):
            ways.append(by_name + [each for each in self.all if each.kind is each.VAR_KEYWORD])
            # In `lambda id, **rest`, the first parameter is `id` wherever the function has it.
            if all(each.name in fixed or each.kind is each.VAR_KEYWORD for each in wanted):
                ways.reverse()
        for way in ways:
            if _accepts(signature, way):
                return _passed(way)
        raise ConfigError(
            f"{option}= cannot take the arguments of {self.label}({self.declaration()}): "
            "let it take them all, or only some under the same names"
        )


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
