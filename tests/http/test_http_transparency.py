"""On a miss, neither the application nor the server can tell that the middleware is there."""

from contextvars import ContextVar

import anyio
import probe
import pytest
from http_site import PUBLIC, Site, call, on_both_loops, scope_of
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, Response

from tiered.contrib.asgi import HttpCache

pytestmark = [pytest.mark.anyio, on_both_loops]

STORABLE = [(b"cache-control", b"max-age=60"), (b"etag", b'"a"')]


def start(length=None, **more):
    headers = STORABLE + ([] if length is None else [(b"content-length", b"%d" % length)])
    return {"type": "http.response.start", "status": 200, "headers": headers, **more}


def body(chunk, more=False):
    return {"type": "http.response.body", "body": chunk, "more_body": more}


@pytest.mark.parametrize(
    ("messages", "stored"),
    [
        ([start(), body(b"1234")], True),
        ([start(4), body(b"12", True), body(b"34", True), body(b"")], True),
        ([{"type": "http.response.early_hint", "links": []}, start(4), body(b"1234")], True),
        ([start(), body(b"12", True), body(b"34")], False),
        ([start(), body(b"12345")], False),
        ([start(5), body(b"12", True), body(b"345")], False),
        ([start(4), body(b"12")], False),
        ([start(4), body(b"12", True)], False),
        ([start(2), body(b"1234")], False),
        ([start(4), {"type": "http.response.pathsend", "path": "/a"}], False),
        ([start(trailers=True), body(b"1234"), {"type": "http.response.trailers"}], False),
        ([], False),
    ],
)
async def test_each_message_goes_out_at_once_and_only_whole_pages_stay(pages, messages, stored):
    sent, given = [], scope_of()

    async def app(scope, receive, send):
        assert scope is given
        assert scope == scope_of()
        for message in messages:
            await send(dict(message))
            assert sent[-1] == message

    cached = HttpCache(app, namespace=pages, max_body=4)
    assert await call(cached, given, sent) == messages
    assert pages.stats().local_entries == stored
    assert probe.is_idle(pages)
    if stored:
        assert (await call(cached))[1]["body"] == b"1234"


async def test_headers_may_be_iterators(pages):
    async def app(scope, receive, send):
        await send(start() | {"headers": iter([*STORABLE, *scope["headers"]])})
        await send(body(b""))

    scope = scope_of() | {"headers": iter([(b"host", b"a")])}
    first, _ = await call(HttpCache(app, namespace=pages), scope)
    assert list(first["headers"]) == [*STORABLE, (b"host", b"a")]


@pytest.mark.parametrize("kind", ["websocket", "lifespan"])
async def test_other_protocols_get_the_servers_own_channels(pages, kind):
    seen, given = [], ({"type": kind}, object(), object())

    async def app(*arguments):
        seen.append(arguments)

    await HttpCache(app, namespace=pages)(*given)
    assert seen == [given]


async def test_the_application_runs_in_the_servers_task_and_context(site):
    user, task = ContextVar("user"), anyio.get_current_task().id

    async def view(request, number):
        user.set((user.get(), anyio.get_current_task().id))
        return Response(headers=PUBLIC)

    site.view = view
    user.set("outer")
    await call(site.app)
    assert user.get() == ("outer", task)


@pytest.mark.parametrize("sends", range(4))
@pytest.mark.parametrize("has_etag", [True, False])
async def test_an_exception_comes_out_as_it_was_raised(pages, sends, has_etag):
    error, sent, first = ValueError(), [], start(4)
    if not has_etag:
        del first["headers"][1]
    messages = [first, body(b"12", True), body(b"34")][:sends]

    async def app(scope, receive, send):
        for message in messages:
            await send(message)
        raise error

    with pytest.raises(ValueError) as raised:
        await call(HttpCache(app, namespace=pages), sent=sent)
    assert (raised.value, error.__context__, sent) == (error, None, messages)
    assert pages.stats().local_entries == (sends == 3)
    assert probe.is_idle(pages)


async def test_a_background_task_runs_once_after_the_response_and_is_no_input(site, cache):
    sent, seen, counters = [], [], cache.namespace("counters")

    def count():
        seen.append((len(sent), counters.get("views")))

    async def view(request, number):
        return Response(str(number), headers=PUBLIC, background=BackgroundTask(count))

    site.view = view
    await call(site.app, sent=sent)
    counters.invalidate("views")
    assert (await site.text(), seen) == ("1", [(2, None)])


async def test_a_response_from_another_task_is_stored_and_ends_the_load(pages, monkeypatch):
    async def app(scope, receive, send):
        await send(start())
        async with anyio.create_task_group() as group:
            group.start_soon(send, body(b"1"))

    await call(HttpCache(app, namespace=pages))
    probe.allow_only_fast_hits(monkeypatch, pages)
    assert pages.get("http://shop.test/page")


async def test_among_starlettes_own_middleware(site):
    async def view(request, number):
        return Response(str(number) * 1000, headers=PUBLIC)

    async def through(request, call_next):
        return await call_next(request)

    site.view = view
    site.bare.add_middleware(BaseHTTPMiddleware, dispatch=through)
    site.bare.add_middleware(CORSMiddleware, allow_origins=["*"])
    site.app = GZipMiddleware(site.app)  # It changes the headers that it is given.
    for _ in range(2):
        zipped = await site.get(accept_encoding="gzip")
        plain = await site.get(accept_encoding="identity")
        foreign = await site.get(origin="http://other.test")
        assert (zipped.text, plain.text) == ("1" * 1000, "1" * 1000)
        assert (zipped.headers["content-encoding"], plain.headers["content-length"]) == (
            "gzip",
            "1000",
        )
        assert "content-encoding" not in plain.headers
        assert foreign.headers["access-control-allow-origin"] == "*"
    assert site.renders == 2


@pytest.mark.parametrize(("size", "renders"), [(2**20, 1), (2**20 + 1, 2)])
async def test_files_are_stored_up_to_a_mebibyte(pages, tmp_path, size, renders):
    async def view(request, number):
        return FileResponse(tmp_path / "file", headers=PUBLIC)

    (tmp_path / "file").write_bytes(content := b"x" * size)
    site = Site(pages)
    site.view = view
    assert [(await site.get()).content == content for _ in range(2)] == [True, True]
    assert site.renders == renders
