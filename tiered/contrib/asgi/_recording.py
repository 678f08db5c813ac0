"""Copies a response on its way to the client."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from xxhash import xxh3_128_hexdigest

from tiered.contrib.asgi._fields import Fields, fields_of, number_in
from tiered.contrib.asgi._protocol import Message, Receive, Scope, Send, headers_of
from tiered.contrib.asgi._request import HttpRequest
from tiered.contrib.asgi._rules import Page, draft_of, finished, validators_of, without_body

# The bytes that a server buffers, and the seconds that a client may take to read a larger body.
_BUFFERED = 32 << 10
_SLOW_CLIENT = 0.5


class Recording:
    """Calls `decided` once, with the page or with the reason why none is stored. The second
    argument says whether that outcome is likely for the URL's next response too.

    A page is stored only after its last byte has been passed on. By then outer middleware has
    added its cookies and its Vary, by changing the message that it was given.

    No part of the body is held back. The headers of a 200 that may be stored wait for the first
    part if they lack an ETag, or if the client may only need a 304.
    """

    def __init__(
        self,
        request: HttpRequest,
        scope: Scope,
        receive: Receive,
        send: Send,
        max_body: int,
        clock: Callable[[], float],
        decided: Callable[[Page | str, bool], Awaitable[None]],
    ) -> None:
        self._request, self._scope, self._receive, self._send = request, scope, receive, send
        self._max_body, self._clock, self._decided = max_body, clock, decided
        self._has_outer_session = "session" in scope
        self._open = True
        # False if this client left, sent a body or was slow, which says nothing about the URL.
        self._is_ordinary = True
        self._start: Message = {}
        self._holds_start = self._sent_304 = False
        self._status = 0
        self._draft: Page  # once the headers allow a page
        self._length: int | None = None
        self._body = bytearray()
        # Made at the page's last byte, and set once the page is stored.
        self._stored: anyio.Event | None = None

    def has_responded(self) -> bool:
        return bool(self._start) and not self._holds_start

    async def receive(self) -> Message:
        message = await self._receive()
        left = message["type"] == "http.disconnect"
        if left and self._stored:  # Frameworks cancel the sender at this, in the middle of a store.
            await self._stored.wait()
        # HTTP/2 need not announce a body. And the response to a client that left may be cut short.
        elif left or message.get("body"):
            self._is_ordinary = False
        return message

    async def send(self, message: Message) -> None:
        reason = None
        if not self._open:
            pass
        elif message["type"] == "http.response.start":
            reason = self._begin(message)
            if self._holds_start:
                return None
        elif message["type"] == "http.response.body":
            more = message.get("more_body", False)
            if (reason := self._add(message.get("body", b""), more)) is None:
                is_whole = len(self._body) == self._length or not more
                if self._holds_start:
                    self._validate(is_whole)
                if is_whole:
                    small = len(self._body) <= _BUFFERED
                    return await (self._send_and_store if small else self._send_large)(message)
        elif self._status:  # An extension that sends a file, say.
            reason = f"it uses {message['type']}"
        if reason:
            await self._decide(reason)
        return await self._pass_on(message)

    async def release(self) -> None:
        """Send the headers, if they are being held."""
        if self._holds_start:
            self._holds_start = False
            await self._send(self._start)

    async def _pass_on(self, message: Message) -> None:
        await self.release()
        await self._send({**message, "body": b""} if self._sent_304 else message)

    def _begin(self, start: Message) -> str | None:
        """Returns why the response will not be stored, as `_add` does."""
        self._start, self._status = start, int(start["status"])
        fields = fields_of(headers := headers_of(start))
        if start.get("trailers") or b"event-stream" in fields.get(b"content-type", b""):
            return "it is streamed"
        if isinstance(draft := draft_of(self._request, self._status, headers, self._clock()), str):
            return draft
        if b"content-length" in fields:
            self._length = number_in(fields[b"content-length"])
            if self._length > self._max_body:
                return "it is larger than max_body"
        self._draft = draft
        if self._status == 200:
            self._holds_start = b"etag" not in fields or self._request.is_conditional()
        return None

    def _add(self, chunk: bytes, more: bool) -> str | None:
        size, length = len(self._body) + len(chunk), self._length
        if length is not None and (size > length or (size < length and not more)):
            return "its body does not match its Content-Length"
        if more and length is None:
            return "it is streamed, with no Content-Length"
        if size > self._max_body:
            return "it is larger than max_body"
        if not self._is_ordinary:
            return "its client has left, or has sent a body"
        self._body += chunk
        return None

    def _validate(self, is_whole: bool) -> None:
        """Give the held headers an ETag, and make them a 304 if the client has this page."""
        request, draft = self._request, self._draft
        if b"etag" not in fields_of(draft.headers):
            # A hash outlasts the next render. It is weak, since outer middleware may compress.
            tag = xxh3_128_hexdigest(self._body) if is_whole else secrets.token_hex(16)
            draft.headers += ((b"etag", b'W/"%b"' % tag.encode()),)
            self._start["headers"].append(draft.headers[-1])
        if request.already_has(*validators_of(fields_of(draft.headers))):
            self._start = {**self._start, "status": 304, "headers": without_body(draft.headers)}
            self._sent_304 = True

    async def _send_and_store(self, message: Message) -> None:
        self._stored = anyio.Event()
        try:
            await self._pass_on(message)
            if self._open and self._status:
                body, sent = bytes(self._body), self._as_sent()
                await self._decide(finished(self._request, self._draft, body, sent))
        finally:
            self._stored.set()

    async def _send_large(self, message: Message) -> None:
        """Those who wait for the page do not wait for its first client to read it."""

        async def give_up() -> None:
            await anyio.sleep(_SLOW_CLIENT)
            if self._open:
                self._is_ordinary = False
                await self._decide("its client was slow to read it")

        failure = None
        async with anyio.create_task_group() as group:
            group.start_soon(give_up)
            try:
                await self._send_and_store(message)
            except Exception as error:  # Kept out of an ExceptionGroup.
                failure = error
            group.cancel_scope.cancel()
        if failure:
            raise failure

    def _as_sent(self) -> Fields:
        """The headers after outer middleware.

        Session middleware may be given a copy of the message, so its headers are inferred from the
        session's use. A session that does not track its use counts as read, and as saved unless it
        is empty.
        """
        headers = list(self._start["headers"])
        session: Any = self._scope.get("session") if self._has_outer_session else None
        if issubclass(type(session), dict):  # Some lazy sessions raise at `isinstance`.
            if getattr(session, "accessed", True):
                headers.append((b"vary", b"cookie"))
            if getattr(session, "modified", session):
                headers.append((b"set-cookie", b""))
        return fields_of(headers)

    async def _decide(self, page: Page | str) -> None:
        self._open, self._body = False, bytearray()
        typical = self._is_ordinary and self._status != 304 and self._status < 500
        await self._decided(page, typical)
