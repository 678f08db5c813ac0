"""Writes the wrapper for one exact signature, with the local hit inlined.

Python itself binds the arguments, so `f(1)`, `f(id=1)` and a default written out are one call,
and none costs a tuple or a dict. Only the names of parameters go into the source.
"""

import functools
from collections.abc import Callable
from inspect import Parameter
from types import CodeType
from typing import Any
from uuid import UUID

from tiered._api.decorators.parameters import Options, Parameters
from tiered._keys import alias as aliases

# `$` marks our own names, and becomes a prefix that no parameter has. The lines from `$entry` on
# are `LocalTier.hit`, arranged for speed. The compiler drops `if not True`.
_SOURCE = """\
def $make($cached, $local, $type, $int, $str, $sorted, $aliases):
    {async_}def $call({parameters}):
        if not {condition}:
            return {await_}$cached.function({arguments})
        {prepare}
        $entry = $local.index.get({alias})
        if $entry is not None:
            $clock = $local.clock
            $now = $clock()
            if $now < $entry.fresh_until and $now < $local.open_until:
                if $entry.tags is None or not $entry.gone():
                    if not $entry.used:
                        $entry.used = True
                    $local.hits += 1.0
                    $thaw = $entry.thaw
                    return $entry.value if $thaw is None else $thaw($entry.value)
        $key = {kept_key}
        $text, $alias, $value = $cached.locate($key)
        if $value is not $cached.MISS:
            return $value
        return {run}($cached.load($text, $alias, $key, $cached.loader({arguments}), {tags}))

    {async_}def $refresh({parameters}):
        if not {condition}:
            {run}($cached.invalidate({key}))
            return {await_}$cached.function({arguments})
        return {run}($cached.refresh({key}, $cached.loader({arguments}), {tags}))

    {async_}def $invalidate({parameters}):
        return {run}($cached.invalidate({key}))

    def $key_of({parameters}):
        return $cached.public_key({key})

    return $call, $refresh, $invalidate, $key_of
"""
# The key of a variadic call stands for itself if the arguments are all ints and strings.
_PROBE = """
        $probe = $key
        for $item in {values}:
            if $type($item) is not $int and $type($item) is not $str:
                $probe = $aliases.alias_of($key)
                break"""


def _source(parameters: Parameters, options: Options, is_async: bool) -> str:
    def call(option: str, otherwise: str) -> str:
        if (hook := getattr(options, option)) is None:
            return otherwise
        return f"$cached.options.{option}({parameters.arguments_for(option, hook)})"

    key = call("key", parameters.key("$sorted"))
    if options.key:
        alias = _alias(Parameter("key", Parameter.POSITIONAL_ONLY), "$key")
    elif parameters.variadic:
        alias = "$probe"
    elif parameters.single:
        alias = _alias(parameters.keyed[0], key)
    else:
        items = [_alias(each, each.name) for each in parameters.keyed]
        alias = f"({''.join(f'{item}, ' for item in items)})"
    kept = options.key or parameters.variadic
    prepare = f"$key = {key}" if kept else ""
    if parameters.variadic and not options.key:
        prepare += _PROBE.format(values=parameters.key_values())
    return _SOURCE.format(
        async_="async " if is_async else "",
        await_="await " if is_async else "",
        run="await " if is_async else "$cached.drive",
        parameters=parameters.declaration(),
        arguments=parameters.arguments(),
        condition=call("condition", "True"),
        tags=call("tags", "None"),
        key=key,
        prepare=prepare,
        kept_key="$key" if kept else key,
        alias=alias,
    )


def _alias(parameter: Parameter, name: str) -> str:
    """`probe_of(name)`, with the cases that the parameter makes likely spelled out."""
    kinds = ("$str", "$int") if parameter.annotation in (str, "str") else ("$int", "$str")
    cases = ["{0} if " + " or ".join(f"$type({{0}}) is {kind}" for kind in kinds)]
    if parameter.default is None:
        cases.insert(0, "$aliases.NONE if {0} is None")
    elif isinstance(parameter.default, bool):
        cases[:0] = "$aliases.FALSE if {0} is False", "$aliases.TRUE if {0} is True"
    elif parameter.annotation in (UUID, "UUID", "uuid.UUID"):
        cases.insert(0, "($aliases.UUID, {0}.int) if $type({0}) is $aliases.UUID")
    return f"({' else '.join(cases)} else $aliases.probe_of({{0}}))".format(name)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tiered.cached>", "exec", dont_inherit=True)


def wrap(cached: Any, local: object, is_async: bool) -> Callable[..., Any]:
    """The function that users call, with `refresh`, `invalidate` and `key` on it."""
    parameters: Parameters = cached.parameters
    prefix = "_"
    while any(each.name.startswith(prefix) for each in parameters.all):
        prefix += "t_"
    source = _source(parameters, cached.options, is_async).replace("$", prefix)
    made: dict[str, Any] = {}
    # Frameworks look up the names in string annotations in a function's globals.
    exec(_compiled(source), getattr(cached.function, "__globals__", {}), made)
    call, *helpers = made[f"{prefix}make"](cached, local, type, int, str, sorted, aliases)
    call.__name__ = call.__qualname__ = parameters.label
    functools.update_wrapper(call, cached.function)
    parameters.give_defaults(call)
    # For tracebacks and profiles. It also gives each wrapper its own specialised bytecode.
    call.__code__ = call.__code__.replace(co_name=call.__name__, co_qualname=call.__qualname__)
    for name, helper in zip(("refresh", "invalidate", "key"), helpers, strict=True):
        helper.__name__, helper.__qualname__ = name, f"{call.__qualname__}.{name}"
        parameters.give_defaults(helper)
        setattr(call, name, helper)
    return call  # type: ignore[no-any-return]
