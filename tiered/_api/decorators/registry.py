"""The cached functions of one namespace: which may share it, and its resulting version and type."""

import inspect
import threading
from typing import Any, Self, Union

from tiered._api.decorators.annotations import ReturnType
from tiered._api.decorators.callables import label_of
from tiered._api.decorators.names import Definition
from tiered._api.decorators.parameters import Parameters
from tiered._api.decorators.shape import KeyShape, NamespaceKeys
from tiered._base.errors import ConfigError
from tiered._core.space import Space


class Registry:
    def __init__(self, space: Space, lock: threading.RLock, *, exact: bool) -> None:
        self._lock = lock
        self.space = space
        self.keys = NamespaceKeys(exact=exact)
        # The function whose arguments are the namespace's keys.
        self._owner: tuple[Definition, Parameters] | None = None
        # Under `@cache.cached`, the functions whose code makes up the namespace's version.
        self._versioned: list[Definition] = []
        self._batched: Definition | None = None
        self._any_shape = False
        self._types: dict[Definition, Any] = {}

    @classmethod
    def of(cls, namespace: Any, *, exact: bool) -> Self:
        """The namespace's registry. A new one is attached later, so that a refused function leaves
        no trace."""
        return namespace._registry or cls(
            namespace._space, namespace._node.spaces.lock, exact=exact
        )

    def check_ignored(self, label: str, ignore: tuple[str, ...]) -> None:
        if ignore and self.space.settings.detaches_loads:
            raise ConfigError(
                f'{label} cannot have ignore= where rebuild="background" or refresh_ahead or '
                f"soft_timeout is set: the reload runs after the call, when {ignore[0]!r} may be "
                "closed"
            )

    def check(
        self, new: Definition, parameters: Parameters, *, owns_keys: bool, exact: bool
    ) -> None:
        """Refuse a function whose calls could be answered with another's results."""
        label = parameters.label
        if exact != self.keys.exact:
            raise ConfigError(
                f"{label} cannot use this namespace: @cache.cached and @namespace.cached spell "
                "keys differently, and the other one is in use here. Give it another namespace"
            )
        if not owns_keys or self._owner is None or new.reloads(self._owner[0]):
            return
        owner, theirs = self._owner
        names = [[each.name for each in side.keyed] for side in (parameters, theirs)]
        if names[0] == names[1] if new.repeats(owner) else new.unnamed and owner.unnamed:
            return
        other = f"another {label}" if theirs.label == label else theirs.label
        way_out = 'its own name="..."' if exact else "its own namespace, or a key= that differs"
        raise ConfigError(
            f"{label} would share entries with {other}, which has the same namespace: "
            f"give it {way_out}"
        )

    def add(
        self, new: Definition, parameters: Parameters, *, owns_keys: bool, shaped: bool
    ) -> None:
        reloaded = self._owner is not None and new.reloads(self._owner[0])
        if new.unnamed and self._owner and not reloaded:
            return  # Another function has this name, so `form_of` gives this one a key suffix.
        if owns_keys:
            self._owner = new, parameters
        if self.keys.exact:
            for old in filter(new.reloads, self._versioned):
                old.replaced = old.digest() != new.digest()
                reloaded = True
            kept = [each for each in self._versioned if not each.replaced]
            self._versioned = [*(each for each in kept if each.code != new.code), new]
            self._set_version()
        if reloaded:
            self._clear()  # Local values are instances of the old classes.
        self._any_shape |= not shaped
        self.keys.shape = None if self._any_shape else KeyShape(parameters)
        self.spell_keys()

    def spell_keys(self) -> None:
        """From now on the namespace's own calls take keys as its functions do."""
        self.space.key_text, self.space.key_texts = self.keys.text, self.keys.texts

    def add_batched(self, new: Definition) -> None:
        """A function of many keys shares its entries with the one that takes them singly."""
        label, old = label_of(new.function), self._batched
        if self.keys.exact:
            raise ConfigError(f"{label} cannot use this namespace, which is @cache.cached's")
        if old and new.reloads(old):
            self._clear()
        elif old and not new.repeats(old):
            raise ConfigError(
                f"{label} would share entries with {label_of(old.function)}, which has the same "
                "namespace: give it its own"
            )
        self._batched = new

    def form_of(self, definition: Definition) -> str:
        """What sets a function's entries apart from those of the first one with its name."""
        assert self._owner is not None
        owner, parameters = self._owner
        if owner.update_captured():
            self._set_version()
            self._clear()
        if definition is owner:
            definition.may_differ = bool(definition.makeup.cells)
        else:
            definition.update_captured()
        if not definition.makeup.portable and self.space.shared:
            self.space.keep_private()
            self.space.report_once(
                "private",
                f"{parameters.label} holds something that other processes cannot identify, so its "
                'values stay in this one. If it is the same function in all, give it name="..."',
            )
        same = definition is owner or (
            definition.code == owner.code and definition.makeup.equals(owner.makeup)
        )
        return "" if same else definition.digest(unique=True)

    def expect_type(
        self, return_type: ReturnType, signature: inspect.Signature, streams: bool = False
    ) -> None:
        """Take the function's return annotation as the type, now or once its names exist."""
        if signature.return_annotation is not signature.empty and self.space.settings.type is None:
            return_type.begin(signature.return_annotation, streams=streams)
            if return_type.pending:
                self.keys.before_use(return_type.resolve)

    def declare(self, definition: Definition, kind: Any) -> None:
        """The namespace holds whatever any of its functions returns."""
        if any(other.reloads(definition) for other in self._types):
            return
        types = {
            other: theirs
            for other, theirs in self._types.items()
            if other is not definition and theirs != kind and not definition.reloads(other)
        }
        types[definition] = kind
        if list(types.values()) != list(self._types.values()):
            # Sorted, because nodes have to agree whatever order they import in.
            kinds = tuple(sorted(types.values(), key=repr))
            self.space.declare(Union[kinds] if len(kinds) > 1 else kind)  # noqa: UP007
        self._types = types

    def _set_version(self) -> None:
        self.space.set_version(" ".join(sorted({each.version() for each in self._versioned})))

    def _clear(self) -> None:
        with self._lock:
            self.space.flights.revoke()
            self.space.local.clear()
