"""A throwaway PostgreSQL server."""

import itertools
import os
import pwd
import secrets
import shutil
import signal
from pathlib import Path

from tiered._base.errors import TieredError
from tiered._rig.ports import LOOPBACK, Port
from tiered._rig.sandbox import Sandbox
from tiered._rig.throwaway import Throwaway
from tiered._rig.waiting import wait_until

# Debian and Homebrew keep the server's programs off PATH.
PACKAGE_DIRECTORIES = [
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
]

INIT_AND_SERVE = """
"$1/initdb" --no-sync --pgdata=data --username=postgres --pwfile=password --auth=scram-sha-256 \
    --encoding=UTF8 --locale=C &&
exec "$1/postgres" -D data -h "$2" -p "$3" -k '' -c fsync=off -c shared_buffers=16MB \
    -c max_prepared_transactions=4
"""
COPY_AND_SERVE = """
"$1/pg_basebackup" --no-sync --checkpoint=fast --write-recovery-conf -D data -d "$4" &&
exec "$1/postgres" -D data -h "$2" -p "$3" -k '' -c fsync=off -c shared_buffers=16MB \
    -c max_prepared_transactions=4
"""


def find_binaries():
    """The directory that holds initdb and postgres."""
    packaged = [str(path) for pattern in PACKAGE_DIRECTORIES for path in Path("/").glob(pattern)]
    search_path = os.pathsep.join([*sorted(packaged, reverse=True), *os.get_exec_path()])
    if found := shutil.which("postgres", path=search_path):
        return Path(found).resolve().parent
    raise TieredError(
        "There is no PostgreSQL server. Install one with `apt install postgresql`, "
        "`brew install postgresql@17` or `conda install -c conda-forge postgresql`."
    )


class PostgresServer(Throwaway):
    """Has the parts of a URL: `host`, `port`, `user`, `password` and `database`."""

    host = LOOPBACK
    user = database = "postgres"

    def __init__(self, primary=None):
        super().__init__()
        self._binaries = find_binaries()
        self._primary = primary
        self.password = primary.password if primary else secrets.token_hex()
        self._numbers = itertools.count()
        port = Port()
        self._resources.callback(port.release)
        self.port = port.number
        # SIGKILL would leave PostgreSQL's shared memory behind.
        self._sandbox = Sandbox(stop_signal=signal.SIGQUIT)
        self._resources.callback(self._sandbox.close)
        self.directory = self._sandbox.directory

    def url(self, database=None, scheme="postgresql"):
        login = f"{self.user}:{self.password}"
        return f"{scheme}://{login}@{self.host}:{self.port}/{database or self.database}"

    def create_database(self):
        """Make an empty database, and return its name."""
        name = f"test_{next(self._numbers)}"
        with self.connect(autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name

    def standby(self):
        """A streaming replica, which is yet to be started."""
        return PostgresServer(self)

    def connect(self, database=None, **options):
        import psycopg

        return psycopg.connect(self.url(database), **options)

    def start(self):
        (self.directory / "password").write_text(self.password)
        identity = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.directory, self.directory / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        arguments = [self._binaries, self.host, str(self.port)]
        script = COPY_AND_SERVE if self._primary else INIT_AND_SERVE
        arguments += [self._primary.url()] if self._primary else []
        self._sandbox.spawn(["/bin/sh", "-c", script, "sh", *arguments], **identity)
        wait_until(self._is_ready, "PostgreSQL to start")
        return self

    def _is_ready(self):
        log = self._sandbox.log()
        if not self._sandbox.pid:
            raise TieredError(f"PostgreSQL did not start:\n{log}")
        return "ready to accept" in log
