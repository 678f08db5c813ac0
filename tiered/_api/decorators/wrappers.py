"""Writes the wrapper for one exact signature, with the local hit inlined.

Python itself binds the arguments, so `f(1)`, `f(id=1)` and a default written out are one call,
and none costs a tuple or a dict. Only the names of parameters go into the source. `$` marks our
own names, and becomes a prefix that no parameter has.

A hit spells no key. It looks up the call's *memo key*, which is made of the arguments' aliases.
Equal memo keys mean the same entry. A call that has no such key has None, which is never found.
"""

import functools
import textwrap
from collections.abc import Callable
from inspect import Parameter
from types import CodeType, SimpleNamespace
from typing import Any
from uuid import UUID

from tiered._api.decorators.parameters import Options, Parameters
from tiered._api.decorators.streams import END, Stream
from tiered._base.locks import release_leaked
from tiered._base.runtime import Carried, drive
from tiered._core.local import hit
from tiered._keys import alias as aliases
from tiered._keys.functions import WRAPPER_FILE
from tiered._keys.text import Argument

# The wrapper has its function's globals, in which any of the builtins may be hidden.
_BUILTINS = {each.__name__: each for each in (type, int, str, len, tuple)}
# Each name that it closes over costs every call a little, so the rarer things share one: `$our`.
_RARER = {
    **{each.__name__: each for each in (sorted, KeyError, StopIteration, Carried, drive, UUID)},
    **{
        name: getattr(aliases, name)
        for name in ("argument_alias", "NONE", "TRUE", "FALSE", "DEFAULT")
    },
    **{each.__name__: each for each in (Stream, GeneratorExit, BaseException, release_leaked)},
    "default": Argument.default,
    "END": END,
    "state_alias": aliases.state_alias,
}
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
# What is worked out from a call's arguments, wherever that is not inlined.
_HOOKS = """\
    def $key({parameters}): return {key}
    def $tags({parameters}): return {tags}
    def $condition({parameters}): return {condition}
    def $values({parameters}): return {values}
"""
# The compiler drops `if not True`.
_WRAPPER = """\
    {setup}

    {async_}def $call({parameters}):
        if not {condition}:
            return {await_}$our.cached.function({arguments})
        {prepare}
        try:
            $entry = $local.index[{memo_key}]
        except $our.KeyError:
            if {rejected}:
                return None
        else:
{checks}
        $entry = $our.cached.{load}({load_arguments})
        if $entry is None:
            return {await_}$our.cached.function({arguments})
        {finish}

    {async_}def $refresh({parameters}):
        return {run}($our.cached.refresh($our.cached.call({arguments})))
"""
# For a generator, both `$call` and `$refresh`.
_STREAM = """\
    {async_}def ${name}({parameters}):
        $stream = $our.Stream($our.cached, $our.cached.call({arguments}))
        try:
            $item = {run}($stream.start(refresh={refresh}))
            while $item is not $our.END:
                $sent = $thrown = None
                try:
                    $sent = yield $item
                except $our.GeneratorExit:
                    raise
                except $our.BaseException as $error:
                    $thrown = $error
                $item = {run}($stream.step($sent, $thrown))
        finally:
            {run}($stream.close())
        return {returned}
"""
_HELPERS = """\
    {async_}def $invalidate({parameters}):
        return {run}($our.cached.invalidate($our.cached.call({arguments})))

    def $key({parameters}):
        return $our.cached.identifier.public_key($our.cached.call({arguments}))
"""
# `drive`, inlined so that a recursive function goes as deep as under `functools.cache`.
_DRIVE = """try:
            while True:
                with $entry.send(None) as $item:
                    $item.result = $item.function()
        except $our.StopIteration as $now:
            return $now.value
        except $our.Carried as $now:
            $item = $now.args[0]
        except $our.BaseException as $now:
            $our.release_leaked($now)
            raise
        raise $item"""
# What `key=` gives is mostly an int, a string or a tuple of those, which stand for themselves.
_MADE = """$memo_key = $made = {key}
        if $type($made) is not $int and $type($made) is not $str:
            for $item in $made if $type($made) is $tuple else (None,):
                if $type($item) is not $int and $type($item) is not $str:
                    $memo_key = $our.argument_alias($made)
                    break"""
_RECEIVER = """
        $memo_key, $item = {memo_key}, $our.state_alias({name})
        $memo_key = None if $memo_key is None or $item is None else ($type, $item, $memo_key)"""
