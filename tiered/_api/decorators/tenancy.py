"""The functions of one namespace: who may share it, and what its keys then have to look like."""

import contextlib
from collections.abc import Callable
from datetime import date
from typing import Any
from uuid import UUID

from tiered._api.decorators.names import Origin
from tiered._api.decorators.parameters import Parameters
from tiered._base.errors import ConfigError
from tiered._keys.exact import ExactKeys
from tiered._keys.text import key_text

_SCALARS = [form for kind in (int, str, bool, UUID, date) for form in (kind, kind.__name__)]


class ExactKey(str):
    """What `.key(...)` gives under `@cache.cached`: text, since 1 and True would be equal."""

    __slots__ = ()


class Tenancy:
    def __init__(self, space: Any, *, exact: bool) -> None:
        self.space = space
        self.exact = exact
        self.text: Callable[[Any], str] = ExactKeys().text if exact else key_text
        # The function that has the namespace's keys to itself.
        self._holder: tuple[Origin, Parameters] | None = None
        self._any_shape = False
        self._before_use: list[Callable[[], object]] = []

    def check(self, origin: Origin, parameters: Parameters, *, alone: bool, exact: bool) -> None:
        """Refuse a function whose calls could be answered with another's results."""
        label = parameters.label
        if exact != self.exact:
            raise ConfigError(
                f"{label} cannot use this namespace: @cache.cached and @namespace.cached spell "
                "keys differently, and the other one is in use here. Give it another namespace"
            )
        if not alone or self._holder is None:
            return
        held, theirs = self._holder
        names = [[each.name for each in side.keyed] for side in (parameters, theirs)]
        if origin.reloads(held) or (origin.repeats(held) and names[0] == names[1]):
            return
        other = f"another {label}" if theirs.label == label else theirs.label
        way_out = 'its own name="..."' if exact else "its own namespace, or a key= that differs"
        raise ConfigError(
            f"{label} would share entries with {other}, which has the same namespace: "
            f"give it {way_out}"
        )

    def admit(self, origin: Origin, parameters: Parameters, *, alone: bool, shaped: bool) -> None:
        if alone:
            self._holder = origin, parameters
        self._any_shape |= not shaped
        self.space.key_text = self._direct_text

    def before_use(self, prepare: Callable[[], object]) -> None:
        """Run something once, ahead of the next call on the namespace itself."""
        self._before_use.append(prepare)

    def _direct_text(self, key: Any) -> str:
        if self._before_use:
            for prepare in self._before_use:
                # The function's own calls report these. An invalidation has to go through.
                with contextlib.suppress(Exception):
                    prepare()
            self._before_use = []
        if type(key) is ExactKey and self.exact:
            return str(key)
        if self._holder and not self._any_shape and (shape := _misfit(key, self._holder[1])):
            label = self._holder[1].label
            given = f"a tuple of {len(key)}" if isinstance(key, tuple) else type(key).__qualname__
            raise TypeError(
                f"the keys of this namespace are the arguments of {label}: {shape}, not {given}. "
                f"{label}.key(...) makes one"
            )
        return self.text(key)


def _misfit(key: object, parameters: Parameters) -> str | None:
    """What the key should have been, if no call can have it."""
    keyed = parameters.keyed
    if parameters.single:
        wrapped = isinstance(key, tuple) and keyed[0].annotation in _SCALARS
        return f"{keyed[0].name} itself" if wrapped else None
    if isinstance(key, tuple):
        if len(key) == len(keyed):
            return None
        if len(key) >= len(keyed) - 1 and any(each.kind is each.VAR_POSITIONAL for each in keyed):
            return None
    return f"the tuple ({', '.join(each.name for each in keyed)})"
