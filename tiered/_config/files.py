"""Reads a TOML file of settings."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiered._base.errors import ConfigError
from tiered._base.text import printable
from tiered._config.checks import label
from tiered._config.layers import Layer, Place
from tiered._config.units import THOUSANDS, refusal, shown

VERSION = 1
MAX_CHARACTERS = 10_000_000


@dataclass(frozen=True, slots=True)
class Document:
    """All that a file, or the environment, has to say."""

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
    top = _parse(Path(path), file)
    _check_version(_take(top, "version", file, VERSION), file)
    defaults = _table(_take(top, "defaults", file, {}), f"{file}: defaults")
    tables = _table(_take(top, "namespaces", file, {}), f"{file}: namespaces")
    document = Document(
        Place("cache", file, f"{file}: ", "file").read(top),
        Place("defaults", f"{file} [defaults]", f"{file}: [defaults] ", "file").read(defaults),
    )
    for key, table in tables.items():
        for name, values in _sections(key, table, file):
            heading = section(name)
            if name in document.namespaces:
                raise ConfigError(f"{file}: {heading} is given twice")
            place = Place("namespace", f"{file} {heading}", f"{file}: {heading} ", "file")
            document.namespaces[name] = place.read(values)
    return document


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
        raise ConfigError(f"{file} is not valid TOML: {error}{_advice(text, error)}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply") from None


def _float(text: str) -> float | str:
    """Keep 10.000 as text, so that a count can refuse it rather than take it for ten."""
    return text if re.fullmatch(THOUSANDS, text) else float(text)


def _advice(text: str, error: ValueError) -> str:
    """What is usually wrong with such a line. The line itself may hold a password."""
    at = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(at[1]) - 1 if at else -1]
    if odd := next((char for char in line if char != "\t" and not char.isprintable()), None):
        return f"; that line holds the invisible character U+{ord(odd):04X}: type it again"
    if line.startswith("```"):
        return "; remove the ``` lines, which are Markdown"
    if re.match(r"\s*(;|//)", line):
        return "; a comment starts with #"
    setting = re.match(r"\s*([\w.-]{1,40})\s*([=:])\s*(.*)", line)
    if not setting or "overwrite" in str(error):
        return ""
    key, sign, value = setting.groups()
    if sign == ":":
        return "; write a setting as name = value"
    if re.match(r"(?i)(true|false)\b", value):
        return f"; write {key} = true or false, in lower case"
    if re.match(r"(?i)(none|null)\b", value):
        return f'; write {key} = "none"'
    if re.match(r"\d+,\d", value):
        return f"; write the number for {key} without a comma"
    if not value.startswith(('"', "'", "[", "{")):
        return f'; text needs straight quotes: {key} = "..."'
    return ""


def _take(top: dict[str, Any], name: str, file: str, default: object) -> object:
    found = [top.pop(key) for key in list(top) if key.lower() == name]
    if len(found) > 1:
        raise ConfigError(f"{file}: {name} is given twice, in different letter case")
    return found[0] if found else default


def _check_version(version: object, file: str) -> None:
    if type(version) is int and version > VERSION:
        raise ConfigError(
            f"{file} is of version {shown(version)}, and this release of tiered reads "
            f"version {VERSION}: upgrade tiered"
        )
    if isinstance(version, bool) or version not in (VERSION, str(VERSION)):
        raise refusal(f"{file}: version", str(VERSION), version)


def _table(value: object, blame: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(
            f"{blame} must be a section in single brackets, such as [defaults] or "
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
