"""Runs `tiered drill` as its users do."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "tiered", "drill"]
SHORT = ["--nodes", "2", "--duration", "2", "--rate", "200"]


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def failed(drill):
    return {check["name"] for check in drill["checks"] if not check["passed"]}
