"""The entry point of the tiered command."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version

from tiered._base.errors import ConfigError, TieredError
from tiered._base.text import printable
from tiered._cli import commands


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failure and 2 for wrong use."""
    parser = argparse.ArgumentParser(
        prog="tiered", description="Drill, inspect and operate a tiered cache."
    )
    parser.add_argument("--version", action="version", version=f"tiered {version('tiered')}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone. Without this, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except TieredError as error:
        print("tiered:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
