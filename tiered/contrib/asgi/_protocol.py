"""ASGI's types and messages."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tiered.contrib.asgi._fields import Headers

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]


def headers_of(start: Message) -> Headers:
    """They may be an iterator, which reading uses up, so the message gets a list."""
    headers = start["headers"] = list(start.get("headers", ()))
    return tuple((bytes(name), bytes(value)) for name, value in headers)


async def respond(send: Send, status: int, headers: list[Any], body: bytes = b"") -> Message:
    """Returns the start message, with what outer middleware has added to it."""
    start = {"type": "http.response.start", "status": status, "headers": headers}
    await send(start)
    await send({"type": "http.response.body", "body": body})
    return start
