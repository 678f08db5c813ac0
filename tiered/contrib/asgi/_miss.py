"""A request that found no fresh page in the local tier: it waits for a render, or runs one."""

import logging
from contextlib import suppress
from typing import Any

import anyio

from tiered import Overloaded
from tiered._base.text import printable
from tiered.contrib.asgi._pages import Expired, Pages, Read, RenderFailed
from tiered.contrib.asgi._protocol import Application, Message, Receive, Send, headers_of, respond
from tiered.contrib.asgi._recording import Recording
from tiered.contrib.asgi._request import CONDITIONS, HttpRequest
from tiered.contrib.asgi._rules import Page, answer, revalidated, suits

logger = logging.getLogger("tiered")
_ERRORS = frozenset({500, 502, 503, 504})  # RFC 5861 §4
_MOST_UNSTORABLE = 65_536


class Site:
    """What the requests of one `HttpCache` share."""

    def __init__(self, app: Application, pages: Pages, max_body: int) -> None:
        self.app, self.pages, self.max_body = app, pages, max_body
        # Hashes of the requests whose last response could not be stored. They go straight to the
        # application until one can be. A collision costs one render.
        self.unstorable: set[int] = set()
        self.refreshing: set[Any] = set()  # the keys whose stale pages are being rendered again
        self.has_hit = False
        self._explained: set[str] = set()

    def explain(self, request: HttpRequest, reason: str, detail: str = "") -> None:
        """Logs each reason once: as a warning until the first hit, and then as INFO."""
        if reason not in self._explained:
            self._explained.add(reason)
            level = logging.INFO if self.has_hit else logging.WARNING
            detail = detail and f": {printable(detail[:200])}"
            logger.log(level, "HttpCache: %s %s%s", request.logged_path(), reason, detail)


