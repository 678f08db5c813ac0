"""`HttpCache`: takes each request to a stored page, to a render, or straight to the application.

A URL's first page is stored under the URL, and tells which headers its pages vary by. Each other
variant is stored under the URL and its selector, a hash of those headers. The variants have the
first page as an input, so invalidating the URL drops them all.
"""

import logging
from contextlib import suppress
from typing import Any

from tiered import Namespace, Overloaded
from tiered._base.text import printable
from tiered._config.units import size
from tiered.contrib.asgi._fields import fields_of
from tiered.contrib.asgi._pages import Expired, Pages, Read, RenderFailed
from tiered.contrib.asgi._protocol import (
    Application,
    Message,
    Receive,
    Scope,
    Send,
    headers_of,
    respond,
)
from tiered.contrib.asgi._render import Render, logger, path_of
from tiered.contrib.asgi._request import HttpRequest
from tiered.contrib.asgi._rules import Page, answer, suits

_OTHER_SAFE_METHODS = frozenset({"OPTIONS", "TRACE", "QUERY"})
# For one request, which reads again if it finds another variant, or a render stored nothing.
_MOST_READS = 4
_MOST_UNSTORABLE = 65_536


class HttpCache:
    """ASGI middleware that is a shared cache under RFC 9111.

    It stores what a response's own headers allow, up to `max_body`, and serves it for the
    namespace's `ttl` at most. `namespace.invalidate(url)` drops a URL's pages: give the URL as
    clients send it, with its root_path, the host in lower case and no default port.

    Requests for one URL wait for one render, for `max_load_time` at most, so give long polls
    distinct URLs. Up to 65,536 URLs whose response could not be stored go straight to the
    application, until one can. A render is a load: past `max_loads` or `load_rate` a request waits
    `queue_timeout` and gets a 503, and past `outage_max_loads` it waits and is let through.
    Settings that load in the background or look into values are refused.
    """

    __module__ = "tiered.contrib.asgi"

    def __init__(
        self, app: Application, *, namespace: Namespace, max_body: int | str = "1MiB"
    ) -> None:
        self.app = app
        self._pages = Pages(namespace)
        self._namespace = namespace
        self._max_body = size(max_body, "max_body")
        # Hashes of the requests whose last response could not be stored. They go straight to the
        # application until one can be. A collision costs one render.
        self._unstorable: set[int] = set()
        # The keys whose stale pages are being rendered again.
        self._refreshing: set[Any] = set()
        self._explained: set[str] = set()
        self._has_hit = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in _OTHER_SAFE_METHODS:
            return await self.app(scope, receive, send)
        if not isinstance(scope["headers"], list):  # Reading would use an iterator up.
            scope["headers"] = list(scope["headers"])
        request = HttpRequest(scope)
        if request.method not in ("GET", "HEAD"):
            return await self._write_through(request, scope, receive, send)
        if reason := request.why_it_bypasses():
            self._explain(scope, f"was not stored: {reason}")
        elif await self._answer(request, scope, receive, send):
            return None
        if b"only-if-cached" in request.directives:
            await respond(send, 504, [])
            return None
        return await self.app(scope, receive, send)

    async def _answer(
        self, request: HttpRequest, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        """From a stored page, or by a render that is recorded. False if neither will do."""
        key: Any = request.url
        for _ in range(_MOST_READS):
            page = self._pages.at_hand(key) or await self._miss(request, key, scope, receive, send)
            if not isinstance(page, Page):
                if page is not None:
                    return page
            elif (selector := request.selector(page.vary, page.is_public)) != page.selector:
                key = request.url, selector
            elif suits(request, page, age := self._pages.age_of(page)):
                self._has_hit = True
                await respond(send, *answer(request, page, age))
                return True
            else:
                break
        return False

    async def _miss(
        self, request: HttpRequest, key: Any, scope: Scope, receive: Receive, send: Send
    ) -> Page | bool | None:
        """A page to check, True if it has responded, False to bypass, or None to read again."""
        pages, may_render = self._pages, request.may_fill()
        if pages.are_rendering():
            return False
        if (expired := pages.expired(key)) and not _matches(request, expired.page):
            return expired.page  # It still tells what the URL's pages vary by.
        if _kind_of(request, key) in self._unstorable:
            if may_render:
                await self._render(request, key, scope, None, bool(expired)).run(receive, send)
            return may_render
        if not may_render or (expired and pages.now() < expired.while_revalidating_until):
            with Read(pages, key, may_render=False) as read:  # Another node may have a newer one.
                if page := await read.find():
                    return page
            expired = self._expired_for(request, key)
            if expired and pages.now() < expired.while_revalidating_until:
                answered = await self._respond_stale(request, expired, send)
                if may_render and key not in self._refreshing:
                    await self._refresh(request, key, scope, answered)
                return True
            if not may_render:
                return False
        with Read(pages, key, may_render=True) as read:
            try:
                page = await read.find()
            except (Overloaded, RenderFailed) as error:
                return await self._held_back(request, key, send, isinstance(error, Overloaded))
            if not read.must_render:
                return page
            await self._render(request, key, scope, read, bool(expired)).run(receive, send)
            return True

    async def _held_back(
        self, request: HttpRequest, key: Any, send: Send, is_overloaded: bool
    ) -> bool | None:
        expired, settings = self._expired_for(request, key), self._namespace.settings
        if expired and self._pages.now() < expired.if_error_until:
            await self._respond_stale(request, expired, send)
            return True
        if not is_overloaded:
            return None
        if settings.max_loads or settings.load_rate:
            await respond(send, 503, [(b"retry-after", b"1")])
            return True
        return False  # The user has set no limit, so the request is let through.

    async def _refresh(
        self, request: HttpRequest, key: Any, scope: Scope, answered: Message
    ) -> None:
        """After the response and in the request's own task, as a framework's background task."""
        self._refreshing.add(key)
        try:
            with Read(self._pages, key, may_render=True) as read:
                with suppress(Overloaded, RenderFailed):
                    await read.find()
                if read.must_render:
                    await self._render(request, key, scope, read, True).in_background(answered)
        finally:
            self._refreshing.discard(key)

    def _expired_for(self, request: HttpRequest, key: Any) -> Expired | None:
        if (expired := self._pages.expired(key)) is None or not _matches(request, expired.page):
            return None
        return expired if suits(request, expired.page, self._pages.age_of(expired.page)) else None

    async def _respond_stale(self, request: HttpRequest, expired: Expired, send: Send) -> Message:
        return await respond(send, *answer(request, expired.page, self._pages.age_of(expired.page)))

    def _render(
        self, request: HttpRequest, key: Any, scope: Scope, read: Read | None, had_copy: bool
    ) -> Render:
        def report(page: Page | str, typical: bool) -> None:
            kind = _kind_of(request, key)
            if isinstance(page, str):
                self._explain(scope, f"was not stored: {page}")
            elif key != request.url and not page.is_public and (names := request.strange_names()):
                self._explain(
                    scope, "is kept apart by unknown headers unless it says public", names
                )
            if isinstance(page, Page) and page.lifetime + page.while_revalidating > 0:
                self._unstorable.discard(kind)
            elif typical:
                if len(self._unstorable) >= _MOST_UNSTORABLE:
                    self._unstorable.clear()
                self._unstorable.add(kind)

        if read and key != request.url:
            self._pages.depend_on([self._pages.tag_of(request.url)])
        # Looked up again inside the load: an invalidation from now on keeps the new page out.
        expired = self._expired_for(request, key) if had_copy else None
        return Render(self.app, self._max_body, self._pages, request, scope, expired, read, report)

    def _explain(self, scope: Scope, reason: str, detail: str = "") -> None:
        """Logs each reason once: as a warning until the first hit, and then as INFO."""
        if reason not in self._explained:
            self._explained.add(reason)
            level = logging.INFO if self._has_hit else logging.WARNING
            detail = detail and f": {printable(detail[:200])}"
            logger.log(level, "HttpCache: %s %s%s", path_of(scope), reason, detail)

    async def _write_through(
        self, request: HttpRequest, scope: Scope, receive: Receive, send: Send
    ) -> None:
        urls = [request.url]  # A request that ends with no response may have committed too.

        async def invalidate_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                urls.clear()
                if message["status"] < 400:
                    urls.extend(request.changed_urls(fields_of(headers_of(message))))
                    await self._namespace.ainvalidate_many(urls)
            await send(message)

        try:
            await self.app(scope, receive, invalidate_and_send)
        finally:
            # Again, for a commit after the response: in a dependency's exit, or a background task.
            if urls:
                await self._namespace.ainvalidate_many(urls)


def _matches(request: HttpRequest, page: Page) -> bool:
    return request.selector(page.vary, page.is_public) == page.selector


def _kind_of(request: HttpRequest, key: Any) -> int:
    return hash((key, request.has_credentials()))
