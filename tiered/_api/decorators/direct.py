"""How a decorated namespace reads the keys of its own calls: `get`, `invalidate` and the rest.

The node's threads can reach all of this, so none of it may keep a function alive: the function
holds its namespace, and the namespace keeps a dropped cache open.
"""

import contextlib
import weakref
from collections.abc import Callable
from datetime import date
from typing import Any
from uuid import UUID

from tiered._api.decorators.parameters import Parameters
from tiered._keys.exact import ExactKeys
from tiered._keys.text import ExactKey, key_text

_SCALARS = [
    form
    for kind in (int, str, bool, UUID, date)
    for form in (kind, kind | None, kind.__name__, f"{kind.__name__} | None")
]


class Shape:
    """What the keys of one function's calls have in common."""

    def __init__(self, parameters: Parameters) -> None:
        keyed = parameters.keyed
        self.label = parameters.label
        self.names = [each.name for each in keyed]
        self.single = parameters.single
        self.scalar = self.single and keyed[0].annotation in _SCALARS
        self.keywords = any(each.kind is each.VAR_KEYWORD for each in keyed)
        self.open_ended = any(each.kind is each.VAR_POSITIONAL for each in keyed)

    def check(self, key: object) -> None:
        if self._fits(key):
            return
        names = ", ".join(self.names) + (" as a tuple of pairs" if self.keywords else "")
        wanted = f"{names} itself" if self.single else f"the tuple ({names})"
        given = f"a tuple of {len(key)}" if isinstance(key, tuple) else type(key).__qualname__
        raise TypeError(
            f"the keys of this namespace are the arguments of {self.label}: {wanted}, "
            f"not {given}. {self.label}.key(...) makes one"
        )

    def _fits(self, key: object) -> bool:
        if not isinstance(key, tuple):
            return self.single
        if self.single:
            return not self.scalar
        spare = len(key) - len(self.names)
        if spare < -1 if self.open_ended else spare:
            return False
        return not self.keywords or (
            isinstance(key[-1], tuple)
            and all(isinstance(pair, tuple) and len(pair) == 2 for pair in key[-1])
        )


class DirectKeys:
    def __init__(self, *, exact: bool) -> None:
        self.exact = exact
        self.spell: Callable[[Any], str] = ExactKeys().text if exact else key_text
        self.shape: Shape | None = None
        self._preparations: list[weakref.WeakMethod[Callable[[], object]]] = []

    def before_use(self, method: Callable[[], object]) -> None:
        """Run a method once, ahead of the next call on the namespace itself."""
        self._preparations.append(weakref.WeakMethod(method))

    def text(self, key: Any) -> str:
        if self._preparations:
            for reference in self._preparations:
                # The function's own calls report these. An invalidation has to go through.
                with contextlib.suppress(Exception):
                    if method := reference():
                        method()
            self._preparations = []
        if type(key) is ExactKey and self.exact:
            return str(key)
        if self.shape:
            self.shape.check(key)
        return self.spell(key)
