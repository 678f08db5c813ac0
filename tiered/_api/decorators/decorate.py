"""What happens when a function is decorated: the checks, and the choice of its wrapper."""

import functools
import weakref
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tiered._api.decorators import methods, shape_mismatch
from tiered._api.decorators.cached import CachedFunction
from tiered._api.decorators.callables import PLAIN, Kind, kind_of, label_of, layers
from tiered._api.decorators.first_call import inner_kind, wrap_until_first_call
from tiered._api.decorators.names import Definition, default_name
from tiered._api.decorators.parameters import Options, Parameters
from tiered._api.decorators.registry import Registry
from tiered._api.decorators.wrappers import wrap
from tiered._base.errors import ConfigError
from tiered._base.signatures import signature

_DJANGOS_DUMMY = "_update_method_wrapper.<locals>.dummy"


@dataclass(frozen=True, repr=False)
class Decorate:
    # The cache or the namespace whose `cached` this is.
    owner: Any
    options: Options
    # Only `@cache.cached` has these, for the namespace that it opens.
    settings: dict[str, Any] | None = None
    name: str | None = None

    def __call__(self, target: Any) -> Any:
        if isinstance(target, classmethod | staticmethod):
            return type(target)(self._decorate(target.__func__, self.options))
        if _stands_for_method(target):
            return self._decorate_method(target.func)
        if any(map(_stands_for_method, layers(target))):
            raise ConfigError(
                f"the decorators below the cache on {label_of(target)} are made anew at each "
                "call: give the cache a method_decorator of its own, above theirs"
            )
        # `method_decorator` tries each decorator on this, and copies its attributes to the method.
        if label_of(target) == _DJANGOS_DUMMY:
            return target
        return self._decorate(target, self.options)

    def _decorate_method(self, method: Any) -> Any:
        """Django's `method_decorator` decorates anew at each call, so the wrapper is kept."""
        function = method.__func__
        kept = vars(function).setdefault("__tiered_wrappers__", {})
        options, wrapper = kept.get(slot := (function, self.owner, self.name), (None, None))
        if options != self.options:
            options = self.options
            receiver = next(iter(signature(function).parameters), None)
            if not options.key and receiver not in options.ignore:
                options = options._replace(by_receiver=True)
            wrapper = self._decorate(function, options)
            kept[slot] = self.options, wrapper
        return methods.BoundMethod(wrapper, method.__self__)

    def _decorate(self, function: Any, options: Options) -> Any:
        _check_function(function)
        exact = self.settings is not None
        namespace, unnamed = self.owner, exact and self.name is None
        parameters = Parameters(function, options, exact=exact)
        if self.settings is not None:
            name = default_name(function) if unnamed else self.name
            namespace = self.owner.namespace(name, **self.settings)
        space, is_first = namespace._space, namespace._registry is None
        registry = Registry.of(namespace, exact=exact)
        registry.check_ignored(parameters.label, options.ignore)
        definition = Definition(function, unnamed=unnamed, follow_code=options.follow_code)
        owns_keys = unnamed or options.key is None
        registry.check(definition, parameters, owns_keys=owns_keys, exact=exact)
        outer, inner = kind_of(function), inner_kind(function)

        def make(kind: Kind) -> tuple[CachedFunction, Any]:
            cached = CachedFunction(definition, parameters, options, namespace, registry, kind)
            registry.expect_type(cached.return_type, parameters.signature, inner.is_generator)
            wrapper: Any = wrap(cached, private=exact and not is_first)
            wrapper.clear = namespace.aclear if kind.is_async else namespace.clear
            return cached, wrapper

        cached, wrapper = make(outer)
        if outer == PLAIN != inner:
            wrapper = wrap_until_first_call(function, wrapper, *make(inner))
        registry.add(definition, parameters, owns_keys=owns_keys, shaped=options.key is None)
        namespace._registry = registry
        space.has_secrets |= cached.identifier.has_secrets
        if not exact:
            space.key_fits = registry.keys.fits_text
            shape_mismatch.watch(namespace._node)
        if options.tags:
            # Weakly, so that the node does not keep the function alive.
            living = [each for each in space.taggers if each()]
            space.taggers[:] = [*living, weakref.WeakMethod(cached.tags_of)]
        methods.install(wrapper)
        return wrapper


def _stands_for_method(target: Any) -> bool:
    """Whether it only calls a bound method, but passes for the function, which takes `self`."""
    return (
        isinstance(target, functools.partial)
        and isinstance(target.func, MethodType)
        and isinstance(function := target.func.__func__, FunctionType)
        and not (target.args or target.keywords)
        and getattr(target, "__wrapped__", None) is function
    )


def _check_function(function: Any) -> None:
    if isinstance(function, property | functools.cached_property):
        raise ConfigError("cached takes a function: put it below @property")
    if isinstance(function, type) or not callable(function):
        raise ConfigError(
            f"cached takes a function, not a {type(function).__qualname__}; options go by "
            "keyword, as in cached(ignore=[...])"
        )
