"""Source text for a call's *memo key*, by which a local hit finds its entry with no key's text.

It is made of the arguments' aliases. Equal memo keys mean the same entry. A call that has no memo
key has None, which is never found.

The namespace's own calls link entries under their keys' aliases. A call shares those only if its
arguments are of the usual types. Any other memo key has the wrapper's `$token` in it.
"""

import dis
from collections.abc import Callable
from inspect import Parameter, isfunction
from typing import Any
from uuid import UUID

from tiered._api.decorators.parameters import VARIADIC, Options, Parameters, several

# What `key=` gives is mostly an int, a string or a tuple of those, which stand for themselves.
_MADE = """$memo_key = $made = {key}
        if $type($made) is not $int and $type($made) is not $str:
            for $item in $made if $type($made) is $tuple else (None,):
                if $type($item) is not $int and $type($item) is not $str:
                    $memo_key = $our.alias.argument_alias($made)
                    break"""
# Each further argument nests the memo key in a pair, which is quicker than any flat tuple. Hashing
# recurses with no guard, hence the limit. Of an ignored argument only the type counts.
_MORE = """
        if {name}:
            if $len({name}) > 24 or $memo_key is None:
                $memo_key = None
            else:
                $at = -1
                for {each} in {name}:
                    {step}
                    if {is_ignored}:
                        $item = $type($item)
                    elif $type($item) is not $int and $type($item) is not $str:
                        $item = $our.alias.argument_alias($item)
                    $memo_key = ($memo_key, {added})"""
_RECEIVER = """
        $item = $our.alias.state_alias({name})
        $memo_key = None if $memo_key is None or $item is None else ($type, $item, $memo_key)"""
# The same memo key for the commonest call below another decorator, with no loop.
_LONE = """if not $kwargs and $len($args) == 1:
            $item = $args[0]
            $memo_key = ($token, {alias})
        else:
            """


def memo_key(
    parameters: Parameters, options: Options, key: str, private: bool
) -> tuple[str, str, str]:
    """Statements to run first, and the expressions for the memo key and for the key after them."""
    if parameters.relayed and (options.key or options.condition or options.by_receiver):
        return "", "None", key
    if parameters.relayed:
        return _relayed(parameters), "$memo_key", key
    prepare, single = "", parameters.single
    if not options.key:
        fixed = [each for each in parameters.keyed if each.kind not in VARIADIC]
        usual, has_forms = [parameters.usual[each.name] for each in fixed], not parameters.exact
        # One token in front is quicker than one for each argument of a less common type.
        is_common = {*usual} <= {int, str, bool, UUID} or (single and usual == [None])
        private |= parameters.variadic or (has_forms and not is_common)
        items = [_alias(each.name, parameters, has_forms and not private) for each in fixed]
    elif read := _read_by(options.key, parameters):
        single, parts = isinstance(read, str), several(read)
        names = [each if each.isidentifier() else f"$part{at}" for at, each in enumerate(parts)]
        prepare = "; ".join(f"{a} = {b}" for a, b in zip(names, parts, strict=True) if a != b)
        key = names[0] if single else _tuple(names)
        items = [_alias(name, parameters, False, keyed=False) for name in names]
    else:
        prepare, key, items, single = _MADE.format(key=key), "$made", ["$memo_key"], True
    items = ["$token", *items] if private else items
    memo = items[0] if len(items) == 1 and (single or private) else _tuple(items)
    keyed = [] if options.key else parameters.keyed
    more = "".join(_more(each.name, each.kind) for each in keyed if each.kind in VARIADIC)
    more += _RECEIVER.format(name=parameters.all[0].name) if options.by_receiver else ""
    return (f"$memo_key = {memo}{more}", "$memo_key", key) if more else (prepare, memo, key)


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _alias(name: str, parameters: Parameters, has_forms: bool, keyed: bool = True) -> str:
    """`argument_alias(name)`, with the cases that the parameter makes likely spelled out."""
    usual = parameters.usual.get(name)
    default = getattr(parameters.signature.parameters.get(name), "default", ...)
    first, second = ("$str", "$int") if usual is str else ("$int", "$str")
    other = f"{name} if $type({name}) is {second} else $our.alias.argument_alias({name})"
    cases = [f"{name} if $type({name}) is {first}", f"($token, {other})" if has_forms else other]
    if keyed and name in parameters.sentinels:
        cases.insert(0, f"$our.alias.DEFAULT if {name} is $our.sentinels[{name!r}]")
    elif usual is bool or isinstance(default, bool):
        cases[:0] = f"$our.alias.FALSE if {name} is False", f"$our.alias.TRUE if {name} is True"
    elif usual is UUID:
        cases.insert(0, f"($our.UUID, {name}.int) if $type({name}) is $our.UUID")
    cases.insert(0 if default is None else -1, f"$our.alias.NONE if {name} is None")
    return f"({' else '.join(cases)})"


def _relayed(parameters: Parameters) -> str:
    ignored = [(at, each) for at, each in enumerate(parameters.all) if each in parameters.left_out]
    places = tuple(at for at, each in ignored if each.kind < each.VAR_POSITIONAL)
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    names = tuple(each.name for _, each in ignored if each.kind in named)
    loops = "$memo_key = $token" + _more("$args", Parameter.VAR_POSITIONAL, places)
    loops += _more("$kwargs", Parameter.VAR_KEYWORD, names)
    lone = _LONE.format(alias=_alias("$item", parameters, False))
    return loops if ignored else lone + loops.replace("\n", "\n    ")


def _more(name: str, kind: object, ignored: tuple[Any, ...] = ()) -> str:
    """Adds `*args` or `**kwargs` to the memo key."""
    if kind is Parameter.VAR_KEYWORD:
        parts = {"each": "$at", "step": f"$item = {name}[$at]", "added": "$at, $item"}
    else:
        parts = {"each": "$item", "step": "$at += 1" if ignored else "", "added": "$item"}
    return _MORE.format(name=name, is_ignored=bool(ignored) and f"$at in {ignored!r}", **parts)


def _read_by(hook: Callable[..., Any], parameters: Parameters) -> str | list[str] | None:
    """The expressions in a `key=` that only reads arguments, their attributes and constants, as
    `lambda self, id: (self.country, id)` does. The wrapper then needs no call of it."""
    if not isfunction(hook) or vars(hook) or parameters.named_by(hook) is None:
        return None
    stack: list[Any] = []
    for step in dis.get_instructions(hook):
        name, value = step.opname, step.argval
        if name.startswith("LOAD_FAST"):  # One instruction may load two.
            stack += several(value)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) in (int, str):
            stack.append(f"({value!a})".replace("$", r"\x24"))
        elif name == "LOAD_ATTR" and isinstance(stack[-1], str):
            stack[-1] += f".{value}"
        elif name == "BUILD_TUPLE" and value == len(stack) and list not in map(type, stack):
            stack = [stack]
        elif name != "RESUME":
            return stack[0] if name == "RETURN_VALUE" else None
    return None
