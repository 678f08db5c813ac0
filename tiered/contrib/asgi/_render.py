"""One call of the application for a page, with the help of an expired copy if there is one."""

import logging
from collections.abc import Callable
from typing import Any

import anyio

from tiered._base.text import printable
from tiered.contrib.asgi._pages import Expired, Pages, Read
from tiered.contrib.asgi._protocol import (
    Application,
    Message,
    Receive,
    Scope,
    Send,
    headers_of,
    respond,
)
from tiered.contrib.asgi._recording import Recording
from tiered.contrib.asgi._request import CONDITIONS, HttpRequest
from tiered.contrib.asgi._rules import Page, answer, revalidated

logger = logging.getLogger("tiered")
# The errors of RFC 5861 §4.
_ERRORS = frozenset({500, 502, 503, 504})


class NoClient:
    """The ASGI calls of a render whose client has been answered already, with a stale page."""

    def __init__(self, answered: Message) -> None:
        self._answered = answered
        self._has_asked = False
        self._done = anyio.Event()

    async def receive(self) -> Message:
        if not self._has_asked:
            self._has_asked = True
            return {"type": "http.request", "body": b""}
        await self._done.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Outer middleware cannot see this response, so what it added to the last one counts.
            message["headers"] = [*message["headers"], *self._answered["headers"]]
        elif not message.get("more_body"):
            self._done.set()


class Render:
    """With an expired copy, it asks the application whether that has changed, and turns a 304 into
    the whole response. Within `stale-if-error` the copy answers in place of an error.

    Without a `read` nothing is stored, and nobody waits for it.
    """

    def __init__(
        self,
        app: Application,
        max_body: int,
        pages: Pages,
        request: HttpRequest,
        scope: Scope,
        expired: Expired | None,
        read: Read | None,
        report: Callable[[Page | str, bool], None],
    ) -> None:
        self._app, self._max_body = app, max_body
        self._pages = pages
        self._request, self._scope = request, scope
        self._expired = expired
        self._read = read
        self._report = report
        self._asks = self._is_replaced = self._has_failed = self._in_background = False

    async def in_background(self, answered: Message) -> None:
        nobody, self._in_background = NoClient(answered), True
        await self.run(nobody.receive, nobody.send)

    async def run(self, receive: Receive, send: Send) -> None:
        request, scope, expired, self._client = self._request, self._scope, self._expired, send
        conditions = expired.page.conditions if expired else ()
        if not self._read and request.is_conditional():
            conditions = ()  # Nothing will be stored, so the client's own conditions are kept.
        if conditions or self._in_background:
            headers = [h for h in scope["headers"] if h[0].lower() not in CONDITIONS]
            scope, self._asks = {**scope, "headers": [*headers, *conditions]}, bool(conditions)
        clock, max_body = self._pages.now, self._max_body
        self._recording = Recording(request, scope, receive, send, max_body, clock, self._decided)
        try:
            await self._app(scope, self._recording.receive, self._send)
        except Exception:
            may_replace = not self._recording.has_responded() and self._may_serve_stale()
            if not (may_replace or self._has_failed or self._in_background):
                await self._recording.release()
                if self._read:  # The error is this caller's alone, as its response would have been.
                    await self._read.finish(None)
                raise
            logger.exception("HttpCache: %s failed, so a stale page answered", path_of(scope))
            await self._fail()
        else:
            await self._recording.release()

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if message["status"] == 304 and self._asks and self._expired:
                page, self._is_replaced = self._expired.page, True
                if self._read:
                    self._pages.depend_on(self._expired.inputs)  # The body is the old one.
                headers: list[Any] = [*revalidated(page, headers_of(message))]
                await respond(self._recording.send, page.status, headers, page.body)
            elif message["status"] in _ERRORS and self._may_serve_stale():
                await self._fail()
        if not self._is_replaced:
            await self._recording.send(message)

    def _may_serve_stale(self) -> bool:
        expired = self._expired
        return self._in_background or (
            expired is not None and self._pages.now() < expired.if_error_until
        )

    async def _fail(self) -> None:
        """Keep the expired copy, and answer with it."""
        if self._has_failed:
            return
        self._has_failed = self._is_replaced = True
        if self._read:
            await self._read.fail()
        if self._expired:
            page = self._expired.page
            await respond(self._client, *answer(self._request, page, self._pages.age_of(page)))

    async def _decided(self, page: Page | str, typical: bool) -> None:
        self._report(page, typical)
        if self._read:
            await self._read.finish(None if isinstance(page, str) else page)


def path_of(scope: Scope) -> str:
    """For the log. The query is left out, since it may hold a secret."""
    return printable(scope["path"][:200])
