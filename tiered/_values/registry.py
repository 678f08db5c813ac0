"""The kinds of classes that the default codec does not know by itself: libraries' and users'."""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

from tiered._base.modules import loaded
from tiered._values.kind import Kind

Family = Callable[[Any], Kind | None]

# Each file of `adapters`, with a name that exists once the program has imported its library.
_ADAPTERS = {
    "asyncpg": ("asyncpg", "connect"),
    "dateutil": ("dateutil.tz", "gettz"),
    "django_models": ("django.db.models", "Model"),
    "django_text": ("django.utils.functional", "Promise"),
    "markupsafe": ("markupsafe", "Markup"),
    "numpy": ("numpy", "ndarray"),
    "pandas": ("pandas", "DataFrame"),
    "pytz": ("pytz", "timezone"),
    "rest_framework": ("rest_framework.serializers", "Serializer"),
    "sqlalchemy_models": ("sqlalchemy.orm", "Session"),
    "sqlalchemy_rows": ("sqlalchemy.engine", "Row"),
}
_exact: dict[type, Kind] = {}
_families: dict[type, Family] = {}


def add(*kinds: Kind) -> None:
    _exact.update({kind.cls: kind for kind in kinds})
    _found.cache_clear()


def add_family(base: type, family: Family) -> None:
    """`family` gives the kind of the base or a subclass, or None if that is none of its own."""
    _families[base] = family
    _found.cache_clear()


def load_adapters() -> None:
    for adapter, sign in _ADAPTERS.items():
        if loaded(*sign) is not None:
            import_module(f"tiered._values.adapters.{adapter}")


def _find(cls: type) -> Kind | None:
    load_adapters()
    if kind := _exact.get(cls):
        return kind
    for base in cls.__mro__:
        if base in _families and (kind := _families[base](cls)):
            return kind
    return None


_found = lru_cache(maxsize=1024)(_find)
kind_for: Callable[[type], Kind | None] = _found
