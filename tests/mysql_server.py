"""Throwaway MySQL and MariaDB servers."""

import getpass
import itertools
import os
import secrets
import shutil
from pathlib import Path

from tiered._base.errors import TieredError
from tiered._rig.ports import LOOPBACK, Port
from tiered._rig.sandbox import Sandbox
from tiered._rig.throwaway import Throwaway
from tiered._rig.waiting import wait_until

# Where `make test` puts them.
INSTALLED = Path(__file__).parent.parent / ".venv-servers"
MARIADB_DIRECTORIES = [
    INSTALLED / "mariadb/usr/sbin",
    "/usr/sbin",
    "/opt/homebrew/opt/mariadb/bin",
    "/usr/local/opt/mariadb/bin",
]

INIT_AND_SERVE = """
mysqld=$1 host=$2 port=$3
set -- --no-defaults --user="$4" --datadir="$PWD/data" --skip-log-bin --performance-schema=0 \
    --innodb-buffer-pool-size=32M --innodb-redo-log-capacity=16M --innodb-doublewrite=0 \
    --innodb-flush-log-at-trx-commit=0 --innodb-flush-method=nosync --innodb-use-native-aio=0
"$mysqld" "$@" --initialize-insecure &&
exec "$mysqld" "$@" --bind-address="$host" --port="$port" --socket="$PWD/socket" --mysqlx=0 \
    --init-file="$PWD/init.sql"
"""
MARIADB_INIT_AND_SERVE = """
mariadbd=$1 host=$2 port=$3 base=$(dirname "$(dirname "$1")")
export LD_LIBRARY_PATH="$(echo "$base"/lib/*-linux-gnu)"
set -- --no-defaults --basedir="$base" --user="$4" --datadir="$PWD/data" --tmpdir="$PWD" \
    --innodb-buffer-pool-size=32M --innodb-log-file-size=16M --innodb-doublewrite=0 \
    --innodb-flush-log-at-trx-commit=0 --innodb-use-native-aio=0 --character-set-server=utf8mb4
"$base/bin/mariadb-install-db" "$@" --auth-root-authentication-method=normal --skip-test-db &&
echo "DROP USER IF EXISTS root@'127.0.0.1';" >> init.sql &&
exec "$mariadbd" "$@" --bind-address="$host" --port="$port" --socket="$PWD/socket" \
    --init-file="$PWD/init.sql"
"""


def find_mariadb():
    search_path = os.pathsep.join([*map(str, MARIADB_DIRECTORIES), *os.get_exec_path()])
    if found := shutil.which("mariadbd", path=search_path):
        return str(Path(found).resolve())
    raise TieredError("There is no MariaDB server. `python .ci/servers.py mariadb` fetches one.")


def find_server():
    if found := shutil.which("mysqld") or shutil.which("mysqld", path=INSTALLED / "mysql/bin"):
        return found
    raise TieredError(
        "There is no MySQL server. Install one with `brew install mysql` or "
        "`conda install -c conda-forge mysql-server`, and put `mysqld` on PATH."
    )


class MysqlServer(Throwaway):
    """Has the parts of a URL: `host`, `port`, `user` and `password`."""

    host = LOOPBACK
    user = "root"
    _find, _script = staticmethod(find_server), INIT_AND_SERVE

    def __init__(self):
        super().__init__()
        self._binary = self._find()
        self.password = secrets.token_hex()
        self._numbers = itertools.count()
        port = Port()
        self._resources.callback(port.release)
        self.port = port.number
        self._sandbox = Sandbox()
        self._resources.callback(self._sandbox.close)

    def url(self, database, scheme="mysql+pymysql"):
        return f"{scheme}://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def create_database(self):
        """Make an empty database, and return its name."""
        name = f"test_{next(self._numbers)}"
        with self.connect() as connection:
            connection.query(f"CREATE DATABASE {name}")
        return name

    def connect(self, database=None, **options):
        import pymysql

        login = {"user": self.user, "password": self.password, **options}
        return pymysql.connect(host=self.host, port=self.port, database=database, **login)

    def start(self):
        init = f"ALTER USER root@localhost IDENTIFIED BY '{self.password}';\n"
        (self._sandbox.directory / "init.sql").write_text(init)
        arguments = [self._binary, self.host, str(self.port), getpass.getuser()]
        self._sandbox.spawn(["/bin/sh", "-c", self._script, "sh", *arguments])
        wait_until(self._is_ready, "MySQL to start")
        return self

    def _is_ready(self):
        log = self._sandbox.log()
        if not self._sandbox.pid:
            raise TieredError(f"MySQL did not start:\n{log}")
        return "ready for connections" in log


class MariadbServer(MysqlServer):
    _find, _script = staticmethod(find_mariadb), MARIADB_INIT_AND_SERVE
