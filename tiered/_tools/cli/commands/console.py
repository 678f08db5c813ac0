"""`tiered console`: the on-call commands as a web page."""

import argparse
import contextlib
import logging

from tiered._base.errors import ConfigError, TieredError
from tiered._tools.cli import connection
from tiered._tools.cli.output import Output
from tiered._tools.cli.parsers import Subparsers, add_command
from tiered._tools.operator.operator import Operator

_DESCRIPTION = (
    "It has the nodes, charts of each namespace, the keys and the log. It listens "
    "on 127.0.0.1, so from elsewhere use an SSH tunnel. It lets in only the link that it prints, "
    "whose token is new for each run, and refuses other host names and posts from other sites. "
    "Its pages fetch nothing from anywhere else. Each write asks first, and is logged to stderr "
    "through the tiered.console logger."
)


def register(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "console", run, "show the fleet in a browser", _DESCRIPTION)
    parser.add_argument("--port", metavar="N", type=int, default=0, help="default: a free one")
    parser.add_argument(
        "--allow-writes", action="store_true", help="offer to invalidate, clear, bypass and audit"
    )
    parser.add_argument(
        "--demo", action="store_true", help="show a throwaway fleet under load, with writes"
    )
    connection.add_arguments(parser)


def run(options: argparse.Namespace, output: Output) -> int:
    if not 0 <= options.port <= 65535:
        raise ConfigError(f"--port must be from 0 to 65535, not {options.port}")
    if options.demo and (options.url or options.config or options.prefix):
        raise ConfigError("--demo starts a fleet of its own: give no --url, --config or --prefix")
    try:
        from tiered._tools.console import app, demo, serve
    except ImportError:
        raise TieredError("the console needs an extra: pip install 'tiered[console]'") from None

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    app.logger.addHandler(handler)

    def announce(link: str) -> None:
        output.result({"link": link}, [link], streaming=True)
        output.aside("open that link in a browser; Ctrl-C ends the console")

    with contextlib.ExitStack() as stack:
        stack.callback(app.logger.removeHandler, handler)
        if options.demo:
            operator = stack.enter_context(Operator(stack.enter_context(demo.fleet()), demo.PREFIX))
        else:
            operator = stack.enter_context(connection.connect(options))
        console = app.Console(operator, options.allow_writes or options.demo)
        stack.callback(console.close)
        serve.serve(console, options.port, announce)
    return 0
