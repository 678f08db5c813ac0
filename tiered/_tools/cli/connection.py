"""How the commands find a fleet: `--url`, then TIERED_URL, then the settings file."""

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tiered._base.errors import ConfigError
from tiered._config import checks, units, urls
from tiered._config.files import Document, read_environment
from tiered._config.sources import Config
from tiered._core.alerts import logger
from tiered._tools.operator.operator import Operator


def add_arguments(parser: argparse.ArgumentParser, *, config: bool = True) -> None:
    group = parser.add_argument_group("which fleet")
    group.add_argument("--url", help="its Redis; default: $TIERED_URL, or the file's")
    if config:
        group.add_argument("--config", metavar="FILE", help="its settings; default: $TIERED_CONFIG")
    group.add_argument("--prefix", help="default: $TIERED_PREFIX, the file's, or tiered")
    group.add_argument("--timeout", metavar="TIME", help="for each answer of Redis; default: 5s")


@contextmanager
def connect(options: argparse.Namespace) -> Iterator[Operator]:
    """Imports none of the code that the settings name."""
    config = _config(options)
    server = config.server()
    if server is None:
        raise ConfigError("say where Redis is: give --url or --config, or set TIERED_URL")
    url, redis = server
    prefix = config.explain_cache()["prefix"].value
    timeout = units.positive_seconds(options.timeout or 5, "--timeout")
    with config.naming_sources():
        operator = Operator(url, prefix, redis, timeout)
    # A command says what went wrong in its own words. With no handler, logging would too.
    silence = logging.NullHandler()
    logger.addHandler(silence)
    try:
        with operator:
            yield operator
    finally:
        logger.removeHandler(silence)


def _config(options: argparse.Namespace) -> Config:
    given = {
        name: check(value, f"--{name}")
        for name, check in (("url", urls.url), ("prefix", checks.prefix))
        if (value := getattr(options, name)) is not None
    }
    overruled = {f"TIERED_{name.upper()}" for name in given}
    environ = {name: value for name, value in os.environ.items() if name.upper() not in overruled}
    if path := options.config or os.environ.get("TIERED_CONFIG"):
        return Config.from_file(path, given, environ)
    return Config(given, Document(), read_environment(environ))
