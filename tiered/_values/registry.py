"""The `Kind`s of libraries' and users' classes, which the default codec has not built in."""

import logging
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
_unfit: set[str] = set()
_exact: dict[type, Kind] = {}
_families: dict[type, Family] = {}


def add(*kinds: Kind) -> None:
    _exact.update({kind.cls: kind for kind in kinds})
    _found.cache_clear()


def add_family(base: type, family: Family) -> None:
    """`family` gives the kind of the base or a subclass, or None if it does not handle that."""
    _families[base] = family
    _found.cache_clear()


def load_adapters() -> None:
    """An adapter that does not fit its library's release is left out, and pickle serves."""
    for adapter, sign in _ADAPTERS.items():
        if adapter not in _unfit and loaded(*sign) is not None:
            try:
                import_module(f"tiered._values.adapters.{adapter}")
            except (ImportError, AttributeError) as error:
                _unfit.add(adapter)
                message = "values of %s will be pickled, as tiered does not know its release: %s"
                logging.getLogger("tiered").warning(message, sign[0], error)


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
