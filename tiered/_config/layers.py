"""One source's say on a cache or a namespace: checked values that remember where they came from.

A layer is flat. The tables `bloom` and `redis` are spread out as "bloom.capacity" and
"redis.password", so that a later source can change one entry and keep the rest.
"""

import builtins
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tiered._base.errors import ConfigError
from tiered._base.text import printable
from tiered._config.checks import means_none, redis_option, redis_options
from tiered._config.naming import Reference
from tiered._config.settings import Bloom, CacheSettings, NamespaceSettings, Setting, settings_of
from tiered._config.spelling import nearest, suggestion
from tiered._config.units import shown

Scope = Literal["cache", "defaults", "namespace"]

CACHE = settings_of(CacheSettings)
NAMESPACE = settings_of(NamespaceSettings)
BLOOM = {f"bloom.{name}": setting for name, setting in settings_of(Bloom).items()}
SETTINGS = CACHE | NAMESPACE | BLOOM
# The settings that hold code, which a file or the environment gives as "module:name".
CODE = ("on_event", "stale_on", "fallback", "tags", "type", "codec", "bloom.keys")

# What other caches and redis-py call a setting: too far off for a spelling check to find.
_KNOWN_AS = {
    **dict.fromkeys(("expire", "expires", "expiry", "expiration", "expiration_time"), "ttl"),
    **dict.fromkeys(("maxsize", "max_size", "max_entries", "size"), "local_size"),
    **dict.fromkeys(("negative_ttl", "null_ttl", "none_ttl"), "absent_ttl"),
    **dict.fromkeys(("redis_url", "host", "port", "db"), "url"),
    **dict.fromkeys(("timeout", "socket_timeout"), "redis_timeout"),
    "serializer": "codec",
    "key_prefix": "prefix",
}


@dataclass(frozen=True, slots=True)
class Given:
    """A value, its source, and the words that name it in an error."""

    value: Any = field(repr=False)
    source: str
    blame: str

    def resolved(self, setting: Setting) -> Any:
        """The value with the code that it names imported, and checked."""
        many = isinstance(self.value, tuple)
        found = [
            each.resolve(self.blame) if isinstance(each, Reference) else each
            for each in (self.value if many else [self.value])
        ]
        return setting.check(found if many else found[0], self.blame)


Layer = dict[str, Given]


@dataclass(frozen=True, slots=True)
class Place:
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
                blame = self.lead + printable(self.spell(name)[:200])
                if name in layer:
                    raise ConfigError(f"{blame} is given twice")
                source = blame if self.form == "environment" else self.source
                layer[name] = Given(self._checked(name, each, blame), source, blame)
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

    def _checked(self, name: str, value: object, blame: str) -> object:
        if self.scope == "cache" and name.startswith("redis."):
            return redis_option(name.removeprefix("redis."), value, blame)
        if self.scope == "cache" and name == "url":
            return value  # checked if it wins: a file may hold a placeholder for TIERED_URL
        if name not in (CACHE if self.scope == "cache" else NAMESPACE | BLOOM):
            raise ConfigError(self._unknown(name, blame) + self._as_section(name, value))
        if self.scope == "defaults" and name in BLOOM:
            raise ConfigError(
                f"{blame} cannot be a default: a filter of one namespace's keys would reject "
                "those of all the others. Give it to that namespace"
            )
        if self.form == "code" or means_none(value) or name not in (*CODE, "ttl"):
            return SETTINGS[name].check(value, blame)
        if name == "stale_on":
            return _named_exceptions(value, blame)
        if isinstance(reference := Reference.parse(value), Reference):
            return reference
        try:
            return SETTINGS[name].check(value, blame)
        except ConfigError as error:
            hint = '; name code as "package.module:name"' if name in CODE else ""
            raise ConfigError(f"{error}{hint}") from None

    def _as_section(self, name: str, value: object) -> str:
        if self.scope != "cache" or self.form != "file" or not isinstance(value, dict):
            return ""
        meant = value.keys() & NAMESPACE.keys() and not nearest(name, ["defaults"])
        return f" (a namespace's section is [namespaces.{printable(name)}])" if meant else ""

    def _unknown(self, name: str, blame: str) -> str:
        if self.scope == "cache" and name in NAMESPACE:
            where = {
                "code": f"pass it to cache.namespace(name, {name}=...)",
                "file": "put it under [defaults] or [namespaces.NAME]",
                "environment": f"set TIERED_DEFAULTS__{name.upper()} "
                f"or TIERED_NAMESPACES__NAME__{name.upper()}",
            }
            return f"{blame} is a setting of namespaces, not of the cache: {where[self.form]}"
        if self.scope != "cache" and name in CACHE:
            where = {
                "code": "pass it to Cache(...)",
                "file": "put it at the top of the file, above every [section]",
                "environment": f"set TIERED_{name.upper()}",
            }
            return f"{blame} is a setting of the cache, not of a namespace: {where[self.form]}"
        option = name.removeprefix("redis_")
        if option in ("username", "password", "max_connections") or option.startswith("ssl_"):
            variable = f", as TIERED_REDIS__{option.upper()}" if self.form == "environment" else ""
            return f"{blame} is redis-py's: it goes in the cache's `redis` setting{variable}"
        choices = list(CACHE if self.scope == "cache" else BLOOM if "." in name else NAMESPACE)
        if self.scope == "cache" and self.form != "code":
            choices += ["defaults", "namespaces"]
        meant = _KNOWN_AS.get(name, name if f"bloom.{name}" not in BLOOM else "bloom")
        if meant != name and meant in SETTINGS and meant not in choices:
            return f"{blame} is not a setting; " + self._unknown(meant, self.spell(meant))
        hint = suggestion(meant, [self.spell(each) for each in choices])
        return f"{blame} is not a setting; {hint}"


def _named_exceptions(value: object, blame: str) -> tuple[object, ...]:
    """Built-in exceptions go by their bare names, and the others as "module:name"."""
    known = {
        name: each
        for name, each in vars(builtins).items()
        if isinstance(each, type) and issubclass(each, Exception)
    }
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    found = []
    for name in names if isinstance(names, list) else [names]:
        each = known.get(str(name).strip(), Reference.parse(name))
        if not isinstance(each, type | Reference):
            hint = suggestion(str(name), known)
            hint = hint if hint.endswith("?") else 'name others as "package.module:name"'
            raise ConfigError(f"{blame}: {shown(name)} is not a built-in exception; {hint}")
        found.append(each)
    return tuple(found)
