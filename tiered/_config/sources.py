"""Puts code, a file and the environment together. Later sources win."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING
from functools import cached_property
from typing import Any, NamedTuple

from tiered._base.errors import ConfigError
from tiered._config.checks import label
from tiered._config.files import Document, read_environment, read_file, section, variable_name
from tiered._config.layers import BLOOM, CACHE, NAMESPACE, Given, Layer, Section
from tiered._config.settings import Bloom, CacheSettings, NamespaceSettings, conflicts, public
from tiered._config.spelling import nearest

DEFAULT = "default"
_MAX_HINTS = 50  # A spelling hint compares a name with that of every open namespace.
_CACHE_DEFAULTS, _NAMESPACE_DEFAULTS, _BLOOM_DEFAULTS = (
    {
        name: Given(setting.check(setting.default, name), DEFAULT, name)
        for name, setting in settings.items()
        if setting.default is not MISSING
    }
    for settings in (CACHE, NAMESPACE, BLOOM)
)


class Effective(NamedTuple):
    """A setting's value, as JSON and without secrets, and the source that decided it."""

    value: Any
    source: str


class Config:
    """The settings of one cache and of its namespaces. `code` has those of the cache.

    Everything is checked at once, except the URL and the code that is given by name.
    """

    def __init__(self, code: Mapping[str, object], *documents: Document) -> None:
        self._file, self._environment = documents or (Document(), Document())
        given = Section("cache", "code", "", "code").read(code)
        self._cache = _CACHE_DEFAULTS | self._file.cache | given | self._environment.cache
        self._owners: dict[str, str] = {}  # the namespace that a variable's name was taken for
        in_file = set(map(variable_name, self._file.namespaces))
        others = (name.lower() for name in self._environment.namespaces if name not in in_file)
        # The namespaces that are configured. One known only from a variable is in lower case.
        self.sections = (*self._file.namespaces, *others)
        self._layers = [self._namespace_layer(name) for name in (None, *self.sections)]

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        code: Mapping[str, object] = {},
        environ: Mapping[str, str] = os.environ,
    ) -> "Config":
        return cls(code, read_file(path), read_environment(environ))

    @cached_property
    def cache(self) -> CacheSettings:
        if (server := self.server()) is None:
            raise ConfigError(
                f'{self._file.path}: url is missing: write url = "redis://localhost:6379/0" at the '
                "top of the file, or set TIERED_URL"
            )
        values: dict[str, Any] = _resolved(self._cache) | {"redis": server[1]}
        return CacheSettings(**values)

    def server(self) -> tuple[str, dict[str, Any]] | None:
        """The URL and redis-py's options, or None if no source gives a URL."""
        if "url" not in self._cache:
            return None
        options = {name: given.value for name, given in _inside("redis", self._cache).items()}
        return self._cache["url"].resolved("url"), options

    @contextmanager
    def naming_sources(self) -> Iterator[None]:
        """Adds the name of the file or variable to a `ConfigError` that is raised inside."""
        try:
            yield
        except ConfigError as error:
            if not self._file.path:
                raise
            parts = self._cache["url"], *_inside("redis", self._cache).values()
            raise _with_sources(error, parts) from None

    def namespace(self, name: str, settings: Mapping[str, object]) -> NamespaceSettings:
        """The settings of a namespace that the program opens with these arguments."""
        spelled = variable_name(name := label(name, "a namespace's name"))
        has_variables = spelled in self._environment.namespaces
        if has_variables and (owner := self._owners.setdefault(spelled, name)) != name:
            raise ConfigError(
                f"TIERED_NAMESPACES__{spelled}__... could mean the namespace {owner!r} or "
                f"{name!r}: rename one, or move these settings to the file"
            )
        layer = self._namespace_layer(name, settings)
        if parts := _inside("bloom", layer):
            return NamespaceSettings(**_resolved(layer), bloom=_bloom(parts))
        return NamespaceSettings(**_resolved(layer))

    def unopened(self, opened_names: Iterable[str]) -> Iterator[str]:
        """A message for each section or variable that applies to none of these namespaces."""
        opened, file = set(opened_names), self._file
        idle = [(at, f"{file.path}: {section(at)}") for at in file.namespaces if at not in opened]
        for name in self._environment.namespaces.keys() - map(variable_name, opened):
            variables = (given.source for given in self._environment.namespaces[name].values())
            idle.append((name, ", ".join(variables)))
        for count, (name, where) in enumerate(idle):
            match = count < _MAX_HINTS and nearest(name, opened)
            hint = f"; did you mean {match!r}?" if match else ""
            yield f"{where} configures a namespace that this program has not opened{hint}"

    def import_code(self) -> None:
        """Import and check now all the code that the file and the environment name."""
        for layer in self._cache, *self._layers:
            for name, given in layer.items():
                given.resolved(name)

    def explain_cache(self) -> dict[str, Effective]:
        """Each cache setting with its source. Nothing is imported."""
        explained = _explained(self._cache, CACHE)
        if _inside("redis", self._cache):
            del explained["redis"]
        return explained

    def explain(self, name: str | None, code: Mapping[str, object] = {}) -> dict[str, Effective]:
        """The same for a namespace, or with None for one that no section names."""
        layer = self._namespace_layer(name, code)
        defaults = _BLOOM_DEFAULTS if _inside("bloom", layer) else {}
        return _explained(defaults | layer, NAMESPACE | BLOOM)

    def _namespace_layer(self, name: str | None, code: Mapping[str, object] = {}) -> Layer:
        layers = [_NAMESPACE_DEFAULTS, self._file.defaults, self._environment.defaults]
        if name is not None:
            layers += [
                Section("namespace", "code", f"namespace {name!r}: ", "code").read(code),
                self._file.namespaces.get(name, {}),
                self._environment.namespaces.get(variable_name(name), {}),
            ]
        merged: Layer = {}
        for layer in layers:
            if "bloom" in layer:
                merged = {key: given for key, given in merged.items() if key not in BLOOM}
            elif layer.keys() & BLOOM.keys():
                merged.pop("bloom", None)
            merged |= layer
        # A feature that can never work is refused, unless a later source is what turned it off.
        rank = {key: index for index, layer in enumerate(layers) for key in layer}
        for feature, obstacle, reason in conflicts(lambda key: merged[key].value):
            cause = merged[obstacle].source
            if rank[obstacle] <= rank[feature]:
                raise ConfigError(f"{merged[feature].error_name} {reason} (from {cause})")
            merged[feature] = Given(layers[0][feature].value, f"{obstacle} in {cause}", feature)
        ttl = merged["ttl"]
        if isinstance(ttl.value, float) and ttl.value < merged["absent_ttl"].value:
            merged["absent_ttl"] = Given(ttl.value, f"ttl in {ttl.source}", "absent_ttl")
        return merged


def _bloom(parts: Layer) -> Bloom:
    for needed in sorted({"keys", "capacity"} - parts.keys()):
        raise ConfigError(
            f"{next(iter(parts.values())).error_name} is set, but bloom.{needed} is not: give "
            "that too, or pass bloom=tiered.Bloom(keys, capacity) in code"
        )
    values = {key: given.resolved(f"bloom.{key}") for key, given in parts.items()}
    try:
        return Bloom(**values)
    except ConfigError as error:
        raise _with_sources(error, parts.values()) from None


def _with_sources(error: ConfigError, parts: Iterable[Given]) -> ConfigError:
    return ConfigError(f"{', '.join(dict.fromkeys(given.source for given in parts))}: {error}")


def _inside(table: str, layer: Layer) -> Layer:
    return {
        key.partition(".")[2]: each for key, each in layer.items() if key.startswith(f"{table}.")
    }


def _resolved(layer: Layer) -> dict[str, Any]:
    return {name: given.resolved(name) for name, given in layer.items() if "." not in name}


def _explained(layer: Layer, order: Iterable[str]) -> dict[str, Effective]:
    names = (name for name in (*order, *layer) if name in layer)
    return {name: Effective(public(name, layer[name].value), layer[name].source) for name in names}
