"""The functions of one namespace: who may share it, and what they make of its keys and type."""

from typing import Any, Union

from tiered._api.decorators.direct import DirectKeys, Shape
from tiered._api.decorators.names import Origin
from tiered._api.decorators.parameters import Parameters
from tiered._base.errors import ConfigError


class Tenancy:
    def __init__(self, space: Any, *, exact: bool) -> None:
        self.space = space
        self.keys = DirectKeys(exact=exact)
        # The function that has the namespace's keys to itself.
        self._holder: tuple[Origin, Parameters] | None = None
        self._any_shape = False
        self._types: dict[Origin, Any] = {}

    def check(self, origin: Origin, parameters: Parameters, *, alone: bool, exact: bool) -> None:
        """Refuse a function whose calls could be answered with another's results."""
        label = parameters.label
        if exact != self.keys.exact:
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
            if self._holder and origin.reloads(self._holder[0]):
                with self.space.node.lock:  # Local values are instances of the old classes.
                    self.space.local.clear()
            self._holder = origin, parameters
        self._any_shape |= not shaped
        self.keys.shape = None if self._any_shape else Shape(parameters)
        self.space.key_text = self.keys.text

    def declare(self, origin: Origin, kind: Any) -> None:
        """The namespace holds whatever any of its functions returns."""
        if any(other.reloads(origin) for other in self._types):
            return
        types = {
            other: theirs
            for other, theirs in self._types.items()
            if other is not origin and theirs != kind and not origin.reloads(other)
        }
        types[origin] = kind
        if list(types.values()) != list(self._types.values()):
            # Sorted, because nodes have to agree whatever order they import in.
            kinds = tuple(sorted(types.values(), key=repr))
            self.space.declare(Union[kinds] if len(kinds) > 1 else kind)  # noqa: UP007
        self._types = types
