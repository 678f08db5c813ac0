"""Puts code, a file and the environment together. Later sources win."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from tiered._base.errors import ConfigError
from tiered._config import settings as declared
from tiered._config.checks import label
from tiered._config.environment import read_environment, variable_name
from tiered._config.files import Document, read_file, section
from tiered._config.layers import BLOOM, CACHE, NAMESPACE, SETTINGS, Given, Layer, Section
from tiered._config.settings import REQUIRED, Bloom, CacheSettings, NamespaceSettings, Setting
from tiered._config.spelling import nearest

DEFAULT = "default"
# A spelling hint compares a name with every open namespace's, so their number is limited.
_MAX_HINTS = 50


class Effective(NamedTuple):
    """A setting's value, as JSON and without secrets, and the source that decided it."""

    value: Any
    source: str


class Config:
    """The settings of one cache and of its namespaces."""

    def __init__(
        self, code: Mapping[str, object], file: Document, environment: Document, path: str = ""
    ) -> None:
        self._code = Section("cache", "code", "", "code").read(code)
        self._file = file
        self._environment = environment
        self._path = path
        self._owners: dict[str, str] = {}

    @classmethod
    def from_code(cls, url: object, settings: Mapping[str, object]) -> Self:
        """Arguments alone: the environment is not read."""
        return cls({"url": url, **settings}, Document(), Document())

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        overrides: Mapping[str, object] = {},
        environ: Mapping[str, str] = os.environ,
    ) -> Self:
        """The file, then cache settings given in code, then the environment.

        Everything is checked now but the URL, which only `cache` needs, and code given by name.
        """
        config = cls(overrides, read_file(path), read_environment(environ), os.fspath(path))
        for name in (None, *config.sections):
            config._namespace_layer(name, {})
        return config

    @cached_property
    def cache(self) -> CacheSettings:
        server = self.server()
        if server is None:
            raise ConfigError(
                f'{self._path}: url is missing: write url = "redis://localhost:6379/0" at the top '
                "of the file, or set TIERED_URL"
            )
        values = _resolved(self._cache_layer(), CACHE)
        values["url"], values["redis"] = server
        return CacheSettings(**values)

    def server(self) -> tuple[str, dict[str, Any]] | None:
        """The URL and redis-py's options, or None if no source gives a URL."""
        layer = self._cache_layer()
        if "url" not in layer:
            return None
        options = {name: given.value for name, given in _inside("redis", layer).items()}
        return layer["url"].resolved(CACHE["url"]), options

    @contextmanager
    def naming_sources(self) -> Iterator[None]:
        """Adds the name of the file or variable to a `ConfigError` that is raised inside."""
        try:
            yield
        except ConfigError as error:
            if not self._path:
                raise
            layer = self._cache_layer()
            raise _with_sources(error, [layer["url"], *_inside("redis", layer).values()]) from None

    def namespace(self, name: str, settings: Mapping[str, object]) -> NamespaceSettings:
        """The settings of a namespace that the program opens with these arguments."""
        name = label(name, "a namespace's name")
        self._claim_variables(name)
        layer = self._namespace_layer(name, settings)
        values = _resolved(layer, NAMESPACE)
        if parts := _inside("bloom", layer):
            for needed in ("keys", "capacity"):
                if needed not in parts:
                    raise ConfigError(
                        f"{next(iter(parts.values())).error_name} is set, but bloom.{needed} is "
                        "not: give that too, or pass bloom=tiered.Bloom(keys, capacity) in code"
                    )
            found = {key: given.resolved(BLOOM[f"bloom.{key}"]) for key, given in parts.items()}
            try:
                values["bloom"] = Bloom(**found)
            except ConfigError as error:
                raise _with_sources(error, parts.values()) from None
        return NamespaceSettings(**values)

    @cached_property
    def sections(self) -> tuple[str, ...]:
        """The namespaces that are configured. One known only from a variable is in lower case."""
        in_file = set(map(variable_name, self._file.namespaces))
        others = (name.lower() for name in self._environment.namespaces if name not in in_file)
        return (*self._file.namespaces, *others)

    def unopened(self, opened_names: Iterable[str]) -> list[str]:
        """A message for each section or variable that applies to none of these namespaces."""
        opened = set(opened_names)
        spelled = set(map(variable_name, opened))
        idle = [
            (name, f"{self._path}: {section(name)}")
            for name in self._file.namespaces
            if name not in opened
        ] + [
            (name, ", ".join(given.source for given in layer.values()))
            for name, layer in self._environment.namespaces.items()
            if name not in spelled
        ]
        matches = (nearest(name, opened) for name, _ in idle[:_MAX_HINTS])
        return [
            f"{where} configures a namespace that this program has not opened"
            + (f"; did you mean {match!r}?" if match else "")
            for (_, where), match in zip_longest(idle, matches)
        ]

    def import_code(self) -> None:
        """Import and check now all the code that the file and the environment name."""
        sections = (self._namespace_layer(name, {}) for name in (None, *self.sections))
        for layer in (self._cache_layer(), *sections):
            _resolved(layer, SETTINGS)

    def explain_cache(self) -> dict[str, Effective]:
        """Each cache setting with its source. Nothing is imported."""
        layer = self._cache_layer()
        if any(name.startswith("redis.") for name in layer):
            del layer["redis"]
        return _explained(layer)

    def explain(
        self, name: str | None, settings: Mapping[str, object] = {}
    ) -> dict[str, Effective]:
        """The same for a namespace, or with None for one that no section names."""
        return _explained(self._namespace_layer(name, settings))

    def _cache_layer(self) -> Layer:
        return _CACHE_DEFAULTS | self._file.cache | self._code | self._environment.cache

    def _namespace_layer(self, name: str | None, settings: Mapping[str, object]) -> Layer:
        layers = [_NAMESPACE_DEFAULTS, self._file.defaults, self._environment.defaults]
        if name is not None:
            layers += [
                Section("namespace", "code", f"namespace {name!r}: ", "code").read(settings),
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
        _settle(merged, layers)
        return merged

    def _claim_variables(self, name: str) -> None:
        spelled = variable_name(name)
        if spelled in self._environment.namespaces:
            owner = self._owners.setdefault(spelled, name)
            if owner != name:
                raise ConfigError(
                    f"TIERED_NAMESPACES__{spelled}__... could mean the namespace {owner!r} or "
                    f"{name!r}: rename one, or move these settings to the file"
                )


def _defaults(settings: Mapping[str, Setting]) -> Layer:
    return {
        name: Given(setting.check(setting.default, name), DEFAULT, name)
        for name, setting in settings.items()
        if setting.default is not REQUIRED
    }


_CACHE_DEFAULTS, _NAMESPACE_DEFAULTS, _BLOOM_DEFAULTS = map(_defaults, (CACHE, NAMESPACE, BLOOM))


def _settle(merged: Layer, layers: list[Layer]) -> None:
    """Refuse a feature that can never work, unless a later source is what turned it off."""

    def rank(name: str) -> int:
        return max(index for index, layer in enumerate(layers) if name in layer)

    for feature, obstacle, reason in declared.conflicts(lambda name: merged[name].value):
        cause = merged[obstacle].source
        if rank(obstacle) <= rank(feature):
            raise ConfigError(f"{merged[feature].error_name} {reason} (from {cause})")
        merged[feature] = Given(layers[0][feature].value, f"{obstacle} in {cause}", feature)
    ttl = merged["ttl"]
    if isinstance(ttl.value, float) and ttl.value < merged["absent_ttl"].value:
        merged["absent_ttl"] = Given(ttl.value, f"ttl in {ttl.source}", "absent_ttl")


def _with_sources(error: ConfigError, parts: Iterable[Given]) -> ConfigError:
    return ConfigError(f"{', '.join(dict.fromkeys(given.source for given in parts))}: {error}")


def _inside(table: str, layer: Layer) -> Layer:
    start = f"{table}."
    return {
        name.removeprefix(start): each for name, each in layer.items() if name.startswith(start)
    }


def _resolved(layer: Layer, settings: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: layer[name].resolved(each) for name, each in settings.items() if name in layer}


def _explained(layer: Layer) -> dict[str, Effective]:
    if layer.keys() & BLOOM.keys():
        layer = _BLOOM_DEFAULTS | layer
    order = [*(NAMESPACE | BLOOM if "ttl" in layer else CACHE), *layer]
    return {
        name: Effective(declared.public(name, layer[name].value), layer[name].source)
        for name in order
        if name in layer
    }
