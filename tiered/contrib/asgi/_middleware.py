"""`HttpCache`: takes each request to a stored page, to a render, or straight to the application.

A URL's first page is stored under the URL, and tells which headers its pages vary by. Each other
variant is stored under the URL and its selector, a hash of those headers. The variants have the
first page as an input, so invalidating the URL drops them all.
"""

from typing import Any

from tiered import Namespace
from tiered._config.units import size
from tiered.contrib.asgi import _protocol as asgi
from tiered.contrib.asgi._fields import fields_of
from tiered.contrib.asgi._miss import Miss, Site
from tiered.contrib.asgi._pages import Pages
from tiered.contrib.asgi._protocol import Receive, Scope, Send, respond
from tiered.contrib.asgi._request import HttpRequest
from tiered.contrib.asgi._rules import Page, answer, suits

_OTHER_SAFE_METHODS = frozenset({"OPTIONS", "TRACE", "QUERY"})
# For one request, which reads again if it finds another variant, or a render stored nothing.
_MOST_READS = 4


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
        self, app: asgi.Application, *, namespace: Namespace, max_body: int | str = "1MiB"
    ) -> None:
        self.app = app
        self._site = Site(app, Pages(namespace), size(max_body, "max_body"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in _OTHER_SAFE_METHODS:
            return await self.app(scope, receive, send)
        if not isinstance(scope["headers"], list):  # Reading would use an iterator up.
            scope["headers"] = list(scope["headers"])
        request = HttpRequest(scope)
        if request.method not in ("GET", "HEAD"):
            return await self._write_through(request, receive, send)
        if reason := request.why_it_bypasses():
            self._site.explain(request, f"was not stored: {reason}")
        elif await self._answer(request, receive, send):
            return None
        if b"only-if-cached" in request.directives:
            await respond(send, 504, [])
            return None
        return await self.app(scope, receive, send)

    async def _answer(self, request: HttpRequest, receive: Receive, send: Send) -> bool:
        """From a stored page, or by a render that is recorded. False if neither will do."""
        key: Any = request.url
        site, pages = self._site, self._site.pages
        for _ in range(_MOST_READS):
            page = pages.local_page(key) or await Miss(site, request, key, receive, send).settle()
            if not isinstance(page, Page):
                if page is not None:
                    return page
            elif (selector := request.selector(page.vary, page.is_public)) != page.selector:
                key = request.url, selector
            elif suits(request, page, age := pages.age_of(page)):
                site.has_hit = True
                await respond(send, *answer(request, page, age))
                return True
            else:
                break
        return False

    async def _write_through(self, request: HttpRequest, receive: Receive, send: Send) -> None:
        invalidate = self._site.pages.namespace.ainvalidate_many
        urls = [request.url]  # A request that ends with no response may have committed too.

        async def invalidate_and_send(message: asgi.Message) -> None:
            if message["type"] == "http.response.start":
                urls.clear()
                if message["status"] < 400:
                    urls.extend(request.changed_urls(fields_of(asgi.headers_of(message))))
                    await invalidate(urls)
            await send(message)

        try:
            await self.app(request.scope, receive, invalidate_and_send)
        finally:
            # Again, for a commit after the response: in a dependency's exit, or a background task.
            if urls:
                await invalidate(urls)
