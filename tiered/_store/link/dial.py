"""Opens a connection, blocking: redis-py makes the socket, and one round trip logs in."""

import errno
import re
import socket
import ssl
from collections.abc import Sequence
from time import monotonic
from typing import Any

from redis.connection import Connection, SSLConnection, UnixDomainSocketConnection
from redis.exceptions import RedisError
from redis.utils import get_lib_version

from tiered._base.budget import Budget, NoReply, Unavailable
from tiered._base.runtime import BLOCKING, drive
from tiered._store.link import resp
from tiered._store.link.credentials import Credentials
from tiered._store.link.deployment import SOCKET, TLS, Address, Deployment, verification
from tiered._store.link.protocol import Argument
from tiered._store.link.refusals import outage_in, quote
from tiered._store.link.wire import Garbled, Wire

# The share of the timeout that one step may take, so that it fails before the caller gives up.
STEP_SHARE = 0.75
KEEPALIVE = {
    getattr(socket, name): value
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
}
HUNG_UP = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
MODES = {
    b"standalone": ("a single server", "redis://"),
    b"sentinel": ("a Sentinel", "redis+sentinel://"),
    b"cluster": ("a Cluster node", "redis+cluster://"),
}
EXPECTED_MODE = {"sentinels": b"sentinel", "cluster": b"cluster"}


class NoRoom(Unavailable):
    """There is no room for another connection. Those that are open still work."""


# What a first connection imports. A fork during an import would leave the child half a module.
"localhost".encode("idna")
get_lib_version()


class Dialer:
    def __init__(self, deployment: Deployment, address: Address, credentials: Credentials) -> None:
        self.credentials = credentials
        self.kind = deployment.kind
        self.options = deployment.options
        self.address = host, port = address
        place = host if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.name = f"{'Sentinel' if self.kind == 'sentinels' else 'Redis'} at {quote(place)}"

    def dial(
        self, timeout: float, extra: Sequence[tuple[Argument, ...]] = ()
    ) -> tuple[Wire, list[Any]]:
        """A connection that is ready for commands, and its replies to the extra ones."""
        began = monotonic()
        try:
            try:
                return self.attempt(timeout * STEP_SHARE, extra)
            except HUNG_UP:
                pass
            except (TimeoutError, NoReply):
                # If that took longer than all its steps may, the process was paused: try again.
                if monotonic() - began < 3 * timeout:
                    raise
            return self.attempt(timeout * STEP_SHARE, extra)
        except (OSError, ValueError, TypeError, RedisError, Garbled) as error:
            raise self.explain(error) from None

    def attempt(
        self, patience: float, extra: Sequence[tuple[Argument, ...]]
    ) -> tuple[Wire, list[Any]]:
        renewal, login = self.credentials.renewal, self.credentials.fetch()
        hello: tuple[Argument, ...] = ("HELLO", str(self.options["protocol"]))
        if login:
            hello += ("AUTH", *login)
        if name := self.options.get("client_name"):
            hello += ("SETNAME", name)
        greeting = [hello, ("SELECT", str(self.options["db"]))] if self.options["db"] else [hello]
        wire = Wire(self.open_socket(patience), self.name)
        try:
            commands = [*greeting, *extra]
            request = b"".join(map(resp.pack, commands))
            try:
                replies = drive(wire.exchange(Budget(BLOCKING, patience), request, len(commands)))
            except HUNG_UP:
                if wire.refusals:  # A server that turns us away says why first.
                    raise self.turned_away(wire.refusals[0]) from None
                raise
            self.check_hello(replies[0])
            if self.options["db"] and isinstance(replies[1], Exception):
                raise outage_in(self.name, replies[1:2]) or self.misconfigured(
                    f"refused database {self.options['db']}: {quote(replies[1])}"
                )
        except BaseException:
            wire.close()
            raise
        wire.refusals.clear()
        wire.renewal = renewal
        return wire, replies[len(greeting) :]

    def open_socket(self, patience: float) -> socket.socket:
        host, port = self.address
        settings: dict[str, Any] = {"socket_timeout": patience, "socket_connect_timeout": patience}
        factory: Any
        if self.kind == "unix":
            factory = UnixDomainSocketConnection
            settings["path"] = host
        else:
            factory = SSLConnection if self.options["ssl"] else Connection
            settings |= {"host": host, "port": port}
            settings |= {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
            if self.options["ssl"]:
                settings |= verification(self.options)
            settings |= {k: v for k, v in self.options.items() if k in SOCKET | TLS}
        # The step below connect(), whose retries and greeting differ in each release.
        sock: socket.socket = factory(**settings)._connect()
        return sock

    def check_hello(self, reply: Any) -> None:
        if isinstance(reply, Exception):
            raise self.turned_away(reply)
        hello = resp.fields(reply)
        version = hello.get(b"version", b"7").decode()
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        if self.kind != "sentinels" and version[:1].isdigit() and numbers < (6, 2):
            raise self.misconfigured(f"is too old: it is {quote(version)}, and tiered needs 6.2")
        mode = hello.get(b"mode")
        if mode in MODES and mode != EXPECTED_MODE.get(self.kind, b"standalone"):
            raise self.misconfigured("is {}: its URL starts with {}".format(*MODES[mode]))
        if self.kind == "sentinel" and hello.get(b"role") == b"replica":
            raise Unavailable(f"{self.name} is a replica, not the primary")

    def turned_away(self, reply: Exception) -> NoReply:
        text = str(reply)
        setting = "sentinel_password" if self.kind == "sentinels" else "password"
        if text.startswith("ERR max number of clients"):
            return NoRoom(f"{self.name} has reached its maxclients")
        if text.startswith("ERR unknown command"):  # The rest of it quotes the password.
            return self.misconfigured("is too old: it has no HELLO command, and tiered needs 6.2")
        if text.startswith("WRONGPASS"):
            return self.misconfigured(f"refused the user name or {setting} (WRONGPASS)")
        if text.startswith("NOAUTH"):
            return self.misconfigured(f"wants a {setting}, and none was given (NOAUTH)")
        return outage_in(self.name, [reply]) or self.misconfigured(f"refused us: {quote(text)}")

    def explain(self, error: Exception) -> Unavailable:
        tls = self.options["ssl"]
        if isinstance(error, Garbled):
            return self.misconfigured("does not speak Redis's protocol")
        if isinstance(error, TimeoutError):
            return Unavailable(f"{self.name} did not answer {'TLS' if tls else 'a connection'}")
        if isinstance(error, HUNG_UP) and not isinstance(error, ConnectionRefusedError):
            guess = "a client certificate" if tls else "TLS"
            return Unavailable(f"{self.name} hung up on a new connection (does it want {guess}?)")
        if isinstance(error, ssl.SSLError):
            return self.misconfigured(f"failed the TLS check: {quote(error)}")
        if tls and isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
            return self.misconfigured(f"needs a TLS file that cannot be read: {quote(error)}")
        if not isinstance(error, OSError):
            return self.misconfigured(f"cannot be reached with these settings: {quote(error)}")
        kind = NoRoom if error.errno in (errno.EMFILE, errno.ENFILE) else Unavailable
        return kind(f"cannot connect to {self.name}: {quote(error.strerror or error)}")

    def misconfigured(self, cause: str) -> Unavailable:
        return Unavailable(f"{self.name} {cause}", misconfigured=True)
