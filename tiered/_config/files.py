"""Reads settings from a TOML file, and from TIERED_ variables."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiered._base.errors import ConfigError
from tiered._base.text import printable
from tiered._config.checks import label
from tiered._config.layers import Layer, Scope, Section
from tiered._config.units import THOUSANDS, refusal

VERSION = 1
MAX_CHARACTERS = 10_000_000
_PREFIX = "TIERED_"
# The command's and the test rig's own variables, and those that Kubernetes and Docker set in every
# container for a service named tiered or tiered-something.
_NOT_SETTINGS = (
    r"CONFIG|REDIS_SERVER|TEST_.*"
    r"|(?!.*__)(.*_)?(SERVICE_HOST|SERVICE_PORT(_.*)?|PORT(_\d+_(TCP|UDP|SCTP).*)?)"
)


@dataclass(frozen=True, slots=True)
class Document:
    """The settings of a file, or of the environment."""

    path: str = ""
    cache: Layer = field(default_factory=dict)
    defaults: Layer = field(default_factory=dict)
    namespaces: dict[str, Layer] = field(default_factory=dict)


def section(name: str) -> str:
    """A namespace's heading in a file."""
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        name = '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"[namespaces.{name}]"


def read_file(path: str | os.PathLike[str]) -> Document:
    """Check every name and value in the file. Nothing is imported."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise refusal("the configuration", "the path of a TOML file", path)
    file = printable(os.fspath(path))
    written = _parse(Path(path), file)
    if len(top := {key.lower(): value for key, value in written.items()}) < len(written):
        raise ConfigError(f"{file}: a name is given twice, in different letter case")
    if (version := top.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise refusal(f"{file}: version", str(VERSION), version, "a later one needs a newer tiered")
    defaults = _table(top.pop("defaults", {}), f"{file}: defaults")
    tables = _table(top.pop("namespaces", {}), f"{file}: namespaces")
    document = Document(
        file,
        Section("cache", file, f"{file}: ", "file").read(top),
        Section("defaults", f"{file} [defaults]", f"{file}: [defaults] ", "file").read(defaults),
    )
    for key, table in tables.items():
        for name, values in _sections(key, table, file):
            heading = section(name)
            if name in document.namespaces:
                raise ConfigError(f"{file}: {heading} is given twice")
            place = Section("namespace", f"{file} {heading}", f"{file}: {heading} ", "file")
            document.namespaces[name] = place.read(values)
    return document


def variable_name(namespace: str) -> str:
    """A namespace as it is spelled in a variable: "shop.top-ten" is SHOP_TOP_TEN."""
    return re.sub(r"\W", "_", namespace.upper())


def read_environment(environ: Mapping[str, str]) -> Document:
    """Check every TIERED_ variable. Namespaces are keyed by `variable_name`."""
    document = Document()
    for variable in sorted(name for name in environ if name.upper().startswith(_PREFIX)):
        rest, value = printable(variable.upper().removeprefix(_PREFIX)), environ[variable]
        if re.fullmatch(_NOT_SETTINGS, rest):
            continue
        layer, scope, key = _destination(document, rest)
        place = Section(scope, "", _PREFIX + rest.removesuffix(key), "environment")
        name = key.lower().replace("__", ".")
        if name.startswith("redis."):
            layer |= place.read({name: value})  # a password may be empty, or end in a space
        elif value.strip() or name == "url":
            layer |= place.read({name: value.strip()})
        else:
            raise ConfigError(f'{_PREFIX}{rest} is empty: unset it, or give a value or "none"')
    return document


def _destination(document: Document, rest: str) -> tuple[Layer, Scope, str]:
    """The layer that a variable belongs to, and the part of its name that is the setting."""
    if rest.startswith("DEFAULTS__"):
        return document.defaults, "defaults", rest.removeprefix("DEFAULTS__")
    # From the right, since a namespace's name may hold two underscores itself.
    if match := re.fullmatch(r"NAMESPACES__(.+?)__((?:BLOOM__)?[^_]+(?:_[^_]+)*)", rest):
        return document.namespaces.setdefault(variable_name(match[1]), {}), "namespace", match[2]
    if rest.startswith(("NAMESPACE", "DEFAULT")):
        raise ConfigError(
            f"{_PREFIX}{rest} is not a setting; write TIERED_NAMESPACES__NAME__SETTING or "
            "TIERED_DEFAULTS__SETTING, with two underscores between the parts"
        )
    return document.cache, "cache", rest


def _parse(path: Path, file: str) -> dict[str, Any]:
    import tomllib

    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text, as TOML must be: save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}") from None
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{file} is over the limit of {MAX_CHARACTERS:,} characters")
    try:
        return tomllib.loads(text, parse_float=_float)
    except ValueError as error:
        # The line is not quoted, since it may hold a password.
        advice = 'write text in quotes, as in ttl = "5m", and true and false in lower case'
        raise ConfigError(f"{file} is not valid TOML: {error}; {advice}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply") from None


def _float(text: str) -> float | str:
    """Keep 10.000 as text, so that a count can refuse it rather than take it for ten."""
    return text if re.fullmatch(THOUSANDS, text) else float(text)


def _table(value: object, error_name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(
            f"{error_name} must be a section in single brackets, such as [defaults] or "
            "[namespaces.products]"
        )
    return value


def _sections(name: str, value: object, file: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """TOML reads [namespaces.shop.items] as nested tables. It means the namespace "shop.items"."""
    label(name, f"{file}: a namespace's name")
    table = _table(value, f"{file}: namespaces.{name}")
    inner = {
        key: each
        for key, each in table.items()
        if isinstance(each, dict) and key.lower() != "bloom"
    }
    if len(inner) < len(table) or not table:
        yield name, {key: each for key, each in table.items() if key not in inner}
    for key, each in inner.items():
        yield from _sections(f"{name}.{key}", each, file)
