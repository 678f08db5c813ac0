"""A layer is the settings from one source, checked, each with where it came from.

A layer is flat. The tables `bloom` and `redis` are spread out as "bloom.capacity" and
"redis.password", so that a later source can change one entry and keep the rest.
"""

import builtins
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tiered._base.errors import ConfigError
from tiered._base.text import printable
from tiered._config import units
from tiered._config.checks import means_none, redis_option, redis_options
from tiered._config.settings import Bloom, CacheSettings, NamespaceSettings, settings_of
from tiered._config.spelling import suggestion

Scope = Literal["cache", "defaults", "namespace"]

CACHE = settings_of(CacheSettings)
NAMESPACE = settings_of(NamespaceSettings)
BLOOM = {f"bloom.{name}": setting for name, setting in settings_of(Bloom).items()}
SETTINGS = CACHE | NAMESPACE | BLOOM
# The settings that hold code, which a file or the environment gives as "module:name".
CODE = ("on_event", "stale_on", "fallback", "tags", "vary_by", "type", "codec", "bloom.keys")
_is_reference = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*[:.][^\W\d]\w*(\.[^\W\d]\w*)*").fullmatch


class Reference(str):
    """Code named as "module:name". It is imported only when its namespace is opened."""


@dataclass(frozen=True, slots=True)
class Given:
    """A value, its source, and the words that name it in an error."""

    value: Any = field(repr=False)
    source: str
    error_name: str

    def resolved(self, name: str) -> Any:
        """The value of that setting, checked, with the code that it names imported."""
        if name not in SETTINGS:
            return self.value
        return SETTINGS[name].check(self._imported(self.value), self.error_name)

    def _imported(self, value: object) -> object:
        if not isinstance(value, Reference):
            return tuple(map(self._imported, value)) if type(value) is tuple else value
        from pkgutil import resolve_name

        try:
            return resolve_name(value)
        except (ImportError, AttributeError) as error:
            message = f"{self.error_name} names {value}, which cannot be imported: {error}"
            raise ConfigError(message) from error


Layer = dict[str, Given]


@dataclass(frozen=True, slots=True)
class Section:
    """Somewhere that settings are written: a call, a section of a file, or the environment."""

    scope: Scope
    source: str
    lead: str  # what comes before a setting's name in an error
    form: Literal["code", "file", "environment"]

    def spell(self, name: str) -> str:
        """A setting as it is written here."""
        return name.upper().replace(".", "__") if self.form == "environment" else name

    def read(self, values: Mapping[str, object]) -> Layer:
        """Check names and values. Nothing is imported."""
        layer: Layer = {}
        for written, value in values.items():
            for name, each in self._spread(self._name(written), value).items():
                error_name = self.lead + printable(self.spell(name)[:200])
                if name in layer:
                    raise ConfigError(f"{error_name} is given twice")
                source = error_name if self.form == "environment" else self.source
                layer[name] = Given(self._checked(name, each, error_name), source, error_name)
        return layer

    def _name(self, written: str) -> str:
        return written if self.form == "code" else written.lower().replace("-", "_")

    def _spread(self, name: str, value: object) -> dict[str, object]:
        if name == "redis" and self.scope == "cache":
            options = redis_options(value, self.lead + self.spell(name))
            return {f"redis.{self._name(key)}": each for key, each in options.items()}
        if name == "bloom" and isinstance(value, Bloom):
            return {key: getattr(value, key.removeprefix("bloom.")) for key in BLOOM}
        if name == "bloom" and isinstance(value, dict) and value:
            return {f"bloom.{self._name(str(key))}": each for key, each in value.items()}
        return {name: value}

    def _checked(self, name: str, value: object, error_name: str) -> object:
        if self.scope == "cache" and name.startswith("redis."):
            return redis_option(name.removeprefix("redis."), value, error_name)
        if self.scope == "cache" and name == "url":
            return value  # checked if it wins: a file may hold a placeholder for TIERED_URL
        if name not in (CACHE if self.scope == "cache" else NAMESPACE | BLOOM):
            raise ConfigError(f"{error_name} {self._unknown(name)}")
        if self.scope == "defaults" and name in BLOOM:
            raise ConfigError(
                f"{error_name} cannot be a default: a filter of one namespace's keys would reject "
                "those of all the others. Give it to that namespace"
            )
        if self.form == "code" or means_none(value) or name not in (*CODE, "ttl"):
            return SETTINGS[name].check(value, error_name)
        if name == "stale_on":
            names = value.replace(",", " ").split() if isinstance(value, str) else value
            listed = names if isinstance(names, list) else [names]
            return tuple(_named_exception(each, error_name) for each in listed)
        if isinstance(value, str) and _is_reference(value.strip()):
            return Reference(value.strip())
        try:
            return SETTINGS[name].check(value, error_name)
        except ConfigError as error:
            hint = '; name code as "package.module:name"' if name in CODE else ""
            raise ConfigError(f"{error}{hint}") from None

    def _unknown(self, name: str) -> str:
        """What is wrong with a name that is no setting here."""
        if name in CACHE:
            where = f"Cache(...), at the top of the file, or as TIERED_{name.upper()}"
            return f"is a setting of the cache, not of a namespace: give it in {where}"
        if name in NAMESPACE:
            where = f"cache.namespace(...), under [defaults], or as TIERED_DEFAULTS__{name.upper()}"
            return f"is a setting of namespaces, not of the cache: give it in {where}"
        option = name.removeprefix("redis_")
        if option in ("username", "password", "max_connections") or option.startswith("ssl_"):
            return f"belongs in the cache's `redis` setting, or in TIERED_REDIS__{option.upper()}"
        choices = list(CACHE if self.scope == "cache" else BLOOM if "." in name else NAMESPACE)
        if self.scope == "cache" and self.form != "code":
            choices += ["defaults", "namespaces"]
        meant = {"redis_url": "url"}.get(name, name)
        return f"is not a setting; {suggestion(meant, [self.spell(each) for each in choices])}"


def as_text(name: str, value: object) -> str:
    """A value of `public`, as it could be written in a file."""
    unit = SETTINGS[name].unit if name in SETTINGS else ""
    if unit == "seconds" and isinstance(value, float) and 0 <= value <= units.MAX_SECONDS:
        value = units.duration_text(value)
    elif unit == "bytes" and isinstance(value, int):
        value = units.size_text(value)
    return json.dumps("none" if value is None else value, ensure_ascii=False)


def _named_exception(name: object, error_name: str) -> object:
    """Built-in exceptions go by their bare names, and the others as "module:name"."""
    found = getattr(builtins, text := str(name).strip(), None)
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    if not _is_reference(text):
        wanted = 'the names of built-in exceptions, or of others as "package.module:name"'
        raise units.refusal(error_name, wanted, name)
    return Reference(text)