# Each further argument nests the memo key in a pair, which is quicker than any flat tuple. Hashing
# recurses with no guard, hence the limit.
_MORE = """
        if {name}:
            if $len({name}) > 24 or $memo_key is None:
                $memo_key = None
            else:{start}
                for {each} in {name}:{fetch}
                    {skip}if $type($item) is not $int and $type($item) is not $str:
                        $item = $our.argument_alias($item)
                    $memo_key = ($memo_key, {step})"""


def make_hooks(parameters: Parameters, options: Options) -> SimpleNamespace:
    """Functions with the signature's parameters, for the `key`, `tags`, `condition` and the
    `values` of all parameters by name."""
    values = ", ".join(f"{each.name!r}: {each.name}" for each in parameters.all)
    source = _HOOKS.format(
        parameters=parameters.declaration(), values=f"{{{values}}}", **_hooks(parameters, options)
    )
    made = _make(source, ("key", "tags", "condition", "values"), parameters, {}, options=options)
    for name, function in made.items():
        function.__name__, function.__qualname__ = name, parameters.label
        parameters.give_defaults(function)
    return SimpleNamespace(**made)


def wrap(cached: Any, local: object, token: object | None) -> Callable[..., Any]:
    """The function that users call, with `refresh`, `invalidate` and `key` on it.

    With a `token` in its memo keys, it finds no local entry that another caller has linked.
    """
    parameters, options = cached.parameters, cached.options
    is_async, is_generator = cached.kind
    asks_filter = cached.space.guard and cached.identifier.is_plain
    parts = (_relayed if parameters.relayed else _bound)(parameters, options, token is not None)
    parts |= {
        "load": "load_call" if parameters.relayed else "load_word" if cached.is_simple else "load",
        "setup": hit.SETUP,
        "checks": textwrap.indent(hit.CHECKS, " " * 12),
        "async_": "async " if is_async else "",
        "await_": "await " if is_async else "",
        "run": "await " if is_async else "$our.drive",
        "rejected": f"$our.cached.rejects({parts['key']})" if asks_filter else "False",
        "finish": "return await $entry" if is_async else _DRIVE,
        "returned": "" if is_async else "$stream.returned",
    }
    if is_generator:
        source = _STREAM.format(name="call", refresh=False, **parts)
        source += _STREAM.format(name="refresh", refresh=True, **parts)
    else:
        source = _WRAPPER.format(**parts)
    source += _HELPERS.format(**parts)
    made = _make(
        source,
        ("call", "refresh", "invalidate", "key"),
        parameters,
        # Frameworks look up the names in string annotations in a function's globals.
        getattr(cached.function, "__globals__", {}),
        cached=cached,
        options=options,
        local=local,
        token=token,
    )
    for function in () if parameters.relayed else made.values():
        parameters.give_defaults(function)
    call = made.pop("call")
    call.__name__ = call.__qualname__ = parameters.label
    functools.update_wrapper(call, cached.function)
    # For tracebacks and profiles. It also gives each wrapper its own specialised bytecode.
    call.__code__ = call.__code__.replace(co_name=call.__name__, co_qualname=call.__qualname__)
    for name, helper in made.items():
        helper.__name__, helper.__qualname__ = name, f"{call.__qualname__}.{name}"
        setattr(call, name, helper)
    return call  # type: ignore[no-any-return]


def _hooks(parameters: Parameters, options: Options) -> dict[str, str]:
    def call(option: str, otherwise: str) -> str:
        if (hook := getattr(options, option)) is None:
            return otherwise
        return f"${option}_hook({parameters.arguments_for(option, hook)})"

    return {
        "key": call("key", parameters.key()),
        "tags": call("tags", "None"),
        "condition": call("condition", "True"),
    }


