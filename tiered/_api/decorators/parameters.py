"""The decorator's options, and what they make of a function's parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from inspect import Parameter, Signature
from itertools import islice
from typing import Any, NamedTuple, Self

from tiered._api.decorators.annotations import usual_type
from tiered._api.decorators.callables import is_relayed, kind_of, label_of, signature_of
from tiered._base.errors import ConfigError
from tiered._config.spelling import suggestion
from tiered._core.space import MAX_TAGS
from tiered._keys.exact import Exact
from tiered._keys.text import argument_text

# The function with the arguments that it is to get, which is also the loader of that call.
Call = functools.partial[Any]

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
OPTIONS = ("key", "ignore", "tags", "condition", "unless")


class Options(NamedTuple):
    """What the decorator was given."""

    key: Callable[..., Any] | None = None
    ignore: tuple[str, ...] = ()
    # A function, or the tags of every call.
    tags: Any = None
    condition: Callable[..., object] | None = None
    unless: Callable[[Any], object] | None = None
    follow_code: bool = True
    # Under `method_decorator`: the first argument is no part of the key, but tells calls apart.
    by_receiver: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - OPTIONS:
            raise ConfigError(
                f"cached() has no option {name!r} (settings go to cache.namespace): "
                f"{suggestion(name, OPTIONS)}"
            )
        options = {name: value for name, value in given.items() if value is not None}
        lists: dict[str, Any] = {"ignore": several(options.pop("ignore", ()))}
        if not all(isinstance(name, str) for name in lists["ignore"]):
            raise ConfigError('ignore= takes the names of parameters, such as ignore=["db"]')
        if "tags" in options and not callable(options["tags"]):
            lists["tags"] = several(options.pop("tags"), MAX_TAGS + 1)
        for name, hook in options.items():
            if not callable(hook):
                raise ConfigError(f"{name}= takes a function, not a {type(hook).__qualname__}")
            if kind_of(hook).is_async:
                raise ConfigError(f"{name}= is never awaited, so it cannot be an `async def`")
        return cls(**options | lists)


def several(given: Any, most: int | None = None) -> tuple[Any, ...]:
    """A collection's items. A string is one item, not its letters."""
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Enum)
    return tuple(islice(given, most)) if many else (given,)


class Parameters:
    def __init__(self, function: Callable[..., Any], options: Options, *, exact: bool) -> None:
        self.label = label = label_of(function)
        try:
            self.signature = signature_of(function)
        except ValueError:
            raise ConfigError(f"{label} has no signature: wrap it in a `def`") from None
        self.exact = exact
        self.all = list(self.signature.parameters.values())
        names = self.signature.parameters
        ignore = (*options.ignore, *list(names)[: options.by_receiver])
        for name in ignore:
            if name not in names:
                hint = suggestion(name, names) if names else "it takes none"
                raise ConfigError(f"ignore=: {label} has no parameter {name!r}: {hint}")
        self.keyed = [each for each in self.all if each.name not in ignore]
        self.usual = {each.name: usual_type(each, function) for each in self.keyed}
        self.variadic = any(each.kind in VARIADIC for each in self.keyed)
        # `f(1, 2)` and `f((1, 2))` differ, so a variadic function's key is always a tuple.
        self.single = len(self.keyed) == 1 and not self.variadic
        # Whether another decorator lies between, which may change the arguments.
        self.relayed = is_relayed(function)
        # Defaults that have no text: the key only says that the default was taken.
        self.sentinels = {
            each.name: each.default
            for each in self.keyed
            if each.default is not each.empty and not _has_text(each.default, exact)
        }
        # Those that the key may not depend on.
        in_key = (self.named_by(options.key) or []) if options.key else self.keyed
        self.left_out = [each for each in self.all if all(each.name != k.name for k in in_key)]

    def named_by(self, hook: Callable[..., Any]) -> list[Parameter] | None:
        """The hook's parameters, if all are named as in the function."""
        try:
            wanted = list(signature_of(hook).parameters.values())
        except ValueError:
            return None
        fixed = {each.name for each in self.all if each.kind not in VARIADIC}
        named = all(each.name in fixed and each.kind not in VARIADIC for each in wanted)
        return wanted if named else None

    def passed_to(self, option: str, hook: Callable[..., Any]) -> list[Parameter]:
        """What `key`, `tags` or `condition` is called with: what it names, or else everything."""
        if (named := self.named_by(hook)) is not None:
            return named
        try:
            takes = signature_of(hook)
        except ValueError:  # Such as `str`.
            return self.all
        ways = [self.all]
        if not any(each.kind is each.VAR_POSITIONAL for each in self.all):
            ways.append([each.replace(kind=max(each.kind, each.KEYWORD_ONLY)) for each in self.all])
            # In `lambda id, **rest`, the first parameter is `id` wherever the function has it.
            others = takes.parameters.keys() - self.signature.parameters
            if all(takes.parameters[name].kind is Parameter.VAR_KEYWORD for name in others):
                ways.reverse()
        bind = takes.bind_partial if any(each.kind in VARIADIC for each in self.all) else takes.bind
        for way in ways:
            keywords = {each.name: each for each in way if each.kind is each.KEYWORD_ONLY}
            with contextlib.suppress(TypeError):
                bind(*(each for each in way if each.kind < each.VAR_POSITIONAL), **keywords)
                return way
        raise ConfigError(
            f"{option}= cannot take the arguments of {self.label}({self.declaration()}): "
            "let it take them all, or only some under the same names"
        )

    def declaration(self) -> str:
        """The parameter list, without defaults and annotations."""
        return str(Signature([Parameter(each.name, each.kind) for each in self.all]))[1:-1]


def _has_text(value: Any, exact: bool) -> bool:
    try:
        return bool(Exact(value).text if exact else argument_text(value))
    except TypeError:
        return False
