"""Run pytest on each server, protocol and end of the clients' ranges: `matrix.py PYTEST_ARGS`."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import requires, version
from itertools import product

from packaging.requirements import Requirement
from servers import CONDA_PREFIXES, conda_command, find_redis, provide, server_version

# The rig's Sentinels and Clusters need Redis 7.
ON_ONE_SERVER = ["tests/contract", "tests/hosted"]
CLIENTS = ["redis", "Flask-Caching"]
NEWEST_PYTHON = "3.14"


def from_conda_forge(name, program, versions=""):
    binary = CONDA_PREFIXES / name / "bin" / program
    if not binary.exists():
        command = conda_command(name, program + versions)
        if not command:
            sys.exit("The matrix takes its programs from conda-forge: install micromamba or conda.")
        print(f"Installing {program}{versions} from conda-forge", flush=True)
        subprocess.check_call(command)
    return str(binary)


def oldest_and_newest_clients():
    declared = [r for r in map(Requirement, requires("tiered")) if r.name in CLIENTS]
    floors = [(r.name, b.version) for r in declared for b in r.specifier if b.operator == ">="]
    return [f"{name}=={floor}" for name, floor in floors], [
        f"{r.name}{r.specifier}" for r in declared
    ]


def passes(cell, command, env=None):
    print(f"\n{cell}", flush=True)
    return subprocess.call(command, env=os.environ | (env or {})) == 0


def main(pytest_arguments):
    provide("redis")
    servers = [
        ("At hand", find_redis(), pytest_arguments),
        ("Redis", from_conda_forge("redis8", "redis-server", "=8"), pytest_arguments),
        ("Valkey", from_conda_forge("valkey", "valkey-server"), pytest_arguments),
        ("Redis", from_conda_forge("redis6", "redis-server", "=6.2"), ON_ONE_SERVER),
    ]
    passed, pytest = {}, [sys.executable, "-m", "pytest", "-q"]
    for clients in oldest_and_newest_clients():
        subprocess.check_call([sys.executable, "-m", "pip", "install", "-q", "--upgrade", *clients])
        cell = "The backends, " + ", ".join(f"{name} {version(name)}" for name in CLIENTS)
        passed[cell] = passes(cell, [*pytest, "-n", "4", "tests/backends"])
        for (title, binary, arguments), protocol in product(servers, "23"):
            cell = f"{title} {server_version(binary)}, RESP{protocol}, redis-py {version('redis')}"
            env = {"TIERED_REDIS_SERVER": binary, "TIERED_TEST_PROTOCOL": protocol}
            passed[cell] = passes(cell, [*pytest, *arguments], env)
    python = from_conda_forge("python", "python", f"={NEWEST_PYTHON}")
    cell, arguments = f"CPython {NEWEST_PYTHON}", shlex.join(pytest_arguments)
    passed[cell] = passes(cell, ["make", "test", f"PYTHON={python}", f"ARGS={arguments}"])
    print("", *(f"{'pass' if ok else 'FAIL'}  {cell}" for cell, ok in passed.items()), sep="\n")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
