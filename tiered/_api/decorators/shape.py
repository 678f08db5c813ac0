"""The shape of a function's keys, against which the namespace's own calls are checked.

The node's threads can reach all of this, so none of it may keep a function alive: the function
holds its namespace, and the namespace keeps a dropped cache open.
"""

import weakref
from collections.abc import Callable, Iterable
from datetime import date
from operator import itemgetter
from typing import Any
from uuid import UUID

from tiered._api.decorators.parameters import Parameters
from tiered._base.interrupts import suppress_failure
from tiered._base.secrets import Secret, concealed, is_secret
from tiered._keys.exact import Exact, LocalClasses
from tiered._keys.text import ExactKey, argument_text, key_text, key_texts, length_of, plain_text

_WORDS = frozenset({int, str})


class KeyShape:
    """What the keys of one function's calls have in common."""

    def __init__(self, parameters: Parameters) -> None:
        keyed = parameters.keyed
        self.label = parameters.label
        self.names = tuple(parameters.usual)
        self.single = parameters.single
        self.scalar = self.single and parameters.usual[self.names[0]] in (*_WORDS, bool, UUID, date)
        # The names of `*args` and `**kwargs`, if they are part of the key.
        self.varargs = next((each.name for each in keyed if each.kind is each.VAR_POSITIONAL), "")
        self.keywords = next((each.name for each in keyed if each.kind is each.VAR_KEYWORD), "")
        self._relayed = parameters.relayed
        self._has_secret = any(map(is_secret, self.names))
        # The positions of the required parameters, if there are optional ones too.
        required = [at for at, each in enumerate(keyed) if each.default is each.empty]
        self.required = required if len(required) < len(keyed) and not parameters.variadic else []

    def spread(self, values: tuple[Any, ...], key: Any) -> tuple[Any, ...]:
        """Turns one value for each parameter into one for each item of the key."""
        if not (self.varargs and self.fits(key)):
            return values
        at, count = self.names.index(self.varargs), len(key) - len(self.names) + 1
        return values[:at] + values[at : at + 1] * count + values[at + 1 :]

    def items(self, key: Any) -> list[tuple[str, Any]]:
        """The key's items with the names of their parameters. Empty if it does not fit."""
        items = [key] if self.single else key if self.fits(key) else ()
        return list(zip(self.spread(self.names, key), items, strict=False))

    def required_text(self, key: Any) -> str:
        """The key without its optional arguments, by which an older release may invalidate it."""
        part = itemgetter(*self.required)(key) if self.fits(key) else key
        return plain_text(part, False) or argument_text(part)

    def conceal(self, key: Any) -> Any:
        """The key, with each argument that is named like a secret marked as one.

        The pairs of `**kwargs` are left as they are: spelling a pair conceals its value.
        """
        if not (self._has_secret or self.keywords):
            return key
        pairs = self.items(key)
        if not (pairs or self.fits(key)) or (
            self._has_secret and self._relayed
        ):  # Any item may be that argument.
            return Secret(key)
        items = [item if name == self.keywords else concealed(name, item) for name, item in pairs]
        return items[0] if self.single else tuple(items)

    def check(self, key: object) -> None:
        if self.fits(key):
            return
        names = ", ".join(self.names) + (" as a tuple of pairs" if self.keywords else "")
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
        if spare < -1 if self.varargs else spare:
            return False
        return not self.keywords or (
            isinstance(key[-1], tuple)
            and all(isinstance(pair, tuple) and len(pair) == 2 for pair in key[-1])
        )


class NamespaceKeys:
    """Spells the keys that are given to a decorated namespace's `get`, `invalidate` and so on."""

    def __init__(self, *, exact: bool) -> None:
        self.exact = exact
        self.classes: LocalClasses = {}
        self.shape: KeyShape | None = None
        # Whether the namespace's own calls may have stored entries.
        self._used = False
        self._preparations: list[weakref.WeakMethod[Callable[[], object]]] = []

    def spell(self, key: Any) -> str:
        return Exact(key, self.classes).text if self.exact else argument_text(key)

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
        elif (given := length_of(text)) is None or shape.varargs:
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
