"""Runs `tiered drill` as its users do."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "tiered", "drill"]
SHORT = ["--nodes", "2", "--duration", "2", "--rate", "200"]


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def run_json(*arguments, code=0, **options):
    """The report of one drill that must exit with `code`."""
    result = run(*arguments, "--json", **options)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    [drill] = report["drills"]
    assert result.returncode == code, (drill["checks"], drill["tiered"]["broken_promises"])
    assert (report["version"], report["passed"]) == (1, code == 0)
    return drill


def failed(drill):
    return {check["name"] for check in drill["checks"] if not check["passed"]}
