"""Matches a call's arguments to the parameters of a function below another decorator.

A wrapper with `*args, **kwargs` may inject an argument, or take a keyword of its own, so the
signature that it shows is only a guide. Any parameter that is left out of the key may be the
injected one. A call can therefore have several *bindings*: in `user(session, id, language="en")`,
the 7 of `user(7, "de")` is the session or the id. The function always gets the call as it came.
"""

import functools
from collections.abc import Hashable
from functools import partial
from inspect import Parameter, Signature
from itertools import chain, combinations, islice
from typing import Any

from tiered._api.decorators.parameters import Call, Parameters
from tiered._keys.exact import whole_text

_MOST_TRIED = 4096  # Sets of injected parameters, for one way to write a call.

# The arguments and keywords of a binding, as indexes into the call's values, or -1 if injected.
_Layout = tuple[tuple[int, ...], dict[str, int]]


class Binder:
    def __init__(self, parameters: Parameters) -> None:
        self._all = parameters.all
        self._signature = parameters.signature
        self._positional = [each for each in self._all if each.kind < Parameter.VAR_POSITIONAL]
        self._has_varargs = any(each.kind is each.VAR_POSITIONAL for each in self._all)
        self._left_out = parameters.left_out
        self._layouts = functools.lru_cache(maxsize=64)(self._find_layouts)

    def bindings(self, call: Call) -> list[Call]:
        """As the signature takes them, with None for what is injected. Fewest injections first."""
        values = (*call.args, *call.keywords.values(), None)
        return [
            partial(call.func, *[values[at] for at in args], **{k: values[kw[k]] for k in kw})
            for args, kw in self._layouts(len(call.args), tuple(call.keywords))
        ]

    def _find_layouts(self, count: int, keywords: tuple[str, ...]) -> list[_Layout]:
        given = {name: at for at, name in enumerate(keywords, count) if not self._is_extra(name)}
        missing = [each for each in self._left_out if each.name not in given]
        movable = [each for each in missing if each.kind < each.VAR_POSITIONAL]
        named = [each for each in missing if each.kind is each.KEYWORD_ONLY]
        required = [each for each in named if each.default is each.empty]
        subsets = chain.from_iterable(combinations(movable, n) for n in range(len(movable) + 1))
        layouts: dict[str, _Layout] = {}
        for injected in islice(subsets, _MOST_TRIED):
            # Python passes a method its receiver, so that is injected only if nothing else fits.
            if layouts and any(each.name in ("self", "cls") for each in injected):
                continue
            rest = Signature([each for each in self._all if each not in (*injected, *required)])
            try:
                bound = rest.bind(*range(count), **given).arguments
            except TypeError:
                continue
            whole = self._signature.bind_partial()
            whole.arguments |= bound | {each.name: -1 for each in (*injected, *required)}
            keyed = [bound.get(each.name) for each in self._all if each not in self._left_out]
            layouts.setdefault(repr(keyed), (whole.args, whole.kwargs))
        return list(layouts.values())

    def _is_extra(self, keyword: str) -> bool:
        """Whether the keyword is for the wrapper itself."""
        takes_any = self._all and self._all[-1].kind is Parameter.VAR_KEYWORD
        return not takes_any and keyword not in self._signature.parameters

    def unbound_key(self, call: Call) -> Any:
        """For a call with no binding: its arguments, in the signature's order."""
        named = dict(call.keywords)
        items = [*call.args, *(named.pop(each.name) for each in self._all if each.name in named)]
        items += sorted(pair for pair in named.items() if not self._is_extra(pair[0]))
        return items[0] if len(items) == 1 else tuple(items)

    def form(self, call: Call) -> str:
        """How the arguments are passed, which the wrapper can see. Empty for the shortest way."""
        args, named = call.args, call.keywords
        last = self._positional[len(args) - 1 : len(args)] if args else []
        only = [each for each in self._all if each.kind is each.KEYWORD_ONLY and each.name in named]
        spare = [(each, args[-1]) for each in last] + [(each, named[each.name]) for each in only]
        if (
            [each.name for each in only] == list(named)
            and not any(self._is_needless(each, value) for each, value in spare)
            # Or else `f(1, 2)` could pass for `f((1, 2))`, where one of them has no binding.
            and (len(args) < 2 or len(self._positional) > 1 or self._has_varargs)
            and (len(args) != 1 or len(self._positional) < 2 or not isinstance(args[0], tuple))
        ):
            return ""
        extra = {name: value for name, value in named.items() if self._is_extra(name)}
        return f"{len(args)} {list(named)} {whole_text(extra) if extra else 'dict()'}"

    def _is_needless(self, parameter: Parameter, value: Any) -> bool:
        """Whether the call would have the same key without this argument."""
        default = parameter.default
        if value is default or (default is not parameter.empty and parameter in self._left_out):
            return True
        same_type = type(value) is type(default)
        return same_type and (not isinstance(value, Hashable) or bool(value == default))
