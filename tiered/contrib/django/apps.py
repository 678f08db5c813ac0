"""The app that holds the outbox's table, and sets up what the setting `TIERED` asks for."""

from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.exceptions import ImproperlyConfigured

from tiered._base.errors import ConfigError
from tiered._config.spelling import nearest
from tiered.contrib import django as integration
from tiered.contrib.django._tests import is_testing, when_tests_begin
from tiered.testing.controls import replace_servers

_ARGUMENTS = ("using", "outbox", "strict_tenants")
_KEYS = ("queries", "track", "exclude", "ttl", "alias", *_ARGUMENTS, "test_in_memory")


class TieredConfig(AppConfig):  # type: ignore[misc]
    name = "tiered.contrib.django"
    label = "tiered"
    verbose_name = "tiered"
    # The `Invalidator` that `TIERED` has made, for rules, `describe` and `announce`.
    invalidator: Any = None

    def ready(self) -> None:
        options = getattr(settings, "TIERED", None) or {}
        try:
            _check(options)
            if options.keys() - {"test_in_memory"} and self.invalidator is None:
                self.invalidator = _invalidator(options)
        except ConfigError as error:
            raise ImproperlyConfigured(f"TIERED: {error}") from None
        if options.get("test_in_memory", True):
            when_tests_begin(lambda: replace_servers(is_testing))


def _check(options: Any) -> None:
    if not isinstance(options, dict):
        raise ConfigError('expected a dict, such as {"queries": ["shop"]}')
    for unknown in sorted(map(str, options.keys() - _KEYS)):
        hint = f"Did you mean {match!r}? " if (match := nearest(unknown, _KEYS)) else ""
        raise ConfigError(f"there is no key {unknown!r}. {hint}The keys are {', '.join(_KEYS)}")


def _invalidator(options: Any) -> Any:
    alias = options.get("alias", DEFAULT_CACHE_ALIAS)
    if alias not in settings.CACHES or not isinstance(caches[alias], integration.CacheBackend):
        raise ConfigError(f"the BACKEND of CACHES[{alias!r}] must be {__package__}.CacheBackend")
    given = {key: options[key] for key in _ARGUMENTS if key in options}
    invalidator = integration.Invalidator(caches[alias].tiered, **given)
    exclude = options.get("exclude", ())
    for label in _labels(options.get("track")):
        invalidator.track(label, exclude=exclude)
    for label in _labels(options.get("queries")):
        invalidator.cache_queries(label, ttl=options.get("ttl"), exclude=exclude)
    return invalidator


def _labels(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else list(given or ())
