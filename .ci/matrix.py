"""Run tests on each server, protocol and end of the clients' ranges: `matrix.py [PYTEST_ARGS]`."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from servers import PREFIXES, conda_command, find_redis, provide, server_version

# Together these run every Lua script.
SCRIPTS = ["tests/contract", "tests/keyvalue", "tests/simulation/test_stores_agree.py"]
# The tests' Sentinels and Clusters need Redis 7.
ON_ONE_SERVER = [*SCRIPTS, "tests/hosted", "-k", "not cluster and not sentinel"]
# What depends most on the interpreter.
PYTHONS_OWN = ["tests/decorators", "tests/keys", "tests/values"]
CLIENTS = ["redis", "Flask-Caching"]
NEWEST_PYTHON = "3.14"


def from_conda_forge(name, program, versions=""):
    binary = PREFIXES / name / "bin" / program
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


def main(arguments):
    provide("redis")
    usual = arguments or [*SCRIPTS, "tests/link"]
    servers = [
        ("At hand", find_redis(), usual),
        ("Redis", from_conda_forge("redis8", "redis-server", "=8"), usual),
        ("Valkey", from_conda_forge("valkey", "valkey-server"), usual),
        ("Redis", from_conda_forge("redis6", "redis-server", "=6.2"), ON_ONE_SERVER),
    ]
    passed, pytest = {}, [sys.executable, "-m", "pytest", "-q", "-n", "auto"]
    for turn, clients in enumerate(oldest_and_newest_clients()):
        subprocess.check_call([sys.executable, "-m", "pip", "install", "-q", "--upgrade", *clients])
        cell = "The backends, " + ", ".join(f"{name} {version(name)}" for name in CLIENTS)
        passed[cell] = passes(cell, [*pytest, "tests/backends"])
        # The protocols alternate, so that each meets every server and both clients.
        for place, (title, binary, tests) in enumerate(servers, turn):
            protocol = "23"[place % 2]
            cell = f"{title} {server_version(binary)}, RESP{protocol}, redis-py {version('redis')}"
            env = {"TIERED_REDIS_SERVER": binary, "TIERED_TEST_PROTOCOL": protocol}
            passed[cell] = passes(cell, [*pytest, *tests], env)
    python = from_conda_forge("python", "python", f"={NEWEST_PYTHON}")
    cell, tests = f"CPython {NEWEST_PYTHON}", shlex.join(arguments or [*usual, *PYTHONS_OWN])
    passed[cell] = passes(cell, ["make", "test", f"PYTHON={python}", f"ARGS={tests}"])
    print("", *(f"{'pass' if ok else 'FAIL'}  {cell}" for cell, ok in passed.items()), sep="\n")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
