"""What the commands that work on a running fleet have in common."""

import argparse
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tiered._base.errors import TieredError
from tiered._config.checks import label
from tiered._tools.cli import connection
from tiered._tools.cli.output import Output
from tiered._tools.operator.operator import Operator

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Action = Callable[[argparse.Namespace, Operator, Output], int]


def add_command(
    subparsers: Subparsers,
    name: str,
    action: Action,
    summary: str,
    details: str,
    *,
    namespace: bool | str = True,
) -> argparse.ArgumentParser:
    """`namespace` says whether the first argument is one, or with "?" that it may be."""
    description = f"{summary[0].upper()}{summary[1:]}. {details}"
    parser = subparsers.add_parser(name, help=summary, description=description)
    if namespace:
        parser.add_argument(
            "namespace", metavar="NAMESPACE", nargs="?" if namespace == "?" else None
        )
    parser.add_argument("--json", action="store_true", help="print JSON, in seconds and bytes")
    connection.add_arguments(parser)

    def run(options: argparse.Namespace) -> int:
        output = Output(options.json)
        try:
            if getattr(options, "namespace", None) is not None:
                label(options.namespace, "NAMESPACE")
            with connection.connect(options) as operator:
                return action(options, operator, output)
        except TieredError as error:
            output.result({"error": str(error)}, streaming=True)
            raise

    parser.set_defaults(run=run)
    return parser


def did_you_mean(keys: Sequence[str]) -> list[str]:
    return [f"did you mean {' or '.join(keys)}?"] if keys else []
