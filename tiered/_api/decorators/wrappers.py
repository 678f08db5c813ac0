"""Writes the wrapper for one exact signature, with the local hit inlined.

Python itself binds the arguments, so `f(1)`, `f(id=1)` and a default written out are one call,
and none costs a tuple or a dict. Only the names of parameters go into the source.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from tiered._api.decorators.parameters import Options, Parameters
from tiered._keys.alias import alias_of, item_alias

# `$` marks our own names, and becomes a prefix that no parameter has. The lines from `$entry` on
# are `LocalTier.hit`. The compiler drops `if not True`.
_SOURCE = """\
def $make($cached, $local, $type, $int, $str, $alias_of, $item_alias):
    {async_}def $call({parameters}):
        if not {condition}:
            return {await_}$cached.function({arguments})
        {keep_key}
        $entry = $local.index.get({alias})
        if $entry is not None:
            $now = $local.clock()
            if $now < $entry.fresh_until and $now < $local.open_until:
                if $entry.tags is None or not $entry.gone():
                    $entry.used = True
                    $local.hits += 1
                    if $entry.thaw is None:
                        return $entry.value
                    return $entry.thaw($entry.value)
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


def _source(parameters: Parameters, options: Options, is_async: bool) -> str:
    def call(option: str, otherwise: str) -> str:
        if (hook := getattr(options, option)) is None:
            return otherwise
        return f"$cached.options.{option}({parameters.arguments_for(option, hook)})"

    key = call("key", parameters.key("$cached.pairs"))
    if options.key:
        alias = _alias("$key", None, "$alias_of")
    elif parameters.variadic:
        alias = "$alias_of($key)"
    elif parameters.single:
        alias = _alias(key, parameters.keyed[0].annotation, "$alias_of")
    else:
        items = [_alias(each.name, each.annotation, "$item_alias") for each in parameters.keyed]
        alias = f"({''.join(f'{item}, ' for item in items)})"
    kept = options.key or parameters.variadic
    return _SOURCE.format(
        async_="async " if is_async else "",
        await_="await " if is_async else "",
        run="await " if is_async else "$cached.drive",
        parameters=parameters.declaration(),
        arguments=parameters.arguments(),
        condition=call("condition", "True"),
        tags=call("tags", "None"),
        key=key,
        keep_key=f"$key = {key}" if kept else "",
        kept_key="$key" if kept else key,
        alias=alias,
    )


def _alias(name: str, annotation: object, otherwise: str) -> str:
    """Anything but an exact int or str could equal one that it must not be taken for."""
    first, second = ("$str", "$int") if annotation in (str, "str") else ("$int", "$str")
    plain = f"$type({name}) is {first} or $type({name}) is {second}"
    return f"({name} if {plain} else {otherwise}({name}))"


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
    call, *helpers = made[f"{prefix}make"](cached, local, type, int, str, alias_of, item_alias)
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
