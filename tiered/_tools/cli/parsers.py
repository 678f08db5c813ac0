"""Adds a subcommand, with the options that all of them have."""

import argparse
from collections.abc import Callable
from typing import TypeAlias

from tiered._base.errors import TieredError
from tiered._config.checks import label
from tiered._tools.cli import connection
from tiered._tools.cli.output import Output
from tiered._tools.operator.operator import Operator

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    subparsers: Subparsers, name: str, run: Callable[..., int], summary: str, details: str
) -> argparse.ArgumentParser:
    """`run` takes the options and the output, and returns the exit code."""
    description = f"{summary[0].upper()}{summary[1:]}. {details}"
    parser = subparsers.add_parser(name, help=summary, description=description)
    parser.add_argument("--json", action="store_true", help="print JSON, in seconds and bytes")
    parser.set_defaults(run=run)
    return parser


def add_fleet_command(
    subparsers: Subparsers,
    name: str,
    run: Callable[[argparse.Namespace, Operator, Output], int],
    summary: str,
    details: str,
    namespace: bool | str = True,
) -> argparse.ArgumentParser:
    """`namespace` says whether the first argument is one, or with "?" that it may be."""

    def connected(options: argparse.Namespace, output: Output) -> int:
        try:
            if namespace and options.namespace is not None:
                label(options.namespace, "NAMESPACE")
            with connection.connect(options) as operator:
                return run(options, operator, output)
        except TieredError as error:
            output.result({"error": str(error)}, streaming=True)
            raise

    parser = add_command(subparsers, name, connected, summary, details)
    if namespace:
        nargs = "?" if namespace == "?" else None
        parser.add_argument("namespace", metavar="NAMESPACE", nargs=nargs)
    connection.add_arguments(parser)
    return parser
