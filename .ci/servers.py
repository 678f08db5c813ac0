"""See that servers are at hand, and install the missing ones: `servers.py redis mysql`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tiered._base.errors import TieredError
from tiered._rig import find_server

ROOT = Path(__file__).resolve().parent.parent
PREFIXES = ROOT / ".venv-servers"  # The Makefile puts these on PATH.
# MariaDB's packages conflict with MySQL's and bring a `mysqld` of their own. So they are unpacked,
# with the libraries that the system lacks, and not installed.
MARIADB = "mariadb-server-core mariadb-client-core"
UNPACK = """
mkdir -p "$1" && cd "$1" &&
needed=$(apt-get -s --no-install-recommends install $2 | awk '/^Inst/ {print $2}') &&
apt-get -qq download $2 $needed &&
for package in *.deb; do dpkg-deb -x "$package" . && rm "$package"; done
"""


def find_redis():
    binary = find_server()
    version = server_version(binary)
    if int(version.split(".")[0]) < 7:
        raise TieredError(f"{binary} is version {version}, and 7.0 or newer is needed.")
    return binary


def server_version(binary):
    return re.search(r"v=(\S+)", subprocess.check_output([binary, "--version"], text=True))[1]


def find_postgres():
    sys.path.insert(0, str(ROOT / "tests"))
    from postgres import find_binaries

    return find_binaries()


def find_mysql():
    sys.path.insert(0, str(ROOT / "tests"))
    import mysql_server

    return mysql_server.find_server()


def find_mariadb():
    sys.path.insert(0, str(ROOT / "tests"))
    import mysql_server

    return mysql_server.find_mariadb()


def find_browser():
    sys.path.insert(0, str(ROOT / "tests"))
    from chromium import find_chromium

    return find_chromium()


@dataclass
class Server:
    title: str
    find: Callable[[], object]
    apt: str | None
    brew: str
    conda: str | None


SERVERS = {
    "redis": Server("Redis 7 or newer", find_redis, "redis-server", "redis", "redis-server"),
    "postgres": Server("PostgreSQL", find_postgres, "postgresql", "postgresql@17", "postgresql"),
    # Debian has only MariaDB, and conda-forge only MySQL.
    "mysql": Server("MySQL", find_mysql, None, "mysql", "mysql-server"),
    "mariadb": Server("MariaDB", find_mariadb, MARIADB, "mariadb", None),
    "chromium": Server("Chromium", find_browser, "chromium", "chromium", None),
}


def conda_command(name, package):
    """The command that installs a conda-forge package, or None without conda."""
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    place = ["--prefix", str(PREFIXES / name)]
    channel = ["--override-channels", "--channel", "conda-forge"]
    return conda and [conda, "create", "--yes", "--quiet", *place, *channel, package]


def ways_to_install(name):
    """Lists of commands, best first: the system's packages, but conda before asking for sudo."""
    server = SERVERS[name]
    apt_get = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    apt = [[*apt_get, "update"], [*apt_get, "install", "--no-install-recommends", server.apt]]
    root = os.geteuid() == 0
    has_apt = server.apt and shutil.which("apt-get")
    if name == "mariadb":
        if has_apt:
            unpack = ["sh", "-c", UNPACK, "sh", str(PREFIXES / name), server.apt]
            yield [apt[0], unpack] if root else [unpack]
        if not root and shutil.which("brew"):
            yield [["brew", "install", "--skip-link", server.brew]]
        return
    if root and has_apt:
        yield apt
    if not root and shutil.which("brew"):
        yield [["brew", "install", server.brew]]
    if command := server.conda and conda_command(name, server.conda):
        yield [command]
    if not root and has_apt and shutil.which("sudo"):
        yield [["sudo", *command] for command in apt]


def problem_with(server):
    try:
        server.find()
    except TieredError as error:
        return str(error)
    return None


def provide(name):
    server = SERVERS[name]
    if not (problem := problem_with(server)):
        return
    if name == "redis" and os.environ.get("TIERED_REDIS_SERVER"):
        sys.exit(problem)  # No install can mend the user's own choice.
    for commands in ways_to_install(name):
        print(f"{server.title} was not found. Installing it with:")
        print(*(f"  {shlex.join(command)}" for command in commands), sep="\n", flush=True)
        for command in commands:
            subprocess.call(command)  # `update` fails on one bad source; the result is what counts.
        if not (problem := problem_with(server)):
            return
    apt = "apt with root or sudo, " if server.apt else ""
    conda = ", or micromamba or conda, which need no root" if server.conda else ""
    sys.exit(f"Could not install {server.title}: that takes {apt}Homebrew{conda}.\n{problem}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        provide(name)
