"""A Starlette application behind `HttpCache`, whose one view a test can replace."""

import anyio
import httpx
import probe
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tiered._keys.text import key_text
from tiered.contrib.asgi import HttpCache

URL = "http://shop.test/page"
PUBLIC = {"cache-control": "public, max-age=60"}

on_both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop.test")


async def until(predicate):
    with anyio.fail_after(10):
        while not predicate():
            await anyio.sleep(0.001)


def scope_of(path="/page", headers=(), **more):
    headers = [(b"host", b"shop.test"), *headers]
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": headers}
    return scope | {"asgi": {"spec_version": "2.4"}} | more


async def call(app, scope=None, sent=None, body=b""):
    """The messages that the application sends."""
    sent = [] if sent is None else sent
    incoming = [{"type": "http.request", "body": body}]

    async def receive():
        return incoming.pop() if incoming else await anyio.sleep_forever()

    async def send(message):
        sent.append(message)

    await app(scope or scope_of(), receive, send)
    return sent


class Site:
    """By default each render's body is its number."""

    def __init__(self, pages, **options):
        self.pages = pages
        self.renders = 0
        self.status, self.headers = 200, PUBLIC
        self.view = None
        # If set, the first render waits for it.
        self.gate = None
        methods = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE"]
        self.bare = Starlette(routes=[Route("/{path:path}", self._endpoint, methods=methods)])
        self.app = HttpCache(self.bare, namespace=pages, **options)

    async def _endpoint(self, request):
        number = self.renders = self.renders + 1
        if self.gate and number == 1:
            await self.gate.wait()
        if self.view:
            return await self.view(request, number)
        return Response(str(number), self.status, self.headers)

    async def request(self, method, url=URL, content=None, headers=(), **more):
        headers = dict(headers) | {name.replace("_", "-"): value for name, value in more.items()}
        async with client_of(self.app) as client:
            return await client.request(method, url, content=content, headers=headers)

    async def get(self, url=URL, **headers):
        return await self.request("GET", url, **headers)

    async def text(self, url=URL, **headers):
        return (await self.get(url, **headers)).text

    async def waiters(self, count):
        await until(lambda: probe.waiting_callers(self.pages, key_text(URL)) >= count)

    async def stampede(self, callers):
        """Each one's response or error. All wait for the first one's render before it ends."""
        self.gate, results = anyio.Event(), [None] * len(callers)

        async def ask(index):
            try:
                results[index] = await self.get(**callers[index])
            except ValueError as error:
                results[index] = error

        async with anyio.create_task_group() as group:
            group.start_soon(ask, 0)
            await until(lambda: self.renders)
            for index in range(1, len(callers)):
                group.start_soon(ask, index)
            await self.waiters(len(callers) - 1)
            self.gate.set()
        return results
