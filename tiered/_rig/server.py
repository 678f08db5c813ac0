"""A throwaway Redis or Valkey server."""

import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tiered._base.errors import TieredError
from tiered._rig.ports import LOOPBACK, Port, address
from tiered._rig.sandbox import Sandbox
from tiered._rig.throwaway import Throwaway
from tiered._rig.waiting import PATIENCE, wait_until

_HOW_TO_INSTALL = (
    "Install one with `apt install redis-server`, `brew install redis` or "
    "`conda install -c conda-forge redis-server`, or set TIERED_REDIS_SERVER to its path."
)


def find_server() -> str:
    """The server binary: TIERED_REDIS_SERVER, or else the one on PATH."""
    if chosen := os.environ.get("TIERED_REDIS_SERVER"):
        found = shutil.which(Path(chosen).expanduser())
        problem = f"TIERED_REDIS_SERVER is {chosen!r}, which is not a program."
    else:
        found = shutil.which("redis-server") or shutil.which("valkey-server")
        problem = "There is no redis-server or valkey-server on PATH."
    if not found:
        raise TieredError(f"{problem} {_HOW_TO_INSTALL}")
    return str(Path(found).absolute())


class RedisServer(Throwaway):
    """A server on a free loopback port, which runs from `start()` or `with` to `close()`.

    `config` holds redis.conf directives, as in `{"maxmemory": "2mb"}`; a list repeats its
    directive. `host` is "127.0.0.1" or "::1".
    """

    def __init__(
        self,
        config: Mapping[str, object] | None = None,
        *,
        host: str = LOOPBACK,
        password: str | None = None,
        sentinel: bool = False,
    ) -> None:
        super().__init__()
        binary = find_server()
        self.host, self.password = host, password
        self._frozen = False
        self.port = self.reserve_port()
        self._sandbox = Sandbox()
        self._resources.callback(self._sandbox.close)
        self.directory = self._sandbox.directory
        self._config_file = self.directory / "redis.conf"
        self._command = [binary, str(self._config_file), *(["--sentinel"] if sentinel else [])]
        self.configure({"bind": host, "port": self.port})
        self.configure({"requirepass": quoted(password)} if password else {})
        self.configure({} if sentinel else {"save": quoted("")})
        self.configure(config or {})

    def __repr__(self) -> str:
        return f"<RedisServer {self.address}>"

    @property
    def address(self) -> str:
        return address(self.host, self.port)

    @property
    def url(self) -> str:
        return self.url_at(self.address)

    @property
    def userinfo(self) -> str:
        """What a URL holds before the host."""
        return f":{quote(self.password, safe='')}@" if self.password else ""

    def url_at(self, address: str) -> str:
        """The URL of this server for a client that reaches it at another address."""
        return f"redis://{self.userinfo}{address}/0"

    @property
    def pid(self) -> int | None:
        """The id of the server's process, or None while it is down."""
        return self._sandbox.pid

    @property
    def running(self) -> bool:
        """Neither down nor frozen."""
        return bool(self.pid) and not self._frozen

    def client(self, **options: Any) -> redis.Redis:
        """A new client that never retries, and that closes with the server."""
        client = self._connect(**options)
        self._resources.callback(client.close)
        return client

    def call(self, *command: object) -> Any:
        """Run one command on a connection of its own, and return the raw RESP2 reply as text."""
        with self._connect(decode_responses=True, protocol=2) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def info(self, *command: str) -> dict[str, str]:
        """The fields of INFO, or of another command that answers in its format."""
        lines = self.call(*command or ["INFO"]).splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def configure(self, config: Mapping[str, object]) -> None:
        """Add directives that take effect at the next start."""
        with self._config_file.open("a", encoding="utf-8") as file:
            for name, value in config.items():
                for each in value if isinstance(value, list) else [value]:
                    file.write(f"{name} {each}\n")

    def reserve_port(self) -> int:
        """A free port that is kept for as long as this server."""
        port = Port(self.host)
        self._resources.callback(port.release)
        return port.number

    def start(self, snapshot: bytes | None = None) -> Self:
        """Start empty, or with the data of a `snapshot()`, and wait until it answers."""
        if self.pid:
            raise TieredError(f"The server at {self.address} is already running")
        self._dump.unlink(missing_ok=True)
        if snapshot is not None:
            self._dump.write_bytes(snapshot)
        self._sandbox.spawn(self._command)
        self._frozen = False
        wait_until(self._answers, f"the server at {self.address} to start")
        return self

    def kill(self) -> None:
        """End the server with SIGKILL. Its port refuses connections until it starts again."""
        self._sandbox.stop()

    def restart(self, snapshot: bytes | None = None) -> None:
        """Kill the server if it runs, and start it at the same address."""
        self.kill()
        self.start(snapshot)

    def freeze(self) -> None:
        """Stop the process. Connections stay open and new ones succeed, but nothing answers."""
        if pid := self.pid:
            self._sandbox.send(signal.SIGSTOP)
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            self._frozen = True

    def thaw(self) -> None:
        self._sandbox.send(signal.SIGCONT)
        self._frozen = False

    def snapshot(self) -> bytes:
        """The present data, as an RDB file for `start` or `restart`."""
        self.call("SAVE")
        return self._dump.read_bytes()

    def log(self) -> str:
        return self._sandbox.log()

    @property
    def _dump(self) -> Path:
        return self.directory / "dump.rdb"

    def _connect(self, **options: Any) -> redis.Redis:
        defaults = {"retry": Retry(NoBackoff(), 0), "socket_timeout": PATIENCE}
        return redis.Redis.from_url(self.url, **defaults | options)

    def _answers(self) -> bool:
        if not self.pid:
            last_lines = "\n".join(self.log().strip().splitlines()[-5:])
            raise TieredError(f"{self._command[0]} did not start:\n{last_lines}")
        try:
            return bool(self.call("PING"))
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError):
            return True  # `config` may shut the default user out.


def answers_ping(url: str, timeout: float = 0.2) -> bool:
    options = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    try:
        with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options) as client:
            return bool(client.ping())
    except redis.RedisError:
        return False


def quoted(text: object) -> str:
    """One redis.conf argument, whatever characters it holds."""
    return '"' + "".join(f"\\x{byte:02x}" for byte in str(text).encode()) + '"'
