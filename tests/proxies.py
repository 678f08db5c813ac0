"""The drills' proxy, with the faults and traps that only tests need."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Self

from tiered import _rig as rig
from tiered._rig.proxy import Connection, Direction, Only, Scope
from tiered._rig.waiting import PATIENCE

Match = bytes | Callable[[bytes], object]


class Hold:
    """A trap for one request or reply. What follows it on its connection waits behind it.

    As a context manager, it releases on exit.
    """

    def __init__(self, scope: Scope, match: Match, request: Match = b"") -> None:
        self._scope, self._match, self._request = scope, match, request
        self._caught: Future[bytes] = Future()
        self._verdict: Future[bool] = Future()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    @property
    def held(self) -> bool:
        """Whether the trap has caught something."""
        return self._caught.done()

    def wait(self, timeout: float = PATIENCE) -> bytes:
        """Block until something is caught, and return its bytes."""
        try:
            return self._caught.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"No traffic matched the hold within {timeout:g} s") from None

    def release(self) -> None:
        """Deliver what was caught, even if its sender has gone. An empty trap is disarmed."""
        self._decide(deliver=True)

    def drop(self) -> None:
        """Lose what was caught, or what will be, and leave the connection open."""
        self._decide(deliver=False)

    def catches(
        self, connection: Connection, direction: Direction, data: bytes, last_request: bytes
    ) -> bool:
        disarmed = self.held or (self._verdict.done() and self._verdict.result())
        if disarmed or not self._scope.covers(connection, direction):
            return False
        try:
            return _matches(self._request, last_request) and _matches(self._match, data)
        except Exception as error:  # The caller's predicate is broken: let `wait` raise it.
            self._caught.set_exception(error)
            return False

    async def keep(self, data: bytes) -> bool:
        """Keep `data` until the verdict, and say whether to deliver it."""
        self._caught.set_result(data)
        return await asyncio.wrap_future(self._verdict)

    def _decide(self, *, deliver: bool) -> None:
        with suppress(InvalidStateError):
            self._verdict.set_result(deliver)


def _matches(match: Match, data: bytes) -> bool:
    return match in data if isinstance(match, bytes) else bool(match(data))


class Proxy(rig.Proxy):
    """Holds stay until they are released, whatever `heal()` does."""

    def __init__(self, server):
        # How often a connection other than a subscriber began to send after its last reply.
        self.round_trips = 0
        self._awaiting_reply, self._last_requests = set(), {}
        self._stalls, self._holds = [], []
        self._healed = asyncio.Event()
        super().__init__(server)

    @property
    def open_connections(self) -> int:
        return len(self._open)

    def stall(self, *, only: Only = "all", direction: Direction = "both") -> None:
        """Keep traffic back, and deliver it late, on `heal()`."""
        self._apply(lambda: self._stalls.append(Scope(only, direction)))

    def inject(self, data: bytes, *, only: Only = "all") -> None:
        """Send the open connections bytes that the server never sent, ahead of any held ones."""

        def inject() -> None:
            for connection in self._open:
                if connection.is_among(only) and connection.transports:
                    connection.transports[0].write(data)

        self._apply(inject)

    def refuse(self, *, only: Only = "all") -> None:
        """Cut connections and refuse new ones. A new subscriber is cut as it subscribes."""
        if only == "commands":
            raise ValueError("A subscriber starts as a command connection: refuse 'all' instead")

        def refuse() -> None:
            self._refuses_subscribers = True
            if only == "all":
                self._stop_listening()
            self._cut(only)

        self._apply(refuse)

    def hold_request(self, match: Match = b"", *, only: Only = "all") -> Hold:
        """Catch the next request that contains `match`, or that `match(bytes)` accepts."""
        return self._arm(Hold(Scope(only, "requests"), match))

    def hold_reply(self, match: Match = b"", *, to: Match = b"", only: Only = "all") -> Hold:
        """Catch the next reply or message that fits `match`, after a request that fits `to`."""
        return self._arm(Hold(Scope(only, "replies"), match, to))

    def _arm(self, hold: Hold) -> Hold:
        self._apply(lambda: self._holds.append(hold))
        return hold

    def _heal(self):
        self._stalls.clear()
        self._refuses_subscribers = False
        self._healed.set()
        self._healed.clear()
        super()._heal()

    def _note(self, connection, direction, data):
        super()._note(connection, direction, data)
        if direction == "replies":
            self._awaiting_reply.discard(connection.serial)
            return
        self._last_requests[connection.serial] = data
        if not connection.subscriber:
            self.round_trips += connection.serial not in self._awaiting_reply
            self._awaiting_reply.add(connection.serial)
        elif self._refuses_subscribers:
            connection.cut()

    async def _passes(self, connection, direction, data):
        if connection.ended.is_set():
            return False
        while any(scope.covers(connection, direction) for scope in self._stalls):
            await self._healed.wait()
        if any(scope.covers(connection, direction) for scope in self._mutes):
            return False
        for hold in self._holds:
            if hold.catches(
                connection, direction, data, self._last_requests.get(connection.serial, b"")
            ):
                self._holds.remove(hold)
                return await hold.keep(data)
        return True
