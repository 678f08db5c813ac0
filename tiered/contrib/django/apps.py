"""The app that holds the outbox's table, and sets up what the setting `TIERED` asks for."""

from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate

from tiered._base.errors import ConfigError
from tiered._config.spelling import nearest
from tiered.contrib import django as integration
from tiered.contrib.django._tests import is_testing
from tiered.testing import use_memory

_KEYS = ("queries", "track", "exclude", "ttl", "alias", "using", "outbox")


class TieredConfig(AppConfig):  # type: ignore[misc]
    name = "tiered.contrib.django"
    label = "tiered"
    verbose_name = "tiered"
    # The `Invalidator` that `TIERED` has made, for rules, `describe` and `announce`.
    invalidator: Any = None

    def ready(self) -> None:
        connection_created.connect(_keep_tests_apart)
        pre_migrate.connect(_keep_tests_apart)
        if (options := getattr(settings, "TIERED", None)) and self.invalidator is None:
            try:
                self.invalidator = _invalidator(options)
            except ConfigError as error:
                raise ImproperlyConfigured(f"TIERED: {error}") from None


def _keep_tests_apart(**_: object) -> None:
    """A test run, and each of its workers, gets caches of its own with its first database."""
    if is_testing():
        for alias, options in settings.CACHES.items():
            if options["BACKEND"] == f"{integration.__name__}.CacheBackend":
                use_memory(caches[alias].tiered)


def _invalidator(options: Any) -> Any:
    if not isinstance(options, dict):
        raise ConfigError('expected a dict, such as {"queries": ["shop"]}')
    for unknown in sorted(map(str, options.keys() - _KEYS)):
        hint = f"Did you mean {match!r}? " if (match := nearest(unknown, _KEYS)) else ""
        raise ConfigError(f"there is no key {unknown!r}. {hint}The keys are {', '.join(_KEYS)}")
    alias = options.get("alias", DEFAULT_CACHE_ALIAS)
    if alias not in settings.CACHES or not isinstance(caches[alias], integration.CacheBackend):
        raise ConfigError(f"the BACKEND of CACHES[{alias!r}] must be {__package__}.CacheBackend")
    given = {key: options[key] for key in ("using", "outbox") if key in options}
    invalidator = integration.Invalidator(caches[alias].tiered, **given)
    exclude = options.get("exclude", ())
    for label in _labels(options.get("track")):
        invalidator.track(label, exclude=exclude)
    for label in _labels(options.get("queries")):
        invalidator.cache_queries(label, ttl=options.get("ttl"), exclude=exclude)
    return invalidator


def _labels(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else list(given or ())
