"""Safe strings stay safe. Translations stay lazy, so each reader gets its own language."""

import re
from typing import Any

from django.utils import translation
from django.utils.functional import Promise, lazy
from django.utils.safestring import SafeString, mark_safe
from django.utils.text import capfirst, format_lazy

from tiered._values import registry
from tiered._values.kind import Kind, atom
from tiered._values.refusal import Refusal

# No attribute or index, through which a planted format string could read the program's data.
_PLAIN_FORMAT = re.compile(
    r"(?:[^{}]|\{\{|\}\}|\{\w*(?::[^\d{}]{0,4}\d{0,3},?(?:\.\d\d?)?[a-z%]?)?\})*+"
)
_FORMAT_LAZY = format_lazy("").__reduce__()[1][0]


def _call(text: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function that a lazy string will call, and the arguments."""
    function, args, keywords, *_ = text.__class__.__reduce__(text)[1]
    if function is _FORMAT_LAZY and _PLAIN_FORMAT.fullmatch(str(args[0])):
        function = _format
    return function, args, keywords


def _format(text: Any, /, *args: Any, **keywords: Any) -> str:
    if not _PLAIN_FORMAT.fullmatch(text := str(text)):
        raise ValueError("a cached format_lazy takes only plain fields, such as {0} or {name}")
    return str.format(text, *args, **keywords)


# The only functions that a payload can name, by their place here.
_FUNCTIONS = [
    translation.gettext,
    translation.pgettext,
    translation.ngettext,
    translation.npgettext,
    capfirst.__wrapped__,
    mark_safe.__wrapped__,
    _format,
]
_MAKERS = [lazy(each, SafeString if each is mark_safe.__wrapped__ else str) for each in _FUNCTIONS]


def _convert(text: Any) -> Any:
    function, args, keywords = _call(text)
    if function in _FUNCTIONS:
        return text
    awaits_number = "__reduce__" in vars(text)  # As ngettext_lazy makes one.
    if awaits_number or any(isinstance(arg, Promise) for arg in (*args, *keywords.values())):
        raise Refusal(
            "is a lazy string that would be fixed in one language", "Convert it with str()"
        )
    return function(*args, **keywords)


def _split(text: Any) -> list[Any]:
    function, args, keywords = _call(text)
    return [_FUNCTIONS.index(function), args, tuple(keywords.items())]


def _build(parts: list[Any]) -> Any:
    place, args, keywords = parts
    return _MAKERS[place](*tuple.__iter__(args), **dict(tuple.__iter__(keywords)))


_PROMISE = Kind(Promise, _split, _build, frozen=True, convert=_convert, opaque=True)
registry.add_family(Promise, lambda cls: _PROMISE if cls.__module__ == Promise.__module__ else None)
registry.add(atom(SafeString, str.__str__, lambda text: SafeString(str.__str__(text))))
