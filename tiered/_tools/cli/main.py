"""The entry point of the tiered command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from tiered._base.errors import ConfigError, TieredError
from tiered._base.text import printable
from tiered._config.urls import redact_text
from tiered._tools.cli.commands import actions, config, console, drill, entries, status, tail
from tiered._tools.cli.output import Output

LEADING_OPTIONS = ("--url", "--config", "--prefix", "--timeout", "--json")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes the arguments that it refuses, and one may be a URL with a password."""
        super().error(printable(redact_text(message)))


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failure and 2 for wrong use."""
    parser = Parser(prog="tiered", description="Drill, inspect and operate a tiered cache.")
    parser.add_argument("--version", action="version", version=f"tiered {version('tiered')}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in status, entries, tail, actions, console, drill, config:
        module.register(subparsers)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Options may come before the command too, as in `tiered --url URL status`.
    at = 0
    while at < len(words) and words[at].partition("=")[0] in LEADING_OPTIONS:
        at += 1 if "=" in words[at] or words[at] == "--json" else 2
    options = parser.parse_args(words[at : at + 1] + words[:at] + words[at + 1 :])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = int(options.run(options, Output(options.json)))
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader has gone. Without this, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except TieredError as error:
        print("tiered:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