def _bound(parameters: Parameters, options: Options, token: bool) -> dict[str, str]:
    """For a function that has the signature that it shows."""
    hooks, arguments, prepare = _hooks(parameters, options), parameters.arguments(), ""
    key = hooks["key"]
    if options.key:
        prepare, key, items = _MADE.format(key=key), "$made", ["$memo_key"]
    else:
        items = [
            _alias(each, each.name, sentinel=each.name in parameters.sentinels)
            for each in parameters.keyed
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
    if token and parameters.single and not (options.key or parameters.exact):
        name = parameters.keyed[0].name  # An int has no other form, so it needs no token.
        items = [f"({name} if $type({name}) is $int else ($token, {items[0]}))"]
    elif token:
        items.insert(0, "$token")
    alone = len(items) == 1 and (token or options.key or parameters.single)
    memo_key = items[0] if alone else f"({''.join(f'{item}, ' for item in items)})"
    if parameters.variadic and not options.key:
        prepare, memo_key = f"$memo_key = {memo_key}", "$memo_key"
        for each in parameters.keyed:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                prepare += _more(each.name, keywords=each.kind is each.VAR_KEYWORD)
    if options.by_receiver:
        prepare += _RECEIVER.format(memo_key=memo_key, name=parameters.all[0].name)
        memo_key = "$memo_key"
    return {
        "parameters": parameters.declaration(),
        "arguments": arguments,
        "condition": hooks["condition"],
        "prepare": prepare,
        "memo_key": memo_key,
        "key": key,
        "load_arguments": f"{memo_key}, {key}, $our.cached.call({arguments}), {hooks['tags']}",
    }


def _relayed(parameters: Parameters, options: Options, token: bool) -> dict[str, str]:
    """For a function that may do anything with its arguments: they go on as they came."""
    ignored = parameters.left_out
    if options.key or options.condition or options.by_receiver:
        prepare = "$memo_key = None"
    else:
        places = tuple(
            at
            for at, each in enumerate(parameters.all)
            if each in ignored and each.kind < each.VAR_POSITIONAL
        )
        names = tuple(each.name for each in ignored if each.kind in _NAMED)
        prepare = "$memo_key = $token"
        prepare += _more("$args", keywords=False, ignored=places)
        prepare += _more("$kwargs", keywords=True, ignored=names)
        if not ignored:  # The same memo key for the commonest call, with no loop.
            lone = _alias(Parameter("item", Parameter.POSITIONAL_ONLY), "$item")
            prepare = (
                "if not $kwargs and $len($args) == 1:\n"
                "            $item = $args[0]\n"
                f"            $memo_key = ($token, {lone})\n"
                "        else:\n            " + prepare.replace("\n", "\n    ")
            )
    return {
        "parameters": "*$args, **$kwargs",
        "arguments": "*$args, **$kwargs",
        "condition": "True",
        "prepare": prepare,
        "memo_key": "$memo_key",
        "load_arguments": "$memo_key, $our.cached.call(*$args, **$kwargs)",
    }


def _more(name: str, *, keywords: bool, ignored: tuple[Any, ...] = ()) -> str:
    """Adds `*args` or `**kwargs` to the memo key. Of an ignored argument only the type counts."""
    line = "\n" + " " * 20
    counted = ignored and not keywords
    skip = f"if $at in {ignored!r}:{line}    $item = $type($item){line}el"
    return _MORE.format(
        name=name,
        start=line[:-4] + "$at = -1" if counted else "",
        each="$at" if keywords else "$item",
        fetch=f"{line}$item = {name}[$at]" if keywords else f"{line}$at += 1" if counted else "",
        skip=skip if ignored else "",
        step="$at, $item" if keywords else "$item",
    )


def _alias(parameter: Parameter, name: str, *, sentinel: bool = False) -> str:
    """`argument_alias(name)`, with the cases that the parameter makes likely spelled out."""
    kinds = ("$str", "$int") if parameter.annotation in (str, "str") else ("$int", "$str")
    cases = ["{0} if " + " or ".join(f"$type({{0}}) is {kind}" for kind in kinds)]
    if sentinel:
        cases.insert(0, "$our.DEFAULT if {0} is $our.sentinels['{0}']")
    elif parameter.default is None:
        cases.insert(0, "$our.NONE if {0} is None")
    elif isinstance(parameter.default, bool):
        cases[:0] = "$our.FALSE if {0} is False", "$our.TRUE if {0} is True"
    elif parameter.annotation in (UUID, "UUID", "uuid.UUID"):
        cases.insert(0, "($our.UUID, {0}.int) if $type({0}) is $our.UUID")
    return f"({' else '.join(cases)} else $our.argument_alias({{0}}))".format(name)


def _make(
    body: str,
    wanted: tuple[str, ...],
    parameters: Parameters,
    scope: dict[str, Any],
    options: Options,
    cached: object = None,
    local: object = None,
    token: object = None,
) -> dict[str, Any]:
    """Runs the body, and returns the wanted functions of it."""
    our = SimpleNamespace(**_RARER, cached=cached, sentinels=parameters.sentinels)
    given = {**_BUILTINS, "our": our, "local": local, "token": token}
    given |= {f"{name}_hook": getattr(options, name) for name in ("key", "tags", "condition")}
    source = f"def $make(${', $'.join(given)}):\n{body}    return ${', $'.join(wanted)}\n"
    prefix = "_"
    while any(each.name.startswith(prefix) for each in parameters.all):
        prefix += "t_"
    made: dict[str, Any] = {}
    exec(_compiled(source.replace("$", prefix)), scope, made)
    return dict(zip(wanted, made[f"{prefix}make"](*given.values()), strict=True))


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    return compile(source, WRAPPER_FILE, "exec", dont_inherit=True)
