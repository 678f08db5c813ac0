"""A TCP proxy that makes the network between clients and one server misbehave."""

import asyncio
import os
import re
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tiered._rig.ports import LOOPBACK, Port, address
from tiered._rig.server import RedisServer

_SUBSCRIBE = re.compile(rb"\*\d+\r\n\$\d+\r\n[ps]?subscribe\r\n", re.IGNORECASE)
_CHUNK = 256 * 1024
_CHUNKS_IN_TRANSIT = 4096

Only = Literal["all", "subscribers", "commands"]
Direction = Literal["both", "requests", "replies"]


def hang_up(endpoint: Any) -> None:
    """End a socket for its peer, even if a forked child holds a copy, as closing would not."""
    with suppress(OSError):
        endpoint.shutdown(socket.SHUT_RDWR)


@dataclass(eq=False)
class Connection:
    """A client's connection. It is a subscriber from its first (P|S)SUBSCRIBE on."""

    serial: int
    subscriber: bool = False
    transports: list[asyncio.WriteTransport] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def is_among(self, only: Only) -> bool:
        return {"all": True, "subscribers": self.subscriber, "commands": not self.subscriber}[only]

    def cut(self) -> None:
        for transport in self.transports:
            hang_up(transport.get_extra_info("socket"))
            transport.abort()
        self.ended.set()


@dataclass(frozen=True)
class Scope:
    """The traffic that a fault applies to."""

    only: Only
    direction: Direction
    last_serial: float = float("inf")

    def covers(self, connection: Connection, direction: Direction) -> bool:
        return (
            self.direction in ("both", direction)
            and connection.is_among(self.only)
            and connection.serial <= self.last_serial
        )


class Proxy:
    """Listens at `url` from its creation to `close()`, and relays to `server`.

    A fault is in force when its method returns, and adds to the others until `heal()`. `only`
    picks connections ("all", "subscribers", "commands"); `direction` picks "requests", "replies"
    (published messages among them) or "both". The proxy sees chunks as the socket gives them: a
    small command or pipeline is one chunk. Under TLS it can tell nothing from their content.
    """

    def __init__(self, server: RedisServer) -> None:
        self.connections = 0
        """How many connections were ever accepted."""
        self._server = server
        self._owner = os.getpid()
        self._port = Port()
        self.host, self.port = LOOPBACK, self._port.number
        self.url = server.url_at(address(self.host, self.port))
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._delays: dict[Scope, float] = {}
        self._mutes: list[Scope] = []
        self._listener: socket.socket | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.heal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def subscribers(self) -> int:
        """How many of the open connections have subscribed."""
        return sum(connection.subscriber for connection in list(self._open))

    def delay(self, seconds: float, *, only: Only = "all", direction: Direction = "both") -> None:
        """Add latency in each given direction: with "both", a round trip gains twice `seconds`."""
        self._apply(lambda: self._delays.update({Scope(only, direction): seconds}))

    def mute(
        self, *, only: Only = "all", direction: Direction = "both", existing: bool = False
    ) -> None:
        """Lose traffic and leave connections open. With `existing`, spare new connections."""
        last_serial = self.connections if existing else float("inf")
        self._apply(lambda: self._mutes.append(Scope(only, direction, last_serial)))

    def cut(self, *, only: Only = "all") -> None:
        """Close the open connections, once. Clients may connect again."""
        self._apply(lambda: self._cut(only))

    def heal(self) -> None:
        self._apply(self._heal)

    def close(self) -> None:
        if self._loop.is_closed() or os.getpid() != self._owner:  # A fork has no loop thread.
            return
        self._apply(self._stop_listening)
        self.cut()
        self._run(self._drain())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._port.release()

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _apply(self, change: Callable[[], None]) -> None:
        async def apply() -> None:
            change()

        self._run(apply())

    # All that follows runs on the proxy's own loop.

    def _heal(self) -> None:
        self._delays.clear()
        self._mutes.clear()
        if not self._listener:
            # Not asyncio.start_server: closed while it accepts, it leaves that client hanging.
            self._listener = socket.create_server((self.host, self.port), backlog=1024)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept, self._listener)

    def _stop_listening(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener)
            hang_up(self._listener)
            self._listener.close()
            self._listener = None

    async def _drain(self) -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    def _cut(self, only: Only) -> None:
        for connection in self._open:
            if connection.is_among(only):
                connection.cut()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            client, _ = listener.accept()
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connections += 1
            connection = Connection(self.connections)
            self._open[connection] = asyncio.create_task(self._relay(connection, client))

    async def _relay(self, connection: Connection, client: socket.socket) -> None:
        try:
            with suppress(OSError):
                from_client, to_client = await asyncio.open_connection(sock=client)
                connection.transports.append(to_client.transport)
                from_server, to_server = await asyncio.open_connection(
                    self._server.host, self._server.port
                )
                connection.transports.append(to_server.transport)
                async with asyncio.TaskGroup() as group:
                    lanes = [
                        group.create_task(
                            self._carry(connection, "requests", from_client, to_server)
                        ),
                        group.create_task(
                            self._carry(connection, "replies", from_server, to_client)
                        ),
                    ]
                    await connection.ended.wait()
                    for lane in lanes:
                        lane.cancel()
        finally:
            connection.cut()
            del self._open[connection]

    async def _carry(
        self,
        connection: Connection,
        direction: Direction,
        source: asyncio.StreamReader,
        sink: asyncio.StreamWriter,
    ) -> None:
        """Move bytes one way. Reading runs ahead of delivery, so delays overlap as on a wire."""
        transit: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_TRANSIT)

        async def receive() -> None:
            with suppress(OSError):
                while data := await source.read(_CHUNK):
                    self._note(connection, direction, data)
                    await transit.put((self._due(connection, direction), data))
            await transit.put((0, b""))

        async with asyncio.TaskGroup() as group:
            group.create_task(receive())
            sink.transport.set_write_buffer_limits(0)  # So that closing loses nothing.
            while True:
                due, data = await transit.get()
                if not data:
                    break
                if (early := due - self._loop.time()) > 0:
                    await asyncio.sleep(early)
                if await self._passes(connection, direction, data) and not sink.is_closing():
                    sink.write(data)
                    with suppress(OSError):
                        await sink.drain()
        if direction == "replies":
            connection.cut()
        else:  # The server runs what it was sent and then hangs up, which ends the other lane.
            with suppress(OSError):
                sink.write_eof()

    def _note(self, connection: Connection, direction: Direction, data: bytes) -> None:
        if direction == "requests" and not connection.subscriber:
            connection.subscriber = bool(_SUBSCRIBE.search(data))

    def _due(self, connection: Connection, direction: Direction) -> float:
        return self._loop.time() + sum(
            seconds
            for scope, seconds in self._delays.items()
            if scope.covers(connection, direction)
        )

    async def _passes(self, connection: Connection, direction: Direction, data: bytes) -> bool:
        muted = any(scope.covers(connection, direction) for scope in self._mutes)
        return not (muted or connection.ended.is_set())
