"""A decorated function: what is checked when it is decorated, and all it does but a local hit."""

import functools
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from tiered._api.decorators import scopes
from tiered._api.decorators.methods import Installer
from tiered._api.decorators.names import Origin, label_of
from tiered._api.decorators.parameters import Options, Parameters, is_async, several
from tiered._api.decorators.tenancy import Tenancy
from tiered._api.decorators.wrappers import wrap
from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, drive
from tiered._keys.alias import alias_of
from tiered._keys.text import ExactKey, key_text
from tiered._local.tier import MISS


def decorate(
    target: Any, options: Options, open_namespace: Callable[[Any], Any], *, exact: bool, alone: bool
) -> Any:
    """`alone`: the namespace is named after the function, so not even `key=` lets another in."""
    descriptor = type(target) if isinstance(target, classmethod | staticmethod) else None
    function = target.__func__ if descriptor else target
    _check_function(function)
    parameters = Parameters(function, label_of(function), options.ignore)
    namespace = open_namespace(function)
    settings = namespace._space.settings
    if options.ignore and (settings.rebuild == "background" or settings.refresh_ahead):
        raise ConfigError(
            f'{parameters.label} cannot have ignore= where rebuild="background" or refresh_ahead '
            f"is set: the reload runs after the call, when {options.ignore[0]!r} may be closed"
        )
    tenancy = namespace._tenancy or Tenancy(namespace._space, exact=exact)
    origin = Origin(function)
    alone = alone or options.key is None
    tenancy.check(origin, parameters, alone=alone, exact=exact)

    cached = CachedFunction(origin, parameters, options, namespace, tenancy)
    wrapper = wrap(cached, namespace._space.local, is_async(function))
    frames = scopes.defining_frames(function)
    cached.declare_type(frames)
    tenancy.admit(origin, parameters, alone=alone, shaped=options.key is None)
    namespace._tenancy = tenancy
    if frames and scopes.is_class_body(frames[0]):
        Installer(wrapper, frames[0].f_locals)
    return descriptor(wrapper) if descriptor else wrapper


def _check_function(function: Any) -> None:
    if isinstance(function, property | functools.cached_property):
        raise ConfigError("cached takes a function: put it below @property")
    if isinstance(function, type) or not callable(function):
        raise ConfigError(
            f"cached takes a function, not a {type(function).__qualname__}; options go by "
            "keyword, as in cached(ignore=[...])"
        )
    for each in (function, type(function).__call__):
        if inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each):
            raise ConfigError(
                f"{label_of(function)} is a generator, whose items only one caller could read: "
                "return a list instead"
            )


class CachedFunction:
    """The generated wrapper calls into this. `load`, `refresh` and `invalidate` give it a flow."""

    MISS = MISS
    drive = staticmethod(drive)

    def __init__(
        self,
        origin: Origin,
        parameters: Parameters,
        options: Options,
        namespace: Any,
        tenancy: Tenancy,
    ) -> None:
        self.origin = origin
        self.function = function = origin.function
        self.parameters = parameters
        self.options = options
        self.namespace = namespace
        self.space = namespace._space
        self.tenancy = tenancy
        self.runtime = ASYNC if is_async(function) else BLOCKING
        self.loader = functools.partial(functools.partial, function)
        # The scopes to look in for a return annotation that the first call has to resolve.
        self._unresolved: list[FrameType] | None = None

    def declare_type(self, frames: list[FrameType]) -> None:
        annotated = self.parameters.signature.return_annotation is not inspect.Signature.empty
        if annotated and self.space.settings.type is None:
            self._unresolved = frames
            self._resolve()
            # Until a reloaded module has run to its end, a later name means the old class.
            if all(map(scopes.is_class_body, frames)):
                self._unresolved = frames
            if self._unresolved is not None:
                self.tenancy.keys.before_use(self._resolve)

    def _resolve(self) -> None:
        if (frames := self._unresolved) is not None:
            annotation = self.parameters.signature.return_annotation
            try:
                kind = scopes.resolve(annotation, self.function, frames)
            except (NameError, AttributeError):  # Defined later, or in a module still loading.
                return
            except (SyntaxError, TypeError) as error:
                raise ConfigError(
                    f"the return annotation of {self.parameters.label} is not a type ({error}): "
                    "correct it, or give the namespace type="
                ) from error
            self.tenancy.declare(self.origin, kind)
            self._unresolved = None

    def _settle_type(self) -> None:
        # A name that is still missing exists only for type checkers: values go as if undeclared.
        self._resolve()
        self._unresolved = None

    def text(self, key: Any) -> str:
        try:
            return self.tenancy.keys.spell(key)
        except TypeError as error:
            raise TypeError(self._blame(key, error)) from None

    def _blame(self, key: Any, error: TypeError) -> str:
        label = self.parameters.label
        if self.options.key:
            return f"key= of {label} returned what cannot be a key: {error}"
        for name, item in self.parameters.named_items(key):
            try:
                self.tenancy.keys.spell(item)
            except TypeError as cause:
                names = self.parameters.signature.parameters
                ignore = f", or ignore=[{name!r}] if the result never depends on it"
                return (
                    f"the argument {name!r} of {label} cannot be part of a key: {cause}. "
                    f"Use key= to say what identifies a call{ignore if name in names else ''}"
                )
        return f"the arguments of {label} cannot be a key: {error}. Use key="

    def public_key(self, key: Any) -> Any:
        text = self.text(key)
        return ExactKey(text) if self.tenancy.keys.exact else key

    def locate(self, key: Any) -> tuple[str, Any, Any]:
        """The key's text and alias, and the answer that its text gives without a flow, or MISS."""
        text = self.text(key)
        space = self.space
        if space.guard is not None and space.rejects(text):
            return text, None, None
        if (alias := alias_of(key)) is not None:
            return text, alias, MISS
        alias = (str, text)
        return text, alias, space.local.hit(alias)

    def load(self, text: str, alias: Any, key: Any, loader: Callable[[], Any], tags: Any) -> Any:
        if self._unresolved is not None:
            self._settle_type()
        texts = () if tags is None else self._tag_texts(tags)
        return self.namespace._load(
            self.runtime, text, alias, key, loader, texts, self.options.unless
        )

    def refresh(self, key: Any, loader: Callable[[], Any], tags: Any) -> Any:
        self._settle_type()
        text = self.text(key)
        alias = alias_of(key)
        return self.namespace._refresh(
            self.runtime, text, alias, key, loader, self._tag_texts(tags), self.options.unless
        )

    def invalidate(self, key: Any) -> Any:
        return self.namespace._invalidate(self.runtime, [self.text(key)])

    def _tag_texts(self, tags: Any) -> tuple[str, ...]:
        if tags is None:
            return ()
        given = several(tags)
        try:
            return tuple(map(key_text, given))
        except TypeError as error:
            raise TypeError(f"tags= of {self.parameters.label} gave a bad tag: {error}") from None
