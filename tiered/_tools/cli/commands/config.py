"""`tiered config`: check a file, and show each effective setting with its source."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiered._base.errors import ConfigError
from tiered._config.checks import label
from tiered._config.files import section
from tiered._config.layers import as_text
from tiered._config.sources import Config, Effective
from tiered._store.link.connect import connect
from tiered._tools.cli.output import Output
from tiered._tools.cli.parsers import Subparsers, add_command

_WIDEST_COLUMN = 40


def register(subparsers: Subparsers) -> None:
    summary = "check a settings file and the TIERED_ variables, and show each value's source"
    details = "It never connects to Redis. Exits with 2 if a setting is wrong."
    parser = add_command(subparsers, "config", run, summary, details)
    parser.add_argument("file", metavar="FILE", nargs="?", help="default: $TIERED_CONFIG")
    parser.add_argument("--namespace", metavar="NAME", help="show only this namespace")
    parser.add_argument(
        "--import",
        dest="import_code",
        action="store_true",
        help='also import the code that settings name as "module:name", which runs it',
    )


def run(options: argparse.Namespace, output: Output) -> int:
    path = options.file or os.environ.get("TIERED_CONFIG")
    if not path:
        raise ConfigError("name a settings file, as in `tiered config tiered.toml`")
    config = Config.from_file(path)
    if (server := config.server()) is None:
        output.note("there is no url: the program will need TIERED_URL")
    elif not server[0].startswith("memory://"):
        with config.naming_sources():
            connect(*server).close()
    if options.import_code:
        sys.path.insert(0, str(Path.cwd()))  # as `python -m` and application servers do
        config.import_code()
    names = config.sections
    if options.namespace is not None:
        names = (label(options.namespace, "--namespace"),)
        if config.explain(names[0]) == config.explain(None):
            output.note(f"nothing is set for {names[0]!r} itself, so it has the defaults")
    namespaces = {name: config.explain(name) for name in names}
    cache, defaults = config.explain_cache(), config.explain(None)
    document = {
        "cache": _as_json(cache),
        "defaults": _as_json(defaults),
        "namespaces": {name: _as_json(table) for name, table in namespaces.items()},
    }
    sections = {section(name): table for name, table in namespaces.items()}
    output.result(document, _lines({"cache": cache, "[defaults]": defaults, **sections}))
    return 0


def _as_json(table: dict[str, Effective]) -> dict[str, Any]:
    return {name: effective._asdict() for name, effective in table.items()}


def _lines(tables: dict[str, dict[str, Effective]]) -> Iterator[str]:
    for heading, table in tables.items():
        rows = {f"{key} = {as_text(key, each.value)}": each.source for key, each in table.items()}
        width = max(len(row) for row in rows if len(row) <= _WIDEST_COLUMN)
        yield from (heading, *(f"  {row:<{width}}  # {source}" for row, source in rows.items()), "")
    yield "Arguments in code win over [defaults], and are not shown here."
