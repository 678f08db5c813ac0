"""Writes the wrapper for one exact signature, with the local hit inlined.

Python itself binds the arguments, so `f(1)`, `f(id=1)` and a default written out are one call,
and none costs a tuple or a dict. Only names from the user's code go into the source. `$` marks our
own names, and becomes a prefix that no parameter has. The compiler drops `if not True`.
"""

import builtins
import functools
import re
import textwrap
from collections.abc import Callable
from inspect import Parameter
from types import CodeType, SimpleNamespace
from typing import Any
from uuid import UUID

from tiered._api.decorators.memo_keys import memo_key
from tiered._api.decorators.parameters import Options, Parameters
from tiered._base.locks import release_leaked
from tiered._base.runtime import Carried, drive
from tiered._core.local import hit
from tiered._keys import alias
from tiered._keys.functions import WRAPPER_FILE
from tiered._keys.text import Argument

# Each name that the wrapper closes over costs every call a little, so most things share `$our`.
# That goes for builtins too, which the function's globals may hide.
_OURS = {
    each.__name__.rpartition(".")[2]: each
    for each in (builtins, alias, Carried, drive, release_leaked, UUID, Argument)
}
# What is worked out from a call's arguments, wherever that is not inlined.
_HOOKS = """\
    def $key({parameters}): return {key}
    def $tags({parameters}): return {tags}
    def $tags_in_order({names}): return {tags}
    def $condition({parameters}): return {condition}
    def $values({parameters}): return $our.builtins.locals()
"""
_FUNCTION = """\
    {setup}

    {async_}def $call({parameters}):
        {note}
        if not {condition}:
            $our.cached.go_around({call})
            return {await_}$our.cached.function({arguments})
        {prepare}
        try:
            $entry = $local.index[{memo_key}]
        except $our.builtins.KeyError:
            if {rejected}:
                return None
        else:
{checks}
        $entry = $our.cached.{load}
        if $entry is None:
            return {await_}$our.cached.function({arguments})
        {finish}

    {async_}def $refresh({parameters}):
        return {run}($our.cached.refresh({call}))
"""
# `drive`, inlined so that a recursive function goes as deep as under `functools.cache`.
_DRIVE = """try:
            while True:
                with $entry.send(None) as $item:
                    $item.result = $item.function()
        except $our.builtins.StopIteration as $now:
            return $now.value
        except $our.Carried as $now:
            $item = $now.args[0]
        except $our.builtins.BaseException as $now:
            $our.release_leaked($now)
            raise
        raise $item"""
# Both `$call` and `$refresh`.
_GENERATOR = """\
    {async_}def ${name}({parameters}):
        $stream = $our.cached.stream({call})
        try:
            $item = {run}($stream.start(refresh={name!r} == "refresh"))
            while $item is not $stream.END:
                $sent = $thrown = None
                try:
                    $sent = yield $item
                except $our.builtins.GeneratorExit:
                    raise
                except $our.builtins.BaseException as $error:
                    $thrown = $error
                $item = {run}($stream.step($sent, $thrown))
        finally:
            {run}($stream.close())
        return {returned}
"""
_HELPERS = """\
    {async_}def $invalidate({parameters}):
        return {run}($our.cached.invalidate({call}))

    def $key({parameters}):
        return $our.cached.identifier.public_key({call})
"""


def make_hooks(parameters: Parameters, options: Options) -> SimpleNamespace:
    """Functions with the signature's parameters, for the `key`, `tags`, `condition` and the
    `values` of all parameters by name. `tags_in_order` takes one argument for each parameter."""
    names = ", ".join(parameters.signature.parameters)
    source = _HOOKS.format(
        parameters=parameters.declaration(), names=names, **_hook_calls(parameters, options)
    )
    made = _make(source, parameters, options, {})
    for function in made.values():
        function.__qualname__ = parameters.label
        _give_defaults(function, parameters)
    return SimpleNamespace(**made)


