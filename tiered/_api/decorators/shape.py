"""The shape of a function's keys, against which the namespace's own calls are checked.

The node's threads can reach all of this, so none of it may keep a function alive: the function
holds its namespace, and the namespace keeps a dropped cache open.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from inspect import Parameter
from typing import Any
from uuid import UUID

from tiered._api.decorators.parameters import Parameters
from tiered._base.interrupts import suppress_failure
from tiered._base.secrets import Secret, concealed, is_secret
from tiered._keys.exact import ExactKeys, plain_text
from tiered._keys.text import ExactKey, argument_text, key_text, key_texts, length_of

_WORDS = frozenset({int, str})
_SCALARS = [
    form
    for kind in (int, str, bool, UUID, date)
    for form in (kind, kind | None, kind.__name__, f"{kind.__name__} | None")
]


class KeyShape:
    """What the keys of one function's calls have in common."""

    def __init__(self, parameters: Parameters) -> None:
        keyed = parameters.keyed
        self.label = parameters.label
        self.names = [each.name for each in keyed]
        self.single = parameters.single
        self.scalar = self.single and keyed[0].annotation in _SCALARS
        self.has_keywords = any(each.kind is each.VAR_KEYWORD for each in keyed)
        self.has_varargs = any(each.kind is each.VAR_POSITIONAL for each in keyed)
        self._kinds = [each.kind for each in keyed]
        self._relayed = parameters.relayed
        # The positions of the required parameters, if there are optional ones too.
        required = [at for at, each in enumerate(keyed) if each.default is each.empty]
        self.required = required if len(required) < len(keyed) and not parameters.variadic else []

    def items(self, key: Any) -> Iterator[tuple[str, str, Any]]:
        """The arguments in a key that fits, each with its parameter's name and its own."""
        items = [key] if self.single else list(key)
        extra = len(items) - len(self.names) + 1
        for name, kind in zip(self.names, self._kinds, strict=True):
            if kind is Parameter.VAR_KEYWORD:
                yield from ((name, keyword, item) for keyword, item in items.pop(0))
            else:
                count = extra if kind is Parameter.VAR_POSITIONAL else 1
                yield from ((name, name, item) for item in items[:count])
                del items[:count]

    def conceal(self, key: Any) -> Any:
        """The key, with each argument that is named like a secret marked as one."""
        secret = any(map(is_secret, self.names))
        if secret and self._relayed:  # Any argument may end up in that parameter.
            return Secret(key)
        if not (secret or self.has_keywords):
            return key
        if not (self.single or self.fits(key)):
            return Secret(key)
        pairs = [(name, concealed(name, item)) for _, name, item in self.items(key)]
        named = len(key[-1]) if self.has_keywords else 0
        items = [item for _, item in pairs[: len(pairs) - named]]
        if self.has_keywords:
            items.append(tuple(pairs[len(items) :]))
        return items[0] if self.single else tuple(items)

    def check(self, key: object) -> None:
        if self.fits(key):
            return
        names = ", ".join(self.names) + (" as a tuple of pairs" if self.has_keywords else "")
        wanted = f"{names} itself" if self.single else f"the tuple ({names})"
        given = f"a tuple of {len(key)}" if isinstance(key, tuple) else type(key).__qualname__
        raise TypeError(
            f"the keys of this namespace are the arguments of {self.label}: {wanted}, "
            f"not {given}. {self.label}.key(...) makes one"
        )

    def fits(self, key: object) -> bool:
        if not isinstance(key, tuple):
            return self.single
        if self.single:
            return not self.scalar
        spare = len(key) - len(self.names)
        if spare < -1 if self.has_varargs else spare:
            return False
        return not self.has_keywords or (
            isinstance(key[-1], tuple)
            and all(isinstance(pair, tuple) and len(pair) == 2 for pair in key[-1])
        )


class NamespaceKeys:
    """Spells the keys that are given to a decorated namespace's `get`, `invalidate` and so on."""

    def __init__(self, *, exact: bool) -> None:
        self.exact = exact
        self.exact_keys = ExactKeys()
        self.spell: Callable[[Any], str] = self.exact_keys.text if exact else argument_text
        self.shape: KeyShape | None = None
        # Whether the namespace's own calls may have stored entries.
        self._used = False
        self._preparations: list[weakref.WeakMethod[Callable[[], object]]] = []

    def before_use(self, method: Callable[[], object]) -> None:
        """Run a method once, ahead of the next call on the namespace itself."""
        self._preparations.append(weakref.WeakMethod(method))

    def fits_text(self, text: str) -> bool:
        """Whether a call of the function can have a key with this text."""
        if not (shape := self.shape):
            return True
        if text[:1] != "(":
            given = None
        elif shape.single:
            return not shape.scalar
        elif (given := length_of(text)) is None or shape.has_varargs:
            return True
        if shape.single or given == len(shape.names):
            return True
        # The key of the required arguments invalidates a call's entry, but not that of a `set`.
        least = len(shape.required)
        return bool(least) and not self._used and given == (None if least == 1 else least)

    def texts(self, keys: Iterable[Any]) -> list[str]:
        batch, shape = list(keys), self.shape
        usual = not (self.exact or self._preparations) and (shape is None or shape.single)
        if usual and _WORDS.issuperset(map(type, batch)):
            return key_texts(batch)
        return list(map(self.text, batch))

    def text(self, key: Any) -> str:
        shape = self.shape
        usual = not (self.exact or self._preparations) and (shape is None or shape.single)
        if usual and type(key) in _WORDS:
            return key_text(key)
        if self._preparations:
            for reference in self._preparations:
                # The function's own calls report these. An invalidation has to go through.
                with suppress_failure():
                    if method := reference():
                        method()
            self._preparations = []
        if type(key) is ExactKey and self.exact:
            return str(key)
        if shape:
            shape.check(key)
            self._used = True
            if self.exact:
                key = shape.conceal(key)
        return plain_text(key, self.exact) or self.spell(key)