class Miss:
    """A render with an expired copy asks the application whether that has changed, and turns a 304
    into the whole response. Within `stale-if-error` the copy answers in place of an error."""

    def __init__(
        self, site: Site, request: HttpRequest, key: Any, receive: Receive, send: Send
    ) -> None:
        self._site, self._pages, self._request, self._key = site, site.pages, request, key
        self._receive, self._send = receive, send
        self._kind = hash((key, request.has_credentials()))
        self._expired: Expired | None = None
        self._read: Read | None = None  # Without one nothing is stored, and nobody waits.
        self._revalidates = self._is_replaced = self._has_failed = self._in_background = False

    async def settle(self) -> Page | bool | None:
        """A page to check, True if it has responded, False to bypass, or None to read again."""
        pages, key, may_render = self._pages, self._key, self._request.may_fill()
        if pages.is_loading():
            return False
        self._expired = expired = pages.expired(key)
        if expired and not self._matches(expired.page):
            return expired.page  # It still tells what the URL's pages vary by.
        if self._kind in self._site.unstorable:
            return may_render and await self._render(None)
        if not may_render or (expired and pages.now() < expired.while_revalidating_until):
            with Read(pages, key, may_render=False) as read:  # Another node may have a newer one.
                if page := await read.find():
                    return page
            if (stale := self._look_again()) and pages.now() < stale.while_revalidating_until:
                answered = await self._respond_with(stale)
                if may_render and key not in self._site.refreshing:
                    await self._refresh(answered)
                return True
            if not may_render:
                return False
        with Read(pages, key, may_render=True) as read:
            try:
                page = await read.find()
            except (Overloaded, RenderFailed) as error:
                return await self._held_back(isinstance(error, Overloaded))
            return await self._render(read) if read.must_load else page

    def _matches(self, page: Page) -> bool:
        return self._request.selector(page.vary, page.is_public) == page.selector

    def _look_again(self) -> Expired | None:
        """The expired copy, if it is still there and may answer this request."""
        found = self._pages.expired(self._key)
        usable = found and self._matches(page := found.page)
        usable = usable and suits(self._request, page, self._pages.age_of(page))
        self._expired = found if usable else None
        return self._expired

    async def _respond_with(self, stale: Expired) -> Message:
        age = self._pages.age_of(stale.page)
        return await respond(self._send, *answer(self._request, stale.page, age))

    async def _held_back(self, is_overloaded: bool) -> bool | None:
        settings = self._pages.namespace.settings
        if self._look_again() and self._may_hide_error():
            await self._fail()
        elif is_overloaded and (settings.max_loads or settings.load_rate):
            await respond(self._send, 503, [(b"retry-after", b"1")])
        else:  # Where the user has set no limit, the request is let through.
            return False if is_overloaded else None
        return True

    async def _refresh(self, answered: Message) -> None:
        """After the response and in the request's own task, as a framework's background task."""
        nobody = _NoClient(answered)
        self._receive, self._send, self._in_background = nobody.receive, nobody.send, True
        self._site.refreshing.add(self._key)
        try:
            with Read(self._pages, self._key, may_render=True) as read:
                with suppress(Overloaded, RenderFailed):
                    await read.find()
                if read.must_load:
                    await self._render(read)
        finally:
            self._site.refreshing.discard(self._key)

    async def _render(self, read: Read | None) -> bool:
        site, request, scope, self._read = self._site, self._request, self._request.scope, read
        if read and self._key != request.url:
            self._pages.depend_on([self._pages.tag_of(request.url)])
        # Looked up again inside the load: an invalidation from now on keeps the new page out.
        expired = self._expired and self._look_again()
        # If nothing will be stored, the client's own conditions are kept.
        conditions = (
            expired.page.conditions if expired and (read or not request.is_conditional()) else ()
        )
        if conditions or self._in_background:
            headers = [h for h in scope["headers"] if h[0].lower() not in CONDITIONS]
            scope, self._revalidates = (
                {**scope, "headers": [*headers, *conditions]},
                bool(conditions),
            )
        self._recording = recording = Recording(
            request, scope, self._receive, self._send, site.max_body, site.pages.now, self._decided
        )
        try:
            await site.app(scope, recording.receive, self._intercept)
        except Exception:
            may_replace = not recording.has_responded() and self._may_hide_error()
            if not (may_replace or self._has_failed or self._in_background):
                await recording.release()
                if read:  # The error is this caller's alone, as its response would have been.
                    await read.finish(None)
                raise
            path = request.logged_path()
            logger.exception("HttpCache: %s failed, so a stale page answered", path)
            await self._fail()
        else:
            await recording.release()
        return True

    async def _intercept(self, message: Message) -> None:
        """The application's `send`."""
        if message["type"] == "http.response.start":
            if message["status"] == 304 and self._revalidates and self._expired:
                page, self._is_replaced = self._expired.page, True
                if self._read:
                    self._pages.depend_on(self._expired.inputs)  # The body is the old one.
                headers = revalidated(page, headers_of(message))
                await respond(self._recording.send, page.status, headers, page.body)
            elif message["status"] in _ERRORS and (self._in_background or self._may_hide_error()):
                await self._fail()
        if not self._is_replaced:
            await self._recording.send(message)

    def _may_hide_error(self) -> bool:
        return self._expired is not None and self._pages.now() < self._expired.if_error_until

    async def _fail(self) -> None:
        """Keep the expired copy, and answer with it."""
        if not self._has_failed:
            self._has_failed = self._is_replaced = True
            if self._read:
                await self._read.fail()
            if self._expired:
                await self._respond_with(self._expired)

    async def _decided(self, page: Page | str, is_typical: bool) -> None:
        site, request = self._site, self._request
        if isinstance(page, str):
            site.explain(request, f"was not stored: {page}")
        elif self._key != request.url and not page.is_public and (names := request.strange_names()):
            site.explain(request, "is kept apart by unknown headers unless it says public", names)
        if isinstance(page, Page) and page.lifetime + page.while_revalidating > 0:
            site.unstorable.discard(self._kind)
        elif is_typical:
            if len(site.unstorable) >= _MOST_UNSTORABLE:
                site.unstorable.clear()
            site.unstorable.add(self._kind)
        if self._read:
            await self._read.finish(None if isinstance(page, str) else page)


class _NoClient:
    """The ASGI calls of a render whose client has been answered already, with a stale page."""

    def __init__(self, answered: Message) -> None:
        self._answered, self._has_asked, self._done = answered, False, anyio.Event()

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