def wrap(cached: Any, *, private: bool) -> Callable[..., Any]:
    """The function that users call, with `refresh`, `invalidate` and `key` on it.

    If `private`, it finds no local entry that another caller has linked.
    """
    parameters, options = cached.parameters, cached.options
    is_async, is_generator = cached.kind
    parts = _hook_calls(parameters, options)
    parts["prepare"], parts["memo_key"], key = memo_key(parameters, options, parts["key"], private)
    if parameters.relayed:  # The function may do anything with its arguments: they go on as given.
        parts["parameters"] = parts["arguments"] = "*$args, **$kwargs"
        parts["condition"], load = "True", "load_call({memo_key}, {call})"
    else:
        parts["parameters"], parts["arguments"] = parameters.declaration(), _passed(parameters.all)
        load = ("load_word" if cached.suffixes else "load") + "({memo_key}, {call}, {key})"
    parts |= {"key": key, "call": f"$our.cached.call({parts['arguments']})"}
    asks_filter = cached.space.guard and cached.identifier.is_plain
    parts |= {
        "load": load.format(**parts),
        "note": "$our.cached.note_read()" if cached.space.settings.vary_by else "",
        "setup": hit.SETUP,
        "checks": textwrap.indent(hit.CHECKS, " " * 12),
        "async_": "async " if is_async else "",
        "await_": "await " if is_async else "",
        "run": "await " if is_async else "$our.drive",
        "rejected": f"$our.cached.rejects({key})" if asks_filter else "False",
        "finish": "return await $entry" if is_async else _DRIVE,
        "returned": "" if is_async else "$stream.returned",
    }
    if is_generator:
        source = "".join(_GENERATOR.format(name=name, **parts) for name in ("call", "refresh"))
    else:
        source = _FUNCTION.format(**parts)
    # Frameworks look up the names in string annotations in a function's globals.
    scope = getattr(cached.function, "__globals__", {})
    made = _make(source + _HELPERS.format(**parts), parameters, options, scope, cached)
    for function in () if parameters.relayed else made.values():
        _give_defaults(function, parameters)
    call = made.pop("call")
    call.__name__ = call.__qualname__ = parameters.label
    functools.update_wrapper(call, cached.function)
    # For tracebacks and profiles. It also gives each wrapper its own specialised bytecode.
    call.__code__ = call.__code__.replace(co_name=call.__name__, co_qualname=call.__qualname__)
    for name, helper in made.items():
        helper.__name__, helper.__qualname__ = name, f"{call.__qualname__}.{name}"
        setattr(call, name, helper)
    return call  # type: ignore[no-any-return]


def _hook_calls(parameters: Parameters, options: Options) -> dict[str, str]:
    """The expressions for a call's key, tags and condition."""
    items = []
    for each in parameters.keyed:
        item = each.name
        if each.kind is each.VAR_POSITIONAL:
            item = f"*{item}"
        elif each.kind is each.VAR_KEYWORD:
            item = f"((*$our.builtins.sorted({item}.items()),) if {item} else ())"
        elif item in parameters.sentinels:
            item = f"($our.Argument.default if {item} is $our.sentinels[{item!r}] else {item})"
        items.append(item)
    key = items[0] if parameters.single else f"({''.join(f'{item}, ' for item in items)})"
    calls = {"key": key, "tags": "$tags_hook", "condition": "True"}
    for option in calls:
        if callable(hook := getattr(options, option)):
            calls[option] = f"${option}_hook({_passed(parameters.passed_to(option, hook))})"
    return calls


def _passed(parameters: list[Parameter]) -> str:
    forms: dict[object, str] = {
        Parameter.VAR_POSITIONAL: "*{0}",
        Parameter.KEYWORD_ONLY: "{0}={0}",
        Parameter.VAR_KEYWORD: "**{0}",
    }
    return ", ".join(forms.get(each.kind, "{0}").format(each.name) for each in parameters)


def _give_defaults(function: Any, parameters: Parameters) -> None:
    optional = [each for each in parameters.all if each.default is not each.empty]
    named = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
    function.__defaults__ = tuple(each.default for each in optional if each.name not in named)
    function.__kwdefaults__ = named


def _make(
    body: str, parameters: Parameters, options: Options, scope: dict[str, Any], cached: Any = None
) -> dict[str, Any]:
    """Runs the body, and returns the functions that it defines."""
    our = SimpleNamespace(**_OURS, cached=cached, sentinels=parameters.sentinels)
    given: dict[str, Any] = {each.__name__: each for each in (type, int, str, len, tuple)}
    given |= {"our": our, "local": cached and cached.space.local, "token": object()}
    given |= {f"{name}_hook": getattr(options, name) for name in ("key", "tags", "condition")}
    wanted = re.findall(r"def \$(\w+)", body)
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
